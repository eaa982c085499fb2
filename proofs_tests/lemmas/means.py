"""`running_mean`, by induction over the merges of any order.

A part of k values has a mean that `sums.is_sum` holds of, with the mean of their magnitudes as its
size, after `roundings_of(k)` roundings.
"""

import math
from dataclasses import replace as changed

from lemmas.algebra import product_size, rising
from lemmas.chains import Chain
from lemmas.model import any_format, inside, near, off_by, within
from lemmas.product_steps import is_rounding
from lemmas.prover import Mutant, assume, have, lemma, use
from lemmas.rows import element, row
from lemmas.sums import is_sum, rounding_a_sum
from lemmas.symbolic import all_of, implies, larger
from truestep.bounds import row_rules
from truestep.bounds.row_rules import running_mean


def roundings_of(count):
    return 5 * (count - 1)


def is_step(step, exact, growth, a):
    """Four roundings, whose growths multiply to `growth`."""
    return near(step, exact, growth - 1, 4 * a * growth)


@lemma(
    Mutant(is_step, "growth - 1", "(growth - 1) / 2", u=1 / 8, a=0, gap=1, length=1, inverse=1 / 2),
    form=("by the share", "by the length, then the reciprocal"),
)
def step_of_a_merge(gap, length, inverse, u, a, form):
    """gap·length/count, where `inverse` is 1/count, and neither it nor the share underflows."""
    rounding = any_format(u, a)
    g = rounding.growth(1)
    assume(length >= 1, inverse > 0, length * inverse <= 1)
    step = Chain(gap, gap).rounded(rounding)
    if form == "by the share":
        step = step.times(length * inverse).scaled(g).scaled(g)
    else:
        step = step.times(length).rounded(rounding).times(inverse).scaled(g)
    step = step.rounded(rounding)
    have(inverse <= 1)
    have(step.underflow <= 4 * a)
    use(rising, step.underflow, 4 * a, step.growth, step.growth)
    return is_step(step.value, gap * length * inverse, g * g * g * g, a)


def borne(y, mean, size, growth, underflow, weight, slip, most):
    """A part's error, and the slip of the step that is due to its size."""
    assume(is_sum(y, mean, size, growth, underflow), weight >= 0, slip >= 0)
    assume(growth * (weight + slip) <= weight * most)
    use(rising, weight, weight, abs(y - mean), (growth - 1) * size + underflow * growth)
    use(rising, slip, slip, abs(y), growth * (size + underflow))
    use(rising, growth * (weight + slip), weight * most, size + underflow, size + underflow)
    return weight * abs(y - mean) + slip * abs(y) <= weight * ((most - 1) * size + underflow * most)


def can_bear(growth, its_growth, share, four, most):
    """The first part bears the step's error in the ratio of the shares."""
    rest = 1 - share
    return (growth * (rest + share * (four - 1)) <= rest * most) & (its_growth * four <= most)


@lemma(
    Mutant(
        can_bear,
        "share * (four - 1)",
        "rest * (four - 1)",
        share=3 / 4,
        four=2,
        growth=1,
        its_growth=1,
        underflow=0,
        a=0,
        u=0,
        g=1,
    )
)
def merging_two_means(
    z,
    y,
    mean,
    size,
    growth,
    w,
    its_mean,
    its_size,
    its_growth,
    underflow,
    step,
    share,
    four,
    most,
    u,
    a,
    g,
):
    """The induction step: z is y + (w − y)·share. `four` is g⁴, and `underflow` the greater one."""
    rest = 1 - share
    assume(
        is_sum(y, mean, size, growth, underflow),
        is_sum(w, its_mean, its_size, its_growth, underflow),
    )
    assume(within(share, 0, 1), four >= 1, can_bear(growth, its_growth, share, four, most))
    assume(is_step(step, (w - y) * share, four, a), is_rounding(z, y + step, u, a, g))
    slip, both = (
        share * (four - 1),
        (rest * mean + share * its_mean, rest * size + share * its_size),
    )
    use(bearing, its_growth, share, four, most, a)
    use(weighted_size, share, mean, size, its_mean, its_size)
    use(borne, y, mean, size, growth, underflow, rest, slip, most)
    use(borne, w, its_mean, its_size, its_growth, underflow, share, slip, most)
    use(weighted_error, y, mean, w, its_mean, share, step, four - 1, 4 * a * four)
    have(is_sum(y + step, *both, most, underflow + 4 * a))
    use(rounding_a_sum, z, y + step, *both, most, underflow + 4 * a, u, a, g)
    return is_sum(z, *both, most * g, underflow + 5 * a)


def bearing(growth, share, four, most, a):
    assume(growth >= 1, share >= 0, four >= 1, growth * four <= most, a >= 0)
    slip = share * (four - 1)
    return all_of(
        slip >= 0, most >= 1, a * four <= a * most, growth * (share + slip) <= share * most
    )


def weighted_size(share, x, size, y, its_size):
    assume(within(share, 0, 1), off_by(x, size), off_by(y, its_size))
    return off_by((1 - share) * x + share * y, (1 - share) * size + share * its_size)


