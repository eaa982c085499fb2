"""What the bounds of one output could tell, and whether that is enough for a pass."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from truestep.core.shapes import Shape

MOST_UNDECIDED = 0.01

# Resolutions are counted in quarters of a binade, from 2⁻⁶⁴ up. Each is rounded up to its bin.
_BINS_PER_BINADE, _BIN_OF_ONE, _BINS = 4, 256, 320
_VECTOR_ROWS = 16


class Measures(NamedTuple):
    """One double of each kind for each element. All are 0 where the element is undecided."""

    error: NDArray[np.float64]  # how far the result is from the true value
    room: NDArray[np.float64]  # how far the farther end of the bound is
    size: NDArray[np.float64]  # the true value or its change, or 0 if both would underflow


def row_length(shape: Shape) -> int:
    """Rows run along the last axis. A tensor of one row is cut into several."""
    size = math.prod(shape)
    return max(shape[-1] if shape and size > shape[-1] else size // _VECTOR_ROWS, 1)


def row_numbers(shape: Shape) -> NDArray[np.int64]:
    return np.arange(math.prod(shape)).reshape(shape) // row_length(shape)


@dataclass(eq=False)
class Evidence:
    """Counts of one output's elements, and of its rows."""

    elements: int = 0
    undecided: int = 0
    # Those whose true value differs from the one before, and those whose bound excludes it.
    changing: int = 0
    telling: int = 0
    # For each resolution, the rows that have it. A row of true zeros has none.
    rows: NDArray[np.float64] = field(default_factory=lambda: np.zeros(_BINS))

    def add(self, other: "Evidence") -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)

    def count_rows(self, measures: Measures, rows: Any = None, weights: Any = 1) -> None:
        """`rows` numbers each element's row. Without it, an element stands for `weights` rows."""
        room, size = measures.room.ravel(), measures.size.ravel()
        with np.errstate(all="ignore"):
            relative = room / np.where(size > 0, size, np.nan)
            if rows is not None and relative.size:
                is_start, numbers = np.ones(relative.size, bool), rows.ravel()
                is_start[1:] = numbers[1:] != numbers[:-1]
                relative, weights = np.fmin.reduceat(relative, is_start.nonzero()[0]), 1
            bins = np.floor(_BINS_PER_BINADE * np.log2(relative)) + (_BIN_OF_ONE + 1)
        # A row with no resolution goes to one more bin, which is dropped.
        places = np.fmin(np.maximum(np.minimum(bins, _BINS - 1), 0), _BINS).astype(int)
        if isinstance(weights, np.ndarray):
            self.rows += np.bincount(places, weights.ravel(), _BINS + 1)[:_BINS]
        else:
            self.rows += np.bincount(places, None, _BINS + 1)[:_BINS] * weights

    def note_telling_sum(self) -> None:
        """Tied elements may each be zero, but not all at once: their sum is judged instead."""
        self.telling = max(self.telling, min(self.changing, 1))
        self.rows[_BIN_OF_ONE + 1 :] = 0

    @property
    def lacks_bounds(self) -> bool:
        return self.undecided == self.elements > 0

    @property
    def resolution(self) -> float | None:
        """A relative error that would fail in any eighth of the rows. None if all are zeros."""
        if not (count := self.rows.sum()):
            return None
        finer = np.cumsum(self.rows)
        at = int(np.argmax(8 * (count - finer) < count))
        return float(2 ** ((at - _BIN_OF_ONE) / _BINS_PER_BINADE)) if at else 0.0

    def shortfall(self, name: str) -> str | None:
        """Why this output has not earned a pass, if it has not."""
        if self.lacks_bounds:
            return f"no element of {name} has a finite bound"
        if self.undecided > MOST_UNDECIDED * self.elements:
            return (
                f"{self.undecided:,} of {self.elements:,} elements of {name} have no finite bound"
            )
        if self.changing and not self.telling:
            return f"{name} should change, but would also conform unchanged"
        if (self.resolution or 0) > 1:
            blind = self.rows[_BIN_OF_ONE + 1 :].sum() / self.rows.sum()
            return f"the bound of {name} is wider than its values in {blind:.0%} of the rows"
        return None
