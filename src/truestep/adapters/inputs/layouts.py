"""Arrays placed inside a larger buffer, whose other cells show a stray write."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from truestep.core.shapes import Shape
from truestep.judge.arrays import Array, bits, to_numpy

LAYOUTS = ("contiguous", "offset", "strided", "transposed", "reversed")
# A cotangent may also be "expanded": one value with strides of 0, as the backward of a sum gives.
SENTINEL = 1.5  # a number of every format, and small enough that an update would move it
_MARGIN = 64  # elements on either side: at least one vector


@dataclass(frozen=True, eq=False)
class GuardedArray:
    """`array` is a view of `buffer`; `strides` and `offset` count elements."""

    array: Array
    buffer: Array
    strides: tuple[int, ...]
    offset: int
    layout: str
    is_frozen: bool = False  # no gradient is wanted of it
    _copies: list[Any] = field(default_factory=list, repr=False)

    @property
    def cell(self) -> "GuardedArray":
        """The one element of an expanded array."""
        return GuardedArray(self.buffer[self.offset, ...], self.buffer, (), self.offset, "offset")

    def follow(self, copy: Any) -> None:
        """The target works on `copy`, which is the whole buffer on a GPU."""
        self._copies[:] = [copy]

    def refresh(self) -> None:
        for copy in self._copies:
            bits(self.buffer)[...] = bits(to_numpy(copy, "the buffer"))

    def is_intact(self) -> bool:
        """Whether every cell outside the array still holds the sentinel. It refreshes first."""
        self.refresh()
        mark = bits(np.array(SENTINEL, self.buffer.dtype))
        own = self.cell.array if self.layout == "expanded" else self.array
        changed = [np.count_nonzero(bits(each) != mark) for each in (self.buffer, own)]
        return bool(changed[0] == changed[1])


def place(values: Array, layout: str = "contiguous", is_frozen: bool = False) -> GuardedArray:
    """A copy of `values` in the given layout."""
    shape = values.shape
    if layout == "transposed":
        strides = _row_major(shape[::-1])[::-1]
    elif layout == "strided" and shape:
        # Every second cell, and a gap after each row, so that no single stride walks the array.
        strides = (*_row_major((*shape[:-1], 2 * shape[-1] + 1))[:-1], 2)
    else:
        strides = _row_major(shape)
    span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
    offset = _MARGIN + (layout == "offset")
    # Code that walks forward from a reversed array's first element must stay inside the buffer.
    buffer = _aligned(offset + span * (1 + (layout == "reversed")) + _MARGIN, values)
    if layout == "reversed":
        strides, offset = tuple(-each for each in strides), offset + span - 1
    if layout == "expanded":  # in a buffer of full length, for code that ignores the strides
        strides = (0,) * len(shape)
    in_bytes = [each * values.itemsize for each in strides]
    array = np.ndarray(shape, values.dtype, buffer, offset * values.itemsize, in_bytes)
    array[...] = values
    return GuardedArray(array, buffer, strides, offset, layout, is_frozen)


def _row_major(shape: Shape) -> tuple[int, ...]:
    return tuple(math.prod(max(n, 1) for n in shape[axis + 1 :]) for axis in range(len(shape)))


def _aligned(length: int, like: Array) -> Array:
    """Sentinels that start on a cache line, so that a kernel takes the same path in every run."""
    raw = np.empty(length * like.itemsize + 64, np.uint8)
    start = -raw.ctypes.data % 64
    buffer = raw[start : start + length * like.itemsize].view(like.dtype)
    buffer.fill(SENTINEL)
    return buffer
