"""Gated activations. On two inputs they also run on the vectors of `simd/`."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import numpy as np

from truestep.impl.numbers import Array
from truestep.impl.ops import activations
from truestep.impl.ops.calling import op, vjp
from truestep.impl.ops.kernels import ARRAY_FORMS, Linearized

__all__ = ["geglu", "geglu_vjp", "swiglu", "swiglu_vjp"]

Half = Literal["first", "second"]


def _gated(
    activation: Callable[[Array], Linearized], gate: Array, up: Array | None, gate_half: Half
) -> Linearized:
    if up is None:
        order, width = 1 if gate_half == "first" else -1, gate.shape[-1] // 2
        gate, up = (gate[..., :width], gate[..., width:])[::order]
        apart = _gated(activation, gate, up, gate_half)
        by_halves = [each for each in apart.pullbacks[::order] if each]
        return Linearized(
            apart.value, lambda u: np.concatenate([x(u) for x in by_halves], -1), None
        )
    active = activation(gate)
    (by_gate,) = active.pullbacks
    assert by_gate is not None
    return Linearized(active.value * up, lambda u: by_gate(u) * up, lambda u: u * active.value)


@op
def swiglu(gate: Array, up: Array | None = None, *, gate_half: Half = "first") -> Linearized:
    """silu(gate)·up. With no `up`, the two are the halves of the last axis of `gate`."""
    return _gated(ARRAY_FORMS[activations.silu.__name__], gate, up, gate_half)


@op
def geglu(
    gate: Array,
    up: Array | None = None,
    approximate: Literal["none", "tanh"] = "none",
    *,
    gate_half: Half = "first",
) -> Linearized:
    """As `swiglu`, with gelu."""
    gelu = partial(ARRAY_FORMS[activations.gelu.__name__], approximate=approximate)
    return _gated(gelu, gate, up, gate_half)


swiglu_vjp = vjp(swiglu)
geglu_vjp = vjp(geglu)
