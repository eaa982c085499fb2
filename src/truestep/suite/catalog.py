"""Turns a target's name or object, and what `--rule` and `--op` name, into what the suite runs."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from truestep.adapters.binding import argument_names, bind
from truestep.adapters.devices import OURS, current_device, require_cpu
from truestep.adapters.identification.black_box import BlackBox
from truestep.adapters.inputs.cases import FEATURES
from truestep.adapters.libraries import (
    get_library,
    in_own_dialect,
    library_arguments,
    library_targets,
    users_optimizer,
)
from truestep.adapters.loading import (
    Origin,
    find_rule,
    import_keras,
    load,
    origin_of,
    require_installed,
)
from truestep.adapters.numpy.optimizers import ImplTarget
from truestep.adapters.op_calls import omissions
from truestep.adapters.op_catalog import OP_LIBRARIES, library_ops
from truestep.adapters.torch_paths import PATH_FLAGS, chosen_paths
from truestep.adapters.users.catalog import users_op
from truestep.core.errors import UsageError, unknown
from truestep.core.op_table import OPS, get_op
from truestep.core.profiles import Assumptions
from truestep.core.signatures import OpSignature
from truestep.impl.devices import get_device
from truestep.judge.failure import Refusal
from truestep.spec.optim import get_rule
from truestep.spec.optim.lbfgs import NAMES as LBFGS_NAMES
from truestep.spec.optim.rule import Rule
from truestep.suite.lbfgs import row as lbfgs
from truestep.suite.loop import catalog as loop
from truestep.suite.programs import Program, program_optimizer, program_targets
from truestep.suite.request import NotOffered, Request, Target
from truestep.suite.row import RowTarget, Setup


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
OMISSIONS = tuple(kind for each in _PACKAGES for kind in each.omissions)


def subjects_of(library: str) -> Sequence[Subject]:
    return [Subject(name, each) for each in _PACKAGES for name in each.offered(library)]


def subjects_like(origin: Origin) -> Sequence[Subject]:
    return [Subject(name, each) for each in _PACKAGES for name in each.candidates(origin)]


def find_subject(name: Any) -> Rule | Subject:
    if isinstance(name, str) and (package := _SUBJECTS.get(name.partition("@")[0])):
        return Subject(name, package)
    return find_rule(name)


LIBRARIES = tuple(dict.fromkeys([*OURS, *OP_LIBRARIES, "optax", "keras"]))


Rules = Sequence[Rule | Subject]


def built_in(
    target: str, rules: Rules, ops: Sequence[OpSignature], request: Request
) -> list[Target]:
    if request.library or (request.renames and not rules):
        raise UsageError(f"--map and --library are for your own target, not for {target}")
    library = "numpy" if target in OURS else target  # ours differ only in their device
    _require_device(library)
    if rules and not _rules_of(library):
        raise UsageError(f"the {library} target has ops only; leave out --rule, or check optax")
    if ops and library not in OP_LIBRARIES:
        raise UsageError(f"the {library} target has optimizers only; leave out --op")
    are_named = bool(rules or ops)
    if not are_named:
        rules, ops = _subjects_taking(library, request)
    taken = dict.fromkeys(name for op in ops for name in op.attributes)
    for name in () if rules else request.settings:
        if name not in taken:
            raise unknown("attribute", name, taken)
    found: list[Target] = []
    for rule in rules:
        if not _is_offered(library, rule):
            found.append(NotOffered(f"{target} has no {rule.name}", rule.name))
            continue
        only_ops = set(taken) - set(_arguments(library, rule))
        settings = {name: x for name, x in request.settings.items() if name not in only_ops}
        found += _paths(library, rule, replace(request, settings=settings))
    return [*found, *library_ops(library, [request.of(op) for op in ops], are_named)]


def _require_device(library: str) -> None:
    if library == "numpy":
        get_device(current_device())
    elif library == "torch":
        require_installed("torch", "the torch target")
        from truestep.adapters.torch import require_device

        require_device()
    else:
        require_cpu(library)


def _rules_of(library: str) -> Rules:
    names = get_library(library).optimizers
    return [*map(get_rule, names), *subjects_of(library)]


def _is_offered(library: str, rule: Rule | Subject) -> bool:
    if isinstance(rule, Rule) and rule.choice is None:
        raise UsageError(f"a rule of your own needs a target of your own, and not {library}")
    return any(each.name == rule.name for each in _rules_of(library))


def _subjects_taking(library: str, request: Request) -> tuple[Rules, list[OpSignature]]:
    """With no rule or op named, those that have every argument that was set."""
    takes = {x: _arguments(library, x) for x in _rules_of(library) if request.rank is None}
    all_ops = list(OPS.values()) if library in OP_LIBRARIES else []
    listed = (*takes.values(), *(op.attributes for op in all_ops))
    every = dict.fromkeys(name for names in listed for name in names)
    for name in request.settings:
        if name not in every:
            raise unknown("option", name, every)
    wanted = set(request.settings)

    def takes_all(rule: Rule | Subject) -> bool:
        flags = PATH_FLAGS if isinstance(rule, Rule) else ()  # a missing path is a skipped row
        return wanted <= {*takes[rule], *flags}

    rules, ops = list(filter(takes_all, takes)), [x for x in all_ops if wanted <= set(x.attributes)]
    if not rules and not ops:
        raise UsageError(f"no one rule or op has all of the options {', '.join(request.settings)}")
    return rules, ops


def _arguments(library: str, rule: Rule | Subject) -> Collection[str]:
    if isinstance(rule, Subject):
        return rule.package.option_names(rule.name)
    if library in ("optax", "keras"):
        return library_arguments(library, rule)
    return argument_names(_class_of(library, rule))


def _class_of(library: str, rule: Rule) -> Origin:
    origin = get_library(library).optimizer(rule)
    assert origin
    return origin


def _paths(library: str, rule: Rule | Subject, request: Request) -> Sequence[Target]:
    settings, renames = request.settings, request.renames
    if isinstance(rule, Subject):
        return rule.package.targets(library, rule.title, settings, renames)
    if library in ("optax", "keras"):
        return library_targets(library, rule, settings, renames)
    origin = _class_of(library, rule)
    if library == "torch":
        return _torch_paths(origin, rule, request)
    return [ImplTarget(replace(bind(origin, rule, settings, renames), advice=None))]


def _torch_paths(origin: Origin, rule: Rule, request: Request) -> list[Target]:
    from truestep.adapters.torch.optimizers import TorchTarget

    state_map = get_library("torch").state_map(rule)
    settings = {key: x for key, x in request.settings.items() if key not in PATH_FLAGS}
    found: list[Target] = []
    for path, flags in chosen_paths(request.settings).items():
        if flags["fused"] and "fused" not in argument_names(origin):
            bind(origin, rule, settings, request.renames)  # a bad setting is still an error
            found.append(NotOffered(f"{origin.name} has no fused path", rule.name, path))
        else:
            chosen = {"fused": True} if flags["fused"] else {"foreach": flags["foreach"]}
            binding = bind(origin, rule, settings | chosen, request.renames)
            found.append(TorchTarget(binding, path, state_map))
    return found


def is_library(target: Any) -> bool:
    return isinstance(target, str) and target in LIBRARIES


def find_targets(target: Any, request: Request) -> tuple[str, list[Target]]:
    """The target's name, and one adapter for each rule, path and op that is asked for."""
    ops = list(dict.fromkeys(map(get_op, request.ops)))
    _check_request(request, ops)
    if isinstance(target, Program):
        require_cpu("a program, which picks its own device,")
        own = list(dict.fromkeys(map(find_rule, request.rules)))
        return str(target), program_targets(target, own, ops, request)
    names = [in_own_dialect(target, x) if is_library(target) else x for x in request.rules]
    rules = list(dict.fromkeys(map(find_subject, names)))
    if is_library(target):
        return target, built_in(target, rules, ops, request)
    name, origin = _named_origin(target)
    return name, _users(origin, rules, ops, request)


