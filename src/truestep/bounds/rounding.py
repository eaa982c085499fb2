"""The model of one rounding: fl(x) = x·(1+δ) + e, which never changes the sign of x."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import gmpy2
import numpy as np

from truestep.bounds.interval import ONE, OUTWARD, ZERO, Interval, choose, holds
from truestep.bounds.overriding import overridable
from truestep.core.formats import BINARY128, FLOAT32, FLOAT64, Format, get_format

# A value may be rounded in any of these on its way to a narrower format. e15m63 is x87's.
_WIDER = (FLOAT32, FLOAT64, get_format("e15m63"), BINARY128)


@dataclass(frozen=True)
class Rounding:
    """|δ| ≤ relative and |e| ≤ absolute, up to the magnitude `largest`."""

    relative: Any
    absolute: Any
    largest: Any
    smallest_normal: Any
    precision: int
    flushes: bool

    def growth(self, count: int) -> Any:
        """The most that `count` roundings can scale a product by, in divisors too."""
        return (ONE / -(self.relative - ONE)) ** count

    def apply(self, value: Interval) -> Interval:
        result = value.perturbed(self.relative, self.absolute)
        return result.undecided_unless(result.magnitude() <= self.largest)

    def apply_to_exact(self, value: Interval) -> Interval:
        """`apply` for the exact result of one operation: a number of the format stays as it is."""
        is_point = value.low == value.high
        if not np.count_nonzero(is_point):
            return self.apply(value)
        stays = is_point & self.has(value.low)
        if self.flushes:
            stays = stays & (abs(value.low) >= self.smallest_normal)
        return choose(stays, value, self.apply(value))

    def neighbours(self, value: Interval) -> Interval:
        """Rounding in either direction: from the number below `value` to the one above it."""
        result = self.read(
            Interval(-self.above(-value.low), self.above(value.high), value.is_bounded)
        )
        return result.undecided_unless(result.magnitude() <= self.largest)

    @overridable
    def above(self, numbers: Any) -> Any:
        """The least number of the format that is at least each. Past `largest` it means nothing."""

        def above_one(x: Any) -> Any:
            if not abs(x) <= self.largest:
                return x
            exponent = gmpy2.get_exp(max(abs(x), self.smallest_normal))
            spacing = 2 ** gmpy2.mpfr(exponent - self.precision)
            return gmpy2.ceil(x / spacing) * spacing

        return np.frompyfunc(above_one, 1, 1)(numbers)

    @overridable
    def has(self, numbers: Any) -> Any:
        """Where `numbers` are numbers of the format."""
        cut = gmpy2.context(precision=self.precision).plus

        def has_one(x: Any) -> bool:
            if abs(x) >= self.smallest_normal:
                return bool(abs(x) <= self.largest and cut(x) == x)
            return bool(
                gmpy2.is_integer(gmpy2.mul_2exp(x / self.smallest_normal, self.precision - 1))
            )

        return holds(has_one, numbers)

    def read(self, value: Interval) -> Interval:
        """A stored value, which may be taken for zero if it is subnormal."""
        if not self.flushes:
            return value
        lost = value.least() < self.smallest_normal
        if not np.count_nonzero(lost):
            return value
        return choose(lost, value.hull(Interval(ZERO, ZERO)), value)

    def scaled(self, factor: Any) -> "Rounding":
        """With errors that are so many times as large."""
        return replace(self, relative=self.relative * factor, absolute=self.absolute * factor)

    def or_coarser(self, other: "Rounding") -> "Rounding":
        """A model that covers both."""
        return Rounding(
            max(self.relative, other.relative),
            max(self.absolute, other.absolute),
            min(self.largest, other.largest),
            max(self.smallest_normal, other.smallest_normal),
            min(self.precision, other.precision),
            self.flushes or other.flushes,
        )


# The integers, as far as a double holds the midpoints between them.
INTEGERS = Rounding(ZERO, ONE / 2, gmpy2.mpfr(2**50), gmpy2.mpfr(2**50), 51, False)


@lru_cache
def rounding_to(format: Format, flushes: bool) -> Rounding:
    """Rounding to nearest in `format`, at once or by way of wider formats."""
    wider = [each for each in _WIDER if each != format and each.contains(format)]
    scale = math.prod(1 + each.roundoff for each in (format, *wider))
    own = format.smallest_normal if flushes else format.smallest_subnormal / 2
    # A wider format with no more range flushes only if this one does.
    on_the_way = sum(
        each.smallest_subnormal / 2
        if each.smallest_normal >= format.smallest_subnormal
        else each.smallest_normal
        for each in wider
    )
    numbers = (scale - 1, (own + on_the_way) * scale, format.largest, format.smallest_normal)
    relative, absolute, largest, normal = (OUTWARD.around(gmpy2.mpq(each)) for each in numbers)
    return Rounding(
        relative.high, absolute.high, largest.low, normal.high, format.precision, flushes
    )
