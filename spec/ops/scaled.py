"""Block-scaled tensors: narrow codes q with a scale s for each block, so that x ≈ q·s.

With A the largest magnitude in a block, and M = m·2ᵗ the largest code, for m from 1 to below 2:

    amax    s = A/M                       fp8 with float32 scales
    floor   s = 2^(⌊log₂A⌋ − t)           the OCP MX specification
    ceil    s = 2^(⌈log₂A⌉ − t)
    rceil   s = 2^⌈log₂(A/M)⌉             cuBLAS, and any fp8 scale that is rounded to a power of 2
    even    floor, once A is rounded to as many bits as a code has
    nvfp4   s = A/(M·S) in E4M3, at least 2⁻⁶, where S = max|x|/(448·M) and x ≈ q·s·S

A code is x over its scales, rounded to nearest even and saturated at ±M.
"""

from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from truestep.core.families import ELEMENTWISE, Family
from truestep.core.formats import FLOAT32, Format
from truestep.core.schemes import E4M3, POWER_RULES, Scheme, read_scheme
from truestep.core.shapes import Shape
from truestep.core.signatures import Attribute, Input, OpSignature
from truestep.spec.arithmetic.expression import Expression
from truestep.spec.arithmetic.forms import between, extra_roundings, no_reassociation, saved
from truestep.spec.arithmetic.primitives import by_sign, maximum, quantized
from truestep.spec.arithmetic.tensors import NOWHERE, greatest, positions_of, take
from truestep.spec.ops.op import Function, Op, Optional
from truestep.spec.ops.own import define_op

E8M0 = Format("e8m0", 8, 0, 128, "finite")  # the powers of two from 2⁻¹²⁷ to 2¹²⁷
# A float32 logarithm of up to 128 is this far apart from the next, so it may round to an integer.
_LOG_ULP = Fraction(1, 2**17)


def quantize(x: Expression, scheme: str, **options: Any) -> tuple[Expression, ...]:
    """The codes and the scales, and under "nvfp4" the scale of the whole tensor too."""
    chosen = read_scheme("quantize", {"scheme": scheme, **options})
    amax, outer = _block_maxima(x, chosen), []
    if chosen.scale_rule == "nvfp4":
        outer = [_outer_scale(greatest(amax, ()), chosen)]
    scale = _scale(amax, chosen, *outer)
    return quantized(x / _spread(scale, x.shape, chosen, *outer), chosen.format), scale, *outer


def scaled_matmul(
    input: Expression,
    other: Expression,
    scale_a: Expression,
    scale_b: Expression,
    bias: Optional = None,
    tensor_scale_a: Optional = None,
    tensor_scale_b: Optional = None,
    *,
    scheme: str,
    **options: Any,
) -> Expression:
    """The product of two matrices of codes, each times its scales, plus a bias."""
    chosen = read_scheme("scaled_matmul", {"scheme": scheme, **options})
    left = input * _spread(scale_a, input.shape, chosen, tensor_scale_a)
    right = other * _spread(scale_b, other.shape, chosen.other, tensor_scale_b)
    return left @ right if bias is None else left @ right + bias


def _scale(amax: Expression, scheme: Scheme, outer: Optional = None) -> Expression:
    format, rule, least = scheme.format, scheme.scale_rule, scheme.min_scale
    amax = maximum(amax, scheme.min_amax) if scheme.min_amax else amax
    if rule in POWER_RULES:
        return maximum(_power_of_two(amax, format, rule), max(least or 0, E8M0.smallest_subnormal))
    if rule == "amax":
        scale = _float_scale(amax, format.largest)
        return maximum(scale, least) if least else scale
    if rule != "nvfp4":
        raise ValueError(f"the scale rule {rule!r} has no equation")
    ratio = amax / format.largest if outer is None else amax / (format.largest * outer)
    return quantized(maximum(ratio, E4M3.smallest_normal if least is None else least), E4M3)


def _power_of_two(amax: Expression, format: Format, rule: str) -> Expression:
    if rule == "even":
        amax = quantized(amax, Format("a code's bits", 9, format.fraction_bits, 255))
    ratio = amax / format.largest if rule == "rceil" else amax * 2.0**-format.max_exponent
    if rule in ("ceil", "rceil"):
        return between(*(quantized(x, E8M0, "up") for x in (ratio, ratio * (1 - _LOG_ULP))))
    return between(*(quantized(x, E8M0, "down") for x in (ratio, ratio * (1 + _LOG_ULP))))


def _outer_scale(amax: Expression, scheme: Scheme) -> Expression:
    amax = maximum(amax, scheme.min_amax) if scheme.min_amax else amax
    return _float_scale(amax, E4M3.largest * scheme.format.largest)


