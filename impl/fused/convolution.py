"""Convolution as matrix products, each over a few channels whose windows stay in the cache.

A vector runs along the windows, which suits a layer with few channels in each group.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from truestep.core.shapes import Shape
from truestep.core.windows import sweeps
from truestep.impl.fused.groups import Group
from truestep.impl.fused.planes import Plane
from truestep.impl.fused.results import PartialSums, gradient_buffers
from truestep.impl.numbers import Array
from truestep.impl.ops.kernels import KernelCall
from truestep.impl.simd.launch import TERMS_PER_WORK, Launch, Matrix, Part, Split, buffer
from truestep.impl.simd.vectors import (
    Int,
    Pointer,
    Span,
    least,
    loop,
    spans,
    when,
)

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
        self.part, self.plane = part, Plane(**geometry)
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
        sizes = {**self._sizes, **Plane.arguments(self._sweeps, split, 0, dtype), **outputs}
        return Launch(body, dtype, split, True, scratch=self._scratch, **sizes)
