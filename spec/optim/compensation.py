"""What Kahan's compensation and stochastic rounding need of a rule: its step as a change."""

from dataclasses import replace
from functools import cache
from typing import Any

from truestep.spec.arithmetic.expression import Expression
from truestep.spec.arithmetic.forms import any_of
from truestep.spec.optim.parts import Buffer, Update
from truestep.spec.optim.rule import Rule

COMPENSATION = "compensation"


@cache
def compensated(rule: Rule) -> Rule:
    """With one more buffer, for what the stored parameter lacks. Exactly, nothing is lacking."""

    def update(param: Expression, grad: Expression, state: Any, **options: Any) -> Update:
        new, buffers = rule.update(param, grad, state, **options)
        return new, {**buffers, COMPENSATION: state.compensation}

    return replace(rule, buffers={**rule.buffers, COMPENSATION: Buffer()}, update=update)


def change(new: Expression, param: Expression) -> Expression:
    """`new` − `param`, with the parameter struck from the sum where it is a term of it."""
    rest = _without(new, param)
    return new - param if rest is None else rest


def _without(node: Expression, param: Expression) -> Expression | None:
    if node.primitive == "any_of":
        return any_of(*(change(each, param) for each in node.arguments))
    if node.primitive == "multiply":  # p·(1 + x) has the terms p and p·x
        pairs = (node.arguments, node.arguments[::-1])
        return next(
            (x * y.arguments[1] for x, y in pairs if _is(x, param) and _adds_to_one(y)), None
        )
    if node.primitive != "add":
        return None
    left, right = node.arguments
    if _is(left, param):
        return right
    rest = _without(left, param)
    return None if rest is None else rest + right


def _is(node: Expression, param: Expression) -> bool:
    return node.primitive == "variable" and bool(node.attribute == param.attribute)


def _adds_to_one(node: Expression) -> bool:
    if node.primitive != "add":
        return False
    first = node.arguments[0]
    return first.primitive == "constant" and bool(first.attribute == 1)
