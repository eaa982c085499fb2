"""The table of primitives: the kind, the arity, the exact meaning and the derivative of each.

In a derivative, `u` is the cotangent of the node `y`. The result has the shape of `y`, or else
that of the argument. It lists the forms that automatic differentiation and hand-written code use.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import partial, reduce
from typing import Any

import numpy as np

from truestep.spec.arithmetic.arrays import Objects, each_element, objects, rows, taken
from truestep.spec.arithmetic.evaluation import ScalarArithmetic
from truestep.spec.arithmetic.exact import ends
from truestep.spec.arithmetic.expression import (
    ANY_NUMBER,
    PRIMITIVES,
    Expression,
    Primitive,
    apply,
)
from truestep.spec.arithmetic.forms import (
    any_of,
    between,
    never_overflowing,
    no_reassociation,
    saved,
    undecided_unless,
)
from truestep.spec.arithmetic.primitives import PI, by_sign, cos, exp, log, rsqrt, sin, sqrt
from truestep.spec.arithmetic.tensors import (
    NOWHERE,
    Positions,
    broadcast_to,
    dot,
    positions_of,
    reshape,
    scatter,
    shares,
    take,
    total,
)

Gradients = tuple[Expression | None, ...]
Axes = tuple[int, ...]

# Meanings


def _each(operation: str) -> Callable[..., Objects]:
    return lambda numbers, y, *arrays: each_element(getattr(numbers, operation), *arrays)


def _library(name: str) -> Callable[..., Objects]:
    return lambda numbers, y, *arrays: each_element(partial(numbers.function, name), *arrays)


def _first(numbers: ScalarArithmetic, y: Expression, value: Objects) -> Objects:
    return value


def _folded(operation: str, numbers: ScalarArithmetic, y: Expression, terms: Objects) -> Objects:
    """In index order, which matters only to an arithmetic that rounds."""
    combine, matrix = getattr(numbers, operation), rows(terms, y.attribute)
    results = np.empty(len(matrix), dtype=object)
    results[:] = [reduce(combine, row) if row.size else numbers.number(0) for row in matrix]
    return results.reshape(y.shape)


def _dot(numbers: ScalarArithmetic, y: Expression, *arrays: Objects) -> Objects:
    sums = _folded("add", numbers, y, each_element(numbers.multiply, *arrays[:2]))
    return reduce(partial(each_element, numbers.add), arrays[2:], sums)


def _interpolation(numbers: ScalarArithmetic, y: Expression, *arrays: Objects) -> Objects:
    def one(old: Any, new: Any, keep: Any, weight: Any) -> Any:
        return numbers.add(old, numbers.multiply(weight, numbers.add(new, numbers.negate(old))))

    return each_element(one, *arrays)


def _quantized(numbers: ScalarArithmetic, y: Expression, values: Objects) -> Objects:
    return each_element(lambda x: numbers.quantized(x, *y.attribute), values)


def _shares(numbers: ScalarArithmetic, y: Expression, values: Objects) -> Objects:
    present, to_first = y.attribute
    result = np.full(values.shape, numbers.number(0), dtype=object)
    for at in np.ndindex(values.shape[:-1]):
        spans = {k: ends(x) for k, x in enumerate(values[at]) if present[at][k]}
        if any(low != low for low, _ in spans.values()):
            result[at] = numbers.number(math.nan)
            continue
        floor = max(low for low, _ in spans.values())
        tied = [k for k, (_, high) in spans.items() if high >= floor]
        if len(tied) > 1 and any(spans[k][0] != spans[k][1] for k in tied):
            result[at][tied] = numbers.unsure_share()
        else:
            tied = tied[:1] if to_first else tied
            result[at][tied] = numbers.number(Fraction(1, len(tied)))
    return result


# Derivatives


def through_tanh(u: Expression, x: Expression, y: Expression) -> Expression:
    """u·(1 − y²) for y = tanh x."""
    small = never_overflowing(exp(-2 * abs(x)))
    factored = u * (1 - y)
    return any_of(
        u * never_overflowing(4 * small / ((1 + small) * (1 + small))),
        u - u * y * y,
        factored + factored * y,
    )


def through_sigmoid(u: Expression, x: Expression, y: Expression) -> Expression:
    """u·y·(1 − y) for y = σ(x). The last form covers that product, and 1 − tanh² too."""
    small = exp(-abs(x))
    return any_of(u * small / ((1 + small) * (1 + small)), u * y - u * y * y)


def through_sqrt(u: Expression, y: Expression, a: Expression) -> Gradients:
    root = saved(y)
    return (any_of(u / (2 * root), u * rsqrt(a) / 2, u * root / (2 * a)),)


def through_power(
    u: Expression, y: Expression, a: Expression, b: Expression
) -> tuple[Expression, Expression]:
    def unless_zero(test: Expression, usual: Expression, at_zero: Expression) -> Expression:
        return by_sign(test, negative=usual, zero=at_zero, positive=usual)

    result, direct = saved(y), u * b * a ** (b - 1)
    slope = unless_zero(a, any_of(direct, u * b * result / a), direct)
    by_a = unless_zero(b, slope, 0 * u * a)  # a⁰ is constant, at a = 0 too
    growth = u * result * log(a)
    # 0ᵇ is constant for b > 0, and has no derivative in b elsewhere.
    return by_a, unless_zero(a, growth, by_sign(b, negative=growth, zero=growth, positive=0 * u))


def _through_integer_power(u: Expression, y: Expression, a: Expression) -> Gradients:
    exponent = y.attribute
    return (u if exponent == 1 else exponent * u * (a if exponent == 2 else a ** (exponent - 1)),)


def _through_divide(u: Expression, y: Expression, a: Expression, b: Expression) -> Gradients:
    return u / b, -any_of(u * a / (b * b), u * saved(y) / b)


def _bell(u: Expression, a: Expression) -> Expression:
    return u * exp(-a * a) * (2 / sqrt(PI))


def _chosen(u: Expression, test: Expression, taken_at: tuple[bool, ...]) -> Expression:
    """`u` where the branch is taken. At the kink between branches, any part of it is right."""
    blocked = 0 * u  # undefined for a non-finite cotangent, which code may mask or not
    negative, zero, positive = (u if each else blocked for each in taken_at)
    return by_sign(test, negative=negative, zero=between(zero, blocked, u), positive=positive)


def _through_by_sign(
    u: Expression, y: Expression, test: Expression, *branches: Expression
) -> Gradients:
    """A value that serves for several signs gets its whole share once."""
    shares = {x: _chosen(u, test, tuple(x is each for each in branches)) for x in branches}
    return None, *(shares.pop(each, None) for each in branches)


def _through_maximum(u: Expression, y: Expression, a: Expression, b: Expression) -> Gradients:
    """Each side is numbered, so that the judge can see that their shares of a tie add up.

    Those of |a| need no number: one gradient gets both, and some split gives any value of it.
    """
    excess, blocked = no_reassociation(a) - no_reassociation(b), 0 * u
    tied = between(u / 2, blocked, u)
    left, right = y.arguments
    is_abs = right.primitive == "negate" and right.arguments[0] is left
    return tuple(
        apply("by_sign", test, blocked, tied, u, attribute=None if is_abs else side)
        for side, test in enumerate((excess, -excess))
    )


def _through_greatest(u: Expression, y: Expression, values: Expression) -> Gradients:
    table = rows(positions_of(values)[0], y.attribute)
    won = shares(take([values], table), np.ones(table.shape, bool), to_first=False)
    return sent_back(reshape(u, (len(table), 1)) * won, table, values)


def _through_dot(u: Expression, y: Expression, *factors: Expression) -> Gradients:
    """It is given the factors before they were broadcast, so that each gradient is a `dot` too."""
    full = y.arguments[0].shape

    def by(factor: Expression, other: Expression) -> Expression:
        if factor.shape == full:
            return broadcast_to(u * other, full)
        spread = broadcast_to(saved(u), full)  # a tensor core takes its operands in storage
        whole = dot(spread, other, factor.shape)
        if len(axes := whole.attribute) < 2:
            return whole
        per_batch = tuple(1 if at == axes[-1] else size for at, size in enumerate(full))
        return any_of(whole, total(dot(spread, other, per_batch), factor.shape))

    left, right, *start = factors
    return by(left, right), by(right, left), *[u] * len(start)


def sent_back(values: Expression, positions: Positions, *sources: Expression) -> Gradients:
    """The transpose of `take`. One source at a time, since one may have far more terms to add."""
    gradients, start = [], 0
    for each in sources:
        size = math.prod(each.shape)
        own = np.where(
            (start <= positions) & (positions < start + size), positions - start, NOWHERE
        )
        gradients.append(scatter(values, own, each.shape))
        start += size
    return tuple(gradients)


def _through_quantized(u: Expression, y: Expression, a: Expression) -> Gradients:
    """As in torch: `round` and `floor` have no slope, and a cast passes the cotangent on."""
    return () if y.attribute[0] is None else (u,)


def _passed_on(u: Expression, y: Expression, *arguments: Expression) -> Gradients:
    return (u,)


# The table


def _attribute(node: Expression) -> Axes:
    return tuple(node.attribute)


def _function(name: str, slope: Callable[..., Expression]) -> dict[str, Primitive]:
    return {name: Primitive("elementwise", 1, _library(name), lambda *given: (slope(*given),))}


def _annotation(arity: int | range, **more: Any) -> Primitive:
    return Primitive("annotation", arity, _first, _passed_on, reads=1, **more)


_elementwise = partial(Primitive, "elementwise")
_moving = partial(Primitive, "moving")
_reducing = partial(Primitive, "reducing", axes=_attribute)

_TABLE = {
    "variable": Primitive("input", 0, lambda numbers, y, given: numbers.numbers(given)),
    "constant": Primitive("input", 0, lambda numbers, y: objects(numbers.number(y.attribute))),
    "pi": Primitive("input", 0, lambda numbers, y: objects(numbers.function("pi"))),
    "negate": _elementwise(1, _each("negate"), lambda u, y, a: (-u,)),
    "add": _elementwise(2, _each("add"), lambda u, y, a, b: (u, u)),
    "multiply": _elementwise(2, _each("multiply"), lambda u, y, a, b: (u * b, u * a)),
    "divide": _elementwise(2, _each("divide"), _through_divide),
    "power": _elementwise(2, _each("power"), through_power),
    "integer_power": _elementwise(
        1,
        lambda numbers, y, a: each_element(lambda x: numbers.power(x, y.attribute), a),
        _through_integer_power,
    ),
    "sqrt": _elementwise(1, _each("sqrt"), through_sqrt),
    "maximum": _elementwise(2, _each("maximum"), _through_maximum),
    "by_sign": _elementwise(4, _each("by_sign"), _through_by_sign),
    "quantized": _elementwise(1, _quantized, _through_quantized),
    "interpolate": _elementwise(
        4, _interpolation, lambda u, y, old, new, keep, weight: (u * keep, u * weight)
    ),
    **_function("exp", lambda u, y, a: u * saved(y)),
    **_function("log", lambda u, y, a: u / undecided_unless(a, y)),
    **_function("log1p", lambda u, y, a: u / undecided_unless(1 + a, y)),
    **_function("tanh", lambda u, y, a: through_tanh(u, a, saved(y))),
    **_function("erf", lambda u, y, a: _bell(u, a)),
    **_function("erfc", lambda u, y, a: -_bell(u, a)),
    **_function("cos", lambda u, y, a: -u * sin(a)),
    **_function("sin", lambda u, y, a: u * cos(a)),
    "reshape": _moving(
        1, lambda numbers, y, a: a.reshape(y.shape), lambda u, y, a: (reshape(u, a.shape),)
    ),
    "broadcast": _moving(1, lambda numbers, y, a: np.broadcast_to(a, y.shape), _passed_on),
    "take": _moving(
        range(ANY_NUMBER.stop),
        lambda numbers, y, *sources: taken(sources, objects(numbers.number(0)), y.attribute),
        lambda u, y, *sources: sent_back(u, np.asarray(y.attribute), *sources),
    ),
    "total": _reducing(1, partial(_folded, "add"), lambda u, y, a: (broadcast_to(u, a.shape),)),
    "dot": _reducing(range(2, 4), _dot, _through_dot),
    "greatest": _reducing(1, partial(_folded, "maximum"), _through_greatest),
    "shares": _reducing(1, _shares, axes=lambda node: (node.ndim - 1,)),
    "shifted_exp": _reducing(2, _library("exp"), lambda u, y, *_: (u * saved(y),), reads=1),
    "any_of": _annotation(ANY_NUMBER),
    "between": _annotation(ANY_NUMBER),
    "undecided_unless": _annotation(ANY_NUMBER),
    "saved": _annotation(1),
    "extra_roundings": _annotation(1),
    "widened_range": _annotation(1),
    "shared": _annotation(1),
    "running_mean": _annotation(2, axes=lambda node: node.attribute[0]),
    "running_squares": _annotation(2, axes=_attribute),
}
PRIMITIVES.update(_TABLE)
ANNOTATIONS = frozenset(name for name, each in _TABLE.items() if each.kind == "annotation")


def is_elementwise(node: Expression) -> bool:
    """Whether each element needs only the same element of each argument that is a tensor."""
    is_along_axes = node.primitive == "take" or PRIMITIVES[node.primitive].axes(node)
    is_aligned = all(x.is_coefficient or x.shape == node.shape for x in node.arguments)
    return is_aligned and not is_along_axes
