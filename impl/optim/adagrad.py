"""Adagrad."""

from typing import Never

from truestep.core.options import Options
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
from truestep.impl.tracing import Constants, Scalar, State, sqrt


def buffers(options: Options) -> Buffers:
    return {"sum": options["initial_accumulator_value"]}


def constants(options: Options, step: int) -> Constants:
    return {
        **gradient_constants(options),
        "rate": options["lr"] / (1 + (step - 1) * options["lr_decay"]),
        "eps": options["eps"],
    }


def update(
    param: Scalar,
    grad: Scalar,
    state: State,
    *,
    sign: Scalar,
    weight_decay: Scalar | None,
    rate: Scalar,
    eps: Scalar,
) -> Move:
    grad = descent_gradient(param, grad, sign, weight_decay)
    state["sum"] = state["sum"] + grad * grad
    return descend(param, rate * (grad / (sqrt(state["sum"]) + eps)))


class Adagrad(FirstOrder):
    """g ← g + λp;  s ← s + g²;  p ← p − η/(1 + (t − 1)·lr_decay) · g/(√s + ε).

    s starts at `initial_accumulator_value`.
    """

    rule = "adagrad"

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        *,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        maximize: bool = False,
        format: object = None,
        state_dtype: object = None,
        rounding: str = "nearest",
        seed: int = 0,
        **unknown: Never,
    ) -> None:
        super().__init__(**passed_on(locals()))

    _definition = Rule(options_of(rule, __init__), ("sum",), buffers, constants, update)
