"""What a data file holds once it is read: numbers that reach any format with one rounding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import accumulate
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from truestep.backends import get_backend
from truestep.core.backend import Backend, Tensor
from truestep.core.errors import UsageError
from truestep.core.formats import FLOAT64, Format
from truestep.core.options import rational

Indices = NDArray[np.integer[Any]]
Mask = NDArray[np.bool_]
Item = TypeVar("Item")
# Each is decimal text or a ratio.
TrueValues = Sequence[str | Fraction]

BLOCK = 2**16  # cells that are worked on at once, so that temporaries stay in the cache

Array = NDArray[Any]

Task = Literal["classification", "regression"]


@dataclass(frozen=True, eq=False)
class Numbers:
    """The nearest doubles, and a way back to the true values of the cells where they differ."""

    doubles: NDArray[np.float64]
    is_exact: Mask  # it may be false of an exact cell, which only costs time
    true_values: Callable[[Indices, Indices], TrueValues]  # at these rows and columns

    def columns(self, picked: Indices | slice) -> "Numbers":
        places = np.arange(self.doubles.shape[1])[picked]
        return Numbers(
            self.doubles[:, picked],
            self.is_exact[:, picked],
            lambda rows, columns: self.true_values(rows, places[columns]),
        )

    def rounded(self, format: object, rows: Indices) -> Tensor:
        backend = get_backend(format)
        result = np.empty((len(rows), self.doubles.shape[1]), backend.tensor(np.zeros(1)).dtype)
        for block in blocks(*result.shape):
            result[block] = self._block(backend, rows[block])
        return result

    def _block(self, backend: Backend, rows: Indices) -> Tensor:
        doubles = self.doubles[rows]
        needs_exact = ~self.is_exact[rows] & _may_round_twice(doubles, backend.format)
        result = backend.tensor(doubles)
        if needs_exact.any():
            down, across = np.nonzero(needs_exact)
            values, codes = distinct(self.true_values(rows[down], across))
            result[down, across] = backend.tensor(values)[codes]
        return result


def blocks(rows: int, columns: int) -> list[slice]:
    step = max(1, BLOCK // columns)
    return [slice(start, start + step) for start in range(0, rows, step)]


def first_cell(mask: NDArray[Any], first_row: int = 0) -> tuple[int, int] | None:
    """The row and column of the first cell that is set, in the order of reading."""
    if not mask.any():
        return None
    row, column = np.unravel_index(np.argmax(mask), mask.shape)
    return first_row + int(row), int(column)


def distinct(items: Sequence[Item]) -> tuple[list[Item], Indices]:
    """The different items in order of appearance, and the place of each item among them."""
    places: dict[Item, int] = {}
    codes = [places.setdefault(each, len(places)) for each in items]
    return list(places), np.array(codes, np.int64)


def _may_round_twice(doubles: NDArray[np.float64], format: Format | None) -> Mask | bool:
    """Where a number may round to `format` otherwise than its nearest double does."""
    if format == FLOAT64:
        return False
    if (
        format is None
        or format.precision >= FLOAT64.precision
        or format.exponent_bits >= FLOAT64.exponent_bits
    ):
        return True
    # Each midpoint of the format is a double, so none lies between a number and its nearest double.
    last_place = np.maximum(np.frexp(doubles)[1] - 1, format.min_exponent) - format.fraction_bits
    units = np.ldexp(doubles, -last_place)
    is_midpoint: Mask = np.abs(units - np.rint(units)) == 0.5
    return is_midpoint


def side_by_side(matrices: Sequence[Array]) -> Numbers:
    """Joins matrices with the same number of rows, of booleans, integers or floats of any width."""
    with np.errstate(all="ignore"):
        doubles = np.concatenate(matrices, axis=1, dtype=np.float64, casting="unsafe")
    is_exact = np.ones(doubles.shape, bool)
    edges = list(accumulate((each.shape[1] for each in matrices), initial=0))
    wider = {at: each for at, each in enumerate(matrices) if not _fits_a_double(each.dtype)}
    for at, matrix in wider.items():
        own = np.s_[:, edges[at] : edges[at + 1]]
        is_float = matrix.dtype.kind == "f"
        is_exact[own] = matrix == doubles[own] if is_float else abs(doubles[own]) < 2**53

    def true_values(rows: Indices, columns: Indices) -> list[Fraction]:
        owners = np.searchsorted(edges, columns, "right") - 1
        cells = zip(owners.tolist(), rows.tolist(), columns.tolist(), strict=True)
        return [rational(wider[at][row, column - edges[at]], "a cell") for at, row, column in cells]

    return Numbers(doubles, is_exact, true_values)


def _fits_a_double(dtype: np.dtype[Any]) -> bool:
    return dtype.itemsize <= (8 if dtype.kind == "f" else 4)


class Style(NamedTuple):
    """How a column of text was written. None is what it did not show. A model's file holds it."""

    separator: str | None = None
    mark: str | None = None  # the decimal mark
    is_assumed: bool = False  # whether cells such as 1.234 were only taken to have decimals
    currency: str | None = None


@dataclass(frozen=True, eq=False)
class Table:
    """Rows of features. `notes` says, a line each, what the reader left out or had to choose."""

    feature_names: tuple[str, ...]
    notes: tuple[str, ...]
    _features: Numbers = field(repr=False)
    # Of each feature, where the file is text.
    _styles: tuple[Style, ...] | None = field(default=None, repr=False, kw_only=True)

    def __len__(self) -> int:
        return len(self._features.doubles)

    def features(self, format: object, rows: ArrayLike | slice | None = None) -> Tensor:
        """A new (rows, features) array, with each cell rounded once to `format`."""
        return self._features.rounded(format, self._picked(rows))

    def _picked(self, rows: ArrayLike | slice | None) -> Indices:
        every = np.arange(len(self))
        if rows is None:
            return every
        try:
            return every[rows if isinstance(rows, slice) else np.asarray(rows)].reshape(-1)
        except (IndexError, TypeError, ValueError) as error:
            raise UsageError(f"rows must pick among {len(self)} rows: {error}") from None


@dataclass(frozen=True, eq=False)
class Dataset(Table):
    """Rows of features, each with a label. `classes` is None for regression."""

    label_name: str
    classes: tuple[str, ...] | None
    _targets: Numbers | Indices = field(repr=False)

    @property
    def task(self) -> Task:
        return "regression" if self.classes is None else "classification"

    def targets(self, format: object, rows: ArrayLike | slice | None = None) -> Tensor:
        """A new array: int64 indices into `classes`, or a (rows, 1) column in `format`."""
        if isinstance(self._targets, Numbers):
            return self._targets.rounded(format, self._picked(rows))
        return self._targets[self._picked(rows)].astype(np.int64, copy=False)
