"""Adadelta."""

from typing import Any

from truestep.spec.equations import (
    Dialect,
    Expression,
    Update,
    Values,
    any_of,
    average,
    define_rule,
    rsqrt,
    sqrt,
)
from truestep.spec.optim.shared import at_most_one, decay_switch, descent_gradient


def adadelta(
    p: Expression,
    g: Expression,
    state: Any,
    *,
    lr: float = 1.0,
    rho: float = 0.9,
    eps: float = 1e-6,
    weight_decay: float = 0.0,
    maximize: bool = False,
) -> Update:
    """Adadelta (Zeiler, 2012).

        g ← g + λp
        v ← ρv + (1 − ρ)g²
        d = g·√(u + ε)/√(v + ε), with the old u
        u ← ρu + (1 − ρ)d²
        p ← p − ηd

    Keras decouples the decay.
    """
    g = descent_gradient(p, g, weight_decay, maximize)
    v = average(state.square_avg, g * g, rho)
    above, below = state.acc_delta + eps, v + eps
    d = any_of(g * sqrt(above) * rsqrt(below), g * sqrt(above / below))
    return p - lr * d, {"square_avg": v, "acc_delta": average(state.acc_delta, d * d, rho)}


ADADELTA = define_rule(
    "square_avg",
    "acc_delta",
    elementwise=True,
    options={"rho": Values((0.75, 1.0, 0.95))},
    conflict=at_most_one("rho"),
    switches={"decay": decay_switch("coupled")},
    dialects={
        "optax": Dialect(),
        "keras": Dialect({"decay": "decoupled"}, {"lr": 1e-3, "rho": 0.95, "eps": 1e-7}),
    },
)(adadelta)
