"""Judges `quantize` and `scaled_matmul`: reads codes and scales as libraries hold them, and hands
each part to the judge of ops."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from truestep.bounds.verdict import Tally
from truestep.core.errors import UsageError, unknown
from truestep.core.formats import BFLOAT16, FLOAT32, Format, format_of, get_format
from truestep.core.options import flag
from truestep.core.profiles import Assumptions
from truestep.core.schemes import (
    E4M3,
    POWER_RULES,
    SCALE_RULES,
    SCHEME_OPTIONS,
    Scheme,
    read_scheme,
)
from truestep.core.shapes import Shape
from truestep.core.signatures import OpSignature
from truestep.core.subnormals import keeping_subnormals
from truestep.judge.arrays import Array, floats, is_real, to_numpy
from truestep.judge.elements import outside_bound
from truestep.judge.failure import Failure, as_failure, require_real
from truestep.judge.ops import OpCall, judge_op
from truestep.spec.ops import scaled

QUANTIZED = ("codes", "scale", "tensor_scale")
FACTORS = ("input", "other", "scale_a", "scale_b", "bias", "tensor_scale_a", "tensor_scale_b")
FLAGS = {
    "quantize": ("reciprocal", "high_first", "one_level"),
    "scaled_matmul": ("reciprocal", "high_first", "transposed"),
}
_IN_BYTES = ("float8_e8m0fnu", "float4_e2m1fn_x2")  # dtypes that are no `Format`
_WITHOUT_SUMS: dict[str, Any] = {"accumulator": FLOAT32, "noise": False}  # the bounds are sharp
_USUAL_FLOORS = 1e-12, 1e-4
_LEAST_NORMAL = float(FLOAT32.smallest_normal)


def option_names(op: str) -> tuple[str, ...]:
    return "scheme", *SCHEME_OPTIONS[op], *FLAGS[op]


@dataclass(frozen=True)
class Convention:
    """A scheme, and how a library holds its tensors."""

    scheme: Scheme
    reciprocal: bool = False  # its float scale multiplies x. Under "nvfp4" that is the tensor's.
    high_first: bool = False  # of two 4-bit codes in a byte
    one_level: bool = False  # "nvfp4" with no tensor scale, where that cannot be seen
    transposed: bool = False  # the right operand and its scales are (n, k), as a weight is

    @staticmethod
    def read(op: str, options: Mapping[str, Any]) -> "Convention":
        for name in (each for each in options if each not in option_names(op)):
            raise unknown(f"{op} attribute", name, option_names(op))
        flags = {name: flag(name, x) for name, x in options.items() if name in FLAGS[op]}
        others = {name: x for name, x in options.items() if name not in flags}
        return Convention(read_scheme(op, others), **flags)

    @property
    def is_two_level(self) -> bool:
        return self.scheme.scale_rule == "nvfp4" or self.scheme.name == "nvfp4"

    @property
    def caveats(self) -> list[str]:
        """What a pass leaves out."""
        return ["not judged: how the scales were chosen"] * (self.scheme.scale_rule == "any")

    @property
    def packs(self) -> bool:
        return self.scheme.bits == 4

    def codes(self, name: str, given: Array, shape: Shape | None = None) -> Array:
        """In float32. Bytes are bit patterns, of two codes each along the last axis if it `packs`.

        Bytes that have the `shape` of the codes hold one each.
        """
        format = self.scheme.format
        if given.dtype != np.uint8:
            format_of(given, name)
            return given.astype(np.float32)
        if self.packs and given.ndim and (given.shape != shape or given.shape[-1] == 1):
            halves = np.stack([given & 15, given >> 4][:: -1 if self.high_first else 1], -1)
            given = halves.reshape(*given.shape[:-1], 2 * given.shape[-1])
            given = given[..., :-1] if shape and given.shape[-1] == shape[-1] + 1 else given
        if given.max(initial=0) >= 2**self.scheme.bits:
            raise UsageError(f"{name} holds the byte {given.max()}, which is no code of {format}")
        return given.view(format.dtype).astype(np.float32)

    def scales(self, name: str, given: Array, shape: Shape, scheme: Scheme) -> Array:
        """What multiplies the codes, in float64. Bytes are E8M0, or under "nvfp4" E4M3."""
        scheme.require_scales(name, given.shape, shape)
        given = given.reshape(scheme.scale_shape(shape))
        if given.dtype == np.uint8 and not self.is_two_level:
            return np.where(given == 255, np.nan, np.ldexp(1.0, given.astype(int) - 127))
        given = given.view(E4M3.dtype) if given.dtype == np.uint8 else given
        format_of(given, name)
        return np.asarray(floats(given) ** (-1 if self.reciprocal and not self.is_two_level else 1))

    def tensor_scale(self, name: str, given: Array | None) -> Array:
        if given is None:
            return np.array(1.0)
        if not self.is_two_level or given.size != 1 or not is_real(given):
            raise UsageError(f'{name} must be one floating-point number, and only "nvfp4" has it')
        return np.asarray(floats(given).reshape(()) ** (-1 if self.reciprocal else 1))


def as_array(given: Any, name: str) -> Array:
    """Of any library. E8M0 and packed 4-bit codes become bytes."""
    if str(getattr(given, "dtype", "")).removeprefix("torch.") not in _IN_BYTES:
        return np.asarray(given) if isinstance(given, float) else to_numpy(given, name)
    if hasattr(given, "detach"):
        import torch

        given = given.view(torch.uint8)
    return to_numpy(given, name).view(np.uint8)


def result_array(name: str, given: Any) -> Array:
    """`as_array` for what a target returned."""
    with as_failure():
        return as_array(given, name)


class _Part(OpCall):
    def assumed(self, assumptions: Assumptions, result: Format) -> Assumptions:
        """Its arrays are stand-ins, whose dtypes say nothing of the arithmetic."""
        return assumptions


def _with_range(assumed: Assumptions, **changes: Any) -> Assumptions:
    """Scales are float32 numbers, so intermediates need its range, and no more than its bits."""
    bits = min(assumed.compute.fraction_bits, FLOAT32.fraction_bits)
    roles: dict[str, Any] = {
        "storage": FLOAT32,
        "compute": get_format(f"e8m{bits}"),
        "coefficient": FLOAT32,
    }
    if not FLOAT32.contains(assumed.accumulator):
        roles["accumulator"] = FLOAT32
    return replace(assumed, **(roles | changes))


@keeping_subnormals()
@np.errstate(all="ignore")
def judge_quantize(
    x: Array, results: Sequence[Array], convention: Convention, assumed: Assumptions, tally: Tally
) -> None:
    """Raises at the first fault: of the tensor's scale, of a block's given that, or of a code.

    A single result is the codes times their scales, as a simulated quantiser gives it.
    """
    if len(results) == 1:
        return _judge_round_trip(x, results[0], convention, assumed, tally)
    scheme, (given, scales, *rest) = convention.scheme, results
    amax = block_maxima(x, scheme)
    with as_failure():
        codes = convention.codes("codes", given, x.shape)
        scale = convention.scales("scale", scales, x.shape, scheme)
        outer = convention.tensor_scale("tensor_scale", next(iter(rest), None))
    require_real("codes", codes, x.shape)
    if is_real(given) and not get_format(given.dtype).contains(scheme.format):
        raise Failure("form", f"codes has dtype {given.dtype}, which cannot hold {scheme.format}")
    assumed = _with_range(assumed, **_WITHOUT_SUMS)
    if rest:
        whole = np.array(amax.max(initial=0))
        _judge_scale(scaled.tensor_scale_given, [whole], outer, rest[0], scheme, assumed, tally)
    inputs = [amax + 0 * amax.max(initial=0) if rest else amax, np.broadcast_to(outer, amax.shape)]
    _judge_scale(scaled.scale_given, inputs, scale, scales, scheme, assumed, tally)

    # A block of zeros may have any scale. One that is not finite, or has no scale, is not judged.
    multiplier = np.where((amax < _LEAST_NORMAL) & (scale * outer == 0), 1, 1 / (scale * outer))
    multiplier = np.where(np.isfinite(inputs[0]), np.where(amax == 0, 1, multiplier), np.nan)
    is_inexact = (np.frexp(scale)[0] != 0.5) | (np.frexp(outer)[0] != 0.5)
    laid = [spread(y.astype(np.float32), x.shape, scheme) for y in (multiplier, is_inexact)]
    try:
        part = _Part(scaled.codes_given, [x, *laid], {"scheme": scheme})
        judge_op(part, [codes], assumed, tally, 1)
    except Failure as failure:
        at = failure.violation.index if failure.violation else ()
        shown = {"input": float(x[at]), "scale": float(spread(scale * outer, x.shape, scheme)[at])}
        raise replace(failure, tensor=None, inputs=shown) from None
    is_finite = spread(np.isfinite(inputs[0]), x.shape, scheme)
    _require("codes", codes, ~is_finite | _is_in(scheme.format, codes), f"in {scheme.format}")


def _judge_round_trip(
    x: Array, got: Array, convention: Convention, assumed: Assumptions, tally: Tally
) -> None:
    scheme = convention.scheme
    if scheme.scale_rule == "any":
        raise UsageError('under the scale rule "any", the result must hold the scales')
    assumed = _with_range(assumed, **_WITHOUT_SUMS, result=require_real("output", got, x.shape))
    if scheme.scale_rule in POWER_RULES:
        assumed = replace(assumed, compute=FLOAT32)
    amax = block_maxima(x, scheme)
    whole = (amax.max(initial=0) if scheme.scale_rule == "nvfp4" else 0) or 1.0
    amax = spread(np.where(amax == 0, whole, amax), x.shape, scheme)  # zeros take any scale
    whole = float(E4M3.largest * scheme.format.largest) if convention.one_level else whole
    part = _Part(scaled.round_trip, [x, amax, np.broadcast_to(whole, x.shape)], {"scheme": scheme})
    try:
        judge_op(part, [got], assumed, tally, 1)
    except Failure as failure:
        shown = {name: failure.inputs[name] for name in ("input", "amax") if name in failure.inputs}
        raise replace(failure, tensor=None, inputs=shown) from None
    is_moderate = amax + whole < float(assumed.result_format.largest) / 2
    _require("output", got, ~is_moderate | np.isfinite(got), "finite")


def _judge_scale(
    op: OpSignature,
    inputs: Sequence[Array],
    got: Array,
    as_given: Array,
    scheme: Scheme,
    assumed: Assumptions,
    tally: Tally,
) -> None:
    (name,), amax = op.outputs, inputs[0]
    rule = "amax" if name == "tensor_scale" else scheme.scale_rule
    may_be_zero = (amax < _LEAST_NORMAL) | (rule == "nvfp4" and scheme.min_scale == 0)
    is_usable = np.isfinite(got) & ((got > 0) | (may_be_zero & (got == 0)))
    _require(name, got, is_usable | ~np.isfinite(amax), "finite and above 0")
    if scheme.scale_rule == "any" or not (places := np.flatnonzero(amax != 0)).size:
        return
    if rule in POWER_RULES:  # they only compare A with a threshold, which no format blurs
        assumed = replace(assumed, compute=FLOAT32)
    elif rule == "amax" and as_given.itemsize == 2:
        assumed = replace(assumed, result=get_format(as_given.dtype))
    try:
        part = _Part(op, [each.ravel()[places] for each in inputs], {"scheme": scheme})
        judge_op(part, [got.ravel()[places]], assumed, tally, 1)
    except Failure as failure:
        assert failure.violation
        index = tuple(map(int, np.unravel_index(places[failure.violation.index], got.shape)))
        found = replace(failure.violation, index=index)
        raise outside_bound(found, None, {"amax": float(amax[index])}) from None
    is_free = ~(amax >= _LEAST_NORMAL) | np.isinf(amax)
    if rule in POWER_RULES:
        _require(name, got, is_free | (np.frexp(got)[0] == 0.5), "a power of two")
    elif rule == "nvfp4":
        _require(name, got, is_free | _is_in(E4M3, got), f"in {E4M3}")


def _is_in(format: Format, values: Array) -> Any:
    return values.astype(format.dtype).astype(values.dtype) == values


def _require(name: str, values: Array, holds: Any, what: str) -> None:
    if not np.all(holds):
        index = np.argwhere(~np.broadcast_to(holds, values.shape))[0].tolist()
        element = f"{name}{index or ''}"
        raise Failure("value", f"{element} is {values[tuple(index)]}, which is not {what}")


def block_maxima(x: Array, scheme: Scheme) -> Array:
    amax = np.abs(x if x.dtype == np.float64 else x.astype(np.float32))
    for axis, length in enumerate(scheme.lengths(x.shape)):
        if length > 1:
            amax = np.maximum.reduceat(amax, np.arange(0, x.shape[axis], length), axis)
    return floats(amax)


def spread(values: Array, shape: Shape, scheme: Scheme) -> Array:
    """From one for each block, to one for each element."""
    for axis, length in enumerate(scheme.lengths(shape)):
        if values.shape[axis] > 1 < length:
            values = values.take(np.arange(shape[axis]) // length, axis)
    return np.broadcast_to(values, shape)


def other_options(
    x: Array, results: Sequence[Array], convention: Convention
) -> Iterator[tuple[str, Any]]:
    """Each is one option under which a quantiser's results may conform."""
    scheme = convention.scheme
    yield from (("scale_rule", each) for each in SCALE_RULES[:-1] if each != scheme.scale_rule)
    if len(results) == 1:  # a floor then shows only in that tiny blocks are lost
        yield from [("one_level", not convention.one_level)] * convention.is_two_level
        yield from (("min_amax", each) for each in _USUAL_FLOORS)
        return
    for name in FLAGS["quantize"][: 1 + convention.packs]:
        yield name, not getattr(convention, name)
    with suppress(UsageError), np.errstate(all="ignore"):
        least = float(convention.scales("scale", results[1], x.shape, scheme).min(initial=np.inf))
        if 0 < least < np.inf:
            yield "min_amax", float(f"1e{round(math.log10(least * scheme.format.largest))}")
            yield "min_scale", least


