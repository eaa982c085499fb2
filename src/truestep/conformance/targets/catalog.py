"""Turns a target's name or object into the adapters that the suite runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from truestep.conformance.inputs.cases import FEATURES
from truestep.conformance.row import RowTarget
from truestep.conformance.targets.base import OpTarget, OptimizerTarget
from truestep.conformance.targets.binding import Origin, argument_names, bind
from truestep.conformance.targets.function import FunctionTarget
from truestep.conformance.targets.impl_optimizer import ImplTarget
from truestep.conformance.targets.loading import is_subclass, load, origin_of, require_installed
from truestep.conformance.targets.op_catalog import OP_LIBRARIES, library_ops
from truestep.conformance.targets.op_request import OpRequest, omissions
from truestep.conformance.targets.users.survey import users_op
from truestep.core.errors import UsageError, unknown
from truestep.core.op_table import OPS, get_op
from truestep.core.signatures import OpSignature
from truestep.spec.optim import RULES, get_rule
from truestep.spec.optim.rule import Rule

_CLASS_NAMES = {
    "sgd": "SGD",
    "adagrad": "Adagrad",
    "adam": "Adam",
    "adamw": "AdamW",
    "rmsprop": "RMSprop",
}
_PATH_FLAGS = ("foreach", "fused")
_TORCH_PATHS = {
    "loop": {"foreach": False, "fused": False},
    "foreach": {"foreach": True, "fused": False},
    "fused": {"foreach": False, "fused": True},
}


@dataclass(frozen=True)
class NotOffered:
    """A path that a library has for other rules, but not for this one."""

    rule: Rule
    variant: str
    reason: str


Target = OptimizerTarget | OpTarget | RowTarget | NotOffered


@dataclass(frozen=True)
class Request:
    rules: Sequence[str]
    ops: Sequence[str]
    settings: Mapping[str, Any]
    renames: Mapping[str, str]
    rank: int | None = None
    without: frozenset[str] = frozenset()
    library: str | None = None

    def of(self, op: OpSignature) -> OpRequest:
        return OpRequest(op, self.settings, self.renames, self.rank, self.without, self.library)


def find_targets(target: Any, request: Request) -> tuple[str, list[Target]]:
    """The target's name, and one adapter for each rule, path and op that is asked for."""
    rules = list(dict.fromkeys(map(get_rule, request.rules)))
    ops = list(dict.fromkeys(map(get_op, request.ops)))
    if rules and not ops and (request.rank is not None or request.library):
        raise UsageError("--rank and --library apply to ops, and only rules were asked for")
    known = [
        *FEATURES,
        *(x for op in ops or OPS.values() for x in omissions(op) if ops or not rules),
    ]
    for each in sorted(request.without - set(known), key=str):
        raise unknown("kind of input", each, dict.fromkeys(known))
    if not isinstance(target, str):
        origin = origin_of(target)
        return origin.name, _users(origin, rules, ops, request)
    if ":" in target or target.endswith(".py"):
        return target, _users(load(target), rules, ops, request)
    if target not in OP_LIBRARIES:
        raise unknown("target", target, [*OP_LIBRARIES, "file.py:name", "module:name"])
    return target, _built_in(target, rules, ops, request)


def _built_in(
    library: str, rules: Sequence[Rule], ops: Sequence[OpSignature], request: Request
) -> list[Target]:
    if request.library or (request.renames and not rules):
        raise UsageError(f"--map and --library are for your own target, not for {library}")
    if rules and library not in _OPTIMIZERS:
        raise UsageError(f"the {library} target has ops only; leave out --rule")
    are_named = bool(rules or ops)
    if not are_named:
        rules, ops = _subjects_taking(library, request)
    taken = dict.fromkeys(name for op in ops for name in op.attributes)
    for name in () if rules else request.settings:
        if name not in taken:
            raise unknown("attribute", name, taken)
    found: list[Target] = []
    for rule in rules:
        class_of, paths_of = _OPTIMIZERS[library]
        only_ops = set(taken) - set(argument_names(class_of(rule)))
        settings = {name: x for name, x in request.settings.items() if name not in only_ops}
        found += paths_of(class_of(rule), rule, replace(request, settings=settings))
    return [*found, *library_ops(library, [request.of(op) for op in ops], are_named)]


