"""The functions that mutated and rewritten source calls."""

import math
from functools import partial
from typing import Any

import numpy as np

from truestep.core.formats import Format
from truestep.judge.arrays import Array


def helpers(format: Format) -> dict[str, Any]:
    return {
        "narrowed": partial(_narrowed, bits=format.precision // 2),
        "in_storage": lambda x: x if x is None else x.astype(format.dtype).astype(x.dtype),
        "to_stored_bits": partial(_narrowed, bits=format.precision),
        "in_double": lambda values: values * np.float64(1),
        "times_reciprocal": _times_reciprocal,
        "multiply_add": _multiply_add,
        "sum_backwards": _sum_backwards,
    }


def _narrowed(values: Any, bits: int) -> Any:
    """The range stays. No role of the profile admits half of a format's bits."""
    is_numpy = isinstance(values, np.ndarray | np.generic)
    fraction, exponent = np.frexp(values if is_numpy else float(values))
    result = np.ldexp(np.rint(np.ldexp(fraction, bits)), exponent - bits)
    return result if is_numpy else float(result)


def _times_reciprocal(left: Any, right: Any) -> Any:
    return left * (np.result_type(left, right, 1.0).type(1) / right)


def _multiply_add(left: Any, right: Any, term: Any) -> Any:
    wide = np.longdouble(1) * left * right + term
    return wide.astype(np.result_type(left, right, term, 1.0))


def _sum_backwards(values: Array, axes: tuple[int, ...]) -> Array:
    """One term at a time from the last, where NumPy and BLAS add in pairs or in blocks."""
    summed = [each % values.ndim for each in axes]
    shape = [1 if axis in summed else size for axis, size in enumerate(values.shape)]
    count = math.prod(values.shape[axis] for axis in summed)
    terms = np.moveaxis(values, summed, range(len(summed))).reshape(count, *shape)
    return np.asarray(np.cumsum(terms[::-1], 0)[-1] if count else terms.sum(0))
