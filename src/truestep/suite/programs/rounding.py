"""The ends of a bound as numbers of a format."""

from collections.abc import Callable
from typing import Any

import gmpy2
import numpy as np

from truestep.bounds.interval import PRECISION
from truestep.core.formats import Format
from truestep.judge.arrays import Array


def allowed_ends(low: Any, high: Any, format: Format) -> tuple[Array, Array]:
    """The least and the greatest number of the format from `low` to `high`.

    At zero they are −0 and +0, so that both zeros lie between them in the order of bits too.
    """
    least, greatest = _rounded(low, format, gmpy2.ceil), _rounded(high, format, gmpy2.floor)
    ends = np.where(least == 0, -0.0, least), np.where(greatest == 0, 0.0, greatest)
    return ends[0].astype(format.dtype), ends[1].astype(format.dtype)


def nearest(values: Any, format: Format) -> Array:
    return np.asarray(_rounded(values, format, gmpy2.rint) + 0.0).astype(format.dtype)


def _rounded(values: Any, format: Format, to_integer: Callable[[Any], Any]) -> Array:
    """In float64, which holds the result exactly. A finite value gives a finite one."""
    largest = float(format.largest)

    def one(value: Any) -> float:
        value = gmpy2.mpfr(value)
        if not gmpy2.is_regular(value):
            return float(value)
        value = max(-largest, min(value, largest)) * gmpy2.mpfr(1)
        unit = max(gmpy2.get_exp(value) - 1, format.min_exponent) - format.fraction_bits
        scale = gmpy2.exp2(unit)
        return float(to_integer(value / scale) * scale)

    with gmpy2.context(precision=PRECISION), np.errstate(all="ignore"):
        return np.asarray(np.frompyfunc(one, 1, 1)(values), np.float64)
