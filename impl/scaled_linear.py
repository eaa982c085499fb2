"""A linear layer whose three products take quantised operands, as in fp8 or 4-bit training.

Each operand is quantised along the axis that its product sums, so a tensor has other codes in the
backward than in the forward. A product is of the decoded values, in float32.
"""

import math
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cache, lru_cache
from typing import Any

import numpy as np

from truestep.core.schemes import ELEMENTS, SCHEMES, Scheme
from truestep.core.shapes import Shape
from truestep.impl.numbers import Array
from truestep.impl.scaled import from_blocks, in_blocks, nearest_code, scales_of
from truestep.impl.simd.launch import Fixed, Launch, Part, Split, buffer
from truestep.impl.simd.vectors import (
    DOUBLE,
    SINGLE,
    Int,
    Pointer,
    Running,
    Span,
    Sum,
    Vector,
    across,
    least,
    loop,
    spans,
    vector,
    where,
)

PRODUCTS = ("forward", "input_gradient", "weight_gradient")
_larger: Any = np.maximum  # which vectors take too, and which keeps a NaN
_FLOOR = Fraction(1e-12)  # torchao's, under the largest size of a block
# What training changes in a scheme: for all operands, and then for one of them.
_CHANGES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "float8+tensorwise": ({"min_amax": _FLOOR}, {"grad": {"format": ELEMENTS["e5m2"]}}),
    "float8+rowwise": ({"min_amax": _FLOOR, "scale_rule": "rceil"}, {}),
    "float8+blockwise": ({"min_amax": _FLOOR}, {"weight": {"block": (128, 128)}}),
}


@cache
def operand_scheme(name: str, operand: str, axis: int) -> Scheme:
    """Of the matrix "input", "weight" or "grad", in a product that sums along `axis`."""
    shared, own = _CHANGES.get(name, ({}, {}))
    scheme = replace(SCHEMES[name], **shared | own.get(operand, {}))
    if len(scheme.block) != 1:
        return scheme
    return replace(scheme, block=(1, *scheme.block) if axis else (*scheme.block, 1))


def saved_bytes(name: str, operand: str, shape: Shape) -> int:
    """Of the codes and scales that a layer keeps of this matrix for its backward."""
    scheme = operand_scheme(name, operand, 0)
    scales = math.prod(scheme.scale_shape(shape)) * (4 if name.startswith("float8") else 1)
    return math.prod(shape) * scheme.bits // 8 + scales


@dataclass
class ProductTally:
    """Sums over one layer's calls. The squares are for each of `PRODUCTS`."""

    operands: Counter[str] = field(default_factory=Counter)  # "all", "saturated", "underflowed"
    errors: Array = field(default_factory=lambda: np.zeros(3))
    sizes: Array = field(default_factory=lambda: np.zeros(3))
    felt: float = 0.0  # the squares of the forward's errors, each times its cotangent


Tallies = dict[str, ProductTally]
_tallies: ContextVar[Tallies | None] = ContextVar("tallies", default=None)


@contextmanager
def tallying(tallies: Tallies | None) -> Iterator[None]:
    """Layers whose forward runs inside add to these, by name. That takes each product twice."""
    token = _tallies.set(tallies)
    try:
        yield
    finally:
        _tallies.reset(token)


class ScaledLinear:
    """One call of one layer, on float32 matrices that stay as they are until its backward."""

    def __init__(self, scheme: str, layer: str, multiply: Callable[[Array, Array], Array]) -> None:
        self._scheme, self._multiply, tallies = scheme, multiply, _tallies.get()
        self._tally = None if tallies is None else tallies.setdefault(layer, ProductTally())

    @np.errstate(all="ignore")
    def forward(self, input: Array, weight: Array) -> Array:
        self._input, self._weight = input, weight
        quantised = self._quantised(input, "input", 1), self._quantised(weight, "weight", 1).T
        output, self._error = self._product(0, quantised, (input, weight.T))
        return output

    @np.errstate(all="ignore")
    def backward(self, grad: Array, wanted: Sequence[bool]) -> list[Array | None]:
        """The gradients of the input and of the weight."""
        grads: list[Array | None] = [None, None]
        if wanted[0]:
            pair = self._quantised(grad, "grad", 1), self._quantised(self._weight, "weight", 0)
            grads[0] = self._product(1, pair, (grad, self._weight))[0]
        if wanted[1]:
            pair = self._quantised(grad, "grad", 0).T, self._quantised(self._input, "input", 0)
            grads[1] = self._product(2, pair, (grad.T, self._input))[0]
        if self._tally:
            self._tally.felt += _squares(grad * self._error)
        return grads

    def _quantised(self, matrix: Array, operand: str, axis: int) -> Array:
        scheme = operand_scheme(self._scheme, operand, axis)
        return quantised(matrix, scheme, self._tally.operands if self._tally else None)

    def _product(
        self, which: int, pair: Sequence[Array], plain: Sequence[Array]
    ) -> tuple[Array, Any]:
        result = self._multiply(*pair)
        if not self._tally:
            return result, None
        error = result - (true := self._multiply(*plain))
        self._tally.errors[which] += _squares(error)
        self._tally.sizes[which] += _squares(true)
        return result, error


