"""Adagrad."""

from typing import Any

from truestep.spec.arithmetic.primitives import by_sign
from truestep.spec.equations import Dialect, Expression, Update, Values, Variant, define_rule
from truestep.spec.optim.shared import COUNT, ROOT, decay_switch, descent_gradient, over_root


def adagrad(
    p: Expression,
    g: Expression,
    state: Any,
    *,
    lr: float = 1e-2,
    lr_decay: float = 0.0,
    weight_decay: float = 0.0,
    initial_accumulator_value: float = 0.0,
    eps: float = 1e-10,
    maximize: bool = False,
) -> Update:
    """Adagrad (Duchi, Hazan and Singer, 2011).

        g ← g + λp
        s ← s + g², from `initial_accumulator_value`
        p ← p − η/(1 + (t − 1)·lr_decay) · g/(√s + ε)

    optax and Keras add ε inside the root and start s at 0.1. optax takes no step where s is 0.
    """
    g = descent_gradient(p, g, weight_decay, maximize)
    s = state.sum + g * g
    rate = lr / (1 + (state.step - 1) * lr_decay)
    return p - rate * over_root(g, s, eps), {"sum": s}


def _skipping_zero(usual: Any, p: Expression, *others: Any, **options: Any) -> Update:
    new, state = usual(p, *others, **options)
    return by_sign(state["sum"], negative=p, zero=p, positive=new), state


_SHARED = {"count": "shared"}
_WARM = {"initial_accumulator_value": 0.1, "eps": 1e-7}

ADAGRAD = define_rule(
    sum="initial_accumulator_value",
    elementwise=True,
    uses_step=lambda options: bool(options["lr_decay"]),
    options={
        "lr_decay": Values((0.75, 1.0, 1e-3)),
        "initial_accumulator_value": Values((1.5, 0.1)),
    },
    switches={
        "eps": ROOT,
        "zero_sum": {
            "step": "a sum of zero still gives a step",
            "skip": Variant(
                "there is no step where the sum is zero", step=_skipping_zero, is_rare=True
            ),
        },
        "decay": decay_switch("coupled"),
        "count": COUNT,
    },
    dialects={
        "optax": Dialect({"zero_sum": "skip", "eps": "inside_root", **_SHARED}, _WARM),
        "keras": Dialect(
            {"eps": "inside_root", "decay": "decoupled", **_SHARED}, {"lr": 1e-3, **_WARM}
        ),
        "tf1": Dialect(_SHARED, {**_WARM, "eps": 0.0}),
        "onnx": Dialect(_SHARED, {"eps": 1e-6}),
        "mlx": Dialect(_SHARED, {"eps": 1e-8}),
    },
)(adagrad)
