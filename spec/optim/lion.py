"""Lion."""

from typing import Any

from truestep.spec.equations import Dialect, Expression, Update, average, define_rule, sign
from truestep.spec.optim.shared import decay_switch, decayed


def lion(
    p: Expression,
    g: Expression,
    state: Any,
    *,
    lr: float = 1e-4,
    betas: tuple[float, float] = (0.9, 0.99),
    weight_decay: float = 0.0,
    maximize: bool = False,
) -> Update:
    """Lion (Chen and others, 2023).

        p ← p(1 − ηλ) − η·sign(β₁m + (1 − β₁)g), with the old m
        m ← β₂m + (1 − β₂)g

    Libraries differ only in their defaults.
    """
    g = -g if maximize else g
    new = decayed(p, lr, weight_decay) - lr * sign(average(state.exp_avg, g, betas[0]))
    return new, {"exp_avg": average(state.exp_avg, g, betas[1])}


LION = define_rule(
    "exp_avg",
    elementwise=True,
    follows="paper",
    switches={"decay": decay_switch("decoupled")},
    dialects={
        "optax": Dialect(defaults={"weight_decay": 1e-3}),
        "keras": Dialect(defaults={"lr": 1e-3}),
    },
)(lion)
