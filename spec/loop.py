"""What surrounds an optimizer step, evaluated in a chosen arithmetic."""

from collections.abc import Mapping, Sequence
from typing import Any

from truestep.core.attributes import positive
from truestep.core.errors import UsageError
from truestep.spec.arithmetic.arrays import Objects, objects
from truestep.spec.arithmetic.evaluation import Arithmetic
from truestep.spec.arithmetic.exact import is_special
from truestep.spec.arithmetic.expression import Expression, lift, variable
from truestep.spec.compute import evaluate_named
from truestep.spec.optim import gradients
from truestep.spec.optim.gradients import accumulated
from truestep.spec.optim.rule import COUNT, checked_state
from truestep.spec.optim.sequences import get_schedule


def learning_rate(
    schedule: str,
    lr: Any,
    step: int,
    epoch: int,
    *,
    arithmetic: Arithmetic | None = None,
    **options: Any,
) -> Any:
    """The rate at a step and an epoch, both counted from 0."""
    rate = get_schedule(schedule).trace({"lr": lr, "step": step, "epoch": epoch, **options})
    return _values([rate], {}, arithmetic)[0].item()


def clip_grad_norm(
    grads: Sequence[Any],
    max_norm: Any,
    *,
    dialect: str | None = None,
    arithmetic: Arithmetic | None = None,
) -> tuple[list[Objects], Any]:
    """The clipped gradients, and their norm before clipping."""
    inputs, variables = _variables(_listed(grads, "grads"))
    limit, dialect = positive("max_norm", max_norm), gradients.read_clipping_dialect(dialect)
    clipped, norm = gradients.clip(variables, limit, dialect)
    *arrays, size = _values([*clipped, norm], inputs, arithmetic)
    return arrays, size.item()


def accumulate(
    batches: Sequence[Sequence[Any]], counts: Sequence[int], *, arithmetic: Arithmetic | None = None
) -> list[Objects]:
    """The gradients of all examples, from each micro-batch's list of mean gradients."""
    batches = [list(map(objects, _listed(x, "each batch"))) for x in _listed(batches, "batches")]
    counts = [COUNT.read("a count", each) for each in _listed(counts, "counts")]
    if len(counts) != len(batches) or not all(counts):
        raise UsageError(f"there must be {len(batches)} count(s), each at least 1, not {counts}")
    if len({tuple(each.shape for each in batch) for batch in batches}) > 1:
        raise UsageError("each batch must have gradients of the same number and shapes")
    tensors = map(_variables, zip(*batches, strict=True))
    return [_values([accumulated(x, counts)], inputs, arithmetic)[0] for inputs, x in tensors]


def unscale(
    scaled_grads: Sequence[Any],
    state: Mapping[str, Any] | None = None,
    *,
    arithmetic: Arithmetic | None = None,
    **options: Any,
) -> tuple[list[Objects] | None, dict[str, Any]]:
    """The gradients for the optimizer, or None if it must not step, and the scaler's new state.

    `state` is None at first, and then the last call's.
    """
    resolved = gradients.SCALING_OPTIONS.resolve(options)
    scale, streak = _scaler_state(state, resolved["init_scale"])
    inputs, variables = _variables(_listed(scaled_grads, "scaled_grads"))
    is_finite = not any(is_special(x) for each in inputs.values() for x in each.flat)
    new_scale, streak = gradients.next_scale(scale, streak, is_finite, resolved)
    grads = [gradients.unscaled(each, scale) for each in variables if is_finite]
    *arrays, value = _values([*grads, new_scale], inputs, arithmetic)
    return arrays if is_finite else None, {"scale": value.item(), "streak": streak}


def _scaler_state(state: Any, init_scale: Any) -> tuple[Expression, int]:
    known = {"scale": init_scale, "streak": 0}
    known |= checked_state(state, "loss_scaling", known)
    return lift(positive("scale", known["scale"])), COUNT.read("streak", known["streak"])


def _listed(items: Any, what: str) -> Sequence[Any]:
    if not isinstance(items, list | tuple) or not items:
        raise UsageError(f"{what} must be a list with at least one entry")
    return items


def _variables(arrays: Sequence[Any]) -> tuple[dict[str, Objects], list[Expression]]:
    inputs = {str(index): objects(each) for index, each in enumerate(arrays)}
    return inputs, [variable(name, each.shape) for name, each in inputs.items()]


def _values(
    outputs: Sequence[Expression], inputs: Mapping[str, Objects], arithmetic: Arithmetic | None
) -> list[Objects]:
    named = {str(index): each for index, each in enumerate(outputs)}
    return list(evaluate_named(named, inputs, arithmetic).values())
