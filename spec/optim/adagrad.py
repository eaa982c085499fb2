"""Adagrad (Duchi, Hazan and Singer, 2011)."""

from functools import partial
from typing import Any

from truestep.core.options import RuleOptions
from truestep.spec.arithmetic.expression import Expression
from truestep.spec.arithmetic.primitives import by_sign, rsqrt, sqrt
from truestep.spec.optim.decay import with_decay
from truestep.spec.optim.rule import Buffer, Rule, Update


def descend(switches: Any, param: Expression, grad: Expression, state: Any, options: Any) -> Update:
    squares = state.sum + grad * grad
    rate = options.lr / (1 + (state.step - 1) * options.lr_decay)
    new = param - rate * over_root(grad, squares, options.eps, switches)
    if switches.zero_sum == "skip":
        new = by_sign(squares, negative=param, zero=param, positive=new)
    return new, {"sum": squares}


def over_root(value: Expression, square: Expression, eps: Expression, switches: Any) -> Expression:
    if switches.eps == "inside_root":
        return value * rsqrt(square + eps)
    return value / (sqrt(square) + eps)


def rule(options: RuleOptions, switches: Any) -> Rule:
    return Rule(
        options,
        {"sum": Buffer(initial="initial_accumulator_value", squared=True)},
        with_decay(partial(descend, switches), switches.decay),
        uses_step=lambda options: bool(options["lr_decay"]),
    )
