"""RMSprop (Tieleman and Hinton, 2012), with momentum and the centered form (Graves, 2013)."""

from functools import partial
from typing import Any

from truestep.core.options import RuleOptions
from truestep.spec.arithmetic.expression import Expression
from truestep.spec.arithmetic.primitives import average
from truestep.spec.optim.adagrad import over_root
from truestep.spec.optim.decay import with_decay
from truestep.spec.optim.rule import Buffer, Rule, Update
from truestep.spec.optim.sgd import into_momentum, out_of_momentum


def descend(switches: Any, param: Expression, grad: Expression, state: Any, options: Any) -> Update:
    spread = average(state.square_avg, grad * grad, options.alpha)
    buffers = {"square_avg": spread}
    if options.centered:
        mean = buffers["grad_avg"] = average(state.grad_avg, grad, options.alpha)
        spread = spread - mean * mean
    direction = over_root(grad, spread, options.eps, switches)
    if not options.momentum:
        return param - options.lr * direction, buffers
    push = into_momentum(direction, options.lr, switches)
    buffer = buffers["momentum_buffer"] = options.momentum * state.momentum_buffer + push
    return param - out_of_momentum(buffer, options.lr, switches), buffers


def rule(options: RuleOptions, switches: Any) -> Rule:
    buffers = {
        "square_avg": Buffer(initial=int(switches.start == "one"), squared=True),
        "grad_avg": Buffer(needs="centered"),
        "momentum_buffer": Buffer(needs="momentum"),
    }
    return Rule(options, buffers, with_decay(partial(descend, switches), switches.decay))
