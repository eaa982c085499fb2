"""Matrix products."""

import numpy as np

from truestep.impl.numbers import Array
from truestep.impl.ops.arrays import product, rows
from truestep.impl.ops.calling import op, vjp
from truestep.impl.ops.kernels import Linearized

__all__ = ["linear", "linear_vjp", "matmul", "matmul_vjp"]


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


matmul_vjp = vjp(matmul)
linear_vjp = vjp(linear)
