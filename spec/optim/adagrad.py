"""Adagrad (Duchi, Hazan and Singer, 2011)."""

from typing import Any

from truestep.core import options as declared
from truestep.spec.arithmetic.expression import Expression
from truestep.spec.arithmetic.primitives import sqrt
from truestep.spec.optim.rule import Buffer, Rule, Update, with_decay


def update(param: Expression, grad: Expression, state: Any, options: Any) -> Update:
    grad = with_decay(grad, param, options)
    squares = state.sum + grad * grad
    rate = options.lr / (1 + (state.step - 1) * options.lr_decay)
    return param - rate * grad / (sqrt(squares) + options.eps), {"sum": squares}


ADAGRAD = Rule(
    declared.ADAGRAD,
    {"sum": Buffer(initial="initial_accumulator_value", squared=True)},
    update,
    uses_step=lambda options: bool(options["lr_decay"]),
)
