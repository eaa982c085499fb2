"""Weight decay and `maximize`, which wrap the same step in every rule."""

from typing import Any

from truestep.spec.arithmetic.expression import Expression
from truestep.spec.optim.rule import Equations, Update


def with_decay(descend: Equations, kind: str) -> Equations:
    """`kind` is the switch. The decay pulls toward zero under `maximize` too."""

    def update(param: Expression, grad: Expression, state: Any, options: Any) -> Update:
        grad, decay = -grad if options.maximize else grad, options.weight_decay
        if not decay:
            return descend(param, grad, state, options)
        if kind == "coupled":
            return descend(param, grad + decay * param, state, options)
        shrink = decay if kind.endswith("unscaled") else options.lr * decay
        if not kind.startswith("after"):
            return descend(param - shrink * param, grad, state, options)
        new, buffers = descend(param, grad, state, options)
        return new - shrink * new, buffers

    return update
