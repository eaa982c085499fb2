"""Convolution in which each channel has a filter of its own."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

from truestep.core.windows import Sweep, sweeps
from truestep.impl.fused.convolution import BiasGradient
from truestep.impl.fused.planes import Plane
from truestep.impl.fused.results import column_sums, gradient_buffers
from truestep.impl.numbers import Array
from truestep.impl.ops.kernels import KernelCall
from truestep.impl.simd.launch import Fixed, Launch, Part, Split, buffer
from truestep.impl.simd.vectors import (
    Int,
    Pointer,
    Running,
    Span,
    Vector,
    across,
    loop,
    multiply_add,
    spans,
    vector,
    when,
)

_MOST_UNROLLED = 49  # taps


def _correlate(
    part: Part,
    images: Pointer,
    weight: Pointer,
    bias: Pointer,
    *,
    out: Pointer,
    count: Int,
    channels: Int,
    is_flipped: bool,
    **geometry: Any,
) -> None:
    plane = Plane(**geometry)
    cells = plane.unrolled(part)[:: -1 if is_flipped else 1]
    for item in part.items(count):
        plane.load(part, images + item * plane.cells)
        factors = [(weight + item % channels * len(cells))[at] for at in range(len(cells))]
        start = Running(vector(0, out.dtype))
        with when(bias.address):
            start.set(bias[item % channels])
        for at, row in ((x, y) for x in spans(plane.columns) for y in loop(plane.rows)):
            total = start.get()
            for cell, factor in zip(cells, factors, strict=True):
                total = multiply_add((cell + row * plane.row_step)[Span(at.start)], factor, total)
            (out + item * plane.windows + row * plane.columns)[at] = total


def _by_tap(
    part: Part, cotangent: Pointer, images: Pointer, *, sums: Pointer, count: Int, **geometry: Any
) -> None:
    cells = (plane := Plane(**geometry)).unrolled(part)
    for item in part.items(count):
        plane.load(part, images + item * plane.cells)
        totals = [Running(vector(0, sums.dtype)) for _ in cells]
        for at, row in ((x, y) for x in spans(plane.columns) for y in loop(plane.rows)):
            u = (cotangent + item * plane.windows + row * plane.columns)[at]
            for cell, total in zip(cells, totals, strict=True):
                total.set(multiply_add((cell + row * plane.row_step)[at], u, total.get()))
        for tap, total in enumerate(totals):
            (sums + item * len(cells))[tap] = across(total.get(), Vector.__add__)


class DepthwiseKernel:
    """At a stride of 1. There is no matrix product to gain from, so each sum is written out."""

    def __init__(self, call: KernelCall, both: tuple[Sweep, Sweep]) -> None:
        self._out, self._gradients = buffer(call.output_shape, call.dtype), gradient_buffers(call)
        (batch, channels, *_), (by_input, by_weight, by_bias) = call.shape(0), self._gradients
        split = Split.of(batch * channels, math.prod(x.count * x.kernel for x in both) // 4)

        def launch(body: Any, sweeps: Any, **own: Any) -> Launch:
            own |= Plane.arguments(sweeps, split, 0, call.dtype)
            own |= {name: Fixed(own[name]) for name in ("tap_rows", "tap_columns")}
            return Launch(body, call.dtype, split, count=batch * channels, **own)

        correlation = partial(launch, _correlate, channels=channels)
        self._forward = correlation(both, out=self._out, is_flipped=False)
        if by_input is not None:
            self._by_input = correlation(map(_backwards, both), out=by_input, is_flipped=True)
        if by_weight is not None:
            self._sums = buffer((batch, by_weight.size), call.dtype)
            self._by_tap = launch(_by_tap, both, sums=self._sums)
            self._by_weight = column_sums(by_weight, batch, call.dtype)
        self._by_bias = None if by_bias is None else BiasGradient(by_bias, self._out.shape)

    @classmethod
    def bind(cls, call: KernelCall) -> Self | None:
        filters, channels, *taps = call.shape(1)
        both = sweeps(call.shape(0), tuple(taps), call.attributes)
        is_depthwise = (filters, channels) == (call.attributes["groups"], 1)
        fits = all(x.stride == 1 and _backwards(x).before >= 0 for x in both)
        return (
            cls(call, both) if is_depthwise and fits and math.prod(taps) <= _MOST_UNROLLED else None
        )

    def forward(self, *inputs: Any) -> Array:
        self._forward(*inputs)
        return self._out

    def backward(self, cotangent: Array, *inputs: Any) -> Sequence[Array | None]:
        if self._by_bias:
            self._by_bias(cotangent)
        if self._gradients[1] is not None:
            self._by_tap(cotangent, inputs[0])
            self._by_weight(self._sums)
        if self._gradients[0] is not None:
            self._by_input(cotangent, inputs[1], None)
        return self._gradients


def _backwards(sweep: Sweep) -> Sweep:
    """That over the cotangent whose windows are the input's cells."""
    reach = (sweep.kernel - 1) * sweep.dilation
    return replace(sweep, size=sweep.count, before=reach - sweep.before, after=reach - sweep.after)
