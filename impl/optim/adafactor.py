"""Adafactor."""

import math
from typing import Never

from truestep.core.options import Option, Options
from truestep.impl.optim.arguments import Params
from truestep.impl.optim.first_order import FirstOrder
from truestep.impl.optim.optimizer import passed_on
from truestep.impl.optim.rule import (
    Buffers,
    Move,
    Rule,
    decay_constants,
    options_of,
    root,
    shrink_and_descend,
)
from truestep.impl.tracing import (
    EACH_COLUMN,
    EACH_ROW,
    Constants,
    Scalar,
    State,
    column_totals,
    maximum,
    row_totals,
    sqrt,
    total,
)

_FACTORS = {"row_var": EACH_ROW, "col_var": EACH_COLUMN}


def conflict(options: Options) -> str | None:
    if options["beta2_decay"] > 0:
        return "beta2_decay must be at most 0"
    if options["d"] == 0:
        return "d must be above 0"
    if options["beta1"] >= 1:
        return "beta1 must be below 1"
    is_idle = options["warmup_init"] and not options["relative_step"]
    return "warmup_init needs relative_step" if is_idle else None


def buffers(options: Options) -> Buffers:
    names = _FACTORS if len(options["shape"]) > 1 else ["variance"]
    return dict.fromkeys([*names, *["exp_avg"] * bool(options["beta1"])], 0.0)


def constants(options: Options, step: int) -> Constants:
    gain, one = step ** options["beta2_decay"], type(options["lr"])(1)
    shape = [length or one for length in (one, one, *options["shape"])]  # none is 0
    rate = one * step / 10**6 if options["warmup_init"] else options["lr"]
    return {
        **decay_constants(options),
        "keep": 1 - gain,
        "gain": gain,
        "rate": min(rate, 1 / root(one * step)) if options["relative_step"] else rate,
        "beta1": options["beta1"] or None,
        "gain1": 1 - options["beta1"],
        "scale_parameter": options["scale_parameter"],
        "least_root": options["eps"][0],
        "least_scale": options["eps"][1],
        "limit": options["d"],
        "one": one,
        "rows": one * shape[-2],
        "columns": one * shape[-1],
        "size": math.prod(shape),
    }


def update(
    param: Scalar,
    grad: Scalar,
    state: State,
    *,
    sign: Scalar,
    weight_decay: None,
    shrink: Scalar,
    decay: Scalar,
    keep: Scalar,
    gain: Scalar,
    rate: Scalar,
    beta1: Scalar | None,
    gain1: Scalar,
    scale_parameter: bool,
    least_root: Scalar,
    least_scale: Scalar,
    limit: Scalar,
    one: Scalar,
    rows: Scalar,
    columns: Scalar,
    size: Scalar,
) -> Move:
    square = grad * grad
    if "variance" in state:
        variance = state["variance"] = keep * state["variance"] + gain * square
    else:
        by_row = state["row_var"] = keep * state["row_var"] + gain / columns * row_totals(square)
        by_column = state["col_var"] = keep * state["col_var"] + gain / rows * column_totals(square)
        # The quotient comes first, since the product of two squares leaves the range early.
        variance = by_row / maximum(column_totals(by_row) / rows, least_root) * by_column
    direction = grad / maximum(sqrt(variance), least_root)
    if scale_parameter:
        rate = rate * maximum(sqrt(total(param * param) / size), least_scale)
    clip = maximum(sqrt(total(direction * direction) / size) / limit, one)
    amount = sign * rate / clip * direction
    if beta1 is not None:
        amount = state["exp_avg"] = beta1 * state["exp_avg"] + gain1 * amount
    return shrink_and_descend(param, amount, shrink, decay)


class Adafactor(FirstOrder):
    """U = g/max(√V, ε₁);  p ← p(1 − ηλ) − min(η, 1/√t)·max(ε₂, rms p)·U/max(1, rms U/d).

    V is a running average of g², whose newest term has the weight t^beta2_decay. For matrices, in
    the last two axes, only its row means R and column means C are kept: V = R·C/max(mean R, ε₁).
    An ε₁ of None is the machine epsilon of each parameter's own format.

    `beta1` averages the step. Without `scale_parameter` the factor with rms p is left out, and
    without `relative_step` the rate is η. With `warmup_init`, 10⁻⁶·t stands for η under the cap.
    """

    rule = "adafactor"

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        *,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        maximize: bool = False,
        beta1: float = 0.0,
        scale_parameter: bool = True,
        relative_step: bool = True,
        warmup_init: bool = False,
        format: object = None,
        state_dtype: object = None,
        rounding: str = "nearest",
        seed: int = 0,
        **unknown: Never,
    ) -> None:
        super().__init__(**passed_on(locals()))

    _definition = Rule(
        options_of(rule, __init__, conflict, beta2_decay=Option("real", None, signed=True)),
        (*_FACTORS, "variance", "exp_avg"),
        buffers,
        constants,
        update,
        is_staged=True,
        buffer_axes=_FACTORS,
    )
