"""Convolution as a matrix product for each image, whose unfolded windows stay in the cache."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from truestep.core.windows import sweeps
from truestep.impl.fused.sums import PartialSums, gradient_buffers
from truestep.impl.fused.windows import Plane
from truestep.impl.numbers.dtypes import Array
from truestep.impl.ops.kernels import Call
from truestep.impl.simd.code import Int, loop, when
from truestep.impl.simd.gemm import Matrix
from truestep.impl.simd.launch import TERMS_PER_WORK, Launch, Part, Split, buffer
from truestep.impl.simd.memory import Pointer, Span, Sum, spans

_MAX_PARTS = 16
_PARTIAL_SUMS = 2**22  # elements that the parts' own weight gradients may take, beyond two of them


class _Layer:
    """The sizes of a convolution. An item is one group of one image."""

    def __init__(
        self,
        part: Part,
        *,
        scratch: Pointer,
        items: Int,
        groups: Int,
        channels: Int,
        filters: Int,
        **geometry: Any,
    ) -> None:
        self.part, self.plane = part, Plane(**geometry)
        self.items, self.groups, self.channels, self.filters = items, groups, channels, filters
        self.windows, self.terms = self.plane.windows, channels * self.plane.tap_count
        self.unfolded = Matrix(scratch + part.thread * self.terms * self.windows, self.windows)

    def weights(self, weight: Pointer, item: Int) -> Matrix:
        return Matrix(weight + item % self.groups * self.filters * self.terms, self.terms)

    def results(self, out: Pointer, item: Int) -> Matrix:
        return Matrix(out + item * self.filters * self.windows, self.windows)

    def unfold(self, input: Pointer, item: Int) -> Matrix:
        """A row for each tap of each channel, and a column for each window."""
        plane = self.plane
        for channel in loop(self.channels):
            plane.load(self.part, input + (item * self.channels + channel) * plane.cells)
            for cells, line, at in self._rows(channel):
                line[at] = cells.every(plane.step, at)
        return self.unfolded

    def fold(self, out: Pointer, item: Int) -> None:
        """Each cell gets the sum over the windows that hold it."""
        plane = self.plane
        for channel in loop(self.channels):
            plane.clear(self.part)
            for cells, line, at in self._rows(channel):
                cells.add_to_every(plane.step, at, line[at])
            plane.store(self.part, out + (item * self.channels + channel) * plane.cells)

    def _rows(self, channel: Int) -> Iterator[tuple[Pointer, Pointer, Span]]:
        """Each row of windows at each tap: its place in the plane, and in the unfolded matrix."""
        plane = self.plane
        for tap, cell in plane.taps(self.part):
            line = self.unfolded.below(channel * plane.tap_count + tap).start
            for at in spans(plane.columns):
                for row in loop(plane.rows):
                    yield cell + row * plane.row_step, line + row * plane.columns, at


def _forward(
    part: Part, input: Pointer, weight: Pointer, bias: Pointer, *, out: Pointer, **sizes: Any
) -> None:
    layer = _Layer(part, **sizes)
    for item in part.items(layer.items):
        results, unfolded = layer.results(out, item), layer.unfold(input, item)
        with when(bias.address):
            for row in loop(layer.filters):
                offset = bias[item % layer.groups * layer.filters + row]
                for at in spans(layer.windows):
                    results.below(row).start[at] = offset
        shape = layer.filters, layer.windows, layer.terms
        part.multiply(results, layer.weights(weight, item), unfolded, *shape, add=bias.address)


def _by_input(
    part: Part, cotangent: Pointer, weight: Pointer, *, out: Pointer, **sizes: Any
) -> None:
    layer = _Layer(part, **sizes)
    for item in part.items(layer.items):
        operands = layer.weights(weight, item).T, layer.results(cotangent, item)
        part.multiply(layer.unfolded, *operands, layer.terms, layer.windows, layer.filters)
        layer.fold(out, item)


def _by_weight(
    part: Part, cotangent: Pointer, input: Pointer, *, sums: Pointer, **sizes: Any
) -> None:
    layer = _Layer(part, **sizes)
    size = layer.groups * layer.filters * layer.terms
    sums += part.index * size
    sums.clear(size)
    for item in part.items(layer.items):
        operands = layer.results(cotangent, item), layer.unfold(input, item).T
        shape = layer.filters, layer.terms, layer.windows
        part.multiply(layer.weights(sums, item), *operands, *shape, add=1)


def _by_bias(
    part: Part, cotangent: Pointer, *, sums: Pointer, batch: Int, filters: Int, windows: Int
) -> None:
    sums += part.index * filters
    sums.clear(filters)
    for image in part.items(batch):
        for row in loop(filters):
            total = Sum()
            for at in spans(windows):
                total.add(at, (cotangent + (image * filters + row) * windows)[at])
            sums[row] += total.total()


class Convolution:
    def __init__(self, call: Call) -> None:
        self._call, self._sweeps = call, sweeps(call.shape(0), call.shape(1)[2:], call.attributes)
        self._out, self._gradients = buffer(call.output_shape, call.dtype), gradient_buffers(call)
        (batch, filters, *windows), groups = self._out.shape, call.attributes["groups"]
        self._sizes = {"items": batch * groups, "groups": groups, "filters": filters // groups}
        unfolded = math.prod(call.shape(1)[1:]) * math.prod(windows)
        work = unfolded * (1 + filters // groups // TERMS_PER_WORK)
        split = Split.of(batch * groups, work)
        self._scratch = buffer((split.shares, unfolded), call.dtype)
        self._forward = self._launch(_forward, split, out=self._out)
        by_input, by_weight, by_bias = self._gradients
        if by_input is not None:
            self._by_input = self._launch(_by_input, split, out=by_input)
        if by_weight is not None:
            limit = min(_MAX_PARTS, max(_PARTIAL_SUMS // by_weight.size, 2))
            split = Split.of(batch * groups, work, limit)
            self._weight_sums = PartialSums(by_weight, split, call.dtype)
            self._by_weight = self._launch(_by_weight, split, sums=self._weight_sums.rows)
        if by_bias is not None:
            split = Split.of(batch, self._out.size // batch, _MAX_PARTS)
            self._bias_sums = PartialSums(by_bias, split)
            sizes = {"batch": batch, "filters": filters, "windows": math.prod(windows)}
            self._by_bias = Launch(
                _by_bias, call.dtype, split, False, sums=self._bias_sums.rows, **sizes
            )

    def forward(self, *inputs: Any) -> Array:
        self._forward(*inputs)
        return self._out

    def backward(self, cotangent: Array, *inputs: Any) -> Sequence[Array | None]:
        by_input, by_weight, by_bias = self._call.wanted
        if by_bias:
            self._by_bias(cotangent)
            self._bias_sums.finish()
        if by_weight:
            self._by_weight(cotangent, inputs[0])
            self._weight_sums.finish()
        if by_input:
            self._by_input(cotangent, inputs[1])
        return self._gradients

    def _launch(self, body: Any, split: Split, **outputs: Array) -> Launch:
        dtype, channels = self._call.dtype, self._call.shape(1)[1]
        sizes = {**self._sizes, **Plane.arguments(self._sweeps, split, 0, dtype), **outputs}
        return Launch(body, dtype, split, True, scratch=self._scratch, channels=channels, **sizes)
