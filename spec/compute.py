"""One optimizer step, op or VJP, evaluated in a chosen arithmetic."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from truestep.core.errors import UsageError
from truestep.core.op_table import get_op
from truestep.spec.arithmetic.evaluation import Arithmetic, Objects, objects
from truestep.spec.arithmetic.exact import Exact
from truestep.spec.arithmetic.expression import Expression
from truestep.spec.ops import trace_forward, trace_vjp
from truestep.spec.optim import get_rule


def step(
    rule: str,
    param: Any,
    grad: Any,
    state: Mapping[str, Any] | None = None,
    *,
    arithmetic: Arithmetic | None = None,
    **options: Any,
) -> tuple[Objects, dict[str, Any]]:
    """The new parameter and state. `state` is None at first, and then the last step's."""
    chosen = get_rule(rule)
    resolved = chosen.options.resolve(options)
    steps_taken, buffers = chosen.split_state(state, resolved)
    inputs = {"param": param, "grad": grad, **buffers}
    inputs = {name: objects(each) for name, each in inputs.items()}
    shape = inputs["param"].shape
    for name, each in inputs.items():
        if each.shape != shape:
            raise UsageError(f"{name} has shape {each.shape}, but param has shape {shape}")
    new = _evaluate(chosen.trace(shape, resolved, steps_taken, buffers), inputs, arithmetic)
    return new.pop("param"), {"step": steps_taken + 1, **new}


def forward(
    op: str,
    inputs: Sequence[Any],
    *,
    arithmetic: Arithmetic | None = None,
    **attributes: Any,
) -> Objects:
    """The op's output."""
    signature = get_op(op)
    arrays = [objects(each) for each in inputs]
    traced = trace_forward(signature, [each.shape for each in arrays], attributes)
    return _evaluate(traced, dict(zip(signature.inputs, arrays, strict=True)), arithmetic)["output"]


def vjp(
    op: str,
    inputs: Sequence[Any],
    cotangent: Any,
    *,
    arithmetic: Arithmetic | None = None,
    **attributes: Any,
) -> tuple[Objects, ...]:
    """The gradient of each input, given the gradient of the output."""
    signature = get_op(op)
    arrays, cotangent = [objects(each) for each in inputs], objects(cotangent)
    traced = trace_vjp(signature, [each.shape for each in arrays], cotangent.shape, attributes)
    named = {**dict(zip(signature.inputs, arrays, strict=True)), "cotangent": cotangent}
    return tuple(_evaluate(traced, named, arithmetic).values())


def _evaluate(
    traced: Mapping[str, Expression],
    inputs: Mapping[str, Objects],
    arithmetic: Arithmetic | None,
) -> dict[str, Objects]:
    if arithmetic is not None and (
        isinstance(arithmetic, type) or not hasattr(arithmetic, "evaluate")
    ):
        raise UsageError(f"arithmetic must be one such as Rounded('float32'), not {arithmetic!r}")
    values = (arithmetic or Exact()).evaluate(list(traced.values()), inputs)
    return {name: np.array(each) for name, each in zip(traced, values, strict=True)}
