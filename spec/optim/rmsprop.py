"""RMSprop."""

from typing import Any

from truestep.spec.equations import (
    Buffer,
    Dialect,
    Expression,
    Update,
    Values,
    Variant,
    average,
    define_rule,
)
from truestep.spec.optim.shared import (
    RATE,
    ROOT,
    decay_switch,
    descent_gradient,
    into_momentum,
    out_of_momentum,
    over_root,
)


def rmsprop(
    p: Expression,
    g: Expression,
    state: Any,
    *,
    lr: float = 1e-2,
    alpha: float = 0.99,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    momentum: float = 0.0,
    centered: bool = False,
    maximize: bool = False,
) -> Update:
    """RMSprop (Tieleman and Hinton, 2012), with the momentum and the centering of Graves (2013).

        g ← g + λp
        v ← αv + (1 − α)g²
        a ← αa + (1 − α)g, and v − a² stands in for v, if it is centered
        b ← μb + g/(√v + ε)
        p ← p − ηb

    optax, Keras and TF1 add ε inside the root and keep the rate inside b. TF1 starts v at 1.
    """
    g = descent_gradient(p, g, weight_decay, maximize)
    v = average(state.square_avg, g * g, alpha)
    new = {"square_avg": v}
    if centered:
        a = new["grad_avg"] = average(state.grad_avg, g, alpha)
        v = v - a * a
    direction = over_root(g, v, eps)
    if not momentum:
        return p - lr * direction, new
    b = new["momentum_buffer"] = momentum * state.momentum_buffer + into_momentum(direction, lr)
    return p - out_of_momentum(b, lr), new


_INSIDE = {"rate": "inside", "eps": "inside_root"}

RMSPROP = define_rule(
    "square_avg",
    grad_avg=Buffer(needs="centered"),
    momentum_buffer=Buffer(needs="momentum"),
    elementwise=True,
    options={"alpha": Values((0.75, 0.5, 0.25, 1.0, 0.9, 0.999))},
    switches={
        "eps": ROOT,
        "start": {
            "zero": "the mean square starts at 0",
            "one": Variant("the mean square starts at 1", state={"square_avg": Buffer(1)}),
        },
        "rate": RATE,
        "decay": decay_switch("coupled"),
    },
    dialects={
        "optax": Dialect({**_INSIDE, "rate": "inside_negated"}, {"alpha": 0.9}),
        "keras": Dialect(
            {**_INSIDE, "decay": "decoupled"}, {"lr": 1e-3, "alpha": 0.9, "eps": 1e-7}
        ),
        "tf1": Dialect({**_INSIDE, "start": "one"}, {"alpha": 0.9, "eps": 1e-10}),
        "mlx": Dialect(),
    },
)(rmsprop)
