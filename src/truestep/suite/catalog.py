"""Turns a target's name or object, and what `--rule` and `--op` name, into what the suite runs."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from truestep.adapters.binding import Names, require_known
from truestep.adapters.devices import OURS, require_cpu
from truestep.adapters.identification.search import BlackBox
from truestep.adapters.inputs.cases import FEATURES
from truestep.adapters.libraries import (
    ADAPTERS,
    PATH_FLAGS,
    Library,
    get_library,
    in_own_dialect,
    users_optimizer,
)
from truestep.adapters.loading import (
    Origin,
    find_op,
    find_rule,
    import_keras,
    load,
    origin_of,
)
from truestep.adapters.op_calls import omissions, plain_case
from truestep.adapters.references.target import referenced_op
from truestep.adapters.users.catalog import users_op
from truestep.core.errors import UsageError, unknown
from truestep.core.op_table import OPS
from truestep.core.options import Options
from truestep.core.profiles import Assumptions
from truestep.core.schemes import SCALED_OPS, is_scaled
from truestep.core.signatures import OpSignature
from truestep.judge.failure import Refusal
from truestep.spec.optim import get_rule, is_built_in
from truestep.spec.optim.lbfgs import NAMES as LBFGS_NAMES
from truestep.spec.optim.rule import Rule
from truestep.spec.optim.sequences import is_joined
from truestep.suite.lbfgs import row as lbfgs
from truestep.suite.loop import catalog as loop
from truestep.suite.programs import Program, program_optimizer, program_targets
from truestep.suite.request import NotOffered, Request, Target
from truestep.suite.row import RowTarget, Setup
from truestep.suite.scaled import catalog as scaled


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
        LBFGS_NAMES,
        lambda library: ["lbfgs"] if library in ("numpy", "torch") else [],
        lambda name: lbfgs.OPTION_NAMES,
        lbfgs.lbfgs_targets,
        lbfgs.candidates,
        lbfgs.OMISSIONS,
    ),
    _Package(
        loop.NAMES, loop.offered, loop.option_names, loop.loop_targets, omissions=loop.OMISSIONS
    ),
)


@dataclass(frozen=True)
class _RowSubject:
    """L-BFGS, a schedule or the like. `title` has the dialect, if one was given."""

    title: str
    package: _Package

    @property
    def name(self) -> str:
        return self.title.partition("@")[0]


_SUBJECTS = {name: each for each in _PACKAGES for name in each.names if "@" not in name}
_OMISSIONS = tuple(kind for each in _PACKAGES for kind in each.omissions)
LIBRARIES = tuple(dict.fromkeys([*OURS, *ADAPTERS]))
_Rules = Sequence[Rule | _RowSubject]


def is_library(target: Any) -> bool:
    return isinstance(target, str) and target in LIBRARIES


def find_targets(target: Any, request: Request) -> tuple[str, list[Target]]:
    """The target's name, and one adapter for each rule, path and op that is asked for."""
    if any(map(is_scaled, request.ops)):
        return _with_scaled(target, request)
    found = list(dict.fromkeys(map(find_op, request.ops)))
    ops = [each for each in found if isinstance(each, OpSignature)]
    if len(ops) < len(found):
        return _against_reference(target, found, request)
    if request.example is not None:
        raise UsageError("--example is for an op that is a plain reference function or module")
    if (is_library(target) or isinstance(target, Program)) and not all(x.is_built_in for x in ops):
        raise UsageError(f"an op of your own needs a function of your own, and not {target}")
    _check_request(request, ops)
    if isinstance(target, Program):
        require_cpu("a program, which picks its own device,")
        own = list(dict.fromkeys(map(find_rule, request.rules)))
        return str(target), program_targets(target, own, ops, request)
    names = [in_own_dialect(target, x) if is_library(target) else x for x in request.rules]
    rules = list(dict.fromkeys(map(_find_subject, names)))
    if is_library(target):
        return target, _built_in(target, rules, ops, request)
    name, origin = named_origin(target)
    return name, _users(origin, rules, ops, request)


