"""Propagation: each operation on intervals holds the same operation on their members.

The ends are worked out as the checker does it, with every `+ - * /` rounded upward by any amount.
"""

import operator

from lemmas.model import around, inside, near, off_by, within
from lemmas.prover import Mutant, assume, lemma, replace, use
from lemmas.run import current
from lemmas.symbolic import all_of, implies, larger, pick, smaller
from truestep.bounds import interval
from truestep.bounds.interval import ZERO, Interval, choose


def upward(function, *arguments):
    run = current()
    run.rounds_upward = True
    result = function(*arguments)
    run.rounds_upward = False
    return result


def operand(x, kind):
    """`Interval` takes a shorter way where it knows that it has a point, or nothing below 0."""
    value = around(x)
    if kind == "point":
        return Interval(x, x, value.is_bounded)
    if kind == "never negative":
        assume(value.low >= 0)
        before = interval._is_never_negative
        replace(interval, "_is_never_negative", lambda each: each is value.low or before(each))
    return value


def follows(x, result, *operands):
    """`result` holds x, and claims nothing where an operand claims nothing."""
    return inside(x, result) & implies(
        result.is_bounded, all_of(*(each.is_bounded for each in operands))
    )


def sized(x, value, least, magnitude):
    return (least >= 0) & implies(value.is_bounded, within(abs(x), least, magnitude))


KINDS = ("wide", "point", "never negative")


@lemma(Mutant(Interval.__neg__, "low = -self.high", "low = -self.low"), kind=KINDS[:2])
def negation(x, kind):
    value = operand(x, kind)
    return follows(-x, upward(operator.neg, value), value)


@lemma(
    Mutant(Interval.__add__, "-(-self.low - other.low)", "self.low + other.low"),
    Mutant(Interval.__add__, "self.is_bounded & other.is_bounded", "self.is_bounded"),
    operation=(operator.add, operator.sub),
)
def addition(x, y, operation):
    a, b = around(x), around(y)
    return follows(operation(x, y), upward(operation, a, b), a, b)


@lemma(
    Mutant(Interval.__mul__, "for y in its for", "for y in its[1:] for"),
    Mutant(interval.greater_multiple, "least, most)", "most, most)", right="never negative"),
    left=KINDS,
    right=KINDS,
)
def multiplication(x, y, left, right):
    a, b = operand(x, left), operand(y, right)
    use(multiples, x, a.low, a.high, y)
    for end in (a.low, a.high):
        use(multiples, y, b.low, b.high, end)
    return follows(x * y, upward(operator.mul, a, b), a, b)


def multiples(x, low, high, factor):
    ends = low * factor, high * factor
    return implies(within(x, low, high), within(x * factor, smaller(*ends), larger(*ends)))


@lemma(Mutant(Interval.square, "-(-least * least)", "least * least"), kind=KINDS[:2])
def square(x, kind):
    value = operand(x, kind)
    return follows(x * x, upward(Interval.square, value), value)


@lemma(Mutant(Interval.reciprocal, "self.is_bounded & is_apart", "self.is_bounded"))
def reciprocal(x):
    value = around(x)
    result = upward(Interval.reciprocal, value)
    return follows(1 / x, result, value) & implies(
        result.is_bounded, (value.low > 0) | (value.high < 0)
    )


@lemma(
    Mutant(Interval.magnitude, "greater(-self.low, self.high)", "self.high"),
    Mutant(Interval.least, "greater(greater(self.low, -self.high), ZERO)", "self.low"),
    kind=KINDS[:2],
)
def sizes(x, kind):
    value = operand(x, kind)
    return sized(x, value, value.least(), value.magnitude())


@lemma(Mutant(Interval.hull, "lesser(self.low, other.low)", "self.low"))
def hull(x, y, between):
    a, b = around(x), around(y)
    assume(within(between, x, y) | within(between, y, x))
    return follows(between, a.hull(b), a, b)


@lemma(
    Mutant(
        choose,
        "when_true.is_bounded, when_false.is_bounded",
        "when_true.is_bounded, when_true.is_bounded",
    )
)
def choice(x, y, test):
    return inside(pick(test > 0, x, y), choose(test > 0, around(x), around(y)))


@lemma(Mutant(Interval.widened, "-(error - self.low)", "self.low - error"))
def widening(x, y, error):
    value = around(x)
    assume(off_by(y - x, error))
    return follows(y, upward(value.widened, error), value)


@lemma(Mutant(Interval.with_signs, "never_negative & (self.low < ZERO)", "self.low < ZERO"))
def signs(x, is_up, is_down):
    value = around(x)
    assume(implies(is_up > 0, x >= 0), implies(is_down > 0, x <= 0))
    return follows(x, value.with_signs(is_up > 0, is_down > 0), value)


@lemma(
    Mutant(Interval.perturbed, "less, more) + absolute\n", "less, more)\n"),
    Mutant(Interval.perturbed, "-(relative - ONE)", "ONE - relative"),
    underflows=(True, False),
)
def perturbation(x, y, relative, absolute, underflows):
    value, absolute = around(x), absolute if underflows else ZERO
    assume(relative >= 0, absolute >= 0, near(y, x, relative, absolute))
    return follows(y, upward(value.perturbed, relative, absolute), value)
