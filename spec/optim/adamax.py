"""Adamax."""

from typing import Any

from truestep.spec.equations import (
    Dialect,
    Expression,
    Update,
    Variant,
    average,
    define_rule,
    equation,
    maximum,
)
from truestep.spec.optim.shared import COUNT, decay_switch, descent_gradient


def adamax(
    p: Expression,
    g: Expression,
    state: Any,
    *,
    lr: float = 2e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    maximize: bool = False,
) -> Update:
    """Adam with the maximum norm (Kingma and Ba, 2015).

        g ← g + λp
        m ← β₁m + (1 − β₁)g
        u ← max(β₂u, |g| + ε)
        p ← p − η·m/((1 − β₁ᵗ)·u)

    Keras keeps ε out of u and adds it to the divisor, and decouples the decay.
    """
    g = descent_gradient(p, g, weight_decay, maximize)
    m = average(state.exp_avg, g, betas[0])
    u, divisor = peak(betas[1] * state.exp_inf, abs(g), eps)
    return p - lr * m / ((1 - betas[0] ** state.step) * divisor), {"exp_avg": m, "exp_inf": u}


@equation
def peak(faded: Any, size: Any, eps: Any) -> Any:
    """The new u, and what divides the step."""
    u = maximum(faded, size + eps)
    return u, u


def _eps_in_divisor(usual: Any, faded: Any, size: Any, eps: Any) -> Any:
    u = maximum(faded, size)
    return u, u + eps


ADAMAX = define_rule(
    "exp_avg",
    "exp_inf",
    elementwise=True,
    switches={
        "eps": {
            "inside_maximum": "ε is added to |g|, inside the maximum",
            "after_maximum": Variant("ε is added after the maximum", {peak: _eps_in_divisor}),
        },
        "decay": decay_switch("coupled"),
        "count": COUNT,
    },
    dialects={
        "optax": Dialect({"count": "shared"}),
        "keras": Dialect(
            {"eps": "after_maximum", "decay": "decoupled", "count": "shared"},
            {"lr": 1e-3, "eps": 1e-7},
        ),
    },
)(adamax)
