"""Real numbers that are known only to lie between two binary rationals."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gmpy2


@dataclass(frozen=True, slots=True, eq=False)
class Enclosure:
    """A real number from `low` to `high`. Both ends are NaN where there is no such number."""

    low: Any
    high: Any

    @property
    def is_defined(self) -> bool:
        return not gmpy2.is_nan(self.low)

    def __float__(self) -> float:
        return float(self.low) / 2 + float(self.high) / 2

    def __repr__(self) -> str:
        return f"[{self.low:.25g}, {self.high:.25g}]" if self.is_defined else "undefined"


UNDEFINED = Enclosure(gmpy2.nan(), gmpy2.nan())
# The operands were too wide to tell; more precision may.
UNKNOWN = Enclosure(-gmpy2.inf(), gmpy2.inf())
_LONGEST_REDUCTION = 1 << 14  # bits of π that the sine of one large number may take


class Outward:
    """Functions of enclosures, with the ends rounded outward to `precision` bits."""

    def __init__(self, precision: int) -> None:
        self.down = gmpy2.context(precision=precision, round=gmpy2.RoundDown)
        self.up = gmpy2.context(precision=precision, round=gmpy2.RoundUp)

    def around(self, rational: Any) -> Enclosure:
        low = gmpy2.mpfr(rational, 0, self.down)
        return Enclosure(low, low if low == rational else self.up.next_above(low))

    def negate(self, value: Enclosure) -> Enclosure:
        return Enclosure(self.down.minus(value.high), self.up.minus(value.low))

    def add(self, left: Enclosure, right: Enclosure) -> Enclosure:
        return Enclosure(self.down.add(left.low, right.low), self.up.add(left.high, right.high))

    def multiply(self, left: Enclosure, right: Enclosure) -> Enclosure:
        if left.low > 0 and right.low > 0:
            return Enclosure(self.down.mul(left.low, right.low), self.up.mul(left.high, right.high))
        return self._corners(self.down.mul, self.up.mul, left, right)

    def divide(self, left: Enclosure, right: Enclosure) -> Enclosure:
        if right.low <= 0 <= right.high:
            return UNDEFINED if right.low == right.high or not left.is_defined else UNKNOWN
        return self._corners(self.down.div, self.up.div, left, right)

    def maximum(self, left: Enclosure, right: Enclosure) -> Enclosure:
        if not (left.is_defined and right.is_defined):
            return UNDEFINED
        return Enclosure(max(left.low, right.low), max(left.high, right.high))

    def sqrt(self, value: Enclosure) -> Enclosure:
        if value.low < 0:
            return UNDEFINED if value.high < 0 else UNKNOWN
        return Enclosure(self.down.sqrt(value.low), self.up.sqrt(value.high))

    def log(self, value: Enclosure) -> Enclosure:
        if value.low <= 0:
            return UNDEFINED if value.high <= 0 else UNKNOWN
        return self._rising("log", value.low, value.high)

    def log1p(self, value: Enclosure) -> Enclosure:
        if value.low <= -1:
            return UNDEFINED if value.high <= -1 else UNKNOWN
        return self._rising("log1p", value.low, value.high)

    def exp(self, value: Enclosure) -> Enclosure:
        return self._rising("exp", value.low, value.high)

    def tanh(self, value: Enclosure) -> Enclosure:
        return self._rising("tanh", value.low, value.high)

    def erf(self, value: Enclosure) -> Enclosure:
        return self._rising("erf", value.low, value.high)

    def erfc(self, value: Enclosure) -> Enclosure:
        return self._rising("erfc", value.high, value.low)

    def cos(self, value: Enclosure) -> Enclosure:
        return self._wave("cos", value, 0)

    def sin(self, value: Enclosure) -> Enclosure:
        return self._wave("sin", value, -0.5)

    def _wave(self, function: str, value: Enclosure, shift: float) -> Enclosure:
        """It is monotone but where x/π + shift is an integer, and there it is 1 and −1 in turn."""
        if not value.is_defined:
            return UNDEFINED
        down, up = getattr(self.down, function), getattr(self.up, function)
        if value.low == value.high and gmpy2.get_exp(value.low) <= _LONGEST_REDUCTION:
            return self._rising(function, value.low, value.high)
        halves = self.add(self.divide(value, self.pi()), self.around(gmpy2.mpq(shift)))
        if not self.up.sub(halves.high, halves.low) < 2:
            return Enclosure(gmpy2.mpfr(-1), gmpy2.mpfr(1))
        first, last = int(self.up.rint_ceil(halves.low)), int(self.down.rint_floor(halves.high))
        turns = [gmpy2.mpfr(-1 if each % 2 else 1) for each in range(first, last + 1)]
        low = min([*turns, *map(down, _ends(value))])
        return Enclosure(low, max([*turns, *map(up, _ends(value))]))

    def pi(self) -> Enclosure:
        return Enclosure(self.down.const_pi(), self.up.const_pi())

    def _rising(self, function: str, start: Any, end: Any) -> Enclosure:
        """A function that rises as its argument goes from `start` to `end`."""
        low = getattr(self.down, function)(start)
        if start == end:  # rounded up, it is the same number or the next
            return Enclosure(low, self.up.next_above(low) if low.rc else low)
        return Enclosure(low, getattr(self.up, function)(end))

    def power(self, base: Enclosure, exponent: Enclosure) -> Enclosure:
        """The real power, with 0⁰ = 1. A negative base needs an integer exponent."""
        if not (base.is_defined and exponent.is_defined):
            return UNDEFINED
        is_point = exponent.low == exponent.high
        if base.low < 0 and not (is_point and gmpy2.is_integer(exponent.low)):
            return UNDEFINED if is_point and base.high < 0 else UNKNOWN
        if base.low <= 0 <= base.high and exponent.low < 0:
            return UNDEFINED if base.low == base.high and exponent.high < 0 else UNKNOWN
        # The power is monotone in each argument, except that an even one turns at zero.
        ends = self._corners(self.down.pow, self.up.pow, base, exponent)
        if base.low < 0 < base.high and exponent.low > 0:
            return Enclosure(min(ends.low, gmpy2.zero()), ends.high)
        return ends

    @staticmethod
    def _corners(
        down: Callable[..., Any], up: Callable[..., Any], left: Enclosure, right: Enclosure
    ) -> Enclosure:
        if not (left.is_defined and right.is_defined):
            return UNDEFINED
        pairs = [(a, b) for a in _ends(left) for b in _ends(right)]
        lows = [down(*pair) for pair in pairs]
        if any(map(gmpy2.is_nan, lows)):  # zero times an unknown
            return UNKNOWN
        return Enclosure(min(lows), max(up(*pair) for pair in pairs))


def _ends(value: Enclosure) -> tuple[Any, ...]:
    return (value.low,) if value.low == value.high else (value.low, value.high)
