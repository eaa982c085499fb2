"""One optimizer step, op or VJP, evaluated in a chosen arithmetic."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from truestep.core.errors import UsageError, WorkLimitError
from truestep.core.op_table import get_op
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
    steps_taken, buffers = chosen.split_state(state, resolved)
    inputs = {"param": param, "grad": grad, **buffers}
    inputs = {name: objects(each) for name, each in inputs.items()}
    shape = inputs["param"].shape
    for name, each in inputs.items():
        if each.shape != shape:
            raise UsageError(f"{name} has shape {each.shape}, but param has shape {shape}")
    running = chosen.running_numbers(state)
    traced = chosen.trace(shape, resolved, steps_taken, buffers, running)
    new = evaluate_named(traced, inputs, arithmetic)
    numbers = evaluate_named(chosen.trace_running(resolved, steps_taken, running), {}, arithmetic)
    new |= {name: each[()] for name, each in numbers.items()}
    return new.pop("param"), {"step": steps_taken + 1, **new}


def forward(
    op: str | OpSignature,
    inputs: Sequence[Any],
    *,
    arithmetic: Arithmetic | None = None,
    **attributes: Any,
) -> Any:
    """The output, or a tuple of several. An optional input may be None, or left off the end."""
    traced = _trace(signature := get_op(op), inputs, attributes)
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
    signature = get_op(op)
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
    for at, role in enumerate(signature.roles(shapes)):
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
