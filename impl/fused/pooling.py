"""Max and average pooling."""

import math
from typing import Any, Self

import numpy as np

from truestep.core.windows import Sweep, sweeps
from truestep.impl.fused.planes import Plane
from truestep.impl.fused.results import OneGradient
from truestep.impl.numbers import Array
from truestep.impl.ops.kernels import KernelCall
from truestep.impl.ops.windows import counted_cells
from truestep.impl.simd.launch import Launch, Part, Split, buffer
from truestep.impl.simd.vectors import (
    Int,
    Pointer,
    Running,
    Span,
    Sum,
    is_nan,
    loop,
    spans,
    vector,
    where,
)

_MAX_TAPS = 2**24  # a winning tap's number is held as a float


def _find_maxima(
    plane: Plane, part: Part, row: Int, at: Span, first: Pointer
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
    plane = Plane(**geometry)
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
    plane = Plane(**geometry)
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
        planes = Plane.arguments(both, split, -math.inf if is_max else 0, dtype)
        common.update(channels=channels)
        self._forward = Launch(_pool, dtype, split, out=self._out, **common, **planes)
        if call.wanted[0]:
            out, planes = self._gradient, Plane.arguments(both, split, 0, dtype)
            self._backward = Launch(_unpool, dtype, split, out=out, **common, **planes)

    @classmethod
    def bind(cls, call: KernelCall) -> Self | None:
        taps = math.prod(call.attributes["kernel_size"])
        return cls(call) if taps <= _MAX_TAPS else None
