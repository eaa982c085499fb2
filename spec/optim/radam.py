"""RAdam."""

from typing import Any

from truestep.spec.equations import (
    Dialect,
    Expression,
    Update,
    Variant,
    average,
    define_rule,
    equation,
    sqrt,
    where,
)
from truestep.spec.optim.shared import COUNT, decayed, descent_gradient


def radam(
    p: Expression,
    g: Expression,
    state: Any,
    *,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    decoupled_weight_decay: bool = False,
    maximize: bool = False,
) -> Update:
    """Rectified Adam (Liu and others, 2020), with Adam's m, v, c₁ and c₂.

        g ← g + λp, or p ← p(1 − ηλ) if the decay is decoupled
        ρ∞ = 2/(1 − β₂) − 1, and ρ = ρ∞ − 2tβ₂ᵗ/c₂
        r = √[(ρ − 4)(ρ − 2)ρ∞/((ρ∞ − 4)(ρ∞ − 2)ρ)]
        p ← p − η·(m/c₁)·r·√c₂/(√v + ε) if ρ > 5, and else p ← p − η·m/c₁

    ε is added before the bias correction, unlike Adam's. optax adds it after.
    """
    if decoupled_weight_decay:
        p, weight_decay = decayed(p, lr, weight_decay), 0
    g = descent_gradient(p, g, weight_decay, maximize)
    m = average(state.exp_avg, g, betas[0])
    v = average(state.exp_avg_sq, g * g, betas[1])
    c1, c2 = (1 - each**state.step for each in betas)
    most = 2 / (1 - betas[1]) - 1
    rho = most - 2 * state.step * betas[1] ** state.step / c2
    r = sqrt((rho - 4) * (rho - 2) * most / ((most - 4) * (most - 2) * rho))
    new = where(rho > 5, p - lr * r / c1 * adapted(m, v, c2, eps), p - lr / c1 * m)
    return new, {"exp_avg": m, "exp_avg_sq": v}


@equation
def adapted(m: Any, v: Any, c2: Any, eps: Any) -> Any:
    return m * sqrt(c2) / (sqrt(v) + eps)


RADAM = define_rule(
    "exp_avg",
    "exp_avg_sq",
    elementwise=True,
    switches={
        "eps": {
            "before_correction": "ε is added before the bias correction",
            "after_correction": Variant(
                "ε is added after the bias correction",
                {adapted: lambda usual, m, v, c2, eps: m / (sqrt(v / c2) + eps)},
            ),
        },
        "count": COUNT,
    },
    dialects={"optax": Dialect({"eps": "after_correction", "count": "shared"})},
)(radam)
