"""The induction behind `sum_of_products`, over the operations of any arrangement of one term.

A partial product x is computed as y. `bound` is the product of max(1, |f|) over the factors and the
reciprocals of the divisors that it holds. `growth` multiplies g, and `underflow` adds up a, over
its roundings. `products.py` shows that the code allows for whatever these invariants allow.
"""

from lemmas.algebra import equal_multiples, product_size, rising
from lemmas.model import keeps_sign, near, off_by, underflows_only_below, within
from lemmas.prover import Mutant, assume, have, lemma, use
from lemmas.roundings import erred, one_more_rounding
from lemmas.symbolic import all_of


def is_partial(y, x, growth, underflow, bound):
    return all_of(
        bound >= 1, off_by(x, bound), underflow >= 0, erred(y, x, growth, underflow * bound)
    )


def is_rounding(z, y, u, a, g):
    return all_of(u >= 0, u < 1, a >= 0, g * (1 - u) == 1, near(z, y, u, a))


@lemma(Mutant(is_partial, "bound >= 1", "bound >= 0", u=0, g=1, growth=1, a=1))
def rounding_a_partial(z, y, x, growth, underflow, bound, u, a, g):
    """Its own rounding, or its part in that of a sum which it is in."""
    assume(is_partial(y, x, growth, underflow, bound), is_rounding(z, y, u, a, g))
    have(g >= 1 + u, a * bound >= a)
    use(one_more_rounding, z, y, x, growth, underflow * bound, u, a * bound, g)
    return is_partial(z, x, growth * g, underflow + a, bound)


def signs_multiply(y, x, w, v):
    assume(keeps_sign(y, x), keeps_sign(w, v))
    return keeps_sign(y * w, x * v) & (abs(x * v) == abs(x) * abs(v))


def product_error(y, x, growth, error, w, v, other_growth, other_error, most):
    """y·w − x·v is (y − x)·w + x·(w − v)."""
    assume(growth >= 1, error >= 0, other_growth >= 1, other_error >= 0, off_by(w, most))
    assume(near(y, x, growth - 1, error), near(w, v, other_growth - 1, other_error))
    use(signs_multiply, y, x, w, v)
    use(product_size, y - x, (growth - 1) * abs(x) + error, w, abs(w))
    use(product_size, x, abs(x), w - v, (other_growth - 1) * abs(v) + other_error)
    use(rising, error, error, abs(w), most)
    scale = (growth - 1) * abs(x)
    use(rising, growth - 1, growth - 1, abs(x), abs(x))
    use(rising, scale, scale, abs(w), other_growth * abs(v) + other_error)
    use(equal_multiples, abs(x * v), abs(x) * abs(v), growth * other_growth)
    absolute = error * most + growth * abs(x) * other_error
    return near(y * w, x * v, growth * other_growth - 1, absolute)


@lemma(Mutant(is_partial, "underflow * bound", "underflow"))
def multiplying_partials(
    y, x, growth, underflow, bound, w, v, its_growth, its_underflow, its_bound
):
    """y may be one term of a sum, from which the common factor w was taken out."""
    assume(is_partial(y, x, growth, underflow, bound))
    assume(
        is_partial(w, v, its_growth, its_underflow, its_bound), off_by(w, its_growth * its_bound)
    )
    error, its_error = underflow * bound * growth, its_underflow * its_bound * its_growth
    have(error >= 0, its_error >= 0, growth * its_error >= 0)
    have(growth * its_growth >= 1, bound * its_bound >= 1)
    use(rising, 0, underflow + its_underflow, 0, bound * its_bound)
    use(product_error, y, x, growth, error, w, v, its_growth, its_error, its_growth * its_bound)
    use(product_size, x, bound, v, its_bound)
    use(rising, abs(x), bound, growth * its_error, growth * its_error)
    both = (growth * its_growth, underflow + its_underflow, bound * its_bound)
    return is_partial(y * w, x * v, *both)


@lemma(Mutant(underflows_only_below, "abs(y) <= normal", "abs(y) <= 2 * normal"))
def rounding_keeps_the_reach(z, y, reach, u, a, g, normal):
    """With `product_size`, and a sum's triangle inequality: no partial result passes its reach."""
    assume(off_by(y, reach), reach >= 1, is_rounding(z, y, u, a, g))
    assume(normal <= 1, underflows_only_below(z, y, u, normal))
    return off_by(z, reach * g)


def is_scaled(t, growth):
    return (growth >= 1) & (t <= growth) & (t * growth >= 1)


