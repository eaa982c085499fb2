"""Ops whose results are each the greatest of some inputs.

An op's contenders are those inputs' positions, along a last axis. Each cotangent goes to its
greatest contender. The judge reads the same list, to see that the shares of a tie add up.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from truestep.core.op_table import OPS
from truestep.core.shapes import reduced_axes
from truestep.spec.arithmetic import primitives
from truestep.spec.arithmetic.arrays import rows
from truestep.spec.arithmetic.expression import Expression
from truestep.spec.arithmetic.table import sent_back
from truestep.spec.arithmetic.tensors import (
    NOWHERE,
    Positions,
    greatest,
    positions_of,
    reshape,
    shares,
    take,
)
from truestep.spec.ops.op import Gradients
from truestep.spec.ops.own import define_op
from truestep.spec.ops.products import window_cells
from truestep.spec.ops.reductions import finished, kept


@define_op(OPS["maximum"])
def maximum(a: Expression, b: Expression) -> Expression:
    return primitives.maximum(a, b)


@define_op(OPS["max"])
def max(x: Expression, *, dim: Any, keepdim: bool) -> Expression:
    return finished(greatest(x, kept(x, dim)), x, dim, keepdim)


@define_op(OPS["max_pool2d"])
def max_pool2d(x: Expression, **attributes: Any) -> Expression:
    cells = _max_pool2d_contenders(x, **attributes)
    # A cell of the window stands in for the padding.
    filled = np.where(cells == NOWHERE, cells.max(axis=-1, keepdims=True), cells)
    return reshape(greatest(take([x], filled), (*cells.shape[:-1], 1)), cells.shape[:-1])


# Contenders and VJPs


@maximum.define_contenders
def _maximum_contenders(a: Expression, b: Expression) -> Positions:
    return np.stack(np.broadcast_arrays(*positions_of(a, b)), axis=-1)


@maximum.define_vjp
def _maximum_vjp(cotangent: Expression, a: Expression, b: Expression) -> Gradients:
    return _to_greatest(cotangent, [a, b], _maximum_contenders(a, b), to_first=False)


@max.define_contenders
def _max_contenders(x: Expression, *, dim: Any, keepdim: bool) -> Positions:
    table = rows(positions_of(x)[0], reduced_axes(len(x.shape), dim))
    shape = OPS["max"].output_shape([x.shape], {"dim": dim, "keepdim": keepdim})
    return table.reshape((*shape, table.shape[1]))


@max.define_vjp
def _max_vjp(cotangent: Expression, x: Expression, *, dim: Any, keepdim: bool) -> Gradients:
    return _to_greatest(
        cotangent, [x], _max_contenders(x, dim=dim, keepdim=keepdim), to_first=False
    )


@max_pool2d.define_contenders
def _max_pool2d_contenders(x: Expression, **attributes: Any) -> Positions:
    return window_cells(x, attributes["kernel_size"], attributes)


@max_pool2d.define_vjp
def _max_pool2d_vjp(cotangent: Expression, x: Expression, **attributes: Any) -> Gradients:
    return _to_greatest(cotangent, [x], _max_pool2d_contenders(x, **attributes), to_first=True)


def _to_greatest(
    cotangent: Expression, inputs: Sequence[Expression], contenders: Positions, *, to_first: bool
) -> Gradients:
    won = shares(take(inputs, contenders), contenders != NOWHERE, to_first=to_first)
    return sent_back(reshape(cotangent, (*cotangent.shape, 1)) * won, contenders, *inputs)
