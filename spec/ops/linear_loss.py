"""A linear layer and the cross-entropy of its logits, as one op."""

from typing import Any

import numpy as np

from truestep.core.op_table import OPS
from truestep.spec.arithmetic.expression import Expression, Operand
from truestep.spec.arithmetic.forms import (
    any_of,
    extra_roundings,
    in_accumulator_range,
    in_own_range,
    saved,
)
from truestep.spec.arithmetic.primitives import tanh
from truestep.spec.arithmetic.table import through_tanh
from truestep.spec.arithmetic.tensors import broadcast_to, reshape, select, total
from truestep.spec.ops.losses import Classes, cross_entropy
from truestep.spec.ops.op import Gradients, Index, Optional, Trace
from truestep.spec.ops.own import define_op
from truestep.spec.ops.products import linear
from truestep.spec.ops.reductions import logsumexp


@define_op(OPS["linear_cross_entropy"])
def linear_cross_entropy(
    x: Expression,
    weight: Expression,
    target: Index,
    bias: Optional,
    *,
    reduction: str,
    ignore_index: int,
    label_smoothing: Expression,
    z_loss: Expression,
    softcap: Optional,
) -> Expression:
    """Each row that counts adds z_loss·logsumexp² to the cross-entropy of its capped logits."""
    labels = target.ravel()
    logits = linear(reshape(x, (target.size, x.shape[-1])), weight, bias)
    if softcap is not None:
        logits = softcap * tanh(logits / softcap)
    given = {"ignore_index": ignore_index, "label_smoothing": label_smoothing}
    losses = cross_entropy(logits, labels, reduction="none", **given)
    losses += select(labels != ignore_index, z_loss * logsumexp(logits, 1) ** 2, 0)
    if reduction == "none":
        return reshape(losses, target.shape)
    count = int(np.count_nonzero(labels != ignore_index))
    return total(losses, ()) / (count if reduction == "mean" else 1)


# Admitted forms and VJP


class _Head:
    """The logits and their gradient are `saved`: a kernel keeps a chunk of each in storage."""

    def __init__(
        self,
        x: Expression,
        weight: Expression,
        target: Index,
        bias: Optional,
        *,
        reduction: str,
        ignore_index: int,
        label_smoothing: Expression,
        z_loss: Expression,
        softcap: Optional,
    ) -> None:
        self._linear = Trace(linear, [reshape(x, (target.size, x.shape[-1])), weight, bias], {})
        self._shape, self._loss_shape = x.shape, target.shape if reduction == "none" else ()
        self._reduction, self._z, self._cap = reduction, z_loss, softcap
        logits = in_own_range(saved(self._linear.forward()["output"]))
        if softcap is not None:
            self._uncapped = in_own_range(logits / softcap)
            self._tanh = saved(tanh(self._uncapped))
            logits = saved(softcap * self._tanh)
        self._laid = Classes(logits, target.ravel(), ignore_index, label_smoothing)

    def loss(self) -> Expression:
        laid, result = self._laid, self._laid.loss(self._reduction)
        if self._z:
            squares = self._z * saved(laid.rows.logsumexp) ** 2
            result = result + laid.reduced(squares, self._reduction)
        return reshape(in_accumulator_range(result), self._loss_shape)

    def gradients(self, cotangent: Expression) -> Gradients:
        """A kernel may work them out for a cotangent of 1 in its forward, and scale them later."""
        rows = self._laid.rows.shape
        spread = reshape(cotangent, rows) if self._reduction == "none" else cotangent
        early, unit = self._by_logits(spread), self._by_logits(1)
        if self._reduction == "none":
            found = self._linear.gradients([any_of(early, saved(unit * spread))])
        else:
            pairs = zip(*(self._linear.gradients([each]) for each in (early, unit)), strict=True)
            found = tuple(
                None if x is None or y is None else any_of(x, saved(y) * cotangent)
                for x, y in pairs
            )
        by_x, by_weight, by_bias = found
        assert by_x is not None
        return reshape(by_x, self._shape), by_weight, None, by_bias

    def _by_logits(self, cotangent: Operand) -> Expression:
        laid, rows = self._laid, self._laid.rows
        u = laid.counted(broadcast_to(cotangent, rows.shape))
        if self._reduction == "mean":
            u = u / laid.count
        gradient = rows.through_log_softmax(-u * laid.weights)
        if self._z:
            lse = saved(rows.logsumexp)
            gradient = gradient + 2 * self._z * u * lse * rows.softmax_or(saved(rows.log_softmax))
        gradient = saved(in_accumulator_range(gradient))
        if self._cap is None:
            return gradient
        # Automatic differentiation multiplies by the cap, and divides by it again.
        through = through_tanh(gradient, self._uncapped, self._tanh)
        return saved(extra_roundings(through, 3))


@linear_cross_entropy.define_forms
def _forms(*inputs: Any, **attributes: Any) -> Expression:
    return _Head(*inputs, **attributes).loss()


@linear_cross_entropy.define_vjp
def _vjp(cotangent: Expression, *inputs: Any, **attributes: Any) -> Gradients:
    return _Head(*inputs, **attributes).gradients(cotangent)
