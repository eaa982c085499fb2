"""Checks on the numbers, arrays and saved dicts that users pass in."""

from collections.abc import Mapping, Sequence
from typing import Any

import gmpy2
import numpy as np

from truestep.core.attributes import is_integer
from truestep.core.errors import UsageError
from truestep.core.formats import Format, get_format
from truestep.core.options import Option, as_floats, rational
from truestep.impl.devices import CPU, Device, common_device, device_of
from truestep.impl.holding import FORMAT_OF_DTYPE, OBJECT, arithmetic_for, holder
from truestep.impl.numbers import QUAD_SCALAR, Array, DType, float_array
from truestep.impl.optim.groups import listed

_MAX_COUNT = 2**63 - 1


def read_count(value: Any, what: str, least: int = 0) -> int:
    if not is_integer(value) or not least <= value <= _MAX_COUNT:
        raise UsageError(f"{what} must be an integer from {least} to 2**63 - 1, not {value!r}")
    return int(value)


def read_real(value: object, what: str) -> float:
    """A finite number that is at least 0."""
    return float(as_floats({what: Option("real", None).read(what, value)})[what])


def read_exact(value: object, what: str) -> Any:
    """As `read_real`, but a number that no double holds is a Fraction."""
    near, exact = read_real(value, what), rational(value, what)
    return near if near == exact else exact


def read_positive(value: object, what: str) -> float:
    if (number := read_real(value, what)) == 0:
        raise UsageError(f"{what} must be above 0, not {value!r}")
    return number


def read_format(name: object) -> Format | None:
    return None if name is None else get_format(name)


def real_array(value: Any, what: str) -> Array:
    """As `float_array`, but on the CPU any array that holds a format's numbers will do."""
    if isinstance(value, (QUAD_SCALAR, np.generic, gmpy2.mpfr)):
        value = np.array(value, object if isinstance(value, gmpy2.mpfr) else None)
    if type(value) is not np.ndarray:
        return float_array(value, what)
    if value.dtype == OBJECT and all(type(each) is gmpy2.mpfr for each in value.flat):
        return value
    return value if value.dtype in FORMAT_OF_DTYPE else float_array(value, what)


def format_in(array: Array, format: Format | None, what: str) -> Format:
    """The format of a `real_array`. Where one is named, the array must be able to hold it."""
    own = FORMAT_OF_DTYPE.get(array.dtype)
    if format is None:
        if own is None:
            raise UsageError(f"{what} holds mpfr numbers; name their format with format=")
        return own
    if own != format and array.dtype != holder(format):
        raise UsageError(f"{what} has dtype {array.dtype}, but {format} needs {holder(format)}")
    if own != format and device_of(array) is not CPU:
        raise UsageError(f"{format} runs only on the CPU, but {what} is on {device_of(array)}")
    return format


def compute_format(format: Format) -> Format:
    return arithmetic_for(format, format)


def compute_dtype(array: Array) -> DType:
    """Of a `real_array`, whatever format it holds."""
    format = FORMAT_OF_DTYPE.get(array.dtype)
    return OBJECT if format is None else holder(compute_format(format))


def field(mapping: object, key: str | int, what: str) -> Any:
    if not isinstance(mapping, Mapping):
        raise UsageError(f"{what} must be a dict, not {type(mapping).__name__}")
    if key not in mapping:
        raise UsageError(f"{what} is missing the entry {key!r}")
    return mapping[key]


def check_version(saved: object, newest: int) -> None:
    version = field(saved, "version", "the state dict")
    if not is_integer(version) or version < 1:
        raise UsageError(f"the state dict's version must be a positive integer, not {version!r}")
    if version > newest:
        raise UsageError(
            f"the state dict has version {version}, from a newer truestep; this one reads {newest}"
        )


def read_gradients(grads: object) -> list[Array | None]:
    """Each entry of a list as an array that shares its memory, or None."""
    return [
        None if grad is None else real_array(grad, f"gradient {index}")
        for index, grad in enumerate(listed(grads, "grads"))
    ]


def gradients_device(grads: Sequence[Array | None]) -> Device:
    return common_device((f"gradient {index}", grad) for index, grad in enumerate(grads))
