"""Splits UTF-8 text into rows and cells.

The `csv` module reads any file, with its titles, comments and padding. Where each line is a row
of one width, pyarrow gives the same cells several times as fast.
"""

import csv
import io
import re
from array import array
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from truestep.core.errors import UsageError
from truestep.training.data.decoding import count_lines
from truestep.training.data.limits import MAX_CELLS, MAX_COLUMNS, MAX_ROW_BYTES, check_limit
from truestep.training.data.numbers import BLOCK, Indices

LINE_END = re.compile(r"\r\n?|\n")
_MOST_ARROW_COLUMNS = 2000  # beyond that, its cost for each column outweighs its speed


class Row(NamedTuple):
    line: int  # its first, as an editor counts
    last_line: int
    cells: list[str]


@dataclass(frozen=True, eq=False)
class Grid:
    """Rows of cells, with no blanks around them."""

    separator: str
    store: pa.StringArray  # every cell
    stride: int  # in `store`, from a cell to the next in its row
    firsts: Indices  # each row's first cell
    counts: Indices  # its cells
    widths: Indices  # its cells up to the last that is not empty
    lines: Indices
    last_lines: Indices

    def __len__(self) -> int:
        return len(self.firsts)

    def take(self, rows: Any) -> "Grid":
        parts = ("firsts", "counts", "widths", "lines", "last_lines")
        return replace(self, **{name: getattr(self, name)[rows] for name in parts})

    def strings(self, rows: Any, columns: Any) -> pa.StringArray:
        """`rows` and `columns` broadcast, and the result is flat."""
        return self.store.take(np.ravel(self.firsts[rows] + columns * self.stride))

    def cells(self, rows: Any, columns: Any) -> list[str]:
        return list(self.strings(rows, columns).to_pylist())

    def row(self, row: int) -> list[str]:
        return self.cells(row, np.arange(self.counts[row]))

    def line(self, row: int, column: int = 0) -> int:
        before = " ".join(self.cells(row, np.arange(column)))
        return int(self.lines[row]) + len(LINE_END.findall(before))


def split(text: bytes, separator: str, start: int, line: int) -> Grid:
    """The rows from the offset `start`, which is on `line`."""
    end = len(text)
    while end > start and text[end - 1] in b"\r\n":
        end -= 1
    height = count_lines(text, start, end)
    check_limit(height, MAX_CELLS, "lines")
    check_limit(text.count(separator.encode(), start), MAX_CELLS, "cells")
    stream = io.BytesIO(text)
    stream.seek(start)
    rows = read_rows(io.TextIOWrapper(stream, "utf-8", newline=""), separator, line)
    with long_cells():
        if (first := next(rows, None)) is None:
            return _gathered([], separator)
        width = len(first.cells)
        if width <= _MOST_ARROW_COLUMNS and not (b'"' in text and b' "' in text):
            store = _columns(pa.py_buffer(text)[start:end], separator, width, height)
            if store is not None:
                places, counts = np.arange(height), np.full(height, width)
                return _grid(separator, store, height, places, counts, *[places + line] * 2)
        return _gathered((row for part in ([first], rows) for row in part), separator)


def read_rows(
    lines: Iterable[str], separator: str, line: int, strict: bool = False
) -> Iterator[Row]:
    """A blank line is a row of one empty cell. `strict` raises `csv.Error` at a stray quote."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    before = line - 1
    try:
        for cells in reader:
            if len(cells) > MAX_COLUMNS:
                raise _too_long(line, f"{MAX_COLUMNS:,} columns in a row")
            if len("".join(cells)) + len(cells) > MAX_ROW_BYTES:
                raise _too_long(line, f"{MAX_ROW_BYTES:,} bytes in a row")
            yield Row(line, before + reader.line_num, cells or [""])
            line = before + reader.line_num + 1
    except csv.Error:
        if strict:
            raise
        raise _too_long(line, f"{MAX_ROW_BYTES:,} bytes in a row; check its quotes") from None


@contextmanager
def long_cells() -> Iterator[None]:
    """Lifts the limit of `csv`, which is one for the whole process."""
    usual = csv.field_size_limit(MAX_ROW_BYTES)
    try:
        yield
    finally:
        csv.field_size_limit(usual)


def _too_long(line: int, limit: str) -> UsageError:
    return UsageError(f"line {line} is past the limit of {limit}")


def _columns(text: pa.Buffer, separator: str, width: int, height: int) -> pa.StringArray | None:
    """One column after another, or None unless each of `height` lines is a row of `width` cells."""
    names = list(map(str, range(width)))
    try:
        table = pa.csv.read_csv(
            text,
            # It refuses a row that covers a whole block, so none past the limit gets through.
            pa.csv.ReadOptions(
                column_names=names, block_size=MAX_ROW_BYTES // 2, use_threads=False
            ),
            pa.csv.ParseOptions(delimiter=separator, newlines_in_values=True),
            pa.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        return None
    if table.num_rows != height:
        return None
    chunks = [chunk for column in table.columns for chunk in column.chunks]
    del table
    for at, chunk in enumerate(chunks):
        chunks[at] = pc.utf8_trim_whitespace(chunk)
    store = pa.concat_arrays(chunks)
    is_padded = separator == " " and pc.min(pc.binary_length(store)).as_py() == 0
    return None if is_padded else store


def _gathered(rows: Iterable[Row], separator: str) -> Grid:
    chunks, cells, sizes = [], list[str](), array("q")
    for row in rows:
        cells += row.cells
        sizes.extend((len(row.cells), row.line, row.last_line))
        if len(cells) >= BLOCK:
            chunks.append(pc.utf8_trim_whitespace(pa.array(cells, pa.string())))
            cells = []
    chunks.append(pc.utf8_trim_whitespace(pa.array(cells, pa.string())))
    counts, lines, last_lines = np.array(sizes, np.int64).reshape(-1, 3).T
    firsts = np.cumsum(counts) - counts
    return _grid(separator, pa.concat_arrays(chunks), 1, firsts, counts, lines, last_lines)


def _grid(
    separator: str,
    store: pa.StringArray,
    stride: int,
    firsts: Indices,
    counts: Indices,
    *lines: Indices,
) -> Grid:
    is_empty = pc.binary_length(store).to_numpy() == 0
    widths, rows = counts.copy(), np.arange(len(counts))
    while len(rows := rows[is_empty[firsts[rows] + (widths[rows] - 1) * stride]]):
        widths[rows] -= 1
        rows = rows[widths[rows] > 0]
    return Grid(separator, store, stride, firsts, counts, widths, *lines)
