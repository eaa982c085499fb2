"""`running_squares`, by induction over the merges of any order.

A merge adds w·δ² to the exact sum, where δ is the gap between two means. It is computed from a gap
that is off by ε. Over a part's merges, `exact`, `cross` and `slips` add up w·δ², w·δ·ε and w·ε², so
that what is then rounded is exact + 2·cross + slips.
"""

from lemmas.algebra import product_size, rising, scaled_up
from lemmas.chains import Chain
from lemmas.composing import Members
from lemmas.means import roundings_of
from lemmas.model import any_format, inside, off_by, within
from lemmas.prover import Mutant, assume, have, lemma, replace, use
from lemmas.roundings import erred
from lemmas.rows import element, row, with_symbolic_functions
from lemmas.sums import is_sum
from lemmas.symbolic import all_of, fresh, implies, larger, pick, root, smaller
from truestep.bounds import row_rules
from truestep.bounds.row_rules import _gap_error, _in_one_pass, running_squares


def weight_of(length, its_length):
    return length * its_length / (length + its_length)


@lemma(Mutant(weight_of, "length * its_length", "length"))
def merging_exactly(length, mean, its_length, its_mean):
    """Σ(x − mean)² is Σx² less length·mean², and Σx² merely adds up."""
    assume(length >= 1, its_length >= 1)
    count, weight, gap = length + its_length, weight_of(length, its_length), its_mean - mean
    total = length * mean + its_length * its_mean
    more = length * mean * mean + its_length * its_mean * its_mean - total * total / count
    have(within(weight, 1 / 2, smaller(length, its_length)))
    return (more == weight * gap * gap) & within(weight, 1 / 2, smaller(length, its_length))


def allowance(size, length, count, growth, a):
    """A part's share of `_gap_error`. The shares of two parts add up to that of both."""
    return (growth - 1) * size / (count - 1) + 6 * length * a * growth


@lemma(
    Mutant(allowance, "6 * length", "5 * length", count=4, length=3, a=1, growth=1, its_growth=1)
)
def error_of_a_part(y, mean, size, length, count, its_growth, growth, a):
    """`means.powers` gives the hypothesis on the growths. An underflow is left for the gap."""
    assume(within(length, 1, count), count >= 2, a >= 0, its_growth <= growth, size >= 0)
    mine, weight = roundings_of(length), (length - 1) / length
    assume(is_sum(y, mean, size / length, its_growth, mine * a))
    assume((its_growth - 1) * roundings_of(count) <= (growth - 1) * mine)
    each = (growth - 1) / (count - 1)
    have(each >= 0, size / length >= 0, its_growth - 1 <= each * (length - 1))
    use(rising, its_growth - 1, each * (length - 1), size / length, size / length)
    use(rising, mine * a, mine * a, its_growth, growth)
    allowed, error = allowance(size, length, count, growth, a), abs(y - mean)
    have(error <= each * size * weight + mine * a * growth)
    use(spare, error, each * size, a * growth, length, weight)
    in_welford = implies(length >= 2, error + a * growth <= weight * allowed)
    return (error + a * growth <= allowed) & in_welford


def spare(error, relative, underflow, length, weight):
    assume(relative >= 0, underflow >= 0, length >= 1, weight * length == length - 1)
    assume(error <= relative * weight + roundings_of(length) * underflow)
    allowed = relative + 6 * length * underflow
    in_welford = implies(length >= 2, error + underflow <= weight * allowed)
    return (error + underflow <= allowed) & in_welford


def is_second_factor(factor, true, weight, allowed):
    """x less the new mean is exactly weight·δ, and is off as that mean is."""
    return off_by(factor - weight * true, weight * allowed)


@lemma(Mutant(is_second_factor, "weight * allowed", "allowed"))
def welfords_gap(gap, true, before, after, weight, allowed):
    """(x − old mean)·(x − new mean) is w·gap², if the new mean lies between x and the old."""
    assume(weight > 0, off_by(before - true, allowed), gap * gap == before * after)
    assume(is_second_factor(weight * after, true, weight, allowed))
    assume(all_of(gap >= 0, before >= 0, after >= 0) | all_of(gap <= 0, before <= 0, after <= 0))
    have(within(gap, before, after) | within(gap, after, before))
    return off_by(gap - true, allowed)


