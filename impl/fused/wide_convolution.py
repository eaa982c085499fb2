"""Convolution between many channels, with no unfolded copy of its windows.

The result and both gradients are each a matrix product whose operands lie scattered in the tensors.
Tables of offsets say where, so one kernel serves any stride and dilation. A vector runs across
channels, so that a small image fills it as well as a large one.
"""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import product
from typing import Any, Self

import numpy as np

from truestep.core.shapes import Shape
from truestep.core.windows import Sweep, sweeps
from truestep.impl.cpu import ir
from truestep.impl.cpu.compiler import register_bytes
from truestep.impl.fused.convolution import BiasGradient
from truestep.impl.fused.results import gradient_buffers
from truestep.impl.numbers import Array, DType
from truestep.impl.ops.kernels import KernelCall
from truestep.impl.simd.launch import TERMS_PER_WORK, Fixed, Launch, Part, Split, buffer
from truestep.impl.simd.vectors import (
    DOUBLE,
    LANES,
    Int,
    Pointer,
    Running,
    Span,
    least,
    loop,
    multiply_add,
    spans,
    vector,
    when,
)

_FEWEST_CHANNELS = 32
_STRIP = 6  # rows, whose sums stay in three quarters of the registers
_MOST_STRIPS = 16  # of a tile
_DEPTH = 512  # terms, whose part of a panel stays in the cache for a whole tile

Tables = tuple[Array, Array]


