"""Ops that reduce over axes."""

import numpy as np

from truestep.core.shapes import reduced_axes
from truestep.impl.numbers.dtypes import Array
from truestep.impl.ops.calling import forward, vjp

Dim = int | tuple[int, ...] | list[int] | None


@forward
def sum(input: Array, dim: Dim = None, keepdim: bool = False) -> Array:
    """The sum over the axes in `dim`. As in torch, None or no axes means all of them."""
    axes = reduced_axes(input.ndim, dim)
    total = np.asarray(np.add.reduce(input, axes))
    return np.expand_dims(total, axes) if keepdim else total


@vjp
def sum_vjp(cotangent: Array, input: Array, dim: Dim = None, keepdim: bool = False) -> tuple[Array]:
    kept = cotangent if keepdim else np.expand_dims(cotangent, reduced_axes(input.ndim, dim))
    return (np.broadcast_to(kept, input.shape),)
