"""Adam and AdamW, which differ only in their weight decay."""

from functools import partial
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
from truestep.impl.tracing import Constants, Scalar, State, maximum, sqrt

_BUFFER_NAMES = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")


def buffers(options: Options) -> Buffers:
    moments = {"exp_avg": 0.0, "exp_avg_sq": 0.0}
    return {**moments, "max_exp_avg_sq": 0.0} if options["amsgrad"] else moments


def constants(options: Options, step: int, is_decoupled: bool = False) -> Constants:
    beta1, beta2 = options["betas"]
    return {
        **decay_constants(options, is_decoupled),
        **average_constants(options["betas"]),
        "step_size": options["lr"] / (1 - beta1**step),
        "root_scale": 1 / root(1 - beta2**step),
        "eps": options["eps"],
        "amsgrad": options["amsgrad"],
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
    root_scale: Scalar,
    eps: Scalar,
    amsgrad: bool,
) -> Move:
    grad = descent_gradient(param, grad, sign, weight_decay)
    mean = state["exp_avg"] = beta1 * state["exp_avg"] + gain1 * grad
    square = state["exp_avg_sq"] = beta2 * state["exp_avg_sq"] + gain2 * grad * grad
    if amsgrad:
        square = state["max_exp_avg_sq"] = maximum(state["max_exp_avg_sq"], square)
    amount = step_size * (mean / (sqrt(square) * root_scale + eps))
    return shrink_and_descend(param, amount, shrink, decay)


class Adam(FirstOrder):
    """g ← g + λp;  m ← β₁m + (1 − β₁)g;  v ← β₂v + (1 − β₂)g²;  p ← p − (η/c₁)·m/(√v/√c₂ + ε).

    cᵢ is 1 − βᵢᵗ. With `amsgrad`, the running maximum of the uncorrected v stands in for v.
    """

    rule = "adam"

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        maximize: bool = False,
        format: object = None,
        state_dtype: object = None,
        rounding: str = "nearest",
        seed: int = 0,
        **unknown: Never,
    ) -> None:
        super().__init__(**passed_on(locals()))

    _definition = Rule(options_of(rule, __init__), _BUFFER_NAMES, buffers, constants, update)


class AdamW(FirstOrder):
    """p ← p(1 − ηλ), then Adam's step on the gradient as given."""

    rule = "adamw"

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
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
        partial(constants, is_decoupled=True),
        update,
    )
