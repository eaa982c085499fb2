"""What the rules of `row_rules` need to know of whole rows, for nodes."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from truestep.bounds import row_rules
from truestep.bounds.compiled.functions import is_integer
from truestep.bounds.compiled.leaves import (
    above,
    arrays_of,
    from_ends,
    leaf,
    lifted,
    moved,
    settled,
    settled_interval,
    spread,
)
from truestep.bounds.compiled.nodes import (
    Node,
    Real,
    between,
    both,
    greater,
    real,
    square_root,
    unknown,
    where,
)
from truestep.bounds.compiled.sums import (
    Axes,
    all_along,
    are_spread_apart,
    contracted,
    greatest_along,
    summed,
)
from truestep.bounds.compiled.upper import negated, pair_above
from truestep.bounds.error_rules import multiply
from truestep.bounds.interval import ONE, ZERO, Interval
from truestep.bounds.overriding import overrides
from truestep.bounds.row_rules import Terms

overrides(row_rules.roots, Node)(square_root)


def _along_last(reduction: Any) -> Any:
    return lambda values: moved(reduction(values, (len(values.shape) - 1,)), lambda x: x[..., 0])


overrides(row_rules.row_sums, Node)(_along_last(summed))
overrides(row_rules.row_all, Node)(_along_last(all_along))
overrides(row_rules.row_greatest, Node)(_along_last(greatest_along))


@overrides(row_rules.row_counts, Node)
def _row_counts(tests: Any) -> Any:
    return row_rules.row_sums(real(where(tests, ONE, ZERO)))


@overrides(row_rules.column, Node)
def _column(values: Any) -> Any:
    return moved(values, lambda each: each[..., None])


@overrides(row_rules.raised, Node)
def _raised(base: Any, counts: Real) -> Any:
    """Few counts differ, so each power is taken once, in the exact arithmetic's own numbers."""
    (counts,) = settled(counts)
    parts, ends = arrays_of(counts, 2), []
    for sign, end in ((1, parts[::2]), (-1, parts[1::2])):
        distinct, inverse = np.unique(sign * np.floor(above(*end)), return_inverse=True)
        powers = (base ** max(int(each), 0) for each in distinct)
        table = np.array([pair_above(each if sign > 0 else negated(each)) for each in powers])
        ends.append(table.reshape(-1, 2).T[:, inverse.reshape(end[0].shape)])
    return from_ends(ends, counts.shape, 1.0, math.inf)


@overrides(row_rules.rescalings, Node)
def _rescalings(values: Interval, axes: Axes) -> Any:
    values = settled_interval(values)
    shape, parts = values.low.shape, spread(values.low, 2)
    is_exact = reduce(np.logical_and, (each == 0 for each in parts[2:]), parts[0] == -parts[1])
    ranks = row_rules.greater_values(parts[0], parts[0], axes).astype(float)
    most = math.prod(shape[at] for at in axes) - 1.0
    is_known = is_exact.all(axis=axes, keepdims=True)
    counted = leaf([np.where(is_known, ranks, most), np.where(is_known, -ranks, 0)], shape)
    return where(all_along(values.low == values.high, axes), counted, most)


@overrides(row_rules.terms_of, Node)
def _terms_of(factors: Sequence[Interval], axes: Axes, start: Interval | None) -> Terms:
    done = {each: settled_interval(each) for each in factors}
    operands = [done[each] for each in factors]
    is_product = len(done) == 2 and are_spread_apart(*(each.high for each in operands))
    first, last = operands[0], operands[-1]
    terms = _of_products(first, last, axes) if is_product else _of_one(multiply(operands), axes)
    if start is None:
        return terms
    more = _of_one(lifted(start), ())
    return Terms(
        terms.total + more.total,
        *(terms[at] + more[at] for at in (1, 2)),
        *(both(mine, its) for mine, its in zip(terms[3:], more[3:], strict=True)),
    )


def _of_one(terms: Interval, axes: Axes) -> Terms:
    terms = settled_interval(terms)
    (sizes,) = settled(terms.magnitude())
    low = summed(terms.low, axes)
    high = low if terms.is_point else summed(terms.high, axes)
    size = summed(sizes, axes)
    return Terms(
        Interval(low, high, all_along(terms.is_bounded, axes)),
        size,
        summed(_nonzero(sizes), axes),
        _are_integers([terms], axes) if settled(is_integer(size))[0].ceiling else False,
        all_along(terms.low >= ZERO, axes),
        all_along(terms.high <= ZERO, axes),
    )


def _of_products(x: Interval, y: Interval, axes: Axes) -> Terms:
    """The products are too many to look at, so some of what is asked of them is left open."""
    if x.is_point and y.is_point:
        low = high = contracted(x.low, y.low, axes)
    else:
        low, high = -_greatest_sum(-x, y, axes), _greatest_sum(x, y, axes)
    x_size, y_size = settled(*(real(each.magnitude()) for each in (x, y)))
    size = contracted(x_size, y_size, axes)
    are_integers = is_integer(size) & is_integer(low) & (low == high)
    if settled(are_integers)[0].ceiling:
        are_integers &= _are_integers([x, y], axes) | unknown()
    else:
        are_integers = False
    x_up, y_up, x_down, y_down = (
        all_along(each, axes) for each in (x.low >= 0, y.low >= 0, x.high <= 0, y.high <= 0)
    )
    # If no term is negative, their sum is their size.
    never_negative = (x_up & y_up) | (x_down & y_down) | (unknown() & (high >= size))
    never_positive = (x_up & y_down) | (x_down & y_up) | (unknown() & (low <= -size))
    total = Interval(low, high, all_along(x.is_bounded, axes) & all_along(y.is_bounded, axes))
    count = contracted(_nonzero(x_size), _nonzero(y_size), axes)
    return Terms(total, size, count, are_integers, never_negative, never_positive)


def _greatest_sum(x: Interval, y: Interval, axes: Axes) -> Any:
    """The sum of the upper ends of the products, from the parts of each end above and below 0."""
    pairs = ((x.high, y.high), (-x.low, -y.low), (x.low, -y.high), (-x.high, y.low))
    ups, downs, *mixed = (contracted(greater(a, ZERO), greater(b, ZERO), axes) for a, b in pairs)
    # Where both hold 0 inside, only the greater of the first two products counts.
    inside = [where(each.high > 0, greater(-each.low, ZERO), ZERO) for each in (x, y)]
    return ups + downs - mixed[0] - mixed[1] - between(ZERO, contracted(inside[0], inside[1], axes))


def _nonzero(sizes: Real) -> Any:
    return where(sizes > 0, ONE, ZERO)


def _are_integers(factors: Sequence[Interval], axes: Axes) -> Any:
    each_one = ((x.low == x.high) & is_integer(x.low) for x in factors)
    return reduce(both, (all_along(each, axes) for each in each_one))
