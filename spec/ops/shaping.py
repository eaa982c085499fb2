"""Ops that only move elements. Each says where its results come from; the VJP sends them back."""

import numpy as np

from truestep.core.op_table import OPS
from truestep.core.shapes import Shape, axis_of
from truestep.spec.arithmetic import tensors
from truestep.spec.arithmetic.expression import Expression, listable
from truestep.spec.arithmetic.table import sent_back
from truestep.spec.arithmetic.tensors import NOWHERE, Positions, positions_of, take
from truestep.spec.ops.op import Gradients, Index
from truestep.spec.ops.own import define_op

_MOST_SENT_BACK = 2**23  # positions. A larger embedding's VJP is a product with a one-hot matrix.


@define_op(OPS["reshape"])
def reshape(x: Expression, *, shape: Shape) -> Expression:
    return tensors.reshape(x, reshape.output_shape([x.shape], {"shape": shape}))


@define_op(OPS["transpose"])
def transpose(x: Expression, *, dim0: int, dim1: int) -> Expression:
    return take([x], np.swapaxes(positions_of(x)[0], dim0, dim1)) if x.shape else x


@define_op(OPS["slice"])
def slice(x: Expression, **range: int) -> Expression:
    return take([x], _sliced(x, **range))


@define_op(OPS["concatenate"])
def concatenate(*inputs: Expression, dim: int) -> Expression:
    return take(inputs, np.concatenate(positions_of(*inputs), dim))


@define_op(OPS["gather"])
def gather(x: Expression, index: Index, *, dim: int) -> Expression:
    return take([x], _gathered(x, index, dim))


@define_op(OPS["embedding"])
def embedding(index: Index, weight: Expression, *, padding_idx: int | None) -> Expression:
    width = weight.shape[1]
    listable(index.size * width)
    return take([weight], np.add.outer(index * width, np.arange(width)))


def _sliced(x: Expression, *, dim: int, start: int | None, end: int | None, step: int) -> Positions:
    return np.take(positions_of(x)[0], np.arange(x.shape[dim])[start:end:step], dim)


def _gathered(x: Expression, index: Index, dim: int) -> Positions:
    coordinates: list[Index] = list(np.indices(index.shape))
    coordinates[axis_of(index.ndim, dim)] = index
    return np.asarray(positions_of(x)[0][tuple(coordinates)])


# VJPs


@reshape.define_vjp
def _reshape_vjp(cotangent: Expression, x: Expression, *, shape: Shape) -> Gradients:
    return (tensors.reshape(cotangent, x.shape),)


@transpose.define_vjp
def _transpose_vjp(cotangent: Expression, x: Expression, *, dim0: int, dim1: int) -> Gradients:
    return (transpose.equations.definition(cotangent, dim0=dim0, dim1=dim1),)


@slice.define_vjp
def _slice_vjp(cotangent: Expression, x: Expression, **range: int) -> Gradients:
    return sent_back(cotangent, _sliced(x, **range), x)


@concatenate.define_vjp
def _concatenate_vjp(cotangent: Expression, *inputs: Expression, dim: int) -> Gradients:
    ends = np.cumsum([each.shape[dim] for each in inputs])[:-1]
    return tuple(take([cotangent], x) for x in np.split(positions_of(cotangent)[0], ends, dim))


@gather.define_vjp
def _gather_vjp(cotangent: Expression, x: Expression, index: Index, *, dim: int) -> Gradients:
    return *sent_back(cotangent, _gathered(x, index, dim), x), None


@embedding.define_vjp
def _embedding_vjp(
    cotangent: Expression, index: Index, weight: Expression, *, padding_idx: int | None
) -> Gradients:
    rows, width = weight.shape
    if rows * width * np.bincount(index.ravel()).max(initial=1) > _MOST_SENT_BACK:
        is_read = np.equal.outer(np.arange(rows), index.ravel())
        is_read[[] if padding_idx is None else padding_idx] = False
        terms = tensors.reshape(cotangent, (1, index.size, width))
        product = tensors.dot(tensors.select(is_read[..., None], 1, 0), terms, (rows, 1, width))
        return None, tensors.reshape(product, weight.shape)
    (positions,) = positions_of(weight)
    if padding_idx is not None:
        positions[padding_idx] = NOWHERE
    return None, *sent_back(cotangent, positions[index], weight)
