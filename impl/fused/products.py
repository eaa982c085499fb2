"""Matrix products, cut into tiles that BLAS multiplies on one thread each."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from truestep.core.shapes import Shape, broadcast
from truestep.impl.fused.results import column_sums, gradient_buffers
from truestep.impl.numbers import Array
from truestep.impl.ops.kernels import KernelCall, unbroadcast
from truestep.impl.simd.launch import (
    TERMS_PER_WORK,
    THREADING_WORK,
    Launch,
    Matrix,
    Part,
    Split,
    buffer,
)
from truestep.impl.simd.vectors import LANES, Int, Pointer, least, loop, when

# BLAS repacks both operands for each tile, so a tile is only halved while it is larger than this.
_TILE_AREA = 256 * 256
_MAX_TILES = 64


def _multiply_tiles(
    part: Part,
    left: Pointer,
    right: Pointer,
    bias: Pointer,
    *,
    out: Pointer,
    batch: Int,
    rows: Int,
    columns: Int,
    terms: Int,
    height: Int,
    width: Int,
    left_step: Int,
    right_step: Int,
    left_flipped: bool,
    right_flipped: bool,
    is_symmetric: bool,
) -> None:
    down, across = (rows + height - 1) // height, (columns + width - 1) // width
    for tile in part.items(batch * down * across):
        item = tile // (down * across)
        top, side = tile // across % down * height, tile % across * width
        sizes = least(rows - top, height), least(columns - side, width), terms
        a = Matrix(left + item * left_step, rows if left_flipped else terms, left_flipped)
        b = Matrix(right + item * right_step, terms if right_flipped else columns, right_flipped)
        c = Matrix(out + item * rows * columns, columns).below(top).beside(side)
        with when(bias.address):
            for row in loop(sizes[0]):
                c.below(row).start.copy_from(bias + side, sizes[1])
        with when(top >= side) if is_symmetric else nullcontext():
            part.multiply(c, a.below(top), b.beside(side), *sizes, add=bias.address)
            if is_symmetric:
                mirror(Matrix(out + item * rows * columns, columns), top, side, *sizes[:2])


def mirror(matrix: Matrix, top: Int, side: Int, height: Int, width: Int) -> None:
    """Copies a tile that is below the diagonal to its place above. One that is on it stays."""
    with when(side < top):
        for column in loop(side + width, side):
            for row in loop(top + height, top):
                matrix.below(column).start[row] = matrix.below(row).start[column]


def _tile_shape(batch: int, rows: int, columns: int, terms: int) -> tuple[int, int]:
    """Halves the longer side, at least once if the work is enough for two threads."""
    is_large = rows * columns * terms >= TERMS_PER_WORK * THREADING_WORK
    sides, tiles = [rows, columns], batch
    while tiles < _MAX_TILES and (math.prod(sides) > _TILE_AREA or (tiles == 1 and is_large)):
        longer = int(sides[1] > sides[0])
        sides[longer] = min(sides[longer], math.ceil(sides[longer] / (2 * LANES)) * LANES)
        tiles *= 2
    return sides[0], sides[1]


class TiledProduct:
    """Writes left·right + bias to `out`. An operand is one matrix, or a batch as `out` is."""

    def __init__(self, out: Array, terms: int, is_symmetric: bool = False) -> None:
        *leading, rows, columns = out.shape
        batch = math.prod(leading)
        height, width = _tile_shape(batch, rows, columns, terms)
        if is_symmetric:  # square tiles, of which those above the diagonal are copies
            height = width = min(height, width)
        tiles = batch * math.ceil(rows / height) * math.ceil(columns / width)
        self._split = Split.of(tiles, height * width * terms // TERMS_PER_WORK)
        self._out, self._launches = out, dict[tuple[bool, bool], Launch]()
        self._sizes = {"batch": batch, "rows": rows, "columns": columns, "terms": terms}
        self._sizes.update(height=height, width=width, is_symmetric=is_symmetric)

    def __call__(self, left: Array, right: Array, bias: Array | None = None) -> None:
        flips = _is_flipped(left), _is_flipped(right)
        if (launch := self._launches.get(flips)) is None:
            steps = (math.prod(x.shape[-2:]) if x.ndim > 2 else 0 for x in (left, right))
            launch = self._launches[flips] = self.launch(*flips, *steps)
        launch(left.mT if flips[0] else left, right.mT if flips[1] else right, bias)

    def launch(
        self, left_flipped: bool, right_flipped: bool, left_step: int = 0, right_step: int = 0
    ) -> Launch:
        """It takes the transpose of an operand that is flipped. A step is from matrix to matrix."""
        sides = {"left_flipped": left_flipped, "right_flipped": right_flipped}
        steps = {"left_step": left_step, "right_step": right_step}
        arguments = {"out": self._out, **self._sizes, **sides, **steps}
        return Launch(_multiply_tiles, self._out.dtype, self._split, True, **arguments)


def _is_flipped(matrices: Array) -> bool:
    return not matrices.flags.c_contiguous and matrices.mT.flags.c_contiguous


def _product(out: Array | None, shape: Shape, terms: int) -> TiledProduct | None:
    return None if out is None else TiledProduct(out.reshape(shape), terms)


class LinearKernel:
    def __init__(self, call: KernelCall) -> None:
        (outputs, features), rows = call.shape(1), math.prod(call.shape(0)[:-1])
        self._out, self._gradients = buffer(call.output_shape, call.dtype), gradient_buffers(call)
        by_input = _product(self._gradients[0], (rows, features), outputs)
        by_weight, by_bias = _product(self._gradients[1], call.shape(1), rows), self._gradients[2]
        self._forward = TiledProduct(self._out.reshape(rows, outputs), features).launch(False, True)
        self._by_input = by_input and by_input.launch(False, False)
        self._by_weight = by_weight and by_weight.launch(True, False)
        self._by_bias = None if by_bias is None else column_sums(by_bias, rows, call.dtype)

    def forward(self, *inputs: Any) -> Array:
        self._forward(*inputs)
        return self._out

    def backward(self, cotangent: Array, *inputs: Any) -> Sequence[Array | None]:
        if not cotangent.flags.c_contiguous:  # once, for all three
            cotangent = np.ascontiguousarray(cotangent)
        if self._by_bias:
            self._by_bias(cotangent)
        if self._by_weight:
            self._by_weight(cotangent, inputs[0], None)
        if self._by_input:
            self._by_input(cotangent, inputs[1], None)
        return self._gradients


class MatmulKernel:
    def __init__(self, call: KernelCall) -> None:
        left, right = call.shape(0), call.shape(1)
        if len(right) <= 2:  # one large product, which also sums a gradient over the batch
            left, right = (math.prod(left[:-1]), left[-1]), (right[0], math.prod(right[1:]))
        self._shapes = (1, *left) if len(left) == 1 else left, right
        self._batch = batch = broadcast(left[:-2], right[:-2])
        rows, terms, columns = *self._shapes[0][-2:], right[-1]
        self._out, self._shape = buffer(call.output_shape, call.dtype), (*batch, rows, columns)
        self._forward = TiledProduct(self._out.reshape(self._shape), terms)
        self._gradients = [
            buffer((*batch, *shape[-2:]), call.dtype) if is_wanted else None
            for shape, is_wanted in zip(self._shapes, call.wanted, strict=True)
        ]
        self._by_left = _product(self._gradients[0], (*batch, rows, terms), columns)
        self._by_right = _product(self._gradients[1], (*batch, terms, columns), rows)

    def forward(self, *inputs: Any) -> Array:
        self._operands = list(map(self._batched, inputs, self._shapes))
        self._forward(*self._operands)
        return self._out

    def backward(self, cotangent: Array, *inputs: Any) -> Sequence[Array | None]:
        (left, right), cotangent = self._operands, cotangent.reshape(self._shape)
        if self._by_left:
            self._by_left(cotangent, right.mT)
        if self._by_right:
            self._by_right(left.mT, cotangent)
        with np.errstate(all="ignore"):
            return [
                None if each is None else unbroadcast(each, shape).reshape(input.shape)
                for each, shape, input in zip(self._gradients, self._shapes, inputs, strict=True)
            ]

    def _batched(self, operand: Array, shape: Shape) -> Array:
        if math.prod(shape[:-2]) == 1:
            return operand.reshape(shape[-2:])
        return np.broadcast_to(operand.reshape(shape), (*self._batch, *shape[-2:]))
