"""Stochastic gradient descent, with momentum, dampening and Nesterov's look-ahead."""

from functools import partial
from typing import Any

from truestep.core.options import RuleOptions
from truestep.spec.arithmetic.expression import Expression
from truestep.spec.arithmetic.forms import saved
from truestep.spec.optim.decay import with_decay
from truestep.spec.optim.rule import Buffer, Rule, Update


def descend(switches: Any, param: Expression, grad: Expression, state: Any, options: Any) -> Update:
    if not options.momentum:
        return param - options.lr * grad, {}
    push = into_momentum(grad, options.lr, switches)
    damped = (1 - options.dampening) * push
    if state.momentum_buffer is None:
        buffer = saved(damped if switches.first_step == "damped" else push)
    else:
        buffer = options.momentum * state.momentum_buffer + damped
    direction = push + options.momentum * buffer if options.nesterov else buffer
    return param - out_of_momentum(direction, options.lr, switches), {"momentum_buffer": buffer}


def into_momentum(direction: Expression, lr: Expression, switches: Any) -> Expression:
    if switches.rate == "outside":
        return direction
    return lr * direction if switches.rate == "inside" else -lr * direction


def out_of_momentum(buffer: Expression, lr: Expression, switches: Any) -> Expression:
    if switches.rate == "outside":
        return lr * buffer
    return buffer if switches.rate == "inside" else -buffer


def rule(options: RuleOptions, switches: Any) -> Rule:
    buffers = {"momentum_buffer": Buffer(initial=None, needs="momentum")}
    return Rule(options, buffers, with_decay(partial(descend, switches), switches.decay))
