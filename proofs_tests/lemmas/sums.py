"""`accumulate`, by induction over the additions of any order. A product is one more unknown."""

from dataclasses import replace as changed

import z3

from lemmas.algebra import rising
from lemmas.composing import Members
from lemmas.model import any_format, inside, keeps_sign, off_by
from lemmas.product_steps import is_rounding
from lemmas.prover import Mutant, assume, have, lemma, replace, use
from lemmas.symbolic import Real, all_of, fresh, implies, larger
from truestep.bounds import row_rules
from truestep.bounds.row_rules import Terms, accumulate, in_parts


def is_sum(y, total, size, growth, underflow):
    """y is computed for `total`, whose terms' magnitudes add up to `size`."""
    error = (growth - 1) * size + underflow * growth
    return all_of(growth >= 1, underflow >= 0, off_by(total, size), off_by(y - total, error))


@lemma(Mutant(is_sum, "underflow * growth", "underflow"))
def rounding_a_sum(z, y, total, size, growth, underflow, u, a, g):
    """A product that is not fused starts with this step, from no error at all."""
    assume(is_sum(y, total, size, growth, underflow), is_rounding(z, y, u, a, g))
    have(g >= 1 + u)
    use(rising, u, g - 1, abs(y), growth * (size + underflow))
    return is_sum(z, total, size, growth * g, underflow + a)


def widening_a_sum(y, total, size, growth, underflow, more_growth, more_underflow):
    assume(
        is_sum(y, total, size, growth, underflow),
        growth <= more_growth,
        underflow <= more_underflow,
    )
    return is_sum(y, total, size, more_growth, more_underflow)


@lemma(
    Mutant(
        is_sum,
        "off_by(total, size)",
        "size >= 0",
        u=1 / 2,
        g=2,
        a=0,
        growth=1,
        its_growth=1,
        most=1,
    )
)
def merging_two_sums(
    z,
    y,
    total,
    size,
    growth,
    underflow,
    w,
    its_total,
    its_size,
    its_growth,
    its_underflow,
    most,
    u,
    a,
    g,
):
    """The induction step. It also keeps a sign that both parts have."""
    assume(is_sum(y, total, size, growth, underflow), growth <= most, its_growth <= most)
    assume(
        is_sum(w, its_total, its_size, its_growth, its_underflow), is_rounding(z, y + w, u, a, g)
    )
    use(widening_a_sum, y, total, size, growth, underflow, most, underflow)
    use(widening_a_sum, w, its_total, its_size, its_growth, its_underflow, most, its_underflow)
    both, underflows = (total + its_total, size + its_size), underflow + its_underflow
    use(rounding_a_sum, z, y + w, *both, most, underflows, u, a, g)
    return is_sum(z, *both, most * g, underflows + a) & keeps_sign(z, y + w)


def depth(terms, products):
    """The roundings that one of so many nonzero terms can meet. `products` is 1 or 0."""
    return terms - 1 + products


def underflows(terms, products):
    return terms - 1 + products * terms


@lemma(
    Mutant(depth, "terms - 1 + products", "terms - 1", products=1),
    Mutant(underflows, "terms - 1 + products * terms", "terms - 1 + products", products=1),
    products=(0, 1),
)
def counting_in_a_sum(terms, its_terms, products):
    """A part with no nonzero term is 0, and adding it rounds nothing."""
    assume(terms >= 1, its_terms >= 1)
    both = terms + its_terms
    return all_of(
        depth(1, products) >= products,
        underflows(1, products) >= products,
        depth(both, products) >= larger(depth(terms, products), depth(its_terms, products)) + 1,
        underflows(both, products)
        >= underflows(terms, products) + underflows(its_terms, products) + 1,
    )


def is_kept(z, integer, limit):
    """Each integer up to `limit`, which is 2^precision, is a number of the format."""
    return implies(off_by(integer, limit), z == integer)


@lemma(Mutant(is_kept, "off_by(integer, limit)", "off_by(integer, limit - 1)"))
def merging_integers(z, size, its_size, limit):
    one, other = z3.Ints("one other")
    y, w, both = (Real(z3.ToReal(each)) for each in (one, other, one + other))
    assume(off_by(y, size), off_by(w, its_size), size + its_size <= limit, is_kept(z, both, limit))
    return (z == y + w) & off_by(z, size + its_size)


