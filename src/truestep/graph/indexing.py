"""Turns `value[key]` into slices and one reshape."""

from numbers import Integral
from typing import Any

from truestep.core.errors import UsageError
from truestep.core.shapes import Shape


def plan_indexing(shape: Shape, key: Any) -> tuple[dict[int, slice], list[int | None]]:
    """The slice to take of each axis, and then the axis, or None, behind each of the result's."""
    slices: dict[int, slice] = {}
    axes: list[int | None] = []
    remaining = iter(range(len(shape)))
    for part in _spelled_out(shape, key if isinstance(key, tuple) else (key,)):
        axis = None if part is None else next(remaining)
        if axis is None or isinstance(part, slice):
            axes.append(axis)
        if axis is not None and part != slice(None):
            slices[axis] = part if isinstance(part, slice) else _one(part, axis, shape)
    return slices, axes


def _spelled_out(shape: Shape, parts: tuple[Any, ...]) -> list[Any]:
    """`parts`, with whole slices in place of the ellipsis."""
    for part in parts:
        is_valid = part is None or part is ... or isinstance(part, Integral | slice)
        if not is_valid or isinstance(part, bool):
            raise UsageError(
                f"a traced value is indexed by integers, slices, None and ..., "
                f"not by {type(part).__name__}; ops.gather and ops.embedding take an index"
            )
    spare = len(shape) - sum(part is not None and part is not ... for part in parts)
    if spare < 0 or parts.count(...) > 1:
        raise UsageError(f"too many indices for a value of shape {shape}")
    at = parts.index(...) if ... in parts else len(parts)
    return [*parts[:at], *[slice(None)] * spare, *parts[at + 1 :]]


def _one(position: int, axis: int, shape: Shape) -> slice:
    if not -shape[axis] <= position < shape[axis]:
        raise UsageError(f"index {position} is out of range for axis {axis} of shape {shape}")
    start = position % shape[axis]
    return slice(start, start + 1)
