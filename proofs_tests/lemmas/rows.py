"""The code that looks along rows, on NumPy arrays of unknowns, for a few lengths."""

from itertools import permutations
from types import SimpleNamespace

import gmpy2
import numpy as np

from lemmas.model import around, inside
from lemmas.prover import Mutant, assume, lemma, replace
from lemmas.symbolic import all_of, fresh, implies, is_integer, larger, pick, real, root, truth
from truestep.bounds import row_rules
from truestep.bounds.interval import Interval
from truestep.bounds.row_rules import greatest, rescalings, shares, terms_of


def with_symbolic_functions():
    replace(row_rules, "gmpy2", SimpleNamespace(is_integer=is_integer, sqrt=root, inf=gmpy2.inf))


def row(length, is_wide=True):
    """Some numbers, and a matrix of one row of intervals that hold them."""
    numbers = [fresh() for _ in range(length)]
    if not is_wide:
        ends = np.array([numbers], object)
        return numbers, Interval(ends, ends)
    each = [around(x) for x in numbers]
    assume(*(x.is_bounded for x in each))
    return numbers, Interval(
        *(np.array([[getattr(x, end) for x in each]]) for end in ("low", "high"))
    )


def element(value, *at):
    at = at or (0,)
    return Interval(real(value.low[at]), real(value.high[at]), truth(value.is_bounded.all()))


@lemma(
    Mutant(terms_of, "(low == high) & ", ""),
    Mutant(row_rules.row_sums, "np.add", "np.maximum", kind="two products"),
    Mutant(row_rules.row_all, "np.all", "np.any", kind="two products"),
    Mutant(row_rules.row_counts, "axis=-1)", "axis=-1) // 2"),
    Mutant(row_rules._signs, "terms.low >= ZERO", "terms.low >= -ONE", kind="two products"),
    Mutant(row_rules._joined, "(left.low, right.low)", "(left.low, left.low)", kind="with a start"),
    kind=("one interval", "with a start", "two products"),
)
def what_a_sum_depends_on(kind):
    """All that `sums.accumulation` assumes of its `Terms`."""
    with_symbolic_functions()
    if kind == "two products":
        (xs, left), (ys, right) = row(2, is_wide=False), row(2, is_wide=False)
        numbers, found = (
            [x * y for x, y in zip(xs, ys, strict=True)],
            terms_of([left, right], (1,), None),
        )
    elif kind == "with a start":
        (xs, values), (ys, start) = row(1, is_wide=False), row(1, is_wide=False)
        numbers, found = xs + ys, terms_of([values], (1,), start)
    else:
        numbers, values = row(1)
        found = terms_of([values], (1,), None)
    return all_of(
        inside(sum(numbers), element(found.total)),
        sum(map(abs, numbers)) <= found.size[0],
        sum(pick(x != 0, 1, 0) for x in numbers) <= found.nonzero[0],
        implies(found.are_integers[0], all_of(*map(is_integer, numbers))),
        implies(found.never_negative[0], all_of(*(x >= 0 for x in numbers))),
        implies(found.never_positive[0], all_of(*(x <= 0 for x in numbers))),
    )


@lemma(Mutant(row_rules._sum, "row_sums(terms.high)", "row_sums(terms.low)"))
def exact_sum():
    numbers, values = row(5)
    return inside(sum(numbers), element(row_rules._sum(values.rearranged())))


@lemma(
    Mutant(greatest, "row_greatest(terms.high)", "row_greatest(terms.low)"),
    Mutant(row_rules.row_greatest, "matrix.max", "matrix.min"),
    length=(3, 2, 1),
)
def greatest_of_a_row(length):
    numbers, values = row(length)
    result, top = element(greatest(values, (1,))), fresh()
    assume(is_greatest(top, numbers))
    return inside(top, result)


def is_greatest(top, numbers):
    return all_of(*(x <= top for x in numbers)) & ~all_of(*(x != top for x in numbers))


@lemma(
    Mutant(shares, "values.high >= floor", "values.high > floor"),
    Mutant(shares, "== 1", ">= 1"),
    Mutant(
        shares,
        "np.where(present, values.low, -gmpy2.inf())",
        "values.low",
        present=(True, False, True),
    ),
    present=((True, True, True), (True, False, True), (True,)),
)
def shares_of_a_maximum(present):
    """Any split of 1 among the greatest values that are present."""
    numbers, values = row(len(present))
    top, parts = fresh(), [fresh() for _ in present]
    assume(
        is_greatest(top, [x for x, is_in in zip(numbers, present, strict=True) if is_in]),
        sum(parts) == 1,
    )
    for x, part, is_in in zip(numbers, parts, present, strict=True):
        assume(part >= 0, (part == 0) | ((x == top) & is_in))
    result = shares(values, np.array([present]))
    return all_of(*(inside(part, element(result, 0, at)) for at, part in enumerate(parts)))


@lemma(
    Mutant(row_rules.greater_values, "[:, ::-1]", ""),
    Mutant(rescalings, "values.high", "values.low", is_wide=True),
    Mutant(row_rules.greater_values, "shape[1] - 1", "shape[1] - 2", is_wide=True),
    is_wide=(False, True),
)
def changes_of_a_running_maximum(is_wide):
    """In every order of three values."""
    numbers, values = row(3, is_wide)
    counts, claims = rescalings(values, (1,))[0], []
    for first, second, third in permutations(range(3)):
        x, y, z = numbers[first], numbers[second], numbers[third]
        last = pick(z > larger(x, y), 1, 0)
        claims += [pick(y > x, 1, 0) + last <= counts[first], last <= counts[second]]
    return all_of(*claims)


@lemma(Mutant(row_rules.aligned_size, "greater(each, least_normal)", "each", normal=1 / 4))
def size_by_exponent_fields(normal):
    with_symbolic_functions()
    assume(normal > 0)
    (xs, left), (ys, right) = row(1), row(1, is_wide=False)
    x, y = (pick(each[0] != 0, larger(abs(each[0]), normal), 0) for each in (xs, ys))
    return x * y <= row_rules.aligned_size([left, right], (1,), None, normal)[0]
