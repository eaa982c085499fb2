"""What the norms share. Variances take two passes, and all the arithmetic is in float64."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from truestep.impl.numbers.dtypes import Array, DType
from truestep.impl.simd.code import Int
from truestep.impl.simd.launch import buffer
from truestep.impl.simd.memory import Pointer, Span, Sum
from truestep.impl.simd.vectors import DOUBLE, Vector, sqrt, vector

NORM_WORK = 4  # for each element


@dataclass(frozen=True)
class Group:
    """The `count` elements that share their statistics, or one such group in each lane."""

    spans: Callable[[], Iterator[Span]]  # emits a loop over them
    count: Int
    is_by_lane: bool = False

    def mean(self, terms: Sum) -> Vector:
        mean: Vector = self.total(terms) / self.count
        return mean

    def total(self, terms: Sum) -> Vector:
        return terms.get() if self.is_by_lane else terms.total()

    def statistics(self, input: Pointer, eps: Vector, is_centered: bool) -> tuple[Vector, Vector]:
        """The mean, and the reciprocal of the spread."""
        mean, values, squares = vector(0, DOUBLE), Sum(), Sum()
        if is_centered:
            for at in self.spans():
                values.add(at, input[at])
            mean = self.mean(values)
        for at in self.spans():
            deviation = input[at] - mean
            squares.add(at, deviation * deviation)
        return mean, 1 / sqrt(self.mean(squares) + eps)


class Defaults:
    """Stands in for an absent weight or bias."""

    def __init__(self, size: int, dtype: DType) -> None:
        self.ones, self._zeros = np.ones(size, dtype), np.zeros(size, dtype)

    def weight(self, given: Array | None) -> Array:
        return self.ones if given is None else given

    def bias(self, given: Array | None) -> Array:
        return self._zeros if given is None else given


def or_spare(gradient: Array | None, like: Array) -> Array:
    """Room for a gradient that is worked out along with the others, even if it is not wanted."""
    return buffer(like.shape, like.dtype) if gradient is None else gradient
