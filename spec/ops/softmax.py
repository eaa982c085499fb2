"""logsumexp, softmax and log_softmax. The greatest value is always taken out first."""

from functools import cached_property
from typing import Any

import numpy as np

from truestep.core.shapes import Shape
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
    greatest,
    positions_of,
    reshape,
    select,
    shifted_exp,
    take,
    total,
)
from truestep.spec.ops.reductions import finished, kept
from truestep.spec.ops.types import Gradients, Mask


class Rows:
    """What these ops share, for the rows of `x` that reduce to `shape`.

    If `visible` is given, only those elements count. Rows then run along the axis before the last,
    and the first of each must be visible.
    """

    def __init__(self, x: Expression, shape: Shape, visible: Mask | None = None) -> None:
        self._given, self._visible, self.shape = x, visible, shape
        if visible is not None:  # a visible value stands in for the hidden ones
            (positions,) = positions_of(x)
            x = take([x], np.where(visible, positions, positions[..., :1, :]))
        self._x = x
        top = greatest(x, shape)
        self._greatest = undecided_unless(
            top, 3 * top / 2
        )  # it may be scaled by log₂e before the shift
        self._shifted = no_reassociation(x - self._greatest)
        self.weights = self._masked(shifted_exp(self._shifted, x, shape))
        self.sum = total(self.weights, shape)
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
        return any_of(self.weights / self.sum, self._masked(exp(logarithm)))

    def through_softmax(self, u: Expression, y: Expression, *inner: Expression) -> Expression:
        """y·(u − Σuy), where `inner` holds further forms of that sum."""
        mean = any_of(
            total(u * y, self.shape), total(u * self.weights, self.shape) / self.sum, *inner
        )
        return self.through_shift(y * u - y * mean, 0)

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

    def _masked(self, value: Expression) -> Expression:
        """Code may add −∞ to a hidden element, so one that is not finite spoils its row."""
        return value if self._visible is None else select(self._visible, value, 0 * self._given)


def logsumexp(x: Expression, *, dim: Any, keepdim: bool) -> Expression:
    return finished(in_accumulator_range(Rows(x, kept(x, dim)).logsumexp), x, dim, keepdim)


def logsumexp_vjp(cotangent: Expression, x: Expression, *, dim: Any, keepdim: bool) -> Gradients:
    rows = Rows(x, kept(x, dim))
    u = reshape(cotangent, rows.shape)
    by_quotient = rows.through_shift(u * rows.weights / rows.sum, u)
    from_output = u * rows.softmax_or(x - saved(rows.logsumexp))
    return (in_accumulator_range(any_of(by_quotient, from_output)),)


def softmax(x: Expression, *, dim: int) -> Expression:
    return in_accumulator_range(Rows(x, kept(x, dim)).softmax)


def softmax_vjp(cotangent: Expression, x: Expression, *, dim: int) -> Gradients:
    rows = Rows(x, kept(x, dim))
    # The rule for a quotient divides by the sum twice, so each term may underflow.
    by_sum = total(cotangent * rows.weights / rows.sum / rows.sum, rows.shape) * rows.sum
    return (in_accumulator_range(rows.through_softmax(cotangent, saved(rows.softmax), by_sum)),)


def log_softmax(x: Expression, *, dim: int) -> Expression:
    return in_accumulator_range(Rows(x, kept(x, dim)).log_softmax)


def log_softmax_vjp(cotangent: Expression, x: Expression, *, dim: int) -> Gradients:
    return (in_accumulator_range(Rows(x, kept(x, dim)).through_log_softmax(cotangent)),)
