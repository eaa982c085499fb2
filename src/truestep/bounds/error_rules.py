"""One error rule for each primitive. Each docstring is its lemma: the forms that it covers.

Every rule maps the intervals that hold the computed operands to one that holds the computed
result. None holds a tuned constant: each count is a count of roundings.
"""

import math
import operator
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import gmpy2

from truestep.bounds.interval import (
    ONE,
    OUTWARD,
    ZERO,
    Interval,
    choose,
    greater,
    has_width,
    image,
    lesser,
    where,
)
from truestep.bounds.rounding import INTEGERS, Rounding

UNIT = Interval(ONE, ONE)


@dataclass(frozen=True)
class Product:
    """±(product of `factors`)/(product of `divisors`). An interval listed twice is one number."""

    negative: bool
    factors: Sequence[Interval]
    divisors: Sequence[Interval]
    # Another term holds all of these factors. Taking them out of both leaves a 1 in this term's
    # place, as in p·(1−ηλ), and costs it one more multiplication.
    can_be_factored_out: bool = False
    # Those of the factors that are coefficients other than zero, and those of the divisors that are
    # tensors. The one may be moved into the other, as in m/(d/η).
    scales: Sequence[Interval] = ()
    tensor_divisors: Sequence[Interval] = ()
    # For its inner operations, if they may round more coarsely than the sum does.
    rounding: Rounding | None = None
    # The roundings of a divisor. It may become a reciprocal first, which makes at least two.
    division: int = 2

    @property
    def operations(self) -> int:
        return len(self.factors) - 1 + self.division * len(self.divisors) + self.can_be_factored_out

    def exact(self) -> Interval:
        value = multiply(self.factors)
        if self.divisors:
            value = value * multiply(self.divisors).reciprocal()
        return -value if self.negative else value


def sum_of_products(terms: Sequence[Product], rounding: Rounding) -> Interval:
    """Any order of the terms and of each term's factors, with common factors taken out or not.

    Multiply-adds may be fused. Divisors may be divided by, turned into reciprocals or multiplied
    together first, and one that holds a tensor may first be divided by a coefficient. However that
    is arranged, a term meets its own operations and at most one addition for each other term, and
    the last operation rounds the whole sum.
    """
    counts = [term.operations + len(terms) - 1 for term in terms]
    if max(counts) <= 1:
        values = [term.exact() for term in terms]
        exact = reduce(operator.add, values)
        # With a coefficient that has a width, such as ε, the sum is no one number.
        if max(counts) and any(map(has_width, values)):
            return rounding.apply(exact)
        return rounding.apply_to_exact(exact) if max(counts) else exact
    parts = [
        _before_last(term, count - 1, term.rounding or rounding, len(terms) == 1)
        for term, count in zip(terms, counts, strict=True)
    ]
    total = reduce(operator.add, (value for value, _ in parts))
    # No partial result, in any arrangement, is larger than this.
    reach = sum(each for _, each in parts) * rounding.growth(1)
    largest = min((term.rounding or rounding).largest for term in terms)
    return rounding.apply(total).undecided_unless(reach <= largest)


def _before_last(
    term: Product, count: int, rounding: Rounding, is_alone: bool
) -> tuple[Interval, Any]:
    """The term after `count` roundings, and a bound on every product of some of its factors.

    An underflow is an absolute error, which the factors not yet applied go on to scale. So that
    same bound scales the underflows of every grouping.
    """
    growth = rounding.growth(count)
    value = term.exact()
    spread = _product([greater(ONE, ONE / each.least()) for each in term.divisors])
    if len(term.divisors) > 1 or (term.scales and term.tensor_divisors):
        most, lost = _joined_divisor(term, rounding, growth, spread)
        growth = growth * (ONE / -(lost - ONE))
        value = value.undecided_unless((lost < 1) & (most * growth <= rounding.largest))
    reach = _product([growth, spread, _at_least_one(term.factors)])
    underflow = count * rounding.absolute * reach
    if is_alone:  # with no sum to cancel, only a small product of factors can underflow
        shrink = _product([greater(ONE, ONE / each.least()) for each in term.factors])
        shrink = shrink * _at_least_one(term.divisors) * growth
        underflow = where(shrink * rounding.smallest_normal <= 1, ZERO, underflow)
    return value.perturbed(growth - ONE, underflow), reach


def _joined_divisor(term: Product, rounding: Rounding, growth: Any, spread: Any) -> tuple[Any, Any]:
    """For a divisor made of several parts: a bound on its exact size, and the relative error that
    its underflows can add."""
    most = _at_least_one(term.divisors)
    operations = len(term.divisors) - 1
    if term.scales and term.tensor_divisors:
        # At least one tensor is in it, however small.
        tensor = lesser(ONE, reduce(greater, (each.magnitude() for each in term.tensor_divisors)))
        inverse = math.prod(greater(ONE, ONE / each.least()) for each in term.scales)
        most = most * greater(ONE, tensor * inverse)
        operations += len(term.scales)
        spread = spread * _at_least_one(term.scales)
    return most, operations * rounding.absolute * growth * spread


def _at_least_one(values: Sequence[Interval]) -> Any:
    """A bound on the product of any of `values`."""
    return _product([greater(ONE, each.magnitude()) for each in values])


def _product(numbers: Sequence[Any]) -> Any:
    """Single numbers first, so that as few arrays as may be are multiplied."""
    ordered = sorted(numbers, key=lambda each: type(each) is not gmpy2.mpfr)
    return reduce(operator.mul, ordered) if ordered else ONE


