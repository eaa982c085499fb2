"""What `--rule` can name: an elementwise rule, a user's own, or a subject with rows of its own."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from truestep.adapters.loading import load_value
from truestep.adapters.origin import Origin
from truestep.core.errors import UsageError, unknown
from truestep.spec.optim import RULES, get_rule
from truestep.spec.optim.rule import Rule
from truestep.suite.lbfgs import catalog as lbfgs
from truestep.suite.loop import catalog as loop
from truestep.suite.row import RowTarget


@dataclass(frozen=True)
class _Package:
    names: Collection[str]
    offered: Callable[[str], Collection[str]]
    option_names: Callable[[str], Collection[str]]
    targets: Callable[[str | Origin, str, Mapping[str, Any], Mapping[str, str]], list[RowTarget]]
    candidates: Callable[[Origin], Sequence[str]] = lambda origin: ()  # for `identify`
    omissions: Collection[str] = ()  # the kinds of case that `--without` can leave out


_PACKAGES = (
    _Package(
        lbfgs.NAMES,
        lambda library: ["lbfgs"] if library in ("numpy", "torch") else [],
        lambda name: lbfgs.OPTION_NAMES,
        lbfgs.lbfgs_targets,
        lbfgs.candidates,
        lbfgs.OMISSIONS,
    ),
    _Package(loop.NAMES, loop.offered, loop.option_names, loop.loop_targets),
)


@dataclass(frozen=True)
class Subject:
    """L-BFGS, a schedule or the like. `title` has the dialect, if one was given."""

    title: str
    package: _Package

    @property
    def name(self) -> str:
        return self.title.partition("@")[0]


_SUBJECTS = {name: each for each in _PACKAGES for name in each.names if "@" not in name}
RULE_NAMES = (*RULES, *_SUBJECTS)
OMISSIONS = tuple(kind for each in _PACKAGES for kind in each.omissions)


def subjects_of(library: str) -> Sequence[Subject]:
    return [Subject(name, each) for each in _PACKAGES for name in each.offered(library)]


def subjects_like(origin: Origin) -> Sequence[Subject]:
    return [Subject(name, each) for each in _PACKAGES for name in each.candidates(origin)]


def find_subject(name: Any) -> Rule | Subject:
    if isinstance(name, str) and (package := _SUBJECTS.get(name.partition("@")[0])):
        return Subject(name, package)
    return find_rule(name)


def find_rule(name: Any) -> Rule:
    if callable(name):
        raise UsageError("a rule of your own must be decorated with define_rule")
    if isinstance(name, str) and (":" in name or name.endswith(".py")):
        if not isinstance(found := load_value(name, "rule"), Rule):
            raise UsageError(f"{name} is no rule; decorate its equations with define_rule")
        return found
    if isinstance(name, str) and (plain := name.partition("@")[0]) not in RULES:
        if plain in _SUBJECTS:
            raise UsageError(f"{plain} is no elementwise rule, and only those are taken here")
        raise unknown("rule", plain, RULE_NAMES)
    return get_rule(name)
