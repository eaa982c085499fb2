"""Picks the sums that NumPy cannot do: those in a narrow accumulator, and in binary128.

Each function gives None or False for any other sum. The loops of `cpu.sums` are imported late, so
that importing the ops loads no compiler.
"""

from contextvars import ContextVar
from typing import Any

import numpy as np

from truestep.core.formats import Format
from truestep.impl.numbers import QUAD, Array

# The format of partial sums. It is set around a kernel, so that no op need pass it along.
ACCUMULATOR: ContextVar[Format | None] = ContextVar("accumulator", default=None)

_FEW_TERMS = 512  # in binary128, so few take less time than splitting them would


def total(values: Array, axes: tuple[int, ...]) -> Array | None:
    if (format := ACCUMULATOR.get()) is None or values.dtype != np.float64:  # a count is exact
        return None
    from truestep.impl.cpu.sums import narrow_total

    return narrow_total(np.asarray(values), axes, format)


def product(left: Array, right: Array) -> Array | None:
    if format := ACCUMULATOR.get():
        from truestep.impl.cpu.sums import narrow_product

        return narrow_product(left, right, format)
    if left.dtype == QUAD and left.size * right.shape[-1] > _FEW_TERMS:
        from truestep.impl.cpu.sums import triple_product

        return triple_product(left, right)
    return None


def add_at(sums: Array, subscript: Any, terms: Array) -> bool:
    if format := ACCUMULATOR.get():
        from truestep.impl.cpu.sums import narrow_add_at

        narrow_add_at(sums, subscript, terms, format)
    return format is not None
