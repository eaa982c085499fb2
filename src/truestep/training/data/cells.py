"""Reads columns of text as numbers, such as 1.5, 1,5, 1 200, ($1,200.50), 1200- and ５．１.

Each column has one decimal mark, which its cells show. An error names the cell and the fix.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from truestep.core.errors import UsageError
from truestep.training.data.datasets import (
    Indices,
    Mask,
    Numbers,
    Style,
    blocks,
    distinct,
    first_cell,
)
from truestep.training.data.grids import Grid
from truestep.training.data.options import (
    MARKS,
    MAX_EXPONENT,
    MAX_NUMBER_BYTES,
    MISSING,
    ReadOptions,
    option_text,
    quoted,
)

Doubles = NDArray[np.float64]
Flags = NDArray[np.uint8]

# What is known of a cell, as bits.
BAD = 1  # not a number
EXACT = 2  # equal to its double
POINT, COMMA = 4, 8  # only that decimal mark fits it
AMBIGUOUS = 16  # each mark makes it another number, as with 1,234

_OTHER = {".": ",", ",": "."}
_SPACES, _APOSTROPHES = " \xa0\u2009\u202f", "'\u2019"
# What to put for each character that `float` would not read.
_PLAIN = {
    mark: {**dict.fromkeys(other + _SPACES + _APOSTROPHES, ""), "−": "-", mark: "."}
    for mark, other in _OTHER.items()
}
_TABLES = {mark: str.maketrans(changes) for mark, changes in _PLAIN.items()}
_AMBIGUOUS = r"^[-+−]?[1-9]\d{0,2}[.,]\d{3}$"
_NARROW = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}  # full-width ASCII
_CURRENCY = re.compile("[$€£¥₹₩₽]")
_NEGATIVE = re.compile(r"\(([0-9.,][^()]*)\)|([0-9.,].*)-")
_RARE = re.compile(r"[^-+.,0-9eE]|-$")
_BOOLEANS = {"false": "0", "true": "1"}

Cell = tuple[int, int]  # a row, and a place among the picked columns

_GIVE_MARK = f"use {option_text('decimal', '.')} or {option_text('decimal', ',')}"


def parse(cells: pa.StringArray, first_mark: str = ".") -> tuple[Doubles, Flags]:
    """The nearest double and the flags of each cell. `first_mark` reads the ambiguous ones."""
    lengths = pc.binary_length(cells).to_numpy()
    doubles, flags = _read_plain(cells, first_mark) or _read_any(cells, first_mark)
    flags[lengths > MAX_NUMBER_BYTES] = BAD
    # Two decimals of up to 15 digits never share a double. A short zero did not underflow.
    is_short = (lengths <= np.where(doubles == 0, 5, 15)) & (np.abs(doubles) < 1e15)
    flags[is_short & (doubles == np.rint(doubles))] |= EXACT
    return doubles, flags


def _read_plain(cells: pa.StringArray, first_mark: str) -> tuple[Doubles, Flags] | None:
    """Cells such as -1.5e3, with one mark among them, need no slow match of the grammar."""
    marks = _joined_bytes(cells).translate(None, b"0123456789+-eE")
    mark = chr(marks[0]) if marks else first_mark
    if mark not in _OTHER or marks.count(mark.encode()) < len(marks):
        return None
    try:
        doubles, flags = _read_valid(cells, mark)
    except pa.ArrowInvalid:
        return None
    # Only these can have an exponent past the limit.
    is_extreme = (doubles == 0) | np.isinf(doubles)
    if not _matching(cells.filter(is_extreme), _grammar(mark)).all():
        return None
    if mark != first_mark and len(at := np.flatnonzero(flags & AMBIGUOUS)):
        doubles[at] = _read_valid(cells.take(at), first_mark)[0]
    return doubles, flags


def _read_any(cells: pa.StringArray, first_mark: str) -> tuple[Doubles, Flags]:
    doubles, flags = np.zeros(len(cells)), np.full(len(cells), BAD, np.uint8)
    places = np.arange(len(cells))
    for mark in (first_mark, _OTHER[first_mark]):
        if (fits := _matching(cells, _grammar(mark))).any():
            doubles[places[fits]], flags[places[fits]] = _read_valid(cells.filter(fits), mark)
            cells, places = cells.filter(~fits), places[~fits]
    return doubles, flags


@cache
def _grammar(mark: str) -> str:
    gaps = (_OTHER[mark], _SPACES, _APOSTROPHES)
    groups = "|".join(rf"(?:[{each}]\d{{3}})+" for each in gaps)
    grouped = rf"[1-9]\d{{0,2}}(?:{groups})(?:[{mark}]\d*)?"
    usual = rf"(?:\d+(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+−]?0*\d{{1,4}})?"
    return rf"^[-+−]?(?:{usual}|{grouped})$"


def _matching(cells: pa.StringArray, pattern: str) -> Mask:
    return np.asarray(pc.match_substring_regex(cells, pattern))


def _joined_bytes(cells: pa.StringArray) -> bytes:
    """The UTF-8 of all the cells, end to end."""
    _, offsets, data = cells.buffers()
    start, end = np.frombuffer(offsets, np.int32)[[cells.offset, cells.offset + len(cells)]]
    return bytes(data[start:end])


def _read_valid(numbers: pa.StringArray, mark: str) -> tuple[Doubles, Flags]:
    text, ends = _joined_bytes(numbers), np.cumsum(pc.binary_length(numbers).to_numpy())
    data, flags = np.frombuffer(text, np.uint8), np.zeros(len(numbers), np.uint8)
    places = np.flatnonzero((data == ord(".")) | (data == ord(",")))
    owners = np.searchsorted(ends, places, "right")
    flags[owners] = POINT if mark == "." else COMMA
    likely = owners[ends[owners] - places == len(".234")]
    flags[likely[_matching(numbers.take(likely), _AMBIGUOUS)]] = AMBIGUOUS
    for old, new in _PLAIN[mark].items():
        if old != mark and old.encode()[-1] in text:  # a search for one byte is the quickest
            numbers = pc.replace_substring(numbers, old, new)
    if mark == ",":  # this moves no cell, so it can be done to all of them at once
        _, offsets, old_text = numbers.buffers()
        new_text = pa.py_buffer(bytes(old_text).translate(bytes.maketrans(b",", b".")))
        numbers = pa.StringArray.from_buffers(
            len(numbers), offsets, new_text, offset=numbers.offset
        )
    return np.array(numbers.cast(pa.float64())), flags


def _is_boolean(text: str) -> bool:
    return text.lower() in _BOOLEANS


def _currency(text: str) -> str | None:
    found = _CURRENCY.search(text.translate(_NARROW))
    return found[0] if found else None


def _respelled(text: str) -> str:
    """`text` with its sign in front and no currency. Text that is no number stays no number."""
    text = _BOOLEANS.get(text.lower(), text).translate(_NARROW)
    before, *after = _CURRENCY.split(text, maxsplit=1)
    if after and not all(re.search(r"\d", each) for each in (before, *after)):
        text = before.strip() + after[0].strip()
    negative = _NEGATIVE.fullmatch(text)
    return f"-{negative[1] or negative[2]}" if negative else text


def _as_python_number(text: str, mark: str) -> str:
    """A valid number, as Python reads it."""
    return (_respelled(text) if _RARE.search(text) else text).translate(_TABLES[mark])


@dataclass(frozen=True)
class Columns:
    """Some columns of a table of text, and what to say of a cell that is not a number."""

    grid: Grid  # the rows below the header
    names: Sequence[str]  # of all of the file's columns
    picked: Indices
    optional: range = range(0)  # those that the caller could leave out

    @property
    def separator(self) -> str | None:
        """None for a file of one column, which shows no separator."""
        return self.grid.separator if len(self.names) > 1 else None

    def strings(self, rows: Indices | slice, across: Indices | int) -> pa.StringArray:
        return self.grid.strings(rows, self.picked[across])

    def spellings(self, across: int) -> tuple[list[str], Indices]:
        """A column's different texts in order of appearance, and each row's place among them."""
        encoded = self.strings(slice(None), across).dictionary_encode()
        return encoded.dictionary.to_pylist(), np.asarray(encoded.indices, np.int64)

    def texts(self, rows: Indices | slice | int, across: Indices | slice | int) -> list[str]:
        return self.grid.cells(rows, self.picked[across])

    def text(self, cell: Cell) -> str:
        return self.texts(*cell)[0]

    def name(self, across: int) -> str:
        return self.names[int(self.picked[across])]

    def place(self, cell: Cell) -> str:
        line = self.grid.line(cell[0], int(self.picked[cell[1]]))
        return f"line {line}, column {quoted(self.name(cell[1]))}"

    def error(self, cell: Cell, cause: str) -> UsageError:
        return UsageError(f"{self.place(cell)}: {cause}")

    def are_numbers(self, rows: slice = slice(None)) -> Mask:
        """Which cells are numbers under either decimal mark."""
        _, flags = parse(self.grid.strings((rows, None), self.picked))
        is_number: Mask = flags.reshape(-1, len(self.picked)) & BAD == 0
        return is_number

    def not_a_number(self, cell: Cell) -> UsageError:
        text, name = self.text(cell), self.name(cell[1])
        own, *below = self.are_numbers(slice(cell[0], cell[0] + 2))
        if text == name:
            cause = "the header comes again; delete this line"
        elif cell[0] == 0 and len(own) > 1 and not own.any() and below and below[0].all():
            cause = "the line holds no numbers; if it gives units or more names, delete it"
        elif not text:
            cause = "the cell is empty; fill it in or delete the row"
        elif MISSING.fullmatch(text):
            cause = f"{quoted(text)} is not a finite number; fill it in or delete the row"
        elif len(text.encode()) > MAX_NUMBER_BYTES:
            cause = f"the cell is past the limit of {MAX_NUMBER_BYTES:,} bytes for a number"
        elif re.fullmatch(r"[-+]?[0-9]*[.,]?[0-9]+e[-+]?[0-9]{5,}", text, re.I):
            cause = f"the exponent of {quoted(text)} is past the limit of {MAX_EXPONENT}"
        else:
            cause = f"{quoted(text)} is not a number; correct it"
            cause += f", or use {option_text('ignore', name)}" * (cell[1] in self.optional)
        return self.error(cell, cause)


def read_numbers(columns: Columns, options: ReadOptions) -> tuple[Numbers, tuple[Style, ...]]:
    shape = (len(columns.grid), len(columns.picked))
    doubles, flags = np.empty(shape), np.empty(shape, np.uint8)
    reader, across = _Reader(columns), np.arange(shape[1])
    for block in blocks(*shape):
        down = np.arange(*block.indices(shape[0]))
        doubles[block], flags[block] = reader.read(down[:, None], across, ".")
        if cell := first_cell(flags[block] & BAD, block.start):
            raise columns.not_a_number(cell)
        if cell := first_cell(np.isinf(doubles[block]), block.start):
            raise columns.error(cell, f"{quoted(columns.text(cell))} is past the range of float64")
    styles = tuple(
        Style(columns.separator, *mark, reader.currencies.get(at))
        for at, mark in enumerate(_Marks(columns, flags, options).settle())
    )
    for at, (now, then) in enumerate(zip(styles, options.trained or (), strict=False)):
        _check_as_trained(columns, at, now, then, options.decimal)
    has_comma = np.array([each.mark == "," for each in styles])
    for block in blocks(*shape) if has_comma.any() else ():
        down, across = np.nonzero((flags[block] & AMBIGUOUS != 0) & has_comma)
        if len(down):
            down += block.start
            doubles[down, across], flags[down, across] = reader.read(down, across, ",")
    return Numbers(doubles, flags & EXACT != 0, partial(_plain_texts, columns, has_comma)), styles


class _Reader:
    def __init__(self, columns: Columns) -> None:
        self._columns = columns
        self._has_booleans = [_is_boolean(each) for each in columns.texts(0, slice(None))]
        self.currencies: dict[int, str] = {}

    def read(self, rows: Indices, across: Indices, first_mark: str) -> tuple[Doubles, Flags]:
        """The doubles and flags of the cells at `rows` and `across`, which broadcast."""
        cells, shape = self._columns.strings(rows, across), np.broadcast(rows, across).shape
        doubles, flags = parse(cells, first_mark)
        if len(rare := np.flatnonzero(flags & BAD)):
            places = np.broadcast_to(across, shape).flat[rare].tolist()
            pairs, codes = distinct(list(zip(cells.take(rare).to_pylist(), places, strict=True)))
            texts = [_respelled(text) if self._suits(text, at) else "" for text, at in pairs]
            values, found = parse(pa.array(texts, pa.string()), first_mark)
            doubles[rare], flags[rare] = values[codes], found[codes]
        return doubles.reshape(shape), flags.reshape(shape)

    def _suits(self, text: str, across: int) -> bool:
        """True is a number only in a column that starts so, and a column has one currency."""
        symbol = _currency(text)
        if symbol is not None:
            return self.currencies.setdefault(across, symbol) == symbol
        return self._has_booleans[across] or not _is_boolean(text)


def _plain_texts(columns: Columns, has_comma: Mask, rows: Indices, across: Indices) -> list[str]:
    cells = zip(columns.texts(rows, across), has_comma[across].tolist(), strict=True)
    return [_as_python_number(text, "," if is_comma else ".") for text, is_comma in cells]


class _Marks:
    """Chooses the decimal mark of each column."""

    def __init__(self, columns: Columns, flags: Flags, options: ReadOptions) -> None:
        self._columns, self._flags, self._request = columns, flags, options
        self._seen: list[int] = np.bitwise_or.reduce(flags, axis=0).tolist()
        self._own = ["." if x & POINT else "," if x & COMMA else None for x in self._seen]
        self._in_file = set(filter(None, self._own))
        pairs = zip(self._own, options.trained or (), strict=False)
        self._is_as_trained = all(own == x.mark for own, x in pairs if own and x.mark)

    def settle(self) -> list[tuple[str | None, bool]]:
        """Each mark, or None for a column that has none, and whether it is only assumed."""
        columns, flags = self._columns, self._flags
        if (given := self._request.decimal) is not None:
            if cell := first_cell(flags & (COMMA if given == "." else POINT)):
                cause = f"{quoted(columns.text(cell))} does not have a decimal {MARKS[given]}"
                fix = f"correct it, or drop {option_text('decimal', given)}"
                raise columns.error(cell, f"{cause}; {fix}")
            return [(given, False)] * len(self._own)
        for at in (at for at, seen in enumerate(self._seen) if seen & POINT and seen & COMMA):
            first, later = sorted(int(np.argmax(flags[:, at] & bit)) for bit in (POINT, COMMA))
            raise columns.error(
                (later, at),
                f"{quoted(columns.text((later, at)))} and {quoted(columns.text((first, at)))} on "
                f"line {columns.grid.line(first)} have different decimal marks; use the same for "
                "both",
            )
        return [
            self._for_ambiguous(at) if own is None and seen & AMBIGUOUS else (own, False)
            for at, (own, seen) in enumerate(zip(self._own, self._seen, strict=True))
        ]

    def _for_ambiguous(self, at: int) -> tuple[str, bool]:
        """The mark of a column whose only marks are in ambiguous cells, such as 1.234 or 1,234."""
        separator, trained = self._columns.separator, self._request.trained
        then = None if trained is None else trained[at]
        if then and then.mark and not then.is_assumed and self._is_as_trained:
            is_alike = separator in (None, then.separator) or self._in_file
            if is_alike or then.mark == ("," if separator == ";" else self._usual(at)):
                return then.mark, False
        elif len(self._in_file) == 1:
            return next(iter(self._in_file)), False
        # A model must not get an assumption that its training file did not share.
        elif (separator == "," or then is None or then.is_assumed) and self._usual(at):
            return ".", separator != ","
        cell = (int(np.argmax(self._flags[:, at] & AMBIGUOUS)), at)
        fix = "use one decimal mark in the whole file" if len(self._in_file) > 1 else _GIVE_MARK
        raise self._columns.error(
            cell,
            f"{quoted(self._columns.text(cell))} may have decimals or thousands, and the other "
            f"cells do not show which; {fix}",
        )

    def _usual(self, at: int) -> str | None:
        """A point, unless a cell is like 1,234 or a point between thousands is likely."""
        rows, separator = (
            np.flatnonzero(self._flags[:, at] & AMBIGUOUS),
            self._columns.grid.separator,
        )
        # Beside 987, 1.234 may be a thousand and more. Among its like, it has three decimals.
        is_usual = separator == "," or (separator != ";" and len(rows) == len(self._flags))
        texts: Sequence[str] = self._columns.strings(rows, at).unique().to_pylist()
        has_commas = any("," in _respelled(each) for each in texts)
        return "." if is_usual and not has_commas and len(self._in_file) < 2 else None


def _check_as_trained(
    columns: Columns, at: int, now: Style, then: Style, decimal: str | None
) -> None:
    name = quoted(columns.name(at))
    if now.currency and then.currency and now.currency != then.currency:
        raise UsageError(
            f"the column {name} is in {now.currency}, but the model was trained on "
            f"{then.currency}; convert it"
        )
    if now.mark == "," and then.is_assumed and decimal is None:
        raise UsageError(
            f"the column {name} has decimal commas, but in training its cells such as 1.234 were "
            f"taken to have decimals; if they had, use {option_text('decimal', ',')} here, and "
            "otherwise train again with it"
        )
