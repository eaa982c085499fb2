"""Compiles one pass over a stack of matrices, with its broadcasts and its sums, to a vector loop.

The stack is cut into tiles by its shape alone. Each tile adds, in float64, to partial sums of its
own, which are then added in order. So no result depends on the number of threads.
"""

import math
from array import array
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from truestep.core.formats import Format
from truestep.core.shapes import Shape
from truestep.impl.cpu import ir, threads
from truestep.impl.cpu.compiler import compiled
from truestep.impl.cpu.ir import Value, op
from truestep.impl.cpu.updates import Elements, read_coefficients, runs, write_update
from truestep.impl.numbers import Array
from truestep.impl.simd.launch import Split, data_address
from truestep.impl.simd.vectors import DOUBLE, LANES, Int, Pointer, Running, Sum, Vector, loop
from truestep.impl.tracing import SCALAR, Axes, Program

_MAX_TILES = 64
_TILE_ROWS = 16  # a tile keeps a sum for each of its columns, so it should not be too flat

Varies = tuple[bool, ...]  # for each of the three axes, whether an operand changes along it


class CompiledPass:
    """As `optim.whole_tensors.PassKernel` describes."""

    def __init__(
        self, program: Program, formats: Sequence[Format], operands: Sequence[Axes], axes: Axes
    ) -> None:
        self._is_flat = set(operands) <= {axes, SCALAR}  # then it is one long row
        varies = tuple(
            tuple(each == axes or (x > 0 and not self._is_flat) for x in each) for each in operands
        )
        self._sums = {at: varies[at] for at, _ in program.stores if operands[at] != axes}
        self._kernel = _kernel(program, tuple(each.dtype.name for each in formats), varies)

    def __call__(
        self, operands: list[Array], shape: Shape, coefficients: list[Any], key: int, index: int
    ) -> None:
        shape = (1, 1, math.prod(shape)) if self._is_flat else shape
        tiles, shares = _tiles(shape, threads.LIMIT)
        targets, numbers = operands.copy(), array("d", coefficients)
        for at, varies in self._sums.items():
            targets[at] = np.zeros(
                [x if is_own else n for is_own, x, n in zip(varies, shape, tiles, strict=True)]
            )
        words = [*shape, *tiles, key + index, numbers.buffer_info()[0]]
        words += map(data_address(), targets)
        threads.make_job(self._kernel, math.prod(tiles), shares, words)(())
        for at, varies in self._sums.items():
            summed = tuple(axis for axis in range(3) if not varies[axis])
            np.add.reduce(targets[at], summed, DOUBLE, operands[at], keepdims=True)


@cache
def _tiles(shape: Shape, thread_limit: int) -> tuple[Shape, int]:
    """How many lie along each axis, and how many threads may share them."""
    split = Split.of(math.prod(shape), 1, _MAX_TILES)
    deep = min(split.parts, shape[0])
    down = min(split.parts // deep, math.ceil(shape[1] / _TILE_ROWS))
    return (deep, down, min(split.parts // (deep * down), shape[2])), split.shares


class _Row(Elements):
    """Elements of one row, some of whose operands are the same all along it, or are sums."""

    fixed: dict[int, Value]
    sums: dict[int, Running | Pointer]

    def load(self, operand: int) -> Value:
        return self.fixed.get(operand) or super().load(operand)

    def store(self, operand: int, value: Value) -> None:
        if (sums := self.sums.get(operand)) is None:
            return super().store(operand, value)
        terms = ir.splat(Vector(value).wide.value, self.lanes)
        if isinstance(sums, Pointer):
            place = ir.pointer(sums.address.value, "double", self.index)
            return ir.store(place, op("fadd", ir.load(place, "double", self.lanes), terms))
        if self.lanes != LANES:  # the other lanes get 0
            lanes = [at if at < (self.lanes or 1) else LANES // 2 for at in range(LANES)]
            terms = ir.shuffle(ir.splat(terms, LANES // 2), lanes, ir.constant(0, "double"))
        return sums.set(sums.get() + Vector(terms))


@cache
def _kernel(program: Program, dtypes: tuple[str, ...], varies: tuple[Varies, ...]) -> int:
    summed = {at for at, _ in program.stores if not all(varies[at])}

    def body(job: Value, part: Value, thread: Value) -> None:
        words = Pointer(Int(job), DOUBLE) + threads.BOUND
        bound = [words.integer(at) for at in range(8 + len(dtypes))]
        shape, tiles, (key, numbers, *addresses) = bound[:3], bound[3:6], bound[6:]
        coefficients = read_coefficients(program, numbers.value, dtypes[0])
        rest = Int(part) // tiles[2]
        tile = rest // tiles[1], rest % tiles[1], Int(part) % tiles[2]
        starts, stops = (
            [length * (at + end) // n for length, at, n in zip(shape, tile, tiles, strict=True)]
            for end in (0, 1)
        )
        zero = Int(ir.word(0))

        def offset(operand: int, *indices: Int) -> Int:
            """Along an axis that a sum runs over, it has an element for each tile."""
            total = zero
            for axis, index in enumerate(indices):
                if varies[operand][axis]:
                    total = total * shape[axis] + index
                elif operand in summed:
                    total = total * tiles[axis] + tile[axis]
            return total

        for matrix in loop(stops[0], starts[0]):
            for row in loop(stops[1], starts[1]):
                sizes = [8 if at in summed else np.dtype(x).itemsize for at, x in enumerate(dtypes)]
                bases = [
                    address + offset(at, matrix, row, starts[2]) * size
                    for at, (address, size) in enumerate(zip(addresses, sizes, strict=True))
                ]
                first = (matrix * shape[1] + row) * shape[2] + starts[2]
                write_row(bases, stops[2] - starts[2], coefficients, key, first)

    def write_row(
        bases: list[Int], count: Int, coefficients: list[Value], key: Int, first: Int
    ) -> None:
        addresses, same = [x.value for x in bases], [at for at, x in enumerate(varies) if not x[2]]
        # What follows from these alone is worked out once, before the loop.
        start = Elements(addresses, dtypes, ir.word(0), 0)
        fixed = {at: start.load(at) for at in same if at not in summed}
        totals = {at: Sum() for at in same if at in summed}
        for index, lanes in runs(count.value, dtypes[0]):
            elements = _Row(addresses, dtypes, index, lanes)
            elements.fixed = fixed
            elements.sums = {at: totals.get(at) or Pointer(bases[at], DOUBLE) for at in summed}
            write_update(program, elements, coefficients, key.value, op("add", first.value, index))
        for at, total in totals.items():
            Pointer(bases[at], DOUBLE)[0] += total.total()

    return compiled(ir.function_text(body, 3))
