"""AdEMAMix."""

from typing import Never

from truestep.core.options import Options
from truestep.impl.optim.arguments import Params
from truestep.impl.optim.first_order import FirstOrder
from truestep.impl.optim.optimizer import passed_on
from truestep.impl.optim.rule import (
    Buffers,
    Move,
    Rule,
    average_constants,
    decay_constants,
    options_of,
    root,
    shrink_and_descend,
)
from truestep.impl.tracing import Constants, Scalar, State, sqrt

_BUFFER_NAMES = ("exp_avg", "exp_avg_slow", "exp_avg_sq")


def buffers(options: Options) -> Buffers:
    return dict.fromkeys(_BUFFER_NAMES, 0.0)


def constants(options: Options, step: int) -> Constants:
    beta1, beta2, _ = options["betas"]
    return {
        **decay_constants(options),
        **average_constants(options["betas"]),
        "mean_scale": 1 / (1 - beta1**step),
        "root_scale": 1 / root(1 - beta2**step),
        "alpha": options["alpha"],
        "lr": options["lr"],
        "eps": options["eps"],
    }


def update(
    param: Scalar,
    grad: Scalar,
    state: State,
    *,
    sign: Scalar,
    weight_decay: None,
    shrink: Scalar,
    decay: Scalar,
    beta1: Scalar,
    gain1: Scalar,
    beta2: Scalar,
    gain2: Scalar,
    beta3: Scalar,
    gain3: Scalar,
    mean_scale: Scalar,
    root_scale: Scalar,
    alpha: Scalar,
    lr: Scalar,
    eps: Scalar,
) -> Move:
    grad = sign * grad
    mean = state["exp_avg"] = beta1 * state["exp_avg"] + gain1 * grad
    slow = state["exp_avg_slow"] = beta3 * state["exp_avg_slow"] + gain3 * grad
    square = state["exp_avg_sq"] = beta2 * state["exp_avg_sq"] + gain2 * grad * grad
    amount = lr * ((mean_scale * mean + alpha * slow) / (sqrt(square) * root_scale + eps))
    return shrink_and_descend(param, amount, shrink, decay)


class AdEMAMix(FirstOrder):
    """Adam's m and v;  s ← β₃s + (1 − β₃)g;  p ← p(1 − ηλ) − η·(m/c₁ + αs)/(√(v/c₂) + ε).

    cᵢ is 1 − βᵢᵗ. The slow average s has no such correction.
    """

    rule = "ademamix"

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        *,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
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
