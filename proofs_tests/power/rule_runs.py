"""Runs a trial of a rule: on our update as plain array code, or on a torch optimizer class."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import schedulefree
import torch

from power.trials import Outputs, Trial
from truestep.adapters.inputs.layouts import place
from truestep.adapters.torch import LIBRARY as TORCH
from truestep.core.options import Options, RuleOptions
from truestep.impl import optim
from truestep.impl.numbers import COMPUTE_DTYPE
from truestep.impl.optim.averaging import Averaging
from truestep.impl.optim.first_order import FirstOrder
from truestep.impl.tracing import FLAGS
from truestep.judge.arrays import Array, to_numpy

# As `truestep.check` takes one: step(param, grad, state, **options).
StepFunction = Callable[..., tuple[Array, dict[str, Any]]]

PEERS: dict[type[FirstOrder], Any] = {
    optim.SGD: torch.optim.SGD,
    optim.Adagrad: torch.optim.Adagrad,
    optim.Adam: torch.optim.Adam,
    optim.AdamW: torch.optim.AdamW,
    optim.RMSprop: torch.optim.RMSprop,
    optim.ScheduleFreeSGD: schedulefree.SGDScheduleFree,
    optim.ScheduleFreeAdamW: schedulefree.AdamWScheduleFree,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "sqrt": np.sqrt,
    "maximum": np.maximum,
    "excess": lambda left, right: np.where(left == np.inf, left, np.maximum(left - right, 0)).view(
        type(left)
    ),
}


class _Elements(np.ndarray[Any, Any]):
    """Stands in for a traced scalar, so that an update runs without being compiled."""

    def apply(self, operation: str, *others: Any) -> Any:
        return _FUNCTIONS[operation](self, *others)


def our_step(ours: Any) -> StepFunction:
    """The constants and the update of one of our classes."""
    rule = ours._definition

    def step(param: Array, grad: Array, state: dict[str, Any], **options: Any) -> Any:
        def load(values: Any) -> _Elements:
            return np.full(param.shape, values, COMPUTE_DTYPE[param.dtype]).ravel().view(_Elements)

        def store(values: Array) -> Array:
            return np.array(values, param.dtype).reshape(param.shape)

        running = ours._advance(None, options, state) if issubclass(ours, Averaging) else {}
        constants = rule.constants(options | running, state["step"] + 1)
        loaded = {name: x if type(x) in FLAGS else load(x) for name, x in constants.items()}
        buffers = {x: load(state[x]) for x in rule.buffers(options) if state[x] is not None}
        new = rule.update(load(param), load(grad), buffers, **loaded).result
        counts = {"step": state["step"] + 1} | {x: running[x] for x in running if x in state}
        return store(new), {name: store(x) for name, x in buffers.items()} | counts

    named = inspect.Parameter.POSITIONAL_OR_KEYWORD
    arrays = [inspect.Parameter(name, named) for name in ("param", "grad", "state")]
    options = [inspect.Parameter(k, named, default=x) for k, x in rule.options.defaults.items()]
    step.__signature__ = inspect.Signature(arrays + options)  # type: ignore[attr-defined]
    return step


def run_step(ours: Any, step: StepFunction, trial: Trial) -> Outputs:
    """`step` follows the rule of the class `ours`."""
    rule, (param, *grads) = ours._definition, trial.arrays
    assert param is not None
    options, used = _named(step, rule.options, trial.options), rule.buffers(trial.options)
    starts = dict.fromkeys(rule.buffer_names, 0.0) | used
    buffers = {name: None if x is None else np.full_like(param, x) for name, x in starts.items()}
    state = {**buffers, **_running(ours), "step": trial.start}
    outputs, param = Outputs(), param.copy()
    for count, grad in enumerate(grads):
        param, returned = step(param, grad, state, **options)
        state = state | returned
        outputs |= _record(count, param, {name: state[name] for name in (*used, *_running(ours))})
    return outputs


def run_class(ours: Any, optimizer_class: Any, trial: Trial) -> Outputs:
    """Only a peer's state is read, since another class may name or scale it in any way."""
    param, *grads = (TORCH.array(place(each)) for each in trial.arrays if each is not None)
    rule, outputs = ours._definition, Outputs()
    optimizer = optimizer_class([param], **_named(optimizer_class, rule.options, trial.options))
    if hasattr(optimizer, "train"):
        optimizer.train()
    is_peer = optimizer_class is PEERS[ours]
    names = [*rule.buffers(trial.options), *_running(ours)] if is_peer else []
    for count, param.grad in enumerate(grads):
        optimizer.step()
        state = optimizer.param_groups[0] | optimizer.state[param]
        outputs |= _record(count, param, {name: state[name] for name in names})
    return outputs


def _running(ours: Any) -> dict[str, float]:
    """What a group keeps beside its count, at the start."""
    return {name: x for name, x in getattr(ours, "_start", {}).items() if name != "step"}


def _named(target: Any, rule: RuleOptions, options: Options) -> Options:
    """The options that the target names. The others must be at their defaults."""
    named = inspect.signature(target).parameters
    if any(x != rule.defaults[name] for name, x in options.items() if name not in named):
        raise NotImplementedError
    return {name: x for name, x in options.items() if name in named}


def _record(count: int, param: Any, buffers: Mapping[str, Any]) -> Outputs:
    arrays = {"param": param, **buffers}
    return {
        f"{name} {count}": np.array(to_numpy(x, name) if torch.is_tensor(x) else x)
        for name, x in arrays.items()
    }
