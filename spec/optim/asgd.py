"""Averaged SGD."""

from typing import Any

from truestep.core.options import Options
from truestep.spec.equations import (
    Expression,
    RunningNumber,
    Update,
    Values,
    define_rule,
    maximum,
)
from truestep.spec.optim.shared import descent_gradient


def asgd(
    p: Expression,
    g: Expression,
    state: Any,
    *,
    lr: float = 1e-2,
    lambd: float = 1e-4,
    alpha: float = 0.75,
    t0: float = 1e6,
    weight_decay: float = 0.0,
    maximize: bool = False,
) -> Update:
    """Averaged SGD (Polyak and Juditsky, 1992), as torch has it. κ is `lambd`.

        g ← g + λp
        p ← p(1 − κe) − e·g, with the stored rate e, from η
        a ← a + w(p − a), with the new p and the stored weight w, from 1
        e ← η/(1 + κηt)^α, and w ← 1/max(1, t − t₀)

    So a change of η acts one step late.
    """
    g = descent_gradient(p, g, weight_decay, maximize)
    p = p - lambd * state.eta * p - state.eta * g
    eta, mu = lr / (1 + lambd * lr * state.step) ** alpha, 1 / maximum(1, state.step - t0)
    return p, {"ax": state.ax + state.mu * (p - state.ax), "eta": eta, "mu": mu}


def _rate_after(options: Options, steps: int) -> float:
    lr = options["lr"]
    return float(lr / (1 + options["lambd"] * lr * steps) ** options["alpha"])


ASGD = define_rule(
    "ax",
    eta=RunningNumber("lr", after=_rate_after),
    mu=RunningNumber(1, after=lambda options, steps: 1 / max(1, steps - options["t0"])),
    elementwise=True,
    options={"t0": Values((0.25, 2.0, 100.0))},
)(asgd)