def multiply(factors: Sequence[Interval]) -> Interval:
    powers: list[Interval] = []
    for factor, count in Counter(factors).items():
        powers += [factor.square() for _ in range(count // 2)] + [factor] * (count % 2)
    # Coefficients first: their product is one number, not an array.
    return reduce(operator.mul, sorted(powers, key=lambda each: type(each.low) is not gmpy2.mpfr))


def interpolate(
    old: Interval,
    new: Interval,
    keep: Interval,
    weight: Interval,
    rounding: Rounding,
    coefficient: Rounding,
    old_is_wider: bool = False,
) -> Interval:
    """old + weight·(new − old), and new + keep·(old − new), where weight is 1−keep.

    Either is (1−w)·old + w·new for a w near the weight, then rounded. The second form cancels
    just as 1−keep does, so for keep > ½ it is held to the coefficients' format. For keep ≤ ½ its w
    lies within the first form's. Where old and new are not negative, neither is the result: the
    rounded difference cannot pass −old, unless old is wider than the format of that rounding.
    """
    first = weight.perturbed(rounding.growth(2) - ONE, ZERO)
    second = UNIT - keep.perturbed(coefficient.growth(2) - ONE, ZERO)
    w = first.hull(second)
    gap = new - old
    # Written so that `old` appears once at full size: a carried bound must shrink with it.
    start = Interval(w.low, w.low, w.is_bounded)
    value = (UNIT - start) * old + start * new + (w - start) * gap
    both = rounding.or_coarser(coefficient)
    reach = greater(ONE, greater(w.magnitude(), keep.magnitude())) * both.growth(2)
    result = rounding.apply(value.widened(2 * both.absolute * reach))
    is_convex = (keep.low >= 0) & (weight.low >= 0)
    if old_is_wider:
        is_convex = is_convex & (old.magnitude() == 0)
    result = result.with_signs(
        is_convex & (old.low >= 0) & (new.low >= 0), is_convex & (old.high <= 0) & (new.high <= 0)
    )
    return result.undecided_unless(gap.magnitude() * reach <= both.largest)


def extra_roundings(value: Interval, roundings: Sequence[tuple[Rounding, int]]) -> Interval:
    """So many roundings of each kind, one after another."""
    growth = math.prod(rounding.growth(count) for rounding, count in roundings)
    underflow = sum(count * rounding.absolute for rounding, count in roundings)
    return value.perturbed(growth - ONE, underflow * growth)


def shared(value: Interval, parts: int, rounding: Rounding, most: Any) -> Interval:
    """The sum of up to `parts` shares of a value, all of its sign.

    A share is the value divided by a count that was rounded itself, or times its reciprocal, and
    is then stored: four roundings. Each may underflow, and so may the addition that takes it in.
    The value scales an underflow of the reciprocal, which makes that a relative error. The count
    may be held in a format that reaches as far as `most`.
    """
    growth, count = rounding.growth(4), parts * rounding.growth(1)
    lost = where(count * rounding.smallest_normal <= 1, ZERO, parts * rounding.absolute)
    result = value.perturbed((ONE + lost) * growth - ONE, 5 * parts * rounding.absolute * growth)
    return result.undecided_unless(count <= most)


def function_result(exact: Interval, ulps: Any, rounding: Rounding) -> Interval:
    """A library function that is within `ulps` of the truth, and has its sign."""
    # An ulp is at most twice the largest rounding error.
    result = exact.perturbed(2 * ulps * rounding.relative, 2 * ulps * rounding.absolute)
    return result.undecided_unless(result.magnitude() <= rounding.largest)


def repeated_product(base: Interval, exponent: int, rounding: Rounding) -> Interval:
    """baseⁿ as a running product or by repeated squaring: n−1 roundings either way."""
    count = gmpy2.mpfr(exponent, max(exponent.bit_length(), 2))
    growth = rounding.growth(exponent - 1)
    exact = image(OUTWARD.power, base, Interval(count, count))
    # Where each multiplication shrinks the product, it shrinks the earlier underflows too.
    scale = where(base.magnitude() * rounding.growth(1) <= 1, ONE, growth)
    result = exact.perturbed(growth - ONE, (exponent - 1) * rounding.absolute * scale)
    return result.undecided_unless(result.magnitude() <= rounding.largest)


def maximum(left: Interval, right: Interval) -> Interval:
    """Exact in every format."""
    low, high = greater(left.low, right.low), greater(left.high, right.high)
    return Interval(low, high, left.is_bounded & right.is_bounded)


def quantized(value: Interval, grid: Rounding | None, direction: str) -> Interval:
    """Rounding is monotone, so the ends round to the ends. None stands for the integers."""
    low = _on_grid(value.low, grid or INTEGERS, direction)
    high = low if value.is_point else _on_grid(value.high, grid or INTEGERS, direction)
    result = Interval(low, high, value.is_bounded)
    if grid is not None:
        return result
    return choose(value.magnitude() <= INTEGERS.largest, result, value.widened(ONE))


def _on_grid(numbers: Any, grid: Rounding, direction: str) -> Any:
    """No step of it rounds, since each result is a number of the grid or a midpoint."""
    x = greater(lesser(numbers, grid.largest), -grid.largest)
    down, up = -grid.above(-x), grid.above(x)
    if direction != "nearest":
        return where({"down": False, "up": True, "zero": x < ZERO}[direction], up, down)
    middle = (down + up) * (ONE / 2)
    is_even = replace(grid, precision=grid.precision - 1).above(x) <= up
    return where((x > middle) | ((x >= middle) & is_even), up, down)


def by_sign(test: Interval, negative: Interval, zero: Interval, positive: Interval) -> Interval:
    """Every branch that the computed test can take."""
    result = choose(test.low < 0, negative, choose(test.low > 0, positive, zero))
    result = choose((test.low < 0) & (test.high >= 0), result.hull(zero), result)
    result = choose((test.low <= 0) & (test.high > 0), result.hull(positive), result)
    return result.undecided_unless(test.is_bounded)
