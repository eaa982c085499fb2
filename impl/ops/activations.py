"""Activations. Values and slopes keep their relative accuracy in the tails.

They also run on the vectors of `simd/`, which gives their compiled kernels.
"""

import math
from fractions import Fraction
from typing import Any, Literal

import numpy as np

from truestep.impl import normal
from truestep.impl.numbers import Array
from truestep.impl.ops.arrays import constant, sigmoids, softplus_excess, tanh_slope, widened
from truestep.impl.ops.calling import Real, op, vjp
from truestep.impl.ops.kernels import Linearized

__all__ = [
    "gelu", "gelu_vjp", "relu", "relu_vjp", "sigmoid", "sigmoid_vjp", "silu", "silu_vjp",
    "softplus", "softplus_vjp", "tanh", "tanh_vjp",
]  # fmt: skip

_CUBIC = Fraction("0.044715")
_LIFT = 32
_FLAT = 200  # beyond it, gelu is relu even in binary128; clamping there keeps 0·∞ away


@op
def relu(input: Array) -> Linearized:
    """max(input, 0). NaN stays NaN. The VJP at 0 is 0."""
    return Linearized(np.maximum(input, 0), lambda u: np.where(input <= 0, 0, u))


@op
def tanh(input: Array) -> Linearized:
    return Linearized(np.tanh(input), lambda u: u * tanh_slope(input))


@op
def sigmoid(input: Array) -> Linearized:
    value, rest = sigmoids(input)
    return Linearized(value, lambda u: u * (value * rest))


@op
def softplus(input: Array, beta: Real = 1.0, threshold: Real | None = 20.0) -> Linearized:
    """input where beta·input > threshold, else log(1 + exp(beta·input))/beta."""
    is_exact = isinstance(beta, Fraction) and beta == 1
    x = input if is_exact else widened(input)  # the exponential magnifies a product's rounding
    scaled = x * constant(beta, x)
    is_linear = scaled > constant(math.inf if threshold is None else threshold, x)
    smooth = np.maximum(x, 0) + softplus_excess(scaled) / constant(beta, x)
    return Linearized(
        np.where(is_linear, x, smooth), lambda u: np.where(is_linear, u, u * sigmoids(scaled)[0])
    )


@op
def silu(input: Array) -> Linearized:
    # σ(x) underflows before xσ(x) does. Far out it is eˣ, so a factor can wait until the end.
    is_far, lift = input < -2 * _LIFT, _LIFT if input.dtype == np.float32 else 0
    gate, rest = sigmoids(np.where(is_far, input + lift, input))

    def lowered(values: Array) -> Any:
        return np.where(is_far, values * math.exp(-lift), values)

    return Linearized(lowered(input * gate), lambda u: lowered(u * (gate * (1 + input * rest))))


@op
def gelu(input: Array, approximate: Literal["none", "tanh"] = "none") -> Linearized:
    """input·Φ(input), for the normal distribution Φ or its approximation by tanh."""
    # Both forms are relu(x) − a·Φ(−a) with a = |x|, in which nothing cancels.
    a = np.minimum(np.abs(input), _FLAT)
    # The exponential would magnify the rounding of the cubic.
    tail, density = _tanh_tail(widened(a)) if approximate == "tanh" else _normal_tail(a)

    def pullback(u: Array) -> Any:
        slope = tail - a * density
        return u * np.where(input < 0, slope, 1 - slope)

    return Linearized(np.where(input < 0, -a * tail, input * (1 - tail)), pullback)


def _normal_tail(a: Array) -> tuple[Array, Array]:
    """Φ(−a), and the density there."""
    bell = normal.bell(a)
    return bell * normal.tail_over_bell(a), bell * constant(normal.PEAK, a)


def _tanh_tail(a: Array) -> tuple[Array, Array]:
    """The same for (1 + tanh z)/2, which is σ(2z)."""
    linear, cubic = constant(4 * normal.PEAK, a), constant(4 * normal.PEAK * _CUBIC, a)
    rest, tail = sigmoids(a * (linear + cubic * a * a))
    return tail, tail * rest * (linear + 3 * cubic * a * a)


relu_vjp = vjp(relu)
tanh_vjp = vjp(tanh)
sigmoid_vjp = vjp(sigmoid)
softplus_vjp = vjp(softplus)
silu_vjp = vjp(silu)
gelu_vjp = vjp(gelu)
