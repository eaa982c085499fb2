"""The equations and the switches that several rules have in common."""

from collections.abc import Callable
from functools import partial
from typing import Any

from truestep.core.options import Options
from truestep.spec.equations import Expression, Update, Variant, equation, rsqrt, sqrt


def descent_gradient(p: Expression, g: Expression, decay: float, maximize: bool) -> Expression:
    """±g + λp. The decay pulls toward zero under `maximize` too."""
    g = -g if maximize else g
    return g + decay * p if decay else g


def decayed(p: Expression, lr: float, decay: float) -> Expression:
    """p(1 − ηλ): the decay that is decoupled from the gradient."""
    return p - lr * decay * p if decay else p


def at_most_one(name: str) -> Callable[[Options], str | None]:
    """The conflict of a rule in which this option is the share that an average keeps."""
    return lambda options: f"{name} must be at most 1" if options[name] > 1 else None


@equation
def over_root(value: Expression, square: Expression, eps: float) -> Expression:
    return value / (sqrt(square) + eps)


@equation
def into_momentum(direction: Expression, lr: float) -> Expression:
    """What a momentum buffer gathers."""
    return direction


@equation
def out_of_momentum(buffer: Expression, lr: float) -> Expression:
    """The step that the buffer gives."""
    return lr * buffer


def with_decay(
    kind: str, usual: Any, p: Expression, g: Expression, state: Any, **options: Any
) -> Update:
    """The rule with no decay of its own, and this kind of decay around it."""
    decay, rest = options["weight_decay"], options | {"weight_decay": 0}
    if kind == "coupled":
        g = descent_gradient(p, g, decay, options.get("maximize", False))
        ascent = {"maximize": False} if "maximize" in rest else {}
        new, buffers = usual(p, g, state, **rest | ascent)
        return new, buffers

    def shrunk(value: Expression) -> Expression:
        if kind.endswith("unscaled") and decay:
            return value - decay * value  # type: ignore[no-any-return]
        return decayed(value, options["lr"], decay)

    is_after = kind.startswith("after")
    new, buffers = usual(p if is_after else shrunk(p), g, state, **rest)
    return shrunk(new) if is_after else new, buffers


def decay_switch(plain: str) -> dict[str, Variant | str]:
    """For a rule whose definition has the `plain` kind. It must be the last to change the step."""
    meanings = {
        "coupled": "the decay is added to the gradient",
        "decoupled": "the decay is decoupled from the gradient",
        "unscaled": "the decay is not scaled by the rate",
        "after": "the decay is applied after the step",
        "after_unscaled": "the decay is applied after the step, without the rate",
    }
    first: dict[str, Variant | str] = {plain: meanings.pop(plain)}
    return first | {k: Variant(x, step=partial(with_decay, k)) for k, x in meanings.items()}


COUNT = {
    "tensor": "each tensor has its own step count",
    "shared": "one step count serves all tensors",
}
ROOT: dict[str, Variant | str] = {
    "outside_root": "ε is added to the root",
    "inside_root": Variant(
        "ε is added inside the root",
        {over_root: lambda usual, value, square, eps: value * rsqrt(square + eps)},
    ),
}
RATE: dict[str, Variant | str] = {
    "outside": "the rate is outside the momentum",
    "inside": Variant(
        "the rate is inside the momentum",
        {
            into_momentum: lambda usual, direction, lr: lr * direction,
            out_of_momentum: lambda usual, buffer, lr: buffer,
        },
    ),
    "inside_negated": Variant(
        "the rate is inside the momentum, whose buffer is negated",
        {
            into_momentum: lambda usual, direction, lr: -lr * direction,
            out_of_momentum: lambda usual, buffer, lr: -buffer,
        },
        reading_of="inside",
    ),
}
