"""`quantize` and `scaled_matmul` on NumPy or CuPy arrays.

CuPy has no narrow dtypes, so codes are held in float32. Scales are float32 too. Arithmetic on them
is in float64, where CuPy flushes none.
"""

from typing import Any, NamedTuple

import numpy as np

from truestep.core.attributes import positive
from truestep.core.errors import UsageError
from truestep.core.formats import FLOAT32, FLOAT64, HARDWARE_FORMATS, Format, get_format
from truestep.core.schemes import E4M3, POWER_RULES, Scheme, read_scheme
from truestep.impl.devices import common_device
from truestep.impl.numbers import Array, float_array
from truestep.impl.ops.arrays import asarray, namespace, product

__all__ = ["Quantized", "dequantize", "quantize", "scaled_matmul"]

_SINGLE, _DOUBLE = FLOAT32.dtype, FLOAT64.dtype
_LEAST_NORMAL = 2.0**-126


class Quantized(NamedTuple):
    """The tensor is about codes·scale·tensor_scale. Only "nvfp4" has the last."""

    codes: Array
    scale: Array  # one for each block, with the rank of the codes
    tensor_scale: Array | None = None


@np.errstate(all="ignore")
def quantize(input: Array, scheme: str, *, tensor_scale: Any = None, **options: Any) -> Quantized:
    """`options` change the scheme: `format`, `block`, `scale_rule`, `min_amax` and `min_scale`.

    Under "nvfp4", a `tensor_scale` stands in for the one that follows from the input. A block that
    holds a NaN or an infinity has a NaN for its scale and its codes.
    """
    chosen = read_scheme("quantize", {"scheme": scheme, **options})
    if chosen.scale_rule == "any":
        raise UsageError('quantize: the scale rule "any" is only for judging')
    if tensor_scale is not None and chosen.scale_rule != "nvfp4":
        raise UsageError('quantize: only "nvfp4" has a tensor_scale')
    input = float_array(input, "quantize: input")
    with common_device([("input", input)]).current():
        blocks = in_blocks(asarray(input, _SINGLE), chosen)
        inner = tuple(range(1, blocks.ndim, 2))
        amax = asarray(np.max(np.abs(blocks), inner, keepdims=True))
        scale, outer = scales_of(amax, chosen, tensor_scale)
        blocks = blocks if outer is None else blocks / outer
        if chosen.scale_rule in POWER_RULES:  # 2⁻¹²⁷ is subnormal, and its reciprocal is not
            quotients = blocks * asarray(1 / scale, _SINGLE)
        else:
            quotients = blocks / asarray(scale, _SINGLE)
        codes = from_blocks(asarray(nearest_code(quotients, chosen.format)), input.shape)
        scales = asarray(scale, _SINGLE).reshape(chosen.scale_shape(input.shape))
        return Quantized(codes, scales, outer)


@np.errstate(all="ignore")
def dequantize(
    codes: Array, scale: Array, tensor_scale: Array | None = None, *, scheme: str, **options: Any
) -> Array:
    """codes·scale·tensor_scale, rounded once to float32. It takes the options of `quantize`."""
    chosen = read_scheme("quantize", {"scheme": scheme, **options})
    given = {"codes": codes, "scale": scale, "tensor_scale": tensor_scale}
    with common_device(given.items()).current():
        return _values(chosen, given)


@np.errstate(all="ignore")
def scaled_matmul(
    input: Array,
    other: Array,
    scale_a: Array,
    scale_b: Array,
    bias: Array | None = None,
    tensor_scale_a: Array | None = None,
    tensor_scale_b: Array | None = None,
    *,
    scheme: str,
    out_dtype: Any = "float32",
    **options: Any,
) -> Array:
    """The product of two matrices of codes, (m, k) and (k, n), times their scales, plus a bias.

    `options` change the scheme: `block` and `other_block`. The sums are in float32.
    """
    chosen = read_scheme("scaled_matmul", {"scheme": scheme, **options})
    if (result := get_format(out_dtype)) not in HARDWARE_FORMATS:
        raise UsageError(f"scaled_matmul: out_dtype must have 16 bits or more, not {result}")
    left = {"input": input, "scale_a": scale_a, "tensor_scale_a": tensor_scale_a}
    right = {"other": other, "scale_b": scale_b, "tensor_scale_b": tensor_scale_b}
    with common_device([*left.items(), *right.items(), ("bias", bias)]).current():
        a, b = _values(chosen, left), _values(chosen.other, right)
        if a.ndim != 2 or b.ndim != 2 or a.shape[1] != len(b):
            raise UsageError(f"scaled_matmul: {a.shape} and {b.shape} have no matrix product")
        if bias is None:
            return asarray(product(a, b), result.dtype)
        if (bias := float_array(bias, "scaled_matmul: bias")).shape != b.shape[1:]:
            raise UsageError(f"scaled_matmul: bias has shape {bias.shape}, not {b.shape[1:]}")
        return asarray(product(a, b) + asarray(bias, _SINGLE), result.dtype)


