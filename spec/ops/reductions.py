"""Sums, means and variances over axes."""

from typing import Any

from truestep.core.shapes import Shape, kept_shape, reduced_axes
from truestep.spec.arithmetic import tensors
from truestep.spec.arithmetic.expression import Expression
from truestep.spec.arithmetic.forms import any_of, in_accumulator_range, no_reassociation
from truestep.spec.arithmetic.tensors import broadcast_to, count_of, reshape, total
from truestep.spec.ops.types import Gradients


def sum(x: Expression, *, dim: Any, keepdim: bool) -> Expression:
    return finished(total(x, kept(x, dim)), x, dim, keepdim)


def sum_vjp(cotangent: Expression, x: Expression, *, dim: Any, keepdim: bool) -> Gradients:
    return (broadcast_to(reshape(cotangent, kept(x, dim)), x.shape),)


def mean(x: Expression, *, dim: Any, keepdim: bool) -> Expression:
    return finished(tensors.mean(x, kept(x, dim)), x, dim, keepdim)


def mean_vjp(cotangent: Expression, x: Expression, *, dim: Any, keepdim: bool) -> Gradients:
    shape = kept(x, dim)
    share = in_accumulator_range(reshape(cotangent, shape) / count_of(x, shape))
    return (broadcast_to(share, x.shape),)


def var(x: Expression, *, dim: Any, correction: int, keepdim: bool) -> Expression:
    shape = kept(x, dim)
    squares = tensors.squared_deviations(x, no_reassociation(x - tensors.mean(x, shape)), shape)
    count, divisor = count_of(x, shape), _divisor(x, shape, correction)
    return finished(
        any_of(squares / divisor, no_reassociation(squares / count) * count / divisor),
        x,
        dim,
        keepdim,
    )


def var_vjp(
    cotangent: Expression, x: Expression, *, dim: Any, correction: int, keepdim: bool
) -> Gradients:
    shape = kept(x, dim)
    deviations = no_reassociation(x - tensors.mean(x, shape))
    direct = no_reassociation(
        2 * reshape(cotangent, shape) * deviations / _divisor(x, shape, correction)
    )
    # Automatic differentiation goes through the mean too, where the terms add up to zero.
    return (any_of(direct, direct - total(direct, shape) / count_of(x, shape)),)


def _divisor(x: Expression, shape: Shape, correction: int) -> int:
    return max(count_of(x, shape) - correction, 0)


def kept(x: Expression, dim: Any) -> Shape:
    """The shape of a reduction over `dim`, with its axes kept."""
    return kept_shape(x.shape, reduced_axes(len(x.shape), dim))


def finished(result: Expression, x: Expression, dim: Any, keepdim: bool) -> Expression:
    """A result in the `kept` shape, in the shape that `keepdim` asks for."""
    axes = reduced_axes(len(x.shape), dim)
    rest = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
    return result if keepdim else reshape(result, rest)
