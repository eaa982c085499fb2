"""Compiled sums and matrix products that BLAS cannot do.

In a narrow accumulator, a sum of float64 terms starts at 0 and takes them in the order of their
indices. Each addition is rounded once, to nearest even. A product is not rounded to that format
before it is added, as in a fused multiply-add.

A binary128 number is the exact sum of three doubles. Each product and partial sum is kept as three
more, with the first two parts free of error. So n terms are off by about n³·2⁻¹⁵⁷ of the sum of
their sizes at worst, before the result is rounded, where binary128's own loop allows n·2⁻¹¹³.
"""

import math
import sys
from functools import cache
from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic

from truestep.core.formats import Format
from truestep.impl.cpu.compiler import entry_point, subroutine
from truestep.impl.numbers import QUAD, Array, overflow_value

_EXPONENT_FIELD = 0x7FF << 52


def narrow_product(left: Array, right: Array, format: Format) -> Array:
    """Of two float64 matrices, or of batches that broadcast."""
    lefts, rights, shape = _stacks(left, right)
    sums = np.zeros((len(lefts), *shape[-2:]))
    _multiply_narrow()(lefts, rights, sums, _limits(format))
    return sums.reshape(shape)


def narrow_total(values: Array, axes: tuple[int, ...], format: Format) -> Array:
    """The sum over `axes`, taken in C order. They keep a length of 1."""
    summed = sorted(axis % values.ndim for axis in axes)
    kept = [1 if axis in summed else length for axis, length in enumerate(values.shape)]
    count = math.prod(values.shape[axis] for axis in summed)
    terms = np.moveaxis(values, summed, range(len(summed))).reshape(count, math.prod(kept))
    return narrow_product(np.ones((1, count)), terms, format).reshape(kept)


def narrow_add_at(sums: Array, subscript: Any, terms: Array, format: Format) -> None:
    """As `numpy.add.at`, on contiguous float64 sums. The terms are taken in C order."""
    places = np.arange(sums.size).reshape(sums.shape)[subscript]
    flat = np.broadcast_to(terms, np.shape(places)).flatten()
    _scatter()(sums.reshape(-1), np.ravel(places).copy(), flat, _limits(format))


@cache
def _limits(format: Format) -> tuple[float, ...]:
    return (
        float(format.smallest_normal),
        2.0 ** (format.max_exponent + 1),
        1.5 * 2.0 ** (52 - format.fraction_bits),
        float(format.largest),
        overflow_value(format),
    )


@subroutine
def _add(total: float, term: float, limits: tuple[float, ...]) -> float:
    lowest_binade, highest_binade, lift, largest, overflow = limits
    near = total + term
    moved = near - total
    error = (total - (near - moved)) + (term - moved)
    # An inexact sum goes to its odd neighbour, from which it rounds as the true sum would.
    bits = np.float64(near).view(np.int64)
    is_inexact = abs(error) > 0
    bits = (bits - (is_inexact & ((error < 0) != (near < 0)))) | is_inexact
    binade = np.int64(bits & _EXPONENT_FIELD).view(np.float64)
    # Beside this number, doubles are as far apart as the format's numbers are beside the sum.
    shift = min(max(binade, lowest_binade), highest_binade) * lift
    size = abs((np.int64(bits).view(np.float64) + shift) - shift)
    return math.copysign(overflow if size > largest else size, near)


@entry_point("void(f8[:, :, ::1], f8[:, :, ::1], f8[:, :, ::1], UniTuple(f8, 5))")
def _multiply_narrow(lefts: Array, rights: Array, sums: Array, limits: tuple[float, ...]) -> None:
    for at in range(len(lefts)):
        for row in range(lefts.shape[1]):
            totals = sums[at, row]
            for inner in range(lefts.shape[2]):
                factor, others = lefts[at, row, inner], rights[at, inner]
                for column in range(len(totals)):
                    totals[column] = _add(totals[column], factor * others[column], limits)


@entry_point("void(f8[::1], i8[::1], f8[::1], UniTuple(f8, 5))")
def _scatter(sums: Array, places: Array, terms: Array, limits: tuple[float, ...]) -> None:
    for at in range(len(places)):
        sums[places[at]] = _add(sums[places[at]], terms[at], limits)


