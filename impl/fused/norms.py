"""Norms. Variances take two passes, and all the arithmetic is in float64."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from truestep.core.families import normalized_shape
from truestep.impl.fused.sums import PartialSums, gradient_buffers
from truestep.impl.numbers.dtypes import Array
from truestep.impl.ops.kernels import Call
from truestep.impl.simd.code import Int, loop
from truestep.impl.simd.launch import Launch, Part, Split, buffer
from truestep.impl.simd.memory import Pointer, Span, Sum, spans
from truestep.impl.simd.vectors import DOUBLE, Vector, sqrt, vector

_NORM_WORK = 4  # for each element
_MAX_PARTS = 16  # each has partial sums of its own

# Emits a loop over the elements that share their statistics: the start of a row, and a span of it.
Group = Callable[[], Iterator[tuple[Int, Span]]]


def _total(group: Group, term: Callable[[Int, Span], Vector]) -> Vector:
    total = Sum()
    for start, at in group():
        total.add(at, term(start, at))
    return total.total()


def _statistics(
    input: Pointer, group: Group, count: Int, eps: Vector, is_centered: bool
) -> tuple[Vector, Vector]:
    """The mean, and the reciprocal of the spread."""
    mean = vector(0, DOUBLE)
    if is_centered:
        mean = _total(group, lambda start, at: (input + start)[at]) / count

    def square(start: Int, at: Span) -> Any:
        deviation = (input + start)[at] - mean
        return deviation * deviation

    return mean, 1 / sqrt(_total(group, square) / count + eps)


def _rows_forward(
    part: Part,
    input: Pointer,
    weight: Pointer,
    bias: Pointer,
    *,
    out: Pointer,
    saved: Pointer,
    rows: Int,
    length: Int,
    eps: Vector,
    is_centered: bool,
) -> None:
    for row in part.items(rows):
        start = row * length

        def group(start: Int = start) -> Iterator[tuple[Int, Span]]:
            return ((start, at) for at in spans(length))

        mean, scale = saved[2 * row], saved[2 * row + 1] = _statistics(
            input, group, length, eps, is_centered
        )
        for at in spans(length):
            (out + start)[at] = ((input + start)[at] - mean) * scale * weight[at] + bias[at]


def _rows_backward(
    part: Part,
    cotangent: Pointer,
    input: Pointer,
    weight: Pointer,
    *,
    out: Pointer,
    by_weight: Pointer,
    by_bias: Pointer,
    saved: Pointer,
    rows: Int,
    length: Int,
    is_centered: bool,
) -> None:
    by_weight, by_bias = by_weight + part.index * length, by_bias + part.index * length
    by_weight.clear(length)
    by_bias.clear(length)
    for row in part.items(rows):
        u, x, gradient = (each + row * length for each in (cotangent, input, out))
        mean, scale, plain, tilted = saved[2 * row], saved[2 * row + 1], Sum(), Sum()
        for at in spans(length):
            unit, weighted = (x[at] - mean) * scale, u[at].wide * weight[at]
            plain.add(at, weighted)
            tilted.add(at, weighted * unit)
            by_weight[at] += u[at] * unit
            by_bias[at] += u[at]
        offset, tilt = plain.total() / length if is_centered else 0, tilted.total() / length
        for at in spans(length):
            unit, weighted = (x[at] - mean) * scale, u[at].wide * weight[at]
            gradient[at] = ((weighted - offset) - unit * tilt) * scale


class _Affine:
    """Stands in for an absent weight or bias, and for the gradients that are not wanted."""

    def __init__(self, call: Call, size: int) -> None:
        self.ones, self.zeros = np.ones(size, call.dtype), np.zeros(size, call.dtype)

    def weight(self, given: Array | None) -> Array:
        return self.ones if given is None else given

    def bias(self, given: Array | None) -> Array:
        return self.zeros if given is None else given


def _or_spare(gradient: Array | None, like: Array) -> Array:
    return buffer(like.shape, like.dtype) if gradient is None else gradient


class RowNorm:
    """`layer_norm` or `rms_norm`."""

    def __init__(self, call: Call) -> None:
        length = math.prod(normalized_shape(call.shapes, call.attributes))
        self._out, self._gradients = buffer(call.shape(0), call.dtype), gradient_buffers(call)
        self._affine, rows = _Affine(call, length), self._out.size // length
        split = Split.of(rows, length * _NORM_WORK, _MAX_PARTS)
        common: dict[str, Any] = {"saved": buffer((rows, 2), DOUBLE), "rows": rows}
        common.update(length=length, is_centered=call.op.name == "layer_norm")
        eps = float(call.attributes["eps"])
        self._forward = Launch(_rows_forward, call.dtype, split, out=self._out, eps=eps, **common)
        self._sums: list[PartialSums] = []
        if any(call.wanted):
            by_input, *by_affine = (*self._gradients, None)[:3]
            self._sums = [PartialSums(_or_spare(x, self._affine.ones), split) for x in by_affine]
            common.update(by_weight=self._sums[0].rows, by_bias=self._sums[1].rows)
            out = _or_spare(by_input, self._out)
            self._backward = Launch(_rows_backward, call.dtype, split, out=out, **common)

    def forward(self, *inputs: Any) -> Array:
        input, weight, bias = (*inputs, None)[:3]
        self._forward(input, self._affine.weight(weight), self._affine.bias(bias))
        return self._out

    def backward(self, cotangent: Array, *inputs: Any) -> Sequence[Array | None]:
        if self._sums:
            self._backward(cotangent, inputs[0], self._affine.weight(inputs[1]))
        for each in self._sums:
            each.finish()
        return self._gradients


def _channel(channel: Int, batch: Int, channels: Int, length: Int) -> Group:
    return lambda: (
        ((image * channels + channel) * length, at) for image in loop(batch) for at in spans(length)
    )


def _channels_forward(
    part: Part,
    input: Pointer,
    running_mean: Pointer,
    running_var: Pointer,
    weight: Pointer,
    bias: Pointer,
    *,
    out: Pointer,
    saved: Pointer,
    batch: Int,
    channels: Int,
    length: Int,
    eps: Vector,
    is_training: bool,
) -> None:
    for channel in part.items(channels):
        group = _channel(channel, batch, channels, length)
        if is_training:
            mean, scale = _statistics(input, group, batch * length, eps, is_centered=True)
        else:
            mean, scale = running_mean[channel].wide, 1 / sqrt(running_var[channel] + eps)
        saved[2 * channel], saved[2 * channel + 1] = mean, scale
        gain, offset = weight[channel].wide, bias[channel].wide
        for start, at in group():
            (out + start)[at] = ((input + start)[at] - mean) * scale * gain + offset


def _channels_backward(
    part: Part,
    cotangent: Pointer,
    input: Pointer,
    weight: Pointer,
    *,
    out: Pointer,
    by_weight: Pointer,
    by_bias: Pointer,
    saved: Pointer,
    batch: Int,
    channels: Int,
    length: Int,
    is_training: bool,
) -> None:
    for channel in part.items(channels):
        group = _channel(channel, batch, channels, length)
        mean, scale, plain, tilted = saved[2 * channel], saved[2 * channel + 1], Sum(), Sum()
        for start, at in group():
            plain.add(at, (cotangent + start)[at])
            tilted.add(at, (cotangent + start)[at] * (((input + start)[at] - mean) * scale))
        by_bias[channel], by_weight[channel] = totals = plain.total(), tilted.total()
        (offset, tilt), gain = (each / (batch * length) for each in totals), weight[channel].wide
        for start, at in group():
            change = (cotangent + start)[at]
            if is_training:
                change = (change - offset) - ((input + start)[at] - mean) * scale * tilt
            (out + start)[at] = change * gain * scale


class BatchNorm:
    def __init__(self, call: Call) -> None:
        (batch, channels, *rest), given = call.shape(0), call.attributes
        self._out, self._gradients = buffer(call.shape(0), call.dtype), gradient_buffers(call)
        self._affine, self._is_wanted = _Affine(call, channels), any(call.wanted)
        job = call.dtype, Split.of(channels, batch * math.prod(rest) * _NORM_WORK)
        common: dict[str, Any] = {"saved": buffer((channels, 2), DOUBLE), "batch": batch}
        common.update(channels=channels, length=math.prod(rest), is_training=given["training"])
        eps = float(given["eps"])
        self._forward = Launch(_channels_forward, *job, out=self._out, eps=eps, **common)
        if self._is_wanted:
            by_weight, by_bias = (_or_spare(x, self._affine.ones) for x in self._gradients[3:])
            common.update(by_weight=by_weight, by_bias=by_bias)
            out = _or_spare(self._gradients[0], self._out)
            self._backward = Launch(_channels_backward, *job, out=out, **common)

    @classmethod
    def bind(cls, call: Call) -> Self | None:
        """Its vectors run along an image, so it declines (N, C)."""
        return cls(call) if len(call.shape(0)) > 2 else None

    def forward(self, *inputs: Any) -> Array:
        self._forward(*inputs[:3], self._affine.weight(inputs[3]), self._affine.bias(inputs[4]))
        return self._out

    def backward(self, cotangent: Array, *inputs: Any) -> Sequence[Array | None]:
        if self._is_wanted:
            self._backward(cotangent, inputs[0], self._affine.weight(inputs[3]))
        return self._gradients
