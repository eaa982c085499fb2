"""What your own rule or op is written with, beside the operators of an expression."""

from collections.abc import Callable

from truestep.core.shapes import Shape, kept_shape, reduced_axes
from truestep.spec.arithmetic import primitives, tensors
from truestep.spec.arithmetic.expression import Comparison, Expression, Operand, lift
from truestep.spec.arithmetic.forms import any_of, in_accumulator_range
from truestep.spec.arithmetic.primitives import by_sign, exp, log, maximum, rsqrt, sqrt, tanh
from truestep.spec.optim.own import define_rule

__all__ = [
    "any_of",
    "average",
    "define_rule",
    "exp",
    "greatest",
    "log",
    "maximum",
    "mean",
    "minimum",
    "norm",
    "reshape",
    "rsqrt",
    "sign",
    "sqrt",
    "tanh",
    "total",
    "transpose",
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


def where(condition: Comparison | bool, when_true: Operand, when_false: Operand) -> Expression:
    """Where rounding can flip the comparison, either value conforms."""
    if isinstance(condition, bool):
        return lift(when_true if condition else when_false)
    at_zero = when_false if condition.is_strict else when_true
    return by_sign(condition.excess, negative=when_false, zero=at_zero, positive=when_true)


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

    return _reduced(root, value, axis, keepdim)


def _reduced(
    reduce: Callable[[Expression, Shape], Expression], value: Expression, axis: Axis, keepdim: bool
) -> Expression:
    if axis is None and not keepdim:
        return reduce(value, ())
    axes = reduced_axes(value.ndim, axis)
    result = reduce(value, kept_shape(value.shape, axes))
    rest = tuple(size for at, size in enumerate(value.shape) if at not in axes)
    return result if keepdim else result.reshape(rest)
