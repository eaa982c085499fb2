"""The errors of gradients, updates and weights, as sums that pool over layers and steps.

Arrays may be in any format, and their differences are never taken by way of a double.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import gmpy2
import numpy as np
from numpy.typing import NDArray

from truestep.comparison.results import LostUpdates
from truestep.core.formats import Format
from truestep.spec.arithmetic.enclosure import Enclosure, Outward

Array = NDArray[Any]
# Sizes need few digits, but the range of every format.
_SIZES = gmpy2.context(precision=53)
_SUMS = Outward(8192)
_MOST_COUNTED = 2**14  # about so many of a tensor's updates stand for all


def _widened(values: Any) -> Array:
    """The same numbers as float64, unless they are wider."""
    array = np.asarray(values)
    if array.dtype in (object, np.float64) or array.itemsize > 8:
        return array
    with np.errstate(all="ignore"):
        return array.astype(np.float64)


def difference(left: Any, right: Any) -> Array:
    """left - right, rounded once to the wider operand's format. Enclosures stay enclosures."""
    left, right = _widened(left), _widened(right)
    with np.errstate(all="ignore"):
        if object not in (left.dtype, right.dtype):
            return np.asarray(left - right)
        pairs = zip(map(_exact, left.flat), map(_exact, right.flat), strict=True)
        return np.array([_subtract(*pair) for pair in pairs], object).reshape(left.shape)


def doubles(values: Any) -> Array:
    """The nearest float64 numbers."""
    array = np.asarray(values)
    with np.errstate(all="ignore"):
        if array.dtype == object:
            return np.array([_double(each) for each in array.flat]).reshape(array.shape)
        return array.astype(np.float64)


def is_finite(values: Any) -> bool:
    array = np.asarray(values)
    with np.errstate(all="ignore"):
        if array.dtype == object:
            return all(gmpy2.is_finite(magnitude(each)) for each in array.flat)
        return bool(np.isfinite(array).all())


def _norm(values: Any) -> Any:
    """The Euclidean norm as an mpfr, infinite if an element is not finite.

    An enclosure counts as its larger end, so the norm of an error is never too small.
    """
    array = _widened(values)
    if array.dtype == np.float64:
        # Not by BLAS, whose threads would contend with those of the model's library.
        flat = array.ravel()
        if 1e-200 < (squares := float(np.einsum("i,i", flat, flat))) < math.inf:
            return _SIZES.sqrt(squares)
    if not is_finite(array):
        return gmpy2.inf()
    if array.dtype == object:
        return _hypot(map(magnitude, array.flat))
    if not array.size or not (largest := np.abs(array).max()):
        return gmpy2.zero()
    with np.errstate(all="ignore"):
        return _SIZES.mul(_exact(largest), float(np.linalg.norm(doubles(array / largest).ravel())))


def _hypot(sizes: Iterable[Any]) -> Any:
    return _SIZES.sqrt(_SIZES.fsum([_SIZES.square(each) for each in sizes]))


def _correct_bits(error: Any, size: Any) -> float:
    """-log2(error / size) of two norms, but at least 0."""
    if not gmpy2.is_finite(size) or (error and error >= size):
        return 0.0
    return float(_SIZES.log2(_SIZES.div(size, error))) if error else math.inf


def _exact(number: Any) -> Any:
    if isinstance(number, Enclosure | gmpy2.mpq):
        return number
    if not -math.inf < number < math.inf:
        return gmpy2.mpfr(float(number))
    return gmpy2.mpq(*number.as_integer_ratio())


def _subtract(left: Any, right: Any) -> Any:
    if not (isinstance(left, Enclosure) or isinstance(right, Enclosure)):
        return left - right
    left, right = (x if isinstance(x, Enclosure) else _SUMS.around(x) for x in (left, right))
    return _SUMS.add(left, _SUMS.negate(right))


def magnitude(number: Any) -> Any:
    """The absolute value of a Fraction or one of gmpy2's numbers, as an mpfr."""
    if isinstance(number, Enclosure):
        return max(_SIZES.abs(number.low), _SIZES.abs(number.high))
    return _SIZES.abs(gmpy2.mpfr(number, 53))


def _double(number: Any) -> float:
    return float(number if isinstance(number, Enclosure) else gmpy2.mpfr(number, 53))


class ErrorNorms(NamedTuple):
    """The norms of an error and of the true values."""

    error: Any
    size: Any

    @property
    def bits(self) -> float:
        return _correct_bits(self.error, self.size)


def error_of(got: Array, true: Array) -> ErrorNorms:
    return ErrorNorms(_norm(difference(got, true)), _norm(true))


def pooled(errors: Iterable[ErrorNorms]) -> ErrorNorms:
    """The norms of several errors, as if all of their elements were one vector."""
    listed = list(errors)
    return ErrorNorms(_hypot(each.error for each in listed), _hypot(each.size for each in listed))


class UpdateCounts(NamedTuple):
    """Counts of updates, and sums over the small ones, in units of the spacing at each weight.

    With w the size that was due and a the change that arrived in its direction, the sums are of
    w, a, w², wa and a².
    """

    due: int
    small: int
    sums: Array


def count_updates(before: Array, due: Array, arrived: Array, storage: Format) -> UpdateCounts:
    """`due` is the change that the optimizer should have made to the weights `before`."""
    stride = np.size(before) // _MOST_COUNTED | 1
    while math.gcd(stride, np.size(before)) > 1:  # lest it keep to a few columns
        stride += 2
    before, due, arrived = (doubles(np.ravel(each)[::stride]) for each in (before, due, arrived))
    is_due = (due != 0) & np.isfinite(due) & np.isfinite(arrived)
    before, due, arrived = before[is_due], due[is_due], arrived[is_due]
    places = _last_places(before, due, storage)
    with np.errstate(over="ignore"):
        wanted, got = np.ldexp(np.abs(due), -places), np.ldexp(arrived * np.sign(due), -places)
    is_small = wanted <= 0.5
    w, a = wanted[is_small], got[is_small]
    w, a = w * stride, a * stride  # each stands for so many
    sums = np.array([each.sum() for each in (w, a, w * w, w * a, a * a)])
    return UpdateCounts(due.size * stride, w.size * stride, sums)


def lost_updates(counts: Iterable[UpdateCounts]) -> LostUpdates | None:
    listed = list(counts)
    if not (due := sum(each.due for each in listed)):
        return None
    small = sum(each.small for each in listed) / due
    w, a, ww, wa, aa = map(float, np.sum([each.sums for each in listed], axis=0))
    if not w:
        return LostUpdates(small, 0.0 if small else None, small, 0.0)
    ratio = a / w
    spread = math.sqrt(max(aa - 2 * ratio * wa + ratio * ratio * ww, 0)) / w
    recovered = min(max(ratio, 0.0), 1.0)
    return LostUpdates(small, recovered, small * (1 - recovered), 2 * small * spread)


def _last_places(weights: Array, changes: Array, format: Format) -> Array:
    """log2 of the distance from each weight to the next number in the direction of its change."""
    fractions, exponents = np.frexp(weights)
    is_leaving_its_binade = (np.abs(fractions) == 0.5) & (np.sign(weights) != np.sign(changes))
    binades = np.where(weights == 0, format.min_exponent, exponents - 1 - is_leaving_its_binade)
    return np.asarray(np.maximum(binades, format.min_exponent) - format.fraction_bits)
