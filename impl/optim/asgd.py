"""Averaged SGD."""

from typing import Never

from truestep.core.options import Options
from truestep.impl.optim.arguments import Params
from truestep.impl.optim.first_order import FirstOrder
from truestep.impl.optim.optimizer import passed_on
from truestep.impl.optim.rule import (
    Buffers,
    Move,
    Rule,
    descent_gradient,
    gradient_constants,
    options_of,
    shrink_and_descend,
)
from truestep.impl.tracing import Constants, Scalar, State

_BUFFER_NAMES = ("ax",)


def buffers(options: Options) -> Buffers:
    return dict.fromkeys(_BUFFER_NAMES, 0.0)


def advance(options: Options, step: int) -> dict[str, float]:
    lr = options["lr"]
    return {
        "eta": lr * (1 + options["lambd"] * lr * step) ** -options["alpha"],
        "mu": 1 / max(1, step - options["t0"]),
    }


def constants(options: Options, step: int) -> Constants:
    eta, mu = options["before"]["eta"], options["before"]["mu"]
    eta = options["lr"] if eta is None else eta
    return {
        **gradient_constants(options),
        "shrink": 1 - options["lambd"] * eta,
        "decay": options["lambd"] * eta,
        "eta": eta,
        "mu": None if mu == 1 else mu,
    }


def update(
    param: Scalar,
    grad: Scalar,
    state: State,
    *,
    sign: Scalar,
    weight_decay: Scalar | None,
    shrink: Scalar,
    decay: Scalar,
    eta: Scalar,
    mu: Scalar | None,
) -> Move:
    grad = descent_gradient(param, grad, sign, weight_decay)
    move = shrink_and_descend(param, eta * grad, shrink, decay)
    average = state["ax"]
    state["ax"] = move.result if mu is None else average + mu * (move.result - average)
    return move


class ASGD(FirstOrder):
    """g ← g + λp;  p ← p(1 − κe) − eg;  a ← a + w(p − a), where κ is `lambd` and a is `ax`.

    Then e ← η/(1 + κηt)^α and w ← 1/max(1, t − t₀), which each parameter keeps as the numbers `eta`
    and `mu`. They start as the first step's η and 1, so a later change of η acts one step late.
    """

    rule = "asgd"

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        *,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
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
        options_of(rule, __init__),
        _BUFFER_NAMES,
        buffers,
        constants,
        update,
        numbers={"eta": None, "mu": 1.0},
        advance=advance,
    )
