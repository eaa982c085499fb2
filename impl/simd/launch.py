"""Compiles a kernel for its arguments, and runs its parts, which may call BLAS, on the pool."""

import math
import struct
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from truestep.core.shapes import Shape
from truestep.impl.cpu import blas, headers, ir, threads
from truestep.impl.cpu.compiler import compiled
from truestep.impl.cpu.scalar import entry_point
from truestep.impl.numbers import Array, DType
from truestep.impl.simd import functions  # noqa: F401  (gives vectors `np.exp` and its like)
from truestep.impl.simd.vectors import (
    DOUBLE,
    LANES,
    Int,
    Pointer,
    Span,
    least,
    loop,
    spans,
    vector,
    word,
)

# Work is counted in elements that are read, changed a little and written.
THREADING_WORK = 2**16  # from here on a job has several parts, and a second thread joins
TERMS_PER_WORK = 8  # of a matrix product
_MAX_PARTS = 64
_LINE = 64  # bytes
_ROW_MAJOR, _PLAIN, _TRANSPOSED = 101, 111, 112  # CBLAS's codes


@dataclass(frozen=True)
class Matrix:
    """Its rows lie `pitch` elements apart or, if it is `flipped`, its columns do."""

    start: Pointer
    pitch: Int
    flipped: bool = False

    @property
    def T(self) -> "Matrix":
        return Matrix(self.start, self.pitch, not self.flipped)

    def below(self, rows: Int) -> "Matrix":
        """Without its first rows."""
        start = self.start + (rows if self.flipped else rows * self.pitch)
        return Matrix(start, self.pitch, self.flipped)

    def beside(self, columns: Int) -> "Matrix":
        return self.T.below(columns).T


class Fixed(NamedTuple):
    """An argument that is built into the kernel's code, as a bool is."""

    value: Hashable


