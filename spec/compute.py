"""One optimizer step, op or VJP, evaluated in a chosen arithmetic."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from truestep.core.errors import UsageError, WorkLimitError
from truestep.core.op_table import get_op, with_outputs
from truestep.core.signatures import OpSignature
from truestep.spec.arithmetic.arrays import Objects, objects
from truestep.spec.arithmetic.evaluation import Arithmetic
from truestep.spec.arithmetic.exact import Exact
from truestep.spec.arithmetic.expression import Expression
from truestep.spec.ops import trace
from truestep.spec.ops.op import Trace
from truestep.spec.optim import get_rule
from truestep.spec.optim.rule import Rule

# Terms of one op. The exact arithmetic does some hundred thousand a second.
MAX_WORK = 2**22


def step(
    rule: str | Rule,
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
    shape = objects(param).shape
    steps_taken, buffers = chosen.split_state(state, resolved, shape)
    inputs = {name: objects(x) for name, x in {"param": param, "grad": grad, **buffers}.items()}
    chosen.require_shapes(inputs)
    running = chosen.running_numbers(state)
    traced = chosen.trace(shape, resolved, steps_taken, buffers, running)
    new = evaluate_named(traced, inputs, arithmetic)
    numbers = chosen.trace_running(resolved, steps_taken, running, shape)
    new |= {name: each[()] for name, each in evaluate_named(numbers, {}, arithmetic).items()}
    return new.pop("param"), {"step": steps_taken + 1, **new}


def forward(
    op: str | OpSignature,
    inputs: Sequence[Any],
    *,
    arithmetic: Arithmetic | None = None,
    **attributes: Any,
) -> Any:
    """The output, or a tuple of several. An optional input may be None, or left off the end."""
    signature, attributes = with_outputs(get_op(op), attributes)
    traced = _trace(signature, inputs, attributes)
    return signature.packed([*evaluate_named(traced.forward(), traced.reals, arithmetic).values()])


def vjp(
    op: str | OpSignature,
    inputs: Sequence[Any],
    cotangent: Any,
    *,
    arithmetic: Arithmetic | None = None,
    **attributes: Any,
) -> tuple[Objects | None, ...]:
    """The gradient of each input, or None if it has none, given the gradient of the output.

    For an op with several outputs, `cotangent` is a tuple.
    """
    signature, attributes = with_outputs(get_op(op), attributes)
    traced = _trace(signature, inputs, attributes)
    cotangents = [*map(objects, signature.per_output(cotangent, "cotangent"))]
    values = traced.reals | dict(zip(signature.cotangents, cotangents, strict=True))
    gradients = evaluate_named(traced.vjp(*(x.shape for x in cotangents)), values, arithmetic)
    return tuple(gradients.get(f"grad_{name}") for name in traced.names[: len(inputs)])


def _trace(signature: OpSignature, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> Trace:
    if not isinstance(inputs, tuple | list):
        raise UsageError(f"inputs must be a tuple of arrays, not {type(inputs).__name__}")
    given = signature.complete(inputs)
    arrays = [x if x is None or isinstance(x, np.ndarray) else objects(x) for x in given]
    shapes = [None if each is None else each.shape for each in arrays]
    if (work := signature.work(shapes, attributes)) > MAX_WORK:
        raise WorkLimitError(
            f"{signature.name} has {work:,} terms, past the spec's limit of {MAX_WORK:,}; "
            "use a slice, or a graph in float64 or binary128"
        )
    for at, role in enumerate(
        signature.roles_of([x if x is None else np.asarray(x) for x in given])
    ):
        if role in ("index", "mask"):
            arrays[at] = np.asarray(given[at])
    return trace(signature, arrays, attributes)


def evaluate_named(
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
