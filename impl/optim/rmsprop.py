"""RMSprop, with momentum and centering."""

from itertools import compress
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
from truestep.impl.tracing import Constants, Scalar, State, excess, sqrt

_BUFFER_NAMES = ("square_avg", "grad_avg", "momentum_buffer")


def buffers(options: Options) -> Buffers:
    used = (True, options["centered"], options["momentum"] > 0)
    return dict.fromkeys(compress(_BUFFER_NAMES, used), 0.0)


def constants(options: Options, step: int) -> Constants:
    return {
        **gradient_constants(options),
        "lr": options["lr"],
        "alpha": options["alpha"],
        "gain": 1 - options["alpha"],
        "eps": options["eps"],
        "momentum": options["momentum"] or None,
        "centered": options["centered"],
    }


def update(
    param: Scalar,
    grad: Scalar,
    state: State,
    *,
    sign: Scalar,
    weight_decay: Scalar | None,
    lr: Scalar,
    alpha: Scalar,
    gain: Scalar,
    eps: Scalar,
    momentum: Scalar | None,
    centered: bool,
) -> Move:
    grad = descent_gradient(param, grad, sign, weight_decay)
    square = state["square_avg"] = alpha * state["square_avg"] + gain * grad * grad
    if centered:
        mean = state["grad_avg"] = alpha * state["grad_avg"] + gain * grad
        square = excess(square, mean * mean)
    direction = grad / (sqrt(square) + eps)
    if momentum is not None:
        direction = state["momentum_buffer"] = momentum * state["momentum_buffer"] + direction
    return descend(param, lr * direction)


class RMSprop(FirstOrder):
    """g ← g + λp;  v ← αv + (1 − α)g²;  b ← μb + g/(√v + ε);  p ← p − ηb.

    With `centered`, a ← αa + (1 − α)g, and v − a² stands in for v under the root. Rounding can take
    that below 0; it then counts as 0, where torch gives NaN.
    """

    rule = "rmsprop"

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        *,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        maximize: bool = False,
        format: object = None,
        state_dtype: object = None,
        rounding: str = "nearest",
        seed: int = 0,
        **unknown: Never,
    ) -> None:
        super().__init__(**passed_on(locals()))

    _definition = Rule(options_of(rule, __init__), _BUFFER_NAMES, buffers, constants, update)
