"""Adafactor: the definition, then the admitted forms, then the switches and the dialects."""

import math
from functools import partial
from typing import Any

from truestep.core.options import Options
from truestep.core.shapes import Shape, with_size
from truestep.spec.arithmetic.expression import lift
from truestep.spec.equations import (
    Buffer,
    Dialect,
    Expression,
    Update,
    Values,
    Variant,
    any_of,
    average,
    define_rule,
    equation,
    maximum,
    mean,
    minimum,
    norm,
    rsqrt,
    saved,
    sqrt,
)
from truestep.spec.optim.shared import COUNT, decayed, with_decay

_FEWEST_FACTORED = 128  # optax's `min_dim_size_to_factor`


def adafactor(
    p: Expression,
    g: Expression,
    state: Any,
    *,
    lr: float = 1e-2,
    beta2_decay: float = -0.8,
    eps: tuple[Any, float] = (None, 1e-3),
    d: float = 1.0,
    weight_decay: float = 0.0,
    maximize: bool = False,
    beta1: float = 0.0,
    scale_parameter: bool = True,
    relative_step: bool = True,
    warmup_init: bool = False,
) -> Update:
    """Adafactor (Shazeer and Stern, 2018). An average keeps 1 − t^`beta2_decay` of its old value.

        R and C average the means of g² along each row and each column of the last two axes
        V = R·C/max(mean(R), ε₁); for a vector, V averages g² itself
        U = g/√max(V, ε₁²)
        α = max(ε₂, rms(p))·min(η, 1/√t)
        p ← p(1 − ηλ) − α·U/max(1, rms(U)/d)

    ε₁ is by default the machine epsilon of the parameter's dtype. The last four options are
    transformers', and torch has none of them. `beta1` averages the step. Without `scale_parameter`,
    α lacks its first factor, and without `relative_step` its second is η. `warmup_init` puts 10⁻⁶·t
    for η there.

    The other libraries add ε₁ to g², and have no floors. Each decays in a way of its own.
    """
    g = -g if maximize else g
    keep, new = 1 - lift(state.step) ** beta2_decay, {}
    if axes := factored_axes(p.shape):
        for name, axis in zip(("row_var", "col_var"), axes, strict=True):
            old = getattr(state, name)
            new[name] = average(old, squares(g, axis, eps[0]).reshape(old.shape), keep)
        rows, columns = (
            x.reshape(with_size(p.shape, axis, 1))
            for x, axis in zip(new.values(), axes, strict=True)
        )
        u = g * factored_root(rows, columns, mean(rows, axes[1], keepdim=True), eps[0])
    else:
        new["variance"] = average(state.variance, squares(g, None, eps[0]), keep)
        u = g * plain_root(new["variance"], eps[0])
    rate: Any = state.step / 10**6 if warmup_init else lr
    rate = minimum(rate, rsqrt(state.step)) if relative_step else rate
    alpha = maximum(eps[1], _rms(p)) * rate if scale_parameter else rate
    u = saved(u)
    step = alpha * u / maximum(1, _rms(u) / d)
    if beta1:
        step = new["exp_avg"] = average(state.exp_avg, step, beta1)
    return shrunk(p, lr, alpha, weight_decay) - step, new


def _last_axes(shape: Shape) -> tuple[int, ...]:
    """The axis that R's means are along, and C's. A vector has none."""
    return (len(shape) - 1, len(shape) - 2) if len(shape) > 1 else ()


factored_axes = equation(_last_axes)


@equation
def squares(g: Any, axis: int | None, eps: Any) -> Any:
    """torch takes their mean from a norm."""
    if axis is None:
        return g * g
    length = norm(g, axis, keepdim=True)
    return any_of(mean(g * g, axis, keepdim=True), length * length / g.shape[axis])


@equation
def factored_root(rows: Any, columns: Any, overall: Any, eps: Any) -> Any:
    """1/√V."""
    return plain_root(rows * columns / maximum(overall, eps), eps)


@equation
def plain_root(variance: Any, eps: Any) -> Any:
    return rsqrt(maximum(variance, eps * eps))


@equation
def shrunk(p: Any, lr: Any, alpha: Any, decay: Any) -> Any:
    return decayed(p, lr, decay)