def _subjects_taking(library: str, request: Request) -> tuple[list[Rule], list[OpSignature]]:
    """With no rule or op named, those that have every argument that was set."""
    has_rules = library in _OPTIMIZERS and request.rank is None
    takes = {x: argument_names(_OPTIMIZERS[library][0](x)) for x in RULES.values() if has_rules}
    listed = (*takes.values(), *(op.attributes for op in OPS.values()))
    every = dict.fromkeys(name for names in listed for name in names)
    for name in request.settings:
        if name not in every:
            raise unknown("option", name, every)
    wanted = set(request.settings)
    rules = [rule for rule, names in takes.items() if wanted - set(_PATH_FLAGS) <= set(names)]
    ops = [op for op in OPS.values() if wanted <= set(op.attributes)]
    if not rules and not ops:
        raise UsageError(f"no one rule or op has all of the options {', '.join(request.settings)}")
    return rules, ops


def _impl_class(rule: Rule) -> Origin:
    from truestep.impl import optim

    name = _CLASS_NAMES[rule.name]
    return Origin(getattr(optim, name), f"optim.{name}", ("from truestep.impl import optim",))


def _impl_paths(origin: Origin, rule: Rule, request: Request) -> list[Target]:
    return [ImplTarget(bind(origin, rule, request.settings, request.renames))]


def _torch_class(rule: Rule) -> Origin:
    torch, name = require_installed("torch", "the torch target"), _CLASS_NAMES[rule.name]
    return Origin(getattr(torch.optim, name), f"torch.optim.{name}", ("import torch",))


def _torch_paths(origin: Origin, rule: Rule, request: Request) -> list[Target]:
    from truestep.conformance.targets.torch_optimizer import Count, StateMap, TorchTarget

    state_map = StateMap({each: each for each in rule.buffers}, Count("step"))
    settings = {key: x for key, x in request.settings.items() if key not in _PATH_FLAGS}
    found: list[Target] = []
    for path, flags in _chosen_paths(request.settings).items():
        if flags["fused"] and "fused" not in argument_names(origin):
            bind(origin, rule, settings, request.renames)  # a bad setting is still an error
            found.append(NotOffered(rule, path, f"{origin.name} has no fused path"))
        else:
            chosen = {"fused": True} if flags["fused"] else {"foreach": flags["foreach"]}
            binding = bind(origin, rule, settings | chosen, request.renames)
            found.append(TorchTarget(binding, path, state_map))
    return found


def _chosen_paths(settings: Mapping[str, Any]) -> dict[str, dict[str, bool]]:
    paths = {
        path: flags
        for path, flags in _TORCH_PATHS.items()
        if all(settings.get(flag, value) is value for flag, value in flags.items())
    }
    if not paths:
        raise UsageError("foreach and fused must be true or false, and not both true")
    return paths


_OPTIMIZERS = {"numpy": (_impl_class, _impl_paths), "torch": (_torch_class, _torch_paths)}


def _users(
    origin: Origin, rules: Sequence[Rule], ops: Sequence[OpSignature], request: Request
) -> list[Target]:
    if bool(rules) == bool(ops):
        listed = ", ".join(RULES)
        raise UsageError(f"say what {origin.name} should be with either --rule ({listed}) or --op")
    found = [_users_optimizer(origin, rule, request) for rule in rules]
    return [*found, *(users_op(origin, request.of(op)) for op in ops)]


def _users_optimizer(origin: Origin, rule: Rule, request: Request) -> Target:
    if is_subclass(origin.unwrapped, "torch.optim", "Optimizer"):
        from truestep.conformance.targets.torch_optimizer import TorchTarget

        return TorchTarget(bind(origin, rule, request.settings, request.renames))
    if is_subclass(origin.unwrapped, "truestep.impl.optim", "Optimizer"):
        return _impl_paths(origin, rule, request)[0]
    if origin.is_class:
        raise UsageError(f"the class {origin.name} must be a subclass of torch.optim.Optimizer")
    return FunctionTarget(bind(origin, rule, request.settings, request.renames))
