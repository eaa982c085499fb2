"""Muon."""

from typing import Never

from truestep.core.errors import UsageError
from truestep.core.options import Option, Options
from truestep.impl.optim.arguments import Params
from truestep.impl.optim.first_order import FirstOrder
from truestep.impl.optim.optimizer import passed_on
from truestep.impl.optim.rule import Buffers, Move, Rule, options_of, root, shrink_and_descend
from truestep.impl.tracing import (
    Constants,
    Count,
    Scalar,
    State,
    gram,
    maximum,
    product,
    sqrt,
    total,
)

_BUFFER_NAMES = ("momentum_buffer",)


def conflict(options: Options) -> str | None:
    return "momentum must be at most 1" if options["momentum"] > 1 else None


def buffers(options: Options) -> Buffers:
    return dict.fromkeys(_BUFFER_NAMES, 0.0)


def constants(options: Options, step: int) -> Constants:
    (rows, columns), lr = options["shape"], options["lr"]
    one, decay = type(lr)(1), lr * options["weight_decay"]
    if options["adjust_lr_fn"] == "match_rms_adamw":
        scale = root(one * max(rows, columns)) / 5
    else:
        scale = root(max(one, rows / (columns or one)))
    return {
        "shrink": 1 - decay,
        "decay": decay,
        "momentum": options["momentum"],
        "gain": 1 - options["momentum"],
        "rate": lr * scale,
        "eps": options["eps"],
        **dict(zip("abc", options["ns_coefficients"], strict=True)),
        "iterations": Count(options["ns_steps"]),
        "nesterov": options["nesterov"],
        "is_tall": rows > columns,
    }


def update(
    param: Scalar,
    grad: Scalar,
    state: State,
    *,
    shrink: Scalar,
    decay: Scalar,
    momentum: Scalar,
    gain: Scalar,
    rate: Scalar,
    eps: Scalar,
    a: Scalar,
    b: Scalar,
    c: Scalar,
    iterations: int,
    nesterov: bool,
    is_tall: bool,
) -> Move:
    mean = state["momentum_buffer"] = momentum * state["momentum_buffer"] + gain * grad
    direction = gain * grad + momentum * mean if nesterov else mean
    x = direction / maximum(sqrt(total(direction * direction)), eps)
    for _ in range(iterations):
        square = gram(x, of_columns=is_tall)  # the smaller of the two
        factor = b * square + c * gram(square, of_columns=True)  # A is symmetric, so this is A²
        x = a * x + (product(x, factor) if is_tall else product(factor, x))
    return shrink_and_descend(param, rate * x, shrink, decay)


class Muon(FirstOrder):
    """B ← μB + (1 − μ)g;  D = (1 − μ)g + μB, or B without `nesterov`;  p ← p(1 − ηλ) − η·s·X.

    X starts as D/max(‖D‖, ε), and `ns_steps` times becomes aX + (bA + cA²)X, with A = XXᵀ. For r
    rows and k columns, s is √max(1, r/k), or 0.2√max(r, k) with "match_rms_adamw". Every parameter
    must be a matrix.
    """

    rule = "muon"

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        *,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        format: object = None,
        state_dtype: object = None,
        rounding: str = "nearest",
        seed: int = 0,
        **unknown: Never,
    ) -> None:
        super().__init__(**passed_on(locals()))
        for slot in self._slots:
            if len(slot.shape) != 2:
                raise UsageError(
                    f"muon steps only matrices, but parameter {slot.index} has shape {slot.shape}; "
                    "give that one to another optimizer, such as AdamW"
                )

    _definition = Rule(
        options_of(
            rule,
            __init__,
            conflict,
            ns_steps=Option("count", None),
            adjust_lr_fn=Option("choice", None, choices=(None, "original", "match_rms_adamw")),
        ),
        _BUFFER_NAMES,
        buffers,
        constants,
        update,
        is_staged=True,
    )