def _rms(value: Expression) -> Expression:
    root = sqrt(math.prod(value.shape))
    return any_of(norm(value) / root, sqrt(mean(value * value)))


def _squares_with_eps(usual: Any, g: Any, axis: int | None, eps: Any) -> Any:
    return g * g + eps if axis is None else mean(g * g + eps, axis, keepdim=True)


def _root_of_each_factor(usual: Any, rows: Any, columns: Any, overall: Any, eps: Any) -> Any:
    return any_of(rsqrt(rows / overall) * rsqrt(columns), rsqrt(rows * columns / overall))


def _largest_axes(shape: Shape) -> tuple[int, ...]:
    axes = sorted(range(len(shape)), key=shape.__getitem__)[:-3:-1]
    return tuple(axes) if len(axes) > 1 and shape[axes[1]] >= _FEWEST_FACTORED else ()


def _state(axes_of: Any, keeps_axes: bool) -> dict[str, Buffer]:
    def factor(which: int, shape: Shape) -> Shape | None:
        if not (axes := axes_of(shape)):
            return None
        return (*shape[: axes[which]], *[1] * keeps_axes, *shape[axes[which] + 1 :])

    return {
        "row_var": Buffer(shape=partial(factor, 0)),
        "col_var": Buffer(shape=partial(factor, 1)),
        "variance": Buffer(shape=lambda shape: None if axes_of(shape) else shape),
    }


def _conflict(options: Options) -> str | None:
    checks = {
        "beta2_decay must be at most 0": options["beta2_decay"] > 0,
        "d must be above 0": not options["d"],
        "the second of eps must be a number": options["eps"][1] is None,
        "beta1 must be below 1": options["beta1"] >= 1,
        "warmup_init needs relative_step": options["warmup_init"] > options["relative_step"],
    }
    return next((problem for problem, holds in checks.items() if holds), None)


_ADDED = {"eps": (1e-30, 1e-3)}
_OTHERS = {"eps": "added", "factors": "squeezed"}
_STATE: dict[str, Any] = {**_state(_last_axes, True), "exp_avg": Buffer(needs="beta1")}

ADAFACTOR = define_rule(
    **_STATE,
    options={
        "beta2_decay": Values((-0.5, -1.0, -0.3)),
        "eps": Values(((0.125, 0.25), (1e-3, 4.0), (1e-30, 1e-3), (None, 0.5))),
        "d": Values((1.125, 2.0, 0.5)),
        "beta1": Values((0.625, 0.9)),
    },
    conflict=_conflict,
    switches={
        "eps": {
            "floor": "ε₁ is a floor under the root of the variance",
            "added": Variant(
                "ε₁ is added to the squares",
                {
                    squares: _squares_with_eps,
                    factored_root: _root_of_each_factor,
                    plain_root: lambda usual, variance, eps: rsqrt(variance),
                },
            ),
        },
        "factors": {
            "kept": "the last two axes are factored",
            "squeezed": Variant(
                "each factor lacks the axis of its mean",
                state=_state(_last_axes, False),
                reading_of="kept",
            ),
            "largest": Variant(
                f"the two largest axes are factored, if both have {_FEWEST_FACTORED} elements",
                {factored_axes: lambda usual, shape: _largest_axes(shape)},
                state=_state(_largest_axes, False),
            ),
        },
        "decay": {
            "decoupled": "the decay is scaled by the rate",
            "first": Variant(
                "the decay comes before the parameter's size is taken",
                step=partial(with_decay, "decoupled"),
            ),
            "relative": Variant(
                "the decay is scaled by the relative step size",
                {shrunk: lambda usual, p, lr, alpha, decay: usual(p, alpha, alpha, decay)},
            ),
            "unscaled": Variant(
                "the decay is not scaled by the rate",
                {shrunk: lambda usual, p, lr, alpha, decay: usual(p, 1, alpha, decay)},
            ),
        },
        "count": COUNT,
    },
    dialects={
        "transformers": Dialect({**_OTHERS, "decay": "relative"}, _ADDED),
        "optax": Dialect(
            {"eps": "added", "factors": "largest", "decay": "unscaled", "count": "shared"},
            {**_ADDED, "relative_step": False},
        ),
        "keras": Dialect({**_OTHERS, "decay": "first", "count": "shared"}, {**_ADDED, "lr": 1e-3}),
    },
)(adafactor)
