"""Rounding: `Rounding` covers the model, and what follows from the model alone."""

from dataclasses import replace as changed

from lemmas.algebra import rising
from lemmas.intervals import follows, upward
from lemmas.model import any_format, around, fl, near, off_by, rounds, within
from lemmas.prover import Mutant, assume, lemma, replace, use
from lemmas.run import current
from lemmas.symbolic import Real, all_of, fresh, implies, larger, pick, smaller
from truestep.bounds.rounding import Rounding


@lemma(Mutant(near, "relative * abs(real(x))", "relative * x"))
def the_model(x, slip, underflow, u, a):
    """The lemmas state a rounding by `near`, which every x·(1+δ) + e of the right sign is."""
    y = x * (1 + slip) + underflow
    assume(off_by(slip, u), off_by(underflow, a), x * y >= 0, implies(x == 0, y == 0))
    return near(y, x, u, a)


@lemma(
    Mutant(Rounding.apply, "self.absolute", "ZERO"),
    Mutant(Rounding.apply, "result.magnitude()", "result.high"),
)
def applying(x, u, a):
    rounding, value = any_format(u, a), around(x)
    y, result = fl(x, rounding), upward(rounding.apply, value)
    return follows(y, result, value) & implies(result.is_bounded, off_by(y, rounding.largest))


@lemma(
    Mutant(Rounding.apply_to_exact, "is_point & self.has", "self.has"),
    Mutant(Rounding.apply_to_exact, "if self.flushes", "if False", flushes=True),
    flushes=(False, True),
)
def applying_to_exact(x, number, u, a, flushes):
    """`number` is any number of the format. It stays as it is, unless it may be flushed."""
    rounding, value = changed(any_format(u, a), flushes=flushes), around(x)
    replace(Rounding, "has", lambda self, each: each == number)
    y, is_safe = fl(x, rounding), (abs(x) >= rounding.smallest_normal) | (not flushes)
    assume(implies((x == number) & is_safe, y == x))
    return follows(y, rounding.apply_to_exact(value), value)


@lemma(Mutant(Rounding.read, "value.least()", "value.magnitude()"))
def reading(x, y, u, a):
    rounding, value = changed(any_format(u, a), flushes=True), around(x)
    assume((y == x) | ((y == 0) & (abs(x) < rounding.smallest_normal)))
    return follows(y, rounding.read(value), value)


@lemma(Mutant(Rounding.neighbours, "-self.above(-value.low)", "self.above(value.low)"))
def rounding_either_way(x, y, u, a):
    """y is x rounded up or down, so no number of the format lies strictly between them."""

    def above(self, each):
        number = fresh()
        assume(
            number >= each, implies(number >= x, number >= y), implies(-number <= x, -number <= y)
        )
        return number

    replace(Rounding, "above", above)
    value = around(x)
    return follows(y, any_format(u, a).neighbours(value), value)


@lemma(
    Mutant(Rounding.or_coarser, "max(self.absolute", "min(self.absolute"),
    Mutant(Rounding.or_coarser, "min(self.largest", "max(self.largest"),
)
def coarser(x, y, u, a, other_u, other_a):
    one, other = any_format(u, a), any_format(other_u, other_a)
    both = one.or_coarser(other)
    assume(rounds(y, x, one) | rounds(y, x, other))
    return rounds(y, x, both) & covers(both, one, other)


def covers(both, *roundings):
    each_one = (
        within(x.relative, 0, both.relative)
        & within(x.absolute, 0, both.absolute)
        & within(both.smallest_normal, x.smallest_normal, 1)
        & (both.largest <= x.largest)
        for x in roundings
    )
    return all_of(both.relative < 1, *each_one)


@lemma(
    Mutant(Rounding.growth, "ONE / -(self.relative - ONE)", "ONE + self.relative"),
    Mutant(Rounding.growth, "-(self.relative - ONE)", "(ONE - self.relative)"),
)
def growth(slip, u, a):
    """It bounds 1+δ and 1/(1+δ), also as the checker rounds it."""
    g = upward(any_format(u, a).growth, 1)
    assume(off_by(slip, u), *(Real(each) != 0 for each in current().divisors))
    return (1 + slip <= g) & (g * (1 + slip) >= 1)


def erred(y, x, growth, underflow):
    """y is x after some roundings, whose growths multiply and whose underflows add up so."""
    return (growth >= 1) & (underflow >= 0) & near(y, x, growth - 1, underflow * growth)


@lemma(Mutant(erred, "underflow * growth", "underflow"))
def one_more_rounding(z, y, x, growth, underflow, u, a, g):
    """The induction step of every chain of roundings. g is `Rounding.growth(1)`."""
    assume(erred(y, x, growth, underflow), near(z, y, u, a), u >= 0, a >= 0, g >= 1 + u)
    use(rising, u, g - 1, abs(y), growth * abs(x) + underflow * growth)
    return erred(z, x, growth * g, underflow + a)


def share_of(error, x, relative, absolute):
    """The part of the error of fl(x+y) that x can bear."""
    room = relative * abs(x) + absolute
    return pick(
        error >= 0, smaller(error, _room_above(x, room)), larger(error, -_room_above(-x, room))
    )


def _room_above(x, room):
    return pick(x > 0, room, smaller(room, -x))


@lemma(Mutant(_room_above, "smaller(room, -x)", "room"))
def a_rounded_sum_is_a_sum_of_roundings(z, x, y, u, a):
    """So however terms are grouped, each only meets a chain of roundings of its own."""
    assume(near(z, x + y, u, a), u >= 0, a >= 0)
    first = x + share_of(z - (x + y), x, u, a)
    return near(first, x, u, a) & near(z - first, y, u, a)
