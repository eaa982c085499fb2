"""Interval arithmetic on arrays.

The ends may be any numbers whose `+ - * /` are exact or round upward. A lower end is therefore
worked out as the negation of an upper one. They are MPFR numbers, inside `upward()`, or the
recorded numbers of `compiled/`.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from fractions import Fraction
from functools import reduce
from typing import Any

import gmpy2
import numpy as np
from gmpy2 import mpfr

from truestep.bounds.overriding import Lazy, overridable
from truestep.spec.arithmetic.arrays import LEAST_SIZE, find_repeats
from truestep.spec.arithmetic.enclosure import Enclosure, Outward

PRECISION = 192
OUTWARD = Outward(PRECISION)
ZERO, ONE = mpfr(0), mpfr(1)


@contextmanager
def upward() -> Iterator[None]:
    with gmpy2.context(precision=PRECISION, round=gmpy2.RoundUp), np.errstate(all="ignore"):
        yield


def greater(left: Any, right: Any) -> Any:
    # A coefficient is one number, and NumPy takes ten times as long over one as Python does.
    return max(left, right) if type(left) is type(right) is mpfr else np.maximum(left, right)


def lesser(left: Any, right: Any) -> Any:
    return min(left, right) if type(left) is type(right) is mpfr else np.minimum(left, right)


def where(condition: Any, when_true: Any, when_false: Any) -> Any:
    if type(condition) is bool:
        return when_true if condition else when_false
    return np.where(condition, when_true, when_false)


def _zero_where(condition: Any, numbers: Any) -> Any:
    is_needed = condition if type(condition) is bool else np.count_nonzero(condition)
    return where(condition, ZERO, numbers) if is_needed else numbers


def _is_never_negative(numbers: Any) -> bool:
    """True only where that is known with no look at the elements."""
    if type(numbers) is mpfr:
        return bool(numbers >= 0)
    return isinstance(numbers, Lazy) and numbers.floor >= 0


@overridable
def greater_multiple(numbers: Any, is_not_positive: Any, least: Any, most: Any) -> Any:
    """The greater of numbers·least and numbers·most."""
    return numbers * where(is_not_positive, least, most)


@dataclass(slots=True, eq=False)
class Interval:
    """Each element lies from `low` to `high`. Where `is_bounded` is false no bound is claimed."""

    low: Any
    high: Any
    is_bounded: Any = True
    _magnitude: Any = field(default=None, init=False, repr=False)
    _least: Any = field(default=None, init=False, repr=False)

    @property
    def is_point(self) -> bool:
        """True only where that is known with no look at the elements."""
        return self.low is self.high

    def __neg__(self) -> "Interval":
        low = -self.high
        return Interval(low, low if self.is_point else -self.low, self.is_bounded)

    def __add__(self, other: "Interval") -> "Interval":
        return Interval(
            -(-self.low - other.low), self.high + other.high, self.is_bounded & other.is_bounded
        )

    def __sub__(self, other: "Interval") -> "Interval":
        return self + -other

    def __mul__(self, other: "Interval") -> "Interval":
        is_plain = _is_never_negative(other.low)
        if not is_plain and _is_never_negative(self.low):
            return other * self
        a, b, c, d = self.low, self.high, other.low, other.high
        is_bounded = self.is_bounded & other.is_bounded
        if is_plain:  # such as the usual coefficient: one product for each end will do
            low = -greater_multiple(-a, a >= ZERO, c, d)
            return Interval(low, greater_multiple(b, b <= ZERO, c, d), is_bounded)
        mine, its = self._ends, other._ends
        low = -reduce(greater, (x * y for y in (-other)._ends for x in mine))
        return Interval(low, reduce(greater, (x * y for y in its for x in mine)), is_bounded)

    @property
    def _ends(self) -> tuple[Any, ...]:
        return (self.low,) if self.is_point else (self.low, self.high)

    def square(self) -> "Interval":
        """Unlike `x * x`, this knows that both factors are the same number."""
        least, most = self.least(), self.magnitude()
        return Interval(-(-least * least), most * most, self.is_bounded)

    def reciprocal(self) -> "Interval":
        is_apart = (self.low > ZERO) | (self.high < ZERO)
        return Interval(-(-ONE / self.high), ONE / self.low, self.is_bounded & is_apart)

    def magnitude(self) -> Any:
        """The greatest absolute value."""
        if self._magnitude is None:
            self._magnitude = abs(self.low) if self.is_point else greater(-self.low, self.high)
        return self._magnitude

    def least(self) -> Any:
        """The least absolute value. It is never −0, whose reciprocal would be −∞."""
        if self._least is None:
            nearest = self.low if self.is_point else greater(greater(self.low, -self.high), ZERO)
            self._least = abs(nearest)
        return self._least

    def hull(self, other: "Interval") -> "Interval":
        low, high = lesser(self.low, other.low), greater(self.high, other.high)
        return Interval(low, high, self.is_bounded & other.is_bounded)

    def undecided_unless(self, condition: Any) -> "Interval":
        return Interval(self.low, self.high, self.is_bounded & condition)

    def widened(self, error: Any) -> "Interval":
        return Interval(-(error - self.low), self.high + error, self.is_bounded)

    def perturbed(self, relative: Any, absolute: Any) -> "Interval":
        """All of x·(1+δ)+e for |δ| ≤ relative and |e| ≤ absolute that keep the sign of x."""
        never_negative, never_positive = self.low >= ZERO, self.high <= ZERO
        less, more = -(relative - ONE), ONE + relative
        low = -(greater_multiple(-self.low, never_negative, less, more) + absolute)
        high = greater_multiple(self.high, never_positive, less, more) + absolute
        result = Interval(low, high, self.is_bounded)
        keeps_signs = type(absolute) is mpfr and not absolute and _is_never_negative(less)
        return result if keeps_signs else result.with_signs(never_negative, never_positive)

    @overridable
    def with_signs(self, never_negative: Any, never_positive: Any) -> "Interval":
        low = _zero_where(never_negative & (self.low < ZERO), self.low)
        high = _zero_where(never_positive & (self.high > ZERO), self.high)
        return Interval(low, high, self.is_bounded)

    @overridable
    def rearranged(self, move: Callable[[Any], Any] = np.asarray) -> "Interval":
        """The ends and `is_bounded` as arrays of one shape, with their elements moved by `move`."""
        low, high = np.asarray(self.low, dtype=object), np.asarray(self.high, dtype=object)
        moved, is_bounded = move(low), move(np.ones(low.shape, bool) & self.is_bounded)
        return Interval(moved, moved if self.is_point else move(high), is_bounded)


@overridable
def has_width(value: Interval) -> bool:
    """True only where that is known with no look at the elements."""
    return type(value.low) is type(value.high) is mpfr and bool(value.low < value.high)


def once_each(rule: Callable[..., Interval], operands: Sequence[Interval]) -> Interval:
    """An elementwise `rule`, worked out only once for operands that repeat."""
    arrays = {x for x in operands if isinstance(x.low, np.ndarray)}
    if max((x.low.size for x in arrays), default=0) < LEAST_SIZE:
        return rule(*operands)
    parts = [part for x in arrays for part in (x.low, x.high, x.is_bounded)]
    repeats = find_repeats(parts, np.broadcast_shapes(*(x.low.shape for x in arrays)))
    if repeats is None:
        return rule(*operands)
    # An operand that is given twice stays one interval.
    picked = {x: x.rearranged(repeats.pick) for x in arrays}
    return rule(*(picked.get(x, x) for x in operands)).rearranged(repeats.spread)


def choose(condition: Any, when_true: Interval, when_false: Interval) -> Interval:
    return Interval(
        where(condition, when_true.low, when_false.low),
        where(condition, when_true.high, when_false.high),
        where(condition, when_true.is_bounded, when_false.is_bounded),
    )


def point(number: Fraction | Enclosure) -> Interval:
    enclosure = number if isinstance(number, Enclosure) else OUTWARD.around(gmpy2.mpq(number))
    return Interval(enclosure.low, enclosure.high)


@overridable
def points(values: Any) -> Interval:
    """Float64 values as intervals of no width. Nothing is claimed for a NaN or an infinity."""
    is_bounded = np.isfinite(values)
    numbers = np.frompyfunc(mpfr, 1, 1)(np.where(is_bounded, values, 1.0))
    return Interval(numbers, numbers, is_bounded)


def enclosing(values: Any) -> Interval:
    """Results of the exact arithmetic as intervals."""

    def ends(value: Any) -> tuple[Any, Any]:
        enclosure = value if isinstance(value, Enclosure) else OUTWARD.around(value)
        return enclosure.low, enclosure.high

    low, high = np.frompyfunc(ends, 1, 2)(values)
    is_bounded = holds(gmpy2.is_finite, low) & holds(gmpy2.is_finite, high)
    return Interval(low, high, is_bounded).rearranged()


@overridable
def image(function: Callable[..., Enclosure], *arguments: Interval) -> Interval:
    """The range of one of `OUTWARD`'s functions."""

    def one(*ends: Any) -> tuple[Any, Any, bool]:
        result = function(*map(Enclosure, ends[::2], ends[1::2]))
        finite = gmpy2.is_finite(result.low) and gmpy2.is_finite(result.high)
        return (result.low, result.high, True) if finite else (ONE, ONE, False)

    ends = [end for each in arguments for end in (each.low, each.high)]
    low, high, finite = np.frompyfunc(one, len(ends), 3)(*ends)
    is_bounded = reduce(operator.and_, (each.is_bounded for each in arguments), holds(bool, finite))
    return Interval(low, high, is_bounded)