class Part:
    """What a kernel knows of the part of a job that it is doing."""

    def __init__(self, job: Pointer, index: Int, thread: Int) -> None:
        self.index, self.thread = index, thread
        self._parts, self._gemm = job.integer(threads.PARTS), job.integer(threads.GEMM)

    def bounds(self, count: Int) -> tuple[Int, Int]:
        """The start and the end of this part's share of `count` items."""
        return count * self.index // self._parts, count * (self.index + 1) // self._parts

    def items(self, count: Int) -> Iterator[Int]:
        start, stop = self.bounds(count)
        return loop(stop, start)

    def elements(self, size: Int) -> tuple[Int, Int]:
        """The ends of this part's share of a row of `size`, which is cut between vectors."""
        start, stop = (each * LANES for each in self.bounds((size + LANES - 1) // LANES))
        return start, least(stop, size)

    def spans(self, size: Int, once: bool = False) -> Iterator[Span]:
        start, stop = self.elements(size)
        return (at.moved(start) for at in spans(stop - start, once))

    def multiply(
        self, out: Matrix, left: Matrix, right: Matrix, *sizes: Int, add: Int | int = 0
    ) -> None:
        """Puts left·right in `out`, or adds it. `sizes` are the rows, the columns and the terms."""
        assert blas.LIBRARY
        dtype, integer = out.start.dtype, f"i{blas.LIBRARY.integer_bits}"

        def sized(size: Int) -> ir.Value:
            return size.value if integer == "i64" else ir.cast("trunc", size.value, integer)

        def located(matrix: Matrix) -> list[ir.Value]:
            return [matrix.start.address.value, sized(matrix.pitch)]

        codes = _ROW_MAJOR, *(_TRANSPOSED if each.flipped else _PLAIN for each in (left, right))
        ir.call(
            self._gemm.value,
            "void",
            *(ir.constant(each, "i32") for each in codes),
            *map(sized, sizes),
            vector(1, dtype).first,
            *located(left),
            *located(right),
            vector(Int(word(add)).differs(0), dtype).first,
            *located(out),
        )


@dataclass(frozen=True)
class Split:
    """How a job is divided. `parts` follows from the shapes alone, and never from the machine."""

    parts: int
    shares: int  # the threads that may take part

    @staticmethod
    def of(items: int, work: int, limit: int = _MAX_PARTS) -> "Split":
        """For `items` that each take `work`. A power of two divides evenly among most machines."""
        wanted = min(max(2 * items * work // THREADING_WORK, 1), limit)
        parts = min(1 << (wanted.bit_length() - 1), items)
        return Split(parts, min(parts, threads.share_count(items * work, THREADING_WORK)))

    @staticmethod
    def of_vectors(size: int, work: int = 1) -> "Split":
        """For `Part.spans`, where each element takes `work`."""
        return Split.of(math.ceil(size / LANES), LANES * work)


def buffer(shape: Shape, dtype: DType) -> Array:
    """An array in C order that starts on a cache line, so that no vector straddles two."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -data_address()(memory) % _LINE)


class Launch:
    """`body(part, *given, **arguments)`, compiled. It is for one caller at a time.

    The given arrays come with each call, in any layout, and reach `body` as pointers in C order.
    None is the address 0. Of the arguments, an int becomes an `Int`, a float a `Vector` in float64,
    and an array in C order a `Pointer`. A bool, None or `Fixed` makes a variant of the kernel.
    """

    def __init__(
        self,
        body: Callable[..., None],
        dtype: DType,
        split: Split,
        uses_blas: bool = False,
        **arguments: Any,
    ) -> None:
        self._arguments = arguments  # keeps the arrays alive
        self._copies: dict[int, Array] = {}
        kinds = tuple((name, _kind(value)) for name, value in arguments.items())
        gemm = blas.LIBRARY.gemm[dtype.char] if uses_blas and blas.LIBRARY else 0
        words = list(map(_word, arguments.values()))
        kernel = _compiled(body, dtype, kinds)
        self._run = threads.make_job(kernel, split.parts, split.shares, words, gemm)

    def __call__(self, *given: Array | None) -> None:
        if not self._run(given):
            self._run(tuple(self._packed(at, each) for at, each in enumerate(given)))

    def _packed(self, position: int, given: Array | None) -> Array | None:
        if given is None:
            return None
        if given.flags.c_contiguous and given.flags.aligned:
            return np.asarray(given)
        if position not in self._copies:
            self._copies[position] = buffer(given.shape, given.dtype)
        self._copies[position][...] = given
        return self._copies[position]


@entry_point
def data_address(array: Any) -> int:
    """`array.ctypes.data`, which is slow."""
    return headers.data(array)


def _kind(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.dtype
    if value is None or isinstance(value, bool):
        return Fixed(value)
    return value if isinstance(value, Fixed) else type(value).__name__


def _word(value: Any) -> int:
    if isinstance(value, np.ndarray):
        return data_address()(value)
    if isinstance(value, float):
        return int(struct.unpack("q", struct.pack("d", value))[0])
    return value if isinstance(value, int) else 0


def _argument(job: Pointer, at: int, kind: Any) -> Any:
    if isinstance(kind, Fixed):
        return kind.value
    if isinstance(kind, np.dtype):
        return Pointer(job.integer(at), kind)
    return job[at] if kind == "float" else job.integer(at)


@cache
def _compiled(body: Callable[..., None], dtype: DType, kinds: tuple[tuple[str, Any], ...]) -> int:
    def write(address: ir.Value, index: ir.Value, thread: ir.Value) -> None:
        job, count = Pointer(Int(address), DOUBLE), body.__code__.co_argcount - 1
        given = [Pointer(job.integer(threads.GIVEN + at), dtype) for at in range(count)]
        numbered = enumerate(kinds, threads.BOUND)
        arguments = {name: _argument(job, at, kind) for at, (name, kind) in numbered}
        body(Part(job, Int(index), Int(thread)), *given, **arguments)

    return compiled(ir.function_text(write, 3))
