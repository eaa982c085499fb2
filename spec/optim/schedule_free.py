"""Schedule-Free SGD and AdamW (Defazio and others, 2024).

z takes the steps, x is its weighted average, and the gradient is taken at y = (1−β)z + βx. Only z
and one of the other two are stored.
"""

from collections.abc import Callable
from fractions import Fraction
from functools import partial
from typing import Any

from truestep.core.options import RuleOptions
from truestep.spec.arithmetic.expression import Expression, lift
from truestep.spec.arithmetic.forms import any_of, saved
from truestep.spec.arithmetic.primitives import average, by_sign, maximum, sqrt
from truestep.spec.optim.rule import Buffer, Rule, Update

# From the gradient: the direction before any decay, and the buffers beside z.
Direction = Callable[[Expression, Any, Any], Update]


def _plain(grad: Expression, state: Any, options: Any) -> Update:
    return grad, {}


def _normalized(grad: Expression, state: Any, options: Any) -> Update:
    beta2 = options.betas[1]
    square = average(state.exp_avg_sq, grad * grad, beta2)
    return grad / (sqrt(square / (1 - beta2**state.step)) + options.eps), {"exp_avg_sq": square}


def _update(
    direction: Direction,
    switches: Any,
    param: Expression,
    grad: Expression,
    state: Any,
    options: Any,
) -> Update:
    beta, rate, share = _beta(options), _rate(state, options), _share(switches, state, options)
    z = param if state.z is None else state.z
    y = saved(_to_y(param, z, beta)) if switches.holds == "x" else param
    x = any_of(param, _to_x(y, z, beta)) if switches.holds == "x" else _to_x(y, z, beta)
    u, buffers = direction(grad, state, options)
    u = u + options.weight_decay * y if options.weight_decay else u
    new_z = z - rate * u
    new = _between(x, new_z, share)
    if switches.holds == "y":
        in_place = _between(y, z, share) + rate * (beta * (1 - share) - 1) * u
        new = any_of(in_place, _to_y(new, new_z, beta))
    return new, {"z": new_z, **buffers}


def _between(start: Expression, end: Expression, weight: Expression) -> Expression:
    return any_of(start + weight * (end - start), end + (1 - weight) * (start - end))


def _to_y(x: Expression, z: Expression, beta: Expression) -> Expression:
    return _between(x, z, 1 - beta)


def _to_x(y: Expression, z: Expression, beta: Expression) -> Expression:
    return any_of(_between(y, z, 1 - 1 / beta), (y - (1 - beta) * z) / beta)


def _there_and_back(x: Expression, state: Any, options: Any) -> Expression:
    beta = _beta(options)
    return any_of(x, _to_x(saved(_to_y(x, state.z, beta)), state.z, beta))


def _beta(options: Any) -> Expression:
    beta: Expression = options.betas[0] if hasattr(options, "betas") else options.momentum
    return beta


def _rate(state: Any, options: Any) -> Expression:
    lr: Expression = options.lr
    return lr * state.step / options.warmup_steps if state.step < options.warmup_steps else lr


def _weight(state: Any, options: Any) -> tuple[Expression, dict[str, Expression]]:
    """This step's weight in the average, and the running numbers after it."""
    greatest = maximum(state.lr_max, _rate(state, options))
    weight = greatest**options.weight_lr_power
    weight = lift(state.step) ** options.r * weight if options.r else weight
    return weight, {"weight_sum": state.weight_sum + weight, "lr_max": greatest}


def _share(switches: Any, state: Any, options: Any) -> Expression:
    if switches.weights != "rate":
        return lift(Fraction(1, state.step + (switches.weights == "with_start")))
    weight, running = _weight(state, options)
    total = running["weight_sum"]
    return by_sign(total, negative=0, zero=0, positive=weight / total)


def _rule(direction: Direction, options: RuleOptions, switches: Any, **buffers: Buffer) -> Rule:
    modes = {
        "eval": lambda y, state, options: _to_x(y, state.z, _beta(options)),
        "train": lambda x, state, options: _to_y(x, state.z, _beta(options)),
    }
    return Rule(
        options,
        {"z": Buffer(initial=None), **buffers},
        partial(_update, direction, switches),
        uses_step=lambda options: True,
        running=("weight_sum", "lr_max") if switches.weights == "rate" else (),
        advance=lambda state, options: _weight(state, options)[1],
        modes=modes if switches.holds == "y" else {},
        idle=_there_and_back if switches.holds == "x" else None,
    )


def sgd_rule(options: RuleOptions, switches: Any) -> Rule:
    return _rule(_plain, options, switches)


def adamw_rule(options: RuleOptions, switches: Any) -> Rule:
    return _rule(_normalized, options, switches, exp_avg_sq=Buffer(squared=True))
