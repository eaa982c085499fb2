"""RMSprop (Tieleman and Hinton, 2012), with momentum and the centered form (Graves, 2013)."""

from typing import Any

from truestep.core import options as declared
from truestep.spec.arithmetic.expression import Expression
from truestep.spec.arithmetic.primitives import average, sqrt
from truestep.spec.optim.rule import Buffer, Rule, Update, with_decay


def update(param: Expression, grad: Expression, state: Any, options: Any) -> Update:
    grad = with_decay(grad, param, options)
    spread = average(state.square_avg, grad * grad, options.alpha)
    buffers = {"square_avg": spread}
    if options.centered:
        mean = buffers["grad_avg"] = average(state.grad_avg, grad, options.alpha)
        spread = spread - mean * mean
    direction = grad / (sqrt(spread) + options.eps)
    if options.momentum:
        direction = options.momentum * state.momentum_buffer + direction
        buffers["momentum_buffer"] = direction
    return param - options.lr * direction, buffers


RMSPROP = Rule(
    declared.RMSPROP,
    {
        "square_avg": Buffer(squared=True),
        "grad_avg": Buffer(needs="centered"),
        "momentum_buffer": Buffer(needs="momentum"),
    },
    update,
)
