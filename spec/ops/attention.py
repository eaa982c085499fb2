"""Scaled dot-product attention."""

from typing import Any

import numpy as np

from truestep.core.op_table import OPS
from truestep.core.shapes import Shape
from truestep.spec.arithmetic.expression import Expression
from truestep.spec.arithmetic.forms import any_of, in_accumulator_range, saved
from truestep.spec.arithmetic.primitives import exp, rsqrt, sqrt
from truestep.spec.arithmetic.tensors import dot, reshape, select, total
from truestep.spec.ops.op import Gradients, Optional
from truestep.spec.ops.own import define_op
from truestep.spec.ops.reductions import Rows, sum


@define_op(OPS["scaled_dot_product_attention"])
def scaled_dot_product_attention(
    query: Expression, key: Expression, value: Expression, *, is_causal: bool, scale: Optional
) -> Any:
    """softmax(scale·QKᵀ)·V. If it is causal, query i sees the keys 0 to i."""
    scale = rsqrt(query.shape[-1]) if scale is None else scale
    weights = exp(scale * (query @ key.T))
    if is_causal:
        weights = select(np.tri(query.shape[-2], key.shape[-2], dtype=bool), weights, 0)
    return (weights / sum(weights, -1, keepdim=True)) @ value


# Admitted forms and VJPs


class _Attention:
    """Lays every tensor along (batch..., query, key, feature).

    The operands of each matrix product are `saved`, since a tensor core takes them in storage.
    """

    def __init__(
        self,
        query: Expression,
        key: Expression,
        value: Expression,
        is_causal: bool,
        scale: Optional,
    ) -> None:
        *batch, queries, features = query.shape
        keys, width = value.shape[-2:]
        self.query = reshape(query, (*batch, queries, 1, features))
        self.key = reshape(key, (*batch, 1, keys, features))
        self.value = reshape(value, (*batch, 1, keys, width))
        self._scale = rsqrt(features) if scale is None else scale
        self.scores = self.scaled_dot(self.query, self.key, (*batch, queries, keys, 1))
        visible = np.tri(queries, keys, dtype=bool)[..., None] if is_causal else None
        rows = self.rows = Rows(self.scores, (*batch, queries, 1, 1), visible)
        shape = (*batch, queries, 1, width)
        self.output = any_of(
            dot(saved(rows.softmax), self.value, shape),
            dot(saved(rows.weights), self.value, shape) / rows.sum,
        )

    def scaled_dot(self, left: Expression, right: Expression, shape: Shape) -> Expression:
        """The scale may be applied to the sum, to either factor, or as its root to both."""
        scale, root = self._scale, sqrt(self._scale)
        return any_of(
            dot(saved(left), right, shape) * scale,
            total(left * right * root * root, shape),
            dot(saved(left * scale), right, shape),
            dot(saved(left), saved(right * scale), shape),
        )


@scaled_dot_product_attention.define_forms
def _attention_forms(
    query: Expression, key: Expression, value: Expression, *, is_causal: bool, scale: Optional
) -> Expression:
    output = _Attention(query, key, value, is_causal, scale).output
    return reshape(in_accumulator_range(output), (*query.shape[:-1], value.shape[-1]))


@scaled_dot_product_attention.define_vjp
def _attention_vjp(
    cotangent: Expression,
    query: Expression,
    key: Expression,
    value: Expression,
    *,
    is_causal: bool,
    scale: Optional,
) -> Gradients:
    laid = _Attention(query, key, value, is_causal, scale)
    u, weights = reshape(cotangent, laid.output.shape), saved(laid.rows.softmax)
    shape = laid.scores.shape
    by_weights = any_of(dot(u, laid.value, shape), total(u * laid.value, shape))
    # A kernel that never holds a whole row takes the row's sum from the output.
    from_output = total(u * saved(laid.output), laid.rows.shape)
    by_scores = laid.rows.through_softmax(by_weights, weights, from_output)
    gradients = (
        laid.scaled_dot(by_scores, laid.key, laid.query.shape),
        laid.scaled_dot(by_scores, laid.query, laid.key.shape),
        dot(weights, u, laid.value.shape),
    )
    pairs = zip(gradients, (query, key, value), strict=True)
    # Unlike the scores, their gradients go into matrix products as stored, so they may overflow.
    return tuple(reshape(gradient, each.shape) for gradient, each in pairs)
