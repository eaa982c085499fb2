"""What a data file holds, once it is read."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from truestep.core.backend import Tensor
from truestep.core.errors import UsageError
from truestep.training.data.numbers import Indices, Numbers

Task = Literal["classification", "regression"]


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
