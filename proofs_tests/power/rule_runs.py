"""Runs a trial of a rule: on our update as plain array code, or on a torch optimizer class."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import lion_pytorch
import numpy as np
import schedulefree
import torch

from power.trials import Outputs, Trial
from truestep.adapters.inputs.layouts import place
from truestep.adapters.torch import LIBRARY as TORCH
from truestep.core.formats import get_format
from truestep.core.options import Options, RuleOptions
from truestep.impl import optim
from truestep.impl.numbers import COMPUTE_DTYPE
from truestep.impl.optim.first_order import FirstOrder
from truestep.impl.optim.schedule_free import Averaging
from truestep.impl.tracing import FLAGS
from truestep.judge.arrays import Array, to_numpy

# As `truestep.check` takes one: step(param, grad, state, **options).
StepFunction = Callable[..., tuple[Array, dict[str, Any]]]

PEERS: dict[type[FirstOrder], Any] = {
    **{
        getattr(optim, name): each
        for name, each in vars(torch.optim).items()
        if isinstance(each, type) and issubclass(getattr(optim, name, type), FirstOrder)
    },
    optim.Lion: lion_pytorch.Lion,
    optim.LAMB: None,  # no torch class has these two in the same dialect
    optim.AdEMAMix: None,
    optim.ScheduleFreeSGD: schedulefree.SGDScheduleFree,
    optim.ScheduleFreeAdamW: schedulefree.AdamWScheduleFree,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "sqrt": np.sqrt,
    "maximum": np.maximum,
    "excess": lambda left, right: np.where(left == np.inf, left, np.maximum(left - right, 0)),
    "by_sign": lambda x, *choices: np.select([x < 0, x == 0, x > 0], choices, x),
    "total": lambda x: _sum(x, (0, 1, 2)),
    "row_totals": lambda x: _sum(x, 2),
    "column_totals": lambda x: _sum(x, 1),
    "product": np.matmul,
    "row_gram": lambda x: x @ x.mT,
    "column_gram": lambda x: x.mT @ x,
}


def _sum(values: Array, axes: Any) -> Array:
    return values.sum(axes, np.float64, keepdims=True).astype(values.dtype)


class _Elements(np.ndarray[Any, Any]):
    """Stands in for a traced scalar, so that an update runs without being compiled."""

    def apply(self, operation: str, *others: Any) -> Any:
        return _FUNCTIONS[operation](self, *others).view(_Elements)


def our_step(ours: Any) -> StepFunction:
    """The constants and the update of one of our classes."""
    rule = ours._definition

    def step(param: Array, grad: Array, state: dict[str, Any], **options: Any) -> Any:
        shapes = dict.fromkeys(("param", *rule.buffer_names), param.shape)
        shapes |= rule.buffer_shapes(param.shape)

        def load(values: Any, shape: Any = ()) -> _Elements:
            """As a stack of matrices."""
            lengths = 1, 1, *shape
            stack = math.prod(lengths[:-2]), *lengths[-2:]
            held = np.full(shape, values, COMPUTE_DTYPE[param.dtype])
            return held.reshape(stack).view(_Elements)

        def store(values: Array, name: str) -> Array:
            return np.array(values, param.dtype).reshape(shapes[name])

        options, count = _for_tensor(rule, options, param), state["step"] + 1
        running = ours._advance(None, options, state) if issubclass(ours, Averaging) else {}
        if before := {name: state[name] for name in rule.numbers}:
            running = {**rule.advance(options | before, count), "before": before}
        constants = rule.constants(options | running, count)
        each = () if rule.is_staged else param.shape
        loaded = {name: x if type(x) in FLAGS else load(x, each) for name, x in constants.items()}
        # A buffer that the update starts by itself is not taken from the caller in the first step.
        given = (k for k, x in rule.buffers(options).items() if state["step"] or x is not None)
        held = (name for name in given if state[name] is not None)
        buffers = {name: load(state[name], shapes[name]) for name in held}
        arrays = load(param, param.shape), load(grad, param.shape)
        new = rule.update(*arrays, buffers, **loaded).result
        counts = {"step": count} | {x: running[x] for x in running if x in state}
        return store(new, "param"), {name: store(x, name) for name, x in buffers.items()} | counts

    named = inspect.Parameter.POSITIONAL_OR_KEYWORD
    arrays = [inspect.Parameter(name, named) for name in ("param", "grad", "state")]
    options = [inspect.Parameter(k, named, default=x) for k, x in rule.options.defaults.items()]
    step.__signature__ = inspect.Signature(arrays + options)  # type: ignore[attr-defined]
    return step


def _for_tensor(rule: Any, options: Options, param: Array) -> Options:
    return rule.for_tensor(options, param.shape, get_format(param.dtype))


def run_step(ours: Any, step: StepFunction, trial: Trial) -> Outputs:
    """`step` follows the rule of the class `ours`."""
    rule, (param, *grads) = ours._definition, trial.arrays
    assert param is not None
    options = _named(step, rule.options, trial.options)
    used = rule.buffers(_for_tensor(rule, trial.options, param))
    starts, shapes = dict.fromkeys(rule.buffer_names, 0.0) | used, rule.buffer_shapes(param.shape)
    buffers = {
        name: None if x is None else np.full_like(param, x, shape=shapes.get(name))
        for name, x in starts.items()
    }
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
    used = rule.buffers(_for_tensor(rule, trial.options, trial.arrays[0]))
    names = [*used, *_running(ours)] if is_peer else []
    for count, param.grad in enumerate(grads):
        optimizer.step()
        state = optimizer.param_groups[0] | optimizer.state[param]
        outputs |= _record(count, param, {name: state[name] for name in names})
    return outputs


def _running(ours: Any) -> dict[str, float]:
    """What a group or a tensor keeps beside its count, at the start."""
    start = {**getattr(ours, "_start", {}), **ours._definition.numbers}
    return {name: x for name, x in start.items() if name != "step"}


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
