"""All the parameters as one vector, what L-BFGS remembers of it, and the direction that follows."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from truestep.core.errors import UsageError, unknown
from truestep.core.options import rational
from truestep.core.recipes import is_emulated
from truestep.impl.devices import to_host
from truestep.impl.holding import FORMAT_OF_DTYPE, OBJECT, converted
from truestep.impl.numbers import QUAD, Array, DType, scalar
from truestep.impl.optim.arguments import field, read_count, real_array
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


_COUNTS = ("n_iter", "func_evals")
_NUMBERS = ("t", "ro", "H_diag", "prev_loss")
_LISTS = ("old_dirs", "old_stps", "ro")


class History(NamedTuple):
    """Nothing in it is ever changed in place, so one assignment commits an iteration."""

    n_iter: int = 0
    func_evals: int = 0
    d: Any = None
    t: Number = None
    old_dirs: tuple[Array, ...] = ()  # each y, the change in the gradient; oldest first
    old_stps: tuple[Array, ...] = ()  # each s, the move
    ro: tuple[Number, ...] = ()
    H_diag: Number = None
    prev_flat_grad: Any = None
    prev_loss: Number = None
    prev_flat_params: Any = None  # kept only while the point after them is not evaluated

    def learning_from(self, grad: Array, least_curvature: Number, size: int) -> "History":
        """With the pair of the last move, if it curves upwards enough, and `size` pairs at most."""
        y, s = grad - self.prev_flat_grad, times(self.t, self.d)
        curvature = dot(y, s)
        new, scale = self, curvature / dot(y, y)
        if curvature > least_curvature and 0 < scale < np.inf:
            new = self._replace(
                old_dirs=(*self.old_dirs, y),
                old_stps=(*self.old_stps, s),
                ro=(*self.ro, 1 / curvature),
                H_diag=scale,
            )
        return new._replace(**{name: getattr(new, name)[-size:] for name in _LISTS})

    def direction(self, grad: Array) -> Array:
        pairs = list(zip(self.old_dirs, self.old_stps, self.ro, strict=True))
        q, weights = -grad, []
        for y, s, ro in reversed(pairs):
            weights.append(ro * dot(s, q))
            q -= times(weights[-1], y)
        d = times(self.H_diag, q)
        for y, s, ro in pairs:
            d += times(weights.pop() - ro * dot(y, d), s)
        return d


def save_history(history: History) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, tuple):
            return [plain(each) for each in value]
        return float(value) if isinstance(value, float) else deepcopy(value)

    return {name: plain(value) for name, value in history._asdict().items()}


def read_history(saved: Any, space: Space) -> History:
    """A copy of `saved`, if all of it fits."""
    values: dict[str, Any] = {}
    for name in History._fields:
        what = f"{name!r} in the saved state"
        optional = name == "prev_flat_params"
        value = saved.get(name) if optional else field(saved, name, "the saved state")
        if name in _COUNTS:
            values[name] = read_count(value, what)
        elif name in _LISTS:
            if not isinstance(value, list | tuple):
                raise UsageError(f"{what} must be a list, not {type(value).__name__}")
            values[name] = tuple(_read_value(name, each, what, space) for each in value)
        elif value is not None or (values["n_iter"] and not optional):
            values[name] = _read_value(name, value, what, space)
    for name in saved.keys() - set(History._fields):
        raise unknown("lbfgs state entry", name, History._fields)
    if len({len(values[name]) for name in _LISTS}) > 1:
        raise UsageError("'old_dirs', 'old_stps' and 'ro' in the saved state differ in length")
    if not values["n_iter"]:  # the first iteration starts afresh
        return History(func_evals=values["func_evals"])
    return History(**values)


def _read_value(name: str, value: object, what: str, space: Space) -> Any:
    result = space.read_number(value, what) if name in _NUMBERS else _vector(value, what, space)
    if not all_finite(result):
        raise UsageError(f"{what} is not finite")
    return result


def _vector(value: object, what: str, space: Space) -> Array:
    array = real_array(value, what)
    if array.shape != (space.size,):
        raise UsageError(f"{what} has shape {array.shape}; it must have {(space.size,)}")
    format, saved = FORMAT_OF_DTYPE[space.dtype], FORMAT_OF_DTYPE.get(array.dtype)
    if saved is None or not format.contains(saved):
        raise UsageError(f"{what} has dtype {array.dtype}; it must be {space.dtype}")
    copy: Array = space.device.put(converted(to_host(array), format).copy())
    return copy
