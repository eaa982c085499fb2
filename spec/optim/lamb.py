"""LAMB."""

from functools import partial
from typing import Any

from truestep.spec.equations import (
    Dialect,
    Expression,
    Update,
    Variant,
    average,
    define_rule,
    norm,
    saved,
    sqrt,
    where,
)
from truestep.spec.optim.shared import COUNT, with_decay


def lamb(
    p: Expression,
    g: Expression,
    state: Any,
    *,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-6,
    weight_decay: float = 0.0,
    maximize: bool = False,
) -> Update:
    """LAMB (You and others, 2020), with Adam's m, v, c₁ and c₂. The norms are of whole tensors.

        u = (m/c₁)/(√(v/c₂) + ε) + λp
        p ← p − η·u·‖p‖/‖u‖, where the ratio is 1 if either norm is 0

    Keras decays p first, and leaves the decay out of u.
    """
    g = -g if maximize else g
    m = average(state.exp_avg, g, betas[0])
    v = average(state.exp_avg_sq, g * g, betas[1])
    c1, c2 = (1 - each**state.step for each in betas)
    u = (m / c1) / (sqrt(v / c2) + eps)
    u = saved(u + weight_decay * p if weight_decay else u)
    size, length = norm(p), norm(u)
    ratio = where(size > 0, where(length > 0, size / length, 1), 1)
    return p - lr * ratio * u, {"exp_avg": m, "exp_avg_sq": v}


LAMB = define_rule(
    "exp_avg",
    "exp_avg_sq",
    follows="paper",
    switches={
        "decay": {
            "in_update": "the decay is a part of the update that is scaled",
            "decoupled": Variant(
                "the decay comes first, outside the scaled update",
                step=partial(with_decay, "decoupled"),
            ),
        },
        "count": COUNT,
    },
    dialects={
        "optax": Dialect({"count": "shared"}),
        "keras": Dialect({"decay": "decoupled", "count": "shared"}, {"eps": 1e-7}),
    },
)(lamb)
