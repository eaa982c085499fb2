"""The dtypes that arrays are stored and computed in, and rounding into them.

No value is rounded twice on its way into an array. Rounding is to nearest, with ties to even.
"""

import math
import sys
from collections.abc import Iterable
from fractions import Fraction
from functools import lru_cache
from typing import Any

import numpy as np

from truestep.core.errors import UsageError
from truestep.core.formats import (
    BINARY128,
    FLOAT64,
    HARDWARE_FORMATS,
    NAMED_FORMATS,
    Format,
    get_format,
    has_binary128,
)
from truestep.core.options import rational
from truestep.core.recipes import working_format
from truestep.impl.devices import device_of

# CuPy ships no types for its arrays, so NumPy's stand for both.
Array = np.ndarray[Any, np.dtype[Any]]
DType = np.dtype[Any]

COMPUTE_DTYPE: dict[DType, DType] = {
    each.dtype: get_format(working_format(each)).dtype for each in HARDWARE_FORMATS
}


def float_array(value: Any, what: str) -> Array:
    """`value` as a plain array of a storage dtype, sharing its memory; `what` names it in errors.

    It stays on its device. NumPy scalars count, because arithmetic on arrays of rank 0 gives them.
    """
    is_numpy = isinstance(value, np.ndarray | np.generic)
    if not is_numpy and device_of(value) is None:
        raise not_an_array(value, what)
    if isinstance(value, np.ma.MaskedArray):
        raise UsageError(f"{what} is a masked array; its mask would be ignored")
    if value.dtype not in COMPUTE_DTYPE:
        raise UsageError(
            f"{what} has dtype {value.dtype}; it must be float64, float32, float16 or bfloat16"
        )
    return np.asarray(value) if is_numpy else value


def not_an_array(value: object, what: str) -> UsageError:
    kind = type(value).__name__
    return UsageError(f"{what} must be a NumPy array, not {kind}; a CuPy array will do too")


def rounded(values: Array, format: Format) -> Array:
    """float64 `values` as numbers of `format`, whose numbers must all be doubles too.

    NaN stays NaN, even in a format that has no bit pattern for it.
    """
    with np.errstate(all="ignore"):
        binade = np.maximum(np.frexp(values)[1] - 1, format.min_exponent)
        last_place = binade - format.fraction_bits
        result = np.ldexp(np.rint(np.ldexp(values, -last_place)), last_place)
        largest, beyond = float(format.largest), overflow_value(format)
        result = np.where(np.abs(result) > largest, np.copysign(beyond, result), result)
    if format.specials == "fnuz":
        result += 0.0  # it has no negative zero
    return np.asarray(result)


def overflow_value(format: Format) -> float:
    """What a positive number becomes if it rounds to more than the largest."""
    return {"ieee": math.inf, "finite": float(format.largest)}.get(format.specials, math.nan)


def nearest(magnitude: Fraction, format: Format) -> tuple[int, int]:
    """The (significand, exponent of the last place) that is nearest, with no limit above."""
    top, bottom = magnitude.as_integer_ratio()
    binade = top.bit_length() - bottom.bit_length()
    if magnitude < Fraction(2) ** binade:
        binade -= 1
    last_place = max(binade, format.min_exponent) - format.fraction_bits
    return round(magnitude / Fraction(2) ** last_place), last_place


def _nearest_double(value: Fraction, format: Format) -> float:
    """`value` at the precision of `format`, as a double. `rounded` then settles any overflow."""
    try:
        magnitude = math.ldexp(*nearest(abs(value), format))
    except OverflowError:
        magnitude = math.inf
    return -magnitude if value < 0 else magnitude


if has_binary128():
    from numpy_quaddtype import QuadPrecDType

    QUAD: DType = QuadPrecDType()
else:  # no array has it, so every test for it fails
    QUAD = np.dtype([("binary128", "V16")])
QUAD_SCALAR: type = QUAD.type

