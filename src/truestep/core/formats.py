"""Binary floating-point formats as plain data."""

import re
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cache, cached_property
from importlib import import_module
from typing import Any, Literal

import ml_dtypes
import numpy as np

from truestep.core.errors import UsageError, unknown

MAX_EXPONENT_BITS = 20
MAX_FRACTION_BITS = 4096

# Which bit patterns are not ordinary numbers:
#   ieee    the top exponent holds the infinities and NaNs
#   fn      no infinity; the all-ones pattern is NaN
#   fnuz    no infinity; the pattern of negative zero is NaN
#   finite  every pattern is a number, and overflow saturates
Specials = Literal["ieee", "fn", "fnuz", "finite"]


@dataclass(frozen=True)
class Format:
    """A sign bit, an exponent and a fraction, with subnormals and rounding to nearest even."""

    name: str = field(compare=False)
    exponent_bits: int
    fraction_bits: int
    bias: int
    specials: Specials = "ieee"

    def __str__(self) -> str:
        return self.name

    @property
    def precision(self) -> int:
        """Significand bits, the hidden one included."""
        return self.fraction_bits + 1

    @property
    def min_exponent(self) -> int:
        return 1 - self.bias

    @property
    def max_exponent(self) -> int:
        reserved = 1 if self.specials == "ieee" else 0
        return (1 << self.exponent_bits) - 1 - reserved - self.bias

    @cached_property
    def roundoff(self) -> Fraction:
        """The largest relative error of rounding a number in the normal range."""
        return Fraction(2) ** -self.precision

    @cached_property
    def smallest_normal(self) -> Fraction:
        return Fraction(2) ** self.min_exponent

    @cached_property
    def smallest_subnormal(self) -> Fraction:
        return Fraction(2) ** (self.min_exponent - self.fraction_bits)

    @cached_property
    def largest(self) -> Fraction:
        steps = (1 << self.precision) - (2 if self.specials == "fn" else 1)
        return steps * Fraction(2) ** (self.max_exponent - self.fraction_bits)

    def contains(self, other: "Format") -> bool:
        """Whether every finite number of `other` is a number of this format."""
        return self is other or (
            self.precision >= other.precision
            and self.min_exponent - self.precision <= other.min_exponent - other.precision
            and (self.max_exponent > other.max_exponent or self.largest >= other.largest)
        )

    @property
    def has_dtype(self) -> bool:
        return self in _DTYPES

    @property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy dtype that stores this format."""
        if not self.has_dtype:
            raise UsageError(f"no array dtype stores the format {self.name}")
        return _DTYPES[self]


def _ieee(name: str, exponent_bits: int, fraction_bits: int, kind: Specials = "ieee") -> Format:
    return Format(name, exponent_bits, fraction_bits, (1 << (exponent_bits - 1)) - 1, kind)


FLOAT16 = _ieee("float16", 5, 10)
BFLOAT16 = _ieee("bfloat16", 8, 7)
TF32 = _ieee("tf32", 8, 10)
FLOAT32 = _ieee("float32", 8, 23)
FLOAT64 = _ieee("float64", 11, 52)
BINARY128 = _ieee("binary128", 15, 112)
HARDWARE_FORMATS = (FLOAT64, FLOAT32, FLOAT16, BFLOAT16)

_NARROW = (
    _ieee("float4_e2m1fn", 2, 1, "finite"),
    _ieee("float6_e2m3fn", 2, 3, "finite"),
    _ieee("float6_e3m2fn", 3, 2, "finite"),
    _ieee("float8_e3m4", 3, 4),
    _ieee("float8_e4m3", 4, 3),
    _ieee("float8_e4m3fn", 4, 3, "fn"),
    Format("float8_e4m3fnuz", 4, 3, 8, "fnuz"),
    Format("float8_e4m3b11fnuz", 4, 3, 11, "fnuz"),
    _ieee("float8_e5m2", 5, 2),
    Format("float8_e5m2fnuz", 5, 2, 16, "fnuz"),
)
NAMED_FORMATS = {each.name: each for each in (*HARDWARE_FORMATS, TF32, BINARY128, *_NARROW)}

_SHORT_NAMES = {
    "fp4": "float4_e2m1fn",
    "fp6": "float6_e3m2fn",
    "fp8": "float8_e4m3fn",
    "bf16": "bfloat16",
    "half": "float16",
    "single": "float32",
    "double": "float64",
    "fp128": "binary128",
    "quad": "binary128",
    **{f"{stem}{bits}": f"float{bits}" for stem in ("fp", "f", "binary") for bits in (16, 32, 64)},
}

_DTYPES: dict[Format, np.dtype[Any]] = {
    each: np.dtype(getattr(ml_dtypes, each.name, each.name))
    for each in (*HARDWARE_FORMATS, *_NARROW)
}
_BY_DTYPE = {dtype: each for each, dtype in _DTYPES.items()}


def get_format(name: object) -> Format:
    """The format meant by a name, an `eXmY` pair of widths, or a NumPy or torch dtype."""
    if isinstance(name, Format):
        return name
    if isinstance(name, np.dtype) and name in _BY_DTYPE:
        return _BY_DTYPE[name]
    text = getattr(name, "__name__", str(name))
    key = text.strip().lower().removeprefix("torch.")
    key = _SHORT_NAMES.get(key, key)
    if key in NAMED_FORMATS:
        return NAMED_FORMATS[key]
    widths = re.fullmatch(r"e(\d{1,9})m(\d{1,9})", key)
    if widths is None:
        raise unknown("format", text, [*NAMED_FORMATS, *_SHORT_NAMES])
    return _from_widths(int(widths[1]), int(widths[2]))


def _from_widths(exponent_bits: int, fraction_bits: int) -> Format:
    name = f"e{exponent_bits}m{fraction_bits}"
    if not (2 <= exponent_bits <= MAX_EXPONENT_BITS and 1 <= fraction_bits <= MAX_FRACTION_BITS):
        raise UsageError(
            f"the format {name} is out of range: it needs 2 to {MAX_EXPONENT_BITS} exponent bits "
            f"and 1 to {MAX_FRACTION_BITS} fraction bits"
        )
    made = _ieee(name, exponent_bits, fraction_bits)
    return next((each for each in NAMED_FORMATS.values() if each == made), made)


def format_of(array: np.ndarray[Any, Any], what: str) -> Format:
    """The format of an array; `what` names the array in the error."""
    if array.dtype not in _BY_DTYPE:
        raise UsageError(f"{what} has dtype {array.dtype}; it must be a floating-point array")
    return _BY_DTYPE[array.dtype]


# Arrays of binary128 come from numpy-quaddtype, which is an extra since it needs NumPy 2.4.
BINARY128_ADVICE = 'install the "binary128" extra, or pip install numpy-quaddtype'


@cache
def has_binary128() -> bool:
    try:
        import_module("numpy_quaddtype")
    except Exception:  # it may also be there, with a NumPy that is too old for it
        return False
    return True


def require_binary128() -> None:
    if not has_binary128():
        raise UsageError(f"binary128 needs numpy-quaddtype and NumPy 2.4; {BINARY128_ADVICE}")


def wider_than_a_double() -> Format:
    """For our own use: binary128, or else a format that holds it and runs one number at a time."""
    return BINARY128 if has_binary128() else get_format("e15m113")
