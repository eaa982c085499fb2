"""Sums, means and variances over axes, and the softmax with its logarithm and its logsumexp."""

from functools import cached_property
from typing import Any

import numpy as np

from truestep.core.op_table import OPS
from truestep.core.shapes import Shape, kept_shape, reduced_axes
from truestep.spec.arithmetic import tensors
from truestep.spec.arithmetic.expression import Expression, Operand
from truestep.spec.arithmetic.forms import (
    any_of,
    between,
    extra_roundings,
    in_accumulator_range,
    no_reassociation,
    saved,
    undecided_unless,
)
from truestep.spec.arithmetic.primitives import by_sign, exp, log
from truestep.spec.arithmetic.tensors import (
    broadcast_to,
    count_of,
    greatest,
    reshape,
    select,
    shifted_exp,
    take,
    total,
)
from truestep.spec.ops.op import Gradients, Mask, Optional
from truestep.spec.ops.own import define_op


@define_op(OPS["sum"])
def sum(x: Expression, *, dim: Any, keepdim: bool) -> Expression:
    return finished(total(x, kept(x, dim)), x, dim, keepdim)


@define_op(OPS["mean"])
def mean(x: Expression, *, dim: Any, keepdim: bool) -> Any:
    return sum(x, dim, keepdim) / count_of(x, kept(x, dim))


@define_op(OPS["var"])
def var(x: Expression, *, dim: Any, correction: int, keepdim: bool) -> Any:
    deviations = x - mean(x, dim, keepdim=True)
    return sum(deviations**2, dim, keepdim) / _divisor(x, kept(x, dim), correction)


@define_op(OPS["logsumexp"])
def logsumexp(x: Expression, *, dim: Any, keepdim: bool) -> Expression:
    return log(sum(exp(x), dim, keepdim))


@define_op(OPS["softmax"])
def softmax(x: Expression, *, dim: int) -> Any:
    return exp(x) / sum(exp(x), dim, keepdim=True)


@define_op(OPS["log_softmax"])
def log_softmax(x: Expression, *, dim: int) -> Expression:
    return x - log(sum(exp(x), dim, keepdim=True))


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


# Admitted forms and VJPs


@sum.define_vjp
def _sum_vjp(cotangent: Expression, x: Expression, *, dim: Any, keepdim: bool) -> Gradients:
    return (broadcast_to(reshape(cotangent, kept(x, dim)), x.shape),)


@mean.define_forms
def _mean_forms(x: Expression, *, dim: Any, keepdim: bool) -> Expression:
    return finished(tensors.mean(x, kept(x, dim)), x, dim, keepdim)


@mean.define_vjp
def _mean_vjp(cotangent: Expression, x: Expression, *, dim: Any, keepdim: bool) -> Gradients:
    shape = kept(x, dim)
    share = in_accumulator_range(reshape(cotangent, shape) / count_of(x, shape))
    return (broadcast_to(share, x.shape),)


@var.define_forms
def _var_forms(x: Expression, *, dim: Any, correction: int, keepdim: bool) -> Expression:
    shape = kept(x, dim)
    squares = tensors.squared_deviations(x, no_reassociation(x - tensors.mean(x, shape)), shape)
    count, divisor = count_of(x, shape), _divisor(x, shape, correction)
    return finished(
        any_of(squares / divisor, no_reassociation(squares / count) * count / divisor),
        x,
        dim,
        keepdim,
    )


@var.define_vjp
def _var_vjp(
    cotangent: Expression, x: Expression, *, dim: Any, correction: int, keepdim: bool
) -> Gradients:
    shape = kept(x, dim)
    deviations = no_reassociation(x - tensors.mean(x, shape))
    direct = no_reassociation(
        2 * reshape(cotangent, shape) * deviations / _divisor(x, shape, correction)
    )
    # Automatic differentiation goes through the mean too, where the terms add up to zero.
    return (any_of(direct, direct - total(direct, shape) / count_of(x, shape)),)


