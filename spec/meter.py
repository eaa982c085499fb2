"""Keeps a run of a graph on the spec within the work limit."""

import threading
from collections.abc import Sequence
from typing import Any

from gmpy2 import mpq

from truestep.core.backend import Tensor
from truestep.core.errors import WorkLimitError
from truestep.core.formats import Format

MAX_RUN_WORK = 1 << 22
# A term on rationals of n bits costs as much as 1 + (n / UNIT_BITS)^1.5 short ones.
UNIT_BITS = 1024


class Meter(threading.local):
    """The work of this thread's run: what its shapes foretell, and then what long numbers add."""

    def __init__(self, format: Format | None) -> None:
        self._format, self._work = format, 0.0

    def start(self, work: int) -> None:
        self._work = work * (1 + _surcharge(2 * self._format.precision if self._format else 0))
        self._check(f"takes {self._work:,.0f} terms of work")

    def charge(self, name: str, work: int, tensors: Sequence[Tensor | None]) -> None:
        """Called before an op, so that it is refused before it is paid for."""
        if self._format is None:
            reals = [x for x in tensors if x is not None and x.dtype == object and x.size]
            bits = sum(_length(each, work) for each in reals)
            self._work += work * _surcharge(bits)
            self._check(f"reaches rationals of {bits:,.0f} bits in {name}")

    def _check(self, reason: str) -> None:
        if self._work <= MAX_RUN_WORK:
            return
        run = "this exact run" if self._format is None else f"this run in {self._format}"
        raise WorkLimitError(
            f"{run} {reason}, which is past the limit of {MAX_RUN_WORK:,} terms; "
            f"use binary128 or float64, which have no limit, or smaller tensors"
        )


def _surcharge(bits: float) -> float:
    return float((bits / UNIT_BITS) ** 1.5)


def _length(tensor: Tensor, work: int) -> float:
    ratios: list[Any] = [each for each in tensor.flat if type(each) is mpq]
    return sum(x.numerator.bit_length() + x.denominator.bit_length() for x in ratios) / tensor.size
