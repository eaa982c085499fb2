"""Rotary embedding, a row at a time. Its VJP is the same kernel, with other sines."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from truestep.core.families import rotated_width
from truestep.impl.cpu import ir
from truestep.impl.fused.results import gradient_buffers
from truestep.impl.numbers import Array
from truestep.impl.ops.kernels import KernelCall
from truestep.impl.simd.launch import Launch, Part, Split, buffer
from truestep.impl.simd.vectors import DOUBLE, LANES, Int, Pointer, Vector, spans


def _turn(
    part: Part,
    input: Pointer,
    cosines: Pointer,
    sines: Pointer,
    *,
    out: Pointer,
    table_rows: Pointer,
    rows: Int,
    features: Int,
    width: Int,
    interleaved: bool,
) -> None:
    """The tables have a column for each feature that is turned, and the sines have their signs."""
    for row in part.items(rows):
        x, result = input + row * features, out + row * features
        cos, sin = (each + table_rows.integer(row) * width for each in (cosines, sines))
        if interleaved:
            for at in spans(width):
                partners = Vector(ir.shuffle(x[at].lanes, [each ^ 1 for each in range(LANES)]))
                result[at] = x[at] * cos[at] + partners * sin[at]
        else:
            for first in spans(width // 2):
                second = first.moved(width // 2)
                for at, partner in ((first, second), (second, first)):
                    result[at] = x[at] * cos[at] + x[partner] * sin[at]
        (result + width).copy_from(x + width, features - width)


class RopeKernel:
    def __init__(self, call: KernelCall) -> None:
        (*leading, features), (*shared, columns) = call.shape(0), call.shape(1)
        self._out, self._gradients = buffer(call.shape(0), call.dtype), gradient_buffers(call)
        width, interleaved = (
            rotated_width(call.shapes, call.attributes),
            call.attributes["interleaved"],
        )
        self._pairs = partial(_by_member, interleaved=interleaved)
        self._is_full = columns == width
        self._tables = [buffer((math.prod(shared), width), call.dtype) for _ in range(2)]
        numbers = np.arange(math.prod(shared), dtype=np.int64).reshape(shared)
        table_rows = np.broadcast_to(numbers, leading).flatten().view(DOUBLE)  # a pointer's dtype
        sizes: dict[str, Any] = {"rows": table_rows.size, "features": features, "width": width}
        sizes.update(table_rows=table_rows, interleaved=interleaved)
        into = partial(Launch, _turn, call.dtype, Split.of(table_rows.size, features), **sizes)
        self._forward = into(out=self._out)
        self._backward = into(out=self._gradients[0]) if call.wanted[0] else None

    def _laid(self, cos: Array, sin: Array, is_back: bool) -> list[Array]:
        """Going forward, a pair's first member takes minus its sine. Going back, its partner's."""
        cosines, sines = map(self._pairs, self._tables)
        cos, sin = (x.reshape(len(cosines), -1) for x in (cos, sin))
        cos, sin = (self._pairs(x) if self._is_full else x[:, None] for x in (cos, sin))
        cosines[...], sines[...] = cos, sin[:, ::-1] if is_back else sin
        sines[:, int(is_back)] *= -1
        return self._tables

    @np.errstate(all="ignore")
    def forward(self, *inputs: Any) -> Array:
        self._forward(inputs[0], *self._laid(inputs[1], inputs[2], is_back=False))
        return self._out

    @np.errstate(all="ignore")
    def backward(self, cotangent: Array, *inputs: Any) -> Sequence[Array | None]:
        if self._backward:
            self._backward(cotangent, *self._laid(inputs[1], inputs[2], is_back=True))
        return self._gradients


def _by_member(table: Array, interleaved: bool) -> Array:
    """A view along the axes (row, member of a pair, pair)."""
    return table.reshape(len(table), -1, 2).mT if interleaved else table.reshape(len(table), 2, -1)
