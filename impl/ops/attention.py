"""Scaled dot-product attention."""

from fractions import Fraction
from functools import partial
from typing import NamedTuple

import numpy as np

from truestep.core.op_table import ATTENTION_WITH_LSE
from truestep.impl.cuda.ops.launching import mended
from truestep.impl.numbers import Array
from truestep.impl.ops.arrays import (
    Exponentials,
    constant,
    gpu_of,
    namespace,
    product,
    softmax_pullback,
    tanh_slope,
    total,
)
from truestep.impl.ops.calling import Real, op, vjp
from truestep.impl.ops.kernels import ARRAY_FORMS, Linearized

__all__ = ["scaled_dot_product_attention", "scaled_dot_product_attention_vjp"]


class Band(NamedTuple):
    """Query i may see the keys from i + `start` up to, but not including, i + `stop`."""

    start: int
    stop: int
    hides: bool  # whether that leaves any out

    @staticmethod
    def of(queries: int, keys: int, is_causal: bool, alignment: str, window: int | None) -> "Band":
        own = keys - queries if alignment == "bottom_right" else 0
        reach = window or queries + keys
        start, stop = max(own - reach + 1, -queries), min(own + (1 if is_causal else reach), keys)
        return Band(start, stop, start > 1 - queries or stop < keys)


def kept_factor(dropout_p: Real) -> Fraction:
    return 1 / (1 - Fraction(dropout_p)) if dropout_p < 1 else Fraction(0)


@op
def scaled_dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array | None = None,
    dropout_p: Real = 0.0,
    is_causal: bool = False,
    *,
    scale: Real | None = None,
    enable_gqa: bool = False,
    alignment: str = "top_left",
    window: int | None = None,
    softcap: Real | None = None,
    dropout_mask: Array | None = None,
    return_lse: bool = False,
) -> Linearized:
    """softmax(cap(scale·QKᵀ) + mask)·V. The scale defaults to 1/√E.

    A query that sees no key gives 0. `return_lse` adds the logsumexp of each query's scores.
    """
    factor = 1 / np.sqrt(constant(key.shape[-1], key)) if scale is None else constant(scale, key)
    queries, keys = query.shape[-2], key.shape[-2]
    group = query.shape[-3] // key.shape[-3] if enable_gqa else 1
    seen = _seen(query, keys, Band.of(queries, keys, is_causal, alignment, window), attn_mask)
    is_biased = attn_mask is not None and attn_mask.dtype != bool

    def grouped(each: Array) -> Array:
        """The query heads that share a key head as one matrix, so that products sum over them."""
        return each.reshape(*key.shape[:-2], group * queries, each.shape[-1])

    def by_head(each: Array) -> Array:
        return each.reshape(*query.shape[:-1], each.shape[-1])

    def shown(each: Array, hidden: float = 0) -> Array:
        return each if seen is None else np.where(seen, each, hidden)

    def dropped(each: Array) -> Array:
        if dropout_mask is None:
            return each
        return np.where(dropout_mask, each * constant(kept_factor(dropout_p), key), 0)

    scores = by_head(product(grouped(query), key.mT)) * factor
    if softcap is not None:
        ratios = scores / constant(softcap, key)
        scores = np.tanh(ratios) * constant(softcap, key)
    powers = Exponentials(shown(scores + attn_mask if is_biased else scores, -np.inf), (-1,))
    shares = shown(powers.softmax())
    weights = grouped(dropped(shares))
    terms = None if seen is None else grouped(np.broadcast_to(seen, shares.shape))
    flipped = None if terms is None else terms.mT
    result = by_head(_mixed(weights, terms, value))

    def prepare(cotangent: Array) -> tuple[Array, Array, Array]:
        """The cotangents of the output, of the final scores, and of QKᵀ."""
        u = grouped(cotangent[..., : value.shape[-1]])
        by_shares = shown(dropped(by_head(product(u, value.mT))))
        by_scores = softmax_pullback(by_shares, shares, (-1,))
        by_scores = shown(by_scores + shares * cotangent[..., -1:] if return_lse else by_scores)
        uncapped = by_scores if softcap is None else shown(by_scores * tanh_slope(ratios))
        return u, by_scores, grouped(uncapped * factor)

    return Linearized(
        np.concatenate([result, powers.logsumexp()], -1) if return_lse else result,
        lambda found: by_head(_mixed(found[2], terms, key)),
        lambda found: _mixed(found[2].mT, flipped, grouped(query)),
        lambda found: _mixed(weights.mT, flipped, found[0]),
        (lambda found: found[1]) if is_biased else None,
        None,
        prepare=prepare,
    )


def _seen(query: Array, keys: int, band: Band, mask: Array | None) -> Array | None:
    """Which scores count, in a shape that broadcasts to theirs. None if all do."""
    seen = mask if mask is None or mask.dtype == bool else mask != -np.inf
    if not band.hides:
        return seen
    before = partial(namespace(query).tri, query.shape[-2], keys, dtype=bool)
    near: Array = before(band.stop - 1) & ~before(band.start - 1)
    return near if seen is None else near & seen


def _mixed(weights: Array, seen: Array | None, values: Array) -> Array:
    """weights·values, with only the terms that are `seen`. The rest have a weight of 0."""
    if seen is not None and (gpu := gpu_of(values)):
        return mended(gpu, product(weights, values), weights, seen, values)
    if seen is None or np.isfinite(values).all():
        return product(weights, values)
    # A weight of 0 would let a hidden infinity or NaN through.
    terms = (
        np.where(seen[..., at, :, None], weights[..., at, :, None] * values, 0)
        for at in range(seen.shape[-2])
    )
    return np.concatenate([total(each, (-2,)) for each in terms], -2)


ARRAY_FORMS[ATTENTION_WITH_LSE.name] = partial(
    ARRAY_FORMS["scaled_dot_product_attention"], return_lse=True
)
scaled_dot_product_attention_vjp = vjp(scaled_dot_product_attention)