_FRACTION_BITS = BINARY128.fraction_bits
_INFINITY = ((1 << BINARY128.exponent_bits) - 1) << _FRACTION_BITS
_SIGN = 1 << 127


def _bits(value: Fraction) -> int:
    if not value:
        return 0
    significand, last_place = nearest(abs(value), BINARY128)
    # The significand's leading bit, where it has one, adds the last 1 to the exponent's field.
    field = last_place + _FRACTION_BITS - BINARY128.min_exponent
    return min((field << _FRACTION_BITS) + significand, _INFINITY) | (_SIGN if value < 0 else 0)


def quads(values: Iterable[Fraction]) -> Array:
    """A vector of the nearest binary128 numbers."""
    stored = bytearray().join(_bits(each).to_bytes(16, sys.byteorder) for each in values)
    return np.frombuffer(stored, np.uint8).view(QUAD).copy()


_FITS_A_DOUBLE = {each.dtype for each in NAMED_FORMATS.values() if each.has_dtype}


def from_exact(values: Any, format: Format) -> Array:
    """Real numbers, nested or in an array, rounded to `format`. It is binary128 or fits float64."""
    if isinstance(values, np.ndarray | np.generic) and _holds_doubles(np.asarray(values)):
        return _from_doubles(np.asarray(values), format)
    try:
        items = np.array(values, object)
    except ValueError:
        raise UsageError("the rows of a tensor must have equal lengths") from None
    numbers = [_read(each) for each in items.flat]
    if format == BINARY128:
        result = _from_doubles(np.array([x if type(x) is float else 0.0 for x in numbers]), format)
        ratios = {at: x for at, x in enumerate(numbers) if isinstance(x, Fraction)}
        result[list(ratios)] = quads(ratios.values())
        return result.reshape(items.shape)
    doubles = [x if isinstance(x, float) else _nearest_double(x, format) for x in numbers]
    return _from_doubles(np.array(doubles).reshape(items.shape), format)


def to_exact(tensor: Array) -> Array:
    """The values as Fractions. NaN and the infinities are floats."""
    with np.errstate(all="ignore"):
        wide = tensor if tensor.dtype == QUAD else tensor.astype(np.float64)
        exact = [Fraction(*x.as_integer_ratio()) if np.isfinite(x) else float(x) for x in wide.flat]
    return np.array(exact, object).reshape(tensor.shape)


@lru_cache(maxsize=1024)
def scalar(value: Fraction | float, dtype: DType) -> Any:
    """The number of `dtype` that is nearest to `value`."""
    format = BINARY128 if dtype == QUAD else get_format(dtype)
    return from_exact([value], format).astype(dtype)[0]


def double(value: Fraction | float) -> float:
    """As `float`, but a value beyond the range is an infinity."""
    return float(scalar(value, FLOAT64.dtype))


def _holds_doubles(values: Array) -> bool:
    if values.dtype.kind in "iu":
        return not values.size or max(-int(values.min()), int(values.max())) <= 2**53
    return values.dtype in _FITS_A_DOUBLE


def _from_doubles(values: Array, format: Format) -> Array:
    with np.errstate(all="ignore"):
        doubles = values.astype(np.float64)
        if format == BINARY128:
            return doubles.astype(QUAD)
    return doubles if format == FLOAT64 else rounded(doubles, format)


def _read(item: Any) -> Fraction | float:
    """A double as it is, which keeps NaN, infinity and −0. Anything else as a Fraction."""
    if isinstance(item, np.ndarray) and not item.ndim:
        item = item[()]
    if isinstance(item, list | tuple | np.ndarray):
        raise UsageError("the rows of a tensor must have equal lengths")
    if isinstance(item, float) or getattr(item, "dtype", None) in _FITS_A_DOUBLE:
        return float(item)
    if isinstance(item, np.floating) and not -math.inf < item < math.inf:
        return float(item)
    return rational(item, "an element of a tensor")
