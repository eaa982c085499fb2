"""The functions that rules and ops may use beside `+ - * / **`."""

import numpy as np

from truestep.core.shapes import Shape
from truestep.spec.arithmetic.expression import Expression, Operand, apply


def sqrt(radicand: Expression) -> Expression:
    """√x. With a coefficient c, √(x/c) may also be evaluated as √x/√c."""
    whole = apply("sqrt", radicand)
    if radicand.primitive == "divide" and radicand.arguments[1].is_coefficient:
        numerator, coefficient = radicand.arguments
        return any_of(whole, sqrt(numerator) / sqrt(coefficient))
    return whole


def log(value: Expression) -> Expression:
    return apply("log", value)


def maximum(left: Operand, right: Operand) -> Expression:
    return apply("maximum", left, right)


def average(old: Expression, new: Expression, keep: Expression) -> Expression:
    """keep·old + (1−keep)·new, evaluated as written or as an interpolation."""
    weight = 1 - keep
    keep = any_of(keep, 1 - weight)  # code that is handed the weight recovers keep from it
    return any_of(keep * old + weight * new, apply("interpolate", old, new, keep, weight))


def by_sign(test: Expression, *, negative: Operand, zero: Operand, positive: Operand) -> Expression:
    """One of three values, chosen by the sign of `test`. The others may be undefined."""
    return apply("by_sign", test, negative, zero, positive)


def any_of(*forms: Operand) -> Expression:
    """One value in several algebraically equal forms. An implementation may use any."""
    return apply("any_of", *forms)


def between(usual: Operand, other: Operand) -> Expression:
    """A kink, where anything from `usual` to `other` is right. The exact value is `usual`."""
    return apply("between", usual, other)


def saved(value: Expression) -> Expression:
    """A copy of `value` that may be read back from storage: a forward result, or a buffer.

    A new buffer enters later sums as one term. If it equals a value that they use in its own
    right, it must be a copy, so that the value may still be added term by term.
    """
    return apply("saved", value)


def reshape(value: Expression, shape: Shape) -> Expression:
    return value if value.shape == shape else apply("reshape", value, shape=shape)


def broadcast_to(value: Operand, shape: Shape) -> Expression:
    """A tensor of `shape`, from a smaller tensor or a coefficient."""
    return apply("broadcast", value, shape=shape)


def total(terms: Expression, shape: Shape) -> Expression:
    """`terms` summed down to `shape`, which must broadcast to theirs. It undoes broadcasting."""
    return terms if terms.shape == shape else _reduce("total", shape, terms)


def dot(left: Expression, right: Expression, shape: Shape) -> Expression:
    """`total(left * right, shape)`, with the products kept in the accumulator's format."""
    return _reduce("dot", shape, left, right)


def _reduce(primitive: str, shape: Shape, *factors: Expression) -> Expression:
    full = np.broadcast_shapes(shape, *(each.shape for each in factors))
    padded = (1,) * (len(full) - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(full) if padded[axis] != size)
    spread = (broadcast_to(each, full) for each in factors)
    return apply(primitive, *spread, attribute=axes, shape=shape)
