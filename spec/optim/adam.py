"""Adam and AdamW: the definitions, then the admitted forms, then the switches and the dialects."""

from typing import Any

from truestep.spec.arithmetic.expression import lift
from truestep.spec.equations import (
    Buffer,
    Dialect,
    Expression,
    Update,
    Variant,
    any_of,
    average,
    define_rule,
    equation,
    maximum,
    rsqrt,
    sqrt,
)
from truestep.spec.optim.shared import COUNT, decay_switch, decayed, descent_gradient


def adam(
    p: Expression,
    g: Expression,
    state: Any,
    *,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    amsgrad: bool = False,
    maximize: bool = False,
) -> Update:
    """Adam (Kingma and Ba, 2015), with AMSGrad (Reddi, Kale and Kumar, 2018).

        g ← g + λp
        m ← β₁m + (1 − β₁)g
        v ← β₂v + (1 − β₂)g², and with AMSGrad the greatest v yet stands in for v
        p ← p − η·(m/c₁)/(√(v/c₂) + ε), where cᵢ = 1 − βᵢᵗ

    Keras, TF1 and ONNX add ε before the correction. ONNX's correction is a step behind, and MLX has
    none. optax's AMSGrad keeps the greatest v/c₂. Keras decouples the decay.
    """
    g = descent_gradient(p, g, weight_decay, maximize)
    m = average(state.exp_avg, g, betas[0])
    v = average(state.exp_avg_sq, g * g, betas[1])
    c1, c2 = correction(betas[0], state.step), correction(betas[1], state.step)
    new = {"exp_avg": m, "exp_avg_sq": v}
    if amsgrad:
        v, c2 = greatest_yet(state.max_exp_avg_sq, v, c2)
        new["max_exp_avg_sq"] = v
    return descend(p, lr, m, c1, v, c2, eps), new


def adamw(
    p: Expression,
    g: Expression,
    state: Any,
    *,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 1e-2,
    amsgrad: bool = False,
    maximize: bool = False,
) -> Update:
    """AdamW (Loshchilov and Hutter, 2019): p ← p(1 − ηλ), and then Adam's step with no decay.

    Libraries differ as they do on Adam, and in λ. ONNX decays the new p, and without the rate.
    """
    p = decayed(p, lr, weight_decay)
    return adam(p, g, state, lr=lr, betas=betas, eps=eps, amsgrad=amsgrad, maximize=maximize)


@equation
def correction(beta: Any, t: Any) -> Any:
    return 1 - beta**t


@equation
def greatest_yet(greatest: Any, v: Any, c2: Any) -> Any:
    """AMSGrad's second moment, and the correction that is still due to it."""
    return maximum(greatest, v), c2


@equation
def descend(p: Any, lr: Any, m: Any, c1: Any, v: Any, c2: Any, eps: Any) -> Any:
    return p - lr * (m / c1) / (sqrt(v / c2) + eps)


@descend.form
def _folded(p: Any, lr: Any, m: Any, c1: Any, v: Any, c2: Any, eps: Any) -> Any:
    """The correction of v may move to the rate and to ε."""
    return p - lr * sqrt(c2) / c1 * m / (sqrt(v) + eps * sqrt(c2))


def _eps_inside_root(usual: Any, *arguments: Any) -> Expression:
    """Here too the correction may be folded."""
    p, lr, m, c1, v, c2, eps = arguments
    return any_of(
        p - lr * (m / c1) * rsqrt(v / c2 + eps),
        p - lr * sqrt(c2) / c1 * m * rsqrt(v + eps * c2),
    )


def _eps_before_correction(usual: Any, p: Any, g: Any, state: Any, **options: Any) -> Any:
    """(√v + ε)/√c₂ is the usual divisor with ε/√c₂ for ε."""
    c2 = correction(options["betas"][1], state.step)
    return usual(p, g, state, **options | {"eps": options["eps"] / sqrt(c2)})


_SWITCHES: dict[str, dict[str, Variant | str]] = {
    "eps": {
        "after_correction": "ε is added after the bias correction",
        "before_correction": Variant(
            "ε is added before the bias correction", step=_eps_before_correction
        ),
        "inside_root": Variant("ε is added inside the root", {descend: _eps_inside_root}),
    },
    "correction": {
        "on": "there is a bias correction",
        "off": Variant(
            "there is no bias correction",
            {correction: lambda usual, beta, t: lift(1)},
            uses_step=lambda options: False,
        ),
        "lagging": Variant(
            "the bias correction is one step behind",
            {correction: lambda usual, beta, t: usual(beta, t - 1) if t != 1 else lift(1)},
        ),
    },
    "maximum": {
        "raw": "AMSGrad's maximum is taken before the bias correction",
        "corrected": Variant(
            "AMSGrad's maximum is taken after the bias correction",
            {greatest_yet: lambda usual, greatest, v, c2: usual(greatest, v / c2, lift(1))},
        ),
    },
}
_STATE: dict[str, Any] = {"exp_avg": 0, "exp_avg_sq": 0, "max_exp_avg_sq": Buffer(needs="amsgrad")}
_OPTAX = {"maximum": "corrected", "count": "shared"}
_TF1 = {"eps": "before_correction", "count": "shared"}
_ONNX = {**_TF1, "correction": "lagging"}
_MLX = {"correction": "off", "count": "shared"}

ADAM = define_rule(
    **_STATE,
    elementwise=True,
    switches={**_SWITCHES, "decay": decay_switch("coupled"), "count": COUNT},
    dialects={
        "optax": Dialect(_OPTAX),
        "keras": Dialect({**_TF1, "decay": "decoupled"}, {"eps": 1e-7}),
        "tf1": Dialect(_TF1),
        "onnx": Dialect(_ONNX, {"eps": 1e-6}),
        "mlx": Dialect(_MLX),
    },
)(adam)

ADAMW = define_rule(
    **_STATE,
    elementwise=True,
    switches={**_SWITCHES, "decay": decay_switch("decoupled"), "count": COUNT},
    dialects={
        "optax": Dialect(_OPTAX, {"weight_decay": 1e-4}),
        "keras": Dialect(_TF1, {"eps": 1e-7, "weight_decay": 0.004}),
        "onnx": Dialect({**_ONNX, "decay": "after_unscaled"}, {"eps": 1e-6, "weight_decay": 0.0}),
        "mlx": Dialect(_MLX),
    },
)(adamw)
