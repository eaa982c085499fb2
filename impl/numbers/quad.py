"""binary128, on numpy-quaddtype."""

import sys
from collections.abc import Iterable
from fractions import Fraction

import numpy as np

from truestep.core.formats import BINARY128, has_binary128
from truestep.impl.numbers.dtypes import Array, DType
from truestep.impl.numbers.rounding import nearest

if has_binary128():
    from numpy_quaddtype import QuadPrecDType

    QUAD: DType = QuadPrecDType()
else:  # no array has it, so every test for it fails
    QUAD = np.dtype([("binary128", "V16")])
QUAD_SCALAR: type = QUAD.type

_FRACTION_BITS = BINARY128.fraction_bits
_INFINITY = ((1 << BINARY128.exponent_bits) - 1) << _FRACTION_BITS
_SIGN = 1 << 127


def _bits(value: Fraction) -> int:
    if not value:
        return 0
    significand, last_place = nearest(abs(value), BINARY128)
    # The significand's leading bit, where it has one, adds the last 1 to the exponent's field.
    field = last_place + _FRACTION_BITS - BINARY128.min_exponent
    return min((field << _FRACTION_BITS) + significand, _INFINITY) | (_SIGN if value < 0 else 0)


def quads(values: Iterable[Fraction]) -> Array:
    """A vector of the nearest binary128 numbers."""
    stored = bytearray().join(_bits(each).to_bytes(16, sys.byteorder) for each in values)
    return np.frombuffer(stored, np.uint8).view(QUAD).copy()
