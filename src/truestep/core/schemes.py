"""The schemes of `quantize` and `scaled_matmul`: narrow codes, in blocks that each have a scale."""

import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import accumulate
from typing import Any, TypeGuard

from truestep.core import attributes as read
from truestep.core.errors import UsageError, unknown
from truestep.core.formats import NAMED_FORMATS, Format, get_format
from truestep.core.shapes import Shape

SCALED_OPS = ("quantize", "scaled_matmul")
POWER_RULES = ("floor", "ceil", "rceil", "even")
# "any" is for a scale that does not follow from the tensor, such as a delayed or a calibrated one.
SCALE_RULES = ("amax", *POWER_RULES, "nvfp4", "any")
WHOLE = -1  # in a block: all of that axis

# By the names that the MX specification gives them. `get_format` would read those as IEEE formats.
ELEMENTS = {
    "e4m3": NAMED_FORMATS["float8_e4m3fn"],
    "e5m2": NAMED_FORMATS["float8_e5m2"],
    "e3m2": NAMED_FORMATS["float6_e3m2fn"],
    "e2m3": NAMED_FORMATS["float6_e2m3fn"],
    "e2m1": NAMED_FORMATS["float4_e2m1fn"],
}
E4M3 = ELEMENTS["e4m3"]


@dataclass(frozen=True)
class Scheme:
    """A tensor is about codes·scale, and under "nvfp4" times one more scale for all of it.

    A block has the lengths of the last axes, and 1 along the others. () is the whole tensor.
    """

    name: str
    format: Format
    scale_rule: str
    block: tuple[int, ...]
    other_block: tuple[int, ...]  # of the right operand of a product, which is summed along rows
    min_amax: Fraction = Fraction(0)
    min_scale: Fraction | None = None  # None leaves it to the rule

    def lengths(self, shape: Shape) -> Shape:
        """Of a full block, along each axis."""
        if len(self.block) > len(shape):
            raise UsageError(f"a tensor of shape {shape} has no blocks of {self.block}")
        padded = (1 if self.block else WHOLE,) * (len(shape) - len(self.block)) + self.block
        return tuple(max(n, 1) if x == WHOLE else x for n, x in zip(shape, padded, strict=True))

    def scale_shape(self, shape: Shape) -> Shape:
        """The last block along an axis may be short."""
        return tuple(-(-n // x) for n, x in zip(shape, self.lengths(shape), strict=True))

    def require_scales(self, what: str, given: Shape, tensor: Shape) -> None:
        """One for each block. They may merge axes, and lack or add those of length 1."""
        wanted = self.scale_shape(tensor)
        mine, its = ({*accumulate(x, operator.mul, initial=1)} for x in (given, wanted))
        if math.prod(given) != math.prod(wanted) or not mine <= its:
            raise UsageError(
                f"{what} has shape {given}, but a tensor of shape {tensor} has {wanted} blocks "
                f"of {self.lengths(tensor)}; scales must be neither padded nor swizzled"
            )

    @property
    def bits(self) -> int:
        """Of a code."""
        return self.format.exponent_bits + self.format.precision

    @property
    def short_name(self) -> str:
        return self.name.removeprefix("float8+")

    @property
    def other(self) -> "Scheme":
        return replace(self, block=self.other_block)


SCHEMES = {
    each.name: each
    for each in (
        Scheme("float8+tensorwise", E4M3, "amax", (), ()),
        Scheme("float8+rowwise", E4M3, "amax", (WHOLE,), (WHOLE, 1)),
        Scheme("float8+blockwise", E4M3, "amax", (128,), (128, 128)),
        Scheme("mxfp8", E4M3, "floor", (32,), (32, 1)),
        Scheme("mxfp6", ELEMENTS["e3m2"], "floor", (32,), (32, 1)),
        Scheme("mxfp4", ELEMENTS["e2m1"], "floor", (32,), (32, 1)),
        Scheme("nvfp4", ELEMENTS["e2m1"], "nvfp4", (16,), (16, 1)),
    )
}


def is_scaled(op: object) -> TypeGuard[str]:
    return isinstance(op, str) and op in SCALED_OPS


def _element(name: str, value: Any) -> Format:
    format = ELEMENTS.get(str(value).lower()) or get_format(value)
    if not format.has_dtype or format.dtype.itemsize > 1:
        raise UsageError(f"{name} must have 8 bits or fewer, as {', '.join(ELEMENTS)} have")
    return format


def _block(name: str, value: Any) -> tuple[int, ...]:
    lengths = read.integers(name, value)
    if any(each < 1 and each != WHOLE for each in lengths):
        raise UsageError(f"{name} must hold lengths, or {WHOLE} for a whole axis, not {value!r}")
    return lengths


_READERS: dict[str, read.Reader] = {
    "format": _element,
    "scale_rule": read.one_of(*SCALE_RULES),
    "block": _block,
    "other_block": _block,
    "min_amax": read.not_negative,
    "min_scale": read.not_negative,
}
# What each op takes beside the scheme's name, to change a part of that scheme.
SCHEME_OPTIONS = {
    "quantize": ("format", "block", "scale_rule", "min_amax", "min_scale"),
    "scaled_matmul": ("format", "block", "other_block"),
}


def read_scheme(op: str, options: Mapping[str, Any]) -> Scheme:
    """From "scheme", and the options that change it. One that is None is left as it is."""
    given = {name: value for name, value in options.items() if value is not None}
    if (name := given.pop("scheme", None)) is None:
        raise UsageError(f"{op} needs a scheme: one of {', '.join(SCHEMES)}")
    if not isinstance(name, str) or name not in SCHEMES:
        raise unknown("scheme", name, SCHEMES)
    for key in (each for each in given if each not in SCHEME_OPTIONS[op]):
        raise unknown(f"{op} attribute", key, SCHEME_OPTIONS[op])
    return replace(SCHEMES[name], **{k: _READERS[k](f"{op}: {k}", x) for k, x in given.items()})
