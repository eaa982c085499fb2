"""The exponential and its relatives, on vectors, for the whole range of float32 and float64."""

import math
from fractions import Fraction
from typing import Any

import gmpy2
import numpy as np
from llvmlite import ir

from truestep.impl.simd.code import builder, call
from truestep.impl.simd.vectors import (
    DOUBLE,
    FUNCTIONS,
    LANES,
    SINGLE,
    Vector,
    absolute,
    constants,
    copysign,
    multiply_add,
    splat,
    vector,
    where,
)

with gmpy2.context(precision=128):
    _LOG_2 = Fraction(*map(int, gmpy2.const_log2().as_integer_ratio()))

# For |r| ≤ log(2)/2, Taylor's series of eʳ − 1 is within a roundoff at this degree.
_DEGREES = {SINGLE: 7, DOUBLE: 13}
_TANH_IS_ONE = 20


class _Reduced:
    """eˣ as 2ⁿ(1 + excess), for x within the range of results."""

    def __init__(self, x: Vector) -> None:
        self._info = info = np.finfo(x.dtype)
        self._integer = ir.IntType(info.bits)
        # Adding this leaves the nearest integer in the low bits.
        shifter = vector(1.5 * 2.0**info.nmant, x.dtype)
        shifted = multiply_add(x, float(1 / _LOG_2), shifter)
        self.n = builder().sub(self._bits(shifted), self._bits(shifter))
        whole, unit = shifted - shifter, Fraction(1, 2 ** (info.nmant - info.nexp))
        head = _LOG_2 // unit * unit  # so short that its product with n is exact
        r = multiply_add(whole, float(head - _LOG_2), multiply_add(whole, float(-head), x))
        series = vector(1 / math.factorial(_DEGREES[x.dtype]), x.dtype)
        for degree in range(_DEGREES[x.dtype] - 1, 1, -1):
            series = multiply_add(series, r, 1 / math.factorial(degree))
        self.excess = multiply_add(series, r * r, r)

    def integers(self, value: int) -> Any:
        return constants(self._integer, [value] * LANES)

    def two_to(self, exponent: Any) -> Vector:
        """For an exponent in the normal range."""
        field = builder().add(exponent, self.integers(self._info.maxexp - 1))
        bits = builder().shl(field, self.integers(self._info.nmant))
        return Vector(builder().bitcast(bits, self.excess.value.type))

    def _bits(self, values: Vector) -> Any:
        return builder().bitcast(values.value, ir.VectorType(self._integer, LANES))


def exp(x: Vector) -> Vector:
    info = np.finfo(x.dtype)
    vanishes = x < (info.minexp - info.nmant - 2) * math.log(2)
    ceiling = (info.maxexp + 1) * math.log(2)
    # Lanes that vanish are kept from underflowing, which is slow on many CPUs.
    parts = _Reduced(where(vanishes, 0, where(x > ceiling, ceiling, x)))
    half = builder().ashr(parts.n, parts.integers(1))  # 2ⁿ itself may be out of range
    first, second = parts.two_to(half), parts.two_to(builder().sub(parts.n, half))
    return where(vanishes, 0, multiply_add(parts.excess, first, first) * second)


def tanh(x: Vector) -> Vector:
    size = absolute(x)
    parts = _Reduced(-2 * where(size > _TANH_IS_ONE, _TANH_IS_ONE, size))
    scale = parts.two_to(parts.n)
    less_one = multiply_add(parts.excess, scale, scale - 1)
    return copysign(less_one / (2 + less_one), x)


def log_of_one(number: Vector) -> Vector:
    """The logarithm of a single number, in float64."""
    scalar = number.wide.first
    return Vector(splat(call("llvm.log.f64", scalar.type, scalar)))


FUNCTIONS.update({np.exp: exp, np.tanh: tanh})
