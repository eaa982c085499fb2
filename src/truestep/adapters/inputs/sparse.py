"""Sparse gradients, made from the dense ones of a case."""

import math
import zlib
from dataclasses import dataclass

import numpy as np

from truestep.adapters.inputs.layouts import GuardedArray, place
from truestep.core.shapes import Shape
from truestep.judge.arrays import Array
from truestep.judge.sparse import Sparse


@dataclass(frozen=True, eq=False, kw_only=True)
class SparseGradient(GuardedArray):
    """Its array holds the values."""

    indices: Array
    shape: Shape

    @staticmethod
    def of(dense: GuardedArray, axes: int, rows: Array, sources: Array) -> "SparseGradient":
        """Its first `axes` are flattened to rows. Each of `rows` gets the values of its source."""
        shape = dense.array.shape
        values = dense.array.reshape(math.prod(shape[:axes]), *shape[axes:])[sources]
        indices = np.indices(shape[:axes]).reshape(axes, math.prod(shape[:axes]))[:, rows]
        return SparseGradient(**vars(place(values, dense.layout)), indices=indices, shape=shape)

    def terms(self) -> Sparse:
        return Sparse(self.indices, self.array, self.shape)


def as_sparse(grad: GuardedArray) -> SparseGradient:
    """A dense one gets every element stored, its zeros too."""
    if isinstance(grad, SparseGradient):
        return grad
    rows = np.arange(len(grad.array) if grad.array.ndim else 1)
    return SparseGradient.of(grad, min(grad.array.ndim, 1), rows, rows)


def thinned(dense: GuardedArray, call: int) -> SparseGradient:
    """The pattern follows from the first value, so that it stays while the tensor shrinks."""
    choice, shape = zlib.crc32(dense.array.flat[:1].tobytes()) + call, dense.array.shape
    axes = len(shape) if choice // 5 % 2 else min(len(shape), 1)  # or rows, as an embedding has
    every = np.arange(math.prod(shape[:axes]))
    # The last repeats indices, apart and out of order.
    repeated = np.concatenate([every[::2][::-1], every[::4], every[:1].repeat(32)])
    rows = (every, every[::2], every[:0], every[1::3], repeated)[choice % 5]
    sources = np.arange(len(rows)) % len(every) if rows is repeated and len(rows) else rows
    if rows is repeated:  # and one as often as a common token, whose terms stall a 16-bit sum
        rows, sources = (np.append(each, every[-1:].repeat(400)) for each in (rows, sources))
    return SparseGradient.of(dense, axes, rows, sources)


def with_terms(dense: Array, terms: Array) -> SparseGradient:
    """With no term where `terms` is 0, and two halves where it is above 1."""
    rows = np.concatenate([np.flatnonzero(terms), np.flatnonzero(terms > 1)])
    halved = np.where(terms > 1, dense / 2, dense).astype(dense.dtype)
    return SparseGradient.of(place(halved), dense.ndim, rows, rows)
