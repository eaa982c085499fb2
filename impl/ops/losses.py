"""Losses."""

from typing import Literal

import numpy as np

from truestep.core.families import class_axis
from truestep.impl.numbers import Array
from truestep.impl.ops.arrays import (
    Exponentials,
    asarray,
    constant,
    namespace,
    sigmoids,
    softplus_excess,
    total,
    widened,
)
from truestep.impl.ops.calling import Real, op, vjp
from truestep.impl.ops.kernels import Linearized, Pullback

__all__ = [
    "binary_cross_entropy_with_logits", "binary_cross_entropy_with_logits_vjp", "cross_entropy",
    "cross_entropy_vjp", "mse_loss", "mse_loss_vjp",
]  # fmt: skip

Reduction = Literal["mean", "sum", "none"]


def _reduced(
    losses: Array, reduction: Reduction, *pullbacks: Pullback | None, count: int | None = None
) -> Linearized:
    """The pullbacks get the cotangent of each loss. A mean is over `count`, or else over all."""
    if reduction == "none":
        return Linearized(losses, *pullbacks)
    divisor = 1 if reduction == "sum" else losses.size if count is None else count
    value = total(widened(losses).reshape(-1), (0,))[0] / divisor
    return Linearized(
        value, *pullbacks, prepare=lambda u: np.broadcast_to(u / divisor, losses.shape)
    )


@op
def mse_loss(input: Array, target: Array, *, reduction: Reduction = "mean") -> Linearized:
    error = widened(input) - target
    return _reduced(error * error, reduction, lambda u: 2 * error * u, lambda u: -2 * error * u)


@op
def binary_cross_entropy_with_logits(
    input: Array, target: Array, *, reduction: Reduction = "mean"
) -> Linearized:
    def by_input(u: Array) -> Array:
        gate, rest = sigmoids(input)
        return u * np.where(input < 0, gate - target, (1 - target) - rest)

    losses = input * np.where(input < 0, -target, 1 - target) + softplus_excess(input)
    return _reduced(losses, reduction, by_input, lambda u: -input * u)


@op
def cross_entropy(
    input: Array,
    target: Array,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: Real = 0.0,
) -> Linearized:
    """For logits (C,) or (N, C, …). The target holds class indices, or weights in their shape."""
    axis = class_axis(input.shape)
    parts = Exponentials(input, (axis,))
    surprise, is_soft = -parts.log_softmax(), target.shape == input.shape
    own = constant(1 - label_smoothing, input)
    even = constant(label_smoothing / input.shape[axis], input)
    weights = (target if is_soft else _one_hot(target, input, axis)) * own + even
    # A class with no weight adds nothing, even if its logit is infinite.
    terms = np.where((weights == 0) & (np.isinf(input) | np.isinf(surprise)), 0, weights * surprise)
    counted = namespace(input).ones((), bool) if is_soft else target != ignore_index
    losses = np.where(counted, np.squeeze(total(terms, (axis,)), axis), 0)

    def by_input(u: Array) -> Array:
        shares = parts.softmax() * total(weights, (axis,)) if is_soft else parts.softmax()
        gradient = np.expand_dims(u, axis) * (shares - weights)
        return gradient if is_soft else np.where(np.expand_dims(counted, axis), gradient, 0)

    def by_target(u: Array) -> Array:
        return asarray(np.expand_dims(u, axis) * own * surprise)

    if is_soft:
        return _reduced(losses, reduction, by_input, by_target)
    return _reduced(losses, reduction, by_input, None, count=int(np.count_nonzero(counted)))


def _one_hot(target: Array, input: Array, axis: int) -> Array:
    classes = namespace(input).arange(input.shape[axis]).reshape(-1, *[1] * (input.ndim - axis - 1))
    return asarray(np.expand_dims(target, axis) == classes).astype(input.dtype)


mse_loss_vjp = vjp(mse_loss)
binary_cross_entropy_with_logits_vjp = vjp(binary_cross_entropy_with_logits)
cross_entropy_vjp = vjp(cross_entropy)
