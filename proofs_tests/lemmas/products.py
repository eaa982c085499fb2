"""`sum_of_products` allows for all that the invariants of `product_steps.py` allow.

A term is written as letters: "ηm/d" has two factors and a divisor. Greek letters are coefficients,
a leading "-" negates it, and a final "*" says that it can be factored out.
"""

import math

from lemmas.composing import Members
from lemmas.model import any_format, around, fl, inside, near
from lemmas.product_steps import is_partial, loss_of, most_roundings, widening_of
from lemmas.prover import Mutant, assume, lemma, replace
from lemmas.symbolic import all_of, fresh, implies, larger
from truestep.bounds import error_rules
from truestep.bounds.error_rules import (
    Product,
    _at_least_one,
    _before_last,
    _joined_divisor,
    _product,
    multiply,
    sum_of_products,
)
from truestep.bounds.interval import ONE, ZERO
from truestep.bounds.rounding import Rounding

SOME = {"u": 1 / 8, "a": 1 / 64}


def sides(written):
    return written.strip("-*").partition("/")[::2]


def term_of(written, intervals, rounding=None):
    top, bottom = sides(written)
    return Product(
        written.startswith("-"),
        [intervals[x] for x in top],
        [intervals[x] for x in bottom],
        written.endswith("*"),
        [intervals[x] for x in top if not x.isascii()],
        [intervals[x] for x in bottom if x.isascii()],
        rounding,
    )


def exact(written, numbers):
    top, bottom = sides(written)
    value = math.prod(numbers[x] for x in top)
    if bottom:
        value = value * (1 / math.prod(numbers[x] for x in bottom))
    return -value if written.startswith("-") else value


def operands(letters, make, **given):
    numbers = {
        x: given[x] if x in given else fresh() for x in dict.fromkeys(letters) if x.isalpha()
    }
    return numbers, {name: make(x) for name, x in numbers.items()}


@lemma(
    Mutant(multiply, "(count % 2)", "(count == 1)", written="xxx"),
    Mutant(Product.exact, "-value if self.negative else value", "value", written="-xy"),
    written=("x", "-xy", "xx", "xxx", "xyzx", "x/y", "-xy/zw", "x/yy", "xyzvw/pqr"),
)
def exact_term(written):
    numbers, intervals = operands(written, Members().around)
    result = term_of(written, intervals).exact()
    assume(result.is_bounded)
    return inside(exact(written, numbers), result)


def above(values):
    return math.prod(larger(1, each.magnitude()) for each in values)


def below(values):
    return math.prod(larger(1, ONE / each.least()) for each in values)


@lemma(Mutant(above, "larger(1, each.magnitude())", "each.magnitude()"))
def an_operand(x):
    """Where the inductions start, for a factor and for a divisor."""
    value = around(x)
    up, down = above([value]), below([value])
    inverse = is_partial(1 / x, 1 / x, 1, 0, down) & (abs(x) * down >= 1) & (abs(1 / x) * up >= 1)
    return implies(
        value.is_bounded, is_partial(x, x, 1, 0, up) & implies(value.least() > 0, inverse)
    )


def joined_sizes(term, moved):
    """Bounds on every divisor that can be made of these parts."""
    yield above(term.divisors)
    for tensor in term.tensor_divisors if moved else ():
        others = list(term.divisors)
        others.remove(tensor)
        yield tensor.magnitude() * above(others) * below(moved)


PRODUCT = {**SOME, "count": 1, "x": 4, "y": 4}
QUOTIENT = {**SOME, "count": 2, "x": 1, "η": 1 / 4, "d": 1, "written": "ηx/d"}


