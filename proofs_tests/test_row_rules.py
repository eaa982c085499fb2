"""Each form that the lemma of a rule along axes claims lies inside the rule's bound."""

from functools import reduce
from itertools import permutations

import numpy as np
import pytest
from covering import SIZE, assert_covers, model, operand
from forms import Machine, edge_values, partly_near, sums

from truestep.bounds import row_rules
from truestep.bounds.bounded import bound
from truestep.bounds.interval import points
from truestep.core.formats import FLOAT32
from truestep.core.profiles import resolve_profile
from truestep.spec.arithmetic.expression import variable
from truestep.spec.ops.reductions import Rows

pytestmark = pytest.mark.usefixtures("upward_rounding")


@pytest.mark.parametrize("factors", [1, 2], ids=["sum", "dot"])
@pytest.mark.parametrize("length", [1, 2, 4])
def test_accumulate_in_every_order(
    length: int, factors: int, fl: Machine, rng: np.random.Generator
) -> None:
    values = edge_values(fl.format, rng, (factors, length, SIZE))
    if length > 1:
        values[:, 1] = partly_near(values[:, 1], values[:, 0], fl.format, rng)
        values[0, 1] *= -1
    allowed = row_rules.accumulate([operand(each, fl) for each in values], (0,), model(fl))
    assert_covers(allowed, sums([[each] for each in fl(values).prod(axis=0)], fl))


def test_accumulate_is_exact_on_integers_that_fit(fl: Machine, rng: np.random.Generator) -> None:
    limit = 2**fl.format.precision
    values = fl(rng.integers(-limit // 2, limit // 2 + 1, (4, SIZE)).astype(np.float64))
    allowed = row_rules.accumulate([points(values)], (0,), model(fl))
    assert_covers(allowed, sums([[each] for each in values], fl), 0.9)
    fits = np.abs(values).sum(axis=0) <= limit
    assert 0.2 < fits.mean() < 0.8
    np.testing.assert_array_equal(allowed.low == allowed.high, fits)


def close_rows(length, fl, rng):
    """In half of the rows the values are a few ulps apart, where cancellation is worst."""
    values = edge_values(fl.format, rng, (length, SIZE))
    near = fl(values[0] * (1 + rng.integers(-3, 4, values.shape) * 2.0**-fl.format.precision))
    return np.where(np.isfinite(near) & (np.arange(SIZE) % 2 == 0), near, values)


def merged(left, right, fl, divides_last):
    """Two parts, each as its length, its mean and its Σ(x − mean)², as one."""
    (m, first, first_squares), (n, second, second_squares) = left, right
    gap, share = fl(second - first), fl(n * fl(1 / (m + n)))
    mean = fl(first + (fl(fl(gap * n) / (m + n)) if divides_last else fl(gap * share)))
    if divides_last:
        term = fl(fl(fl(fl(gap * gap) * m) * n) / (m + n))
    else:  # Welford's own update where it applies
        term = fl(gap * fl(second - mean)) if n == 1 else fl(fl(gap * gap) * fl(m * share))
    return m + n, mean, fl(first_squares + fl(second_squares + term))


def one_pass_results(values, fl):
    """The mean and the squares, from the left, from the right and as a tree, in several orders."""

    def tree(parts, merge):
        half = len(parts) // 2
        return merge(tree(parts[:half], merge), tree(parts[half:], merge)) if half else parts[0]

    for order in list(permutations(range(len(values))))[:: 1 + 100 * (len(values) > 4)][:12]:
        parts = [(1, fl(values[at]), 0.0) for at in order]
        for divides_last in (False, True):

            def merge(left, right, divides_last=divides_last):
                return merged(left, right, fl, divides_last)

            yield reduce(merge, parts)[1:]
            yield reduce(lambda right, left: merge(left, right), parts)[1:]
            yield tree(parts, merge)[1:]


@pytest.mark.parametrize("length", [2, 3, 4, 7])
def test_running_mean(length, fl, rng):
    values = close_rows(length, fl, rng)
    allowed = row_rules.running_mean(operand(values, fl), (0,), length, model(fl))
    with np.errstate(all="ignore"):
        forms = [mean for mean, _ in one_pass_results(values, fl)]
        scaled = fl(fl(values) * fl(1 / length))
        forms.append(reduce(lambda left, right: fl(left + right), scaled))
    assert_covers(allowed, forms, 0.2)


@pytest.mark.parametrize("length", [2, 3, 5])
def test_running_squares(length, fl, rng):
    values = close_rows(length, fl, rng)
    allowed = row_rules.running_squares(operand(values, fl), (0,), model(fl))
    with np.errstate(all="ignore"):
        forms = [squares for _, squares in one_pass_results(values, fl)]
    assert_covers(allowed, forms, 0.4 if fl.format.precision > 8 else 0.0)


def test_running_squares_excludes_the_difference_of_squares():
    values = np.float32([[8192], [8193]])
    allowed = row_rules.running_squares(points(values.astype(float)), (0,), model(Machine(FLOAT32)))
    assert (values * values).sum() - 2 * values.mean() ** 2 == 0 < allowed.low[0] < 0.5


@pytest.mark.parametrize("in_base_two", [False, True])
@pytest.mark.parametrize("ulps", [-8, 0, 8])
def test_an_online_sum_of_exponentials(ulps, in_base_two, rng):
    """Rising rows rescale the sum at every element, and each exponential errs in one direction."""
    fl = Machine(FLOAT32, True)
    spans = 2.0 ** rng.uniform(-20, 7, (100, 1))
    values = np.sort(fl(rng.uniform(-1, 1, (100, 9)) * spans + rng.choice((0, 50), (100, 1))))

    def exp(x):
        true = np.exp2(fl(x * fl(np.log2(np.e)))) if in_base_two else np.exp(x)
        spacing = np.ldexp(1.0, np.frexp(true)[1] - 24)
        return fl(np.where(x == 0, 1, np.rint(true / spacing + np.sign(ulps) * 7.5) * spacing))

    top, total = values[:, 0], 1.0
    for column in values.T[1:]:
        top, total = column, fl(fl(total * exp(fl(top - column))) + 1)
    rows = Rows(variable("x", values.shape), (100, 1))
    (allowed,) = bound([rows.sum], {"x": points(values)}, resolve_profile(None, FLOAT32))
    assert_covers(allowed, [total[:, None]], 0.99)


def test_shares_are_open_only_where_the_maximum_is_in_doubt():
    low = np.float64([[1, 2, 0], [1, 2, 9], [2, 2, 0]])
    high = np.float64([[1, 2, 1], [2, 3, 9], [2, 2, 1]])
    present = np.array([[True] * 3, [True, True, False], [True] * 3])
    allowed = row_rules.shares(points(low).hull(points(high)), present)
    assert allowed.low.tolist() == [[0, 1, 0], [0, 0, 0], [0, 0, 0]]
    assert allowed.high.tolist() == [[0, 1, 0], [1, 1, 0], [1, 1, 0]]
