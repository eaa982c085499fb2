"""Moves, with their subscripts worked out once and their buffers reused."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from truestep.impl.numbers.dtypes import Array
from truestep.impl.ops.kernels import Call
from truestep.impl.simd.launch import buffer


class Reshape:
    def __init__(self, call: Call) -> None:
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


class Transpose:
    def __init__(self, call: Call) -> None:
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


class Slice:
    """The zeros around its gradient are written once."""

    def __init__(self, call: Call) -> None:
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
