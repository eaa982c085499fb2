"""AdEMAMix."""

from typing import Any

from truestep.spec.equations import (
    Dialect,
    Expression,
    Update,
    Values,
    any_of,
    average,
    define_rule,
    sqrt,
)
from truestep.spec.optim.shared import COUNT, decay_switch, decayed


def ademamix(
    p: Expression,
    g: Expression,
    state: Any,
    *,
    lr: float = 1e-3,
    betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
    alpha: float = 5.0,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    maximize: bool = False,
) -> Update:
    """AdEMAMix (Pagliardini, Ablin and Grangier, 2024), with Adam's m, v, c₁ and c₂.

        s ← β₃s + (1 − β₃)g, which has no bias correction
        p ← p(1 − ηλ) − η·(m/c₁ + αs)/(√(v/c₂) + ε)

    α and β₃ have no warm-up here: give each step the values that its schedule has.
    """
    g = -g if maximize else g
    m = average(state.exp_avg, g, betas[0])
    v = average(state.exp_avg_sq, g * g, betas[1])
    s = average(state.exp_avg_slow, g, betas[2])
    fast, slow = m / (1 - betas[0] ** state.step), alpha * s
    divisor, p = sqrt(v / (1 - betas[1] ** state.step)) + eps, decayed(p, lr, weight_decay)
    new = any_of(p - lr * (fast + slow) / divisor, p - lr * fast / divisor - lr * slow / divisor)
    return new, {"exp_avg": m, "exp_avg_slow": s, "exp_avg_sq": v}


ADEMAMIX = define_rule(
    "exp_avg",
    "exp_avg_slow",
    "exp_avg_sq",
    elementwise=True,
    follows="paper",
    options={"alpha": Values((3.0, 0.3))},
    switches={"decay": decay_switch("decoupled"), "count": COUNT},
    dialects={"optax": Dialect({"count": "shared"})},
)(ademamix)
