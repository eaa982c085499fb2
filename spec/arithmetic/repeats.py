"""Finds the elements that repeat in arrays of objects, so that each is worked on only once.

Elements count as equal only if they are one object. Results that are spread out again share their
objects in the same way, so a long row of a few values stays cheap through a whole expression.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truestep.core.shapes import Shape

# Below this size, looking for repeats costs more than it saves.
LEAST_SIZE = 96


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
    found, combined = None, np.zeros(shape, np.intp)
    for array in filter(np.ndim, arrays):
        labels = np.unique(_identities(array), return_inverse=True)[1].reshape(array.shape)
        keys = (combined * array.size + labels).ravel()
        _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
        if 2 * len(first) > size:
            return None
        found, combined = Repeats(shape, first, inverse), inverse.reshape(shape)
    return found


def _identities(array: NDArray[Any]) -> NDArray[Any]:
    if array.dtype == object:
        return np.fromiter(map(id, array.flat), np.uint64, array.size)
    return array.ravel().view(f"u{array.itemsize}")