def black_box(target: Any, request: Request) -> BlackBox:
    if isinstance(target, Program):
        bound = partial(program_optimizer, target, request=request)
        return BlackBox(str(target), bound, request.without)
    if is_library(target):
        raise UsageError("name one optimizer, as in torch.optim:AdamW or optax:adam")
    name, origin = _named_origin(target)
    bound = partial(users_optimizer, origin, settings=request.settings, renames=request.renames)
    return BlackBox(name, bound, request.without, partial(_passed_subjects, origin, request))


def _passed_subjects(origin: Origin, request: Request, assumed: Assumptions) -> list[str]:
    """A subject with rows of its own is told by those rows, on their ordinary cases."""
    setup = Setup(assumed, 0, frozenset({*OMISSIONS, "layouts"}), False, deadline=0)

    def passes(subject: Subject) -> bool:
        try:
            rows = subject.package.targets(origin, subject.title, request.settings, request.renames)
            return all(each.run(setup).verdict == "pass" for each in rows)
        except (Refusal, UsageError):
            return False

    return [each.title for each in subjects_like(origin) if passes(each)]


def _check_request(request: Request, ops: Sequence[OpSignature]) -> None:
    if request.rules and not ops and (request.rank is not None or request.library):
        raise UsageError("--rank and --library apply to ops, and only rules were asked for")
    of_ops = (x for op in ops or OPS.values() for x in omissions(op) if ops or not request.rules)
    known = dict.fromkeys([*FEATURES, *OMISSIONS, *of_ops])
    for each in sorted(request.without - set(known), key=str):
        raise unknown("kind of input", each, known)


def _named_origin(target: Any) -> tuple[str, Origin]:
    if not isinstance(target, str):
        origin = origin_of(target)
        return origin.name, origin
    if ":" not in target and not target.endswith(".py"):
        raise unknown("target", target, [*LIBRARIES, "file.py:name", "module:name"])
    if target.startswith(("keras:", "keras.")):
        import_keras()  # a bare import may pick a backend that is not installed
    return target, load(target)


def _users(
    origin: Origin, rules: Rules, ops: Sequence[OpSignature], request: Request
) -> list[Target]:
    if bool(rules) == bool(ops):
        raise UsageError(f"say what {origin.name} should be with either --rule or --op")
    found: list[Target] = []
    for rule in rules:
        if isinstance(rule, Subject):
            found += rule.package.targets(origin, rule.title, request.settings, request.renames)
        else:
            found.append(users_optimizer(origin, rule, request.settings, request.renames))
    return [*found, *(users_op(origin, request.of(op)) for op in ops)]
