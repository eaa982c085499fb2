"""Softmax and cross-entropy. The exponentials are shifted, and their sums are in float64."""

import math
from typing import Any, Self

import numpy as np

from truestep.core.shapes import reduced_axes
from truestep.impl.fused.groups import Group, Grouping, groups
from truestep.impl.fused.results import OneGradient
from truestep.impl.numbers import Array
from truestep.impl.ops.kernels import KernelCall
from truestep.impl.simd.functions import exp, log
from truestep.impl.simd.launch import Fixed, Launch, Part, Split, buffer
from truestep.impl.simd.vectors import (
    DOUBLE,
    Int,
    Pointer,
    Span,
    Vector,
    absolute,
    spans,
    when,
    where,
)

SOFTMAX_WORK = 6  # for each element


def exponentials(
    group: Group, values: Pointer, terms: Pointer | None, top: Vector | None = None
) -> tuple[Vector, Vector]:
    """The shift, and the sum of exp(values − shift). It writes those to `terms`, if given.

    `top` is the largest of the values, if that is known.
    """
    top = group.largest(values) if top is None else top
    shift = where(absolute(top) == math.inf, 0, top)

    def term(at: Span) -> Vector:
        power = exp(at.only(values[at] - shift))
        if terms:
            terms[at] = power
        return power

    return shift, group.sum_of(term)


def softmax(group: Group, values: Pointer, shares: Pointer) -> tuple[Vector, Vector]:
    """As `exponentials`, but what it writes sums to 1."""
    shift, total = exponentials(group, values, shares)
    inverse = 1 / total
    for at in group.spans():
        shares[at] *= inverse
    return shift, total


def softmax_pullback(group: Group, cotangent: Pointer, shares: Pointer, out: Pointer) -> None:
    mean = group.sum_of(lambda at: cotangent[at].wide * shares[at])
    for at in group.spans():
        out[at] = (cotangent[at] - mean) * shares[at]


def _log_softmax_pullback(group: Group, cotangent: Pointer, shares: Pointer, out: Pointer) -> None:
    total = group.sum_of(cotangent.__getitem__)
    for at in group.spans():
        out[at] = cotangent[at] - shares[at] * total


def _softmax_forward(
    part: Part, input: Pointer, *, shares: Pointer, logs: Pointer | None, **sizes: Any
) -> None:
    for _, group in groups(part, **sizes):
        shift, total = softmax(group, input, shares)
        if logs:
            excess = log(total)
            for at in group.spans():
                logs[at] = (input[at].wide - shift) - excess


def _softmax_backward(
    part: Part, cotangent: Pointer, *, shares: Pointer, out: Pointer, is_log: bool, **sizes: Any
) -> None:
    pullback = _log_softmax_pullback if is_log else softmax_pullback
    for _, group in groups(part, **sizes):
        pullback(group, cotangent, shares, out)


class SoftmaxKernel(OneGradient):
    """`softmax` or `log_softmax`."""

    def __init__(self, call: KernelCall) -> None:
        super().__init__(call)
        shape, is_log = call.shape(0), call.op.name == "log_softmax"
        grouping = Grouping.over(shape, reduced_axes(len(shape), call.attributes["dim"]))
        assert grouping  # one axis always has one
        shares, logs = (buffer(shape, call.dtype), self._out) if is_log else (self._out, None)
        job, common = (call.dtype, grouping.split(SOFTMAX_WORK)), grouping.arguments()
        common.update(shares=shares)
        self._forward = Launch(_softmax_forward, *job, logs=logs, **common)
        if call.wanted[0]:
            self._backward = Launch(
                _softmax_backward, *job, out=self._gradient, is_log=is_log, **common
            )


# What cross-entropy notes for each row: a line of the table each.
_TOTAL, _LOSS, _COUNTED, _INVALID = range(4)


def _surprises(logits: Pointer, classes: Int, shift: Vector, excess: Vector) -> Vector:
    """The sum of −log_softmax over the classes."""
    return Group.row(classes).sum_of(lambda at: excess - (logits[at].wide - shift))


