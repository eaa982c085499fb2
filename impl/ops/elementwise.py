"""Ops that work element by element, with broadcasting."""

import numpy as np

from truestep.impl.numbers.dtypes import Array
from truestep.impl.ops.calling import forward, vjp


@forward
def add(input: Array, other: Array) -> Array:
    return input + other


@vjp
def add_vjp(cotangent: Array, input: Array, other: Array) -> tuple[Array, Array]:
    return cotangent, cotangent


@forward
def subtract(input: Array, other: Array) -> Array:
    return input - other


@vjp
def subtract_vjp(cotangent: Array, input: Array, other: Array) -> tuple[Array, Array]:
    return cotangent, -cotangent


@forward
def multiply(input: Array, other: Array) -> Array:
    return input * other


@vjp
def multiply_vjp(cotangent: Array, input: Array, other: Array) -> tuple[Array, Array]:
    return cotangent * other, cotangent * input


@forward
def divide(input: Array, other: Array) -> Array:
    return input / other


@vjp
def divide_vjp(cotangent: Array, input: Array, other: Array) -> tuple[Array, Array]:
    # Two divisions, because the square of `other` leaves the range long before the result does.
    return cotangent / other, -cotangent * (input / other / other)


@forward
def negate(input: Array) -> Array:
    return -input


@vjp
def negate_vjp(cotangent: Array, input: Array) -> tuple[Array]:
    return (-cotangent,)


@forward
def power(input: Array, exponent: Array) -> Array:
    return input**exponent


@vjp
def power_vjp(cotangent: Array, input: Array, exponent: Array) -> tuple[Array, Array]:
    """The input's part is 0 where exponent = 0; the exponent's where input = 0 and exponent ≥ 0."""
    # In float32, rounding exponent − 1 would cost up to |ln input| roundoffs, or flip the sign.
    base, degree = input.astype(np.float64, copy=False), exponent.astype(np.float64, copy=False)
    by_input = cotangent * (degree * base ** (degree - 1))
    by_exponent = cotangent * (base**degree * np.log(base))
    flat = (input == 0) & (exponent >= 0)
    return (
        np.where(exponent == 0, 0, by_input).astype(input.dtype, copy=False),
        np.where(flat, 0, by_exponent).astype(input.dtype, copy=False),
    )


@forward
def relu(input: Array) -> Array:
    """max(input, 0). NaN stays NaN."""
    return np.asarray(np.maximum(input, 0))


@vjp
def relu_vjp(cotangent: Array, input: Array) -> tuple[Array]:
    """0 where input ≤ 0, and the cotangent elsewhere."""
    return (np.where(input <= 0, 0, cotangent),)
