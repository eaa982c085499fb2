"""Dropout, which is its own VJP."""

from collections.abc import Sequence
from typing import Any, Self

from truestep.impl.fused.elementwise import own_spans, vector_split
from truestep.impl.fused.sums import gradient_buffers
from truestep.impl.numbers.dtypes import Array
from truestep.impl.ops.arrays import constant
from truestep.impl.ops.kernels import Call
from truestep.impl.simd.code import Int
from truestep.impl.simd.launch import Launch, Part, buffer
from truestep.impl.simd.memory import Pointer
from truestep.impl.simd.vectors import BOOL, Vector, where


def _keep(
    part: Part, values: Pointer, mask: Pointer, *, out: Pointer, size: Int, divisor: Vector
) -> None:
    mask, divisor = Pointer(mask.address, BOOL), divisor.astype(out.dtype)
    for at in own_spans(part, size):
        out[at] = where(mask.flags(at), values[at] / divisor, 0)


class Dropout:
    def __init__(self, call: Call) -> None:
        self._out, self._gradients = buffer(call.shape(0), call.dtype), gradient_buffers(call)
        size, divisor = self._out.size, float(constant(1 - call.attributes["p"], self._out))
        self._forward, *self._backward = (
            Launch(_keep, call.dtype, vector_split(size), out=out, size=size, divisor=divisor)
            for out in (self._out, self._gradients[0])
            if out is not None
        )

    @classmethod
    def bind(cls, call: Call) -> Self | None:
        return cls(call) if call.attributes["p"] < 1 else None

    def forward(self, *inputs: Any) -> Array:
        self._forward(*inputs)
        return self._out

    def backward(self, cotangent: Array, *inputs: Any) -> Sequence[Array | None]:
        for launch in self._backward:
            launch(cotangent, inputs[1])
        return self._gradients
