"""Matrix products, which go to BLAS."""

import math

import numpy as np

from truestep.impl.numbers.dtypes import Array
from truestep.impl.ops.calling import forward, vjp


def _packed(matrices: Array) -> Array:
    """`matrices` in a layout that BLAS takes. For any other, NumPy may use a slow loop."""
    packed = matrices.flags.c_contiguous or (matrices.ndim > 1 and matrices.mT.flags.c_contiguous)
    return matrices if packed and matrices.flags.aligned else matrices.copy()


def _product(left: Array, right: Array) -> Array:
    if left.ndim > 2 and right.ndim == 2:  # one large product is faster than many small ones
        return _product(_rows(left), right).reshape(*left.shape[:-1], right.shape[-1])
    return np.asarray(_packed(left) @ _packed(right))


def _rows(matrices: Array) -> Array:
    """The rows of a whole batch as one matrix."""
    return matrices.reshape(math.prod(matrices.shape[:-1]), matrices.shape[-1])


@forward
def matmul(input: Array, other: Array) -> Array:
    """As in torch: a vector is a row on the left and a column on the right; batches broadcast."""
    return _product(input, other)


@vjp
def matmul_vjp(cotangent: Array, input: Array, other: Array) -> tuple[Array, Array]:
    left, right = input, other
    if other.ndim == 1:
        right, cotangent = other[:, None], cotangent[..., None]
    if input.ndim == 1:
        left, cotangent = input[None, :], cotangent[..., None, :]
    by_left = _product(cotangent, right.mT)
    if right.ndim == 2:  # the product then sums over the batch too
        left, cotangent = _rows(left), _rows(cotangent)
    by_right = _product(left.mT, cotangent)
    return by_left, by_right[..., 0] if other.ndim == 1 else by_right
