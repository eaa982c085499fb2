"""NAdam."""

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


def momentum(options: Options, step: int) -> float:
    pace = options["momentum_decay"]
    base = type(pace)(24) / 25  # 0.96, to the precision of the options
    return options["betas"][0] * (1 - base ** (step * pace) / 2)  # type: ignore[no-any-return]


def advance(options: Options, step: int) -> dict[str, float]:
    return {"mu_product": options["mu_product"] * momentum(options, step)}


def constants(options: Options, step: int) -> Constants:
    beta2, product = options["betas"][1], options["mu_product"]
    now, ahead = momentum(options, step), momentum(options, step + 1)
    return {
        **decay_constants(options, options["decoupled_weight_decay"]),
        **average_constants(options["betas"]),
        "lr": options["lr"],
        "grad_share": (1 - now) / (1 - product),
        "mean_share": ahead / (1 - product * ahead),
        "root_scale": 1 / root(1 - beta2**step),
        "eps": options["eps"],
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
    lr: Scalar,
    grad_share: Scalar,
    mean_share: Scalar,
    root_scale: Scalar,
    eps: Scalar,
) -> Move:
    grad = descent_gradient(param, grad, sign, weight_decay)
    mean = state["exp_avg"] = beta1 * state["exp_avg"] + gain1 * grad
    square = state["exp_avg_sq"] = beta2 * state["exp_avg_sq"] + gain2 * grad * grad
    amount = lr * ((grad_share * grad + mean_share * mean) / (sqrt(square) * root_scale + eps))
    return shrink_and_descend(param, amount, shrink, decay)


class NAdam(FirstOrder):
    """Adam's m and v;  p ← p − η·[(1 − μₜ)g/(1 − Π) + μₜ₊₁m/(1 − Πμₜ₊₁)]/(√(v/(1 − β₂ᵗ)) + ε).

    μₜ is β₁(1 − ½·0.96^(t·momentum_decay)). Π is the product of them so far, which each parameter
    keeps as the number `mu_product`. The decay is g + λp, or p(1 − ηλ) if it is decoupled.
    """

    rule = "nadam"

    def __init__(
        self,
        params: Params,
        lr: float = 2e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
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
        numbers={"mu_product": 1.0},
        advance=advance,
    )
