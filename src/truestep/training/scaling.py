"""Standardisation, worked out in a format that is at least as wide as float64 and the run's."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Self

import gmpy2
import numpy as np

from truestep.backends import get_backend
from truestep.core.backend import Tensor
from truestep.core.formats import FLOAT64, Format, get_format, wider_than_a_double
from truestep.training.arrays import converted


def wide_format(format: Format) -> Format:
    """The cheapest one that holds every number of both float64 and `format`."""
    if holder := next((x for x in (FLOAT64, wider_than_a_double()) if x.contains(format)), None):
        return holder
    exponent = max(format.exponent_bits, FLOAT64.exponent_bits)
    return get_format(f"e{exponent}m{max(format.fraction_bits, FLOAT64.fraction_bits)}")


@dataclass(frozen=True, eq=False)
class Scaling:
    """(x − mean)/scale. Both are in `format`, and so is all that goes in or comes out."""

    format: Format
    mean: Tensor
    scale: Tensor

    @classmethod
    def fit(cls, rows: Tensor, format: Format) -> Self:
        """Each column of a table on its own; any higher rank as a whole. A constant becomes 0."""
        columns = rows if rows.ndim == 2 else rows.reshape(-1, 1)
        with _arithmetic(format), np.errstate(all="ignore"):
            low, high = columns.min(axis=0), columns.max(axis=0)
            is_constant, one = low == high, get_backend(format).tensor(1)
            # Dividing by the peak keeps the sums and squares in range.
            peak = np.where(is_constant, one, np.maximum(-low, high))
            unit = np.where(is_constant, 0 * one, columns) / peak
            mean = unit.sum(axis=0) / len(unit)
            unit -= mean
            unit *= unit
            scale = (unit.sum(axis=0) / len(unit)) ** (one / 2) * peak
            mean, scale = np.where(is_constant, low, mean * peak), np.where(scale > 0, scale, one)
        return cls(format, converted(mean, format), converted(scale, format))

    def apply(self, values: Tensor) -> Tensor:
        with _arithmetic(self.format), np.errstate(all="ignore"):
            return converted((values - self.mean) / self.scale, self.format)

    def undo(self, values: Tensor) -> Tensor:
        with _arithmetic(self.format), np.errstate(all="ignore"):
            return converted(values * self.scale + self.mean, self.format)


def _arithmetic(format: Format) -> AbstractContextManager[Any]:
    """Only arrays of `mpfr` heed it."""
    context: AbstractContextManager[Any] = gmpy2.context(precision=format.precision)
    return context
