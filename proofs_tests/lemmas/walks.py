"""The walk itself: how it rewrites an expression, and whole forms from operands to bound."""

import operator
from itertools import product
from types import SimpleNamespace

from lemmas.composing import Members
from lemmas.model import any_format, around, fl, inside, within
from lemmas.prover import Mutant, assume, lemma, replace, use
from lemmas.roundings import a_rounded_sum_is_a_sum_of_roundings, share_of
from lemmas.symbolic import all_of, fresh, implies, root
from truestep.bounds.expansion import Monomial, expand
from truestep.bounds.rounding import Rounding
from truestep.bounds.stages import Stages
from truestep.bounds.walk import Walk
from truestep.core.formats import FLOAT32, FLOAT64
from truestep.core.profiles import resolve_profile
from truestep.spec.arithmetic.enclosure import Enclosure, Outward
from truestep.spec.arithmetic.expression import lift, variable
from truestep.spec.arithmetic.forms import any_of, between, saved, undecided_unless

OPERATIONS = (operator.add, operator.sub, operator.mul, operator.truediv)
X, Y, Z = (variable(name, ()) for name in "xyz")


def trees(*leaves):
    """Every way to join the leaves in their order."""
    if len(leaves) == 1:
        yield leaves[0]
    for cut in range(1, len(leaves)):
        for join, *parts in product(OPERATIONS, trees(*leaves[:cut]), trees(*leaves[cut:])):
            yield join(*parts)


def as_fraction(node, numbers):
    """Its numerator and denominator, with any number for each leaf."""
    if not node.arguments:
        return numbers.setdefault(node, fresh()), 1
    (a, b), *rest = (as_fraction(each, numbers) for each in node.arguments)
    return joined(node.primitive, a, b, *(rest[0] if rest else (0, 1)))


def joined(primitive, a, b, c, d):
    ways = {"negate": lambda: (-a, b), "add": lambda: (a * d + c * b, b * d)}
    ways |= {"multiply": lambda: (a * c, b * d), "divide": lambda: (a * d, b * c)}
    return ways[primitive]()


def is_rewritten(node, numbers):
    total = (0, 1)
    for term in expand(node, ()):
        value = (-1 if term.negative else 1, 1)
        for primitive, nodes in (("multiply", term.factors), ("divide", term.divisors)):
            for each in nodes:
                value = joined(primitive, *value, *as_fraction(each, numbers))
        total = joined("add", *total, *value)
    top, bottom = as_fraction(node, numbers)
    return top * total[1] == total[0] * bottom


@lemma(
    Mutant(expand, "Monomial(whole.negative, others", "Monomial(False, others", kinds="longer"),
    Mutant(expand, " or tensors[0] in set(whole.divisors)", "", kinds="ctt"),
    Mutant(Monomial.__mul__, "self.negative != other.negative", "self.negative", kinds="longer"),
    kinds=(*map("".join, product("tc", repeat=3)), "longer"),
)
def rewriting_keeps_the_value(kinds):
    """Every expression of three tensors or coefficients, and some longer ones."""
    rate, decay, numbers = lift(2), lift(3), {}
    if kinds == "longer":
        nodes = [X + -rate * (Y + decay * X), X * -(Y - Z) / -rate, (rate * (X - Y) - Z) / decay]
        nodes += [X * (1 - rate * decay) - rate * Y / (Z + decay), rate * (X / decay) / (Y / Z)]
    else:
        pairs = zip((X, Y, Z), (rate, decay, lift(5)), kinds, strict=True)
        nodes = trees(*(tensor if kind == "t" else number for tensor, number, kind in pairs))
    return all_of(*(is_rewritten(each, numbers) for each in nodes))


def walked(node, inputs, rounding, profile=None):
    """Its bound, where every format rounds so. `roundings.py` covers what stays exact."""
    replace(Stages, "rounding", lambda *_: rounding)
    replace(Rounding, "apply_to_exact", Rounding.apply)
    return Walk((), inputs, Stages(resolve_profile(profile, FLOAT32))).value(node)


@lemma(Mutant(Walk._elementwise, "error_rules.maximum(*arguments)", "arguments[0]"))
def absolute_value(x, u, a):
    return inside(abs(x), walked(abs(X), {"x": around(x)}, any_format(u, a)))


@lemma(
    Mutant(
        Walk._elementwise, "reduce(Interval.hull, arguments)", "arguments[0].hull(arguments[1])"
    ),
    annotation=(any_of, between),
)
def hull_of_forms(x, y, z, taken, u, a, annotation):
    inputs = {"x": around(x), "y": around(y), "z": around(z)}
    assume(within(taken, x, y) | within(taken, y, z) | within(taken, z, x))
    return inside(taken, walked(annotation(X, Y, Z), inputs, any_format(u, a)))


@lemma(Mutant(Walk._elementwise, "(x.is_bounded for x in arguments)", "[arguments[0].is_bounded]"))
def no_bound_without_a_witness(x, y, u, a):
    inputs = {"x": around(x), "y": around(y)}
    result = walked(undecided_unless(X, Y), inputs, any_format(u, a))
    return inside(x, result) & implies(result.is_bounded, inputs["y"].is_bounded)


@lemma(Mutant(Stages.convert, "not target.contains(source)", "False"))
def storing_from_a_wider_format(x, u, a):
    rounding = any_format(u, a)
    result = walked(saved(X), {"x": around(x)}, rounding, f"compute={FLOAT64}")
    return inside(fl(x, rounding), result)


@lemma(Mutant(Outward.sqrt, "self.up.sqrt(value.high)", "self.up.sqrt(value.low)"))
def square_root(x, low, high):
    """MPFR is trusted to round each root as it is told."""
    assume(low >= 0, within(x, low, high))
    down, up = (
        SimpleNamespace(sqrt=lambda each, s=s: root(each) + s * abs(fresh())) for s in (-1, 1)
    )
    result = Outward.sqrt(SimpleNamespace(down=down, up=up), Enclosure(low, high))
    return within(root(x), result.low, result.high)


@lemma(
    Mutant(
        Walk._product,
        "[value[each] for each in term.factors],",
        "[value[term.factors[0]]],",
        u=1 / 8,
        a=0,
        x=2,
        y=2,
        z=2,
    ),
    form=("fused", "x*y + z", "(x + y) + z", "x + (y + z)"),
)
def whole_form(x, y, z, u, a, form):
    """From the expression to its bound with no invariant between, as a check of how they fit."""
    rounding, members = any_format(u, a), Members()
    inputs = {name: members.around(each) for name, each in zip("xyz", (x, y, z), strict=True)}
    if "(" in form:
        node, (one, other, last) = X + Y + Z, (x, y, z) if form[0] == "(" else (y, z, x)
        inner = fl(one + other, rounding)
        first = one + share_of(inner - (one + other), one, u, a)
        use(a_rounded_sum_is_a_sum_of_roundings, inner, one, other, u, a)
        parts = [first, inner - first]
        members.pick(*([*parts, None] if form[0] == "(" else [None, *parts]))
    else:
        node, last, inner = X * Y + Z, z, x * y if form == "fused" else fl(x * y, rounding)
        members.pick(inner, None)
    result = fl(inner + last, rounding)
    members.pick(result)
    return inside(result, walked(node, inputs, rounding))
