"""The exponential, the logarithm and their relatives, on vectors, for the whole range."""

import math
from fractions import Fraction

import gmpy2
import numpy as np

from truestep.core.options import rational
from truestep.impl.cpu import ir
from truestep.impl.numbers import DType
from truestep.impl.simd.vectors import (
    DOUBLE,
    FUNCTIONS,
    SINGLE,
    Vector,
    absolute,
    copysign,
    floor,
    multiply_add,
    vector,
    where,
)

with gmpy2.context(precision=128):
    _LOG_2 = rational(gmpy2.const_log2(), "log 2")

# For |r| ≤ log(2)/2, Taylor's series of eʳ − 1 is within a roundoff at this degree.
_EXP_DEGREES = {SINGLE: 7, DOUBLE: 13}
# For |s| ≤ 3 − 2√2, so is that of atanh s.
_ATANH_DEGREES = {SINGLE: 9, DOUBLE: 21}
_TANH_IS_ONE = 20


class _Bits:
    """Works on the bit patterns of one dtype, as vectors of integers."""

    def __init__(self, dtype: DType) -> None:
        self.dtype, self.info = dtype, np.finfo(dtype)
        self._integer = f"i{self.info.bits}"
        # Adding this leaves the nearest integer in the low bits.
        self.shifter = vector(1.5 * 2.0**self.info.nmant, dtype)
        unit = Fraction(1, 2 ** (self.info.nmant - self.info.nexp))
        head = _LOG_2 // unit * unit  # so short that its product with any exponent is exact
        self.log_2 = float(head), float(_LOG_2 - head)

    def of(self, values: Vector) -> ir.Value:
        return ir.cast("bitcast", values.value, self._integer)

    def number(self, bits: ir.Value) -> Vector:
        return Vector(ir.cast("bitcast", bits, self.shifter.value.element))

    def two_to(self, exponent: ir.Value) -> Vector:
        """For an exponent in the normal range."""
        field = ir.op("add", exponent, self.info.maxexp - 1)
        return self.number(ir.op("shl", field, self.info.nmant))


def _reduced(x: Vector, bits: _Bits) -> tuple[ir.Value, Vector]:
    """eˣ as 2ⁿ(1 + excess), for x within the range of results."""
    shifted = multiply_add(x, float(1 / _LOG_2), bits.shifter)
    whole, (head, rest) = shifted - bits.shifter, bits.log_2
    r = multiply_add(whole, -rest, multiply_add(whole, -head, x))
    series = r.polynomial([1 / math.factorial(k) for k in range(_EXP_DEGREES[x.dtype], 1, -1)])
    return ir.op("sub", bits.of(shifted), bits.of(bits.shifter)), multiply_add(series, r * r, r)


def exp(x: Vector) -> Vector:
    bits = _Bits(x.dtype)
    vanishes = x < (bits.info.minexp - bits.info.nmant - 2) * math.log(2)
    ceiling = (bits.info.maxexp + 1) * math.log(2)
    # Lanes that vanish are kept from underflowing, which is slow on many CPUs.
    n, excess = _reduced(where(vanishes, 0, where(x > ceiling, ceiling, x)), bits)
    half = ir.op("ashr", n, 1)  # 2ⁿ itself may be out of range
    first, second = bits.two_to(half), bits.two_to(ir.op("sub", n, half))
    return where(vanishes, 0, multiply_add(excess, first, first) * second)


def tanh(x: Vector) -> Vector:
    size, bits = absolute(x), _Bits(x.dtype)
    n, excess = _reduced(-2 * where(size > _TANH_IS_ONE, _TANH_IS_ONE, size), bits)
    scale = bits.two_to(n)
    less_one = multiply_add(excess, scale, scale - 1)
    return copysign(less_one / (2 + less_one), x)


def _split(x: Vector, bits: _Bits) -> tuple[ir.Value, Vector]:
    """A normal x > 0 as 2ⁿ(1 + f), with 1 + f between √½ and √2."""
    places = bits.info.nmant
    n = ir.op("ashr", ir.op("sub", bits.of(x), bits.of(vector(math.sqrt(0.5), x.dtype))), places)
    return n, bits.number(ir.op("sub", bits.of(x), ir.op("shl", n, places))) - 1


def _joined(x: Vector, n: ir.Value, f: Vector, bits: _Bits, extra: Vector | int = 0) -> Vector:
    """log x plus a small `extra`, where x is 2ⁿ(1 + f) if it is positive and finite."""
    whole = bits.number(ir.op("add", n, bits.of(bits.shifter))) - bits.shifter
    # log(1 + f) = 2·atanh s, and 2s = f − sf, so that no rounding touches the leading term.
    s, (head, rest) = f / (2 + f), bits.log_2
    series = (s * s).polynomial([-2 / k for k in range(_ATANH_DEGREES[x.dtype], 1, -2)])
    small = multiply_add(-s, multiply_add(series, s * s, f), multiply_add(whole, rest, extra))
    special = where(x == 0, -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), multiply_add(whole, head, f + small), special)


def log(x: Vector) -> Vector:
    bits = _Bits(x.dtype)
    is_subnormal, lift = x < bits.info.tiny, bits.info.nmant
    n, f = _split(where(is_subnormal, x * 2.0**lift, x), bits)
    lowered = ir.op("sub", n, lift)
    return _joined(x, ir.select(is_subnormal.value, lowered, n), f, bits)


def log1p(x: Vector) -> Vector:
    bits, near = _Bits(x.dtype), 1 + x
    n, f = _split(near, bits)
    scale = bits.two_to(ir.op("sub", 0, n))
    # What the sum lost, over the sum. Near 1 it is not needed, since f is x itself.
    lost = where((scale == 1) | (x > 2.0**bits.info.nmant), 0, (x - (near - 1)) * scale * (1 - f))
    return _joined(near, n, where(scale == 1, x, f), bits, lost)


def power(base: Vector, exponent: Vector) -> Vector:
    """With IEEE 754's special cases. It is good to about 10⁻¹³, which suits float32 alone."""
    x, y = base.wide, exponent.wide
    is_whole, is_even = (floor(each) == each for each in (y, y * 0.5))
    is_one = (y == 0) | (x == 1) | ((x == -1) & is_whole)
    size = where(is_one, 1, exp(y * log(absolute(x))))
    signed = where(is_whole & ~is_even, copysign(size, x), size)
    is_undefined = (x < 0) & (x > -math.inf) & ~is_whole
    return where(is_undefined, math.nan, signed).astype(np.result_type(base.dtype, exponent.dtype))


FUNCTIONS.update({np.exp: exp, np.log: log, np.log1p: log1p, np.tanh: tanh, np.power: power})