def wave(name: str, value: Interval, at: Callable[[str, Any], Interval]) -> Interval:
    """The range of "sin" or "cos", from enclosures of both `at` single numbers.

    The turns are π apart, so the slopes at the ends tell which of them lie between.
    """
    if value.is_point:
        return at(name, value.low).undecided_unless(value.is_bounded)
    ends = value.low, value.high
    first, last = (at("cos", x) if name == "sin" else -at("sin", x) for x in ends)
    width, half = value.high - value.low, OUTWARD.pi().low

    def has_turn(leads_to_it: Any, leads_from_it: Any) -> Any:
        is_passed = (width >= half) & (leads_to_it | leads_from_it)
        return (leads_to_it & leads_from_it) | is_passed | (width * (ONE / 2) >= half)

    hull = at(name, value.low).hull(at(name, value.high))
    low = where(has_turn(first.low < ZERO, last.high > ZERO), -ONE, hull.low)
    high = where(has_turn(first.high > ZERO, last.low < ZERO), ONE, hull.high)
    return Interval(low, high, value.is_bounded)


def holds(test: Callable[[Any], bool], numbers: Any) -> Any:
    """Where a test of single numbers is true."""
    result = np.frompyfunc(test, 1, 1)(numbers)
    return result if type(result) is bool else result.astype(bool)
