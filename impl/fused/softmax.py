"""Softmax along rows. The exponentials are shifted, and their sums are in float64."""

import math
from collections.abc import Sequence
from typing import Any, Self

from truestep.impl.fused.sums import gradient_buffers
from truestep.impl.numbers.dtypes import Array
from truestep.impl.ops.kernels import Call
from truestep.impl.simd.code import Int
from truestep.impl.simd.functions import exp, log_of_one
from truestep.impl.simd.launch import Launch, Part, Split, buffer
from truestep.impl.simd.memory import Pointer, Sum, largest, spans
from truestep.impl.simd.vectors import Vector, absolute, where

SOFTMAX_WORK = 6  # for each element


def exponentials(row: Pointer, terms: Pointer, length: Int) -> tuple[Vector, Vector]:
    """Writes exp(row − shift) to `terms`. Returns the shift and the sum of the terms."""
    top, total = largest(row, length), Sum()
    shift = where(absolute(top) == math.inf, 0, top)
    for at in spans(length):
        terms[at] = term = exp(at.only(row[at] - shift))
        total.add(at, term)
    return shift, total.total()


def softmax(row: Pointer, shares: Pointer, length: Int) -> tuple[Vector, Vector]:
    """As `exponentials`, but what it writes sums to 1."""
    shift, total = exponentials(row, shares, length)
    inverse = 1 / total
    for at in spans(length):
        shares[at] *= inverse
    return shift, total


def softmax_pullback(
    cotangent: Pointer, shares: Pointer, out: Pointer, length: Int, factor: Vector | int = 1
) -> None:
    weighted = Sum()
    for at in spans(length):
        weighted.add(at, cotangent[at].wide * shares[at])
    mean = weighted.total()
    for at in spans(length):
        out[at] = (cotangent[at] - mean) * shares[at] * factor


def _forward(
    part: Part, input: Pointer, *, shares: Pointer, logs: Pointer | None, rows: Int, length: Int
) -> None:
    for row in part.items(rows):
        start = row * length
        shift, total = softmax(input + start, shares + start, length)
        if logs:
            excess = log_of_one(total)
            for at in spans(length):
                (logs + start)[at] = ((input + start)[at].wide - shift) - excess


def _backward(
    part: Part,
    cotangent: Pointer,
    *,
    shares: Pointer,
    out: Pointer,
    rows: Int,
    length: Int,
    is_log: bool,
) -> None:
    for row in part.items(rows):
        start, pullback = row * length, _log_softmax_pullback if is_log else softmax_pullback
        pullback(cotangent + start, shares + start, out + start, length)


def _log_softmax_pullback(cotangent: Pointer, shares: Pointer, out: Pointer, length: Int) -> None:
    terms = Sum()
    for at in spans(length):
        terms.add(at, cotangent[at])
    total = terms.total()
    for at in spans(length):
        out[at] = cotangent[at] - shares[at] * total


class Softmax:
    """`softmax` or `log_softmax`, along the last axis."""

    def __init__(self, call: Call) -> None:
        shape, is_log = call.shape(0), call.op.name == "log_softmax"
        rows, shares = math.prod(shape[:-1]), buffer(shape, call.dtype)
        logs = buffer(shape, call.dtype) if is_log else None
        self._out, self._gradients = shares if logs is None else logs, gradient_buffers(call)
        job = call.dtype, Split.of(rows, shape[-1] * SOFTMAX_WORK)
        common: dict[str, Any] = {"shares": shares, "rows": rows, "length": shape[-1]}
        self._forward = Launch(_forward, *job, logs=logs, **common)
        if call.wanted[0]:
            out = self._gradients[0]
            self._backward = Launch(_backward, *job, out=out, is_log=is_log, **common)

    @classmethod
    def bind(cls, call: Call) -> Self | None:
        rank = len(call.shape(0))
        return cls(call) if rank and call.attributes["dim"] % rank == rank - 1 else None

    def forward(self, *inputs: Any) -> Array:
        self._forward(*inputs)
        return self._out

    def backward(self, cotangent: Array, *inputs: Any) -> Sequence[Array | None]:
        if self._gradients[0] is not None:
            self._backward(cotangent)
        return self._gradients
