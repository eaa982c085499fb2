"""Muon: the definition, then the admitted forms, then the switches and the dialects."""

from fractions import Fraction
from typing import Any

from truestep.spec.arithmetic.expression import lift
from truestep.spec.equations import (
    Dialect,
    Expression,
    Update,
    Values,
    Variant,
    any_of,
    average,
    computed_in,
    define_rule,
    equation,
    maximum,
    norm,
    saved,
    sqrt,
)
from truestep.spec.optim.shared import COUNT, at_most_one, decay_switch, decayed


def muon(
    p: Expression,
    g: Expression,
    state: Any,
    *,
    lr: float = 1e-3,
    weight_decay: float = 0.1,
    momentum: float = 0.95,
    nesterov: bool = True,
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
    eps: float = 1e-7,
    ns_steps: int = 5,
    adjust_lr_fn: str | None = None,
) -> Update:
    """Muon (Jordan and others, 2024), for a matrix of r rows and k columns.

        B ← μB + (1 − μ)g
        D = μB + (1 − μ)g with Nesterov's momentum, and else B
        X = D/max(‖D‖, ε), transposed if r > k
        `ns_steps` times: A = XXᵀ, and X ← aX + (bA + cA²)X
        p ← p(1 − ηλ) − η·s·X, transposed back

    s is √max(1, r/k), or with "match_rms_adamw" 0.2·√max(r, k). The truth is this polynomial, and
    not the polar factor, which five passes miss by up to 32%. torch works X out in bfloat16.
    """
    rows, columns = p.shape
    buffer = gathered(state.momentum_buffer, g, momentum)
    d = direction(buffer, g, momentum, nesterov, state)
    x = d / length(norm(d), eps)
    x, (a, b, c) = x.T if rows > columns else x, ns_coefficients
    for _ in range(ns_steps):
        x = saved(x)
        gram = saved(x @ x.T)
        x = a * x + (b * gram + c * (gram @ gram)) @ x
    update = precision(scale(rows, columns, adjust_lr_fn) * (x.T if rows > columns else x))
    return decayed(p, lr, weight_decay) - lr * update, {"momentum_buffer": buffer}


@equation
def gathered(buffer: Any, g: Any, momentum: Any) -> Any:
    return average(buffer, g, momentum)


@equation
def direction(buffer: Any, g: Any, momentum: Any, nesterov: bool, state: Any) -> Any:
    ahead = any_of(average(buffer, g, momentum), g + momentum * (buffer - g))
    return ahead if nesterov else buffer


@equation
def length(size: Any, eps: Any) -> Any:
    return maximum(size, eps)


@equation
def scale(rows: int, columns: int, adjust: str | None) -> Any:
    if adjust == "match_rms_adamw":
        return sqrt(max(rows, columns)) / 5
    return sqrt(Fraction(rows, columns)) if rows > columns > 0 else lift(1)


@equation
def precision(update: Any) -> Any:
    return computed_in(update, "bfloat16")


def _summed(usual: Any, buffer: Any, g: Any, momentum: Any) -> Expression:
    """Keras adds the change to the buffer."""
    return any_of(momentum * buffer + g, buffer + g - (1 - momentum) * buffer)


def _corrected(usual: Any, buffer: Any, g: Any, momentum: Any, nesterov: bool, state: Any) -> Any:
    now, ahead = (1 - momentum**t for t in (state.step, state.step + 1))
    return momentum * buffer / ahead + (1 - momentum) * g / now if nesterov else buffer / now


_OTHERS = {"eps": "added", "iteration": "storage", "count": "shared"}

MUON = define_rule(
    "momentum_buffer",
    options={
        "momentum": Values((0.625, 0.9, 0.99)),
        # One pass of a gentle polynomial has a sharp bound. Five of the usual one have none.
        "ns_coefficients": Values(((1.5, -0.75, 0.375), (2.0, -1.5, 0.5), (1.5, -0.5, 0.0))),
        "ns_steps": Values((1, 2), whole=True),
        "adjust_lr_fn": Values(("original", "match_rms_adamw")),
    },
    conflict=at_most_one("momentum"),
    switches={
        "buffer": {
            "average": "the buffer is a moving average",
            "sum": Variant(
                "the buffer is a sum",
                {
                    gathered: _summed,
                    direction: lambda usual, buffer, g, momentum, nesterov, state: (
                        g + momentum * buffer if nesterov else buffer
                    ),
                },
            ),
            "corrected": Variant("the momentum has a bias correction", {direction: _corrected}),
        },
        "eps": {
            "floor": "ε is a floor under the norm",
            "added": Variant("ε is added to the norm", {length: lambda usual, x, eps: x + eps}),
        },
        "scale": {
            "tall": "a tall matrix takes a longer step",
            "wide": Variant(
                "a wide matrix takes a longer step",
                {scale: lambda usual, rows, columns, adjust: usual(columns, rows, adjust)},
            ),
        },
        "iteration": {
            "bfloat16": "the iteration may be in bfloat16",
            "storage": Variant(
                "the iteration is in the parameter's dtype",
                {precision: lambda usual, update: update},
                is_rare=True,
            ),
        },
        "decay": decay_switch("decoupled"),
        "count": COUNT,
    },
    dialects={
        "jordan": Dialect({"eps": "added"}, {"lr": 0.02, "weight_decay": 0.0}),
        "moonshot": Dialect({"eps": "added", "buffer": "sum"}, {"adjust_lr_fn": "match_rms_adamw"}),
        "optax": Dialect(
            {**_OTHERS, "buffer": "corrected", "scale": "wide"}, {"eps": 1e-8, "weight_decay": 0.0}
        ),
        "keras": Dialect(
            {**_OTHERS, "buffer": "sum"}, {"weight_decay": 0.004, "adjust_lr_fn": "match_rms_adamw"}
        ),
    },
)(muon)