class Rows:
    """The forms of a softmax over the rows of `x` that reduce to `shape`.

    Each takes the greatest value out first. If `visible` is given, only those elements count. Rows
    then run along the axis before the last. One with nothing visible has a softmax of 0.
    """

    def __init__(self, x: Expression, shape: Shape, visible: Mask | None = None) -> None:
        self._given, self._visible, self.shape = x, visible, shape
        self.is_empty: Mask = np.zeros((), bool)
        if visible is not None:  # a visible value stands in for the hidden ones
            *rows, _, last = np.indices(shape, sparse=True)
            first = (*rows, visible.argmax(-2, keepdims=True), last)
            x = select(visible, x, take([x], np.ravel_multi_index(first, x.shape)))
            self.is_empty = ~np.asarray(visible.any(-2, keepdims=True))
        self._x = x
        top = greatest(x, shape)
        # It may be scaled by log₂e before the shift.
        self._greatest = undecided_unless(top, 3 * top / 2)
        self._shifted = no_reassociation(x - self._greatest)
        self.weights = self.masked(shifted_exp(self._shifted, x, shape))
        self.sum = total(self.weights, shape)
        if self.is_empty.any():
            self.sum = select(self.is_empty, 1, self.sum)
        self._log_sum = log(self.sum)
        # In base 2, x is scaled by a rounded log₂e first, and the result by a rounded ln 2 last.
        in_base_two = extra_roundings(
            no_reassociation(extra_roundings(self._greatest, 0, 2) + self._log_sum), 0, 2
        )
        self.logsumexp = any_of(self._greatest + self._log_sum, in_base_two)
        # The second form has its three terms in any order, so it covers x − logsumexp.
        self.log_softmax = any_of(self._shifted - self._log_sum, x - self._greatest - self._log_sum)

    @cached_property
    def softmax(self) -> Expression:
        return self.softmax_or(self.log_softmax)

    def softmax_or(self, logarithm: Expression) -> Expression:
        """The softmax as a quotient, or from this form of its logarithm."""
        return any_of(self.weights / self.sum, self.masked(exp(logarithm)))

    def through_softmax(
        self, u: Expression, y: Expression, *inner: Expression, by_logsumexp: Optional = None
    ) -> Expression:
        """y·(u − Σuy), where `inner` holds further forms of that sum.

        `by_logsumexp` is the cotangent of the rows' logsumexp, which adds to u.
        """
        mean = any_of(
            total(u * y, self.shape), total(u * self.weights, self.shape) / self.sum, *inner
        )
        if by_logsumexp is None:
            return self.through_shift(y * u - y * mean, 0)
        return self.through_shift(y * u - y * mean + y * by_logsumexp, by_logsumexp)

    def through_log_softmax(self, u: Expression) -> Expression:
        y = self.softmax_or(saved(self.log_softmax))
        return self.through_shift(u - y * total(u, self.shape), 0)

    def through_shift(self, gradient: Expression, row_sum: Operand) -> Expression:
        """Automatic differentiation may go through the shift too, whose gradient is exactly 0.

        It then hands what `gradient` lacks of its `row_sum` to the greatest value.
        """
        if not np.prod(self._x.shape):
            return gradient
        gradient = no_reassociation(gradient)
        lacking = between(0, no_reassociation(row_sum - total(gradient, self.shape)))
        mended = gradient + lacking
        return any_of(
            gradient, by_sign(self._shifted, negative=gradient, zero=mended, positive=mended)
        )

    def masked(self, value: Expression) -> Expression:
        """Code may add −∞ to a hidden element, so one that is not finite spoils its row."""
        return value if self._visible is None else select(self._visible, value, 0 * self._given)


@logsumexp.define_forms
def _logsumexp_forms(x: Expression, *, dim: Any, keepdim: bool) -> Expression:
    return finished(in_accumulator_range(Rows(x, kept(x, dim)).logsumexp), x, dim, keepdim)


@logsumexp.define_vjp
def _logsumexp_vjp(cotangent: Expression, x: Expression, *, dim: Any, keepdim: bool) -> Gradients:
    rows = Rows(x, kept(x, dim))
    u = reshape(cotangent, rows.shape)
    by_quotient = rows.through_shift(u * rows.weights / rows.sum, u)
    from_output = u * rows.softmax_or(x - saved(rows.logsumexp))
    return (in_accumulator_range(any_of(by_quotient, from_output)),)


@softmax.define_forms
def _softmax_forms(x: Expression, *, dim: int) -> Expression:
    return in_accumulator_range(Rows(x, kept(x, dim)).softmax)


@softmax.define_vjp
def _softmax_vjp(cotangent: Expression, x: Expression, *, dim: int) -> Gradients:
    rows = Rows(x, kept(x, dim))
    # The rule for a quotient divides by the sum twice, so each term may underflow.
    by_sum = total(cotangent * rows.weights / rows.sum / rows.sum, rows.shape) * rows.sum
    return (in_accumulator_range(rows.through_softmax(cotangent, saved(rows.softmax), by_sum)),)


@log_softmax.define_forms
def _log_softmax_forms(x: Expression, *, dim: int) -> Expression:
    return in_accumulator_range(Rows(x, kept(x, dim)).log_softmax)


@log_softmax.define_vjp
def _log_softmax_vjp(cotangent: Expression, x: Expression, *, dim: int) -> Gradients:
    return (in_accumulator_range(Rows(x, kept(x, dim)).through_log_softmax(cotangent)),)
