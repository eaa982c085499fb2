"""Exact numbers into arrays and out of them. No value is rounded twice on the way."""

import math
from fractions import Fraction
from functools import lru_cache
from typing import Any

import numpy as np

from truestep.core.errors import UsageError
from truestep.core.formats import BINARY128, FLOAT64, NAMED_FORMATS, Format, get_format
from truestep.core.options import rational
from truestep.impl.numbers.dtypes import Array, DType
from truestep.impl.numbers.quad import QUAD, quads
from truestep.impl.numbers.rounding import nearest_double, rounded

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
    doubles = [x if isinstance(x, float) else nearest_double(x, format) for x in numbers]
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
