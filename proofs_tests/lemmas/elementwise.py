"""The other rules of single elements. Each allows for an invariant that its steps keep."""

from fractions import Fraction

from lemmas.algebra import product_size, rising, scaled_up
from lemmas.composing import Members
from lemmas.model import (
    any_format,
    around,
    inside,
    keeps_sign,
    near,
    never_passes,
    off_by,
    underflows_only_below,
    within,
)
from lemmas.product_steps import is_rounding, product_error
from lemmas.prover import Mutant, assume, have, lemma, replace, use
from lemmas.roundings import erred, one_more_rounding
from lemmas.symbolic import all_of, implies, larger, pick
from truestep.bounds import error_rules
from truestep.bounds.error_rules import (
    by_sign,
    extra_roundings,
    function_result,
    maximum,
    repeated_product,
    shared,
)
from truestep.bounds.row_rules import raised, rescaled

SOME = {"u": 1 / 8, "a": 1 / 64}


@lemma(Mutant(maximum, "greater(left.high", "lesser(left.high"))
def greater_of_two(x, y):
    return inside(larger(x, y), maximum(around(x), around(y)))


@lemma(
    Mutant(by_sign, "result.hull(zero)", "result"),
    Mutant(by_sign, "(test.low <= 0) &", "(test.low < 0) &"),
    Mutant(by_sign, "result.undecided_unless(test.is_bounded)", "result"),
)
def choice_by_sign(test, negative, zero, positive):
    result = by_sign(*map(around, (test, negative, zero, positive)))
    return inside(pick(test < 0, negative, pick(test > 0, positive, zero)), result)


TWO_KINDS = {**SOME, "other_u": 1 / 16, "other_a": 1 / 32, "count": 1, "other_count": 1, "x": 4}


@lemma(
    Mutant(extra_roundings, "underflow * growth", "underflow", **TWO_KINDS),
    Mutant(extra_roundings, "math.prod", "max", **TWO_KINDS),
)
def roundings_of_two_kinds(x, y, count, other_count, u, a, other_u, other_a):
    """y is what `one_more_rounding` leaves after so many of each, in any order."""
    one, other, members = any_format(u, a), any_format(other_u, other_a), Members()
    growth = one.growth(count) * other.growth(other_count)
    assume(erred(y, x, growth, count * a + other_count * other_a))
    members.pick(y)
    return inside(y, extra_roundings(members.around(x), [(one, count), (other, other_count)]))


@lemma(
    Mutant(
        function_result, "2 * ulps * rounding.relative", "ulps * rounding.relative", **SOME, x=4
    ),
    Mutant(function_result, "2 * ulps * rounding.absolute", "ZERO", **SOME, x=1 / 64),
)
def library_function(x, y, ulp, ulps, u, a):
    """The spacing of the format at x is at most twice the largest error of a rounding there."""
    rounding, members = any_format(u, a), Members()
    assume(ulps >= 0, (ulp <= 2 * u * abs(x)) | (ulp <= 2 * a))
    assume(off_by(y - x, ulps * ulp), keeps_sign(y, x))
    members.pick(y)
    result = function_result(members.around(x), ulps, rounding)
    return inside(y, result) & implies(result.is_bounded, off_by(y, rounding.largest))


def all_shares(total, x, parts, a, growth, lost):
    return near(total, x, (1 + lost) * growth - 1, 2 * parts * a * growth)


@lemma(Mutant(all_shares, "(1 + lost)", "1", **SOME, g=Fraction(8, 7), parts=64, x=64))
def equal_shares(x, parts, scale, fraction, product, stored, lost, u, a, g):
    """The share is x·fl(1/fl(parts)), rounded twice. `scale` is parts/fl(parts).

    Division by the count is the case in which the reciprocal is not rounded.
    """
    assume(parts >= 1, scale <= g, scale * g >= 1, lost >= 0)
    assume(near(parts * fraction, scale, u, lost))
    assume(is_rounding(product, x * fraction, u, a, g), is_rounding(stored, product, u, a, g))
    have(g >= 1 + u, scale > 0, parts * a >= 0)
    grown = (1 + lost) * g * g
    have(off_by(parts * fraction - 1, grown - 1), parts * fraction >= 0, grown >= 1)
    use(scaling, x, parts * fraction, grown)
    use(scaled_rounding, product, x * fraction, u, a, parts)
    use(scaled_rounding, stored, product, u, a, parts)
    use(share_underflows, parts * a, g)
    use(two_more, parts * stored, parts * product, parts * fraction * x, x, grown, u, parts * a, g)
    return all_shares(parts * stored, x, parts, a, g * g * g * g, lost)


