"""Adam (Kingma and Ba, 2015), with AMSGrad, and AdamW (Loshchilov and Hutter, 2019)."""

from typing import Any

from truestep.core import options as declared
from truestep.spec.arithmetic.expression import Expression
from truestep.spec.arithmetic.forms import any_of
from truestep.spec.arithmetic.primitives import average, maximum, sqrt
from truestep.spec.optim.rule import Buffer, Rule, Update, descent_gradient, with_decay


def update(param: Expression, grad: Expression, state: Any, options: Any) -> Update:
    return _descend(param, with_decay(grad, param, options), state, options)


def decoupled_update(param: Expression, grad: Expression, state: Any, options: Any) -> Update:
    if options.weight_decay:
        param = param - options.lr * options.weight_decay * param
    return _descend(param, descent_gradient(grad, options), state, options)


def _descend(param: Expression, grad: Expression, state: Any, options: Any) -> Update:
    lr, eps, (beta1, beta2) = options.lr, options.eps, options.betas
    mean = average(state.exp_avg, grad, beta1)
    square = average(state.exp_avg_sq, grad * grad, beta2)
    buffers = {"exp_avg": mean, "exp_avg_sq": square}
    if options.amsgrad:  # the maximum is taken before the bias correction
        square = buffers["max_exp_avg_sq"] = maximum(state.max_exp_avg_sq, square)
    bias1, bias2 = 1 - beta1**state.step, 1 - beta2**state.step
    root = sqrt(bias2)
    new_param = any_of(
        param - lr * (mean / bias1) / (sqrt(square / bias2) + eps),
        param - lr * root / bias1 * mean / (sqrt(square) + eps * root),
    )
    return new_param, buffers


_BUFFERS = {
    "exp_avg": Buffer(),
    "exp_avg_sq": Buffer(squared=True),
    "max_exp_avg_sq": Buffer(needs="amsgrad", squared=True),
}
ADAM = Rule(declared.ADAM, _BUFFERS, update, uses_step=lambda options: True)
ADAMW = Rule(declared.ADAMW, _BUFFERS, decoupled_update, uses_step=lambda options: True)
