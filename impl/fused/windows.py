"""Convolution and pooling, on a padded copy of one channel at a time.

A convolution is a series of matrix products, each over a few channels whose windows stay in the
cache. A vector runs along the windows, which suits a layer with few channels in each group.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from truestep.core.shapes import Shape
from truestep.core.windows import Sweep, sweeps
from truestep.impl.fused.groups import Group
from truestep.impl.fused.results import OneGradient, PartialSums, gradient_buffers
from truestep.impl.numbers import Array, DType
from truestep.impl.ops.kernels import KernelCall
from truestep.impl.ops.windows import counted_cells
from truestep.impl.simd.launch import TERMS_PER_WORK, Fixed, Launch, Matrix, Part, Split, buffer
from truestep.impl.simd.vectors import (
    LANES,
    Int,
    Pointer,
    Running,
    Span,
    Sum,
    is_nan,
    least,
    loop,
    spans,
    vector,
    when,
    where,
)

_SHUFFLED_STEPS = (1, 2)  # each has a variant of its own; the other steps share one


@dataclass(frozen=True)
class _Plane:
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

    def load(self, part: Part, channel: Pointer) -> None:
        """The padding keeps what it was filled with."""
        for row in loop(self.height):
            self._line(part, row).copy_from(channel + row * self.width, self.width)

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


_MAX_PARTS = 16
_PARTIAL_SUMS = 2**22  # elements that the parts' own weight gradients may take, beyond two of them
# With AVX-512, OpenBLAS does a product of up to so many terms in place, without packing it.
_UNPACKED_TERMS = 10**6
_DEPTH = 32  # the least terms of a block; with fewer, loading and storing the results would show


class _Layer:
    """The sizes of a convolution. An item is one group of one image, and a block some channels."""

    def __init__(
        self,
        part: Part,
        *,
        scratch: Pointer,
        items: Int,
        groups: Int,
        channels: Int,
        block: Int,
        filters: Int,
        **geometry: Any,
    ) -> None:
        self.part, self.plane = part, _Plane(**geometry)
        self.items, self.groups, self.filters = items, groups, filters
        self._channels, self._block, taps = channels, block, self.plane.tap_count
        self.windows, self.terms = self.plane.windows, channels * taps
        self.unfolded = Matrix(scratch + part.thread * block * taps * self.windows, self.windows)

    def blocks(self, images: Pointer, item: Int) -> Iterator[tuple[Pointer, Int, Int]]:
        """Each block's start in the images, its first term, and its number of terms."""
        for number in loop((self._channels + self._block - 1) // self._block):
            first, taps = number * self._block, self.plane.tap_count
            start = images + (item * self._channels + first) * self.plane.cells
            yield start, first * taps, least(self._channels - first, self._block) * taps

    def weights(self, weight: Pointer, item: Int, first: Int) -> Matrix:
        """From the term `first` on."""
        return Matrix(weight + item % self.groups * self.filters * self.terms + first, self.terms)

    def results(self, out: Pointer, item: Int) -> Matrix:
        return Matrix(out + item * self.filters * self.windows, self.windows)

    def unfold(self, block: Pointer, terms: Int) -> Matrix:
        """A row for each tap of each channel, and a column for each window."""
        plane = self.plane
        for channel in loop(terms // plane.tap_count):
            plane.load(self.part, block + channel * plane.cells)
            for cells, line, at in self._rows(channel):
                line[at] = cells.every(plane.step, at)
        return self.unfolded

    def fold(self, block: Pointer, terms: Int) -> None:
        """Each cell gets the sum over the windows that hold it."""
        plane = self.plane
        for channel in loop(terms // plane.tap_count):
            plane.clear(self.part)
            for cells, line, at in self._rows(channel):
                cells.add_to_every(plane.step, at, line[at])
            plane.store(self.part, block + channel * plane.cells)

    def _rows(self, channel: Int) -> Iterator[tuple[Pointer, Pointer, Span]]:
        """Each row of windows at each tap: its place in the plane, and in the unfolded matrix."""
        plane = self.plane
        for tap, cell in plane.taps(self.part):
            line = self.unfolded.below(channel * plane.tap_count + tap).start
            for at in spans(plane.columns):
                for row in loop(plane.rows):
                    yield cell + row * plane.row_step, line + row * plane.columns, at


def _convolve(
    part: Part, input: Pointer, weight: Pointer, bias: Pointer, *, out: Pointer, **sizes: Any
) -> None:
    layer = _Layer(part, **sizes)
    for item in part.items(layer.items):
        results = layer.results(out, item)
        with when(bias.address):
            for row in loop(layer.filters):
                offset = bias[item % layer.groups * layer.filters + row]
                for at in spans(layer.windows):
                    results.below(row).start[at] = offset
        for block, first, terms in layer.blocks(input, item):
            operands = layer.weights(weight, item, first), layer.unfold(block, terms)
            shape = layer.filters, layer.windows, terms
            part.multiply(results, *operands, *shape, add=bias.address | first)


def _by_input(
    part: Part, cotangent: Pointer, weight: Pointer, *, out: Pointer, **sizes: Any
) -> None:
    layer = _Layer(part, **sizes)
    for item in part.items(layer.items):
        for block, first, terms in layer.blocks(out, item):
            operands = layer.weights(weight, item, first).T, layer.results(cotangent, item)
            part.multiply(layer.unfolded, *operands, terms, layer.windows, layer.filters)
            layer.fold(block, terms)


def _by_weight(
    part: Part, cotangent: Pointer, input: Pointer, *, sums: Pointer, **sizes: Any
) -> None:
    layer = _Layer(part, **sizes)
    size = layer.groups * layer.filters * layer.terms
    sums += part.index * size
    sums.clear(size)
    for item in part.items(layer.items):
        for block, first, terms in layer.blocks(input, item):
            operands = layer.results(cotangent, item), layer.unfold(block, terms).T
            shape = layer.filters, terms, layer.windows
            part.multiply(layer.weights(sums, item, first), *operands, *shape, add=1)


def _by_bias(
    part: Part, cotangent: Pointer, *, sums: Pointer, batch: Int, filters: Int, windows: Int
) -> None:
    sums += part.index * filters
    sums.clear(filters)
    for image in part.items(batch):
        for row in loop(filters):
            line = cotangent + (image * filters + row) * windows
            sums[row] += Group.row(windows).sum_of(line.__getitem__)


class BiasGradient:
    """From a cotangent of this shape."""

    def __init__(self, out: Array, shape: Shape) -> None:
        batch, filters, *windows = shape
        split = Split.of(batch, math.prod(shape[1:]), _MAX_PARTS)
        self._sums = PartialSums(out, split)
        sizes = {"batch": batch, "filters": filters, "windows": math.prod(windows)}
        self._add = Launch(_by_bias, out.dtype, split, False, sums=self._sums.rows, **sizes)

    def __call__(self, cotangent: Array) -> None:
        self._add(cotangent)
        self._sums.finish()


class ConvolutionKernel:
    def __init__(self, call: KernelCall) -> None:
        self._call, self._sweeps = call, sweeps(call.shape(0), call.shape(1)[2:], call.attributes)
        self._out, self._gradients = buffer(call.output_shape, call.dtype), gradient_buffers(call)
        (batch, filters, *windows), groups = self._out.shape, call.attributes["groups"]
        self._sizes = {"items": batch * groups, "groups": groups, "filters": filters // groups}
        channels, taps = call.shape(1)[1], math.prod(call.shape(1)[2:])
        unfolded = taps * math.prod(windows)  # of one channel
        block = max(_UNPACKED_TERMS // (unfolded * filters // groups), math.ceil(_DEPTH / taps))
        self._sizes.update(channels=channels, block=min(block, channels))
        work = channels * unfolded * (1 + filters // groups // TERMS_PER_WORK)
        split = Split.of(batch * groups, work)
        self._scratch = buffer((split.shares, self._sizes["block"] * unfolded), call.dtype)
        self._forward = self._launch(_convolve, split, out=self._out)
        by_input, by_weight, by_bias = self._gradients
        if by_input is not None:
            self._by_input = self._launch(_by_input, split, out=by_input)
        if by_weight is not None:
            limit = min(_MAX_PARTS, max(_PARTIAL_SUMS // by_weight.size, 2))
            split = Split.of(batch * groups, work, limit)
            self._weight_sums = PartialSums(by_weight, split, call.dtype)
            self._by_weight = self._launch(_by_weight, split, sums=self._weight_sums.rows)
        if by_bias is not None:
            self._by_bias = BiasGradient(by_bias, self._out.shape)

    def forward(self, *inputs: Any) -> Array:
        self._forward(*inputs)
        return self._out

    def backward(self, cotangent: Array, *inputs: Any) -> Sequence[Array | None]:
        by_input, by_weight, by_bias = self._call.wanted
        if by_bias:
            self._by_bias(cotangent)
        if by_weight:
            self._by_weight(cotangent, inputs[0])
            self._weight_sums.finish()
        if by_input:
            self._by_input(cotangent, inputs[1])
        return self._gradients

    def _launch(self, body: Any, split: Split, **outputs: Array) -> Launch:
        dtype = self._call.dtype
        sizes = {**self._sizes, **_Plane.arguments(self._sweeps, split, 0, dtype), **outputs}
        return Launch(body, dtype, split, True, scratch=self._scratch, **sizes)


_MAX_TAPS = 2**24  # a winning tap's number is held as a float


def _find_maxima(
    plane: _Plane, part: Part, row: Int, at: Span, first: Pointer
) -> tuple[Running, Running]:
    """Only a larger value displaces the first tap in the image, so the padding never wins."""
    best, winner = Running(vector(-math.inf, first.dtype)), Running(first[at])
    for tap, cell in plane.taps(part):
        value = (cell + row * plane.row_step).every(plane.step, at)
        wins = ~((value <= best.get()) | is_nan(best.get()))
        best.set(where(wins, value, best.get()))
        winner.set(where(wins, tap, winner.get()))
    return best, winner


def _pool(
    part: Part,
    input: Pointer,
    *,
    out: Pointer,
    table: Pointer,
    winners: Pointer | None,
    channels: Int,
    **geometry: Any,
) -> None:
    """`table` has each window's first tap in the image or, with no `winners`, its divisor."""
    plane = _Plane(**geometry)
    for channel in part.items(channels):
        plane.load(part, input + channel * plane.cells)
        for row in loop(plane.rows):
            start = channel * plane.windows + row * plane.columns
            entries = table + row * plane.columns
            for at in spans(plane.columns):
                if winners:
                    best, winner = _find_maxima(plane, part, row, at, entries)
                    (out + start)[at], (winners + start)[at] = best.get(), winner.get()
                else:
                    total = Sum()
                    for _, cell in plane.taps(part):
                        total.add(at, (cell + row * plane.row_step).every(plane.step, at))
                    (out + start)[at] = total.get() / entries[at]


def _unpool(
    part: Part,
    cotangent: Pointer,
    *,
    out: Pointer,
    table: Pointer,
    winners: Pointer | None,
    channels: Int,
    **geometry: Any,
) -> None:
    plane = _Plane(**geometry)
    for channel in part.items(channels):
        plane.clear(part)
        for tap, cell in plane.taps(part):
            for row in loop(plane.rows):
                start = channel * plane.windows + row * plane.columns
                for at in spans(plane.columns):
                    u = (cotangent + start)[at]
                    if winners:
                        share = where((winners + start)[at] == tap, u, 0)
                    else:
                        share = u / (table + row * plane.columns)[at]
                    (cell + row * plane.row_step).add_to_every(plane.step, at, share)
        plane.store(part, out + channel * plane.cells)


def _sweeps(call: KernelCall) -> tuple[Sweep, Sweep]:
    return sweeps(call.shape(0), call.attributes["kernel_size"], call.attributes)


def _first_taps(sweep: Sweep) -> Array:
    """Along one axis, each window's first tap that is not in the padding before the image."""
    hidden = np.maximum(sweep.before - np.arange(sweep.count) * sweep.stride, 0)
    return np.asarray(-(-hidden // sweep.dilation))


class PoolKernel(OneGradient):
    """`max_pool2d` or `avg_pool2d`."""

    def __init__(self, call: KernelCall) -> None:
        super().__init__(call)
        both, dtype, channels = _sweeps(call), call.dtype, math.prod(call.shape(0)[:2])
        if is_max := call.op.name == "max_pool2d":
            table = _first_taps(both[0])[:, None] * both[1].kernel + _first_taps(both[1])
        else:
            table = counted_cells(both, call.attributes["count_include_pad"])
        winners = buffer(call.output_shape, dtype) if is_max else None
        common: dict[str, Any] = {"table": table.astype(dtype), "winners": winners}
        split = Split.of(channels, 2 * math.prod(each.count * each.kernel for each in both))
        planes = _Plane.arguments(both, split, -math.inf if is_max else 0, dtype)
        common.update(channels=channels)
        self._forward = Launch(_pool, dtype, split, out=self._out, **common, **planes)
        if call.wanted[0]:
            out, planes = self._gradient, _Plane.arguments(both, split, 0, dtype)
            self._backward = Launch(_unpool, dtype, split, out=out, **common, **planes)

    @classmethod
    def bind(cls, call: KernelCall) -> Self | None:
        taps = math.prod(call.attributes["kernel_size"])
        return cls(call) if taps <= _MAX_TAPS else None
