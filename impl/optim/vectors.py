"""All the parameters as one vector, and the loss as a function of it."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from truestep.core.errors import UsageError
from truestep.core.options import rational
from truestep.core.recipes import is_emulated
from truestep.impl.devices import to_host
from truestep.impl.holding import OBJECT, converted
from truestep.impl.numbers import QUAD, Array, DType, scalar
from truestep.impl.optim.slots import Slot

Number = Any  # a binary128 scalar where the vectors are binary128, else a NumPy double

_DOUBLE: DType = np.dtype(np.float64)
_SAFE_IN_FLOAT32 = 2.0**-100, 2.0**127  # a sum in this range lost nothing to underflow or overflow


class Point(NamedTuple):
    """Where the loss is not finite, or the gradient or `x` is not, `loss` is +∞."""

    x: Array
    loss: Number
    grad: Array

    @property
    def finite(self) -> bool:
        return bool(self.loss < np.inf)


def dot(left: Array, right: Array) -> Number:
    if left.dtype == QUAD:
        return np.sum(left * right, initial=0)
    product = np.float64(to_host(np.dot(left, right)))
    if left.dtype == _DOUBLE or _SAFE_IN_FLOAT32[0] < abs(product) < _SAFE_IN_FLOAT32[1]:
        return product
    return dot(left.astype(_DOUBLE), right.astype(_DOUBLE))


def times(factor: Number, vector: Array) -> Array:
    """The product, in the vector's dtype."""
    product: Array = vector * (factor if vector.dtype == QUAD else float(factor))
    return product


def all_finite(vector: Array) -> bool:
    return bool(np.isfinite(vector).all())


class Space:
    """The parameters end to end, each in C order, in the widest of their compute dtypes."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        self._slots, self.device = slots, slots[0].device
        self.dtype = max((slot.compute_dtype for slot in slots), key=lambda each: each.itemsize)
        self.size = sum(slot.param.size for slot in slots)
        self._numbers = QUAD if self.dtype == QUAD else _DOUBLE
        if self.dtype == OBJECT:
            raise UsageError(
                f"lbfgs does not run in {slots[0].format}; use binary128, float64, or a format "
                f"of at most 10 exponent and 24 fraction bits"
            )

    def number(self, value: Fraction | float) -> Number:
        return scalar(value, self._numbers)

    def read_number(self, value: Any, what: str) -> Number:
        """A user's number, rounded once. NaN and the infinities stay."""
        if isinstance(value, float) and self._numbers == _DOUBLE:
            return np.float64(value)
        value = to_host(value)
        if isinstance(value, np.ndarray) and value.size == 1:
            value = value.reshape(())[()]
        try:
            return self.number(rational(value, what))
        except UsageError:
            if _is_special(value):
                return self.number(float(value))
            raise UsageError(f"{what} must be a number, not {type(value).__name__}") from None

    def largest(self, vector: Array) -> Number:
        if not vector.size:
            return self.number(0.0)
        return to_host(np.abs(vector).max()).astype(self._numbers)[()]

    def total(self, vector: Array) -> Number:
        if not vector.size:
            return self.number(0.0)
        return to_host(np.abs(vector).astype(self._numbers).sum())[()]

    def join(self, arrays: Sequence[Array | None]) -> Array:
        """A new vector from an array for each parameter. None counts as zeros."""
        vector: Array = self.device.xp.zeros(self.size, self.dtype)
        for part, array in zip(self._parts(vector), arrays, strict=True):
            if array is not None:
                part[...] = array
        return vector

    def read(self) -> Array:
        return self.join([slot.param for slot in self._slots])

    def stored(self, vector: Array) -> Array:
        """`vector` as the parameters would hold it."""
        parts = zip(self._parts(vector), self._slots, strict=True)
        return self.join([_stored(part, slot) for part, slot in parts])

    def write(self, vector: Array) -> None:
        for part, slot in zip(self._parts(vector), self._slots, strict=True):
            slot.writable()[...] = part

    def _parts(self, vector: Array) -> Iterator[Array]:
        end = 0
        for slot in self._slots:
            start, end = end, end + slot.param.size
            yield vector[start:end].reshape(slot.shape)


def _stored(values: Array, slot: Slot) -> Array:
    if is_emulated(slot.format):
        return converted(values, slot.format)
    return values.astype(slot.dtype, copy=False)


def _is_special(value: Any) -> bool:
    try:
        return not isinstance(value, str) and not np.isfinite(float(value))
    except (RuntimeError, TypeError, ValueError):
        return False
