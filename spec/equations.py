"""What a rule of your own is written with, beside `+ - * / **`, `abs` and comparisons."""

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
    "rsqrt",
    "sign",
    "sqrt",
    "tanh",
    "total",
    "where",
]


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


def total(value: Expression) -> Expression:
    """The sum of a whole tensor."""
    return tensors.total(value, ())


def mean(value: Expression) -> Expression:
    return tensors.mean(value, ())


def greatest(value: Expression) -> Expression:
    return tensors.greatest(value, ())


def norm(value: Expression) -> Expression:
    """The Euclidean norm of a whole tensor."""
    return in_accumulator_range(sqrt(tensors.dot(value, value, ())))