@lemma(
    Mutant(_before_last, "rounding.absolute * reach", "rounding.absolute", **PRODUCT),
    Mutant(_before_last, "growth(count)", "growth(count - 1)", **PRODUCT),
    Mutant(_before_last, " & (most * growth <= rounding.largest)", "", **QUOTIENT),
    Mutant(_before_last, "_at_least_one(term.divisors) * growth", "1", **QUOTIENT, place="alone"),
    Mutant(_joined_divisor, "operations += len(term.scales)", "pass", **QUOTIENT),
    Mutant(_joined_divisor, "tensor * inverse", "tensor", **QUOTIENT),
    Mutant(_at_least_one, "greater(ONE, each.magnitude())", "each.magnitude()", **QUOTIENT),
    Mutant(_product, "operator.mul", "greater", **PRODUCT),
    written=("xy", "-xxy", "ηλxy", "x/d", "ηx/γ", "xy/de", "ηx/d", "ηλx/γd", "ηx/γde"),
    place=("in a sum", "alone", "alone, and x may be 0"),
)
def term_before_its_last_rounding(x, y, η, d, v, count, u, a, written, place):
    """v is any value that the invariants allow after `count` roundings."""
    rounding, members = any_format(u, a), Members()
    numbers, intervals = operands(written, members.around, x=x, y=y, η=η, d=d)
    if place.endswith("0"):
        intervals["x"]._least = ZERO  # whose reciprocal is infinite
    term, true = term_of(written, intervals), exact(written, numbers)
    moved = term.scales if term.tensor_divisors else []
    growth, joins = rounding.growth(count), max(len(term.divisors) - 1, 0) + len(moved)
    lost = loss_of(joins * a, below(term.divisors) * above(moved), growth)
    if joins:
        growth = growth * widening_of(lost)
    bound = above(term.factors) * below(term.divisors)
    assume(count >= 0, implies(lost < 1, is_off(v, true, growth, count * a * bound)))
    if place != "in a sum":
        shrink = below(term.factors) * above(term.divisors) * growth
        assume(implies(shrink * rounding.smallest_normal <= 1, is_off(v, true, growth, 0)))
    members.pick(v)
    result, reach = _before_last(term, count, rounding, place != "in a sum")
    assume(result.is_bounded)
    fits = [each * growth <= rounding.largest for each in joined_sizes(term, moved) if joins]
    return all_of(lost < 1, inside(v, result), reach >= growth * bound, *fits)


def is_off(y, x, growth, underflow):
    return near(y, x, growth - 1, underflow * growth)


@lemma(
    Mutant(sum_of_products, "term, count - 1,", "term, count - 2,"),
    Mutant(sum_of_products, "len(terms) == 1", "True", written="x yz"),
    Mutant(sum_of_products, "term.rounding or rounding, len", "rounding, len", written="x yz"),
    Mutant(sum_of_products, " * rounding.growth(1)", ""),
    Mutant(Product.operations, " + self.can_be_factored_out", "", written="p* -ηg -ηλp"),
    written=("xyz", "x/d", "x yz", "x y z", "p* -ηg -ηλp", "x* ηx/γd yy -λz/e w"),
)
def whole_sum(u, a, written):
    """Given the lemma above of each term. The second rounds in a format of its own."""
    rounding, own, members = any_format(u, a), any_format(fresh(), fresh()), Members()
    texts, intervals = written.split(), operands(written, around)[1]
    terms = [term_of(x, intervals, own if at == 1 else None) for at, x in enumerate(texts)]
    values, reaches = ([fresh() for _ in terms] for _ in range(2))
    is_enough = []

    def before_last(term, count, its_rounding, is_alone):
        at, additions = len(is_enough), len(terms) - 1
        top, bottom = sides(texts[at])
        needed = most_roundings(len(top), len(bottom)) + term.can_be_factored_out + additions - 1
        is_own = its_rounding is (term.rounding or rounding)
        is_enough.append(count >= needed and is_own and not (is_alone and additions))
        return members.around(values[at]), reaches[at]

    replace(error_rules, "_before_last", before_last)
    y = fl(sum(values), rounding)
    members.pick(y)
    result = sum_of_products(terms, rounding)
    assume(result.is_bounded)
    formats = [each.rounding or rounding for each in terms]
    fits = (sum(reaches) * rounding.growth(1) <= each.largest for each in formats)
    return all_of(len(is_enough) == len(terms), *is_enough, inside(y, result), *fits)


@lemma(
    Mutant(sum_of_products, "if max(counts) else exact", "if False else exact"),
    written=("xy", "x -y", "-x"),
)
def one_operation(u, a, written):
    """`roundings.applying_to_exact` says when it rounds nothing."""
    rounding, members = any_format(u, a), Members()
    numbers, intervals = operands(written, members.around)
    replace(Rounding, "apply_to_exact", Rounding.apply)
    true = sum(exact(each, numbers) for each in written.split())
    y = true if written == "-x" else fl(true, rounding)
    members.pick(y)
    return inside(y, sum_of_products([term_of(x, intervals) for x in written.split()], rounding))
