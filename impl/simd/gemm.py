"""A kernel's calls to BLAS's matrix product."""

from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from truestep.impl.cpu import blas
from truestep.impl.simd.code import I32, Int, builder, word
from truestep.impl.simd.memory import Pointer
from truestep.impl.simd.vectors import vector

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


def multiply(
    gemm: Int, out: Matrix, left: Matrix, right: Matrix, sizes: tuple[Int, Int, Int], add: Int | int
) -> None:
    """Puts left·right in `out`, or adds it. `sizes` are the rows, the columns and the terms."""
    assert blas.LIBRARY
    b, integer, dtype = builder(), ir.IntType(blas.LIBRARY.integer_bits), out.start.dtype

    def located(matrix: Matrix) -> list[Any]:
        return [matrix.start.address.value, b.trunc(matrix.pitch.value, integer)]

    kept = Int(word(add)).differs(0)
    arguments = [
        I32(_ROW_MAJOR),
        *(I32(_TRANSPOSED if each.flipped else _PLAIN) for each in (left, right)),
        *(b.trunc(each.value, integer) for each in sizes),
        vector(1, dtype).first,
        *located(left),
        *located(right),
        vector(kept, dtype).first,
        *located(out),
    ]
    kind = ir.FunctionType(ir.VoidType(), [each.type for each in arguments])
    b.call(b.inttoptr(gemm.value, kind.as_pointer()), arguments)
