"""The true value: a rational, or an enclosure where a function leaves the rationals."""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import gmpy2
from gmpy2 import get_exp, mpfr, mpq

from truestep.core.errors import UsageError
from truestep.core.formats import Format
from truestep.core.options import rational
from truestep.spec.arithmetic.enclosure import UNDEFINED, Enclosure, Outward
from truestep.spec.arithmetic.evaluation import ScalarArithmetic

MAX_PRECISION = 1 << 16
_TO_INTEGER: dict[str, Callable[[Any], Any]] = {
    "nearest": round,
    "down": math.floor,
    "up": math.ceil,
    "zero": math.trunc,
}


class Exact(ScalarArithmetic):
    """Results are gmpy2 rationals, or enclosures whose ends have `precision` bits.

    Rationals double in length with each nonlinear step, and βᵗ has 53t bits. So an input or a
    power longer than `rational_bits` becomes an enclosure too, which caps the work of a step.
    """

    def __init__(self, precision: int = 192, rational_bits: int = 1 << 16) -> None:
        if not isinstance(precision, int) or not 2 <= precision <= MAX_PRECISION:
            raise UsageError(f"precision must be 2 to {MAX_PRECISION} bits, not {precision!r}")
        self._rational_bits = rational_bits
        self._outward = Outward(precision)

    def number(self, value: Any) -> Any:
        if type(value) is float:
            return mpq(value) if math.isfinite(value) else UNDEFINED
        if isinstance(value, Enclosure):
            return value
        if not isinstance(value, Fraction | mpq):
            if is_special(value):
                return UNDEFINED
            value = rational(value, "an element")
        number = mpq(*value.as_integer_ratio())
        return number if bits_of(number) <= self._rational_bits else self._outward.around(number)

    def negate(self, value: Any) -> Any:
        return -value if type(value) is mpq else self._outward.negate(value)

    def add(self, left: Any, right: Any) -> Any:
        if type(left) is type(right) is mpq:
            return left + right
        return self._enclosed(self._outward.add, left, right)

    def multiply(self, left: Any, right: Any) -> Any:
        if type(left) is type(right) is mpq:
            return left * right
        return self._enclosed(self._outward.multiply, left, right)

    def divide(self, left: Any, right: Any) -> Any:
        if type(left) is type(right) is mpq and right:
            return left / right
        return self._enclosed(self._outward.divide, left, right)

    def maximum(self, left: Any, right: Any) -> Any:
        if type(left) is type(right) is mpq:
            return max(left, right)
        if ends(left)[0] >= ends(right)[1]:  # a rational stays one
            return left
        if ends(right)[0] >= ends(left)[1]:
            return right
        return self._enclosed(self._outward.maximum, left, right)

    def sqrt(self, value: Any) -> Any:
        if type(value) is mpq and all(map(gmpy2.is_square, value.as_integer_ratio())):
            return mpq(*map(gmpy2.isqrt, value.as_integer_ratio()))
        return self._enclosed(self._outward.sqrt, value)

    def function(self, name: str, *arguments: Any) -> Any:
        return self._enclosed(getattr(self._outward, name), *arguments)

    def power(self, base: Any, exponent: Any) -> Any:
        exponent = mpq(exponent) if isinstance(exponent, int) else exponent
        is_rational = type(base) is type(exponent) is mpq and exponent.denominator == 1
        if is_rational and base and bits_of(base) * abs(exponent) <= self._rational_bits:
            return base ** int(exponent)
        return self._enclosed(self._outward.power, base, exponent)

    def by_sign(self, test: Any, negative: Any, zero: Any, positive: Any) -> Any:
        low, high = ends(test)
        possible = ((low < 0, negative), (low <= 0 <= high, zero), (high > 0, positive))
        chosen = [value for reachable, value in possible if reachable]
        if len(chosen) == 1:
            return chosen[0]
        spans = [self._enclose(each) for each in chosen]
        if not spans or not all(each.is_defined for each in spans):
            return UNDEFINED
        return Enclosure(min(each.low for each in spans), max(each.high for each in spans))

    def quantized(self, value: Any, grid: Format | None, direction: str) -> Any:
        if type(value) is mpq:
            return on_grid(value, grid, direction)
        low, high = (on_grid(each, grid, direction) for each in ends(value))
        if low == high and type(low) is mpq:
            return low
        return Enclosure(mpfr(low, 0, self._outward.down), mpfr(high, 0, self._outward.up))

    def unsure_share(self) -> Any:
        return Enclosure(mpfr(0), mpfr(1))

    def _enclose(self, value: Any) -> Enclosure:
        return value if isinstance(value, Enclosure) else self._outward.around(value)

    def _enclosed(self, function: Callable[..., Enclosure], *values: Any) -> Any:
        result = function(*map(self._enclose, values))
        if result.low == result.high and abs(get_exp(result.low)) <= self._rational_bits:
            return mpq(result.low)
        return result


def ends(value: Any) -> tuple[Any, Any]:
    """The least and the greatest number that an exact result can be."""
    return (value.low, value.high) if isinstance(value, Enclosure) else (value, value)


def on_grid(number: Any, grid: Format | None, direction: str) -> Any:
    """A rational or an MPFR number, rounded to a rational.

    An MPFR number is given back if it is NaN, or so large that it must be an integer.
    """
    is_huge = type(number) is mpfr and (is_special(number) or get_exp(number) > MAX_PRECISION)
    if number != number or (grid is None and is_huge):
        return number
    if grid is None:
        spacing = mpq(1)
    else:
        largest, spacing = mpq(grid.largest), mpq(grid.smallest_subnormal)
        number = min(max(number, -largest), largest)
    # An MPFR number may have an exponent that is far too large for a rational.
    if number and -spacing / 4 < number < spacing / 4:
        number = spacing / (4 if number > 0 else -4)
    number = mpq(number)
    if grid is not None and number:
        exponent = number.numerator.bit_length() - number.denominator.bit_length()
        exponent -= abs(number) < mpq(2) ** exponent
        spacing = max(spacing, mpq(2) ** (exponent - grid.fraction_bits))
    steps = Fraction(*map(int, (number / spacing).as_integer_ratio()))
    return _TO_INTEGER[direction](steps) * spacing


def is_special(value: Any) -> bool:
    """Whether `value` is a floating-point NaN or infinity, of any width."""
    if isinstance(value, mpfr):
        return not gmpy2.is_finite(value)
    return bool(value != value or value in (math.inf, -math.inf))


def bits_of(value: Any) -> int:
    """The length of a rational. No other number grows, so no other counts."""
    if type(value) is not mpq:
        return 0
    return int(value.numerator.bit_length() + value.denominator.bit_length())
