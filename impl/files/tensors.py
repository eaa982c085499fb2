"""Arrays of any format as tensors of the dtypes that safetensors has, bit for bit."""

import sys
from typing import Any

import gmpy2
import numpy as np
import safetensors

from truestep.core.errors import UsageError
from truestep.core.formats import BFLOAT16, MAX_FRACTION_BITS, NAMED_FORMATS, require_binary128
from truestep.impl.numbers.dtypes import Array, DType
from truestep.impl.numbers.quad import QUAD

GMPY_NUMBERS: tuple[type, ...] = (gmpy2.mpfr, gmpy2.mpq)

_BY_CODE: dict[str, DType] = {
    "BOOL": np.dtype(bool),
    "BF16": BFLOAT16.dtype,
    "F8_E4M3": NAMED_FORMATS["float8_e4m3fn"].dtype,
    "F8_E5M2": NAMED_FORMATS["float8_e5m2"].dtype,
    **{f"F{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    **{f"{x.upper()}{8 * size}": np.dtype(f"{x}{size}") for x in "iu" for size in (1, 2, 4, 8)},
}
_NATIVE = {dtype.name: dtype for dtype in _BY_CODE.values()}
_AS_BYTES = {"binary128": QUAD} | {
    name: x.dtype for name, x in NAMED_FORMATS.items() if x.has_dtype and name not in _NATIVE
}
_BYTE_ORDER = slice(None, None, 1 if sys.byteorder == "little" else -1)


def pack(array: Array, what: str) -> tuple[Array, str]:
    """A contiguous tensor, and the name under which `unpack` reverses it."""
    if array.dtype == object:
        text = "\n".join(_spell(each, what) for each in array.flat)
        return np.frombuffer(text.encode(), np.uint8), "gmpy2"
    for name, dtype in _AS_BYTES.items():
        if array.dtype == dtype:
            digits = array.flatten().view(np.uint8).reshape(*array.shape, dtype.itemsize)
            return np.ascontiguousarray(digits[..., _BYTE_ORDER]), name
    if array.dtype.name not in _NATIVE:
        raise UsageError(f"cannot save {what!r}, an array of {array.dtype}")
    return np.asarray(array, _NATIVE[array.dtype.name], order="C"), array.dtype.name


def unpack(tensor: Array, dtype: str, shape: tuple[int, ...]) -> Array:
    if dtype == "gmpy2":
        with gmpy2.context(), np.errstate(all="ignore"):  # a caller's own context may be narrow
            numbers = [_read(each) for each in tensor.tobytes().decode().splitlines()]
        return np.array(numbers, object).reshape(shape)
    if dtype == "binary128":
        require_binary128()
    if dtype in _AS_BYTES:
        return tensor[..., _BYTE_ORDER].flatten().view(_AS_BYTES[dtype]).reshape(shape).copy()
    if (tensor.dtype.name, tensor.shape) != (dtype, shape):
        raise ValueError(dtype)
    return tensor.copy()


def read_tensors(file: bytes) -> dict[str, Array]:
    """The library's own NumPy reader lacks bfloat16 and fp8."""
    tensors = {}
    deserialize: Any = safetensors.deserialize
    for name, entry in deserialize(file):
        dtype = _BY_CODE[entry["dtype"]]
        bits = np.frombuffer(entry["data"], f"<u{dtype.itemsize}")
        tensors[name] = np.asarray(bits, f"=u{dtype.itemsize}").view(dtype).reshape(entry["shape"])
    return tensors


def _spell(number: Any, what: str) -> str:
    """A rational as "-1f/3", and an mpfr as "61 -1fp-3" with its precision first; both in hex."""
    if isinstance(number, gmpy2.mpq):
        return f"{number.numerator:x}/{number.denominator:x}"
    if not isinstance(number, gmpy2.mpfr) or number.precision > MAX_FRACTION_BITS + 1:
        raise UsageError(
            f"cannot save {what!r}: it holds a {type(number).__name__}, which is no format's number"
        )
    if not gmpy2.is_regular(number):
        return f"{number.precision} {float(number)}"
    significand, exponent = number.as_mantissa_exp()
    return f"{number.precision} {significand:x}p{exponent}"


def _read(line: str) -> Any:
    if "/" in line:
        return gmpy2.mpq(*(int(each, 16) for each in line.split("/")))
    precision, text = line.split()
    if not 1 < int(precision) <= MAX_FRACTION_BITS + 1:
        raise ValueError(precision)
    return gmpy2.mpfr(text, int(precision), 16)
