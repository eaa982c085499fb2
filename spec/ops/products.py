"""Sums of products: matrix products, convolution, and average pooling over the same windows."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from truestep.core.op_table import OPS
from truestep.core.shapes import Shape
from truestep.core.windows import Sweep, sweeps
from truestep.spec.arithmetic.expression import Expression, listable
from truestep.spec.arithmetic.forms import any_of
from truestep.spec.arithmetic.tensors import (
    NOWHERE,
    Positions,
    broadcast_to,
    dot,
    positions_of,
    reshape,
    scatter,
    take,
    total,
)
from truestep.spec.ops.op import Gradients, Optional
from truestep.spec.ops.own import define_op


@define_op(OPS["matmul"])
def matmul(a: Expression, b: Expression) -> Expression:
    return a @ b


@define_op(OPS["linear"])
def linear(x: Expression, weight: Expression, bias: Optional) -> Expression:
    return x @ weight.T if bias is None else x @ weight.T + bias


@define_op(OPS["conv2d"])
def conv2d(x: Expression, weight: Expression, bias: Optional, **attributes: Any) -> Expression:
    """The bias plus the sum of weight·x, over the channels of a group and the taps of a window."""
    laid = _Convolution(x, weight, attributes)
    start = None if bias is None else reshape(bias, (*laid.weight.shape[:2], 1, 1, 1))
    return reshape(dot(laid.patches, laid.weight, laid.result_shape, start), laid.output_shape)


@define_op(OPS["avg_pool2d"])
def avg_pool2d(x: Expression, **attributes: Any) -> Expression:
    cells = window_cells(x, attributes["kernel_size"], attributes)
    sums = total(take([x], cells), (*cells.shape[:-1], 1))
    return reshape(sums / _divisors(x, attributes), cells.shape[:-1])


def window_cells(x: Expression, kernel: Shape, attributes: Mapping[str, Any]) -> Positions:
    """The position in `x` of each tap, as (image, channel, row, column, tap)."""
    down, across = sweeps(x.shape, kernel, attributes)
    listable(math.prod((*x.shape[:2], down.count, across.count, *kernel)))
    row, column = _taps(down)[:, None, :, None], _taps(across)[None, :, None, :]
    inside = (row >= 0) & (row < down.size) & (column >= 0) & (column < across.size)
    cells = positions_of(x)[0][:, :, np.where(inside, row, 0), np.where(inside, column, 0)]
    return np.where(inside, cells, NOWHERE).reshape(*cells.shape[:4], math.prod(kernel))


def _taps(sweep: Sweep) -> Positions:
    starts = np.arange(sweep.count) * sweep.stride - sweep.before
    return np.asarray(starts[:, None] + np.arange(sweep.kernel) * sweep.dilation)


class _Convolution:
    """Lays each tensor along the axes (image, group, filter, channel, place, tap)."""

    def __init__(self, x: Expression, weight: Expression, attributes: Mapping[str, Any]) -> None:
        groups, (filters, channels, *kernel) = attributes["groups"], weight.shape
        self.cells = window_cells(x, tuple(kernel), attributes)
        images, _, rows, columns, taps = self.cells.shape
        self.output_shape = (images, filters, rows, columns)
        self.weight = reshape(weight, (groups, filters // groups, channels, 1, taps))
        self.patches = take(
            [x], self.cells.reshape(images, groups, 1, channels, rows * columns, taps)
        )
        self.result_shape = (images, groups, filters // groups, 1, rows * columns, 1)


def _divisors(x: Expression, attributes: Mapping[str, Any]) -> Expression:
    """As (row, column, 1)."""

    def counted(sweep: Sweep) -> Positions:
        margin = sweep.before if attributes["count_include_pad"] else 0
        taps = _taps(sweep)
        return np.asarray(np.sum((taps >= -margin) & (taps < sweep.size + margin), axis=1))

    counts = np.outer(*map(counted, sweeps(x.shape, attributes["kernel_size"], attributes)))
    distinct, which = np.unique(counts, return_inverse=True)
    return take(distinct.tolist(), which.reshape(*counts.shape, 1))


# Admitted forms and VJPs


@matmul.define_forms
def _matmul_forms(a: Expression, b: Expression) -> Expression:
    left, right, product_shape = _align(a, b)
    return reshape(dot(left, right, product_shape), matmul.output_shape((a.shape, b.shape), {}))


@matmul.define_vjp
def _matmul_vjp(cotangent: Expression, a: Expression, b: Expression) -> Gradients:
    left, right, product_shape = _align(a, b)
    cotangent = reshape(cotangent, product_shape)
    return (
        reshape(_contract(cotangent, right, left.shape), a.shape),
        reshape(_contract(cotangent, left, right.shape), b.shape),
    )


@linear.define_forms
def _linear_forms(x: Expression, weight: Expression, bias: Optional) -> Expression:
    *batch, inner = x.shape
    start = None if bias is None else reshape(bias, (*bias.shape, 1))
    result = dot(reshape(x, (*batch, 1, inner)), weight, (*batch, weight.shape[0], 1), start)
    return reshape(result, result.shape[:-1])


@linear.define_vjp
def _linear_vjp(
    cotangent: Expression, x: Expression, weight: Expression, bias: Optional
) -> Gradients:
    # Here the axes are (batch..., row, column, inner), as the weight is stored.
    *batch, inner = x.shape if len(x.shape) > 1 else (1, *x.shape)
    rows, u = reshape(x, (*batch, 1, inner)), reshape(cotangent, (*batch, weight.shape[0], 1))
    by_weight = _contract(u, rows, (1, *weight.shape))
    by_bias = None if bias is None else total(cotangent, bias.shape)
    return reshape(dot(u, weight, rows.shape), x.shape), reshape(by_weight, weight.shape), by_bias


def _align(a: Expression, b: Expression) -> tuple[Expression, Expression, Shape]:
    """Both operands and their product's shape, along the axes (batch..., row, inner, column).

    A vector is a row on the left, and a column on the right.
    """
    *left_batch, rows, inner = a.shape if len(a.shape) > 1 else (1, *a.shape)
    *right_batch, _, columns = b.shape if len(b.shape) > 1 else (*b.shape, 1)
    batch = np.broadcast_shapes(left_batch, right_batch)
    left = reshape(a, (*left_batch, rows, inner, 1))
    right = reshape(b, (*right_batch, 1, inner, columns))
    return left, right, (*batch, rows, 1, columns)


def _contract(cotangent: Expression, other: Expression, shape: Shape) -> Expression:
    """A broadcast operand's gradient: one long dot product, or one per batch and then their sum."""
    per_batch = (*cotangent.shape[:-3], *shape[-3:])
    whole = dot(cotangent, other, shape)
    if per_batch == shape:
        return whole
    return any_of(whole, total(dot(cotangent, other, per_batch), shape))


