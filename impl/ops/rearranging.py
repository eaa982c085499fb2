"""Ops that move elements. Their VJPs add up the cotangents of an element that is used twice."""

import builtins
from collections.abc import Sequence
from itertools import accumulate, pairwise
from operator import itemgetter

import numpy as np

from truestep.core.shapes import axis_of
from truestep.impl import sums
from truestep.impl.cuda.ops.launching import scattered
from truestep.impl.numbers import Array
from truestep.impl.ops.arrays import gpu_of, namespace
from truestep.impl.ops.calling import Sizes, op, vjp
from truestep.impl.ops.kernels import Linearized

__all__ = [
    "concatenate", "concatenate_vjp", "embedding", "embedding_vjp", "gather", "gather_vjp",
    "reshape", "reshape_vjp", "slice", "slice_vjp", "transpose", "transpose_vjp",
]  # fmt: skip


def _along(input: Array, dim: int, *span: int | None) -> tuple[builtins.slice, ...]:
    """The subscript that takes start:end:step along `dim`."""
    return (*[builtins.slice(None)] * axis_of(input.ndim, dim), builtins.slice(*span))


def _scattered(cotangent: Array, input: Array, subscript: tuple[Array, ...]) -> Array:
    if gpu := gpu_of(input):
        return scattered(gpu, cotangent, input.shape, subscript)
    gradient = np.zeros(input.shape, input.dtype)
    if not sums.add_at(gradient, subscript, cotangent):
        np.add.at(gradient, subscript, cotangent)
    return gradient


@op
def reshape(input: Array, shape: Sizes) -> Linearized:
    return Linearized(input.reshape(shape), lambda u: u.reshape(input.shape))


@op
def transpose(input: Array, dim0: int, dim1: int) -> Linearized:
    def swapped(values: Array) -> Array:
        return values.swapaxes(dim0, dim1) if values.ndim else values

    return Linearized(swapped(input), swapped)


@op
def slice(
    input: Array, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Linearized:
    """start:end:step along `dim`."""
    subscript = _along(input, dim, start, end, step)

    def pullback(u: Array) -> Array:
        gradient: Array = namespace(input).zeros(input.shape, input.dtype)
        gradient[subscript] = u
        return gradient

    return Linearized(input[subscript], pullback)


@op
def concatenate(tensors: Sequence[Array], dim: int = 0) -> Linearized:
    edges = accumulate((each.shape[dim] for each in tensors), initial=0)
    parts = [itemgetter(_along(tensors[0], dim, *span)) for span in pairwise(edges)]
    return Linearized(np.concatenate(tensors, dim), *parts)


@op
def gather(input: Array, dim: int, index: Array) -> Linearized:
    """Along `dim`, each result comes from the position that `index` holds."""
    positions = [
        namespace(input).arange(length).reshape(-1, *[1] * (index.ndim - axis - 1))
        for axis, length in enumerate(index.shape)
    ]
    positions[dim] = index
    subscript = tuple(positions)
    return Linearized(input[subscript], lambda u: _scattered(u, input, subscript), None)


@op
def embedding(input: Array, weight: Array, padding_idx: int | None = None) -> Linearized:
    """The rows of `weight` that `input` names. The gradient of the row `padding_idx` is 0."""

    def pullback(u: Array) -> Array:
        gradient = _scattered(u, weight, (input,))
        if padding_idx is not None:
            gradient[padding_idx] = 0
        return gradient

    return Linearized(weight[input], None, pullback)


reshape_vjp = vjp(reshape)
transpose_vjp = vjp(transpose)
slice_vjp = vjp(slice)
concatenate_vjp = vjp(concatenate)
gather_vjp = vjp(gather)
embedding_vjp = vjp(embedding)
