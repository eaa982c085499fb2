"""LAMB."""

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
    descend,
    gradient_constants,
    options_of,
    root,
    with_decay,
)
from truestep.impl.tracing import Constants, Scalar, State, by_sign, sqrt, total

_BUFFER_NAMES = ("exp_avg", "exp_avg_sq")


def buffers(options: Options) -> Buffers:
    return dict.fromkeys(_BUFFER_NAMES, 0.0)


def constants(options: Options, step: int) -> Constants:
    beta1, beta2 = options["betas"]
    return {
        **gradient_constants(options),
        **average_constants(options["betas"]),
        "mean_scale": 1 / (1 - beta1**step),
        "root_scale": 1 / root(1 - beta2**step),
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
    beta1: Scalar,
    gain1: Scalar,
    beta2: Scalar,
    gain2: Scalar,
    mean_scale: Scalar,
    root_scale: Scalar,
    lr: Scalar,
    eps: Scalar,
) -> Move:
    grad = sign * grad
    mean = state["exp_avg"] = beta1 * state["exp_avg"] + gain1 * grad
    square = state["exp_avg_sq"] = beta2 * state["exp_avg_sq"] + gain2 * grad * grad
    adam = mean_scale * mean / (sqrt(square) * root_scale + eps)
    direction = with_decay(param, adam, weight_decay)
    size, length = sqrt(total(param * param)), sqrt(total(direction * direction))
    rate = by_sign(size, lr, lr, by_sign(length, lr, lr, lr * (size / length)))
    return descend(param, rate * direction)


class LAMB(FirstOrder):
    """Adam's m and v;  u = (m/c₁)/(√(v/c₂) + ε) + λp;  p ← p − η·(‖p‖/‖u‖)·u.

    cᵢ is 1 − βᵢᵗ. The norms are of one whole tensor, and their ratio is 1 if either of them is 0.
    """

    rule = "lamb"

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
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
        options_of(rule, __init__), _BUFFER_NAMES, buffers, constants, update, is_staged=True
    )
