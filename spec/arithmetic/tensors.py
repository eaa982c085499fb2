"""The primitives that move elements, or combine them along axes.

A reduction is given the `shape` of its result, which must broadcast to that of its operand.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truestep.core.shapes import Shape
from truestep.spec.arithmetic.expression import Expression, Operand, apply, lift, listable
from truestep.spec.arithmetic.forms import any_of

Positions = NDArray[Any]
NOWHERE = -1


def reshape(value: Expression, shape: Shape) -> Expression:
    return value if value.shape == shape else apply("reshape", value, shape=shape)


def broadcast_to(value: Operand, shape: Shape) -> Expression:
    """A tensor of `shape`, from a smaller tensor or a coefficient."""
    value = lift(value)
    is_ready = value.shape == shape and not value.is_coefficient
    return value if is_ready else apply("broadcast", value, shape=shape)


def positions_of(*values: Expression) -> list[Positions]:
    """A number for each element, counting through all of `values`, in their shapes."""
    sizes = [math.prod(each.shape) for each in values]
    parts = np.split(np.arange(listable(sum(sizes))), np.cumsum(sizes)[:-1])
    return [part.reshape(each.shape) for part, each in zip(parts, values, strict=True)]


def take(sources: Sequence[Operand], positions: Positions) -> Expression:
    """The elements with these numbers among `positions_of(*sources)`, and 0 for NOWHERE."""
    positions = np.asarray(positions)
    return apply("take", *sources, attribute=positions, shape=positions.shape)


@dataclass(frozen=True, eq=False)
class Selection:
    """The positions of a `take` that picks between two sources. They are listed only on demand."""

    mask: NDArray[np.bool_]
    shapes: tuple[Shape, Shape]

    def __array__(self, *_: Any, **__: Any) -> Positions:
        first, second = (np.arange(math.prod(each)).reshape(each) for each in self.shapes)
        return np.where(self.mask, first, first.size + second)


def select(mask: NDArray[np.bool_], when_true: Operand, when_false: Operand) -> Expression:
    """All three broadcast, so a mask need not be as large as the result."""
    first, second = lift(when_true), lift(when_false)
    positions = Selection(np.asarray(mask), (first.shape, second.shape))
    shape = np.broadcast_shapes(positions.mask.shape, *positions.shapes)
    return apply("take", first, second, attribute=positions, shape=shape)


def masked(value: Expression, mask: NDArray[np.bool_]) -> Expression:
    """Code may select, or multiply by the mask, so a value that is not finite stays undefined."""
    return select(mask, value, 0 * value)


def scatter(values: Expression, positions: Positions, shape: Shape) -> Expression:
    """The transpose of `take`: each value is added at its position in a tensor of `shape`."""
    flat, size = np.broadcast_to(positions, values.shape).ravel(), math.prod(shape)
    order = np.flatnonzero(flat != NOWHERE)
    order = order[np.argsort(flat[order], kind="stable")]
    counts = np.bincount(flat[order], minlength=size).reshape(*shape, 1)
    most = int(counts.max(initial=1))
    table = np.full(listable(size * most), NOWHERE).reshape(*shape, most)
    table[np.arange(most) < counts] = order
    return reshape(total(take([values], table), (*shape, 1)), shape)


def total(terms: Expression, shape: Shape) -> Expression:
    """`terms` summed down to `shape`. It undoes broadcasting."""
    return terms if terms.shape == shape else _reduce("total", shape, terms)


def dot(
    left: Expression, right: Expression, shape: Shape, start: Expression | None = None
) -> Expression:
    """`total(left * right, shape)`, with the products kept in the accumulator's format.

    `start` is one more term, which may instead be added to the rounded sum of the others.
    """
    plain = _reduce("dot", shape, left, right)
    if start is None:
        return plain
    arguments = (*plain.arguments, broadcast_to(start, shape))
    return any_of(apply("dot", *arguments, attribute=plain.attribute, shape=shape), plain + start)


def count_of(terms: Expression, shape: Shape) -> int:
    """How many of `terms` are reduced into each element of `shape`."""
    return math.prod(terms.shape[axis] for axis in _axes(terms.shape, shape))


def mean(terms: Expression, shape: Shape, count: int | None = None) -> Expression:
    """A sum and then a division, or a running mean. Any terms beyond `count` must be zeros."""
    count = count_of(terms, shape) if count is None else count
    plain = total(terms, shape) / count
    if count < 2:
        return plain
    attribute = (_axes(terms.shape, shape), count)
    return any_of(plain, apply("running_mean", plain, terms, attribute=attribute, shape=shape))


def squared_deviations(values: Expression, deviations: Expression, shape: Shape) -> Expression:
    """Σ(x − mean)², from the `deviations` or in one running pass. Never Σx² − n·mean²."""
    plain = dot(deviations, deviations, shape)
    if count_of(values, shape) < 2:
        return plain
    axes = _axes(values.shape, shape)
    return any_of(plain, apply("running_squares", plain, values, attribute=axes, shape=shape))


def greatest(values: Expression, shape: Shape) -> Expression:
    """0 for an empty row."""
    if values.shape == shape or not count_of(values, shape):
        return total(values, shape)
    return _reduce("greatest", shape, values)


def shares(values: Expression, present: NDArray[np.bool_], *, to_first: bool) -> Expression:
    """Along the last axis, 1 for the greatest value that is present and 0 for the rest.

    Exactly, tied values share the 1 equally, or the first has it. Any other split conforms too.
    """
    return apply("shares", values, attribute=(present, to_first), shape=values.shape)


def shifted_exp(shifted: Expression, values: Expression, shape: Shape) -> Expression:
    """exp(`shifted`), for `values` less their greatest, which may be found along the way."""
    axes = _axes(values.shape, shape)
    return apply("shifted_exp", shifted, values, attribute=axes, shape=shifted.shape)


def _reduce(primitive: str, shape: Shape, *factors: Expression) -> Expression:
    full = np.broadcast_shapes(shape, *(each.shape for each in factors))
    spread = (broadcast_to(each, full) for each in factors)
    return apply(primitive, *spread, attribute=_axes(full, shape), shape=shape)


def _axes(full: Shape, shape: Shape) -> tuple[int, ...]:
    padded = (1,) * (len(full) - len(shape)) + shape
    return tuple(axis for axis, size in enumerate(full) if padded[axis] != size)
