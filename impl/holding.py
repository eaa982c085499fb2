"""How arrays hold the numbers of each format, as a graph's do, and conversion between them."""

from contextlib import AbstractContextManager, nullcontext, suppress
from fractions import Fraction
from functools import cache
from typing import Any

import gmpy2
import numpy as np

from truestep.core.formats import (
    BINARY128,
    FLOAT32,
    FLOAT64,
    HARDWARE_FORMATS,
    NAMED_FORMATS,
    Format,
    has_binary128,
    require_binary128,
)
from truestep.core.recipes import is_emulated, working_format
from truestep.impl.numbers import QUAD, Array, DType, from_exact, quads, rounded

OBJECT: DType = np.dtype(object)
FORMAT_OF_DTYPE = {x.dtype: x for x in NAMED_FORMATS.values() if x.has_dtype} | {QUAD: BINARY128}

_GUARD_BITS = 64
_WIDE_EXPONENT_BITS = 24  # room for a product of several numbers of any format
_BEYOND = quads([Fraction(2**1024)])[0]  # where rounding to a double counts infinity
_MINUS_ZERO = gmpy2.mpfr("-0")  # adding it rounds a number, and keeps the sign of a zero


@cache
def holder(format: Format) -> DType:
    """The format's own dtype if it has arithmetic, else float64, else objects: gmpy2's mpfr."""
    if format in HARDWARE_FORMATS:
        return format.dtype
    if format == BINARY128:
        require_binary128()
        return QUAD
    return FLOAT64.dtype if is_emulated(format) else OBJECT


@cache
def arithmetic_for(format: Format, other: Format, is_wider: bool = False) -> Format:
    """What to compute in for results in `format` and `other`. `is_wider`: never `format` itself."""
    least = working_format(format)
    for wide in (FLOAT32, FLOAT64, *[BINARY128] * has_binary128()):
        holds_all = least and wide.contains(least) and wide.contains(other)
        if holds_all and not (is_wider and wide == format):
            return wide
    bits = max(format.fraction_bits, other.fraction_bits) + _GUARD_BITS
    bias = (1 << _WIDE_EXPONENT_BITS - 1) - 1
    return Format(f"e{_WIDE_EXPONENT_BITS}m{bits}", _WIDE_EXPONENT_BITS, bits, bias)


def computing_in(format: Format) -> AbstractContextManager[Any]:
    """While it is entered, arithmetic on arrays that hold `format` as mpfr rounds to it."""
    return _context(format) if holder(format) == OBJECT else nullcontext()


def converted(values: Array, format: Format) -> Array:
    """Host numbers of any format, or exact ones, each rounded once. It may be `values` itself."""
    dtype = holder(format)
    with np.errstate(all="ignore"):
        if dtype == OBJECT:
            context = _context(format)
            return each(lambda x: context.add(_plain(x), _MINUS_ZERO), _objects(values))
        if values.dtype == OBJECT:
            return from_exact(each(_plain, values), format).astype(dtype, copy=False)
        if values.dtype == dtype and FORMAT_OF_DTYPE[dtype] == format:
            return values
        doubles = values.astype(np.float64, copy=False)
        if values.dtype == QUAD:
            doubles = (_nearer if format == FLOAT64 else _to_odd)(doubles, values)
        if format not in (FLOAT32, FLOAT64, BINARY128):  # ml_dtypes would round a double twice
            doubles = rounded(doubles, format)
        return doubles.astype(dtype, copy=False)


def holds_only(values: Array, format: Format) -> bool:
    """Whether every element of an array of `holder(format)` is a number of `format`."""
    with np.errstate(all="ignore"):
        return bool(np.all((converted(values, format) == values) | (values != values)))


def is_finite(values: Array) -> Any:
    if values.dtype == OBJECT:
        return each(gmpy2.is_finite, values).astype(bool)
    return np.isfinite(values)


def each(function: Any, *arrays: Array) -> Array:
    """An array of objects, with `function` of each element."""
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def unlocked(array: Array) -> Array:
    """A state hands out float64 that stands for a narrower format as a read-only view of its own.

    This is a writable view if the memory's owner allows one, for a caller who knows the format.
    """
    view = array.view()
    with suppress(ValueError):
        view.flags.writeable = True
    return view


def _context(format: Format) -> Any:
    return gmpy2.context(
        precision=format.precision,
        emin=format.min_exponent - format.fraction_bits + 1,
        emax=format.max_exponent + 1,
        subnormalize=True,
    )


def _nearer(near: Array, true: Array) -> Array:
    """numpy-quaddtype's cast to a double takes what is very near a tie for one."""
    other = np.nextafter(near, np.where(near.astype(QUAD) < true, np.inf, -np.inf))
    sizes = (np.minimum(np.abs(x).astype(QUAD), _BEYOND) for x in (other, near))
    gaps = [np.abs(size - np.abs(true)) for size in sizes]
    return np.where(gaps[0] < gaps[1], other, near)


def _to_odd(near: Array, true: Array) -> Array:
    """The odd neighbour where `near` is inexact. It rounds to fewer bits as `true` does."""
    sizes, true_sizes = np.abs(near.astype(true.dtype)), np.abs(true)
    bits = near.view(np.int64) - (sizes > true_sizes)
    return np.asarray(bits | (sizes > true_sizes) | (sizes < true_sizes)).view(np.float64)


def _objects(values: Array) -> Array:
    if values.dtype == QUAD:
        return np.array(list(values.flat), object).reshape(values.shape)
    return values if values.dtype == OBJECT else values.astype(np.float64).astype(object)


def _plain(number: Any) -> Any:
    """A float where only that can say it, and otherwise a number that gmpy2 reads exactly."""
    if isinstance(number, float) or not number or not -np.inf < number < np.inf:
        return float(number)
    return number if isinstance(number, gmpy2.mpfr) else gmpy2.mpq(*number.as_integer_ratio())
