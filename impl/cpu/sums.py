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

import numpy as np

from truestep.core.formats import Format
from truestep.impl.cpu import headers
from truestep.impl.cpu.scalar import (
    Items,
    copysign,
    entry_point,
    from_bits,
    fused_multiply_add,
    subroutine,
    to_bits,
)
from truestep.impl.numbers import QUAD, Array, overflow_value

_EXPONENT_FIELD = 0x7FF << 52


def narrow_product(left: Array, right: Array, format: Format) -> Array:
    """Of two float64 matrices, or of batches that broadcast."""
    lefts, rights, shape = _stacks(left, right, np.float64)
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
    assert sums.dtype == np.float64 and sums.flags.c_contiguous
    places = np.arange(sums.size, dtype=np.int64).reshape(sums.shape)[subscript]
    flat = np.broadcast_to(terms, np.shape(places)).astype(np.float64, order="C")
    _scatter()(sums, np.ravel(places), flat, _limits(format))


@cache
def _limits(format: Format) -> Array:
    lowest_binade, highest_binade = float(format.smallest_normal), 2.0 ** (format.max_exponent + 1)
    lift, largest = 1.5 * 2.0 ** (52 - format.fraction_bits), float(format.largest)
    return np.array([lowest_binade, highest_binade, lift, largest, overflow_value(format)])


@subroutine
def _doubles(array: Any, start: int) -> Items:
    """The elements of an array in C order, from `start` on."""
    return Items(headers.data(array) + 8 * start, "double")


@subroutine
def _read_limits(array: Any) -> tuple[float, ...]:
    limits = _doubles(array, 0)
    return limits[0], limits[1], limits[2], limits[3], limits[4]


@subroutine
def _add(total: float, term: float, limits: tuple[float, ...]) -> float:
    lowest_binade, highest_binade, lift, largest, overflow = limits
    near = total + term
    moved = near - total
    error = (total - (near - moved)) + (term - moved)
    # An inexact sum goes to its odd neighbour, from which it rounds as the true sum would.
    bits = to_bits(near)
    is_inexact = abs(error) > 0
    bits = (bits - (is_inexact & ((error < 0) != (near < 0)))) | is_inexact
    binade = from_bits(bits & _EXPONENT_FIELD)
    # Beside this number, doubles are as far apart as the format's numbers are beside the sum.
    shift = min(max(binade, lowest_binade), highest_binade) * lift
    size = abs((from_bits(bits) + shift) - shift)
    return copysign(overflow if size > largest else size, near)


@entry_point
def _multiply_narrow(lefts: Any, rights: Any, sums: Any, format: Any) -> None:
    rows, terms = headers.length(lefts, 1), headers.length(lefts, 2)
    columns, limits = headers.length(rights, 2), _read_limits(format)
    for row in range(headers.length(lefts, 0) * rows):
        factors, totals = _doubles(lefts, row * terms), _doubles(sums, row * columns)
        for inner in range(terms):
            factor = factors[inner]
            others = _doubles(rights, (row // rows * terms + inner) * columns)
            for column in range(columns):
                totals[column] = _add(totals[column], factor * others[column], limits)


@entry_point
def _scatter(sums: Any, places: Any, terms: Any, format: Any) -> None:
    totals, values, limits = _doubles(sums, 0), _doubles(terms, 0), _read_limits(format)
    indices = Items(headers.data(places), "i64")
    for at in range(headers.length(places, 0)):
        totals[indices[at]] = _add(totals[indices[at]], values[at], limits)


_MAX_TERMS = 2**20  # up to here, the first of the two errors above is the smaller
_MAX_EXPONENT = 380  # up to here, no part of a product overflows or underflows a double
_BIAS, _DOUBLE_BIAS = 16383, 1023
_LOW, _HIGH = (0, 1) if sys.byteorder == "little" else (1, 0)


def triple_product(left: Array, right: Array) -> Array | None:
    """Of two matrices, or of batches that broadcast. None if doubles cannot carry it."""
    *both, shape = _stacks(left, right, QUAD)
    lefts, rights = map(_triples, both)
    if lefts is None or rights is None or left.shape[-1] > _MAX_TERMS:
        return None
    sums = np.zeros((3, lefts.shape[1], *shape[-2:]))
    _multiply_triples()(lefts, rights, sums)
    high, middle, low = sums.astype(QUAD)
    return np.asarray(high + (middle + low)).reshape(shape)


def _triples(values: Array) -> Array | None:
    parts = np.empty((3, values.size))
    return parts.reshape(3, *values.shape) if _split()(values, parts) else None


@entry_point
def _split(values: Any, parts: Any) -> bool:
    """Cuts each significand into 53, 53 and 7 bits. False if a number is out of range."""
    words, size = Items(headers.data(values), "i64"), headers.length(parts, 1)
    firsts, seconds, thirds = _planes(parts, size, 0)
    for at in range(size):
        high, low = words[2 * at + _HIGH], words[2 * at + _LOW]
        if high << 1 == 0 and low == 0:
            firsts[at], seconds[at], thirds[at] = 0.0, 0.0, 0.0
            continue
        exponent = (high >> 48 & 0x7FFF) - _BIAS
        if abs(exponent) > _MAX_EXPONENT:
            return False
        last_place = from_bits(exponent - 112 + _DOUBLE_BIAS << 52)
        unit = -last_place if high < 0 else last_place
        first = (1 << 48 | high & (1 << 48) - 1) << 4 | low >> 60 & 0xF
        firsts[at] = first * unit * (1 << 60)
        seconds[at] = (low >> 7 & (1 << 53) - 1) * unit * (1 << 7)
        thirds[at] = (low & 0x7F) * unit
    return True


@subroutine
def _planes(triples: Any, size: int, start: int) -> tuple[Items, Items, Items]:
    """The three parts of `size` numbers, each from number `start` on."""
    return (
        _doubles(triples, start),
        _doubles(triples, size + start),
        _doubles(triples, 2 * size + start),
    )


@subroutine
def _two_sum(a: float, b: float) -> tuple[float, float]:
    near = a + b
    moved = near - a
    return near, (a - (near - moved)) + (b - moved)


@subroutine
def _two_product(a: float, b: float) -> tuple[float, float]:
    near = a * b
    return near, fused_multiply_add(a, b, -near)


@entry_point
def _multiply_triples(lefts: Any, rights: Any, sums: Any) -> None:
    batch, rows = headers.length(lefts, 1), headers.length(lefts, 2)
    terms, columns = headers.length(lefts, 3), headers.length(rights, 3)
    for row in range(batch * rows):
        highs, middles, lows = _planes(sums, batch * rows * columns, row * columns)
        firsts, seconds, thirds = _planes(lefts, batch * rows * terms, row * terms)
        for inner in range(terms):
            a0, a1, a2 = firsts[inner], seconds[inner], thirds[inner]
            if a0 == 0:
                continue
            start = (row // rows * terms + inner) * columns
            b0, b1, b2 = _planes(rights, batch * terms * columns, start)
            for x in range(columns):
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


def _stacks(left: Array, right: Array, dtype: Any) -> tuple[Array, Array, tuple[int, ...]]:
    """Contiguous copies with one batch axis, and the shape of their product."""
    batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])

    def stack(matrices: Array) -> Array:
        whole = np.broadcast_to(matrices, (*batch, *matrices.shape[-2:]))
        return whole.astype(dtype, order="C").reshape(math.prod(batch), *matrices.shape[-2:])

    return stack(left), stack(right), (*batch, left.shape[-2], right.shape[-1])
