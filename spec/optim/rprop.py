"""Rprop."""

from typing import Any

from truestep.core.options import Options
from truestep.spec.arithmetic.primitives import by_sign
from truestep.spec.equations import (
    Dialect,
    Expression,
    Update,
    Values,
    Variant,
    define_rule,
    equation,
    maximum,
    minimum,
    saved,
    sign,
)


def rprop(
    p: Expression,
    g: Expression,
    state: Any,
    *,
    lr: float = 1e-2,
    etas: tuple[float, float] = (0.5, 1.2),
    step_sizes: tuple[float, float] = (1e-6, 50.0),
    maximize: bool = False,
) -> Update:
    """Resilient backpropagation (Riedmiller and Braun, 1993), with no backtracking.

        Δ, which starts at η, is multiplied by η₊ where g·prev > 0 and by η₋ where g·prev < 0
        Δ is clamped to `step_sizes`
        prev ← g, or 0 where g·prev < 0
        p ← p − Δ·sign(prev)

    optax clamps only a Δ that it has multiplied, and keeps the signed step in the place of prev.
    """
    g = -g if maximize else g
    turn, old = g * state.prev, state.step_size
    shrunk, grown = (_clamped(old * each, step_sizes) for each in etas)
    size = by_sign(turn, negative=shrunk, zero=unchanged(old, step_sizes), positive=grown)
    kept = by_sign(turn, negative=0 * g, zero=g, positive=g)
    new = p - move(size * sign(kept), turn, state)
    return new, {"prev": remembered(kept, size), "step_size": size}


def _clamped(size: Expression, limits: Any) -> Expression:
    return minimum(maximum(size, limits[0]), limits[1])


unchanged = equation(_clamped)


@equation
def remembered(gradient: Any, size: Any) -> Any:
    return saved(gradient)


@equation
def move(step: Any, turn: Any, state: Any) -> Any:
    return step


@equation
def last_step(state: Any) -> Any:
    return state.step_size * sign(state.prev)


def _late(usual: Any, step: Any, turn: Any, state: Any) -> Expression:
    last = last_step(state)
    return by_sign(turn, negative=0 * last, zero=last, positive=last)


def _conflict(options: Options) -> str | None:
    (down, up), (least, most) = options["etas"], options["step_sizes"]
    if not 0 < down < 1 < up:
        return "etas must have a first between 0 and 1, and a second above 1"
    return "the first of step_sizes must be at most the second" if least > most else None


RPROP = define_rule(
    "prev",
    step_size="lr",
    elementwise=True,
    options={
        "etas": Values(((0.75, 1.5), (0.3, 1.1))),
        "step_sizes": Values(((0.3125, 0.625), (1.0, 2.0), (0.0, 0.125), (0.01, 0.7))),
    },
    conflict=_conflict,
    switches={
        "clamp": {
            "always": "every step size is clamped",
            "changed": Variant(
                "only a step size that has changed is clamped",
                {unchanged: lambda usual, size, limits: size},
            ),
        },
        "prev": {
            "gradient": "it keeps the last gradient",
            "step": Variant(
                "it keeps the last signed step",
                {
                    remembered: lambda usual, gradient, size: size * sign(gradient),
                    last_step: lambda usual, state: state.prev,
                },
                reading_of="gradient",
            ),
        },
        "move": {
            "now": "a step is taken when it is worked out",
            "late": Variant("each step is taken one call late", {move: _late}),
        },
    },
    dialects={"optax": Dialect({"clamp": "changed", "prev": "step"})},
)(rprop)
