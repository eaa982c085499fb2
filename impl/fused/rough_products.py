"""The matrix products of an optimizer's iteration, whose factors need only bfloat16's precision.

A CPU with AVX-512's bfloat16 dot product multiplies those several times as fast as float32. It does
so for large float32 matrices, and keeps the sums in float32. Any other product keeps its precision.

The factors are left rounded. An iteration corrects an error that all of its terms share, and
enlarges one that only its products have.

Each factor is first packed in panels of 48 lines: rows on the left, and columns on the right. A
word holds two neighbouring terms of a line, and a panel has the first word of each line, then the
second, and so on.
"""

import math
from collections.abc import Sequence
from typing import Any

from truestep.impl.cpu import blas, ir
from truestep.impl.cpu.compiler import has_bfloat16_products
from truestep.impl.cpu.updates import narrow, nearest
from truestep.impl.fused.products import TiledProduct, mirror
from truestep.impl.numbers import Array
from truestep.impl.ops.arrays import product
from truestep.impl.simd.launch import TERMS_PER_WORK, Launch, Matrix, Part, Split, buffer
from truestep.impl.simd.vectors import (
    DOUBLE,
    LANES,
    SINGLE,
    Int,
    Pointer,
    Running,
    Span,
    Vector,
    choose,
    least,
    loop,
    vector,
    when,
)

ROUGH_FROM = 128**3  # multiply-adds; a smaller product is over too soon to gain
_STRIP, _VECTORS = 8, 3  # the rows and vectors of sums, which take 24 of the 32 registers
_PANEL = _VECTORS * LANES


def multiply(left: Array, right: Array, out: Array, is_symmetric: bool) -> None:
    """Writes left·right to `out`. If `right` is the transpose of `left`, half of it is copied."""
    terms = left.shape[1]
    if out.dtype == SINGLE and out.size * terms >= ROUGH_FROM and has_bfloat16_products():
        _multiply_rounded(left, right, out, is_symmetric)
    elif out.dtype in (SINGLE, DOUBLE) and blas.LIBRARY:
        TiledProduct(out, terms, is_symmetric)(left, right)
    else:
        out[...] = product(left, right)


def _multiply_rounded(left: Array, right: Array, out: Array, is_symmetric: bool) -> None:
    lefts = _packed(left)
    rights = lefts if is_symmetric else _packed(right.T)
    (rows, terms), columns = left.shape, right.shape[1]
    split = Split.of(len(lefts) * len(rights), _PANEL**2 * terms // TERMS_PER_WORK)
    sizes = {"rows": rows, "columns": columns, "terms": terms, "is_symmetric": is_symmetric}
    Launch(_multiply_panels, SINGLE, split, False, out=out, **sizes)(lefts, rights)


def _packed(matrix: Array) -> Array:
    """The panels of its rows, filled up with zeros."""
    (lines, terms), is_flipped = matrix.shape, not matrix.flags.c_contiguous
    panels = buffer((math.ceil(lines / _PANEL), _words(terms), _PANEL), SINGLE)
    split = Split.of(len(panels), _PANEL * terms)
    body = _pack_columns if is_flipped else _pack_rows
    pack = Launch(body, SINGLE, split, out=panels, lines=lines, terms=terms)
    pack(matrix.T if is_flipped else matrix)
    return panels


def _words(terms: Any) -> Any:
    """Those of a line, in whole vectors."""
    return (terms + 2 * LANES - 1) // (2 * LANES) * LANES


def _panels(lines: Int) -> Int:
    return (lines + _PANEL - 1) // _PANEL


def _up_to(start: Int, stop: Int) -> Span:
    """The positions from `start` on that are below `stop`, which may be none."""
    return Span(start, ir.op("icmp slt", ir.integers(range(LANES), "i64"), (stop - start).value))


def _rounded(source: Pointer, at: Span) -> Vector:
    values = source[at] = Vector(nearest(source[at].value, "bfloat16"))
    return values


def _paired(first: Vector, second: Vector, order: Sequence[int]) -> ir.Value:
    """The 32 numbers in this order, as 16 words."""
    halves = narrow(ir.shuffle(first.value, order, second.value), "bfloat16")
    return ir.effect(f"bitcast {halves} to <{LANES} x float>", "float", LANES)


def _pack_rows(part: Part, matrix: Pointer, *, out: Pointer, lines: Int, terms: Int) -> None:
    for panel in part.items(_panels(lines)):
        for word in loop(_words(terms), step=LANES):
            for line in loop(_PANEL):
                row = panel * _PANEL + line
                source, stop = matrix + row * terms, choose(row < lines, terms, 0)
                low, high = (_rounded(source, _up_to(2 * word + at, stop)) for at in (0, LANES))
                words = _paired(low, high, range(2 * LANES))
                target = out + (panel * _words(terms) + word) * _PANEL + line
                for lane in range(LANES):
                    target[lane * _PANEL] = Vector(ir.extract(words, lane))


def _pack_columns(part: Part, matrix: Pointer, *, out: Pointer, lines: Int, terms: Int) -> None:
    interleaved = [at // 2 + at % 2 * LANES for at in range(2 * LANES)]
    for word in part.items((terms + 1) // 2):
        even, odd = (matrix + (2 * word + at) * lines for at in (0, 1))
        odd_stop = choose(2 * word + 1 < terms, lines, 0)
        for panel in loop(_panels(lines)):
            target = out + (panel * _words(terms) + word) * _PANEL
            for line in loop(_PANEL, step=LANES):
                start = panel * _PANEL + line
                both = _rounded(even, _up_to(start, lines)), _rounded(odd, _up_to(start, odd_stop))
                target[Span(line)] = Vector(_paired(*both, interleaved))


def _add_products(sums: Running, left: Vector, right: Vector) -> None:
    """Each lane gains the two products of its word's halves."""
    words = (ir.cast("bitcast", each.lanes, "i32") for each in (left, right))
    result = ir.call(
        "llvm.x86.avx512bf16.dpbf16ps.512", f"<{LANES} x float>", sums.get().value, *words
    )
    sums.set(Vector(ir.Value("float", LANES, result.name, result.depth)))


def _multiply_panels(
    part: Part,
    lefts: Pointer,
    rights: Pointer,
    *,
    out: Pointer,
    rows: Int,
    columns: Int,
    terms: Int,
    is_symmetric: bool,
) -> None:
    across, lanes = _panels(columns), [Span(Int(ir.word(at))) for at in range(0, _PANEL, LANES)]
    for tile in part.items(_panels(rows) * across):
        top, side = tile // across * _PANEL, tile % across * _PANEL
        left, right = lefts + top * _words(terms), rights + side * _words(terms)
        height = least(rows - top, _PANEL)
        with when(top >= (side if is_symmetric else 0)):
            for strip in loop(height, step=_STRIP):
                totals = [[Running(vector(0, SINGLE)) for _ in lanes] for _ in range(_STRIP)]
                for word in loop((terms + 1) // 2 * _PANEL, step=_PANEL):
                    factors = [(right + word)[at] for at in lanes]
                    for row, own in enumerate(totals):
                        shared = (left + word + strip)[row]
                        for total, factor in zip(own, factors, strict=True):
                            _add_products(total, shared, factor)
                for row, own in enumerate(totals):
                    target = out + (top + strip + row) * columns
                    stop = choose(strip + row < height, columns, 0)
                    for at, total in zip(lanes, own, strict=True):
                        target[_up_to(side + at.start, stop)] = total.get()
            if is_symmetric:
                mirror(Matrix(out, columns), top, side, height, least(columns - side, _PANEL))