def _against_reference(
    target: Any, ops: Sequence[Any], request: Request
) -> tuple[str, list[Target]]:
    if is_library(target) or isinstance(target, Program):
        raise UsageError(f"a reference needs a function of your own, and not {target}")
    if ops[1:] or request.rules or request.renames or request.rank is not None:
        raise UsageError("a reference takes no other --op, and no --rule, --map or --rank")
    name, origin = named_origin(target)
    found = referenced_op(
        origin, ops[0], request.example, request.settings, request.library, request.of
    )
    _check_request(request, [found.op])
    return name, [found]


def _with_scaled(target: Any, request: Request) -> tuple[str, list[Target]]:
    """`quantize` and `scaled_matmul` have rows of their own, one for each scheme."""
    ops = [each for each in request.ops if is_scaled(each)]
    rest = replace(request, ops=[each for each in request.ops if not is_scaled(each)])
    _check_request(request, [])
    if isinstance(target, Program):
        raise UsageError(f"a program cannot be checked as {ops[0]}; give its results to check_op")
    if request.rank is not None or request.sizes or request.example is not None:
        raise UsageError(f"--rank, --sizes and --example do not apply to {ops[0]}")
    found = find_targets(target, rest)[1] if rest.ops or rest.rules else []
    if not is_library(target):
        name, origin = named_origin(target)
        return name, [*found, *(scaled.users_target(origin, op, request) for op in ops)]
    if request.library or request.renames:
        raise UsageError(f"--map and --library are for your own target, not for {target}")
    if target not in OURS:
        return target, [*found, *(NotOffered(f"{target} has no {op}", op) for op in ops)]
    return target, [*found, *(x for op in ops for x in scaled.our_targets(op, request.settings))]


def black_box(target: Any, request: Request) -> BlackBox:
    if isinstance(target, Program):
        bound = partial(program_optimizer, target, request=request)
        return BlackBox(str(target), bound, request.without)
    if is_library(target):
        raise UsageError("name one optimizer, as in torch.optim:AdamW or optax:adam")
    name, origin = named_origin(target)
    bound = partial(users_optimizer, origin, settings=request.settings, renames=request.renames)
    return BlackBox(name, bound, request.without, partial(_passed_subjects, origin, request))


def _find_subject(name: Any) -> Rule | _RowSubject:
    if isinstance(name, str) and is_joined(name):  # it is in the package of the schedules
        return _RowSubject(name, _SUBJECTS["constant"])
    if isinstance(name, str) and (package := _SUBJECTS.get(name.partition("@")[0])):
        return _RowSubject(name, package)
    return find_rule(name)


def _built_in(
    target: str, rules: _Rules, ops: Sequence[OpSignature], request: Request
) -> list[Target]:
    if request.library or (request.renames and not rules):
        raise UsageError(f"--map and --library are for your own target, not for {target}")
    library = get_library("numpy" if target in OURS else target)  # ours differ in their device
    library.require_device()
    offered = {each.name for each in _rules_of(library)} if rules else set()
    if rules and not offered:
        raise UsageError(
            f"the {library.name} target has ops only; leave out --rule, or check optax"
        )
    if ops and not library.has_ops:
        raise UsageError(f"the {library.name} target has optimizers only; leave out --op")
    are_named = bool(rules or ops)
    if not are_named:
        rules, ops = _subjects_taking(library, request)
    taken = dict.fromkeys(name for op in ops for name in op.attributes)
    require_known("attribute", () if rules else request.settings, taken)
    found: list[Target] = []
    for rule in rules:
        if isinstance(rule, Rule) and not is_built_in(rule):
            raise UsageError(
                f"a rule of your own needs a target of your own, and not {library.name}"
            )
        if are_named and rule.name not in offered and not is_joined(rule.name):
            found.append(NotOffered(f"{target} has no {rule.name}", rule.name))
            continue
        only_ops = set(taken) - set(_arguments(library, rule))
        settings = {name: x for name, x in request.settings.items() if name not in only_ops}
        found += _paths(library, rule, settings, request.renames)
    for op, limits in ((op, request.of(op).limits) for op in ops):
        if limits.fit(op, plain_case(op)) is not None:
            found.append(library.op(op, limits))
        elif are_named:  # otherwise an op with no case of the rank that was asked for is left out
            raise UsageError(limits.why_nothing_fits(op))
    if target in OURS and not (are_named or request.settings) and request.rank is None:
        found += (each for op in SCALED_OPS for each in scaled.our_targets(op, {}))
    return found