def _values(scheme: Scheme, given: dict[str, Any]) -> Array:
    (first, codes), (second, scale), (third, outer) = given.items()
    codes, scale = float_array(codes, first), float_array(scale, second)
    scheme.require_scales(second, scale.shape, codes.shape)
    blocks = in_blocks(asarray(codes, _DOUBLE), scheme)
    laid = [1 if at % 2 else count for at, count in enumerate(blocks.shape)]
    factors = asarray(scale, _DOUBLE).reshape(laid)
    if outer is not None:
        if (outer := float_array(outer, third)).size != 1:
            raise UsageError(f"{third} must be one number, and has shape {outer.shape}")
        factors = factors * asarray(outer, _DOUBLE).reshape(())
    return from_blocks(asarray(asarray(blocks * factors), _SINGLE), codes.shape)


def in_blocks(values: Array, scheme: Scheme) -> Array:
    """With two axes for each: the block, and the place in it. Zeros fill a short block."""
    counts, lengths = scheme.scale_shape(values.shape), scheme.lengths(values.shape)
    pairs = list(zip(counts, map(min, lengths, values.shape), strict=True))
    if (full := tuple(count * length for count, length in pairs)) != values.shape:
        padded = namespace(values).zeros(full, values.dtype)
        padded[tuple(map(slice, values.shape))] = values
        values = padded
    return values.reshape([each for count, length in pairs for each in (count, max(length, 1))])


def from_blocks(blocks: Array, shape: tuple[int, ...]) -> Array:
    full = [n * length for n, length in zip(blocks.shape[::2], blocks.shape[1::2], strict=True)]
    inside: Any = *map(slice, shape), ...
    return asarray(blocks.reshape(full)[inside])


def scales_of(amax: Array, scheme: Scheme, tensor_scale: Any = None) -> tuple[Array, Array | None]:
    """Of each block in float64, from its largest size; and under "nvfp4" that of the tensor."""
    amax, outer = np.maximum(asarray(amax, _DOUBLE), float(scheme.min_amax)), None
    if scheme.scale_rule == "nvfp4":
        outer = _tensor_scale(asarray(amax), scheme, tensor_scale)
        amax = amax / asarray(outer, _DOUBLE)
    return asarray(np.where(np.isfinite(amax), _scale(asarray(amax), scheme), np.nan)), outer


def _tensor_scale(amax: Array, scheme: Scheme, given: Any) -> Array:
    if given is not None or not amax.size:
        number = 1.0 if given is None else float(positive("quantize: tensor_scale", given))
        return asarray(namespace(amax).full((), number, _SINGLE))
    reach = float(E4M3.largest * scheme.format.largest)
    return asarray(asarray(np.maximum(amax.max() / reach, _LEAST_NORMAL)), _SINGLE)


def _scale(amax: Array, scheme: Scheme) -> Array:
    format, rule, least = scheme.format, scheme.scale_rule, scheme.min_scale
    largest, top = float(format.largest), 2.0**format.max_exponent
    if rule == "nvfp4":
        least_block = 2.0**-6 if least is None else max(float(least), 2.0**-9)
        return asarray(nearest_code(np.maximum(amax / largest, least_block), E4M3))
    if rule == "amax":  # a smaller scale would have a reciprocal that float32 cannot hold
        return asarray(np.maximum(amax / largest, max(float(least or 0), _LEAST_NORMAL)))
    # Each rule starts from the floor, and doubles it for a significand past some threshold.
    power = _binade(amax)
    past = {"floor": 2.0, "ceil": 1.0, "rceil": largest / top, "even": 2.0}[rule]
    is_doubled = amax > past * power
    if rule == "even":
        is_doubled = amax >= (2 - 2.0**-format.precision) * power
    scale = np.where(is_doubled, 2 * power, power) / top
    return asarray(np.minimum(np.maximum(scale, max(float(least or 0), 2.0**-127)), 2.0**127))


def _binade(values: Any) -> Any:
    """The power of two at or below each magnitude, and 0 for a subnormal."""
    if (traced := getattr(values, "binade", None)) is not None:
        return traced
    info, word = np.finfo(values.dtype), np.dtype(f"i{values.itemsize}")
    exponents = asarray(values).view(word) & word.type((1 << info.nexp) - 1 << info.nmant)
    return asarray(exponents).view(values.dtype)


def nearest_code(values: Any, format: Format) -> Any:
    """With ties to even, and saturated. It takes a kernel's vectors too."""
    largest = float(format.largest)
    values = np.minimum(np.maximum(values, -largest), largest)
    spacing = np.maximum(_binade(values), float(format.smallest_normal))
    spacing *= 2.0**-format.fraction_bits
    return np.rint(values / spacing) * spacing