def weighted_error(y, mean, w, its_mean, share, step, relative, absolute):
    assume(within(share, 0, 1), relative >= 0, near(step, (w - y) * share, relative, absolute))
    rest, slip = 1 - share, share * relative
    use(product_size, rest, rest, y - mean, abs(y - mean))
    use(product_size, share, share, w - its_mean, abs(w - its_mean))
    use(product_size, share, share, w - y, abs(w) + abs(y))
    use(rising, relative, relative, abs((w - y) * share), share * (abs(w) + abs(y)))
    most = rest * abs(y - mean) + share * abs(w - its_mean) + slip * (abs(y) + abs(w)) + absolute
    return off_by(y + step - (rest * mean + share * its_mean), most)


def is_weighted(part, exact, four, a):
    """A mean times its share: two roundings for the share, and two that can underflow."""
    return near(part, exact, four - 1, 2 * a * four)


@lemma(Mutant(is_weighted, "2 * a", "3 * a", growth=1, four=1, a=1, share=1 / 2))
def weighting_a_mean(part, y, mean, size, growth, underflow, share, four, a):
    """A merge as a·(1−w) + b·w is `sums.merging_two_sums` of two of these: five roundings too."""
    assume(is_sum(y, mean, size, growth, underflow), within(share, 0, 1), four >= 1, a >= 0)
    assume(is_weighted(part, y * share, four, a))
    weighted = (mean * share, size * share)
    use(weighting, y, mean, size, growth, underflow, share)
    use(rising, four - 1, four - 1, abs(y * share), growth * share * (size + underflow))
    use(rising, a * four, a * four, 1, growth)
    have(growth * four >= 1, a * four >= 0)
    return is_sum(part, *weighted, growth * four, underflow * share + 2 * a)


def weighting(y, mean, size, growth, underflow, share):
    assume(is_sum(y, mean, size, growth, underflow), share >= 0)
    return is_sum(y * share, mean * share, size * share, growth, underflow * share)


def is_power(power, base, exponent):
    """What is needed of a power: Bernoulli's inequality, from either side."""
    return within(power - 1, exponent * (base - 1), exponent * (base - 1) * power)


@lemma(Mutant(is_power, "(base - 1) * power", "(base - 1)"))
def powers(power, base, exponent):
    """By induction on the exponent. (power − 1)/exponent also rises with it."""
    assume(base >= 1, exponent >= 0, is_power(power, base, exponent))
    rises = (power - 1) * (exponent + 1) <= (power * base - 1) * exponent
    return is_power(1, base, 0) & is_power(power * base, base, exponent + 1) & rises


@lemma(Mutant(roundings_of, "5 *", "4 *"))
def counting_in_a_mean(length, its_length, growth, its_growth, four, power, most):
    """`power` is (g⁴)^`its_length`, and `most` is the growth of all but the last rounding."""
    assume(length >= 1, its_length >= 1, growth >= 1, four >= 1, is_power(power, four, its_length))
    assume(growth * power <= most, its_growth * four <= most)
    count = length + its_length
    share = its_length / count
    have(within(share, 0, 1), share <= (1 - share) * its_length)
    use(rising, share, (1 - share) * its_length, four - 1, four - 1)
    use(rising, 1 - share, 1 - share, its_length * (four - 1), power - 1)
    use(rising, growth, growth, 1 - share + share * (four - 1), (1 - share) * power)
    use(rising, 1 - share, 1 - share, growth * power, most)
    return all_of(
        can_bear(growth, its_growth, share, four, most),
        roundings_of(length) + 4 * its_length <= roundings_of(count) - 1,
        larger(roundings_of(length), roundings_of(its_length)) + 5 <= roundings_of(count),
    )


SOME = {"u": 1 / 8, "a": 1 / 64, "count": 2}


@lemma(
    Mutant(row_rules._mean_error, "(count - 1) + 2", "(count - 1) + 1", **SOME),
    Mutant(row_rules._divided, "value.high / count", "value.high / (count + 1)", u=0, a=0, count=2),
    Mutant(
        running_mean, "row_sums(terms.magnitude())", "_sum(terms).magnitude()", **SOME, length=2
    ),
    length=(1, 2),
)
def running_mean_of_a_row(y, count, u, a, length):
    """For any count. Σx/n and Σ(x/n) are sums with two more roundings, which is fewer."""
    rounding, (numbers, values) = any_format(u, a), row(length, is_wide=length == 1)
    roundings, size = roundings_of(count) + 2, sum(map(abs, numbers))
    growth = rounding.growth(roundings)
    assume(count >= 1, is_sum(y, sum(numbers) / count, size / count, growth, roundings * a))
    assume(implies(all_of(*(x >= 0 for x in numbers)), y >= 0))
    assume(implies(all_of(*(x <= 0 for x in numbers)), y <= 0))
    return inside(
        y, element(running_mean(values, (1,), count, changed(rounding, largest=math.inf)))
    )
