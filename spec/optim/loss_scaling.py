"""Dynamic loss scaling (Micikevicius et al., 2018).

A step with a gradient that is not finite is skipped: it changes the scale and nothing else.
"""

from truestep.core.options import Option, Options, RuleOptions, declare
from truestep.spec.arithmetic.expression import Expression
from truestep.spec.arithmetic.forms import in_accumulator_range


def unscaled(scaled_grad: Expression, scale: Expression) -> Expression:
    """What the optimizer is given. The scale need not fit the gradient's format."""
    return in_accumulator_range(scaled_grad / scale)


def next_scale(
    scale: Expression, streak: int, is_finite: bool, options: Options
) -> tuple[Expression, int]:
    """The scale after a step, and the streak: the steps taken since the scale last changed."""
    if not is_finite:
        return scale * options["backoff_factor"], 0
    if streak + 1 >= options["growth_interval"]:
        return scale * options["growth_factor"], 0
    return scale, streak + 1


def _conflict(options: Options) -> str | None:
    rules = {
        "init_scale must be above 0": options["init_scale"] > 0,
        "growth_factor must be above 1": options["growth_factor"] > 1,
        "backoff_factor must be above 0 and below 1": 0 < options["backoff_factor"] < 1,
        "growth_interval must be at least 1": options["growth_interval"] >= 1,
    }
    return next((text for text, holds in rules.items() if not holds), None)


OPTIONS = RuleOptions(
    "loss_scaling",
    declare(
        init_scale=65536.0,
        growth_factor=2.0,
        backoff_factor=0.5,
        growth_interval=Option("count", 2000),
    ),
    _conflict,
)
