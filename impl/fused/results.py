"""The buffers that a kernel writes to, and the column sums that finish a gradient."""

import math
from collections.abc import Collection, Sequence
from typing import Any, ClassVar

from truestep.impl.numbers import Array, DType
from truestep.impl.ops.kernels import KernelCall
from truestep.impl.simd.launch import Launch, Part, Split, buffer
from truestep.impl.simd.vectors import DOUBLE, Int, Pointer, least, loop, spans


def gradient_buffers(call: KernelCall, without: Collection[int] = ()) -> list[Array | None]:
    """One for each wanted gradient."""
    return [
        buffer(x, call.dtype) if call.wanted[at] and x is not None and at not in without else None
        for at, x in enumerate(call.shapes)
    ]


def or_spare(gradient: Array | None, like: Array) -> Array:
    """Room for a gradient that is worked out along with the others, even if it is not wanted."""
    return buffer(like.shape, like.dtype) if gradient is None else gradient


class OneGradient:
    """A kernel of two launches, for an op whose first input alone has a gradient."""

    _rereads: ClassVar[slice] = slice(0)  # the inputs that follow the cotangent
    _forward: Launch
    _backward: Launch  # only if `_gradient` is wanted

    def __init__(self, call: KernelCall) -> None:
        self._out, self._gradients = buffer(call.output_shape, call.dtype), gradient_buffers(call)
        self._gradient = self._gradients[0]

    def forward(self, *inputs: Any) -> Array:
        self._forward(*inputs)
        return self._out

    def backward(self, cotangent: Array, *inputs: Any) -> Sequence[Array | None]:
        if self._gradient is not None:
            self._backward(cotangent, *inputs[self._rereads])
        return self._gradients


_BAND = 128  # columns; their sums stay in the nearest cache while the rows pass


def _sum_columns(
    part: Part, matrix: Pointer, *, out: Pointer, sums: Pointer, rows: Int, columns: Int
) -> None:
    sums += part.thread * _BAND
    for band in part.items((columns + _BAND - 1) // _BAND):
        start = band * _BAND
        width = least(columns - start, _BAND)
        sums.clear(width)
        for row in loop(rows):
            for at in spans(width):
                sums[at] += (matrix + row * columns + start)[at]
        (out + start).copy_from(sums, width)


def column_sums(out: Array, rows: int, dtype: DType) -> Launch:
    """Adds up, in float64, the `rows` rows of a given array of `dtype`."""
    split = Split.of(math.ceil(out.size / _BAND), rows * min(out.size, _BAND))
    sums = buffer((split.shares, _BAND), DOUBLE)
    return Launch(_sum_columns, dtype, split, out=out, sums=sums, rows=rows, columns=out.size)


class PartialSums:
    """A row for each part of a job to add to. The rows are then added up in order."""

    def __init__(self, out: Array, split: Split, dtype: DType = DOUBLE) -> None:
        self.rows = buffer((split.parts, out.size), dtype)
        self._add_up = column_sums(out, split.parts, dtype)

    def finish(self) -> None:
        self._add_up(self.rows)
