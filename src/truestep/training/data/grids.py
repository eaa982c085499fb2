"""Decodes a text file and splits it into rows and cells.

The `csv` module reads any file, with its titles, comments and padding. Where each line is a row
of one width, pyarrow gives the same cells several times as fast.
"""

import codecs
import csv
import gzip
import io
import json
import re
import zlib
from array import array
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from io import BufferedIOBase, BufferedReader, BytesIO
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from truestep.core.errors import UsageError, summarize
from truestep.training.data.datasets import BLOCK, Indices
from truestep.training.data.options import (
    MAX_BYTES,
    MAX_CELLS,
    MAX_COLUMNS,
    MAX_ROW_BYTES,
    check_limit,
    option_text,
)

_CHUNK = 2**20
_GZIP = b"\x1f\x8b"
_OPTION = f"an option such as {option_text('encoding', 'shift_jis')}"
_UNPACK, _SAVE = "unpack it first", "save the table as CSV, TSV or .npz"
# How each kind of file starts, with its name and the fix.
_OTHER_KINDS = {
    rb"PAR1\x15": ("a Parquet file", _SAVE),
    rb"ARROW1\0": ("an Arrow or Feather file", _SAVE),
    rb"\x93NUMPY": ("a .npy file", "save its columns with np.savez, as .npz"),
    rb"\x89HDF\r\n": ("an HDF5 file", _SAVE),
    rb"SQLite format 3\0": ("an SQLite database", _SAVE),
    rb"\xd0\xcf\x11\xe0": ("an old Excel or Office file", _SAVE),
    rb"\x80[\x02-\x05]": ("a pickle", _SAVE),
    rb"%PDF-": ("a PDF file", _SAVE),
    rb"\xfd7zXZ": ("compressed with xz", _UNPACK),
    rb"BZh[1-9]1AY&SY": ("compressed with bzip2", _UNPACK),
    rb"\x28\xb5\x2f\xfd": ("compressed with Zstandard", _UNPACK),
    rb"7z\xbc\xaf": ("a 7z archive", _UNPACK),
    rb"PK\x03\x04": ("a gzipped zip or .npz file", _UNPACK),
    rb"(?s).{257}ustar[ \0]{1,2}[0\0]": ("a tar archive", _UNPACK),
}

LINE_END = re.compile(r"\r\n?|\n")
_MOST_ARROW_COLUMNS = 2000  # beyond that, its cost for each column outweighs its speed


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    """Reads an accent that is not UTF-8. A whole word of such bytes is in another script."""
    assert isinstance(error, UnicodeDecodeError)
    text = error.object[error.start : error.end].decode("cp1252", "ignore")
    if not text or min(error.object[error.start : error.start + 4].ljust(4)) > 0x7F:
        raise error
    return text, error.start + len(text)


codecs.register_error("truestep.cp1252", _as_windows_1252)


def read_text(file: BufferedReader, encoding: str | None) -> tuple[bytes, tuple[str, ...]]:
    """The text without its byte-order mark, and a note if its encoding was assumed."""
    stored = _read(gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file)
    for start, (kind, fix) in _OTHER_KINDS.items():
        if re.match(start, stored):
            raise UsageError(f"it is {kind}, not a table of text; {fix}")
    name = encoding or json.detect_encoding(stored)  # it knows each byte-order mark
    is_unmarked = encoding is None and name == "utf-8"
    errors = "truestep.cp1252" if is_unmarked else "strict"
    try:
        text = stored if is_unmarked and stored.isascii() else stored.decode(name, errors).encode()
    except UnicodeError as error:
        before = stored[: getattr(error, "start", 0)].decode(name, "replace")
        raise UsageError(
            f"line {_count_lines(before.encode(errors='replace'))} is not {name} text; "
            f"save it as UTF-8 CSV or .npz, or use {_OPTION}"
        ) from None
    check_limit(len(text), MAX_BYTES, "bytes")
    if (zero := text.find(0)) >= 0:
        raise UsageError(
            f"line {_count_lines(text, 0, zero)} holds a zero byte, so it is not text; {_SAVE}"
        )
    note = f"what is not UTF-8 was read as Windows-1252; if names look wrong, use {_OPTION}"
    notes = (note,) if is_unmarked and len(text) != len(stored) else ()
    return text.removeprefix(codecs.BOM_UTF8).removesuffix(b"\x1a"), notes  # DOS ends a file so


def _count_lines(text: bytes, start: int = 0, end: int | None = None) -> int:
    """As an editor counts them."""
    lines = 1 + text.count(b"\n", start, end)
    if b"\r" in text:
        lines += text.count(b"\r", start, end) - text.count(b"\r\n", start, end)
    return lines


def _read(file: BufferedIOBase) -> bytes:
    stored = BytesIO()
    try:
        while chunk := file.read(_CHUNK):
            stored.write(chunk)
            check_limit(stored.tell(), MAX_BYTES, "bytes")
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UsageError(f"it is damaged ({summarize(error)})") from None
    return stored.getvalue()


class TextRow(NamedTuple):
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
    height = _count_lines(text, start, end)
    check_limit(height, MAX_CELLS, "lines")
    check_limit(text.count(separator.encode(), start), MAX_CELLS, "cells")
    stream = io.BytesIO(text)
    stream.seek(start)
    rows = read_rows(io.TextIOWrapper(stream, "utf-8", newline=""), separator, line)
    with long_cells():
        if (first := next(rows, None)) is None:
            return _grid_of_rows([], separator)
        width = len(first.cells)
        if width <= _MOST_ARROW_COLUMNS and not (b'"' in text and b' "' in text):
            store = _read_with_arrow(pa.py_buffer(text)[start:end], separator, width, height)
            if store is not None:
                places, counts = np.arange(height), np.full(height, width)
                return _grid(separator, store, height, places, counts, *[places + line] * 2)
        return _grid_of_rows((row for part in ([first], rows) for row in part), separator)


def read_rows(
    lines: Iterable[str], separator: str, line: int, strict: bool = False
) -> Iterator[TextRow]:
    """A blank line is a row of one empty cell. `strict` raises `csv.Error` at a stray quote."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    before = line - 1
    try:
        for cells in reader:
            if len(cells) > MAX_COLUMNS:
                raise _too_long(line, f"{MAX_COLUMNS:,} columns in a row")
            if len("".join(cells)) + len(cells) > MAX_ROW_BYTES:
                raise _too_long(line, f"{MAX_ROW_BYTES:,} bytes in a row")
            yield TextRow(line, before + reader.line_num, cells or [""])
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


def _read_with_arrow(
    text: pa.Buffer, separator: str, width: int, height: int
) -> pa.StringArray | None:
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


def _grid_of_rows(rows: Iterable[TextRow], separator: str) -> Grid:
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
