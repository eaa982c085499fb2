"""Losses. `reduction` says whether each loss is returned, or their mean or their sum."""

import math
from functools import partial

import numpy as np

from truestep.core.families import class_axis
from truestep.core.op_table import OPS
from truestep.core.shapes import with_size
from truestep.spec.arithmetic.expression import Expression
from truestep.spec.arithmetic.forms import (
    any_of,
    in_accumulator_range,
    in_own_range,
    no_reassociation,
    saved,
)
from truestep.spec.arithmetic.primitives import by_sign, exp, log, log1p, maximum
from truestep.spec.arithmetic.tensors import broadcast_to, masked, mean, reshape, select, total
from truestep.spec.ops.activations import log_one_plus_exp, sigmoid, softplus_slope
from truestep.spec.ops.op import Gradients, Index, Mask
from truestep.spec.ops.own import define_op
from truestep.spec.ops.reductions import Rows, log_softmax, sum


@define_op(OPS["mse_loss"])
def mse_loss(x: Expression, target: Expression, *, reduction: str) -> Expression:
    return _reduced((x - target) ** 2, reduction)


@define_op(OPS["binary_cross_entropy_with_logits"])
def binary_cross_entropy_with_logits(x: Expression, t: Expression, *, reduction: str) -> Expression:
    return _reduced(-t * log(sigmoid(x)) - (1 - t) * log(1 - sigmoid(x)), reduction)


@define_op(OPS["cross_entropy"])
def cross_entropy(
    x: Expression,
    target: Expression | Index,
    *,
    ignore_index: int,
    reduction: str,
    label_smoothing: Expression,
) -> Expression:
    """A label stands for its one-hot row. An ignored row has no loss, and no part in a mean."""
    axis = class_axis(x.shape)
    probabilities, counted = _probabilities(x, target, ignore_index)
    smoothed = (1 - label_smoothing) * probabilities + label_smoothing / x.shape[axis]
    losses = -sum(select(counted, smoothed * log_softmax(x, axis), 0), axis)
    return _reduced(losses, reduction, int(np.count_nonzero(counted)))


@define_op(OPS["kl_div"])
def kl_div(x: Expression, target: Expression, *, reduction: str, log_target: bool) -> Expression:
    """p·(log p − x), where the target is p or log p. It is 0 at p = 0, if x is finite."""
    if log_target:
        return _reduced(exp(target) * (target - x), reduction)
    return _reduced(_unless_zero(target, target * (log(target) - x), x), reduction)


def _unless_zero(p: Expression, loss: Expression, x: Expression) -> Expression:
    return by_sign(p, negative=loss, zero=0 * x, positive=loss)


def _probabilities(
    x: Expression, target: Expression | Index, ignore_index: int
) -> tuple[Expression, Mask]:
    """The target in the shape of the logits, and which rows count."""
    axis = class_axis(x.shape)
    if isinstance(target, Expression):
        return target, np.ones(with_size(x.shape, axis, 1), bool)
    labels = np.expand_dims(target, axis)
    return select(np.indices(x.shape, sparse=True)[axis] == labels, 1, 0), labels != ignore_index


def _reduced(losses: Expression, reduction: str, count: int | None = None) -> Expression:
    if reduction == "none":
        return losses
    if reduction == "batchmean":
        return total(losses, ()) / math.prod(losses.shape[:1])
    return mean(losses, (), count) if reduction == "mean" else total(losses, ())


# Admitted forms and VJPs


def _per_loss(cotangent: Expression, reduction: str, count: int) -> Expression:
    return cotangent / count if reduction == "mean" else cotangent


@mse_loss.define_forms
def _mse_loss_forms(x: Expression, target: Expression, *, reduction: str) -> Expression:
    return in_accumulator_range(_reduced((x - target) ** 2, reduction))


@mse_loss.define_vjp
def _mse_loss_vjp(
    cotangent: Expression, x: Expression, target: Expression, *, reduction: str
) -> Gradients:
    u = _per_loss(cotangent, reduction, math.prod(x.shape))
    by_x = in_accumulator_range(2 * u * no_reassociation(x - target))
    return by_x, -by_x


@binary_cross_entropy_with_logits.define_forms
def _binary_forms(x: Expression, t: Expression, *, reduction: str) -> Expression:
    if_false, if_true = log_one_plus_exp(x), log_one_plus_exp(-x)
    losses = any_of(
        (1 - t) * if_false + t * if_true,
        x - t * x + if_true,
        if_false - t * x,
        maximum(x, 0) - t * x + log1p(exp(-abs(x))),
    )
    return in_accumulator_range(_reduced(losses, reduction))