def _float_scale(amax: Expression, reach: Fraction) -> Expression:
    """It may be the reciprocal of a reciprocal, which must not overflow for a tiny amax."""
    scale = extra_roundings(amax / reach, 0, 2)
    return between(maximum(scale, FLOAT32.smallest_normal), scale)


def _block_numbers(shape: Shape, scheme: Scheme) -> Any:
    """Of each element."""
    blocks = (np.arange(n) // x for n, x in zip(shape, scheme.lengths(shape), strict=True))
    return np.ravel_multi_index(np.ix_(*blocks), scheme.scale_shape(shape))


def _block_maxima(x: Expression, scheme: Scheme) -> Expression:
    numbers = _block_numbers(x.shape, scheme).ravel()
    counts = np.bincount(numbers)
    table = np.full((len(counts), counts.max()), NOWHERE)
    table[np.arange(counts.max()) < counts[:, None]] = np.argsort(numbers, kind="stable")
    return greatest(take([abs(x)], table), (len(table), 1)).reshape(scheme.scale_shape(x.shape))


def _spread(scale: Expression, shape: Shape, scheme: Scheme, outer: Optional = None) -> Expression:
    scheme.require_scales("a scale", scale.shape, shape)
    each = take([scale], positions_of(scale)[0].ravel()[_block_numbers(shape, scheme)])
    return each if outer is None else each * outer


# The parts that are judged. Each takes what the parts before it really gave, so it is sharp alone.


def _part(output: str, *inputs: str) -> Callable[[Function], Op]:
    scheme = Attribute("scheme", lambda name, value: value)
    parameters: tuple[Input | Attribute, ...] = *map(Input, inputs), scheme
    return define_op(OpSignature("quantize", "", ELEMENTWISE, parameters, outputs=(output,)))


@_part("tensor_scale", "amax")
def tensor_scale_given(amax: Expression, scheme: Scheme) -> Expression:
    return _outer_scale(amax, scheme)


@_part("scale", "amax", "tensor_scale")
def scale_given(amax: Expression, tensor_scale: Expression, scheme: Scheme) -> Expression:
    return _scale(amax, scheme, tensor_scale)


@_part("codes", "input", "multiplier", "is_inexact")
def codes_given(
    input: Expression, multiplier: Expression, is_inexact: Expression, scheme: Scheme
) -> Expression:
    """`multiplier` is 1 over the scales. Powers of two are applied exactly, so a tie is one.

    With other scales, code may divide or multiply, by each in turn or by a reciprocal of its own.
    """
    exact = input * multiplier
    rounded = extra_roundings(exact, 2, 4)
    quotient = by_sign(is_inexact, negative=rounded, zero=exact, positive=rounded)
    return quantized(quotient, scheme.format)


@_part("output", "input", "amax", "tensor_amax")
def round_trip(
    input: Expression, amax: Expression, tensor_amax: Expression, scheme: Scheme
) -> Expression:
    """Codes times scales, for code that shows neither. Any scale that conforms may be in it."""
    outer = _outer_scale(tensor_amax, scheme) if scheme.scale_rule == "nvfp4" else None
    scale = _scale(amax, scheme, outer)
    if scheme.scale_rule in POWER_RULES:
        return quantized(input * quantized(1 / scale, E8M0), scheme.format) * scale
    scale = extra_roundings(scale if outer is None else scale * outer, 1, 2)
    return quantized(input / scale, scheme.format) * scale


_PRODUCT = Family(
    "scaled_product",
    lambda shapes, _: (shapes[0][0], shapes[1][1]),
    lambda shapes, _: shapes[0][1],
    has_products=True,
)
_FACTORS = *map(Input, ("input", "other", "rows", "columns")), Input("bias", optional=True)


@define_op(OpSignature("scaled_matmul", "", _PRODUCT, _FACTORS))
def product_given(
    input: Expression, other: Expression, rows: Expression, columns: Expression, bias: Optional
) -> Expression:
    """The operands are codes times scales, less a power of two for each row and each column.

    That leaves them the size of codes, which is what a tensor core aligns. A scale may be rounded,
    and be applied to its codes, to the sum of its block or to the whole sum.
    """
    sums = extra_roundings(input, 1, 1) @ extra_roundings(other, 1, 1)
    scaled = sums * extra_roundings(rows, 1, 2) * extra_roundings(columns, 1, 2)
    return scaled if bias is None else no_reassociation(scaled) + bias


@define_op(OpSignature("scaled_matmul", "", _PRODUCT, _FACTORS))
def product_given_powers(
    input: Expression, other: Expression, rows: Expression, columns: Expression, bias: Optional
) -> Expression:
    """Scales that are powers of two are applied exactly. Only the whole sum may be stored."""
    scaled = saved((input @ other) * rows * columns)
    return scaled if bias is None else scaled + bias
