"""Steps that the array forms share. They work in float32, float64 and binary128.

NumPy hands a call on a GPU's array over to CuPy. Only making and casting arrays needs care.
"""

import math
from fractions import Fraction
from typing import Any

import numpy as np

from truestep.impl import sums
from truestep.impl.cuda.ops.launching import converted
from truestep.impl.devices import CPU, Device, device_of
from truestep.impl.numbers import Array, DType, scalar

Axes = tuple[int, ...]

_PRODUCT_BLOCK = 2**16  # terms held at once, where a matrix product cannot go to BLAS


def gpu_of(values: object) -> Device | None:
    device = None if type(values) is np.ndarray else device_of(values)
    return None if device is CPU else device


def namespace(like: Array) -> Any:
    """NumPy or CuPy, to make arrays on the device of `like`."""
    return (gpu_of(like) or CPU).xp


def asarray(values: Any, dtype: DType | None = None) -> Array:
    """As `np.asarray`, on any device."""
    if gpu := gpu_of(values):
        return converted(gpu, values, values.dtype if dtype is None else dtype)
    return np.asarray(values, dtype)


def constant(value: Fraction | float, like: Array) -> Any:
    """`value` rounded once to the dtype of `like`. Work out coefficients exactly before this."""
    if hasattr(value, "astype"):  # the argument of a compiled kernel
        return value.astype(like.dtype)
    return scalar(value, like.dtype)


def widened(values: Array) -> Array:
    """float32 as float64, which no square of it can overflow or underflow."""
    return values.astype(np.float64) if values.dtype == np.float32 else values


def count(values: Array, axes: Axes) -> int:
    return math.prod(values.shape[axis] for axis in axes)


def total(values: Array, axes: Axes) -> Array:
    """The sum over `axes`, which keep a length of 1, as in the functions below."""
    if (own := sums.total(values, axes)) is not None:
        return own
    if gpu_of(values):  # CuPy has no `initial`
        return values.sum(axes, keepdims=True) if axes else values + 0
    return np.asarray(np.sum(values, axes, keepdims=True, initial=0))


def average(values: Array, axes: Axes) -> Array:
    return total(values, axes) / count(values, axes)


def largest(values: Array, axes: Axes) -> Array:
    return asarray(np.max(values, axes, keepdims=True) if axes else values)


class Exponentials:
    """The parts of a softmax over `axes`, shifted so that none overflows."""

    def __init__(self, values: Array, axes: Axes) -> None:
        top = largest(values, axes)
        self._shift = np.where(np.isinf(top), 0, top)
        self._shifted = values - self._shift
        self._terms = np.exp(self._shifted)
        self._total = total(self._terms, axes)

    def logsumexp(self) -> Array:
        return asarray(self._shift + np.log(self._total))

    def softmax(self) -> Array:
        return asarray(self._terms / self._total)

    def log_softmax(self) -> Array:
        return asarray(self._shifted - np.log(self._total))


def softmax_pullback(cotangent: Array, shares: Array, axes: Axes) -> Array:
    return asarray(shares * (cotangent - total(cotangent * shares, axes)))


def sigmoids(values: Array) -> tuple[Array, Array]:
    """σ(x) and σ(−x), each with a small relative error."""
    small = np.exp(-np.abs(values))
    is_negative, whole = values < 0, 1 + small
    return np.where(is_negative, small, 1) / whole, np.where(is_negative, 1, small) / whole


def tanh_slope(values: Any) -> Any:
    """1 − tanh², which as written would cancel."""
    small = np.exp(-2 * np.abs(values))
    return 4 * small / ((1 + small) * (1 + small))


def softplus_excess(values: Array) -> Array:
    """log(1 + eˣ) − max(x, 0)."""
    excess: Array = np.log1p(np.exp(-np.abs(values)))
    return excess


def rows(values: Array) -> Array:
    """The rows of a whole batch as one matrix."""
    return values.reshape(math.prod(values.shape[:-1]), values.shape[-1])


def product(left: Array, right: Array) -> Array:
    """The product of two matrices, or of batches that broadcast."""
    if left.ndim > 2 and right.ndim == 2:  # one large product is faster than many small ones
        return product(rows(left), right).reshape(*left.shape[:-1], right.shape[-1])
    if (own := sums.product(left, right)) is not None:
        return own
    if gpu_of(left):  # CuPy lays them out for cuBLAS
        return asarray(left @ right)
    if left.dtype.kind == "f":
        return np.asarray(_packed(left) @ _packed(right))
    # numpy-quaddtype's own product misreads transposed operands, and refuses empty ones.
    batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    result = np.zeros((*batch, left.shape[-2], 1, right.shape[-1]), left.dtype)
    step = max(_PRODUCT_BLOCK // max(result.size, 1), 1)
    for start in range(0, left.shape[-1], step):
        block = slice(start, start + step)
        result += total(left[..., block, None] * right[..., None, block, :], (-2,))
    return result[..., 0, :]


def _packed(matrices: Array) -> Array:
    """`matrices` in a layout that BLAS takes. For any other, NumPy may use a slow loop."""
    packed = matrices.flags.c_contiguous or matrices.mT.flags.c_contiguous
    return matrices if packed and matrices.flags.aligned else matrices.copy()
