"""A padded copy of one channel, in which a convolution or a pooling reads its windows."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any, cast

import numpy as np

from truestep.core.windows import Sweep
from truestep.impl.numbers import DType
from truestep.impl.simd.launch import Fixed, Part, Split
from truestep.impl.simd.vectors import (
    LANES,
    Int,
    Pointer,
    loop,
    spans,
)

_SHUFFLED_STEPS = (1, 2)  # each has a variant of its own; the other steps share one


@dataclass(frozen=True)
class Plane:
    """One channel inside its padding. Each row has room to read a whole vector of windows."""

    planes: Pointer  # one for each thread
    lines: Int
    pitch: Int
    corner: Int  # where the channel starts
    height: Int
    width: Int
    rows: Int  # of windows
    columns: Int
    row_step: Int  # the elements from one row of windows to the next
    step: Int | int  # and from one window to the next
    tap_rows: Int
    tap_columns: Int
    tap_row_step: Int
    tap_step: Int

    @staticmethod
    def arguments(
        sweeps: tuple[Sweep, Sweep], split: Split, fill: float, dtype: DType
    ) -> dict[str, Any]:
        """The fields, for a `Launch`."""
        down, along = sweeps
        step, lines = _stride(along), _extent(down, down.count)
        pitch = _whole_vectors(_extent(along, _whole_vectors(along.count)))
        return {
            "planes": np.full((split.shares, lines, pitch), fill, dtype),
            "lines": lines,
            "pitch": pitch,
            "corner": down.before * pitch + along.before,
            "height": down.size,
            "width": along.size,
            "rows": down.count,
            "columns": along.count,
            "row_step": _stride(down) * pitch,
            "step": Fixed(step) if step in _SHUFFLED_STEPS else step,
            "tap_rows": down.kernel,
            "tap_columns": along.kernel,
            "tap_row_step": _dilation(down) * pitch,
            "tap_step": _dilation(along),
        }

    @property
    def cells(self) -> Int:
        return self.height * self.width

    @property
    def windows(self) -> Int:
        return self.rows * self.columns

    @property
    def tap_count(self) -> Int:
        return self.tap_rows * self.tap_columns

    def own(self, part: Part) -> Pointer:
        return self.planes + part.thread * self.lines * self.pitch

    def taps(self, part: Part) -> Iterator[tuple[Int, Pointer]]:
        """Each tap's number, in row order, and its cell in the first window."""
        for row in loop(self.tap_rows):
            for column in loop(self.tap_columns):
                cell = self.own(part) + row * self.tap_row_step + column * self.tap_step
                yield row * self.tap_columns + column, cell

    def unrolled(self, part: Part) -> list[Pointer]:
        """Those cells, where the taps are `Fixed`."""
        taps = product(*(range(cast(int, x)) for x in (self.tap_rows, self.tap_columns)))
        return [self.own(part) + self.tap_row_step * x + self.tap_step * y for x, y in taps]

    def load(self, part: Part, channel: Pointer) -> None:
        """The padding keeps what it was filled with."""
        for row in loop(self.height):
            for at in spans(self.width):  # a call of memcpy would take longer
                self._line(part, row)[at] = (channel + row * self.width)[at]

    def clear(self, part: Part) -> None:
        self.own(part).clear(self.lines * self.pitch)

    def store(self, part: Part, channel: Pointer) -> None:
        for row in loop(self.height):
            (channel + row * self.width).copy_from(self._line(part, row), self.width)

    def _line(self, part: Part, row: Int) -> Pointer:
        return self.own(part) + self.corner + row * self.pitch


def _whole_vectors(count: int) -> int:
    return math.ceil(count / LANES) * LANES


def _stride(sweep: Sweep) -> int:
    """With one window a stride can be of any size, and must not cost memory."""
    return sweep.stride if sweep.count > 1 else 1


def _dilation(sweep: Sweep) -> int:
    return sweep.dilation if sweep.kernel > 1 else 1


def _extent(sweep: Sweep, windows: int) -> int:
    reach = windows * _stride(sweep) + (sweep.kernel - 1) * sweep.dilation
    return max(sweep.before + sweep.size, reach)
