"""Attention, one head at a time, so that its scores stay in the cache."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from truestep.impl.fused.groups import Group
from truestep.impl.fused.results import gradient_buffers
from truestep.impl.fused.softmax import SOFTMAX_WORK, softmax, softmax_pullback
from truestep.impl.numbers import Array, double
from truestep.impl.ops.kernels import ArrayKernel, KernelCall
from truestep.impl.simd.launch import TERMS_PER_WORK, Launch, Matrix, Part, Split, buffer
from truestep.impl.simd.vectors import (
    Int,
    Pointer,
    Running,
    Vector,
    across,
    choose,
    least,
    loop,
    spans,
    vector,
)


def _of_head(values: Pointer, head: Int, rows: Int, columns: Int) -> Matrix:
    return Matrix(values + head * rows * columns, columns)


def _hide(row: Pointer, query: Int, keys: Int, is_causal: Int) -> Group:
    """Clears the part of a row that the query does not see, and returns the rest."""
    seen = choose(is_causal, least(query + 1, keys), keys)
    (row + seen).clear(keys - seen)
    return Group.row(seen)


def _probe(matrix: Matrix, rows: Int) -> Vector:
    """0 if every element is finite, else NaN."""
    zeros = Running(vector(0, matrix.start.dtype))
    for at in spans(rows * matrix.pitch):
        zeros.set(zeros.get() + matrix.start[at] * 0)
    return across(zeros.get(), Vector.__add__)


def _forward(
    part: Part,
    query: Pointer,
    key: Pointer,
    value: Pointer,
    *,
    out: Pointer,
    shares: Pointer,
    probes: Pointer,
    heads: Int,
    queries: Int,
    keys: Int,
    depth: Int,
    width: Int,
    scale: Vector,
    is_causal: Int,
) -> None:
    factor = scale.astype(query.dtype)
    for head in part.items(heads):
        q, k = _of_head(query, head, queries, depth), _of_head(key, head, keys, depth)
        p, mixed = _of_head(shares, head, queries, keys), _of_head(out, head, queries, width)
        part.multiply(p, q, k.T, queries, keys, depth)
        for at in spans(queries * keys):
            p.start[at] *= factor
        for index in loop(queries):
            row = p.below(index).start
            softmax(_hide(row, index, keys, is_causal), row, row)
        part.multiply(mixed, p, _of_head(value, head, keys, width), queries, width, keys)
        probes[head] = _probe(mixed, queries)


def _backward(
    part: Part,
    cotangent: Pointer,
    query: Pointer,
    key: Pointer,
    value: Pointer,
    *,
    by_query: Pointer,
    by_key: Pointer,
    by_value: Pointer,
    scratch: Pointer,
    shares: Pointer,
    probes: Pointer,
    heads: Int,
    queries: Int,
    keys: Int,
    depth: Int,
    width: Int,
    scale: Vector,
    is_causal: Int,
) -> None:
    ds = _of_head(scratch, part.thread, queries, keys)
    for head in part.items(heads):
        q, dq = (_of_head(each, head, queries, depth) for each in (query, by_query))
        k, dk = (_of_head(each, head, keys, depth) for each in (key, by_key))
        v, dv = (_of_head(each, head, keys, width) for each in (value, by_value))
        p, u = _of_head(shares, head, queries, keys), _of_head(cotangent, head, queries, width)
        part.multiply(dv, p.T, u, keys, width, queries)
        part.multiply(ds, u, v.T, queries, keys, width)
        for index in loop(queries):
            row = ds.below(index).start
            seen = _hide(row, index, keys, is_causal)
            softmax_pullback(seen, row, p.below(index).start, row, scale)
        part.multiply(dq, ds, k, queries, depth, keys)
        part.multiply(dk, ds.T, q, keys, depth, queries)
        probes[head] = _probe(dq, queries) + _probe(dk, keys) + _probe(dv, keys)


class AttentionKernel:
    """A weight of 0 lets a hidden infinity or NaN through BLAS. So where a causal result is not
    finite, the array form works it out again."""

    def __init__(self, call: KernelCall) -> None:
        (*leading, queries, depth), (keys, width) = call.shape(0), call.shape(2)[-2:]
        heads, dtype, scale = math.prod(leading), call.dtype, call.attributes["scale"]
        self._out, self._careful = buffer(call.output_shape, dtype), ArrayKernel(call)
        self._probes, self._is_causal = np.zeros(heads, dtype), call.attributes["is_causal"]
        split = Split.of(heads, queries * keys * (SOFTMAX_WORK + (depth + width) // TERMS_PER_WORK))
        common: dict[str, Any] = {"shares": buffer((heads, queries, keys), dtype), "heads": heads}
        common.update(queries=queries, keys=keys, depth=depth, width=width, probes=self._probes)
        common.update(is_causal=int(self._is_causal), scale=double(scale or 1 / math.sqrt(depth)))
        self._forward = Launch(_forward, dtype, split, True, out=self._out, **common)
        self._gradients, self._is_wanted = gradient_buffers(call), any(call.wanted)
        if self._is_wanted:
            for at, name in enumerate(("by_query", "by_key", "by_value")):
                common[name] = (
                    self._gradients[at] if call.wanted[at] else buffer(call.shape(at), dtype)
                )
            scratch = buffer((split.shares, queries, keys), dtype)
            self._backward = Launch(_backward, dtype, split, True, scratch=scratch, **common)

    def forward(self, *inputs: Any) -> Array:
        self._forward(*inputs)
        return self._careful.forward(*inputs) if self._may_have_leaked() else self._out

    def backward(self, cotangent: Array, *inputs: Any) -> Sequence[Array | None]:
        if self._is_wanted:
            self._backward(cotangent, *inputs)
            if self._may_have_leaked():
                self._careful.forward(*inputs)
                return self._careful.backward(cotangent, *inputs)
        return self._gradients

    def _may_have_leaked(self) -> bool:
        return bool(self._is_causal and np.count_nonzero(self._probes))