@binary_cross_entropy_with_logits.define_vjp
def _binary_vjp(
    cotangent: Expression, x: Expression, t: Expression, *, reduction: str
) -> Gradients:
    u = _per_loss(cotangent, reduction, math.prod(x.shape))
    rising, falling = softplus_slope(x), softplus_slope(-x)
    by_x = any_of(
        u * (1 - t) * rising - u * t * falling, u * rising - u * t, u - u * t - u * falling
    )
    by_t = any_of(-u * x, u * log_one_plus_exp(-x) - u * log_one_plus_exp(x))
    return in_accumulator_range(by_x), in_accumulator_range(by_t)


def _times_gap(factor: Expression, log_p: Expression, x: Expression) -> Expression:
    return any_of(factor * (log_p - x), factor * log_p - factor * x)


@kl_div.define_forms
def _kl_div_forms(x: Expression, t: Expression, *, reduction: str, log_target: bool) -> Expression:
    """torch composes it of elementwise ops, so a term may overflow in storage. A sum may not."""
    losses = (
        _times_gap(exp(t), t, x) if log_target else _unless_zero(t, _times_gap(t, log(t), x), x)
    )
    return in_accumulator_range(_reduced(in_own_range(losses), reduction))


@kl_div.define_vjp
def _kl_div_vjp(
    cotangent: Expression, x: Expression, target: Expression, *, reduction: str, log_target: bool
) -> Gradients:
    """At p = 0 the target's slope is infinite, and has no bound."""
    count = math.prod(x.shape[:1] if reduction == "batchmean" else x.shape)
    u = _per_loss(cotangent, reduction.removeprefix("batch"), count)
    if log_target:
        p = saved(exp(target))
        return -u * p, any_of(u * p * (target - x + 1), u * p * target - u * p * x + u * p)
    logs = u * log(target) - u * x
    return -u * target, any_of(u * (log(target) - x + 1), logs + u, logs + u * target / target)


class Classes:
    """The rows of a cross-entropy, which keep their class axis, and their targets as weights."""

    def __init__(
        self, x: Expression, target: Expression | Index, ignore_index: int, smoothing: Expression
    ) -> None:
        axis = class_axis(x.shape)
        self._x, self._smoothing = x, smoothing
        self.rows = Rows(x, with_size(x.shape, axis, 1))
        self.classes = x.shape[axis]
        self.loss_shape = (*x.shape[:axis], *x.shape[axis + 1 :])
        self.target, self._counted = _probabilities(x, target, ignore_index)
        self.count = int(np.count_nonzero(self._counted))
        self.weights = self.target
        if smoothing:
            self.weights = no_reassociation(
                (1 - smoothing) * self.target + smoothing / self.classes
            )

    def counted(self, value: Expression) -> Expression:
        """0 in an ignored row."""
        return value if self._counted.all() else masked(value, self._counted)

    def reduced(self, losses: Expression, reduction: str) -> Expression:
        return _reduced(reshape(self.counted(losses), self.loss_shape), reduction, self.count)

    def loss(self, reduction: str) -> Expression:
        rows, weights, smoothing = self.rows, self.weights, self._smoothing
        summed, reduced = (
            partial(total, shape=rows.shape),
            partial(self.reduced, reduction=reduction),
        )
        from_logits = rows.logsumexp * summed(weights) - summed(weights * self._x)
        result = reduced(any_of(-summed(weights * rows.log_softmax), from_logits))
        if not smoothing:
            return result
        sharp = no_reassociation(reduced(-summed(self.target * rows.log_softmax)))
        flat = no_reassociation(reduced(-summed(rows.log_softmax)))
        return any_of(result, (1 - smoothing) * sharp + smoothing * flat / self.classes)


@cross_entropy.define_forms
def _cross_entropy_forms(
    x: Expression,
    target: Expression | Index,
    *,
    ignore_index: int,
    reduction: str,
    label_smoothing: Expression,
) -> Expression:
    return in_accumulator_range(Classes(x, target, ignore_index, label_smoothing).loss(reduction))


@cross_entropy.define_vjp
def _cross_entropy_vjp(
    cotangent: Expression,
    x: Expression,
    target: Expression | Index,
    *,
    ignore_index: int,
    reduction: str,
    label_smoothing: Expression,
) -> Gradients:
    laid = Classes(x, target, ignore_index, label_smoothing)
    spread = reshape if reduction == "none" else broadcast_to
    u = _per_loss(laid.counted(spread(cotangent, laid.rows.shape)), reduction, laid.count)
    # A fused kernel stores the gradient for a cotangent of 1, and scales it later.
    stored = saved(_per_loss(laid.rows.through_log_softmax(-laid.weights), reduction, laid.count))
    fused = stored * laid.counted(spread(cotangent, laid.rows.shape))
    by_x = in_accumulator_range(any_of(laid.rows.through_log_softmax(-u * laid.weights), fused))
    if not isinstance(target, Expression):
        return by_x, None
    by_target = -u * saved(laid.rows.log_softmax)
    return by_x, in_accumulator_range(
        by_target * (1 - label_smoothing) if label_smoothing else by_target
    )