@keeping_subnormals()
@np.errstate(all="ignore")
def judge_product(
    inputs: Sequence[Array | None],
    got: Array,
    convention: Convention,
    assumed: Assumptions,
    tally: Tally,
) -> None:
    """`inputs` are the `FACTORS`. A double holds a code times its scales exactly."""
    given: dict[str, Any] = dict.fromkeys(FACTORS) | dict(zip(FACTORS, inputs, strict=False))
    scheme, bias = convention.scheme, given["bias"]

    def operand(name: str, side: str, scheme: Scheme, is_turned: bool) -> tuple[Array, Array]:
        """Its rows run along the sum. With it comes the power of two that each row lacks.

        It is in bfloat16 if that holds it and its scales are powers of two.
        """
        if given[name].ndim != 2:
            raise UsageError(f"scaled_matmul: {name} must be a matrix, not {given[name].shape}")
        codes = convention.codes(name, given[name].T if is_turned else given[name])
        codes = codes.T if is_turned else codes
        scale = convention.scales(f"scale_{side}", given[f"scale_{side}"], codes.shape, scheme)
        scale = scale * convention.tensor_scale(key := f"tensor_scale_{side}", given[key])
        is_exact = np.isin(np.frexp(scale)[0], (0, 0.5)).all()
        scale = spread(scale, codes.shape, scheme)
        codes, scale = (codes.T, scale.T) if is_turned else (codes, scale)
        top = np.ldexp(0.5, np.frexp(abs(scale).max(1, keepdims=True, initial=0))[1])
        top = np.where(top < 2.0**-100, 1, top)  # so that an operand may underflow as it is
        values = codes * (scale / top)
        is_exact = is_exact and _is_in(BFLOAT16, values).all()
        return values.astype(BFLOAT16.dtype) if is_exact else values, top.astype(BFLOAT16.dtype)

    if convention.transposed:
        block = scheme.other_block and (1, *scheme.other_block)[:-3:-1]
        right, columns = operand("other", "b", replace(scheme, block=block), False)
    else:
        right, columns = operand("other", "b", scheme.other, True)
    left, rows = operand("input", "a", scheme, False)
    if left.shape[1] != right.shape[1]:
        raise UsageError(f"scaled_matmul: {left.shape} and {right.T.shape} have no matrix product")
    if bias is not None and (bias.shape != (len(right),) or not is_real(bias)):
        raise UsageError(f"scaled_matmul: bias must hold {len(right)} floating-point numbers")
    result = require_real("output", got, (len(left), len(right)))
    assumed = _with_range(assumed, operands=scheme.format, result=result)
    part = scaled.product_given
    if left.dtype == right.dtype == BFLOAT16.dtype:
        part = scaled.product_given_powers
        assumed = replace(assumed, storage=assumed.compute, compute=FLOAT32)
    try:
        judge_op(_Part(part, [left, right.T, rows, columns.T, bias], {}), [got], assumed, tally, 1)
    except Failure as failure:
        raise replace(failure, tensor=None) from None
