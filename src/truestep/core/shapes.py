"""Shapes and axes."""

from typing import Any

import numpy as np

from truestep.core.errors import UsageError

Shape = tuple[int, ...]


def broadcast(*shapes: Shape) -> Shape:
    if all(each == shapes[0] for each in shapes):
        return shapes[0]
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise UsageError(f"the shapes {' and '.join(map(str, shapes))} do not broadcast") from None


def axis_of(rank: int, dim: int) -> int:
    """`dim` counted from the front. As in torch, a scalar takes 0 or -1."""
    span = max(rank, 1)
    if not -span <= dim < span:
        raise UsageError(f"dim {dim} is out of range for an input of rank {rank}")
    return dim % span


def reduced_axes(rank: int, dim: Any) -> tuple[int, ...]:
    """The sorted axes that `dim` names. As in torch, none means all."""
    dims = [] if dim is None else list(dim) if isinstance(dim, tuple | list) else [dim]
    axes = sorted({axis_of(rank, each) for each in dims})
    if len(axes) < len(dims):
        raise UsageError(f"dim {dim!r} names an axis twice")
    return tuple(axes) if axes and rank else tuple(range(rank))


def kept_shape(shape: Shape, axes: tuple[int, ...]) -> Shape:
    """`shape` with each of `axes` reduced to length 1."""
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def with_size(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def spreads(small: Shape, large: Shape) -> bool:
    """Whether the first broadcasts to the second."""
    pairs = zip(small[::-1], large[::-1], strict=False)
    return len(small) <= len(large) and all(size in (1, wanted) for size, wanted in pairs)