def share_underflows(a, g):
    return implies((a >= 0) & (g >= 1), a * g + a <= 2 * a * g * g * g * g)


def scaling(x, t, growth):
    return implies(off_by(t - 1, growth - 1) & (t >= 0), near(t * x, x, growth - 1, 0))


def scaled_rounding(y, x, u, a, n):
    return implies(near(y, x, u, a) & (n > 0), near(n * y, n * x, u, n * a))


def two_more(z, y, w, x, growth, u, a, g):
    assume(near(w, x, growth - 1, 0), near(y, w, u, a), near(z, y, u, a))
    assume(growth >= 1, u >= 0, a >= 0, g >= 1 + u)
    use(rising, u, g - 1, abs(w), growth * abs(x))
    use(rising, u, g - 1, abs(y), growth * g * abs(x) + a)
    return near(z, x, growth * g * g - 1, a * g + a)


@lemma(
    Mutant(shared, "(ONE + lost) * growth", "growth", **SOME, parts=64, x=4096),
    Mutant(shared, "growth(4)", "growth(3)", **SOME, parts=2, x=4096),
    Mutant(shared, "result.undecided_unless(count <= most)", "result", **SOME, parts=2, x=1),
)
def sum_of_shares(x, total, parts, u, a):
    """A reciprocal of at least the smallest normal number has no underflow."""
    rounding, members = any_format(u, a), Members()
    count = parts * rounding.growth(1)
    lost = pick(count * rounding.smallest_normal <= 1, 0, parts * a)
    assume(parts >= 1, all_shares(total, x, parts, a, rounding.growth(4), lost))
    members.pick(total)
    result = shared(members.around(x), parts, rounding, rounding.largest)
    return inside(total, result) & implies(result.is_bounded, count <= rounding.largest)


def is_small_power(y, x, growth, underflow, g):
    """For a base of at most 1/g. No later operation enlarges an underflow."""
    sizes = (abs(x) * growth * g <= 1) & (abs(y) * g <= 1)
    return all_of(growth >= 1, underflow >= 0, near(y, x, growth - 1, underflow), sizes)


@lemma(
    Mutant(
        is_small_power,
        "(abs(y) * g <= 1)",
        "(abs(y) <= 4)",
        u=1 / 8,
        g=Fraction(8, 7),
        a=0,
        growth=1,
        its_growth=1,
        x=1 / 2,
        v=1 / 2,
    )
)
def multiplying_small_powers(z, y, x, growth, underflow, w, v, its_growth, its_underflow, u, a, g):
    """A larger base of at most 1 is a case of `product_steps`, with every bound 1."""
    assume(is_small_power(y, x, growth, underflow, g), is_rounding(z, y * w, u, a, g))
    assume(is_small_power(w, v, its_growth, its_underflow, g))
    assume(never_passes(z, y * w, abs(y), -abs(y)))
    have(g >= 1 + u)
    have(off_by(w, 1 - u), within(abs(x) * growth, 0, 1 - u))
    use(product_error, y, x, growth, underflow, w, v, its_growth, its_underflow, 1 - u)
    use(rising, abs(x) * growth, 1 - u, its_underflow, its_underflow)
    both, error = growth * its_growth, (underflow + its_underflow) * (1 - u)
    have(both >= 1)
    have(near(y * w, x * v, both - 1, error))
    use(shrinking_rounding, z, y * w, x * v, both, underflow + its_underflow, u, a, g)
    use(product_size, y, abs(y), w, 1)
    have(abs(z) * g <= 1)
    use(sizes_multiply, x, growth * g, v, its_growth * g)
    return is_small_power(z, x * v, both * g, underflow + its_underflow + a, g)


