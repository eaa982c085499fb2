"""Activation functions. Each has a first form in which no exponential can overflow."""

from fractions import Fraction

from truestep.core.op_table import OPS
from truestep.spec.arithmetic import primitives
from truestep.spec.arithmetic.expression import Expression, lift
from truestep.spec.arithmetic.forms import any_of, between, never_overflowing, saved
from truestep.spec.arithmetic.primitives import PI, by_sign, erf, erfc, exp, log1p, maximum, sqrt
from truestep.spec.arithmetic.table import through_sigmoid, through_tanh
from truestep.spec.ops.op import Gradients, Optional
from truestep.spec.ops.own import define_op

_CUBIC = lift(Fraction(44715, 10**6))
_ROOT = sqrt(2 / PI)
# At torch's default or above, the threshold is a shortcut that other libraries do without.
_SHORTCUT = 20
_PAST_ANY_EXP = 2**14  # e to this power overflows even binary128


@define_op(OPS["relu"])
def relu(x: Expression) -> Expression:
    return maximum(x, 0)


@define_op(OPS["tanh"])
def tanh(x: Expression) -> Expression:
    return primitives.tanh(x)


@define_op(OPS["sigmoid"])
def sigmoid(x: Expression) -> Expression:
    return 1 / (1 + exp(-x))


@define_op(OPS["softplus"])
def softplus(x: Expression, *, beta: Expression, threshold: Optional) -> Expression:
    """log(1 + exp(βx))/β, or x itself where βx is above the threshold."""
    smooth = log1p(exp(beta * x)) / beta
    if threshold is None:
        return smooth
    return by_sign(beta * x - threshold, negative=smooth, zero=smooth, positive=x)


@define_op(OPS["silu"])
def silu(x: Expression) -> Expression:
    return x / (1 + exp(-x))


@define_op(OPS["gelu"])
def gelu(x: Expression, *, approximate: str) -> Expression:
    """x·Φ(x), with the normal distribution function or its approximation by tanh."""
    if approximate == "tanh":
        return x / 2 * (1 + primitives.tanh(_ROOT * (x + _CUBIC * x**3)))
    return x / 2 * (1 + erf(x / sqrt(2)))


# Admitted forms and VJPs


@relu.define_vjp
def _relu_vjp(cotangent: Expression, x: Expression) -> Gradients:
    blocked = 0 * cotangent  # undefined for a non-finite cotangent, which code may mask or not
    return (by_sign(x, negative=blocked, zero=between(blocked, cotangent), positive=cotangent),)


@tanh.define_vjp
def _tanh_vjp(cotangent: Expression, x: Expression) -> Gradients:
    return (through_tanh(cotangent, x, saved(primitives.tanh(x))),)


@sigmoid.define_forms
def _sigmoid_forms(x: Expression) -> Expression:
    return any_of(_logistic(x), (1 + primitives.tanh(x / 2)) / 2)


def _logistic(x: Expression) -> Expression:
    """Also covers 1/(1 + e⁻ˣ) for x < 0, which rounds as often."""
    small = exp(-abs(x))
    upper = 1 / (1 + small)
    return by_sign(x, negative=small / (1 + small), zero=upper, positive=upper)


@sigmoid.define_vjp
def _sigmoid_vjp(cotangent: Expression, x: Expression) -> Gradients:
    return (through_sigmoid(cotangent, x, saved(_sigmoid_forms(x))),)


@softplus.define_forms
def _softplus_forms(x: Expression, *, beta: Expression, threshold: Optional) -> Expression:
    scaled = x if beta.attribute == 1 else beta * x
    smooth = log_one_plus_exp(scaled)
    return _linear_past(threshold, scaled, x, smooth if beta.attribute == 1 else smooth / beta)


@softplus.define_vjp
def _softplus_vjp(
    cotangent: Expression, x: Expression, *, beta: Expression, threshold: Optional
) -> Gradients:
    scaled = x if beta.attribute == 1 else beta * x
    smooth = cotangent * softplus_slope(scaled)
    if beta.attribute != 1:
        smooth = any_of(smooth, smooth / beta * beta)
    return (_linear_past(threshold, scaled, cotangent, smooth),)


def log_one_plus_exp(x: Expression) -> Expression:
    """Not as log(1 + eˣ), which loses all of a small result."""
    stable = maximum(x, 0) + log1p(exp(-abs(x)))
    direct = never_overflowing(log1p(exp(x)))
    return any_of(stable, by_sign(x - _PAST_ANY_EXP, negative=direct, zero=stable, positive=stable))


def softplus_slope(x: Expression) -> Expression:
    return any_of(_sigmoid_forms(x), exp(x - saved(log_one_plus_exp(x))))


def _linear_past(
    threshold: Optional, scaled: Expression, linear: Expression, smooth: Expression
) -> Expression:
    if threshold is None:
        return smooth
    past = between(linear, smooth) if threshold.attribute >= _SHORTCUT else linear
    return by_sign(scaled - threshold, negative=smooth, zero=smooth, positive=past)


@silu.define_forms
def _silu_forms(x: Expression) -> Expression:
    return x * _sigmoid_forms(x)


@silu.define_vjp
def _silu_vjp(cotangent: Expression, x: Expression) -> Gradients:
    u, gate = cotangent, _sigmoid_forms(x)
    y = saved(x * gate)
    return (any_of(u * gate + through_sigmoid(u * x, x, gate), u * y + u * gate - u * gate * y),)


@gelu.define_forms
def _gelu_forms(x: Expression, *, approximate: str) -> Expression:
    gate, odd = _gate(x, approximate)
    return any_of(x * gate, x / 2 + x * odd / 2)


@gelu.define_vjp
def _gelu_vjp(cotangent: Expression, x: Expression, *, approximate: str) -> Gradients:
    u, (gate, odd) = cotangent, _gate(x, approximate)
    if approximate == "none":
        z = x / sqrt(2)
        through_gate = u * x * exp(any_of(-x * x / 2, -z * z)) * (2 / sqrt(PI)) / sqrt(2) / 2
    else:
        outer = through_tanh(u * x / 2, _tanh_argument(x), odd)
        through_gate = outer * _ROOT + outer * _ROOT * 3 * _CUBIC * x * x
    return (u * any_of(gate, (1 + odd) / 2) + through_gate,)


def _gate(x: Expression, approximate: str) -> tuple[Expression, Expression]:
    """What multiplies x, without cancellation, and the odd function f of its form (1 + f)/2."""
    if approximate == "none":
        return erfc(-x / sqrt(2)) / 2, erf(x / sqrt(2))
    inner = _tanh_argument(x)
    return _logistic(2 * inner), primitives.tanh(inner)


def _tanh_argument(x: Expression) -> Expression:
    return any_of(_ROOT * x + _ROOT * _CUBIC * x * x * x, _ROOT * (x + _CUBIC * x**3))