@lemma(Mutant(is_scaled, "(t * growth >= 1)", "(t > 0)"))
def rounding_without_underflow(z, x, t, growth, shrink, u, a, g, normal):
    """If 1/`shrink` is below every partial product, and far enough above the subnormals."""
    assume(is_scaled(t, growth), abs(x) * shrink >= 1, shrink * growth * normal <= 1, normal > 0)
    assume(is_rounding(z, x * t, u, a, g), underflows_only_below(z, x * t, u, normal))
    have(abs(x * t) >= normal)
    return near(z, x * t, u, 0)


@lemma(Mutant(is_scaled, "(t <= growth)", "(t <= 2 * growth)"))
def scalings_multiply(x, t, growth, s, its_growth):
    """A rounding with no underflow is a scaling, by `roundings.growth`. So is a reciprocal's."""
    assume(is_scaled(t, growth), is_scaled(s, its_growth))
    return is_scaled(t * s, growth * its_growth) & near(x * t, x, growth - 1, 0)


def strays(t, growth, lost):
    """A joined divisor is t times its exact value. `lost` is what its underflows add to that."""
    return all_of(
        growth >= 1, lost >= 0, lost < 1, t * growth >= 1 - lost, t * (1 - lost) <= growth
    )


def loss_of(a, spread, growth):
    return a * spread * growth


@lemma(Mutant(loss_of, "a * spread * growth", "a * spread", u=1 / 4))
def rounding_a_divisor(x, t, growth, lost, slip, underflow, spread, u, a, g, after):
    """fl(x·t) is x·`after`, where 1/`spread` is below every partial divisor."""
    more = lost + loss_of(a, spread, growth * g)
    assume(strays(t, growth, lost), more < 1, abs(x) * spread >= 1, u >= 0, u < 1, g * (1 - u) == 1)
    assume(off_by(slip, u), off_by(underflow, a), x * after == x * t * (1 + slip) + underflow)
    have(off_by(after - t * (1 + slip), a * spread))
    use(straying, t, growth, lost, slip, a * spread, u, g, after)
    return strays(after, growth * g, more)


def straying(t, growth, lost, slip, shift, u, g, after):
    more = lost + shift * growth * g
    assume(strays(t, growth, lost), more < 1, u >= 0, u < 1, g * (1 - u) == 1)
    assume(off_by(slip, u), off_by(after - t * (1 + slip), shift))
    have(t > 0, g >= 1 + u)
    have(within(after, t * (1 - u) - shift, t * g + shift))
    have(after * growth * g >= 1 - more)
    have(t * (1 - more) <= growth * (1 - shift * growth * g))
    return strays(after, growth * g, more)


@lemma(Mutant(strays, "lost >= 0", "lost >= -1"))
def multiplying_divisors(t, growth, lost, s, its_growth, its_lost):
    assume(strays(t, growth, lost), strays(s, its_growth, its_lost), lost + its_lost < 1)
    have(t > 0, s > 0, lost * its_lost >= 0)
    use(rising, 1 - lost, t * growth, 1 - its_lost, s * its_growth)
    use(rising, t * (1 - lost), growth, s * (1 - its_lost), its_growth)
    return strays(t * s, growth * its_growth, lost + its_lost)


def widening_of(lost):
    return 1 / (1 - lost)


@lemma(Mutant(widening_of, "1 / (1 - lost)", "1 + lost"))
def dividing_by_a_divisor(t, growth, lost, its_lost):
    """It is then an operand that was scaled. The losses of several such divisors add up."""
    assume(strays(t, growth, lost), its_lost >= 0, lost + its_lost < 1)
    wider = growth * widening_of(lost)
    adds_up = widening_of(lost) * widening_of(its_lost) <= widening_of(lost + its_lost)
    have(adds_up)
    return is_scaled(t, wider) & is_scaled(1 / t, wider) & adds_up


def most_roundings(factors, divisors):
    """Of a product, with its last."""
    return factors - 1 + 2 * divisors


@lemma(Mutant(most_roundings, "2 * divisors", "divisors"))
def counting_roundings(factors, divisors, its_factors, its_divisors):
    """A factor has none. One joins two parts. A divisor of n parts takes n−1, and 1 to invert."""
    assume(divisors >= 1)
    parts = most_roundings(factors, divisors) + most_roundings(its_factors, its_divisors)
    return all_of(
        most_roundings(1, 0) >= 0,
        parts + 1 <= most_roundings(factors + its_factors, divisors + its_divisors),
        (divisors - 1) + 1 <= most_roundings(0, divisors),
    )