def _cross_entropy_forward(
    part: Part,
    input: Pointer,
    target: Pointer,
    *,
    terms: Pointer,
    notes: Pointer,
    rows: Int,
    classes: Int,
    ignored: Int,
    own: Vector,
    even: Vector,
    is_smoothed: bool,
) -> None:
    for row in part.items(rows):
        label, logits = target.integer(row), input + row * classes
        counts, is_valid = label.differs(ignored), (label >= 0) & (label < classes)
        notes[rows * _LOSS + row], notes[rows * _COUNTED + row] = 0, counts
        notes[rows * _INVALID + row] = counts & is_valid.equals(0)
        with when(counts & is_valid):
            shift, total = exponentials(Group.row(classes), logits, terms + row * classes)
            excess = log(total)
            loss = excess - (logits[label].wide - shift)
            if is_smoothed:
                others = even * _surprises(logits, classes, shift, excess)
                loss = where(own == 0, 0, own * loss) + others
            notes[rows * _TOTAL + row], notes[rows * _LOSS + row] = total, loss


def _cross_entropy_finish(
    part: Part, *, notes: Pointer, sums: Pointer, out: Pointer, rows: Int, reduction: str
) -> None:
    """Sums the lines of the table, and reduces the losses."""
    for line in (_LOSS, _COUNTED, _INVALID):
        sums[line] = Group.row(rows).sum_of((notes + rows * line).__getitem__)
    if reduction == "none":
        out.copy_from(notes + rows * _LOSS, rows)
    else:
        out[0] = sums[_LOSS] / sums[_COUNTED] if reduction == "mean" else sums[_LOSS]


def _cross_entropy_backward(
    part: Part,
    cotangent: Pointer,
    target: Pointer,
    *,
    terms: Pointer,
    notes: Pointer,
    sums: Pointer,
    out: Pointer,
    rows: Int,
    classes: Int,
    ignored: Int,
    own: Vector,
    even: Vector,
    reduction: str,
) -> None:
    weight = cotangent[0] / sums[_COUNTED] if reduction == "mean" else cotangent[0]
    for row in part.items(rows):
        label, gradient = target.integer(row), out + row * classes
        with when(label.equals(ignored)):
            gradient.clear(classes)
        with when(label.differs(ignored)):
            inverse = 1 / notes[rows * _TOTAL + row]
            factor = cotangent[row] if reduction == "none" else weight
            for at in spans(classes):
                share = (terms + row * classes)[at] * inverse
                gradient[at] = factor * (share - where(at.is_at(label), own + even, even))


class CrossEntropyKernel(OneGradient):
    """For (N, C) logits against class indices."""

    _rereads = slice(1, 2)

    def __init__(self, call: KernelCall) -> None:
        super().__init__(call)
        (rows, classes), given, dtype = call.shape(0), call.attributes, call.dtype
        self._call, self._sums = call, np.zeros(4)
        smoothing, reduction = given["label_smoothing"], Fixed(given["reduction"])
        table: dict[str, Any] = {"notes": buffer((4, rows), DOUBLE), "rows": rows}
        common = {**table, "terms": buffer((rows, classes), dtype), "classes": classes}
        common.update(own=float(1 - smoothing), even=float(smoothing / classes))
        common.update(ignored=given["ignore_index"])
        ends: dict[str, Any] = {"sums": self._sums, "reduction": reduction}
        split = Split.of(rows, classes * SOFTMAX_WORK)
        self._forward = Launch(
            _cross_entropy_forward, dtype, split, is_smoothed=smoothing > 0, **common
        )
        self._finish = Launch(
            _cross_entropy_finish, dtype, Split(1, 1), out=self._out, **table, **ends
        )
        if call.wanted[0]:
            self._backward = Launch(
                _cross_entropy_backward, dtype, split, out=self._gradient, **common, **ends
            )

    @classmethod
    def bind(cls, call: KernelCall) -> Self | None:
        fits_a_word = abs(call.attributes["ignore_index"]) < 2**63
        ranks = [len(call.shape(at)) for at in (0, 1)]
        return cls(call) if fits_a_word and ranks == [2, 1] else None

    def forward(self, *inputs: Any) -> Array:
        self._forward(*inputs)
        self._finish()
        if self._sums[_INVALID]:
            call = self._call
            call.op.discrete(1, inputs[1], call.shapes, call.attributes)  # says which label it is
        return self._out
