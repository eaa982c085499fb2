"""Layer, RMS and group norm, a row at a time, and batch norm. Their arithmetic is in float64."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from truestep.core.families import normalized_shape
from truestep.impl.fused.groups import Group, Grouping, groups
from truestep.impl.fused.results import PartialSums, column_sums, gradient_buffers, or_spare
from truestep.impl.numbers import Array, DType, double
from truestep.impl.ops.kernels import KernelCall
from truestep.impl.simd.launch import Launch, Part, Split, buffer
from truestep.impl.simd.vectors import (
    DOUBLE,
    Int,
    Pointer,
    Sum,
    Vector,
    loop,
    multiply_add,
    spans,
    sqrt,
)

_NORM_WORK = 4  # for each element


def _statistics(
    group: Group, input: Pointer, eps: Vector, is_centered: bool
) -> tuple[Vector, Vector]:
    """The mean, and the reciprocal of the spread."""
    mean, squares = group.moments(input, is_centered)
    return mean, 1 / sqrt(squares / group.count + eps)


class _Defaults:
    """Stands in for an absent weight or bias."""

    def __init__(self, size: int, dtype: DType) -> None:
        self.ones, self._zeros = np.ones(size, dtype), np.zeros(size, dtype)

    def weight(self, given: Array | None) -> Array:
        return self.ones if given is None else given

    def bias(self, given: Array | None) -> Array:
        return self._zeros if given is None else given


_MAX_PARTS = 16  # each has partial sums of its own


def _row_forward(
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
    group = Group.row(length)
    for row in part.items(rows):
        x, result = input + row * length, out + row * length
        mean, scale = saved[2 * row], saved[2 * row + 1] = _statistics(group, x, eps, is_centered)
        for at in spans(length):
            (x + length).prefetch(at)
            result[at] = multiply_add((x[at] - mean) * scale, weight[at], bias[at])


def _row_backward(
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
            gradient.prefetch(at)
            unit, given, gain = (x[at] - mean) * scale, u[at].wide, weight[at].wide
            plain.add_product(at, given, gain)
            tilted.add_product(at, given * gain, unit)
            by_weight[at] = multiply_add(given, unit, by_weight[at])
            by_bias[at] += given
        offset, tilt = plain.total() / length if is_centered else 0, tilted.total() / length
        for at in spans(length):
            (x + length).prefetch(at)
            (u + length).prefetch(at)
            unit = (x[at] - mean) * scale
            gradient[at] = _gradient(u[at], weight[at], unit, offset, tilt) * scale


def _gradient(u: Vector, weight: Vector, unit: Vector, offset: Any, tilt: Vector) -> Vector:
    """u·weight − offset − unit·tilt. A CPU has as many units for this as for plain additions."""
    return multiply_add(unit, -tilt, multiply_add(u.wide, weight, -offset))


class RowNormKernel:
    """`layer_norm` or `rms_norm`."""

    def __init__(self, call: KernelCall) -> None:
        length = math.prod(normalized_shape(call.shapes, call.attributes))
        self._out, self._gradients = buffer(call.shape(0), call.dtype), gradient_buffers(call)
        self._defaults, rows = _Defaults(length, call.dtype), self._out.size // length
        split = Split.of(rows, length * _NORM_WORK, _MAX_PARTS)
        common: dict[str, Any] = {"saved": buffer((rows, 2), DOUBLE), "rows": rows}
        common.update(length=length, is_centered=call.op.name == "layer_norm")
        eps = double(call.attributes["eps"])
        self._forward = Launch(_row_forward, call.dtype, split, out=self._out, eps=eps, **common)
        self._sums: list[PartialSums] = []
        if any(call.wanted):
            by_input, *by_affine = (*self._gradients, None)[:3]
            self._sums = [PartialSums(or_spare(x, self._defaults.ones), split) for x in by_affine]
            common.update(by_weight=self._sums[0].rows, by_bias=self._sums[1].rows)
            out = or_spare(by_input, self._out)
            self._backward = Launch(_row_backward, call.dtype, split, out=out, **common)

    def forward(self, *inputs: Any) -> Array:
        input, weight, bias = (*inputs, None)[:3]
        self._forward(input, self._defaults.weight(weight), self._defaults.bias(bias))
        return self._out

    def backward(self, cotangent: Array, *inputs: Any) -> Sequence[Array | None]:
        if self._sums:
            self._backward(cotangent, inputs[0], self._defaults.weight(inputs[1]))
        for each in self._sums:
            each.finish()
        return self._gradients


def _batch_forward(
    part: Part,
    input: Pointer,
    running_mean: Pointer,
    running_var: Pointer,
    weight: Pointer,
    bias: Pointer,
    *,
    out: Pointer,
    means: Pointer,
    scales: Pointer,
    eps: Vector,
    is_training: bool,
    **sizes: Any,
) -> None:
    for channel, group in groups(part, **sizes):
        if is_training:
            mean, scale = _statistics(group, input, eps, is_centered=True)
        else:
            mean, scale = running_mean[channel].wide, 1 / sqrt(running_var[channel] + eps)
        means[channel], scales[channel] = mean, scale
        gain, offset = weight[channel].wide, bias[channel].wide
        for at in group.spans():
            out[at] = (input[at] - mean) * scale * gain + offset


def _batch_backward(
    part: Part,
    cotangent: Pointer,
    input: Pointer,
    weight: Pointer,
    *,
    out: Pointer,
    by_weight: Pointer,
    by_bias: Pointer,
    means: Pointer,
    scales: Pointer,
    is_training: bool,
    **sizes: Any,
) -> None:
    for channel, group in groups(part, **sizes):
        mean, scale, plain, tilted = means[channel], scales[channel], Sum(), Sum()
        for at in group.spans():
            plain.add(at, cotangent[at])
            tilted.add(at, cotangent[at] * ((input[at] - mean) * scale))
        totals = by_bias[channel], by_weight[channel] = group.total(plain), group.total(tilted)
        (offset, tilt), gain = (each / group.count for each in totals), weight[channel].wide
        for at in group.spans():
            change = cotangent[at]
            if is_training:
                change = (change - offset) - (input[at] - mean) * scale * tilt
            out[at] = change * gain * scale


class BatchNormKernel:
    def __init__(self, call: KernelCall) -> None:
        (batch, channels, *image), dtype = call.shape(0), call.dtype
        self._out, self._gradients = buffer(call.shape(0), dtype), gradient_buffers(call)
        self._defaults, self._is_wanted = _Defaults(channels, dtype), any(call.wanted)
        grouping = Grouping(1, batch, channels, math.prod(image))
        split, common = grouping.split(_NORM_WORK), grouping.arguments()
        common.update(is_training=call.attributes["training"])
        common.update(means=buffer((channels,), DOUBLE), scales=buffer((channels,), DOUBLE))
        eps = double(call.attributes["eps"])
        self._forward = Launch(_batch_forward, dtype, split, out=self._out, eps=eps, **common)
        if self._is_wanted:
            by_weight, by_bias = (or_spare(x, self._defaults.ones) for x in self._gradients[3:])
            common.update(by_weight=by_weight, by_bias=by_bias)
            out = or_spare(self._gradients[0], self._out)
            self._backward = Launch(_batch_backward, dtype, split, out=out, **common)

    def forward(self, *inputs: Any) -> Array:
        self._forward(*inputs[:3], self._defaults.weight(inputs[3]), self._defaults.bias(inputs[4]))
        return self._out

    def backward(self, cotangent: Array, *inputs: Any) -> Sequence[Array | None]:
        if self._is_wanted:
            self._backward(cotangent, inputs[0], self._defaults.weight(inputs[3]))
        return self._gradients


def _group_forward(
    part: Part,
    input: Pointer,
    weight: Pointer,
    bias: Pointer,
    *,
    out: Pointer,
    saved: Pointer,
    rows: Int,
    count: Int,
    width: Int,
    run: Int,
    eps: Vector,
) -> None:
    """A sample has `count` groups, a group `width` channels, and a channel `run` positions."""
    for row in part.items(rows):
        statistics = _statistics(Group.row(width * run), input + row * width * run, eps, True)
        mean, scale = saved[2 * row], saved[2 * row + 1] = statistics
        for member in loop(width):
            channel, start = row % count * width + member, (row * width + member) * run
            gain, offset = scale * weight[channel], bias[channel].wide
            for at in spans(run):
                (input + start + width * run).prefetch(at)
                (out + start)[at] = multiply_add((input + start)[at] - mean, gain, offset)


def _group_backward(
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
    count: Int,
    width: Int,
    run: Int,
) -> None:
    """`by_weight` and `by_bias` get a sum for each channel of each sample."""
    for row in part.items(rows):
        mean, scale, gains = saved[2 * row], saved[2 * row + 1], weight + row % count * width
        u, x, gradient = (each + row * width * run for each in (cotangent, input, out))
        plain, tilted = by_bias + row * width, by_weight + row * width
        for member in loop(width):
            first, second = Sum(), Sum()
            for at in (each.moved(member * run) for each in spans(run)):
                gradient.prefetch(at)
                first.add(at, given := u[at].wide)
                second.add_product(at, given, (x[at] - mean) * scale)
            plain[member], tilted[member] = first.total(), second.total()
        offset, tilt = (_weighted(each, gains, width) / (width * run) for each in (plain, tilted))
        for member in loop(width):
            gain = gains[member].wide
            for at in (each.moved(member * run) for each in spans(run)):
                (x + width * run).prefetch(at)
                (u + width * run).prefetch(at)
                gradient[at] = _gradient(u[at], gain, (x[at] - mean) * scale, offset, tilt) * scale


def _weighted(values: Pointer, weights: Pointer, length: Int) -> Vector:
    return Group.row(length).sum_of(lambda at: values[at] * weights[at])


class GroupNormKernel:
    def __init__(self, call: KernelCall) -> None:
        (batch, channels, *image), dtype = call.shape(0), call.dtype
        self._out, self._gradients = buffer(call.shape(0), dtype), gradient_buffers(call)
        self._defaults, count = _Defaults(channels, dtype), call.attributes["num_groups"]
        rows, eps = batch * count, double(call.attributes["eps"])
        split = Split.of(rows, self._out.size // rows * _NORM_WORK)
        common: dict[str, Any] = {"saved": buffer((rows, 2), DOUBLE), "rows": rows, "count": count}
        common.update(width=channels // count, run=math.prod(image))
        self._forward = Launch(_group_forward, dtype, split, out=self._out, eps=eps, **common)
        self._sums: list[tuple[Launch, Array]] = []
        if any(call.wanted):
            for name, out in zip(("by_weight", "by_bias"), self._gradients[1:], strict=True):
                common[name] = buffer((batch, channels), DOUBLE)
                add_up = column_sums(or_spare(out, self._defaults.ones), batch, DOUBLE)
                self._sums.append((add_up, common[name]))
            out = or_spare(self._gradients[0], self._out)
            self._backward = Launch(_group_backward, dtype, split, out=out, **common)

    def forward(self, *inputs: Any) -> Array:
        self._forward(inputs[0], self._defaults.weight(inputs[1]), self._defaults.bias(inputs[2]))
        return self._out

    def backward(self, cotangent: Array, *inputs: Any) -> Sequence[Array | None]:
        if self._sums:
            self._backward(cotangent, inputs[0], self._defaults.weight(inputs[1]))
        for add_up, sums in self._sums:
            add_up(sums)
        return self._gradients
