"""Adamax."""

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
from truestep.impl.tracing import Constants, Scalar, State, absolute, maximum

_BUFFER_NAMES = ("exp_avg", "exp_inf")


def buffers(options: Options) -> Buffers:
    return dict.fromkeys(_BUFFER_NAMES, 0.0)


def constants(options: Options, step: int) -> Constants:
    beta1, beta2 = options["betas"]
    return {
        **gradient_constants(options),
        "beta1": beta1,
        "gain1": 1 - beta1,
        "beta2": beta2,
        "step_size": options["lr"] / (1 - beta1**step),
        "eps": options["eps"],
    }


def update(
    param: Scalar,
    grad: Scalar,
    state: State,
    *,
    sign: Scalar,
    weight_decay: Scalar | None,
    beta1: Scalar,
    gain1: Scalar,
    beta2: Scalar,
    step_size: Scalar,
    eps: Scalar,
) -> Move:
    grad = descent_gradient(param, grad, sign, weight_decay)
    mean = state["exp_avg"] = beta1 * state["exp_avg"] + gain1 * grad
    peak = state["exp_inf"] = maximum(beta2 * state["exp_inf"], absolute(grad) + eps)
    return descend(param, step_size * (mean / peak))


class Adamax(FirstOrder):
    """g ← g + λp;  Adam's m;  u ← max(β₂u, |g| + ε);  p ← p − η·m/((1 − β₁ᵗ)u)."""

    rule = "adamax"

    def __init__(
        self,
        params: Params,
        lr: float = 2e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        maximize: bool = False,
        format: object = None,
        state_dtype: object = None,
        rounding: str = "nearest",
        seed: int = 0,
        **unknown: Never,
    ) -> None:
        super().__init__(**passed_on(locals()))

    _definition = Rule(options_of(rule, __init__), _BUFFER_NAMES, buffers, constants, update)
