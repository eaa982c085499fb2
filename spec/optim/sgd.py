"""Stochastic gradient descent."""

from typing import Any

from truestep.core.options import Options
from truestep.spec.equations import (
    Buffer,
    Dialect,
    Expression,
    Update,
    Values,
    Variant,
    define_rule,
    equation,
    saved,
)
from truestep.spec.optim.shared import (
    RATE,
    decay_switch,
    descent_gradient,
    into_momentum,
    out_of_momentum,
)


def sgd(
    p: Expression,
    g: Expression,
    state: Any,
    *,
    lr: float = 1e-3,
    momentum: float = 0.0,
    dampening: float = 0.0,
    weight_decay: float = 0.0,
    nesterov: bool = False,
    maximize: bool = False,
) -> Update:
    """SGD with momentum, in the form of Sutskever and others (2013) with the rate taken outside.

        g ← g + λp
        b ← μb + (1 − dampening)g, or g in the first step
        p ← p − ηb, or p − η(g + μb) with Nesterov's look-ahead

    Keras keeps −ηb, so a change of rate reaches it slowly, and decouples the decay. MLX damps the
    first step too.
    """
    g = descent_gradient(p, g, weight_decay, maximize)
    if not momentum:
        return p - lr * g, {}
    g = into_momentum(g, lr)
    if state.momentum_buffer is None:
        b = saved(first_buffer(g, dampening))
    else:
        b = momentum * state.momentum_buffer + (1 - dampening) * g
    return p - out_of_momentum(g + momentum * b if nesterov else b, lr), {"momentum_buffer": b}


@equation
def first_buffer(g: Expression, dampening: float) -> Expression:
    return g


def _conflict(options: Options) -> str | None:
    if options["nesterov"] and (options["momentum"] == 0 or options["dampening"] != 0):
        return "nesterov needs a momentum above 0 and no dampening"
    return None


SGD = define_rule(
    momentum_buffer=Buffer(None, needs="momentum"),
    elementwise=True,
    options={"dampening": Values((0.125, 1.0, 0.1, 0.9), signed=True)},
    conflict=_conflict,
    switches={
        "first_step": {
            "undamped": "the first momentum step is not damped",
            "damped": Variant(
                "the first momentum step is damped",
                {first_buffer: lambda usual, g, dampening: (1 - dampening) * g},
            ),
        },
        "rate": RATE,
        "decay": decay_switch("coupled"),
    },
    dialects={
        "optax": Dialect(),
        "keras": Dialect({"rate": "inside_negated", "decay": "decoupled"}, {"lr": 0.01}),
        "tf1": Dialect(),
        "onnx": Dialect(),
        "mlx": Dialect({"first_step": "damped"}),
    },
)(sgd)
