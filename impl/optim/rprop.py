"""Rprop."""

from typing import Never

from truestep.core.options import Options
from truestep.impl.optim.arguments import Params
from truestep.impl.optim.first_order import FirstOrder
from truestep.impl.optim.optimizer import passed_on
from truestep.impl.optim.rule import Buffers, Move, Rule, descend, options_of
from truestep.impl.tracing import Constants, Scalar, State, by_sign, maximum, minimum

_BUFFER_NAMES = ("prev", "step_size")


def conflict(options: Options) -> str | None:
    (down, up), (least, most) = options["etas"], options["step_sizes"]
    if not 0 < down < 1 < up:
        return "etas must have a first between 0 and 1, and a second above 1"
    return "the first of step_sizes must be at most the second" if least > most else None


def buffers(options: Options) -> Buffers:
    return {"prev": 0.0, "step_size": None}


def constants(options: Options, step: int) -> Constants:
    (down, up), (least, most) = options["etas"], options["step_sizes"]
    return {
        "sign": -1.0 if options["maximize"] else 1.0,
        "lr": options["lr"],
        "down": down,
        "up": up,
        "least": least,
        "most": most,
        "zero": 0.0,
    }


def update(
    param: Scalar,
    grad: Scalar,
    state: State,
    *,
    sign: Scalar,
    lr: Scalar,
    down: Scalar,
    up: Scalar,
    least: Scalar,
    most: Scalar,
    zero: Scalar,
) -> Move:
    grad, previous, size = sign * grad, state["prev"], state.get("step_size", lr)
    agreement = by_sign(grad, -previous, zero, previous)  # their product could underflow
    size = by_sign(agreement, down * size, size, up * size)
    size = state["step_size"] = minimum(maximum(size, least), most)
    grad = state["prev"] = by_sign(agreement, zero, grad, grad)
    return descend(param, by_sign(grad, -size, zero, size))


class Rprop(FirstOrder):
    """Δ ← Δ·etas[1] where g kept its sign and Δ·etas[0] where it flipped;  p ← p − Δ·sign(g).

    Δ starts as the first step's η, and is always clamped to `step_sizes`. A gradient that flipped
    counts as 0, both in this step and as the next one's `prev`.
    """

    rule = "rprop"

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        *,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50.0),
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