_MAX_TERMS = 2**20  # up to here, the first of the two errors above is the smaller
_MAX_EXPONENT = 380  # up to here, no part of a product overflows or underflows a double
_BIAS, _DOUBLE_BIAS = 16383, 1023
_LOW, _HIGH = (0, 1) if sys.byteorder == "little" else (1, 0)


def triple_product(left: Array, right: Array) -> Array | None:
    """Of two matrices, or of batches that broadcast. None if doubles cannot carry it."""
    *both, shape = _stacks(left, right)
    lefts, rights = map(_triples, both)
    if lefts is None or rights is None or left.shape[-1] > _MAX_TERMS:
        return None
    sums = np.zeros((3, lefts.shape[1], *shape[-2:]))
    _multiply_triples()(lefts, rights, sums)
    high, middle, low = sums.astype(QUAD)
    return np.asarray(high + (middle + low)).reshape(shape)


def _triples(values: Array) -> Array | None:
    parts = np.empty((3, values.size))
    words = values.reshape(-1).view(np.int64).reshape(-1, 2)
    return parts.reshape(3, *values.shape) if _split()(words, parts) else None


@entry_point("b1(i8[:, ::1], f8[:, ::1])")
def _split(words: Array, parts: Array) -> bool:
    """Cuts each significand into 53, 53 and 7 bits. False if a number is out of range."""
    for at in range(len(words)):
        high, low = words[at, _HIGH], words[at, _LOW]
        if high << 1 == 0 and low == 0:
            parts[:, at] = 0
            continue
        exponent = (high >> 48 & 0x7FFF) - _BIAS
        if abs(exponent) > _MAX_EXPONENT:
            return False
        last_place = np.int64(exponent - 112 + _DOUBLE_BIAS << 52).view(np.float64)
        unit = -last_place if high < 0 else last_place
        first = (1 << 48 | high & (1 << 48) - 1) << 4 | low >> 60 & 0xF
        parts[0, at] = first * unit * 2.0**60
        parts[1, at] = (low >> 7 & (1 << 53) - 1) * unit * 2.0**7
        parts[2, at] = (low & 0x7F) * unit
    return True


def _type_fma(context: Any, a: Any, b: Any, c: Any) -> Any:
    signature = numba.float64(numba.float64, numba.float64, numba.float64)
    return signature, lambda context, builder, signature, arguments: builder.fma(*arguments)


_fma = intrinsic(_type_fma)


@subroutine
def _two_sum(a: float, b: float) -> tuple[float, float]:
    near = a + b
    moved = near - a
    return near, (a - (near - moved)) + (b - moved)


@subroutine
def _two_product(a: float, b: float) -> tuple[float, float]:
    near = a * b
    return near, _fma(a, b, -near)


@entry_point("void(f8[:, :, :, ::1], f8[:, :, :, ::1], f8[:, :, :, ::1])")
def _multiply_triples(lefts: Array, rights: Array, sums: Array) -> None:
    for at in range(lefts.shape[1]):
        for row in range(lefts.shape[2]):
            highs, middles, lows = sums[0, at, row], sums[1, at, row], sums[2, at, row]
            for inner in range(lefts.shape[3]):
                a0, a1, a2 = lefts[:, at, row, inner]
                if a0 == 0:
                    continue
                b0, b1, b2 = rights[0, at, inner], rights[1, at, inner], rights[2, at, inner]
                for x in range(len(highs)):
                    p00, e00 = _two_product(a0, b0[x])
                    p01, e01 = _two_product(a0, b1[x])
                    p10, e10 = _two_product(a1, b0[x])
                    highs[x], carry = _two_sum(highs[x], p00)
                    middle, r0 = _two_sum(middles[x], carry)
                    middle, r1 = _two_sum(middle, e00)
                    middle, r2 = _two_sum(middle, p01)
                    middles[x], r3 = _two_sum(middle, p10)
                    small = (a0 * b2[x] + a2 * b0[x]) + (a1 * b1[x] + (e01 + e10))
                    lows[x] += ((r0 + r1) + (r2 + r3)) + small


def _stacks(left: Array, right: Array) -> tuple[Array, Array, tuple[int, ...]]:
    """Contiguous copies with one batch axis, and the shape of their product."""
    batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])

    def stack(matrices: Array) -> Array:
        whole = np.broadcast_to(matrices, (*batch, *matrices.shape[-2:]))
        return whole.copy().reshape(math.prod(batch), *matrices.shape[-2:])

    return stack(left), stack(right), (*batch, left.shape[-2], right.shape[-1])
