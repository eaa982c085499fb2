"""Attention, a block of queries at a time, so that its scores stay in the cache.

A block is multiplied only by the stretch of keys that some query in it may see.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import numpy as np

from truestep.core.shapes import Shape
from truestep.impl.fused.groups import Group, larger
from truestep.impl.fused.results import gradient_buffers
from truestep.impl.fused.softmax import SOFTMAX_WORK, exponentials
from truestep.impl.numbers import Array, double
from truestep.impl.ops.arrays import tanh_slope
from truestep.impl.ops.attention import Band, kept_factor
from truestep.impl.ops.kernels import ArrayKernel, KernelCall, unbroadcast
from truestep.impl.simd.functions import log, tanh
from truestep.impl.simd.launch import TERMS_PER_WORK, Launch, Matrix, Part, Split, buffer
from truestep.impl.simd.vectors import (
    DOUBLE,
    Int,
    Pointer,
    Running,
    Span,
    Vector,
    across,
    choose,
    least,
    loop,
    spans,
    vector,
    where,
)

_BLOCK = 128  # queries


@dataclass(frozen=True)
class _Job:
    """The arguments that both passes take. A row is a query, counted through all the heads."""

    heads: Int  # of the queries, through the whole batch
    group: Int  # how many of them share a head of keys
    queries: Int
    keys: Int
    depth: Int
    width: Int
    start: Int  # of the `Band`
    stop: Int
    pitch: Int  # of a block's scores
    scale: Vector
    cap: Vector | None
    kept_factor: Vector | None
    has_lse: bool  # as a last column of the result, and of its cotangent
    shares: Pointer | None  # for the backward pass, as are the cap's slopes
    slopes: Pointer | None
    scratch: Pointer  # a block for each thread
    probes: Pointer  # one for each item of work

    def sight(self, query: Int) -> tuple[Int, Int]:
        """The first key that a query may see, and the one after its last."""
        start, stop = (least(_most(query + x, 0), self.keys) for x in (self.start, self.stop))
        return start, stop


def _most(left: Int, right: Int | int) -> Int:
    return choose(left < right, right, left)


class _Block:
    """The queries of one head from `first` on, and the keys that they may see."""

    def __init__(self, job: _Job, part: Part, head: Int, first: Int) -> None:
        self._job, self._first = job, first
        self._row, self.rows = head * job.queries + first, least(job.queries - first, _BLOCK)
        self._key = least(job.sight(first)[0], job.keys - 1)  # BLAS is given at least one
        self.columns = _most(job.sight(first + self.rows - 1)[1] - self._key, 1)
        self._key_row = head // job.group * job.keys + self._key
        self.scratch = Matrix(job.scratch + part.thread * _BLOCK * job.pitch, job.pitch)

    def of_queries(self, values: Pointer, columns: Int) -> Matrix:
        return Matrix(values, columns).below(self._row)

    def of_keys(self, values: Pointer, columns: Int) -> Matrix:
        return Matrix(values, columns).below(self._key_row)

    def lines(self, scores: Matrix) -> Iterator["_Line"]:
        """Clears what each query may not see in `scores`, and yields the rest."""
        for index in loop(self.rows):
            start, stop = self._job.sight(self._first + index)
            before = least(start - self._key, self.columns)
            line, count = scores.below(index).start, stop - start
            line.clear(before)
            (line + before + count).clear(self.columns - before - count)
            row = self._row + index
            yield _Line(line + before, Group.row(count), row, start, row * scores.pitch + before)


@dataclass(frozen=True)
class _Line:
    """The scores that one query may see."""

    scores: Pointer
    group: Group
    row: Int
    key: Int  # of the first
    place: Int  # of the first, among the saved shares or slopes


def _flags(mask: Pointer, start: Int, at: Span) -> Vector:
    return Pointer(mask.address + start, mask.dtype).flags(at)


def _dropped(job: _Job, kept: Pointer, line: _Line, at: Span, values: Vector) -> Vector:
    if job.kept_factor is None:
        return values
    is_kept = _flags(kept, line.row * job.keys + line.key, at)
    return where(is_kept, values * job.kept_factor.astype(values.dtype), 0)


def _probe(matrix: Matrix, rows: Int, columns: Int) -> Vector:
    """0 if every element is finite, else NaN."""
    zeros = Running(vector(0, matrix.start.dtype))
    for row in loop(rows):
        for at in spans(columns):
            zeros.set(zeros.get() + matrix.below(row).start[at] * 0)
    return across(zeros.get(), Vector.__add__)


def _score(
    job: _Job, line: _Line, mask: Pointer, start: Int | None, is_boolean: bool
) -> tuple[Vector, Vector]:
    """Scales, caps and masks a line of QKᵀ. Gives its largest score, and how many are seen."""
    dtype = line.scores.dtype
    top, seen = Running(vector(-math.inf, dtype)), Running(vector(0, dtype))
    for at in line.group.spans():
        score = line.scores[at] * job.scale.astype(dtype)
        if job.cap is not None:
            ratio = score / job.cap.astype(dtype)
            score = tanh(ratio) * job.cap.astype(dtype)
            if job.slopes:
                (job.slopes + line.place)[at] = tanh_slope(ratio)
        if start is not None:
            if is_boolean:
                is_seen = _flags(mask, start, at)
            else:
                bias = (mask + start)[at]
                score, is_seen = score + bias, ~(bias == -math.inf)
            score = where(is_seen, score, -math.inf)
            seen.set(seen.get() + at.only(where(is_seen, vector(1, dtype), 0)))
        line.scores[at] = score
        top.set(larger(top.get(), at.only(score, -math.inf)))
    count = vector(line.group.count, dtype) if start is None else across(seen.get(), Vector.__add__)
    return across(top.get(), larger), count


def _forward(
    part: Part,
    query: Pointer,
    key: Pointer,
    value: Pointer,
    mask: Pointer,
    kept: Pointer,
    *,
    out: Pointer,
    mask_rows: Pointer | None,
    is_boolean: bool,
    **common: Any,
) -> None:
    job = _Job(**common)
    blocks, columns = (job.queries + _BLOCK - 1) // _BLOCK, job.width + int(job.has_lse)
    for item in part.items(job.heads * blocks):
        block = _Block(job, part, item // blocks, item % blocks * _BLOCK)
        q, k = block.of_queries(query, job.depth), block.of_keys(key, job.depth)
        # With no dropout, the weights are the shares, and are worked out where those are saved.
        saved = job.shares if job.kept_factor is None else None
        weights = block.of_queries(saved, job.pitch) if saved else block.scratch
        part.multiply(weights, q, k.T, block.rows, block.columns, job.depth)
        for line in block.lines(weights):
            start = mask_rows.integer(line.row) + line.key if mask_rows else None
            top, seen = _score(job, line, mask, start, is_boolean)
            shift, total = exponentials(line.group, line.scores, line.scores, top)
            inverse = where(seen == 0, 0, 1 / total).astype(out.dtype)
            for at in line.group.spans():
                share = line.scores[at] * inverse
                if job.shares and not saved:
                    (job.shares + line.place)[at] = share
                line.scores[at] = _dropped(job, kept, line, at, share)
            if job.has_lse:
                out[line.row * columns + job.width] = shift + log(total)
        mixed, v = block.of_queries(out, columns), block.of_keys(value, job.width)
        part.multiply(mixed, weights, v, block.rows, job.width, block.columns)
        job.probes[item] = _probe(mixed, block.rows, job.width)


def _pull_back(
    job: _Job, line: _Line, cotangent: Pointer, kept: Pointer, by_scores: Pointer | None
) -> None:
    """Turns the cotangent of a line of weights into that of QKᵀ."""
    assert job.shares
    shares = job.shares + line.place

    def by_shares(at: Span) -> Vector:
        return _dropped(job, kept, line, at, line.scores[at])

    mean = line.group.sum_of(lambda at: by_shares(at).wide * shares[at])
    if job.has_lse:
        mean -= cotangent[line.row * (job.width + 1) + job.width]
    for at in line.group.spans():
        gradient = (by_shares(at) - mean) * shares[at]
        if by_scores:
            (by_scores + line.row * job.keys + line.key)[at] = gradient
        if job.slopes:
            gradient *= (job.slopes + line.place)[at]
        line.scores[at] = gradient * job.scale


def _backward(
    part: Part,
    cotangent: Pointer,
    query: Pointer,
    key: Pointer,
    value: Pointer,
    kept: Pointer,
    *,
    by_query: Pointer,
    by_key: Pointer,
    by_value: Pointer,
    by_scores: Pointer | None,
    **common: Any,
) -> None:
    job = _Job(**common)
    assert job.shares
    for item in part.items(job.heads // job.group):
        sizes = (by_key, job.depth), (by_value, job.width)
        sums = [Matrix(each, size).below(item * job.keys) for each, size in sizes]
        for each in sums:
            each.start.clear(job.keys * each.pitch)
        for head in loop((item + 1) * job.group, item * job.group):
            for first in loop(job.queries, step=_BLOCK):
                block = _Block(job, part, head, first)
                q, dq = (block.of_queries(each, job.depth) for each in (query, by_query))
                k, dk = (block.of_keys(each, job.depth) for each in (key, by_key))
                v, dv = (block.of_keys(each, job.width) for each in (value, by_value))
                u = block.of_queries(cotangent, job.width + int(job.has_lse))
                weights, ds = block.of_queries(job.shares, job.pitch), block.scratch
                if job.kept_factor is not None:
                    for line in block.lines(weights := block.scratch):
                        for at in line.group.spans():
                            share = (job.shares + line.place)[at]
                            line.scores[at] = _dropped(job, kept, line, at, share)
                part.multiply(dv, weights.T, u, block.columns, job.width, block.rows, add=1)
                part.multiply(ds, u, v.T, block.rows, block.columns, job.width)
                for line in block.lines(ds):
                    _pull_back(job, line, cotangent, kept, by_scores)
                part.multiply(dq, ds, k, block.rows, job.depth, block.columns)
                part.multiply(dk, ds.T, q, block.columns, job.depth, block.rows, add=1)
        rows = job.group * job.queries
        probe = _probe(Matrix(by_query, job.depth).below(item * rows), rows, job.depth)
        job.probes[item] = sum((_probe(x, job.keys, x.pitch) for x in sums), probe)


class AttentionKernel:
    """A weight of 0 lets a hidden infinity or NaN through BLAS. So where some scores are hidden and
    a result is not finite, the array form works it out again."""

    def __init__(self, call: KernelCall) -> None:
        (*leading, queries, depth), (*shared, keys, width) = call.shape(0), call.shape(2)
        given, dtype, mask = call.attributes, call.dtype, call.shapes[3]
        heads, key_heads = math.prod(leading), math.prod(shared)
        band = Band.of(queries, keys, given["is_causal"], given["alignment"], given["window"])
        self._call, self._hides = call, band.hides or mask is not None
        self._out, self._careful = buffer(call.result_shape, dtype), ArrayKernel(call)
        self._gradients, self._is_wanted = gradient_buffers(call, without=[3]), any(call.wanted)

        rows = min(queries, _BLOCK)
        pitch, items = min(band.stop - band.start + rows - 1, keys), heads * -(-queries // _BLOCK)
        work = pitch * (SOFTMAX_WORK + (depth + width) // TERMS_PER_WORK)
        splits = (
            Split.of(items, rows * work),
            Split.of(key_heads, heads // key_heads * queries * work),
        )
        self._probes = np.zeros(items, dtype)

        def saved(is_needed: bool) -> Array | None:
            return buffer((heads, queries, pitch), dtype) if is_needed else None

        cap, drops = given["softcap"], call.shapes[4] is not None
        common: dict[str, Any] = {"heads": heads, "group": heads // key_heads, "pitch": pitch}
        common.update(queries=queries, keys=keys, depth=depth, width=width, probes=self._probes)
        common.update(start=band.start, stop=band.stop, has_lse=len(call.op.outputs) > 1)
        common.update(scale=double(given["scale"] or 1 / math.sqrt(depth)), cap=cap and double(cap))
        common.update(kept_factor=double(kept_factor(given["dropout_p"])) if drops else None)
        common.update(shares=saved(self._is_wanted), slopes=saved(self._is_wanted and bool(cap)))
        common.update(scratch=buffer((max(x.shares for x in splits), _BLOCK, pitch), dtype))

        ends = {"out": self._out, "mask_rows": _mask_rows(mask, (*leading, queries), keys)}
        # Only its array says whether a mask is boolean.
        self._launch = cache(
            lambda x: Launch(_forward, dtype, splits[0], True, is_boolean=x, **ends, **common)
        )
        if self._is_wanted:
            # No pass writes outside the band, so these zeros stay.
            self._by_scores = np.zeros((*leading, queries, keys), dtype) if call.wanted[3] else None
            results = {
                name: self._gradients[at] if call.wanted[at] else buffer(call.shape(at), dtype)
                for at, name in enumerate(("by_query", "by_key", "by_value"))
            }
            self._backward = Launch(
                _backward, dtype, splits[1], True, by_scores=self._by_scores, **results, **common
            )

    @classmethod
    def bind(cls, call: KernelCall) -> Self | None:
        """Not for a mask that is repeated along the keys."""
        mask = call.shapes[3]
        return cls(call) if mask is None or mask[-1:] == call.shape(1)[-2:-1] else None

    def forward(self, *inputs: Any) -> Array:
        self._launch(inputs[3] is not None and inputs[3].dtype == bool)(*inputs)
        return self._careful.forward(*inputs) if self._may_have_leaked() else self._out

    def backward(self, cotangent: Array, *inputs: Any) -> Sequence[Array | None]:
        if self._is_wanted:
            self._backward(cotangent, *inputs[:3], inputs[4])
            if self._may_have_leaked():
                self._careful.forward(*inputs)
                return self._careful.backward(cotangent, *inputs)
            if self._by_scores is not None:
                with np.errstate(all="ignore"):
                    self._gradients[3] = unbroadcast(self._by_scores, self._call.shape(3)).copy()
        return self._gradients

    def _may_have_leaked(self) -> bool:
        return bool(self._hides and np.count_nonzero(self._probes))


def _mask_rows(mask: Shape | None, rows: Shape, keys: int) -> Array | None:
    """Where each query's row of the mask begins, as integers in an array of a kernel's dtype."""
    if mask is None:
        return None
    starts = np.arange(0, math.prod(mask), keys, dtype=np.int64).reshape(mask[:-1])
    return np.broadcast_to(starts, rows).flatten().view(DOUBLE)
