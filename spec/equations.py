"""What your own rule or op is written with, beside the operators of an expression."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from truestep.core.shapes import Shape
from truestep.spec.arithmetic import primitives, tensors
from truestep.spec.arithmetic.expression import Comparison, Composite, Expression, Operand, lift
from truestep.spec.arithmetic.forms import (
    any_of,
    computed_in,
    in_accumulator_range,
    in_own_range,
    saved,
)
from truestep.spec.arithmetic.primitives import (
    by_sign,
    cos,
    erf,
    exp,
    log,
    log1p,
    maximum,
    quantized,
    rsqrt,
    sin,
    sqrt,
    tanh,
)
from truestep.spec.ops import elementwise
from truestep.spec.ops.activations import gelu, relu, sigmoid, silu, softplus
from truestep.spec.ops.attention import scaled_dot_product_attention as attention
from truestep.spec.ops.losses import binary_cross_entropy_with_logits, cross_entropy, mse_loss
from truestep.spec.ops.norms import layer_norm, rms_norm
from truestep.spec.ops.op import Mask
from truestep.spec.ops.own import define_op
from truestep.spec.ops.products import conv2d, linear
from truestep.spec.ops.reductions import finished, kept, log_softmax, logsumexp, softmax, var
from truestep.spec.ops.scaled import quantize, scaled_matmul
from truestep.spec.ops.shaping import concatenate
from truestep.spec.optim.define import define_rule
from truestep.spec.optim.parts import (
    Buffer,
    Dialect,
    RunningNumber,
    Update,
    Values,
    Variant,
    equation,
    scalar,
)

__all__ = [
    "Buffer",
    "Dialect",
    "Expression",
    "RunningNumber",
    "Update",
    "Values",
    "Variant",
    "any_of",
    "attention",
    "average",
    "binary_cross_entropy_with_logits",
    "computed_in",
    "concatenate",
    "conv2d",
    "cos",
    "cross_entropy",
    "define_op",
    "define_rule",
    "detach",
    "equation",
    "erf",
    "exp",
    "gelu",
    "greatest",
    "layer_norm",
    "linear",
    "log",
    "log1p",
    "log_softmax",
    "logsumexp",
    "maximum",
    "mean",
    "minimum",
    "mse_loss",
    "norm",
    "quantize",
    "quantized",
    "relu",
    "reshape",
    "rms_norm",
    "rsqrt",
    "saved",
    "scalar",
    "scaled_matmul",
    "sigmoid",
    "sign",
    "silu",
    "sin",
    "softmax",
    "softplus",
    "sqrt",
    "tanh",
    "total",
    "transpose",
    "var",
    "where",
]

Axis = int | tuple[int, ...] | None


def average(old: Operand, new: Operand, keep: Operand) -> Expression:
    """keep·old + (1−keep)·new, as written or as an interpolation."""
    old, new, keep = lift(old), lift(new), lift(keep)
    if keep.is_coefficient:
        return primitives.average(old, new, keep)
    return any_of(keep * old + (1 - keep) * new, old + (1 - keep) * (new - old))


def sign(value: Operand) -> Expression:
    return by_sign(lift(value), negative=-1, zero=0, positive=1)


def minimum(left: Operand, right: Operand) -> Expression:
    return -maximum(-lift(left), -lift(right))


def where(
    condition: Comparison | Mask | bool, when_true: Operand, when_false: Operand
) -> Expression:
    """Where rounding can flip the comparison, either value conforms. A mask is known already."""
    if isinstance(condition, np.ndarray):
        return lift(elementwise.where(condition, when_true, when_false))
    if isinstance(condition, bool):
        return lift(when_true if condition else when_false)
    at_zero = when_false if condition.is_strict else when_true
    return by_sign(condition.excess, negative=when_false, zero=at_zero, positive=when_true)


def detach(value: Expression) -> Expression:
    """The same value, which passes no gradient on."""
    nothing = Composite((), (value.shape,), lambda *_: (), is_elementwise=True)
    return value if value.is_coefficient else replace(value, output_of=(nothing, 0))


def transpose(value: Expression, first: int = -2, second: int = -1) -> Expression:
    return value.transpose(first, second)


def reshape(value: Expression, shape: Shape) -> Expression:
    return value.reshape(shape)


def total(value: Expression, axis: Axis = None, keepdim: bool = False) -> Expression:
    """The sum along one axis or several, or else of the whole tensor."""
    return _reduced(tensors.total, value, axis, keepdim)


def mean(value: Expression, axis: Axis = None, keepdim: bool = False) -> Expression:
    return _reduced(tensors.mean, value, axis, keepdim)


def greatest(value: Expression, axis: Axis = None, keepdim: bool = False) -> Expression:
    return _reduced(tensors.greatest, value, axis, keepdim)


def norm(value: Expression, axis: Axis = None, keepdim: bool = False) -> Expression:
    """The Euclidean norm, which for a whole matrix is the Frobenius norm."""

    def root(value: Expression, shape: Shape) -> Expression:
        return in_accumulator_range(sqrt(tensors.dot(value, value, shape)))

    return _reduced(root, in_own_range(value), axis, keepdim)


def _reduced(
    reduce: Callable[[Expression, Shape], Expression], value: Expression, axis: Axis, keepdim: bool
) -> Expression:
    if axis is None and not keepdim:
        return reduce(value, ())
    return finished(reduce(value, kept(value, axis)), value, axis, keepdim)
