"""Adadelta."""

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

_BUFFER_NAMES = ("square_avg", "acc_delta")


def conflict(options: Options) -> str | None:
    return "rho must be at most 1" if options["rho"] > 1 else None


def buffers(options: Options) -> Buffers:
    return dict.fromkeys(_BUFFER_NAMES, 0.0)


def constants(options: Options, step: int) -> Constants:
    return {
        **gradient_constants(options),
        "rho": options["rho"],
        "gain": 1 - options["rho"],
        "lr": options["lr"],
        "eps": options["eps"],
    }


def update(
    param: Scalar,
    grad: Scalar,
    state: State,
    *,
    sign: Scalar,
    weight_decay: Scalar | None,
    rho: Scalar,
    gain: Scalar,
    lr: Scalar,
    eps: Scalar,
) -> Move:
    grad = descent_gradient(param, grad, sign, weight_decay)
    square = state["square_avg"] = rho * state["square_avg"] + gain * grad * grad
    delta = grad * sqrt((state["acc_delta"] + eps) / (square + eps))
    state["acc_delta"] = rho * state["acc_delta"] + gain * delta * delta
    return descend(param, lr * delta)


class Adadelta(FirstOrder):
    """g ← g + λp;  v ← ρv + (1 − ρ)g²;  d = g·√(u + ε)/√(v + ε);  p ← p − ηd.

    Then u ← ρu + (1 − ρ)d².
    """

    rule = "adadelta"

    def __init__(
        self,
        params: Params,
        lr: float = 1.0,
        *,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        maximize: bool = False,
        format: object = None,
        state_dtype: object = None,
        rounding: str = "nearest",
        seed: int = 0,
        **unknown: Never,
    ) -> None:
        super().__init__(**passed_on(locals()))

    _definition = Rule(
        options_of(rule, __init__, conflict), _BUFFER_NAMES, buffers, constants, update
    )
