"""Arrays of numbers of any kind, held as objects, in which what repeats is worked on only once.

Elements count as equal only if they are one object. Results that are spread out again share their
objects in the same way, so a long row of a few values stays cheap through a whole expression.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truestep.core.shapes import Shape

Objects = NDArray[np.object_]


def each_element(function: Callable[..., Any], *arrays: Any) -> Objects:
    """A pure `function` over broadcast elements, as an object array of any rank."""
    mapped = np.frompyfunc(function, len(arrays), 1)
    if repeats := find_repeats(arrays, np.broadcast(*arrays).shape):
        return repeats.spread(mapped(*map(repeats.pick, arrays)))
    return np.asarray(mapped(*arrays), dtype=object)


def objects(values: Any) -> Objects:
    """An array or nested list as an object array, with no number rounded on the way."""
    if isinstance(values, np.ndarray | np.generic) and values.dtype.itemsize < 4:
        with np.errstate(invalid="ignore"):  # a signalling NaN
            return np.asarray(values, dtype=np.float64).astype(object)
    return np.asarray(values, dtype=object)


def rows(array: NDArray[Any], axes: tuple[int, ...]) -> NDArray[Any]:
    """A matrix whose rows run along `axes`."""
    last = np.moveaxis(array, axes, range(-len(axes), 0))
    split = last.ndim - len(axes)
    return last.reshape(math.prod(last.shape[:split]), math.prod(last.shape[split:]))


def taken(sources: Sequence[Any], zero: Any, positions: Any) -> NDArray[Any]:
    """The `take` primitive on arrays."""
    flat = np.concatenate([*map(np.ravel, sources), np.ravel(zero)])
    positions = np.asarray(positions)
    return np.reshape(flat[positions.ravel()], positions.shape)


# Below this size, looking for repeats costs more than it saves.
LEAST_SIZE = 96
_ODD = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Repeats:
    shape: Shape
    first: NDArray[np.intp]  # the flat position of each distinct combination of elements
    inverse: NDArray[np.intp]

    def pick(self, array: Any) -> NDArray[Any]:
        return np.asarray(np.broadcast_to(array, self.shape).flat[self.first])

    def spread(self, picked: NDArray[Any]) -> NDArray[Any]:
        return picked[self.inverse].reshape(self.shape)


def find_repeats(arrays: Sequence[Any], shape: Shape) -> Repeats | None:
    """Among `arrays` of objects, booleans or doubles, taken together. None if there are few."""
    size = math.prod(shape)
    if size < LEAST_SIZE:
        return None
    distinct = {id(each): each for each in arrays if np.ndim(each)}.values()
    columns = [np.broadcast_to(_identities(each), shape).ravel() for each in distinct]
    digest = np.zeros(size, np.uint64)
    for column in columns:
        digest = digest * _ODD + column
        digest ^= digest >> 29
    _, first, inverse = np.unique(digest, return_index=True, return_inverse=True)
    is_worth_it = 2 * len(first) <= size
    # The digests only propose: two that collide would make different elements one.
    if is_worth_it and all(np.array_equal(each[first][inverse], each) for each in columns):
        return Repeats(shape, first, inverse)
    return None


def _identities(array: NDArray[Any]) -> NDArray[Any]:
    """The bytes of an array of objects are their addresses."""
    return np.frombuffer(array.tobytes(), f"u{array.itemsize}").reshape(array.shape)
