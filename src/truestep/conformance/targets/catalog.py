"""Turns a target's name or object into the adapters that the suite runs."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from truestep.conformance.targets.base import OpTarget, OptimizerTarget
from truestep.conformance.targets.binding import Origin, argument_names, bind
from truestep.conformance.targets.function import FunctionTarget
from truestep.conformance.targets.impl_ops import ImplOp
from truestep.conformance.targets.impl_optimizer import ImplTarget
from truestep.conformance.targets.loading import load, origin_of
from truestep.core.errors import UsageError, summarize, unknown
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


Target = OptimizerTarget | OpTarget | NotOffered


@dataclass(frozen=True)
class Request:
    rules: Sequence[str]
    ops: Sequence[str]
    settings: Mapping[str, Any]
    renames: Mapping[str, str]


def find_targets(target: Any, request: Request) -> tuple[str, list[Target]]:
    """The target's name, and one adapter for each rule, path and op that is asked for."""
    rules = list(dict.fromkeys(map(get_rule, request.rules)))
    ops = list(dict.fromkeys(map(get_op, request.ops)))
    if ops and not rules and (request.settings or request.renames):
        raise UsageError("--set and --map apply to rules, and only ops were asked for")
    if not isinstance(target, str):
        origin = origin_of(target)
        return origin.name, _users(origin, rules, ops, request)
    if ":" in target or target.endswith(".py"):
        return target, _users(load(target), rules, ops, request)
    if target not in LIBRARIES:
        raise unknown("target", target, [*LIBRARIES, "file.py:name", "module:name"])
    class_of, paths_of, op_of = LIBRARIES[target]
    if not rules and not ops:
        rules = _rules_taking(request.settings, class_of)
        ops = [] if request.settings else list(OPS.values())
    found = [each for rule in rules for each in paths_of(class_of(rule), rule, request)]
    return target, [*found, *map(op_of, ops)]


def _rules_taking(settings: Mapping[str, Any], class_of: Callable[[Rule], Origin]) -> list[Rule]:
    takes = {rule: argument_names(class_of(rule)) for rule in RULES.values()}
    every = dict.fromkeys(name for names in takes.values() for name in names)
    for name in settings:
        if name not in every:
            raise unknown("option", name, every)
    wanted = set(settings) - set(_PATH_FLAGS)
    rules = [rule for rule, names in takes.items() if wanted <= set(names)]
    if not rules:
        raise UsageError(f"no one rule has all of the options {', '.join(settings)}")
    return rules


def _impl_class(rule: Rule) -> Origin:
    from truestep.impl import optim

    name = _CLASS_NAMES[rule.name]
    return Origin(getattr(optim, name), f"optim.{name}", ("from truestep.impl import optim",))


def _impl_paths(origin: Origin, rule: Rule, request: Request) -> list[Target]:
    return [ImplTarget(bind(origin, rule, request.settings, request.renames))]


def _impl_op(op: OpSignature) -> Target:
    return ImplOp(op)


def _torch_class(rule: Rule) -> Origin:
    name = _CLASS_NAMES[rule.name]
    return Origin(getattr(_import_torch().optim, name), f"torch.optim.{name}", ("import torch",))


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


def _torch_op(op: OpSignature) -> Target:
    _import_torch()
    from truestep.conformance.targets.torch_ops import TorchOp

    return TorchOp(op)


def _import_torch() -> Any:
    try:
        import torch
    except ImportError as error:
        raise UsageError(f"the torch target needs torch installed ({summarize(error)})") from None
    return torch


LIBRARIES = {
    "numpy": (_impl_class, _impl_paths, _impl_op),
    "torch": (_torch_class, _torch_paths, _torch_op),
}


def _users(
    origin: Origin, rules: Sequence[Rule], ops: Sequence[OpSignature], request: Request
) -> list[Target]:
    if not rules and not ops:
        raise UsageError(f"say what {origin.name} should be with --rule ({', '.join(RULES)})")
    if ops and (rules or origin.is_class):
        raise UsageError(f"--op needs a function of NumPy arrays, and no --rule: {origin.name}")
    return [_users_optimizer(origin, rule, request) for rule in rules]


def _users_optimizer(origin: Origin, rule: Rule, request: Request) -> Target:
    if _is_subclass(origin.unwrapped, "torch.optim"):
        from truestep.conformance.targets.torch_optimizer import TorchTarget

        return TorchTarget(bind(origin, rule, request.settings, request.renames))
    if _is_subclass(origin.unwrapped, "truestep.impl.optim"):
        return _impl_paths(origin, rule, request)[0]
    if origin.is_class:
        raise UsageError(f"the class {origin.name} must be a subclass of torch.optim.Optimizer")
    return FunctionTarget(bind(origin, rule, request.settings, request.renames))


def _is_subclass(value: Any, module: str) -> bool:
    """Of `module.Optimizer`. If the module was never imported, nothing can derive from it."""
    base = getattr(sys.modules.get(module), "Optimizer", None)
    return base is not None and isinstance(value, type) and issubclass(value, base)
