"""Ops on one element at a time, with broadcasting. `total` undoes the broadcasting in a VJP."""

from truestep.spec.arithmetic.expression import Expression
from truestep.spec.arithmetic.primitives import any_of, between, by_sign, log, maximum, saved, total

Gradients = tuple[Expression, ...]


def add(a: Expression, b: Expression) -> Expression:
    return a + b


def add_vjp(cotangent: Expression, a: Expression, b: Expression) -> Gradients:
    return total(cotangent, a.shape), total(cotangent, b.shape)


def subtract(a: Expression, b: Expression) -> Expression:
    return a - b


def subtract_vjp(cotangent: Expression, a: Expression, b: Expression) -> Gradients:
    return total(cotangent, a.shape), -total(cotangent, b.shape)


def multiply(a: Expression, b: Expression) -> Expression:
    return a * b


def multiply_vjp(cotangent: Expression, a: Expression, b: Expression) -> Gradients:
    return total(cotangent * b, a.shape), total(cotangent * a, b.shape)


def divide(a: Expression, b: Expression) -> Expression:
    return a / b


def divide_vjp(cotangent: Expression, a: Expression, b: Expression) -> Gradients:
    by_b = any_of(
        total(cotangent * a / (b * b), b.shape),
        total(cotangent * a, b.shape) / (b * b),
        total(cotangent * saved(a / b) / b, b.shape),
    )
    return total(cotangent / b, a.shape), -by_b


def negate(a: Expression) -> Expression:
    return -a


def negate_vjp(cotangent: Expression, a: Expression) -> Gradients:
    return (-cotangent,)


def power(a: Expression, b: Expression) -> Expression:
    return a**b


def power_vjp(cotangent: Expression, a: Expression, b: Expression) -> Gradients:
    result = saved(a**b)
    direct = cotangent * b * a ** (b - 1)
    slope = _unless_zero(a, any_of(direct, cotangent * b * result / a), direct)
    by_a = _unless_zero(b, slope, 0 * cotangent * a)  # a⁰ is constant, at a = 0 too
    growth = cotangent * result * log(a)
    # 0ᵇ is constant for b > 0, and has no derivative in b elsewhere.
    by_b = _unless_zero(a, growth, by_sign(b, negative=growth, zero=growth, positive=0 * cotangent))
    return total(by_a, a.shape), total(by_b, b.shape)


def relu(a: Expression) -> Expression:
    return maximum(a, 0)


def relu_vjp(cotangent: Expression, a: Expression) -> Gradients:
    blocked = 0 * cotangent  # undefined for a non-finite cotangent, which code may mask or not
    return (by_sign(a, negative=blocked, zero=between(blocked, cotangent), positive=cotangent),)


def _unless_zero(test: Expression, usual: Expression, at_zero: Expression) -> Expression:
    return by_sign(test, negative=usual, zero=at_zero, positive=usual)
