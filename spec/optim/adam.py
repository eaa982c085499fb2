"""Adam (Kingma and Ba, 2015), with AMSGrad. AdamW (Loshchilov and Hutter, 2019) is a switch."""

from functools import partial
from typing import Any

from truestep.core.options import RuleOptions
from truestep.spec.arithmetic.expression import Expression, lift
from truestep.spec.arithmetic.forms import any_of
from truestep.spec.arithmetic.primitives import average, maximum, rsqrt, sqrt
from truestep.spec.optim.decay import with_decay
from truestep.spec.optim.rule import Buffer, Rule, Update


def descend(switches: Any, param: Expression, grad: Expression, state: Any, options: Any) -> Update:
    mean = average(state.exp_avg, grad, options.betas[0])
    square = average(state.exp_avg_sq, grad * grad, options.betas[1])
    buffers = {"exp_avg": mean, "exp_avg_sq": square}
    step = {"on": state.step, "lagging": state.step - 1, "off": 0}[switches.correction]
    bias1, bias2 = (1 - beta**step if step else lift(1) for beta in options.betas)
    eps = options.eps / sqrt(bias2) if switches.eps == "before_correction" else options.eps
    if options.amsgrad:
        if switches.maximum == "corrected":
            square, bias2 = square / bias2, lift(1)
        square = buffers["max_exp_avg_sq"] = maximum(state.max_exp_avg_sq, square)
    # The correction of the square may stay with it, or move to the rate and to ε.
    root = sqrt(bias2)
    plain, folded = options.lr * (mean / bias1), options.lr * root / bias1 * mean
    if switches.eps == "inside_root":
        forms = plain * rsqrt(square / bias2 + eps), folded * rsqrt(square + eps * bias2)
    else:
        forms = plain / (sqrt(square / bias2) + eps), folded / (sqrt(square) + eps * root)
    return any_of(*(param - each for each in forms)), buffers


def rule(options: RuleOptions, switches: Any) -> Rule:
    return Rule(
        options,
        {
            "exp_avg": Buffer(),
            "exp_avg_sq": Buffer(squared=True),
            "max_exp_avg_sq": Buffer(needs="amsgrad", squared=True),
        },
        with_decay(partial(descend, switches), switches.decay),
        uses_step=lambda options: switches.correction != "off",
    )
