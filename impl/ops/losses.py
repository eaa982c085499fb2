"""Losses."""

from typing import Any, Literal

import numpy as np

from truestep.core.families import class_axis
from truestep.impl.numbers import Array
from truestep.impl.ops.arrays import (
    Exponentials,
    asarray,
    constant,
    namespace,
    product,
    rows,
    sigmoids,
    softplus_excess,
    tanh_slope,
    total,
    widened,
)
from truestep.impl.ops.calling import Real, op, vjp
from truestep.impl.ops.kernels import Linearized, Pullback

__all__ = [
    "binary_cross_entropy_with_logits", "binary_cross_entropy_with_logits_vjp", "cross_entropy",
    "cross_entropy_vjp", "kl_div", "kl_div_vjp", "linear_cross_entropy", "linear_cross_entropy_vjp",
    "mse_loss", "mse_loss_vjp",
]  # fmt: skip

Reduction = Literal["mean", "sum", "none"]


def _reduced(
    losses: Array, reduction: Reduction, *pullbacks: Pullback | None, count: Any = None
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
def kl_div(
    input: Array,
    target: Array,
    *,
    reduction: Reduction | Literal["batchmean"] = "mean",
    log_target: bool = False,
) -> Linearized:
    """p·(log p − input), and 0 where p is. The target is p, or with `log_target` log p."""
    p, log_p = (np.exp(target), target) if log_target else (target, np.log(target))
    gap = log_p - input

    def times_p(values: Array) -> Array:
        return np.where(log_p == -np.inf, 0, p * values)

    def by_target(u: Array) -> Array:
        return u * (times_p(gap + 1) if log_target else gap + 1)

    if reduction == "batchmean":
        batch = len(input) if input.ndim else 1
        return _reduced(times_p(gap), "mean", lambda u: -p * u, by_target, count=batch)
    return _reduced(times_p(gap), reduction, lambda u: -p * u, by_target)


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


@op
def linear_cross_entropy(
    input: Array,
    linear_weight: Array,
    target: Array,
    *,
    linear_bias: Array | None = None,
    reduction: Reduction = "mean",
    ignore_index: int | None = -100,
    label_smoothing: Real = 0.0,
    z_loss: Real = 0.0,
    softcap: Real | None = None,
) -> Linearized:
    """The cross-entropy of `linear`'s capped logits, plus z_loss·logsumexp(logits)²."""
    counted = target.reshape(-1) != ignore_index
    hidden = np.where(counted[:, None], rows(input), 0)  # an ignored row may hold anything
    labels = np.where(counted, target.reshape(-1), 0)
    at_labels = namespace(input).arange(len(labels)), labels
    logits = product(hidden, linear_weight.mT)
    if linear_bias is not None:
        logits += linear_bias
    if softcap:
        cap = constant(softcap, input)
        scaled = logits / cap
        logits = cap * np.tanh(scaled)
    parts = Exponentials(logits, (1,))
    logs, lse = parts.log_softmax(), parts.logsumexp()
    own = constant(1 - label_smoothing, input)
    even = constant(label_smoothing / len(linear_weight), input)
    kept = -own * logs[at_labels]
    if label_smoothing:
        kept = kept - even * total(logs, (1,))[:, 0]
    if z_loss:
        kept = kept + (constant(z_loss, input) * lse * lse)[:, 0]
    count = asarray(np.count_nonzero(counted)).astype(input.dtype)  # a GPU is not waited for
    losses = _reduced(np.where(counted, kept, 0).reshape(target.shape), reduction, count=count)

    def by_logits(u: Array) -> Array:
        gradient = parts.softmax()
        if z_loss:
            gradient *= 1 + constant(2 * z_loss, input) * lse
        gradient -= even
        gradient[at_labels] -= own
        if softcap:
            gradient *= tanh_slope(scaled)
        gradient *= np.where(counted, losses.prepare(u).reshape(-1), 0)[:, None]
        return gradient

    return Linearized(
        losses.value,
        lambda u: product(u, linear_weight).reshape(input.shape),
        lambda u: product(u.mT, hidden),
        None,
        lambda u: u,
        prepare=by_logits,
    )


def _one_hot(target: Array, input: Array, axis: int) -> Array:
    classes = namespace(input).arange(input.shape[axis]).reshape(-1, *[1] * (input.ndim - axis - 1))
    return asarray(np.expand_dims(target, axis) == classes).astype(input.dtype)


mse_loss_vjp = vjp(mse_loss)
binary_cross_entropy_with_logits_vjp = vjp(binary_cross_entropy_with_logits)
cross_entropy_vjp = vjp(cross_entropy)
kl_div_vjp = vjp(kl_div)
linear_cross_entropy_vjp = vjp(linear_cross_entropy)