def _pack(
    part: Part,
    right: Pointer,
    *,
    panels: Pointer,
    at_term: Pointer,
    at_column: Pointer,
    terms: Int,
    columns: Int,
    width: int,
) -> None:
    """A panel has the first term of `width` columns, then their second term, and so on."""
    blocks = (terms + _DEPTH - 1) // _DEPTH
    for item in part.items(columns // 8 * blocks):
        side, first = item % (columns // 8) * 8, item // (columns // 8) * _DEPTH
        sources = [right + at_column.integer(side + at) for at in range(8)]
        target = panels + side // width * width * terms + side % width
        for term in loop(least(first + _DEPTH, terms), first):
            offset = at_term.integer(term)
            for at, value in enumerate([each[offset] for each in sources]):
                (target + term * width)[at] = value


def _multiply(
    part: Part,
    left: Pointer,
    bias: Pointer,
    *,
    out: Pointer,
    panels: Pointer,
    tiles: Pointer,
    at_row: Pointer,
    at_term: Pointer,
    out_row: Pointer,
    out_column: Pointer,
    rows: Int,
    terms: Int,
    columns: Int,
    height: Int,
    width: int,
) -> None:
    tile, down = tiles + part.thread * height * width, (rows + height - 1) // height
    lanes = [Span(Int(ir.word(at))) for at in range(0, width, LANES)]
    for item in part.items((columns + width - 1) // width * down):
        top, side = item % down * height, item // down * width
        count = least(rows - top, height)
        tile.clear(count * width)
        for first, strip in (
            (x, y) for x in loop(terms, step=_DEPTH) for y in loop(count, 0, _STRIP)
        ):
            starts = [left + at_row.integer(top + strip + at) for at in range(_STRIP)]
            sums = [[Running(vector(0, out.dtype)) for _ in lanes] for _ in starts]
            for term in loop(least(first + _DEPTH, terms), first):
                offset, line = at_term.integer(term), panels + side * terms + term * width
                factors = [line[at] for at in lanes]
                for start, own in zip(starts, sums, strict=True):
                    shared = start[offset]
                    for total, factor in zip(own, factors, strict=True):
                        total.set(multiply_add(shared, factor, total.get()))
            for row, own in enumerate(sums):
                for at, total in zip(lanes, own, strict=True):
                    (tile + (strip + row) * width)[at] += total.get()
        own_columns = least(columns - side, width)
        with when(bias.address):
            for line in (tile + each * width for each in loop(count)):
                for at in spans(own_columns):
                    line[at] += (bias + side)[at]
        for column in loop(own_columns):
            target = out + out_column.integer(side + column)
            for strip in loop(count, step=_STRIP):
                for each in (strip + at for at in range(_STRIP)):
                    target[out_row.integer(top + each)] = (tile + column)[each * width]


class _ScatteredProduct:
    """out[row + column] = bias + Σ left[row + term]·right[term + column], in flat arrays.

    Each axis has two tables of offsets, for the arrays that it runs through in the order above.
    """

    def __init__(self, out: Array, rows: Tables, terms: Tables, columns: Tables) -> None:
        depth, across, dtype = len(terms[0]), len(columns[0]), out.dtype
        most = max(register_bytes() // (8 * LANES * dtype.itemsize), 1) * LANES
        width = math.ceil(across / math.ceil(across / most) / LANES) * LANES
        sizes: dict[str, Any] = {"terms": depth, "width": Fixed(width)}
        count, strips = math.ceil(across / width), math.ceil(len(rows[0]) / _STRIP)
        sizes["panels"] = buffer((count, depth, width), dtype)
        self._pack = Launch(
            _pack,
            dtype,
            Split.of(count * width // 8 * math.ceil(depth / _DEPTH), 8 * min(depth, _DEPTH)),
            at_term=_table(terms[1]),
            at_column=_table(columns[1], width),
            columns=count * width,
            **sizes,
        )
        height = _STRIP * min(math.ceil(count * strips / 16), _MOST_STRIPS)
        tiles = count * math.ceil(len(rows[0]) / height)
        split = Split.of(tiles, height * width * depth // TERMS_PER_WORK)
        sizes.update(rows=strips * _STRIP, columns=across, height=height, out=out)
        sizes.update(out_row=_table(rows[0], _STRIP), at_row=_table(rows[1], _STRIP))
        sizes.update(out_column=_table(columns[0]), at_term=_table(terms[0]))
        scratch = buffer((split.shares, height, width), dtype)
        self._multiply = Launch(_multiply, dtype, split, tiles=scratch, **sizes)

    def __call__(self, left: Array, right: Array, bias: Array | None = None) -> None:
        self._pack(right)
        self._multiply(left, bias)


def _table(offsets: Array, multiple: int = 1) -> Array:
    """Filled up with its last entry, whose result is then only written again."""
    return np.pad(offsets, (0, -len(offsets) % multiple), "edge").astype(np.int64).view(DOUBLE)


def _offsets(shape: Shape, *indices: Any) -> Array:
    """In an array of this shape, of every combination of the indices along its axes."""
    steps = (math.prod(shape[at + 1 :]) for at in range(len(shape)))
    scaled = (np.asarray(x) * step for x, step in zip(indices, steps, strict=True))
    return np.ravel(reduce(np.add.outer, scaled))


def _pad(
    part: Part, images: Pointer, *, out: Pointer, count: Int, size: Int, pitch: Int, **own: Int
) -> None:
    for image in part.items(count):
        for row in loop(own["height"]):
            source = images + (image * own["height"] + row) * own["width"]
            for at in spans(own["width"]):
                (out + image * size + row * pitch)[at] = source[at]


class _Padded:
    """A copy of some images, with so many zeros before and after along each of their two axes."""

    def __init__(self, shape: Shape, margins: Sequence[tuple[int, int]], dtype: DType) -> None:
        (*leading, height, width), (above, before) = shape, (x for x, _ in margins)
        self.shape = *leading, height + sum(margins[0]), width + sum(margins[1])
        self._values, self._copy = np.zeros(self.shape, dtype), None
        if self.shape != shape:
            count, pitch = math.prod(leading), self.shape[-1]
            sizes: dict[str, Any] = {"count": count, "height": height, "width": width}
            sizes.update(size=self.shape[-2] * pitch, pitch=pitch)
            corner = self._values.ravel()[above * pitch + before :]
            self._copy = Launch(_pad, dtype, Split.of(count, height * width), out=corner, **sizes)

    def __call__(self, images: Array) -> Array:
        if self._copy is None:
            return images
        self._copy(images)
        return self._values


def _phases(sweep: Sweep) -> list[tuple[Array, Array, Array, Array]]:
    """The cells along an axis that the same taps reach, and those taps.

    With each comes a number, and a cell's less a tap's is the window in which they meet.
    """
    cells, taps = np.arange(sweep.size), np.arange(sweep.kernel)
    (ahead, own), (behind, its) = (
        np.divmod(each, sweep.stride) for each in (cells + sweep.before, taps * sweep.dilation)
    )
    chosen = ((own == each, its == each) for each in np.intersect1d(own, its))
    return [(cells[x], ahead[x], taps[y], behind[y]) for x, y in chosen]


class WideConvolutionKernel:
    def __init__(self, call: KernelCall, both: tuple[Sweep, Sweep]) -> None:
        images, weights, results = call.shape(0), call.shape(1), call.output_shape
        self._out, self._gradients = buffer(results, call.dtype), gradient_buffers(call)
        self._input = _Padded(images, [(x.before, x.after) for x in both], call.dtype)
        batch, filters, channels = map(np.arange, (images[0], *weights[:2]))
        steps = [np.arange(x.count) * x.stride for x in both]
        reaches = [np.arange(x.kernel) * x.dilation for x in both]
        windows = (
            _offsets(results, batch, 0, *map(np.arange, results[2:])),
            _offsets(self._input.shape, batch, 0, *steps),
        )
        taps = _offsets(self._input.shape, 0, channels, *reaches), np.arange(math.prod(weights[1:]))
        by_filter = _offsets(results, 0, filters, 0, 0), _offsets(weights, filters, 0, 0, 0)
        self._forward = _ScatteredProduct(self._out, windows, taps, by_filter)
        by_input, by_weight, by_bias = self._gradients
        self._by_bias = None if by_bias is None else BiasGradient(by_bias, results)
        self._by_weight, self._by_input = None, list[_ScatteredProduct]()
        if by_weight is not None:
            tables = taps[::-1], windows[::-1], by_filter[::-1]
            self._by_weight = _ScatteredProduct(by_weight, *tables)
        if by_input is None:
            return
        by_input[...] = 0  # for the cells that no tap reaches
        firsts = [
            max((x.kernel - 1) * x.dilation // x.stride - x.before // x.stride, 0) for x in both
        ]
        lasts = [max((x.size - 1 + x.before) // x.stride + 1 - x.count, 0) for x in both]
        self._cotangent = _Padded(results, list(zip(firsts, lasts, strict=True)), call.dtype)
        padded = self._cotangent.shape
        columns = _offsets(images, 0, channels, 0, 0), _offsets(weights, 0, channels, 0, 0)
        for phase in product(*map(_phases, both)):
            cells, ahead, own, behind = zip(*phase, strict=True)
            rows = _offsets(images, batch, 0, *cells), _offsets(padded, batch, 0, *ahead)
            back = map(np.subtract, firsts, behind)
            terms = _offsets(padded, 0, filters, *back), _offsets(weights, filters, 0, *own)
            self._by_input.append(_ScatteredProduct(by_input, rows, terms, columns))

    @classmethod
    def bind(cls, call: KernelCall) -> Self | None:
        """A long reach would make the padding cost more than the images."""
        both = sweeps(call.shape(0), call.shape(1)[2:], call.attributes)
        is_wide = call.attributes["groups"] == 1 and min(call.shape(1)[:2]) >= _FEWEST_CHANNELS
        reaches = ((x.size, x.before, x.stride, max(x.kernel - 1, 1) * x.dilation) for x in both)
        return cls(call, both) if is_wide and all(max(x) <= 2 * x[0] for x in reaches) else None

    def forward(self, *inputs: Any) -> Array:
        self._images = self._input(inputs[0])
        self._forward(self._images, *inputs[1:])
        return self._out

    def backward(self, cotangent: Array, *inputs: Any) -> Sequence[Array | None]:
        if self._by_bias:
            self._by_bias(cotangent)
        if self._by_weight:
            self._by_weight(self._images, cotangent)
        if self._by_input:
            padded = self._cotangent(cotangent)
            for each in self._by_input:
                each(padded, inputs[1])
        return self._gradients
