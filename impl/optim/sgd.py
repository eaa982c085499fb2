"""Stochastic gradient descent, with momentum."""

from typing import Never

from truestep.core.options import Option, Options
from truestep.impl.optim.arguments import Params
from truestep.impl.optim.first_order import FirstOrder
from truestep.impl.optim.optimizer import passed_on
from truestep.impl.optim.rule import (
    Buffers,
    Move,
    Rule,
    descend,
    descent_gradient,
    gradient_constants,
    options_of,
)
from truestep.impl.tracing import Constants, Scalar, State


def buffers(options: Options) -> Buffers:
    return {"momentum_buffer": None} if options["momentum"] else {}


def constants(options: Options, step: int) -> Constants:
    return {
        **gradient_constants(options),
        "lr": options["lr"],
        "momentum": options["momentum"] or None,
        "undamped": 1 - options["dampening"],
        "nesterov": options["nesterov"],
    }


def update(
    param: Scalar,
    grad: Scalar,
    state: State,
    *,
    sign: Scalar,
    weight_decay: Scalar | None,
    lr: Scalar,
    momentum: Scalar | None,
    undamped: Scalar,
    nesterov: bool,
) -> Move:
    grad = descent_gradient(param, grad, sign, weight_decay)
    if momentum is None:
        return descend(param, lr * grad)
    previous = state.get("momentum_buffer")
    velocity = grad if previous is None else momentum * previous + undamped * grad
    state["momentum_buffer"] = velocity
    return descend(param, lr * (grad + momentum * velocity if nesterov else velocity))


def _conflict(options: Options) -> str | None:
    if options["nesterov"] and (not options["momentum"] or options["dampening"]):
        return "nesterov needs a momentum above 0 and no dampening"
    return None


class SGD(FirstOrder):
    """g ← g + λp;  b ← μb + (1 − dampening)g;  p ← p − ηb, or p − η(g + μb) with `nesterov`.

    On its first use b is g, undamped. Without momentum, p ← p − ηg.
    """

    rule = "sgd"

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        *,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        maximize: bool = False,
        format: object = None,
        state_dtype: object = None,
        rounding: str = "nearest",
        seed: int = 0,
        **unknown: Never,
    ) -> None:
        super().__init__(**passed_on(locals()))

    _definition = Rule(
        options_of(rule, __init__, _conflict, dampening=Option("real", None, signed=True)),
        ("momentum_buffer",),
        buffers,
        constants,
        update,
    )
