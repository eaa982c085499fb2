"""Lays out the map of an output's errors: a picture with a pixel for each cell, and its axes.

Every cell is drawn at one size, so that a short last one, where a kernel's tail goes wrong, shows.
"""

import base64
import math
import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from truestep.core.shapes import Shape
from truestep.judge.arrays import Array
from truestep.judge.results import ErrorMap

# Each colour, and the largest ratio that it stands for. Within the limit they are pale and blue,
# and over it dark and warm, so that the break shows in grey and to colour-blind readers too.
SCALE = {
    "#fbfcfe": 1e-3,
    "#eaf2f9": 1e-2,
    "#d5e5f3": 1e-1,
    "#b4d2ea": 1.0,
    "#f07800": 1e1,
    "#d43d0a": 1e2,
    "#a3102c": 1e3,
    "#6b0f55": math.inf,
}
NOT_FINITE = "#000000"

_PLOT = 512, 384  # the most pixels across and down
_LARGEST_CELL = 32  # pixels
_ROW_LABEL, _COLUMN_LABEL, _BLOCK = 22, 64, 10  # the least pixels from one to the next


class Tick(NamedTuple):
    place: str  # along the axis, as a percentage
    label: str


class HeatMap:
    def __init__(self, errors: ErrorMap) -> None:
        self.output, self.shape, self.cell = errors.output, tuple(errors.shape), errors.cell
        self._ratios = ratios = np.asarray(errors.ratios, float)
        self._leading, self._last = self.shape[:-1], self.shape[-1:]
        self._extent = [count * size for count, size in zip(ratios.shape, self.cell, strict=True)]
        self.width, self.height = (
            count * min(max(most // count, 1), _LARGEST_CELL)
            for most, count in zip(_PLOT, ratios.shape[::-1], strict=True)
        )
        self._bad = [np.flatnonzero((ratios > 1).any(axis)).tolist() for axis in (1, 0)]

    def picture(self) -> str:
        """As the address of an image. An undecided cell is transparent."""
        colours = np.searchsorted(list(SCALE.values()), self._ratios)  # NaN sorts after them all
        colours[self._ratios == math.inf] = len(SCALE) + 1
        palette = [*(f"{each}ff" for each in SCALE), "#00000000", f"{NOT_FINITE}ff"]
        return f"data:image/png;base64,{base64.b64encode(_png(colours, palette)).decode()}"

    def row_ticks(self) -> list[Tick]:
        return _ticks(self._leading, self._extent[0], self.height / _ROW_LABEL, self.cell[0])

    def column_ticks(self) -> list[Tick]:
        return _ticks(self._last, self._extent[1], self.width / _COLUMN_LABEL, self.cell[1])

    def dividers(self) -> Iterator[tuple[str, bool]]:
        """Where each head or batch begins, and whether it is of the outermost such axis."""
        rows = math.prod(self._leading)
        sizes = {x for x in _strides(self._leading) if 1 < x < rows}
        shown = sorted(x for x in sizes if x / self._extent[0] * self.height >= _BLOCK)
        for row in range(shown[0], rows, shown[0]) if shown else ():
            yield f"{row / self._extent[0]:.3%}", row % shown[-1] == 0

    def frame(self) -> list[str]:
        """The top, right, bottom and left margins around the cells that are over the limit."""
        if not self._bad[0]:
            return []
        (top, bottom), (left, right) = (
            (bad[0] / count, 1 - (bad[-1] + 1) / count)
            for bad, count in zip(self._bad, self._ratios.shape, strict=True)
        )
        return [f"{each:.3%}" for each in (top, right, bottom, left)]

    def finding(self) -> str:
        ratios, unit = self._ratios, "element" if self.cell == (1, 1) else "cell"
        among = f"of {ratios.size:,} {unit}{'s' * (ratios.size > 1)}"
        parts = [f"Over the limit: {np.count_nonzero(ratios > 1):,} {among}"]
        if self._bad[0] and set(slices := self._slices()) - {":"}:
            parts[0] += f", within {self.output}[{', '.join(slices)}]"
        if (worst := ratios[np.isfinite(ratios)].max(initial=0)) > 1:
            parts.append(f"The worst error is {worst:.3g} times the error allowed")
        for name, cells in (("NaN or infinite", np.isinf(ratios)), ("Undecided", np.isnan(ratios))):
            parts += [f"{name}: {np.count_nonzero(cells):,}"] * bool(cells.any())
        return ". ".join(parts) + "."

    def _slices(self) -> list[str]:
        """The least slice of each axis that holds every cell that is over the limit."""
        slices = []
        for axes, bad, size in zip((self._leading, self._last), self._bad, self.cell, strict=True):
            runs = [(at * size, min((at + 1) * size, math.prod(axes)) - 1) for at in bad]
            for length, stride in zip(axes, _strides(axes), strict=True):
                ends = [[divmod(each // stride, length) for each in run] for run in runs]
                low, high = min(x[0][1] for x in ends), max(x[1][1] for x in ends)
                wraps = any(first[0] != last[0] for first, last in ends)
                is_whole = wraps or high - low + 1 == length
                slices.append(":" if is_whole else f"{low}:{high + 1}" if high > low else str(low))
        return slices


def _strides(axes: Shape) -> list[int]:
    return [math.prod(axes[at + 1 :]) for at in range(len(axes))]


def _ticks(axes: Shape, extent: int, most: float, cell: int) -> list[Tick]:
    """Up to about `most` indices into `axes`, at powers of two, where tiles tend to begin."""
    strides, gap = _strides(axes), extent / most
    starts = [0] if axes else []
    for length, stride in zip(axes, strides, strict=True):
        step = 1 << (math.ceil(gap / stride) - 1).bit_length()
        # An index that would crowd the start of the next block is left out.
        last = length - (gap / stride if starts[1:] else 1)
        starts = [x + at * stride for x in starts for at in range(0, max(int(last), 0) + 1, step)]
        if step > 1:
            break
    middle = 0.5 if cell == 1 else 0
    return [
        Tick(
            f"{(start + middle) / extent:.3%}",
            ", ".join(str(start // x % y) for x, y in zip(strides, axes, strict=True)),
        )
        for start in starts
    ]


def _png(indices: Array, palette: Sequence[str]) -> bytes:
    """`palette` holds colours as #rrggbbaa."""
    colours = [bytes.fromhex(each[1:]) for each in palette]
    lines = np.pad(indices.astype(np.uint8), ((0, 0), (1, 0)))  # each starts with its filter, none
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", *indices.shape[::-1], 8, 3, 0, 0, 0),
        b"PLTE": b"".join(each[:3] for each in colours),
        b"tRNS": b"".join(each[3:] for each in colours),
        b"IDAT": zlib.compress(lines.tobytes()),
        b"IEND": b"",
    }
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
        for name, data in chunks.items()
    )