SOME = {"u": 1 / 8, "a": 1 / 64, "precision": 3, "nonzero": 3, "terms": 3}


@lemma(
    Mutant(accumulate, "len(factors) - 2", "len(factors) - 3", **SOME, total=64, size=64),
    Mutant(accumulate, "2 * count", "count", **SOME, total=1 / 64, size=1 / 64, products=1),
    Mutant(accumulate, "1 << rounding.precision", "2 << rounding.precision", **SOME),
    Mutant(accumulate, "terms.size + error <=", "terms.size <=", **SOME),
    products=(0, 1),
)
def accumulation(y, total, size, terms, nonzero, precision, u, a, products):
    """For any length. `terms` are not 0, of the `nonzero` whose intervals are not."""
    rounding, members = changed(any_format(u, a), precision=precision), Members()
    are_integers, never_negative, never_positive = (fresh() > 0 for _ in range(3))
    known = Terms(
        members.around(total), size, nonzero, are_integers, never_negative, never_positive
    )
    replace(row_rules, "terms_of", lambda *_: known)
    growth, underflow = rounding.growth(depth(terms, products)), underflows(terms, products) * a
    is_exact = (terms == 0) | (are_integers & (size <= 1 << precision))
    assume(terms <= nonzero, (terms == 0) | (terms >= 1), off_by(total, size))
    assume(
        implies(terms >= 1, is_sum(y, total, size, growth, underflow)),
        implies(is_exact, y == total),
    )
    assume(implies(never_negative, y >= 0), implies(never_positive, y <= 0))
    count = larger(depth(nonzero, products), 0)
    most = rounding.growth(count)
    have(most >= 1, implies(terms >= 1, (growth <= most) & (underflow <= 2 * count * a)))
    use(widening_a_sum, y, total, size, growth, underflow, most, 2 * count * a)
    use(rising, underflow, 2 * count * a, growth, most)
    use(rising, growth, most, size, size)
    members.pick(y)
    result = accumulate([None] * (1 + products), (), rounding)
    fits = growth * (size + underflow) <= rounding.largest  # and so does every partial sum
    return inside(y, result) & implies(result.is_bounded & (terms >= 1), fits)


@lemma(
    Mutant(in_parts, "rounding.growth(parts)", "rounding.growth(parts - 1)", u=1 / 8, a=0, parts=2),
    Mutant(in_parts, "2 * parts", "parts", u=0, a=1 / 64, parts=2),
    Mutant(in_parts, "size + error <=", "size <=", u=1 / 8, a=0, parts=2),
)
def sum_of_parts(y, total, size, parts, u, a):
    """Each part is rounded, as a product that is not fused is. They add up to `total`."""
    rounding, members = any_format(u, a), Members()
    growth, underflow = rounding.growth(depth(parts, 1)), underflows(parts, 1) * a
    assume(parts >= 1, is_sum(y, total, size, growth, underflow))
    use(rising, underflow, 2 * parts * a, growth, growth)
    members.pick(y)
    result = in_parts(members.around(total), size, parts, rounding)
    fits = growth * (size + underflow) <= rounding.largest
    return inside(y, result) & implies(result.is_bounded, fits)


def per_term(cut, last):
    """The roundoff of `Stages.tensor_core`, for 2^−F and 2^−f."""
    return 2 * cut + last


@lemma(Mutant(per_term, "2 * cut", "cut", terms=1, cut=1 / 8, last=1 / 8, size=1))
def adding_a_block(error, terms, size, cut, last):
    """A tensor core cuts each of its terms and the running sum, and then their total.

    Cutting enlarges nothing, so none of those is above `size`, and the errors of blocks add up.
    """
    assume(terms >= 1, size >= 0, cut >= 0, last >= 0)
    assume(off_by(error, ((terms + 1) * cut + last) * size))
    use(rising, 1, terms, (cut + last) * size, (cut + last) * size)
    return off_by(error, terms * per_term(cut, last) * size)
