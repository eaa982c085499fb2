"""The groups of elements that an op reduces over, whichever axes they lie along.

A vector runs along a group or, where neighbours in memory belong to different groups, across them.
"""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

from truestep.core.shapes import Shape
from truestep.impl.simd.launch import Part, Split
from truestep.impl.simd.vectors import (
    DOUBLE,
    LANES,
    Int,
    Pointer,
    Running,
    Span,
    Sum,
    Vector,
    across,
    least,
    loop,
    spans,
    vector,
    where,
)


def larger(best: Vector, other: Vector) -> Vector:
    return where(other > best, other, best)


@dataclass(frozen=True)
class Group:
    """`count` elements, or one such group in each lane. Sums are in float64."""

    spans: Callable[[], Iterator[Span]]  # emits a loop over them
    count: Int
    is_by_lane: bool = False

    @staticmethod
    def row(length: Int) -> "Group":
        return Group(partial(spans, length), length)

    def total(self, terms: Sum) -> Vector:
        return terms.get() if self.is_by_lane else terms.total()

    def sum_of(self, term: Callable[[Span], Vector]) -> Vector:
        terms = Sum()
        for at in self.spans():
            terms.add(at, term(at))
        return self.total(terms)

    def mean_of(self, term: Callable[[Span], Vector]) -> Vector:
        mean: Vector = self.sum_of(term) / self.count
        return mean

    def largest(self, values: Pointer, larger: Callable[..., Any] = larger) -> Vector:
        """By default, of the numbers that are not NaN."""
        top = Running(vector(-math.inf, values.dtype))
        for at in self.spans():
            top.set(larger(top.get(), at.only(values[at], -math.inf)))
        return top.get() if self.is_by_lane else across(top.get(), larger)

    def moments(self, values: Pointer, is_centered: bool = True) -> tuple[Vector, Vector]:
        """The mean, or else 0, and the sum of the squared deviations from it. Two passes."""
        mean = self.mean_of(values.__getitem__) if is_centered else vector(0, DOUBLE)
        squares = Sum()
        for at in self.spans():
            squares.add_product(at, *[values[at] - mean] * 2)
        return mean, self.total(squares)


@dataclass(frozen=True)
class Grouping:
    """A tensor in C order as four axes, of which the second and the fourth are reduced."""

    stacks: int
    pieces: int
    width: int
    run: int

    @staticmethod
    def over(shape: Shape, axes: Collection[int]) -> "Grouping | None":
        """None if the reduced axes and the others alternate too often."""
        long = ((axis in axes, size) for axis, size in enumerate(shape) if size > 1)
        merged = [(x, math.prod(y for _, y in run)) for x, run in groupby(long, lambda x: x[0])]
        sizes = [size for _, size in merged]
        if not merged or not merged[-1][0]:
            sizes.append(1)
        return Grouping(*[1] * (4 - len(sizes)), *sizes) if len(sizes) <= 4 else None

    @property
    def count(self) -> int:
        """The elements of a group."""
        return self.pieces * self.run

    def split(self, work: int) -> Split:
        """Where each element takes `work`."""
        lanes = LANES if self._is_by_lane else 1
        items = self.stacks * math.ceil(self.width / lanes)
        return Split.of(items, lanes * self.count * work)

    def arguments(self) -> dict[str, Any]:
        """Those of `groups`, for a `Launch`."""
        return {**vars(self), "run": None if self._is_by_lane else self.run}

    @property
    def _is_by_lane(self) -> bool:
        return self.run == 1


def groups(
    part: Part, stacks: Int, pieces: Int, width: Int, run: Int | None
) -> Iterator[tuple[Int | Span, Group]]:
    """This part's groups with their numbers, one at a time or, with no `run`, a vector of them."""

    def along(first: Int, length: Int) -> Iterator[Span]:
        for piece in loop(pieces):
            start = (first + piece * width) * length
            yield from (at.moved(start) for at in spans(length))

    def down(first: Span) -> Iterator[Span]:
        return (first.moved(piece * width) for piece in loop(pieces))

    lanes = LANES if run is None else 1
    bands = (width + lanes - 1) // lanes
    for item in part.items(stacks * bands):
        stack, side = item // bands, item % bands * lanes
        number, first = stack * width + side, stack * pieces * width + side
        if run is not None:
            yield number, Group(partial(along, first, run), pieces * run)
        else:
            for at in spans(least(width - side, LANES)):
                yield at.moved(number), Group(partial(down, at.moved(first)), pieces, True)
