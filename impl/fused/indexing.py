"""Kernels that move elements, with their subscripts worked out once and their buffers reused."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from truestep.core.shapes import axis_of, with_size
from truestep.impl.fused.results import OneGradient, gradient_buffers
from truestep.impl.numbers import Array
from truestep.impl.ops.kernels import KernelCall
from truestep.impl.simd.launch import Fixed, Launch, Part, Split, buffer
from truestep.impl.simd.vectors import Int, Pointer, loop, spans, when

_MAX_PARTS = 8  # of an embedding's VJP; each reads the whole index


def _scatter_rows(
    part: Part,
    cotangent: Pointer,
    index: Pointer,
    *,
    out: Pointer,
    count: Int,
    rows: Int,
    width: Int,
    padding: Int,
) -> None:
    first, last = part.bounds(rows)
    (out + first * width).clear((last - first) * width)
    for position in loop(count):
        row = index.integer(position)
        with when((row >= first) & (row < last) & row.differs(padding)):
            for at in spans(width):
                (out + row * width)[at] += (cotangent + position * width)[at]


class EmbeddingKernel:
    """Each part of the VJP owns some rows of the weight, and adds to them in order."""

    def __init__(self, call: KernelCall) -> None:
        (rows, width), padding = call.shape(1), call.attributes["padding_idx"]
        self._call, self._gradients = call, gradient_buffers(call)
        self._out = buffer(call.output_shape, call.dtype)
        if call.wanted[1]:
            sizes: dict[str, Any] = {"count": self._out.size // width, "rows": rows, "width": width}
            sizes.update(padding=-1 if padding is None else padding % rows)
            split = Split.of(rows, width + self._out.size // rows, _MAX_PARTS)
            self._backward = Launch(
                _scatter_rows, call.dtype, split, out=self._gradients[1], **sizes
            )

    def forward(self, *inputs: Any) -> Array:
        call = self._call
        index = call.op.discrete(0, inputs[0], call.shapes, call.attributes)
        np.take(inputs[1], index, 0, self._out, mode="clip")  # to raise, it would copy `out`
        return self._out

    def backward(self, cotangent: Array, *inputs: Any) -> Sequence[Array | None]:
        if self._gradients[1] is not None:
            self._backward(cotangent, inputs[0])
        return self._gradients


_GATHER_WORK = 8  # for each element, which moves on its own


def _moves(
    stack: Int, index: Pointer, length: Int, count: Int, width: Int | int
) -> Iterator[tuple[Int, Int]]:
    """The position of each result of a stack, in order, and that of its source."""
    for row in loop(count):
        for column in loop(width):
            at = (stack * count + row) * width + column
            yield at, (stack * length + index.integer(at)) * width + column


def _gather(
    part: Part, input: Pointer, index: Pointer, *, out: Pointer, stacks: Int, **sizes: Int
) -> None:
    for stack in part.items(stacks):
        for at, source in _moves(stack, index, **sizes):
            out[at] = input[source]


def _scatter_add(
    part: Part, cotangent: Pointer, index: Pointer, *, out: Pointer, stacks: Int, **sizes: Int
) -> None:
    size = sizes["length"] * sizes["width"]
    for stack in part.items(stacks):
        (out + stack * size).clear(size)
        for at, source in _moves(stack, index, **sizes):
            out[source] += cotangent[at]


def _axis(call: KernelCall) -> int:
    return axis_of(len(call.shape(0)), call.attributes["dim"])


class GatherKernel(OneGradient):
    """For an index that differs from the input in shape only along `dim`."""

    _rereads = slice(1, 2)

    def __init__(self, call: KernelCall) -> None:
        super().__init__(call)
        self._call, shape, axis = call, call.shape(0), _axis(call)
        stacks = math.prod(shape[:axis])
        job = call.dtype, Split.of(stacks, _GATHER_WORK * self._out.size // stacks)
        width = math.prod(shape[axis + 1 :])
        sizes: dict[str, Any] = {"stacks": stacks, "width": width if width > 1 else Fixed(1)}
        sizes.update(length=shape[axis], count=call.shape(1)[axis])
        self._forward = Launch(_gather, *job, out=self._out, **sizes)
        if call.wanted[0]:
            self._backward = Launch(_scatter_add, *job, out=self._gradient, **sizes)

    @classmethod
    def bind(cls, call: KernelCall) -> Self | None:
        input, index = (with_size(call.shape(at), _axis(call), 1) for at in (0, 1))
        return cls(call) if input == index else None

    def forward(self, *inputs: Any) -> Array:
        call = self._call
        call.op.discrete(1, inputs[1], call.shapes, call.attributes)
        return super().forward(*inputs)


class ReshapeKernel:
    def __init__(self, call: KernelCall) -> None:
        self._shape, self._is_wanted = call.output_shape, call.wanted[0]
        self._copies: dict[bool, Array] = {}

    def forward(self, *inputs: Any) -> Array:
        return self._packed(inputs[0], False).reshape(self._shape)

    def backward(self, cotangent: Array, *inputs: Any) -> Sequence[Array | None]:
        return [self._packed(cotangent, True).reshape(inputs[0].shape) if self._is_wanted else None]

    def _packed(self, values: Array, is_cotangent: bool) -> Array:
        if values.flags.c_contiguous:
            return values
        if is_cotangent not in self._copies:
            self._copies[is_cotangent] = buffer(values.shape, values.dtype)
        self._copies[is_cotangent][...] = values
        return self._copies[is_cotangent]


class TransposeKernel:
    def __init__(self, call: KernelCall) -> None:
        self._axes = list(range(len(call.shape(0))))
        if self._axes:
            first, second = call.attributes["dim0"], call.attributes["dim1"]
            self._axes[first], self._axes[second] = self._axes[second], self._axes[first]
        self._is_wanted = call.wanted[0]

    def forward(self, *inputs: Any) -> Array:
        swapped: Array = inputs[0].transpose(self._axes)
        return swapped

    def backward(self, cotangent: Array, *inputs: Any) -> Sequence[Array | None]:
        return [cotangent.transpose(self._axes) if self._is_wanted else None]


class SliceKernel:
    """The zeros around its gradient are written once."""

    def __init__(self, call: KernelCall) -> None:
        shape, given = call.shape(0), call.attributes
        span = slice(given["start"], given["end"], given["step"])
        self._subscript = (*[slice(None)] * (given["dim"] % len(shape)), span)
        self._gradient = np.zeros(shape, call.dtype) if call.wanted[0] else None

    def forward(self, *inputs: Any) -> Array:
        part: Array = inputs[0][self._subscript]
        return part

    def backward(self, cotangent: Array, *inputs: Any) -> Sequence[Array | None]:
        if self._gradient is not None:
            self._gradient[self._subscript] = cotangent
        return [self._gradient]
