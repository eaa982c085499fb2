"""Scaled dot-product attention."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from truestep.core.op_table import ATTENTION, ATTENTION_WITH_LSE
from truestep.core.shapes import Shape
from truestep.spec.arithmetic.expression import Expression
from truestep.spec.arithmetic.forms import any_of, extra_roundings, in_accumulator_range, saved
from truestep.spec.arithmetic.primitives import exp, log, rsqrt, sqrt, tanh
from truestep.spec.arithmetic.table import through_tanh
from truestep.spec.arithmetic.tensors import (
    broadcast_to,
    dot,
    masked,
    reshape,
    select,
    total,
)
from truestep.spec.ops.op import Bias, Gradients, Mask, Optional
from truestep.spec.ops.own import define_op
from truestep.spec.ops.reductions import Rows, sum


@define_op(ATTENTION_WITH_LSE)
def attention_with_lse(
    query: Expression,
    key: Expression,
    value: Expression,
    attn_mask: Bias,
    dropout_mask: Mask | None,
    *,
    dropout_p: Expression,
    scale: Optional,
    softcap: Optional,
    enable_gqa: bool,
    **band: Any,
) -> Any:
    """softmax(scale·QKᵀ + mask)·V, and the logsumexp. A query that sees no key gives 0."""
    if enable_gqa:
        key, value = (_repeated(each, query.shape[-3]) for each in (key, value))
    scores = (rsqrt(query.shape[-1]) if scale is None else scale) * (query @ key.T)
    if softcap is not None:
        scores = softcap * tanh(scores / softcap)
    if attn_mask.added is not None:
        scores = scores + attn_mask.added
    visible = visible_keys(scores.shape, attn_mask.visible, **band)
    weights = exp(scores) if visible is None else select(visible, exp(scores), 0)
    sums = sum(weights, -1, keepdim=True)
    shares = weights / (sums if visible is None else select(_has_key(visible), sums, 1))
    if dropout_mask is not None:
        shares = select(dropout_mask, _rescaled(shares, dropout_p), 0)
    return shares @ value, log(sum(weights, -1))


@define_op(ATTENTION)
def scaled_dot_product_attention(*inputs: Any, **attributes: Any) -> Any:
    return attention_with_lse.equations.definition(*inputs, **attributes)[0]


def visible_keys(
    scores: Shape,
    mask: Mask | None,
    *,
    is_causal: bool,
    alignment: str,
    window: int | None,
    **_: Any,
) -> Mask | None:
    """Which keys each query sees, with at least those two axes. None stands for all."""
    queries, keys = scores[-2:]
    parts = [] if mask is None else [np.atleast_2d(mask)]
    if queries and (is_causal or window is not None):
        # How far a key is past a query's own position, for each diagonal.
        ahead = np.arange(1 - queries, keys) - (keys - queries) * (alignment == "bottom_right")
        seen = (ahead <= 0) | (not is_causal)
        if window is not None:
            seen &= abs(ahead) < min(window, queries + keys)
        parts.append(sliding_window_view(seen, keys)[::-1])
    return reduce(np.logical_and, parts) if parts else None


def _has_key(visible: Mask) -> Mask:
    return np.asarray(visible.any(-1, keepdims=True))


def _repeated(x: Expression, heads: int) -> Expression:
    """Each head as often as it takes to have so many."""
    *batch, own, length, width = x.shape
    spread = (*batch, own, heads // own if own else 1, length, width)
    x = broadcast_to(reshape(x, (*batch, own, 1, length, width)), spread)
    return reshape(x, (*batch, heads, length, width))


def _rescaled(x: Expression, p: Expression) -> Expression:
    return x if p.attribute == 0 else 0 * x if p.attribute == 1 else x / (1 - p)


# Admitted forms and VJPs


class _Attention:
    """Lays every tensor along (batch..., query, key, feature).

    Grouped heads take two axes of the batch: the key's head, and the place in its group.
    The operands of each matrix product are `saved`, since a tensor core takes them in storage.
    """

    def __init__(
        self,
        query: Expression,
        key: Expression,
        value: Expression,
        attn_mask: Bias,
        dropout_mask: Mask | None,
        *,
        dropout_p: Expression,
        scale: Optional,
        softcap: Optional,
        enable_gqa: bool,
        **band: Any,
    ) -> None:
        queries, features = query.shape[-2:]
        keys, width = value.shape[-2:]
        self._given, self._added = (query, key, value), attn_mask.added
        self._is_grouped = query.shape[:-2] != key.shape[:-2]
        batch, shared = query.shape[:-2], key.shape[:-2]
        if self._is_grouped:
            batch, shared = (*shared, batch[-1] // shared[-1]), (*shared, 1)
        self._batch, self._p, self._cap = batch, dropout_p, softcap
        self._query = reshape(query, (*batch, queries, 1, features))
        self._key = reshape(key, (*shared, 1, keys, features))
        self._value = reshape(value, (*shared, 1, keys, width))
        self._scale = rsqrt(features) if scale is None else scale
        scores = self._scaled_dot(self._query, self._key, (*batch, queries, keys, 1))
        if softcap is not None:
            self._uncapped = scores / softcap
            self._tanh = tanh(self._uncapped)
            scores = softcap * self._tanh
        if (added := attn_mask.added) is not None:
            # The mask may be divided by the scale first, and may start the sum of the products.
            added = reshape(broadcast_to(added, added.shape), self._laid(added.shape))
            scores = scores + extra_roundings(added, 2, features)
        self._shape = scores.shape
        visible = visible_keys((queries, keys), attn_mask.visible, **band)
        visible, self._kept = (
            x if x is None else x.reshape(self._laid(x.shape)) for x in (visible, dropout_mask)
        )
        rows = self._rows = Rows(scores, (*batch, queries, 1, 1), visible)
        self._shares = saved(rows.softmax)
        self._dropped = self._shares
        weights = rows.weights
        if self._kept is not None:
            self._dropped = saved(self._through_dropout(self._shares))
            weights = masked(weights, self._kept)
        shape = (*batch, queries, 1, width)
        late = dot(saved(weights), self._value, shape) / rows.sum
        self._output = any_of(dot(self._dropped, self._value, shape), _rescaled(late, dropout_p))

    def output(self) -> Expression:
        query, _, value = self._given
        return reshape(in_accumulator_range(self._output), (*query.shape[:-1], value.shape[-1]))

    def logsumexp(self) -> Expression:
        rows, found = self._rows, self._rows.logsumexp
        if rows.is_empty.any():
            found = select(rows.is_empty, log(0 * rows.sum), found)
        return reshape(in_accumulator_range(found), self._given[0].shape[:-1])

    def gradients(self, cotangent: Expression, by_logsumexp: Optional = None) -> Gradients:
        rows, shape, u = self._rows, self._shape, reshape(cotangent, self._output.shape)
        by_shares = any_of(dot(u, self._value, shape), total(u * self._value, shape))
        if by_logsumexp is not None:
            by_logsumexp = reshape(by_logsumexp, rows.shape)
            if rows.is_empty.any():
                by_logsumexp = select(rows.is_empty, 0, by_logsumexp)
        by_scores = rows.through_softmax(
            self._through_dropout(by_shares),
            self._shares,
            # A kernel that never holds a whole row takes the row's sum from the output.
            total(u * saved(self._output), rows.shape),
            by_logsumexp=by_logsumexp,
        )
        by_mask = None
        if self._added is not None:
            by_mask = total(rows.masked(saved(by_scores)), self._laid(self._added.shape))
            by_mask = reshape(by_mask, self._added.shape)
        if self._cap is not None:
            # Automatic differentiation multiplies by the cap, and divides by it again.
            through = through_tanh(by_scores, self._uncapped, saved(self._tanh))
            by_scores = extra_roundings(through, 3)
        gradients = (
            self._scaled_dot(by_scores, self._key, self._query.shape),
            self._over_group(self._scaled_dot, by_scores, self._query, self._key.shape),
            self._over_group(dot, self._dropped, u, self._value.shape),
        )
        pairs = zip(gradients, self._given, strict=True)
        # Unlike the scores, their gradients go into matrix products as stored, and may overflow.
        return *(reshape(gradient, each.shape) for gradient, each in pairs), by_mask, None

    def _laid(self, shape: Shape) -> Shape:
        """For what broadcasts to the scores."""
        *batch, queries, keys = (1,) * (len(self._given[0].shape) - len(shape)) + shape
        if self._is_grouped:
            batch[-1:] = (1, 1) if batch[-1] == 1 else self._batch[-2:]
        return (*batch, queries, keys, 1)

    def _through_dropout(self, x: Expression) -> Expression:
        return x if self._kept is None else masked(_rescaled(x, self._p), self._kept)

    def _scaled_dot(self, left: Expression, right: Expression, shape: Shape) -> Expression:
        """The scale may be applied to the sum, to either factor, or as its root to both."""
        scale, root = self._scale, sqrt(self._scale)
        return any_of(
            dot(saved(left), right, shape) * scale,
            total(left * right * root * root, shape),
            dot(saved(left * scale), right, shape),
            dot(saved(left), saved(right * scale), shape),
        )

    def _over_group(
        self, product: Callable[..., Expression], left: Expression, right: Expression, shape: Shape
    ) -> Expression:
        """Each head of a group may store its own part, or all may be added up in one long sum."""
        by_head = product(left, right, (*self._batch, *shape[-3:]))
        if not self._is_grouped:
            return by_head
        return any_of(product(left, right, shape), total(saved(by_head), shape))


@scaled_dot_product_attention.define_forms
def _attention_forms(*inputs: Any, **attributes: Any) -> Expression:
    return _Attention(*inputs, **attributes).output()


@scaled_dot_product_attention.define_vjp
def _attention_vjp(cotangent: Expression, *inputs: Any, **attributes: Any) -> Gradients:
    return _Attention(*inputs, **attributes).gradients(cotangent)


@attention_with_lse.define_forms
def _forms_with_lse(*inputs: Any, **attributes: Any) -> tuple[Expression, Expression]:
    laid = _Attention(*inputs, **attributes)
    return laid.output(), laid.logsumexp()


@attention_with_lse.define_vjp
def _vjp_with_lse(cotangents: Any, *inputs: Any, **attributes: Any) -> Gradients:
    return _Attention(*inputs, **attributes).gradients(*cotangents)