def _squares(values: Array) -> float:
    wide = values.astype(DOUBLE).ravel()
    return float((wide * wide).sum())


def _decoded(values: Any, scale: Any, outer: Any, scheme: Scheme) -> tuple[Any, Any, Any]:
    """codes·scales, whether each was clipped, and whether it became 0. For arrays and vectors."""
    quotient = (values if outer is None else values / outer) / scale
    codes = nearest_code(quotient, scheme.format)
    decoded = codes * scale if outer is None else codes * scale * outer
    is_clipped = abs(quotient) > float(scheme.format.largest) * (1 + 2**-10)
    return decoded, is_clipped, (codes == 0) & (abs(values) > 0)


def quantised(matrix: Array, scheme: Scheme, counts: Counter[str] | None = None) -> Array:
    """`dequantize` of `quantize`, for a float32 matrix. It adds to `counts`."""
    if type(matrix) is np.ndarray and matrix.size:
        kernel = _kernel(matrix.shape, scheme, counts is not None, threading.get_ident())
        decoded, (clipped, lost) = kernel(matrix)
    else:
        blocks = in_blocks(matrix, scheme)
        scale, outer = scales_of(abs(blocks).max((1, 3), keepdims=True), scheme)
        scale = _larger(scale, 2.0**-126)  # a GPU would flush that of a block of zeros
        decoded, *flags = _decoded(blocks, scale.astype(SINGLE), outer, scheme)
        decoded = from_blocks(decoded, matrix.shape)
        clipped, lost = (0, 0) if counts is None else (each.sum() for each in flags)
    if counts is not None:
        counts.update(all=matrix.size, saturated=int(clipped), underflowed=int(lost))
    return decoded


class _Kernel:
    """Two passes over a matrix of one shape, on one thread, with the scales between them."""

    def __init__(self, shape: Shape, scheme: Scheme, has_counts: bool) -> None:
        self._scheme, (height, width) = scheme, scheme.lengths(shape)
        self._amax, self._scale = (buffer(scheme.scale_shape(shape), SINGLE) for _ in range(2))
        self._outer, self._counts = buffer((), SINGLE), np.zeros(2)
        sizes: dict[str, Any] = {"rows": shape[0], "columns": shape[1], "height": height}
        sizes["width"] = width if width > 1 else None
        self._measure = Launch(_measure, SINGLE, Split(1, 1), False, amax=self._amax, **sizes)
        self._round = Launch(
            _round,
            SINGLE,
            Split(1, 1),
            False,
            scales=self._scale,
            outer=self._outer if scheme.scale_rule == "nvfp4" else None,
            counts=self._counts if has_counts else None,
            scheme=Fixed(replace(scheme, block=())),
            **sizes,
        )

    def __call__(self, matrix: Array) -> tuple[Array, Array]:
        self._amax.fill(0)
        self._measure(matrix)
        self._scale[...], outer = scales_of(self._amax, self._scheme)
        self._outer[...] = 1 if outer is None else outer
        self._round(matrix, decoded := np.empty(matrix.shape, SINGLE))
        return decoded, self._counts


@lru_cache(maxsize=256)
def _kernel(shape: Shape, scheme: Scheme, has_counts: bool, thread: int) -> _Kernel:
    return _Kernel(shape, scheme, has_counts)


def _stretches(
    rows: Int, columns: Int, height: Int, width: Int | None
) -> Iterator[tuple[Int, Int, Int]]:
    """Of each row's part in a block: its start, its length and the block's number.

    With no `width`, the part is a whole row, and each of its elements is in the next block.
    """
    for row in loop(rows):
        if width is None:
            yield row * columns, columns, row // height * columns
            continue
        first = row // height * (count := (columns + width - 1) // width)
        for at in loop(count):
            yield row * columns + at * width, least(columns - at * width, width), first + at


def _measure(part: Part, matrix: Pointer, *, amax: Pointer, **sizes: Any) -> None:
    for start, length, block in _stretches(**sizes):
        most = Running(vector(0, SINGLE))
        for at in spans(length):
            size = abs((matrix + start)[at])
            if sizes["width"] is None:
                (amax + block)[at] = _larger((amax + block)[at], size)
            else:
                most.set(_larger(most.get(), size))
        if sizes["width"] is not None:
            amax[block] = _larger(amax[block], across(most.get(), _larger))


def _round(
    part: Part,
    matrix: Pointer,
    out: Pointer,
    *,
    scales: Pointer,
    outer: Pointer | None,
    counts: Pointer | None,
    scheme: Scheme,
    **sizes: Any,
) -> None:
    totals, shared = (Sum(), Sum()), outer and outer[0]

    def scale(block: Int, at: Span) -> Vector:
        return (scales + block)[at] if sizes["width"] is None else scales[block]

    for start, length, block in _stretches(**sizes):
        for at in spans(length):
            values = (matrix + start)[at]
            (out + start)[at], *flags = _decoded(values, scale(block, at), shared, scheme)
            for total, each in zip(totals, flags, strict=True) if counts else ():
                total.add(at, where(each, vector(1, SINGLE), 0))
    if counts:
        counts[0], counts[1] = (each.total() for each in totals)
