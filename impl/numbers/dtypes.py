"""The four storage dtypes, and the dtype that each computes in."""

from typing import Any

import numpy as np

from truestep.core.errors import UsageError
from truestep.core.formats import FLOAT32, FLOAT64, HARDWARE_FORMATS

Array = np.ndarray[Any, np.dtype[Any]]
DType = np.dtype[Any]

COMPUTE_DTYPE: dict[DType, DType] = {
    each.dtype: (FLOAT64 if each == FLOAT64 else FLOAT32).dtype for each in HARDWARE_FORMATS
}


def float_array(value: object, what: str) -> Array:
    """`value` as a plain array of a storage dtype, sharing its memory; `what` names it in errors.

    NumPy scalars count, because arithmetic on arrays of rank 0 gives them.
    """
    if not isinstance(value, np.ndarray | np.generic):
        raise UsageError(f"{what} must be a NumPy array, not {type(value).__name__}")
    if isinstance(value, np.ma.MaskedArray):
        raise UsageError(f"{what} is a masked array; its mask would be ignored")
    if value.dtype not in COMPUTE_DTYPE:
        raise UsageError(
            f"{what} has dtype {value.dtype}; it must be float64, float32, float16 or bfloat16"
        )
    return np.asarray(value)