def are_squares(exact, cross, slips):
    return (exact >= 0) & (slips >= 0) & (cross * cross <= exact * slips)


@lemma(Mutant(are_squares, "(slips >= 0) & ", ""))
def cauchy_schwarz(exact, cross, slips, its_exact, its_cross, its_slips, weight, gap, slip):
    """It holds of one merge's term, and of the sum of any two of which it holds."""
    assume(are_squares(exact, cross, slips), are_squares(its_exact, its_cross, its_slips))
    term = (weight * gap * gap, weight * gap * slip, weight * slip * slip)
    have(implies(weight >= 0, are_squares(*term)))
    use(rising, cross * cross, exact * slips, its_cross * its_cross, its_exact * its_slips)
    use(mean_of_two, cross * its_cross, exact * its_slips, its_exact * slips)
    both = are_squares(exact + its_exact, cross + its_cross, slips + its_slips)
    return both & implies(weight >= 0, are_squares(*term))


def mean_of_two(product, x, y):
    return implies((x >= 0) & (y >= 0) & (product * product <= x * y), 2 * product <= x + y)


def most_slips(length, allowed):
    return (length - 1) * allowed * allowed


@lemma(Mutant(most_slips, "(length - 1)", "(length - 1) / 2", length=1, its_length=1))
def adding_up_slips(length, allowed, its_length, its_allowed, weight, slip):
    assume(length >= 1, its_length >= 1, allowed >= 0, its_allowed >= 0)
    both = allowed + its_allowed
    assume(within(weight, 0, smaller(length, its_length)), off_by(slip, both))
    longer = larger(length, its_length)
    use(product_size, slip, both, slip, both)
    use(rising, weight, smaller(length, its_length), slip * slip, both * both)
    use(rising, length - 1, longer - 1, allowed * allowed, allowed * allowed)
    use(rising, its_length - 1, longer - 1, its_allowed * its_allowed, its_allowed * its_allowed)
    use(rising, longer - 1, longer - 1, allowed * its_allowed, allowed * its_allowed)
    parts = most_slips(length, allowed) + most_slips(its_length, its_allowed)
    return parts + weight * slip * slip <= most_slips(length + its_length, both)


def term_underflows(weight, gap):
    return weight + 3 + gap


@lemma(
    Mutant(term_underflows, "weight + 3", "0", u=0, a=1, gap=1, weight=1, length=2, its_length=2),
    form=("square first", "square last", "divide last"),
)
def rounding_a_term(gap, weight, length, its_length, u, a, form):
    """Seven roundings, of which two are the gap's and up to three are the weight's."""
    rounding = any_format(u, a)
    g, inverse = rounding.growth(1), fresh()
    assume(gap >= 0, its_length >= 1, weight == length * its_length * inverse, weight >= 0)
    assume(length >= 1, inverse > 0, its_length * inverse <= 1)
    have(inverse <= 1)
    if form == "square last":
        term = Chain(gap, gap).times(weight).scaled(g * g * g * g).rounded(rounding)
        term = term.times(gap).scaled(g)
    else:
        term = Chain(gap * gap, gap * gap).scaled(g * g).rounded(rounding)
    if form == "square first":
        term = term.times(weight).scaled(g * g * g)
    if form == "divide last":
        term = term.times(length).rounded(rounding).times(its_length).rounded(rounding)
        term = term.times(inverse).scaled(g)
    term = term.rounded(rounding)
    return all_of(
        erred(*term),
        term.exact == weight * gap * gap,
        term.growth == g * g * g * g * g * g * g,
        term.underflow <= term_underflows(weight, gap) * a,
    )


def depth_of(length):
    return pick(length == 1, 0, 2 * length + 4)