def _rules_of(library: Library) -> _Rules:
    subjects = [
        _RowSubject(name, each) for each in _PACKAGES for name in each.offered(library.name)
    ]
    return [*map(get_rule, library.optimizers), *subjects]


def _subjects_taking(library: Library, request: Request) -> tuple[_Rules, list[OpSignature]]:
    """With no rule or op named, those that have every argument that was set."""
    takes = {x: _arguments(library, x) for x in _rules_of(library) if request.rank is None}
    all_ops = list(OPS.values()) if library.has_ops else []
    listed = (*takes.values(), *(op.attributes for op in all_ops))
    every = dict.fromkeys(name for names in listed for name in names)
    require_known("option", request.settings, every)
    wanted = set(request.settings)

    def takes_all(rule: Rule | _RowSubject) -> bool:
        flags = PATH_FLAGS if isinstance(rule, Rule) else ()  # a missing path is a skipped row
        return wanted <= {*takes[rule], *flags}

    def fits(rule: Rule | _RowSubject) -> bool:
        """Two betas are not for a rule that has three, nor one ε for a rule that has two."""
        defaults = rule.options.defaults if isinstance(rule, Rule) else {}
        return all(np.size(x) == np.size(defaults.get(k, x)) for k, x in request.settings.items())

    rules, ops = list(filter(takes_all, takes)), [x for x in all_ops if wanted <= set(x.attributes)]
    rules = list(filter(fits, rules)) or rules  # if none does, each says why
    if not rules and not ops:
        raise UsageError(f"no one rule or op has all of the options {', '.join(request.settings)}")
    return rules, ops


def _arguments(library: Library, rule: Rule | _RowSubject) -> Collection[str]:
    if isinstance(rule, _RowSubject):
        return rule.package.option_names(rule.name)
    return library.argument_names(rule)


def _paths(
    library: Library, rule: Rule | _RowSubject, settings: Options, renames: Names
) -> Sequence[Target]:
    if isinstance(rule, _RowSubject):
        return rule.package.targets(library.name, rule.title, settings, renames)
    paths = library.own_targets(rule, settings, renames).items()
    return [NotOffered(x, rule.name, path) if isinstance(x, str) else x for path, x in paths]


def _passed_subjects(origin: Origin, request: Request, assumed: Assumptions) -> list[str]:
    """A subject with rows of its own is told by those rows, on their ordinary cases."""
    setup = Setup(assumed, 0, frozenset({*_OMISSIONS, "layouts"}), False, deadline=0)

    def passes(subject: _RowSubject) -> bool:
        try:
            rows = subject.package.targets(origin, subject.title, request.settings, request.renames)
            return all(each.run(setup).verdict == "pass" for each in rows)
        except (Refusal, UsageError):
            return False

    return [
        x for each in _PACKAGES for x in each.candidates(origin) if passes(_RowSubject(x, each))
    ]


def _check_request(request: Request, ops: Sequence[OpSignature]) -> None:
    if request.rules and not request.ops and (request.rank is not None or request.library):
        raise UsageError("--rank and --library apply to ops, and only rules were asked for")
    of_ops = (x for op in ops or OPS.values() for x in omissions(op) if ops or not request.rules)
    known = dict.fromkeys([*FEATURES, *_OMISSIONS, *of_ops])
    require_known("kind of input", sorted(request.without, key=str), known)


def named_origin(target: Any) -> tuple[str, Origin]:
    if not isinstance(target, str):
        origin = origin_of(target)
        return origin.name, origin
    if ":" not in target and not target.endswith(".py"):
        raise unknown("target", target, [*LIBRARIES, "file.py:name", "module:name"])
    if target.startswith(("keras:", "keras.")):
        import_keras()  # a bare import may pick a backend that is not installed
    return target, load(target)


def _users(
    origin: Origin, rules: _Rules, ops: Sequence[OpSignature], request: Request
) -> list[Target]:
    if bool(rules) == bool(ops):
        raise UsageError(f"say what {origin.name} should be with either --rule or --op")
    found: list[Target] = []
    for rule in rules:
        if isinstance(rule, _RowSubject):
            found += rule.package.targets(origin, rule.title, request.settings, request.renames)
        else:
            found.append(users_optimizer(origin, rule, request.settings, request.renames))
    return [*found, *(users_op(origin, request.of(op)) for op in ops)]
