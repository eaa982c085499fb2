"""Lion."""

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
    shrink_and_descend,
)
from truestep.impl.tracing import Constants, Scalar, State, by_sign

_BUFFER_NAMES = ("exp_avg",)


def buffers(options: Options) -> Buffers:
    return dict.fromkeys(_BUFFER_NAMES, 0.0)


def constants(options: Options, step: int) -> Constants:
    return {**decay_constants(options), **average_constants(options["betas"]), "lr": options["lr"]}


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
    lr: Scalar,
) -> Move:
    grad, mean = sign * grad, state["exp_avg"]
    blend = beta1 * mean + gain1 * grad
    state["exp_avg"] = beta2 * mean + gain2 * grad
    return shrink_and_descend(param, by_sign(blend, -lr, blend, lr), shrink, decay)


class Lion(FirstOrder):
    """p ← p(1 − ηλ) − η·sign(β₁m + (1 − β₁)g);  m ← β₂m + (1 − β₂)g."""

    rule = "lion"

    def __init__(
        self,
        params: Params,
        lr: float = 1e-4,
        *,
        betas: tuple[float, float] = (0.9, 0.99),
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