@lemma(Mutant(depth_of, "+ 4", "+ 2"))
def counting_in_squares(length, its_length):
    """Each merge is two of `sums.merging_two_sums`, unless both parts are 0."""
    assume((length == 1) | (length >= 2), (its_length == 1) | (its_length >= 2))
    count = length + its_length
    deepest = larger(7, larger(depth_of(length), depth_of(its_length)))
    return deepest + pick(count == 2, 0, 2) <= depth_of(count)


@lemma(
    Mutant(_gap_error, "size / (count - 1)", "size / count", count=2),
    Mutant(_gap_error, "6 * count", "5 * count", count=2),
)
def the_whole_allowance(size, count, u, a):
    rounding = any_format(u, a)
    assume(count >= 2, size >= 0)
    growth = rounding.growth(roundings_of(count))
    return within(allowance(size, count, count, growth, a), 0, _gap_error(size, count, rounding))


SOME = {"count": 5, "exact": 16}


@lemma(
    Mutant(_in_one_pass, "2 * root * slip", "root * slip", **SOME, u=0, a=0, error=1 / 4),
    Mutant(_in_one_pass, "sqrt(count - 1)", "sqrt(count - 4)", **SOME, u=0, a=0, error=1 / 4),
    Mutant(_in_one_pass, "2 * count + 4", "2 * count + 3", **SOME, u=1 / 64, a=0, error=0),
    Mutant(_in_one_pass, "8 * count *", "", **SOME, u=0, a=1 / 64, error=0),
    Mutant(row_rules.roots, "(numbers)", "(numbers / 4)", **SOME, u=0, a=0, error=1 / 4),
)
def squares_in_one_pass(y, exact, cross, slips, gap, underflows, error, count, u, a):
    """For any count. `gap` is the longest of any merge, and each merge's weight is at least ½."""
    with_symbolic_functions()
    rounding, members = any_format(u, a), Members()
    replace(row_rules, "_gap_error", lambda *_: error)
    value, computed = members.around(exact), exact + 2 * cross + slips
    assume(count >= 2, error >= 0, are_squares(exact, cross, slips), value.is_bounded)
    assume(slips <= most_slips(count, error), gap >= 0, gap * gap <= 2 * computed)
    assume(underflows <= (count - 1) * (term_underflows(count, gap) + 2))
    growth = rounding.growth(2 * count + 4)
    assume(erred(y, computed, growth, underflows * a))
    length, slip = root(value.high), error * root(count - 1)
    have(slip >= 0, slips <= slip * slip)
    use(bounded_by_roots, exact, cross, slips, length, slip, gap)
    most = 8 * count * (count + 2 * (length + slip))
    have(gap <= 2 * (length + slip), computed >= 0)
    use(rising, count - 1, count, count + 5 + gap, 8 * (count + 2 * (length + slip)))
    have(underflows <= most, a * growth >= 0)
    use(scaled_up, underflows, most, a * growth)
    members.pick(computed, y)
    return inside(y, _in_one_pass(value, fresh(), count, rounding))


def bounded_by_roots(exact, cross, slips, length, slip, gap):
    computed = exact + 2 * cross + slips
    assume(are_squares(exact, cross, slips), length >= 0, slip >= 0)
    assume(exact <= length * length, slips <= slip * slip, gap * gap <= 2 * computed)
    use(rising, exact, length * length, slips, slip * slip)
    have(off_by(cross, length * slip))
    return off_by(cross, length * slip) & (gap <= 2 * (length + slip))


@lemma(
    Mutant(running_squares, "_divided(_sum(terms), count)", "_divided(_sum(terms), count + 1)"),
    length=(2, 3),
)
def exact_squares(length):
    """What `squares_in_one_pass` is given, for a row of single numbers."""
    numbers, values = row(length, is_wide=False)
    replace(row_rules, "_in_one_pass", lambda *arguments: arguments)
    exact, size, count, _ = running_squares(values, (1,), None)
    mean = sum(numbers) / length
    squares = sum((x - mean) * (x - mean) for x in numbers)
    return all_of(
        inside(squares, element(exact)), sum(map(abs, numbers)) <= size[0], count == length
    )
