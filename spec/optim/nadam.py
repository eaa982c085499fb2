"""NAdam: the definition, then the admitted forms, then the switches and the dialects."""

from fractions import Fraction
from typing import Any

from truestep.spec.arithmetic.expression import lift
from truestep.spec.equations import (
    Dialect,
    Expression,
    RunningNumber,
    Update,
    Values,
    Variant,
    average,
    define_rule,
    equation,
    sqrt,
)
from truestep.spec.optim.shared import COUNT, decayed, descent_gradient


def nadam(
    p: Expression,
    g: Expression,
    state: Any,
    *,
    lr: float = 2e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    momentum_decay: float = 4e-3,
    decoupled_weight_decay: bool = False,
    maximize: bool = False,
) -> Update:
    """Adam with Nesterov's momentum (Dozat, 2016). ψ is `momentum_decay`.

        g ← g + λp, or p ← p(1 − ηλ) if the decay is decoupled
        m ← β₁m + (1 − β₁)g
        v ← β₂v + (1 − β₂)g²
        μₜ = β₁(1 − ½·0.96^(tψ)), and Π ← Πμₜ, from 1
        p ← p − η·[(1 − μₜ)g/(1 − Π) + μₜ₊₁m/(1 − Πμₜ₊₁)]/(√(v/(1 − β₂ᵗ)) + ε)

    Keras has ψ = 1, one Π for all tensors and a decoupled decay. optax has μₜ = β₁ throughout.
    """
    if decoupled_weight_decay:
        p, weight_decay = decayed(p, lr, weight_decay), 0
    g = descent_gradient(p, g, weight_decay, maximize)
    m = average(state.exp_avg, g, betas[0])
    v = average(state.exp_avg_sq, g * g, betas[1])
    mu, next_mu, product = momenta(state, betas[0], momentum_decay)
    of_g, of_m = (1 - mu) / (1 - product), next_mu / (1 - product * next_mu)
    divisor = sqrt(v / (1 - betas[1] ** state.step)) + eps
    new = descend(p, lr, of_g * g, of_m * m, divisor)
    return new, {"exp_avg": m, "exp_avg_sq": v, "mu_product": product}


@equation
def momenta(state: Any, beta: Any, psi: Any) -> Any:
    """μₜ, μₜ₊₁ and the new Π."""
    base, t = lift(Fraction(96, 100)), state.step
    mu, next_mu = (beta * (1 - base ** (each * psi) / 2) for each in (t, t + 1))
    return mu, next_mu, state.mu_product * mu


@equation
def descend(p: Any, lr: Any, from_g: Any, from_m: Any, divisor: Any) -> Any:
    return p - lr * (from_g + from_m) / divisor


@descend.form
def _in_two_moves(p: Any, lr: Any, from_g: Any, from_m: Any, divisor: Any) -> Any:
    """torch takes each term from the parameter in turn, and so rounds that twice."""
    return p - lr * from_g / divisor - lr * from_m / divisor


@descend.form
def _with_the_rate_in_each_term(p: Any, lr: Any, from_g: Any, from_m: Any, divisor: Any) -> Any:
    """As torch's capturable foreach path has it."""
    return p - (lr * from_g + lr * from_m) / divisor


NADAM = define_rule(
    "exp_avg",
    "exp_avg_sq",
    mu_product=RunningNumber(1),
    elementwise=True,
    options={"momentum_decay": Values((4.0, 1.0, 0.1))},
    switches={
        "momentum": {
            "rising": "the momentum rises toward β₁",
            "constant": Variant(
                "the momentum is β₁ in every step",
                {momenta: lambda usual, state, beta, psi: (beta, beta, beta**state.step)},
                state={"mu_product": None},
            ),
        },
        "count": COUNT,
    },
    dialects={
        "optax": Dialect(
            {"momentum": "constant", "count": "shared"}, {"decoupled_weight_decay": True}
        ),
        "keras": Dialect(
            {"count": "shared"},
            {"lr": 1e-3, "eps": 1e-7, "momentum_decay": 1.0, "decoupled_weight_decay": True},
        ),
    },
)(nadam)
