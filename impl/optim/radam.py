"""RAdam."""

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
    descent_gradient,
    options_of,
    root,
    shrink_and_descend,
)
from truestep.impl.tracing import Constants, Scalar, State, sqrt

_BUFFER_NAMES = ("exp_avg", "exp_avg_sq")


def buffers(options: Options) -> Buffers:
    return dict.fromkeys(_BUFFER_NAMES, 0.0)


def rectification(beta2: float, step: int) -> float | None:
    """r·√c₂, or None while the variance is too uncertain to divide by."""
    limit, correction = 2 / (1 - beta2) - 1, 1 - beta2**step
    length = limit - 2 * step * beta2**step / correction
    if length <= 5:
        return None
    ratio = (length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length)
    return root(ratio * correction)


def constants(options: Options, step: int) -> Constants:
    beta1, beta2 = options["betas"]
    factor = rectification(beta2, step)
    return {
        **decay_constants(options, options["decoupled_weight_decay"]),
        **average_constants(options["betas"]),
        "step_size": options["lr"] / (1 - beta1**step) * (factor or 1),
        "eps": options["eps"],
        "is_rectified": factor is not None,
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
    beta1: Scalar,
    gain1: Scalar,
    beta2: Scalar,
    gain2: Scalar,
    step_size: Scalar,
    eps: Scalar,
    is_rectified: bool,
) -> Move:
    grad = descent_gradient(param, grad, sign, weight_decay)
    mean = state["exp_avg"] = beta1 * state["exp_avg"] + gain1 * grad
    square = state["exp_avg_sq"] = beta2 * state["exp_avg_sq"] + gain2 * grad * grad
    direction = mean / (sqrt(square) + eps) if is_rectified else mean
    return shrink_and_descend(param, step_size * direction, shrink, decay)


class RAdam(FirstOrder):
    """Adam's m and v;  p ← p − η·r·(m/c₁)·√c₂/(√v + ε) if ρ > 5, and p ← p − η·m/c₁ until then.

    cᵢ is 1 − βᵢᵗ, ρ∞ is 2/(1 − β₂) − 1, ρ is ρ∞ − 2tβ₂ᵗ/c₂, and r² is
    (ρ − 4)(ρ − 2)ρ∞/((ρ∞ − 4)(ρ∞ − 2)ρ). The decay is g + λp, or p(1 − ηλ) if it is decoupled.
    """

    rule = "radam"

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
        maximize: bool = False,
        format: object = None,
        state_dtype: object = None,
        rounding: str = "nearest",
        seed: int = 0,
        **unknown: Never,
    ) -> None:
        super().__init__(**passed_on(locals()))

    _definition = Rule(options_of(rule, __init__), _BUFFER_NAMES, buffers, constants, update)
