"""Ops on one element at a time, with broadcasting. `total` undoes the broadcasting in a VJP."""

import builtins

from truestep.core.op_table import OPS
from truestep.spec.arithmetic import primitives
from truestep.spec.arithmetic.expression import Expression
from truestep.spec.arithmetic.forms import (
    any_of,
    between,
    saved,
)
from truestep.spec.arithmetic.primitives import by_sign
from truestep.spec.arithmetic.table import (
    through_power,
    through_sqrt,
)
from truestep.spec.arithmetic.tensors import masked, select, total
from truestep.spec.ops.op import Gradients, Mask
from truestep.spec.ops.own import define_op


@define_op(OPS["add"])
def add(a: Expression, b: Expression) -> Expression:
    return a + b


@define_op(OPS["subtract"])
def subtract(a: Expression, b: Expression) -> Expression:
    return a - b


@define_op(OPS["multiply"])
def multiply(a: Expression, b: Expression) -> Expression:
    return a * b


@define_op(OPS["divide"])
def divide(a: Expression, b: Expression) -> Expression:
    return a / b


@define_op(OPS["negate"])
def negate(a: Expression) -> Expression:
    return -a


@define_op(OPS["power"])
def power(a: Expression, b: Expression) -> Expression:
    return a**b


@define_op(OPS["exp"])
def exp(a: Expression) -> Expression:
    return primitives.exp(a)


@define_op(OPS["log"])
def log(a: Expression) -> Expression:
    return primitives.log(a)


@define_op(OPS["sqrt"])
def sqrt(a: Expression) -> Expression:
    return primitives.sqrt(a)


@define_op(OPS["abs"])
def abs(a: Expression) -> Expression:
    return builtins.abs(a)


@define_op(OPS["where"])
def where(condition: Mask, a: Expression, b: Expression) -> Expression:
    return select(condition, a, b)


@define_op(OPS["dropout"])
def dropout(a: Expression, mask: Mask, *, p: Expression) -> Expression:
    return 0 * a if p.attribute == 1 else select(mask, a / (1 - p), 0)


# Admitted forms and VJPs


@add.define_vjp
def _add_vjp(cotangent: Expression, a: Expression, b: Expression) -> Gradients:
    return total(cotangent, a.shape), total(cotangent, b.shape)


@subtract.define_vjp
def _subtract_vjp(cotangent: Expression, a: Expression, b: Expression) -> Gradients:
    return total(cotangent, a.shape), -total(cotangent, b.shape)


@multiply.define_vjp
def _multiply_vjp(cotangent: Expression, a: Expression, b: Expression) -> Gradients:
    return total(cotangent * b, a.shape), total(cotangent * a, b.shape)


@divide.define_vjp
def _divide_vjp(cotangent: Expression, a: Expression, b: Expression) -> Gradients:
    by_b = any_of(
        total(cotangent * a / (b * b), b.shape),
        total(cotangent * a, b.shape) / (b * b),
        total(cotangent * saved(a / b) / b, b.shape),
    )
    return total(cotangent / b, a.shape), -by_b


@negate.define_vjp
def _negate_vjp(cotangent: Expression, a: Expression) -> Gradients:
    return (-cotangent,)


@power.define_vjp
def _power_vjp(cotangent: Expression, a: Expression, b: Expression) -> Gradients:
    by_a, by_b = through_power(cotangent, a**b, a, b)
    return total(by_a, a.shape), total(by_b, b.shape)


@exp.define_vjp
def _exp_vjp(cotangent: Expression, a: Expression) -> Gradients:
    return (cotangent * saved(primitives.exp(a)),)


@log.define_vjp
def _log_vjp(cotangent: Expression, a: Expression) -> Gradients:
    slope, none = cotangent / a, cotangent * primitives.log(a)  # there is no gradient below 0
    return (by_sign(a, negative=none, zero=slope, positive=slope),)


@sqrt.define_vjp
def _sqrt_vjp(cotangent: Expression, a: Expression) -> Gradients:
    return through_sqrt(cotangent, primitives.sqrt(a), a)


@abs.define_vjp
def _abs_vjp(cotangent: Expression, a: Expression) -> Gradients:
    kink = between(0 * cotangent, -cotangent, cotangent)
    return (by_sign(a, negative=-cotangent, zero=kink, positive=cotangent),)


@where.define_vjp
def _where_vjp(cotangent: Expression, condition: Mask, a: Expression, b: Expression) -> Gradients:
    by_a, by_b = (masked(cotangent, mask) for mask in (condition, ~condition))
    return None, total(by_a, a.shape), total(by_b, b.shape)


@dropout.define_forms
def _dropout_forms(a: Expression, mask: Mask, *, p: Expression) -> Expression:
    return 0 * a if p.attribute == 1 else masked(a / (1 - p), mask)


@dropout.define_vjp
def _dropout_vjp(cotangent: Expression, a: Expression, mask: Mask, *, p: Expression) -> Gradients:
    return _dropout_forms(cotangent, mask, p=p), None
