"""Stochastic gradient descent, with momentum, dampening and Nesterov's look-ahead."""

from typing import Any

from truestep.core import options as declared
from truestep.spec.arithmetic.expression import Expression
from truestep.spec.arithmetic.forms import saved
from truestep.spec.optim.rule import Buffer, Rule, Update, with_decay


def update(param: Expression, grad: Expression, state: Any, options: Any) -> Update:
    grad = with_decay(grad, param, options)
    if not options.momentum:
        return param - options.lr * grad, {}
    if state.momentum_buffer is None:
        buffer = saved(grad)  # the first step is not damped
    else:
        buffer = options.momentum * state.momentum_buffer + (1 - options.dampening) * grad
    direction = grad + options.momentum * buffer if options.nesterov else buffer
    return param - options.lr * direction, {"momentum_buffer": buffer}


SGD = Rule(declared.SGD, {"momentum_buffer": Buffer(initial=None, needs="momentum")}, update)
