"""Schedule-Free SGD and AdamW: the definitions, then the admitted forms, then the switches."""

from fractions import Fraction
from typing import Any

import numpy as np

from truestep.core.options import Options
from truestep.spec.arithmetic.expression import lift
from truestep.spec.arithmetic.primitives import by_sign
from truestep.spec.equations import (
    Dialect,
    Expression,
    RunningNumber,
    Update,
    Values,
    Variant,
    any_of,
    average,
    define_rule,
    equation,
    maximum,
    saved,
    sqrt,
)
from truestep.spec.optim.shared import COUNT


def schedule_free_sgd(
    p: Expression,
    g: Expression,
    state: Any,
    *,
    lr: float = 1.0,
    momentum: float = 0.9,
    weight_decay: float = 0.0,
    warmup_steps: int = 0,
    r: float = 0.0,
    weight_lr_power: float = 2.0,
) -> Update:
    """Schedule-Free SGD (Defazio and others, 2024). β is `momentum`.

        ηₜ = η·min(1, t/warmup_steps)
        cₜ = wₜ/Σw, where wₜ = tʳ·(the greatest ηₜ yet)^weight_lr_power
        z ← z − ηₜ(g + λy), from the first p
        x ← (1 − cₜ)x + cₜz
        y = (1 − β)z + βx

    The gradient is taken at y, which the parameter holds, and x follows from y and z. cortex_rust
    holds x instead, and takes cₜ = 1/(t + 1).
    """
    t, beta = state.step, momentum
    rate = lr * t / warmup_steps if t < warmup_steps else lr
    c, sums = averaging_weight(state, rate, r, weight_lr_power)
    z = p if state.z is None else state.z
    x, y = x_and_y(p, z, beta)
    u = g + weight_decay * y if weight_decay else g
    new_z = z - rate * u
    return held(_between(x, new_z, c), new_z, beta, (y, z, c, rate, u)), {"z": new_z, **sums}


def schedule_free_adamw(
    p: Expression,
    g: Expression,
    state: Any,
    *,
    lr: float = 0.0025,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    warmup_steps: int = 0,
    r: float = 0.0,
    weight_lr_power: float = 2.0,
) -> Update:
    """Schedule-Free AdamW, from the same paper.

        v ← β₂v + (1 − β₂)g²

    Then Schedule-Free SGD's step with β = β₁, and with g/(√(v/(1 − β₂ᵗ)) + ε) for g.
    """
    v = average(state.exp_avg_sq, g * g, betas[1])
    new, others = schedule_free_sgd(
        p,
        g / (sqrt(v / (1 - betas[1] ** state.step)) + eps),
        state,
        lr=lr,
        momentum=betas[0],
        weight_decay=weight_decay,
        warmup_steps=warmup_steps,
        r=r,
        weight_lr_power=weight_lr_power,
    )
    return new, {**others, "exp_avg_sq": v}


@equation
def averaging_weight(state: Any, rate: Any, r: Any, power: Any) -> Any:
    """cₜ, and the running numbers after this step."""
    greatest = maximum(state.lr_max, rate)
    weight = lift(state.step) ** r * greatest**power if r else greatest**power
    total = state.weight_sum + weight
    share = by_sign(total, negative=0, zero=0, positive=weight / total)
    return share, {"weight_sum": total, "lr_max": greatest}


@equation
def x_and_y(p: Any, z: Any, beta: Any) -> Any:
    return _to_x(p, z, beta), p


@equation
def held(new_x: Any, new_z: Any, beta: Any, on_the_way: Any) -> Any:
    """What the parameter holds after the step."""
    return _to_y(new_x, new_z, beta)


@held.best_form
def _in_place(new_x: Any, new_z: Any, beta: Any, on_the_way: Any) -> Any:
    """The new y straight from the old, with no x."""
    y, z, c, rate, u = on_the_way
    return _between(y, z, c) + rate * (beta * (1 - c) - 1) * u


def _between(start: Expression, end: Expression, weight: Any) -> Expression:
    """(1 − weight)·start + weight·end, as an interpolation from either side."""
    return any_of(start + weight * (end - start), end + (1 - weight) * (start - end))


def _to_y(x: Expression, z: Expression, beta: Any) -> Expression:
    return _between(x, z, 1 - beta)


def _to_x(y: Expression, z: Expression, beta: Any) -> Expression:
    return any_of(_between(y, z, 1 - 1 / beta), (y - (1 - beta) * z) / beta)


def _beta(options: Options) -> Any:
    return options["betas"][0] if "betas" in options else options["momentum"]


def _from_x(usual: Any, x: Expression, z: Expression, beta: Any) -> Any:
    """The parameter may go to y for the gradient, and come back from there."""
    y = saved(_to_y(x, z, beta))
    return any_of(x, _to_x(y, z, beta)), y


def _weights(meaning: str, offset: int) -> Variant:
    return Variant(
        meaning,
        {averaging_weight: lambda usual, state, *_: (lift(Fraction(1, state.step + offset)), {})},
        state={"weight_sum": None, "lr_max": None},
    )


def _conflict(options: Options) -> str | None:
    name = "the first of betas" if "betas" in options else "momentum"
    return None if 0 < _beta(options) < 1 else f"{name} must be above 0 and below 1"


def _steady_rate(options: Options, steps_taken: int) -> float:
    return float(np.float32(options["lr"]))


_LEAVING_X = {held: lambda usual, new_x, *_: new_x}
_DECLARATION: dict[str, Any] = {
    "z": None,
    "weight_sum": RunningNumber(after=lambda x, t: t * _steady_rate(x, t) * _steady_rate(x, t)),
    "lr_max": RunningNumber(after=_steady_rate),
    "elementwise": True,
    "follows": "schedulefree",
    "options": {
        "warmup_steps": Values((4, 1, 2, 1000), whole=True),
        "r": Values((1.0, 0.5, 2.0)),
        "weight_lr_power": Values((1.0, 0.5, 3.0)),
    },
    "conflict": _conflict,
    "moves": {
        "eval": lambda y, state, **options: _to_x(y, state.z, _beta(options)),
        "train": lambda x, state, **options: _to_y(x, state.z, _beta(options)),
    },
    "switches": {
        "weights": {
            "rate": "the average is weighted by the rate",
            "uniform": _weights("the averaging weight is 1/t", 0),
            "with_start": _weights("the averaging weight is 1/(t+1)", 1),
        },
        "holds": {
            "y": "parameters hold y between steps",
            "x": Variant(
                "parameters hold x between steps",
                {x_and_y: _from_x, **_LEAVING_X},
                moves={
                    "idle": lambda x, state, **given: _from_x(None, x, state.z, _beta(given))[0]
                },
            ),
            "y_to_x": Variant(
                "a step is handed y and leaves x", _LEAVING_X, moves={}, reading_of="x"
            ),
        },
        "count": {"shared": COUNT["shared"], **COUNT},
    },
}

SCHEDULE_FREE_SGD = define_rule(
    **_DECLARATION,
    dialects={"cortex": Dialect({"weights": "with_start", "holds": "x"}, {"lr": 0.0025})},
)(schedule_free_sgd)

SCHEDULE_FREE_ADAMW = define_rule(**_DECLARATION, exp_avg_sq=0)(schedule_free_adamw)
