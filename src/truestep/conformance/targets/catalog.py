"""Turns a target's name or object into the adapters that the suite runs."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from truestep.conformance.targets.base import OpTarget, OptimizerTarget
from truestep.conformance.targets.binding import Origin, bind
from truestep.conformance.targets.function import FunctionTarget
from truestep.conformance.targets.impl_optimizer import ImplTarget
from truestep.conformance.targets.loading import load, origin_of
from truestep.conformance.targets.numpy_ops import NumpyOp
from truestep.core.errors import UsageError, summarize, unknown
from truestep.core.signatures import OPS, OpSignature
from truestep.spec.optim import RULES
from truestep.spec.optim.rule import Rule

_CLASS_NAMES = {
    "sgd": "SGD",
    "adagrad": "Adagrad",
    "adam": "Adam",
    "adamw": "AdamW",
    "rmsprop": "RMSprop",
}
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
    rules: Sequence[Rule]
    ops: Sequence[OpSignature]
    settings: Mapping[str, Any]
    renames: Mapping[str, str]


def find_targets(target: Any, request: Request) -> tuple[str, list[Target]]:
    """The target's name, and one adapter for each rule, path and op that is asked for."""
    if request.ops and not request.rules and (request.settings or request.renames):
        raise UsageError("--set and --map apply to rules, and only ops were asked for")
    if not isinstance(target, str):
        origin = origin_of(target)
        return origin.name, _users(origin, request)
    if ":" in target or target.endswith(".py"):
        return target, _users(load(target), request)
    libraries = {"numpy": (_impl_rule, _impl_op), "torch": (_torch_rule, _torch_op)}
    if target not in libraries:
        raise unknown("target", target, [*libraries, "file.py:name", "module:name"])
    for_rule, for_op = libraries[target]
    if request.rules or request.ops:
        found = [each for rule in request.rules for each in for_rule(rule, request)]
        return target, [*found, *map(for_op, request.ops)]
    if not (request.settings or request.renames):
        return find_targets(target, Request([*RULES.values()], [*OPS.values()], {}, {}))
    # With settings but no rule named, every rule that has those settings is checked.
    found, errors = [], []
    for rule in RULES.values():
        try:
            found += for_rule(rule, request)
        except UsageError as error:
            errors.append(error)
    if all(isinstance(each, NotOffered) for each in found):
        raise min(errors, key=lambda error: ("unknown" in str(error), "did you" not in str(error)))
    return target, found


def _impl_rule(rule: Rule, request: Request) -> list[Target]:
    from truestep.impl import optim

    name = _CLASS_NAMES[rule.name]
    origin = Origin(getattr(optim, name), f"optim.{name}", ("from truestep.impl import optim",))
    return [_impl_target(origin, rule, request)]


def _impl_target(origin: Origin, rule: Rule, request: Request) -> Target:
    # These classes take any keyword, only to name the nearest option in their error.
    for name in request.settings:
        if name not in (known := [*rule.options.options, "state_dtype"]):
            raise unknown(f"{rule.name} option", name, known)
    return ImplTarget(bind(origin, rule, 1, request.settings, request.renames))


def _impl_op(op: OpSignature) -> Target:
    from truestep.impl import ops

    forward, vjp = (
        Origin(getattr(ops, name), f"ops.{name}", ("from truestep.impl import ops",))
        for name in (op.name, f"{op.name}_vjp")
    )
    return NumpyOp(op, forward, vjp)


def _torch_rule(rule: Rule, request: Request) -> list[Target]:
    torch = _import_torch()
    from truestep.conformance.targets.torch_optimizer import Count, StateMap, TorchTarget

    name = _CLASS_NAMES[rule.name]
    origin = Origin(getattr(torch.optim, name), f"torch.optim.{name}", ("import torch",))
    has_fused = "fused" in origin.value([torch.zeros(1)]).defaults
    state_map = StateMap({each: each for each in rule.buffers}, Count("step"))
    settings = {key: x for key, x in request.settings.items() if key not in ("foreach", "fused")}
    found: list[Target] = []
    for path, flags in _chosen_paths(request.settings).items():
        if flags["fused"] and not has_fused:
            bind(origin, rule, 1, settings, request.renames)  # a bad setting is still an error
            found.append(NotOffered(rule, path, f"{origin.name} has no fused path"))
        else:
            chosen = {"fused": True} if flags["fused"] else {"foreach": flags["foreach"]}
            binding = bind(origin, rule, 1, settings | chosen, request.renames)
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


def _users(origin: Origin, request: Request) -> list[Target]:
    if not request.rules and not request.ops:
        raise UsageError(f"say what {origin.name} should be with --rule ({', '.join(RULES)})")
    if request.ops and (request.rules or isinstance(origin.value, type)):
        raise UsageError(f"--op needs a function of NumPy arrays, and no --rule: {origin.name}")
    found = [_users_optimizer(origin, rule, request) for rule in request.rules]
    return [*found, *(NumpyOp(op, origin) for op in request.ops)]


def _users_optimizer(origin: Origin, rule: Rule, request: Request) -> Target:
    value = getattr(origin.value, "func", origin.value)  # see through functools.partial
    if _is_subclass(value, "torch.optim"):
        from truestep.conformance.targets.torch_optimizer import TorchTarget

        return TorchTarget(bind(origin, rule, 1, request.settings, request.renames))
    if _is_subclass(value, "truestep.impl.optim"):
        return _impl_target(origin, rule, request)
    if isinstance(value, type):
        raise UsageError(f"the class {origin.name} must be a subclass of torch.optim.Optimizer")
    return FunctionTarget(bind(origin, rule, 3, request.settings, request.renames))


def _is_subclass(value: Any, module: str) -> bool:
    """Of `module.Optimizer`. If the module was never imported, nothing can derive from it."""
    base = getattr(sys.modules.get(module), "Optimizer", None)
    return base is not None and isinstance(value, type) and issubclass(value, base)
