"""Reductions of float32, with their sums in float64."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from truestep.core.backend import Kernel
from truestep.core.shapes import kept_shape, reduced_axes
from truestep.impl.fused.groups import Group, Grouping, groups
from truestep.impl.fused.results import OneGradient
from truestep.impl.fused.softmax import SOFTMAX_WORK, exponentials
from truestep.impl.numbers import Array, double
from truestep.impl.ops.kernels import KernelCall
from truestep.impl.simd.functions import exp, log
from truestep.impl.simd.launch import Fixed, Launch, Part, buffer
from truestep.impl.simd.vectors import DOUBLE, Pointer, Vector, is_nan, vector, where

# A group's value, and the centre and the factor that its gradient needs.
Reduced = tuple[Vector, Vector, Vector]


def _variance(group: Group, input: Pointer, divisor: Vector) -> Reduced:
    mean, squares = group.moments(input)
    return squares / divisor, mean, 2 / divisor


def _largest(group: Group, input: Pointer, divisor: Vector) -> Reduced:
    top = group.largest(input, np.maximum)
    return top, top, 1 / group.sum_of(lambda at: _for_winners(input[at], top, vector(1, DOUBLE)))


def _for_winners(x: Vector, top: Vector, share: Vector) -> Vector:
    return where((x == top.astype(x.dtype)) | is_nan(x), share, 0)


def _logsumexp(group: Group, input: Pointer, divisor: Vector) -> Reduced:
    shift, total = exponentials(group, input, None)
    return shift + log(total), shift, 1 / total


# What reduces a group, and an element's gradient from its value, the centre and cotangent·factor.
_RULES: dict[str, tuple[Callable[..., Reduced], Callable[..., Vector]]] = {
    "var": (_variance, lambda x, mean, factor: (x - mean) * factor),
    "max": (_largest, _for_winners),
    "logsumexp": (_logsumexp, lambda x, shift, factor: exp(x - shift.astype(x.dtype)) * factor),
}


def _add_up(part: Part, input: Pointer, *, out: Pointer, divisor: Vector, **sizes: Any) -> None:
    for number, group in groups(part, **sizes):
        out[number] = group.sum_of(input.__getitem__) / divisor


def _forward(
    part: Part,
    input: Pointer,
    *,
    out: Pointer,
    centres: Pointer,
    factors: Pointer,
    divisor: Vector,
    name: str,
    **sizes: Any,
) -> None:
    for number, group in groups(part, **sizes):
        out[number], centres[number], factors[number] = _RULES[name][0](group, input, divisor)


def _backward(
    part: Part,
    cotangent: Pointer,
    input: Pointer,
    *,
    out: Pointer,
    centres: Pointer,
    factors: Pointer,
    name: str,
    **sizes: Any,
) -> None:
    for number, group in groups(part, **sizes):
        centre, factor = centres[number], cotangent[number] * factors[number]
        for at in group.spans():
            out[at] = _RULES[name][1](input[at], centre, factor)


class _Total:
    """`sum` or `mean`. Its gradient is left broadcast."""

    def __init__(self, call: KernelCall, grouping: Grouping, axes: tuple[int, ...]) -> None:
        self._out, self._is_wanted = buffer(call.output_shape, call.dtype), call.wanted[0]
        self._divisor = float(grouping.count if call.op.name == "mean" else 1)
        self._shares = buffer(call.output_shape, call.dtype)
        kept = self._shares.reshape(kept_shape(call.shape(0), axes))
        self._gradient = np.broadcast_to(kept, call.shape(0))
        arguments = {"out": self._out, "divisor": self._divisor, **grouping.arguments()}
        self._forward = Launch(_add_up, call.dtype, grouping.split(1), **arguments)

    def forward(self, *inputs: Any) -> Array:
        self._forward(*inputs)
        return self._out

    def backward(self, cotangent: Array, *inputs: Any) -> Sequence[Array | None]:
        if not self._is_wanted:
            return [None]
        with np.errstate(all="ignore"):
            np.divide(cotangent, self._divisor, self._shares)
        return [self._gradient]


class _Centred(OneGradient):
    """An op of `_RULES`."""

    _rereads = slice(1)

    def __init__(self, call: KernelCall, grouping: Grouping) -> None:
        super().__init__(call)
        job, common = (call.dtype, grouping.split(SOFTMAX_WORK)), grouping.arguments()
        common.update({x: buffer(call.output_shape, DOUBLE) for x in ("centres", "factors")})
        common.update(name=Fixed(call.op.name))
        divisor = double(max(grouping.count - call.attributes.get("correction", 0), 0))
        self._forward = Launch(_forward, *job, out=self._out, divisor=divisor, **common)
        if call.wanted[0]:
            self._backward = Launch(_backward, *job, out=self._gradient, **common)


def bind(call: KernelCall) -> Kernel | None:
    axes = reduced_axes(len(call.shape(0)), call.attributes["dim"])
    if (grouping := Grouping.over(call.shape(0), axes)) is None:
        return None
    return _Centred(call, grouping) if call.op.name in _RULES else _Total(call, grouping, axes)
