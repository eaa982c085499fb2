"""Arithmetic and choices, element by element, with broadcasting."""

import numpy as np

from truestep.impl.numbers import Array
from truestep.impl.ops.arrays import constant, widened
from truestep.impl.ops.calling import Real, op, vjp
from truestep.impl.ops.kernels import Linearized

__all__ = [
    "abs", "abs_vjp", "add", "add_vjp", "divide", "divide_vjp", "dropout", "dropout_vjp", "exp",
    "exp_vjp", "log", "log_vjp", "maximum", "maximum_vjp", "multiply", "multiply_vjp", "negate",
    "negate_vjp", "power", "power_vjp", "sqrt", "sqrt_vjp", "subtract", "subtract_vjp", "where",
    "where_vjp",
]  # fmt: skip


@op
def add(input: Array, other: Array) -> Linearized:
    return Linearized(input + other, lambda u: u, lambda u: u)


@op
def subtract(input: Array, other: Array) -> Linearized:
    return Linearized(input - other, lambda u: u, lambda u: -u)


@op
def multiply(input: Array, other: Array) -> Linearized:
    return Linearized(input * other, lambda u: u * other, lambda u: u * input)


@op
def divide(input: Array, other: Array) -> Linearized:
    quotient = input / other
    # Two divisions, because the square of `other` leaves the range long before the result does.
    return Linearized(quotient, lambda u: u / other, lambda u: -u * (quotient / other))


@op
def negate(input: Array) -> Linearized:
    return Linearized(-input, lambda u: -u)


@op
def power(input: Array, exponent: Array) -> Linearized:
    """The input's gradient is 0 where exponent = 0; the exponent's at input = 0, exponent ≥ 0."""

    # In float32, rounding exponent − 1 would cost up to |ln input| roundoffs, or flip the sign.
    def by_input(u: Array) -> Array:
        base, degree = widened(input), widened(exponent)
        return np.where(degree == 0, 0, u * (degree * base ** (degree - 1)))

    def by_exponent(u: Array) -> Array:
        base, degree = widened(input), widened(exponent)
        return np.where((base == 0) & (degree >= 0), 0, u * (base**degree * np.log(base)))

    return Linearized(input**exponent, by_input, by_exponent)


@op
def exp(input: Array) -> Linearized:
    value = np.exp(input)
    return Linearized(value, lambda u: u * value)


@op
def log(input: Array) -> Linearized:
    return Linearized(np.log(input), lambda u: u / input)


@op
def sqrt(input: Array) -> Linearized:
    root = np.sqrt(input)
    return Linearized(root, lambda u: u / (2 * root))


@op
def abs(input: Array) -> Linearized:
    """The VJP at 0 is 0."""
    return Linearized(np.abs(input), lambda u: np.where(input == 0, 0, u * np.sign(input)))


@op
def maximum(input: Array, other: Array) -> Linearized:
    """NaN wins. At a tie each input gets half of the cotangent."""

    def share(u: Array, own: Array, rival: Array) -> Array:
        return np.where(own < rival, 0, np.where(own == rival, u / 2, u))

    return Linearized(
        np.maximum(input, other), lambda u: share(u, input, other), lambda u: share(u, other, input)
    )


@op
def where(condition: Array, input: Array, other: Array) -> Linearized:
    return Linearized(
        np.where(condition, input, other),
        None,
        lambda u: np.where(condition, u, 0),
        lambda u: np.where(condition, 0, u),
    )


@op
def dropout(input: Array, mask: Array, p: Real = 0.5) -> Linearized:
    """input/(1 − p) where the mask is true, else 0. All is 0 at p = 1."""

    def kept(values: Array) -> Array:
        return np.where(mask & (p < 1), values / constant(1 - p, values), 0)

    return Linearized(kept(input), kept, None)


add_vjp = vjp(add)
subtract_vjp = vjp(subtract)
multiply_vjp = vjp(multiply)
divide_vjp = vjp(divide)
negate_vjp = vjp(negate)
power_vjp = vjp(power)
exp_vjp = vjp(exp)
log_vjp = vjp(log)
sqrt_vjp = vjp(sqrt)
abs_vjp = vjp(abs)
maximum_vjp = vjp(maximum)
where_vjp = vjp(where)
dropout_vjp = vjp(dropout)
