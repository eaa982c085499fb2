"""The functions of single elements that rules and ops may use beside `+ - * / **`."""

from fractions import Fraction
from typing import Literal, get_args

from truestep.core.errors import unknown
from truestep.core.formats import Format, get_format
from truestep.spec.arithmetic.expression import Expression, Operand, apply
from truestep.spec.arithmetic.forms import any_of

# The library functions of one argument, each with the profile setting that holds its ulps.
FUNCTIONS = {
    "exp": "exp",
    "log": "log",
    "log1p": "log",
    "tanh": "tanh",
    "erf": "erf",
    "erfc": "erf",
    "cos": "cos",
    "sin": "cos",
}
Direction = Literal["nearest", "down", "up", "zero"]

PI = Expression("pi", (), None, (), is_coefficient=True)


def sqrt(radicand: Operand) -> Expression:
    """√x. With a coefficient c, √(x/c) may also be evaluated as √x/√c."""
    whole = apply("sqrt", radicand)
    (inner,) = whole.arguments
    if inner.primitive == "divide" and inner.arguments[1].is_coefficient and not inner.output_of:
        numerator, coefficient = inner.arguments
        return any_of(whole, sqrt(numerator) / sqrt(coefficient))
    return whole


def rsqrt(radicand: Operand) -> Expression:
    """1/√x, in two steps or as one library function."""
    return any_of(1 / apply("sqrt", radicand), apply("power", radicand, Fraction(-1, 2)))


def exp(value: Expression) -> Expression:
    return apply("exp", value)


def log(value: Expression) -> Expression:
    return apply("log", value)


def log1p(value: Expression) -> Expression:
    return apply("log1p", value)


def tanh(value: Expression) -> Expression:
    return apply("tanh", value)


def erf(value: Expression) -> Expression:
    return apply("erf", value)


def erfc(value: Expression) -> Expression:
    return apply("erfc", value)


def sin(value: Expression) -> Expression:
    return apply("sin", value)


def cos(value: Expression) -> Expression:
    return apply("cos", value)


def quantized(
    value: Operand, grid: Format | str | None, direction: Direction = "nearest"
) -> Expression:
    """`value` rounded to a format, or for None to the integers, as a part of what is true.

    A format saturates at its largest number. One with no fraction bits holds 0 and powers of two.
    A tie goes to the even multiple of the spacing, so between two powers of two to the larger.
    """
    if direction not in get_args(Direction):
        raise unknown("direction", direction, get_args(Direction))
    format = None if grid is None else get_format(grid)
    return apply("quantized", value, attribute=(format, direction))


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