@conv2d.define_vjp
def _conv2d_vjp(
    cotangent: Expression, x: Expression, weight: Expression, bias: Optional, **attributes: Any
) -> Gradients:
    laid = _Convolution(x, weight, attributes)
    u = reshape(cotangent, laid.result_shape)
    per_patch = dot(u, laid.weight, laid.patches.shape)
    added = scatter(per_patch, laid.cells.reshape(per_patch.shape), x.shape)
    by_x = any_of(reshape(_transposed(u, x, laid), x.shape), added)
    per_image = dot(u, laid.patches, (x.shape[0], *laid.weight.shape))
    by_weight = any_of(dot(u, laid.patches, laid.weight.shape), total(per_image, laid.weight.shape))
    by_bias = None if bias is None else reshape(total(cotangent, (*bias.shape, 1, 1)), bias.shape)
    return by_x, reshape(by_weight, weight.shape), by_bias


def _transposed(u: Expression, x: Expression, laid: _Convolution) -> Expression:
    """The input's gradient as one dot product for each cell, over the filters and the taps."""
    area, taps = math.prod(x.shape[2:]), laid.cells.shape[-1]
    windows = np.full((area + 1, taps), NOWHERE)  # the last row takes the padding
    if laid.cells.size:
        first_plane = laid.cells[0, 0].reshape(-1, taps)
        windows[first_plane, np.arange(taps)] = np.arange(len(first_plane))[:, None]
    windows = windows[:-1]
    reached = np.where(windows == NOWHERE, NOWHERE, positions_of(u)[0][..., 0][..., windows])
    return dot(take([u], reached), laid.weight, (*laid.patches.shape[:4], area, 1))


@avg_pool2d.define_forms
def _avg_pool2d_forms(x: Expression, **attributes: Any) -> Expression:
    cells = window_cells(x, attributes["kernel_size"], attributes)
    values, divisors = take([x], cells), _divisors(x, attributes)
    shape = (*cells.shape[:-1], 1)
    forms = total(values, shape) / divisors, dot(values, 1 / divisors, shape)
    return reshape(any_of(*forms), cells.shape[:-1])


@avg_pool2d.define_vjp
def _avg_pool2d_vjp(cotangent: Expression, x: Expression, **attributes: Any) -> Gradients:
    cells = window_cells(x, attributes["kernel_size"], attributes)
    each = reshape(cotangent, (*cotangent.shape, 1)) / _divisors(x, attributes)
    terms = broadcast_to(each, cells.shape)
    return (scatter(terms, cells, x.shape),)
