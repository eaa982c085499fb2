"""What Kahan's compensation and stochastic rounding need of a rule: its step as a change."""

from dataclasses import replace
from functools import cache
from typing import Any

from truestep.spec.arithmetic.expression import Expression
from truestep.spec.arithmetic.forms import any_of
from truestep.spec.optim.rule import Buffer, Rule, Update

COMPENSATION = "compensation"


@cache
def compensated(rule: Rule) -> Rule:
    """With one more buffer, for what the stored parameter lacks. Exactly, nothing is lacking."""

    def update(param: Expression, grad: Expression, state: Any, options: Any) -> Update:
        new, buffers = rule.update(param, grad, state, options)
        return new, {**buffers, COMPENSATION: state.compensation}

    return replace(rule, buffers={**rule.buffers, COMPENSATION: Buffer()}, update=update)


def change(new: Expression, param: Expression) -> Expression:
    """`new` − `param`, with the parameter struck from the sum where it is a term of it."""
    rest = _without(new, param)
    return new - param if rest is None else rest


def _without(node: Expression, param: Expression) -> Expression | None:
    if node.primitive == "any_of":
        return any_of(*(change(each, param) for each in node.arguments))
    if node.primitive != "add":
        return None
    left, right = node.arguments
    if left.primitive == "variable" and left.attribute == param.attribute:
        return right
    rest = _without(left, param)
    return None if rest is None else rest + right
