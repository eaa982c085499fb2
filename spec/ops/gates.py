"""Gated activations: SwiGLU and GeGLU, on two inputs or on the halves of one."""

from functools import partial
from typing import Any

import numpy as np

from truestep.core.op_table import OPS
from truestep.spec.arithmetic.expression import Expression
from truestep.spec.arithmetic.forms import any_of, saved
from truestep.spec.arithmetic.tensors import reshape, select
from truestep.spec.ops.activations import gelu, silu
from truestep.spec.ops.op import Gradients, Op, Optional
from truestep.spec.ops.own import define_op


@define_op(OPS["swiglu"])
def swiglu(gate: Expression, up: Optional, *, gate_half: str) -> Any:
    gate, up = _apart(gate, up, gate_half)
    return silu(gate) * up


@define_op(OPS["geglu"])
def geglu(gate: Expression, up: Optional, *, approximate: str, gate_half: str) -> Any:
    gate, up = _apart(gate, up, gate_half)
    return gelu(gate, approximate) * up


def _apart(gate: Expression, up: Optional, gate_half: str) -> tuple[Expression, Expression]:
    if up is not None:
        return gate, up
    width = gate.shape[-1] // 2
    first, second = gate[..., :width], gate[..., width:]
    return (first, second) if gate_half == "first" else (second, first)


# Admitted forms and VJPs. Unfused code stores the activation, and later its cotangent.


def _times(active: Expression, factor: Expression) -> Expression:
    return any_of(active * factor, saved(active) * factor)


def _forms(
    activation: Op, gate: Expression, up: Optional, *, gate_half: str, **own: str
) -> Expression:
    gate, up = _apart(gate, up, gate_half)
    return _times(activation(gate, **own), up)


def _vjp(
    activation: Op, u: Expression, given: Expression, up: Optional, *, gate_half: str, **own: str
) -> Gradients:
    (gate, factor), through = _apart(given, up, gate_half), activation.equations.vjp
    assert through is not None
    by_gate = any_of(*(through(each, gate, **own)[0] for each in (u * factor, saved(u * factor))))
    both = by_gate, _times(activation(gate, **own), u)
    if up is not None:
        return both
    # Unlike a concatenation, a choice can be cut into tiles.
    halves = (reshape(each, (*each.shape[:-1], 1, each.shape[-1])) for each in both)
    is_gate = np.array([["first"], ["second"]]) == gate_half
    return reshape(select(is_gate, *halves), given.shape), None


for _gated, _activation in ((swiglu, silu), (geglu, gelu)):
    _gated.define_forms(partial(_forms, _activation))
    _gated.define_vjp(partial(_vjp, _activation))