def shrinking_rounding(z, y, x, growth, underflow, u, a, g):
    assume(near(y, x, growth - 1, underflow * (1 - u)), is_rounding(z, y, u, a, g))
    assume(growth >= 1, underflow >= 0)
    have(g >= 1 + u)
    use(rising, u, g - 1, abs(y), growth * abs(x) + underflow * (1 - u))
    return near(z, x, growth * g - 1, underflow + a)


def sizes_multiply(x, scale, y, its_scale):
    given = within(abs(x) * scale, 0, 1) & within(abs(y) * its_scale, 0, 1)
    return implies(given, abs(x * y) * scale * its_scale <= 1)


@lemma(Mutant(never_passes, "in numbers", "in numbers[1:]"))
def powers_of_a_large_base_never_underflow(z, y, w, u, normal):
    assume(abs(y) >= 1, abs(w) >= 1, never_passes(z, y * w, 1, -1))
    assume(normal <= 1, underflows_only_below(z, y * w, u, normal))
    return (abs(z) >= 1) & near(z, y * w, u, 0)


POWER = {**SOME, "exponent": 3}


@lemma(
    Mutant(
        repeated_product, "growth(exponent - 1)", "growth(exponent - 2)", **POWER, base=2, true=8
    ),
    Mutant(repeated_product, " * rounding.growth(1) <= 1", " <= 1", **POWER, base=1, true=1),
    exponent=(1, 2, 3, 100),
)
def repeated_multiplication(base, true, y, u, a, exponent):
    """`true` is the exact power, which MPFR is trusted to enclose."""
    rounding, members = any_format(u, a), Members()
    replace(error_rules, "image", lambda *_: members.around(true))
    growth, underflow = rounding.growth(exponent - 1), (exponent - 1) * a
    is_small = abs(base) * rounding.growth(1) <= 1
    assume(near(y, true, growth - 1, pick(is_small, underflow, underflow * growth)))
    members.pick(y)
    value = members.around(base)
    result = repeated_product(value, exponent, rounding)
    assume(value.is_bounded)
    return inside(y, result) & implies(result.is_bounded, off_by(y, rounding.largest))


def is_rescaled(y, x, growth, underflow, slip):
    """x is a computed exponential of at most 1 + `slip`, times true ones of at most 1."""
    return erred(y, x, growth, underflow) & within(x, 0, 1 + slip)


@lemma(Mutant(is_rescaled, "1 + slip)", "2 + slip)", u=0, g=1, a=0, slip=0, growth=1))
def rescaling_once_more(z, y, x, growth, underflow, factor, true, slip, lost, u, a, g):
    """`factor` is the library's exponential, which is off by `slip` and `lost`."""
    assume(is_rescaled(y, x, growth, underflow, slip), slip >= 0, lost >= 0)
    assume(within(true, 0, 1), near(factor, true, slip, lost), factor <= 1 + slip)
    assume(is_rounding(z, y * factor, u, a, g))
    wider = growth * (1 + slip)
    have(g >= 1 + u, wider >= 1, underflow * growth >= 0, growth * lost >= 0)
    use(rising, x, 1 + slip, true, 1)
    use(product_error, y, x, growth, underflow * growth, factor, true, 1 + slip, lost, 1 + slip)
    use(scaled_up, abs(x), 1 + slip, growth * lost)
    use(rising, 0, underflow + lost, 0, wider)
    have(erred(y * factor, x * true, wider, underflow + lost))
    use(one_more_rounding, z, y * factor, x * true, wider, underflow + lost, u, a, g)
    return is_rescaled(z, x * true, wider * g, underflow + lost + a, slip)


SCALED = {**SOME, "count": 2, "ulps": 1, "x": 1}


@lemma(
    Mutant(rescaled, " * rounding.growth(1), count", ", count", **SCALED),
    Mutant(raised, "base**counts", "base", **SCALED),
    Mutant(rescaled, "(2 * ulps + 1)", "2 * ulps", **SCALED),
)
def rescaled_term(x, y, count, ulps, u, a):
    rounding, members = any_format(u, a), Members()
    growth = ((1 + 2 * ulps * u) * rounding.growth(1)) ** count
    assume(erred(y, x, growth, count * (2 * ulps * a + a)))
    members.pick(y)
    return inside(y, rescaled(members.around(x), count, ulps, rounding))
