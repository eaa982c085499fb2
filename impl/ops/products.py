"""Matrix products, and scaled dot-product attention."""

import numpy as np

from truestep.impl.cuda.ops.launching import mended
from truestep.impl.numbers import Array
from truestep.impl.ops.arrays import (
    Exponentials,
    constant,
    gpu_of,
    namespace,
    product,
    rows,
    softmax_pullback,
    total,
)
from truestep.impl.ops.calling import Real, op, vjp
from truestep.impl.ops.kernels import Linearized

__all__ = [
    "linear", "linear_vjp", "matmul", "matmul_vjp", "scaled_dot_product_attention",
    "scaled_dot_product_attention_vjp",
]  # fmt: skip


@op
def matmul(input: Array, other: Array) -> Linearized:
    """As in torch: a vector is a row on the left and a column on the right; batches broadcast."""
    left = input if input.ndim > 1 else input[None, :]
    right = other if other.ndim > 1 else other[:, None]
    value = product(left, right)

    def by_other(u: Array) -> Array:
        # Against one matrix, the product sums over the batch too.
        part = product(rows(left).mT, rows(u)) if right.ndim == 2 else product(left.mT, u)
        return part if other.ndim > 1 else part[..., 0]

    added = tuple(axis for axis, each in ((-2, input), (-1, other)) if each.ndim == 1)
    return Linearized(
        np.squeeze(value, added),
        lambda u: product(u, right.mT),
        by_other,
        prepare=lambda u: u.reshape(value.shape),
    )


@op
def linear(input: Array, weight: Array, bias: Array | None = None) -> Linearized:
    """input·weightᵀ + bias, for a weight of shape (out, in)."""
    value = product(rows(input), weight.mT).reshape(*input.shape[:-1], len(weight))
    return Linearized(
        value if bias is None else value + bias,
        lambda u: product(u, weight).reshape(input.shape),
        lambda u: product(u.mT, rows(input)),
        lambda u: u,
        prepare=rows,
    )


@op
def scaled_dot_product_attention(
    query: Array, key: Array, value: Array, *, is_causal: bool = False, scale: Real | None = None
) -> Linearized:
    """softmax(scale·QKᵀ)V. The scale defaults to 1/√E. If causal, query i sees the keys 0 to i."""
    factor = 1 / np.sqrt(constant(key.shape[-1], key)) if scale is None else constant(scale, key)
    queries, keys = query.shape[-2], key.shape[-2]
    seen = namespace(query).tri(queries, keys, 0 if is_causal else keys, bool)
    scores = np.where(seen, product(query, key.mT) * factor, -np.inf)
    shares = Exponentials(scores, (-1,)).softmax()

    def prepare(u: Array) -> tuple[Array, Array]:
        by_shares = np.where(seen, product(u, value.mT), 0)
        return u, softmax_pullback(by_shares, shares, (-1,)) * factor

    return Linearized(
        _mixed(shares, seen, value),
        lambda both: _mixed(both[1], seen, key),
        lambda both: _mixed(both[1].mT, seen.T, query),
        lambda both: _mixed(shares.mT, seen.T, both[0]),
        prepare=prepare,
    )


def _mixed(weights: Array, seen: Array, values: Array) -> Array:
    """weights·values, with only the terms that are `seen`."""
    if gpu := gpu_of(values):
        return mended(gpu, product(np.where(seen, weights, 0), values), weights, seen, values)
    if seen.all() or np.isfinite(values).all():
        return product(np.where(seen, weights, 0), values)
    # A weight of 0 would let a hidden infinity or NaN through.
    terms = (
        np.where(row[:, None], weights[..., at, :, None] * values, 0) for at, row in enumerate(seen)
    )
    return np.concatenate([total(each, (-2,)) for each in terms], -2)


matmul_vjp = vjp(matmul)
linear_vjp = vjp(linear)
scaled_dot_product_attention_vjp = vjp(scaled_dot_product_attention)
