"""Ops along axes. As in torch, a `dim` of None or of no axes means all of them."""

import builtins
from collections.abc import Callable

import numpy as np

from truestep.core.shapes import reduced_axes
from truestep.impl.numbers import Array
from truestep.impl.ops.arrays import (
    Axes,
    Exponentials,
    average,
    count,
    largest,
    softmax_pullback,
    total,
    widened,
)
from truestep.impl.ops.calling import Sizes, op, vjp
from truestep.impl.ops.kernels import Linearized

__all__ = [
    "log_softmax", "log_softmax_vjp", "logsumexp", "logsumexp_vjp", "max", "max_vjp", "mean",
    "mean_vjp", "softmax", "softmax_vjp", "sum", "sum_vjp", "var", "var_vjp",
]  # fmt: skip


def _reduced(
    input: Array, axes: Axes, keepdim: bool, kept: Array, pullback: Callable[[Array], Array]
) -> Linearized:
    """`kept` and the cotangent that `pullback` gets have every axis of the input."""
    return Linearized(
        kept if keepdim else np.squeeze(kept, axes),
        lambda u: np.broadcast_to(pullback(u.reshape(kept.shape)), input.shape),
    )


@op
def sum(input: Array, dim: Sizes | None = None, keepdim: bool = False) -> Linearized:
    axes = reduced_axes(input.ndim, dim)
    return _reduced(input, axes, keepdim, total(input, axes), lambda u: u)


@op
def mean(input: Array, dim: Sizes | None = None, keepdim: bool = False) -> Linearized:
    axes = reduced_axes(input.ndim, dim)
    value = average(widened(input), axes)
    return _reduced(input, axes, keepdim, value, lambda u: u / count(input, axes))


@op
def var(
    input: Array, dim: Sizes | None = None, *, correction: int = 1, keepdim: bool = False
) -> Linearized:
    """Σ(input − mean)²/(n − correction)."""
    axes, x = reduced_axes(input.ndim, dim), widened(input)
    deviation = x - average(x, axes)
    divisor = builtins.max(count(x, axes) - correction, 0)
    value = total(deviation * deviation, axes) / divisor
    return _reduced(input, axes, keepdim, value, lambda u: u * (2 * deviation / divisor))


@op
def max(input: Array, dim: Sizes | None = None, keepdim: bool = False) -> Linearized:
    """torch's `amax`. NaN wins. Tied maxima share the cotangent equally."""
    axes = reduced_axes(input.ndim, dim)
    top = largest(input, axes)

    def pullback(u: Array) -> Array:
        wins = (input == top) | np.isnan(input)
        return np.where(wins, u / total(wins, axes), 0)

    return _reduced(input, axes, keepdim, top, pullback)


@op
def logsumexp(input: Array, dim: Sizes | None = None, keepdim: bool = False) -> Linearized:
    axes = reduced_axes(input.ndim, dim)
    parts = Exponentials(input, axes)
    return _reduced(input, axes, keepdim, parts.logsumexp(), lambda u: u * parts.softmax())


@op
def softmax(input: Array, dim: int = -1) -> Linearized:
    axes = reduced_axes(input.ndim, dim)
    shares = Exponentials(input, axes).softmax()
    return Linearized(shares, lambda u: softmax_pullback(u, shares, axes))


@op
def log_softmax(input: Array, dim: int = -1) -> Linearized:
    axes = reduced_axes(input.ndim, dim)
    parts = Exponentials(input, axes)
    return Linearized(parts.log_softmax(), lambda u: u - parts.softmax() * total(u, axes))


sum_vjp = vjp(sum)
mean_vjp = vjp(mean)
var_vjp = vjp(var)
max_vjp = vjp(max)
logsumexp_vjp = vjp(logsumexp)
softmax_vjp = vjp(softmax)
log_softmax_vjp = vjp(log_softmax)
