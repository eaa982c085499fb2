"""The error rules of the primitives that work along axes. Each docstring is its lemma."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import gmpy2
import numpy as np

from truestep.bounds.error_rules import multiply
from truestep.bounds.interval import ONE, ZERO, Interval, greater, holds, once_each, where
from truestep.bounds.overriding import overridable
from truestep.bounds.rounding import Rounding
from truestep.spec.arithmetic.arrays import rows

Axes = tuple[int, ...]


class Terms(NamedTuple):
    """What the bound of a sum depends on."""

    total: Interval
    size: Any  # the sum of the magnitudes
    nonzero: Any  # how many are
    are_integers: Any
    never_negative: Any
    never_positive: Any


def accumulate(
    factors: Sequence[Interval],
    axes: Axes,
    rounding: Rounding,
    start: Interval | None = None,
    size: Any = None,
) -> Interval:
    """The sum over `axes` of one array, or of the products of two, in any order, fused or not.

    Each of n terms meets at most n−1 additions, and adding a zero rounds nothing. If the terms are
    integers and the sum of their magnitudes fits the precision, every partial sum is a number of
    the format: nothing rounds. `start` is one more term of each sum. A `size` that is larger than
    that sum of magnitudes takes its place.
    """
    terms = terms_of(list(factors), axes, start)
    terms = terms if size is None else terms._replace(size=size)
    count = greater(terms.nonzero + (len(factors) - 2), 0)
    growth = raised(rounding.growth(1), count)
    error = (growth - ONE) * terms.size + 2 * count * rounding.absolute * growth
    is_exact = terms.are_integers & (terms.size <= 1 << rounding.precision)
    result = terms.total.widened(where(is_exact, ZERO, error))
    result = result.with_signs(terms.never_negative, terms.never_positive)
    return result.undecided_unless(terms.size + error <= rounding.largest)


def aligned_size(
    factors: Sequence[Interval], axes: Axes, start: Interval | None, least_normal: Any
) -> Any:
    """A tensor core aligns products by exponent fields, so a subnormal counts as normal."""
    sizes = (each.magnitude() for each in factors)
    fields = [where(each > 0, greater(each, least_normal), ZERO) for each in sizes]
    pairs = zip(fields, factors, strict=True)
    return terms_of([Interval(x, x, each.is_bounded) for x, each in pairs], axes, start).size


def in_parts(whole: Interval, size: Any, parts: int, rounding: Rounding) -> Interval:
    """A sum of parts that are rounded and added in this way. Their magnitudes add to `size`."""
    growth = rounding.growth(parts)
    error = (growth - ONE) * size + 2 * parts * rounding.absolute * growth
    return whole.widened(error).undecided_unless(size + error <= rounding.largest)


@overridable
def terms_of(factors: Sequence[Interval], axes: Axes, start: Interval | None) -> Terms:
    terms = once_each(lambda *each: multiply(each), factors).rearranged(lambda x: rows(x, axes))
    if start is not None:
        terms = _joined(terms, start.rearranged(lambda array: array.reshape(-1, 1)))
    sizes = terms.magnitude()
    size = row_sums(sizes)
    # Most sums are ruled out by their size, before the slower look at each term.
    are_integers = holds(gmpy2.is_integer, size)
    low, high = terms.low[are_integers], terms.high[are_integers]
    are_integers[are_integers] = row_all((low == high) & holds(gmpy2.is_integer, low))
    return Terms(_sum(terms), size, row_counts(sizes).astype(object), are_integers, *_signs(terms))


def running_mean(values: Interval, axes: Axes, count: int, rounding: Rounding) -> Interval:
    """The mean of `count` values and any zeros, by merging the means of parts in any order.

    A merge is a + (b − a)·w, where w is the share of b. It takes four roundings to form the
    product and one to add it, and a·(1−w) + b·w takes no more. Over all merges, no value's error is
    weighted by more than 5(n−1) of them. Two more cover Σx/n and Σ(x/n), as a quotient or by a
    reciprocal.
    """
    terms = values.rearranged(lambda array: rows(array, axes))
    size = row_sums(terms.magnitude())
    result = _divided(_sum(terms), count).widened(_mean_error(size, count, rounding))
    # The gap may be multiplied by the length of b before it is divided by that of both.
    reach = size * count * rounding.growth(5 * count)
    return result.with_signs(*_signs(terms)).undecided_unless(reach <= rounding.largest)


def running_squares(values: Interval, axes: Axes, rounding: Rounding) -> Interval:
    """Σ(x − mean)² in one pass, as Welford's update or as merges of parts in any order.

    It is a sum of w·δ², where δ is the gap between the means of two parts and w is at most the
    smaller one's length. The mean of k values is off by at most (k−1)/k of their share of E, which
    is what 5(n−1) roundings do to Σ|x|/(n−1). So a δ is off by at most its parts' share of E, also
    in Welford's update, which divides that error by (k−1)/k. The weights of the merges that one
    value takes part in add up to at most n−1. So the root of the sum is off by at most E·√(n−1).
    Each term then meets seven roundings of its own and two additions in each merge, but a merge of
    two single values adds only zeros.
    """
    terms = values.rearranged(lambda array: rows(array, axes))
    count = terms.low.shape[1]
    centre = _divided(_sum(terms), count).rearranged(lambda array: array[:, None])
    exact = _sum(once_each(lambda x, mean: (x - mean).square(), [terms, centre]))
    return _in_one_pass(exact, row_sums(terms.magnitude()), count, rounding)


def _in_one_pass(exact: Interval, size: Any, count: int, rounding: Rounding) -> Interval:
    """From the `exact` sum of squares of `count` values whose magnitudes add up to `size`."""
    slip = _gap_error(size, count, rounding) * gmpy2.sqrt(count - 1)
    root = roots(exact.high)
    growth = rounding.growth(2 * count + 4)
    # An underflow in δ² is scaled by w, and one in δ·w by δ.
    underflow = 8 * count * rounding.absolute * growth * (count + 2 * (root + slip))
    result = exact.widened(2 * root * slip + slip * slip).perturbed(growth - ONE, underflow)
    # δ² itself is at most twice its term, and δ times both lengths may be formed before dividing.
    reach = greater(result.high * count, size) * growth * 2
    return result.with_signs(True, False).undecided_unless(reach <= rounding.largest)


def _mean_error(size: Any, count: int, rounding: Rounding) -> Any:
    roundings = 5 * (count - 1) + 2
    growth = rounding.growth(roundings)
    return (growth - ONE) * size / count + roundings * rounding.absolute * growth


def _gap_error(size: Any, count: int, rounding: Rounding) -> Any:
    """Each value brings five underflows to a mean, and one to a gap."""
    growth = rounding.growth(5 * (count - 1))
    return (growth - ONE) * size / (count - 1) + 6 * count * rounding.absolute * growth


def greatest(values: Interval, axes: Axes) -> Interval:
    """Exact in every format."""
    terms = values.rearranged(lambda array: rows(array, axes))
    return Interval(row_greatest(terms.low), row_greatest(terms.high), row_all(terms.is_bounded))


def shares(values: Interval, present: Any) -> Interval:
    """1 for a sure winner of the last axis, anything from 0 to 1 where several may win, else 0."""
    values = values.rearranged()
    floor = column(row_greatest(np.where(present, values.low, -gmpy2.inf())))
    may_win = present & (values.high >= floor)
    wins = may_win & (column(row_counts(may_win)) == 1)
    is_bounded = column(row_all(values.is_bounded))
    return Interval(np.where(wins, ONE, ZERO), np.where(may_win, ONE, ZERO), is_bounded)


@overridable
def rescalings(values: Interval, axes: Axes) -> Any:
    """How often a running maximum can change after each element: once for each greater value."""
    values = values.rearranged()
    return greater_values(values.low, values.high, axes).astype(object)


def greater_values(low: Any, high: Any, axes: Axes) -> Any:
    """How many distinct values of its row are above each. With any width in the row, all may be."""
    places, matrix = (rows(each, axes) for each in (np.arange(low.size).reshape(low.shape), low))
    each_row, order = np.arange(len(matrix))[:, None], np.argsort(matrix, axis=1)[:, ::-1]
    falling, counts = matrix[each_row, order], np.zeros(low.size, np.int64)
    counts[places[each_row, order[:, 1:]]] = np.cumsum(falling[:, 1:] != falling[:, :-1], axis=1)
    is_known = np.all(low == high, axis=axes, keepdims=True)
    return np.where(is_known, counts.reshape(low.shape), matrix.shape[1] - 1)


def rescaled(value: Interval, count: Any, ulps: Any, rounding: Rounding) -> Interval:
    """A term of a sum that is multiplied `count` times by an exponential that is at most 1."""
    growth = raised((ONE + 2 * ulps * rounding.relative) * rounding.growth(1), count)
    return value.perturbed(growth - ONE, count * (2 * ulps + 1) * rounding.absolute * growth)


@overridable
def row_sums(matrix: Any) -> Any:
    return np.add.reduce(matrix, axis=-1, dtype=object, initial=ZERO)


@overridable
def row_all(conditions: Any) -> Any:
    return np.all(conditions, axis=-1)


@overridable
def row_counts(conditions: Any) -> Any:
    return np.count_nonzero(conditions, axis=-1)


@overridable
def row_greatest(matrix: Any) -> Any:
    return matrix.max(axis=-1)


@overridable
def column(values: Any) -> Any:
    return np.expand_dims(values, -1)


@overridable
def roots(numbers: Any) -> Any:
    return np.frompyfunc(gmpy2.sqrt, 1, 1)(numbers)


@overridable
def raised(base: Any, counts: Any) -> Any:
    return base**counts


def _sum(terms: Interval) -> Interval:
    return Interval(-row_sums(-terms.low), row_sums(terms.high), row_all(terms.is_bounded))


def _divided(value: Interval, count: int) -> Interval:
    return Interval(-(-value.low / count), value.high / count, value.is_bounded)


def _signs(terms: Interval) -> tuple[Any, Any]:
    return row_all(terms.low >= ZERO), row_all(terms.high <= ZERO)


def _joined(left: Interval, right: Interval) -> Interval:
    parts = ((left.low, right.low), (left.high, right.high), (left.is_bounded, right.is_bounded))
    return Interval(*(np.concatenate(each, axis=1) for each in parts))
