"""Matrix products. Every tensor is laid along the axes (batch..., row, inner, column)."""

import numpy as np

from truestep.core.op_table import OPS
from truestep.core.shapes import Shape
from truestep.spec.arithmetic.expression import Expression
from truestep.spec.arithmetic.forms import any_of
from truestep.spec.arithmetic.tensors import dot, reshape, total
from truestep.spec.ops.types import Gradients


def matmul(a: Expression, b: Expression) -> Expression:
    left, right, product_shape = _align(a, b)
    return reshape(
        dot(left, right, product_shape), OPS["matmul"].output_shape((a.shape, b.shape), {})
    )


def matmul_vjp(cotangent: Expression, a: Expression, b: Expression) -> Gradients:
    left, right, product_shape = _align(a, b)
    cotangent = reshape(cotangent, product_shape)
    return (
        reshape(_contract(cotangent, right, left.shape), a.shape),
        reshape(_contract(cotangent, left, right.shape), b.shape),
    )


def linear(x: Expression, weight: Expression, bias: Expression | None) -> Expression:
    *batch, inner = x.shape
    start = None if bias is None else reshape(bias, (*bias.shape, 1))
    result = dot(reshape(x, (*batch, 1, inner)), weight, (*batch, weight.shape[0], 1), start)
    return reshape(result, result.shape[:-1])


def linear_vjp(
    cotangent: Expression, x: Expression, weight: Expression, bias: Expression | None
) -> Gradients:
    # Here the axes are (batch..., row, column, inner), as the weight is stored.
    *batch, inner = x.shape if len(x.shape) > 1 else (1, *x.shape)
    rows, u = reshape(x, (*batch, 1, inner)), reshape(cotangent, (*batch, weight.shape[0], 1))
    by_weight = _contract(u, rows, (1, *weight.shape))
    by_bias = None if bias is None else total(cotangent, bias.shape)
    return reshape(dot(u, weight, rows.shape), x.shape), reshape(by_weight, weight.shape), by_bias


def _align(a: Expression, b: Expression) -> tuple[Expression, Expression, Shape]:
    """Both operands and their product's shape. A vector is a row on the left, else a column."""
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
