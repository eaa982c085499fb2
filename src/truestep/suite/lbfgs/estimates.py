"""The spec's equations in the bounded arithmetic, and what a recorded point says of its step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from truestep.bounds.expected import Expected, Floats, expect
from truestep.bounds.interval import ONE, ZERO, Interval, greater, lesser, points, upward
from truestep.bounds.stages import Stages
from truestep.core.profiles import Assumptions
from truestep.spec.arithmetic.expression import Expression, variable
from truestep.spec.optim.lbfgs import Comparison

Known = Floats | float | Expected | Interval


@dataclass(frozen=True)
class Branches:
    """The ways that a test can go. Both are open only where rounding can flip it."""

    may_hold: bool
    may_fail: bool


def outcome_of(test: Comparison, left: Interval, right: Interval) -> Branches:
    if not (is_sure(left) and is_sure(right)):
        return Branches(True, True)
    if test.is_strict:
        return Branches(left.low[0] < right.high[0], left.high[0] >= right.low[0])
    return Branches(left.low[0] <= right.high[0], left.high[0] > right.low[0])


def is_sure(value: Interval) -> bool:
    return bool(np.all(value.is_bounded))


class Estimator:
    """Unless it `is_exact`, its bounds are the interpreter's, which enclose the exact ones."""

    def __init__(self, assumptions: Assumptions, is_exact: bool = True) -> None:
        self._assumptions, self._is_exact = assumptions, is_exact
        rounding = Stages(assumptions).rounding
        self._vector = rounding(assumptions.storage).or_coarser(rounding(assumptions.compute))
        self._product = self._vector.or_coarser(rounding(assumptions.coefficient))
        self._inputs: dict[str, Any] = {}

    def variable(self, value: Known) -> Expression:
        """An input of the next evaluation. `expect` takes no bare interval: it needs the truth."""
        value = np.array([value]) if isinstance(value, float) else value
        name = str(len(self._inputs))
        self._inputs[name] = value
        return variable(name, (value.low if isinstance(value, Interval) else value).shape)

    def variables(self, *values: Known) -> list[Expression]:
        return [self.variable(each) for each in values]

    def expect(self, *outputs: Expression) -> list[Expected]:
        inputs, self._inputs = self._inputs, {}
        named = {str(index): each for index, each in enumerate(outputs)}
        found = expect(named, inputs, self._assumptions).values()
        return [each if self._is_exact else each.outer() for each in found]

    def bounds(self, *outputs: Expression) -> list[Interval]:
        self._inputs = {name: _as_expected(each) for name, each in self._inputs.items()}
        return [each.allowed for each in self.expect(*outputs)]

    def outcomes(self, *tests: Comparison) -> list[Branches]:
        sides = self.bounds(*(x for each in tests for x in (each.left, each.right)))
        return list(map(outcome_of, tests, sides[::2], sides[1::2]))

    def outcome(self, test: Callable[..., Comparison], *values: Known, **options: Any) -> Branches:
        return self.outcomes(test(*self.variables(*values), **options))[0]

    def stored(self, values: Floats) -> Expected:
        """State as it is shown. It may have been used before it was rounded to storage."""
        with upward():
            true = points(values).rearranged()
            return Expected(true, self._around(true, 1))

    def step(self, start: Floats, end: Floats, length: Any, direction: Interval) -> Expected:
        """Every s that an implementation can hold once it has moved from `start` to `end`.

        `end` is start + τd after a rounding of τ, one of the product, one of the sum and one to
        storage. s is τd after roundings of τ, of d, of the product and to storage; or it is the
        rounded difference of the points. An underflow in either of τ and d is scaled by the other.
        `length` is at least τ.
        """
        with upward():
            old, new = points(start), points(end)
            moved, growth = self._around(new, 2) - old, self._product.growth(6)
            underflow = 6 * self._product.absolute * growth * (direction.magnitude() + length + ONE)
            allowed = moved.widened(moved.magnitude() * (growth - ONE) + underflow)
            return Expected((new - old).rearranged(), allowed.rearranged())

    def direction_of(self, start: Floats, end: Floats, length: Interval, d: Interval) -> Interval:
        """`d`, narrowed to the directions that this length takes from `start` to `end`."""
        if length.low[0] <= 0:
            return d
        step = self.step(start, end, length.high[0], d).allowed
        with upward():
            seen = step * length.reciprocal()
            return Interval(greater(d.low, seen.low), lesser(d.high, seen.high), d.is_bounded)

    def sharp(self, d: Interval) -> Any:
        """The elements that are surely not zero, nor can be read as zero."""
        with upward():
            return d.least() > (self._vector.smallest_normal if self._vector.flushes else ZERO)

    def length_of(self, start: Floats, end: Floats, d: Interval) -> Interval | None:
        """The lengths τ ≥ 0 that take `start` to `end` along `d`, which has a sharp element."""
        sharp, step = self.sharp(d), self.step(start, end, ZERO, d).allowed
        with upward():
            ratios = step * d.reciprocal()
            low, high = max(ZERO, *ratios.low[sharp]), min(ratios.high[sharp])
            if low > high:
                return None
            length = Interval(low, high).rearranged(lambda end: end.reshape(1))
            reach, step = length * d, self.step(start, end, high, d).allowed
            return length if np.all((reach.low <= step.high) & (step.low <= reach.high)) else None

    def _around(self, value: Interval, roundings: int) -> Interval:
        """What can become `value` in so many roundings."""
        growth = self._vector.growth(roundings)
        underflow = roundings * self._vector.absolute * growth
        return value.widened(value.magnitude() * (growth - ONE) + underflow)


def _as_expected(value: Known) -> Expected:
    if isinstance(value, Expected):
        return value
    interval = (value if isinstance(value, Interval) else points(value)).rearranged()
    return Expected(interval, interval)
