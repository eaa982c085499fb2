"""The built-in ops. Each file gives the definitions first, then the admitted forms and VJPs."""

from collections.abc import Mapping, Sequence
from typing import Any

from truestep.core.op_table import ATTENTION_WITH_LSE, OPS
from truestep.core.signatures import OpSignature
from truestep.spec.ops import (
    activations,
    attention,
    choices,
    elementwise,
    gates,
    linear_loss,
    losses,
    norms,
    products,
    reductions,
    rotary,
    shaping,
)
from truestep.spec.ops.op import Op, Trace

_FILES = (
    *(activations, attention, choices, elementwise, gates, linear_loss, losses),
    *(norms, products, reductions, rotary, shaping),
)
_SIGNATURES = {x.name: x for x in (*OPS.values(), ATTENTION_WITH_LSE)}
_BUILT_IN = {
    _SIGNATURES[x.name]: x for file in _FILES for x in vars(file).values() if isinstance(x, Op)
}


def defined(op: OpSignature) -> Op:
    """The op itself, or the built-in one with this signature."""
    return op if isinstance(op, Op) else _BUILT_IN[op]


def trace(op: OpSignature, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> Trace:
    return defined(op).trace(inputs, attributes)
