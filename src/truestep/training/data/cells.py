"""Reads columns of text as numbers. Each column has one decimal mark, which its cells show."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from truestep.core.errors import UsageError
from truestep.training.data.columns import Columns
from truestep.training.data.datasets import Style
from truestep.training.data.names import option, shown
from truestep.training.data.numbers import Indices, Mask, Numbers, blocks, distinct, first_cell
from truestep.training.data.requests import MARKS, Request
from truestep.training.data.spellings import (
    AMBIGUOUS,
    BAD,
    COMMA,
    EXACT,
    POINT,
    Doubles,
    Flags,
    currency,
    is_truth,
    parse,
    plain,
    respelled,
)

_GIVE_MARK = f"use {option('decimal', '.')} or {option('decimal', ',')}"


def read_numbers(columns: Columns, request: Request) -> tuple[Numbers, tuple[Style, ...]]:
    shape = (len(columns.grid), len(columns.picked))
    doubles, flags = np.empty(shape), np.empty(shape, np.uint8)
    reader, across = _Reader(columns), np.arange(shape[1])
    for block in blocks(*shape):
        down = np.arange(*block.indices(shape[0]))
        doubles[block], flags[block] = reader.read(down[:, None], across, ".")
        if cell := first_cell(flags[block] & BAD, block.start):
            raise columns.not_a_number(cell)
        if cell := first_cell(np.isinf(doubles[block]), block.start):
            raise columns.error(cell, f"{shown(columns.text(cell))} is past the range of float64")
    styles = tuple(
        Style(columns.separator, *mark, reader.currencies.get(at))
        for at, mark in enumerate(_Marks(columns, flags, request).settle())
    )
    for at, (now, then) in enumerate(zip(styles, request.trained or (), strict=False)):
        _check_as_trained(columns, at, now, then, request.decimal)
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
        self._has_truths = [is_truth(each) for each in columns.texts(0, slice(None))]
        self.currencies: dict[int, str] = {}

    def read(self, rows: Indices, across: Indices, first_mark: str) -> tuple[Doubles, Flags]:
        """`rows` and `across` broadcast."""
        cells, shape = self._columns.strings(rows, across), np.broadcast(rows, across).shape
        doubles, flags = parse(cells, first_mark)
        if len(rare := np.flatnonzero(flags & BAD)):
            places = np.broadcast_to(across, shape).flat[rare].tolist()
            pairs, codes = distinct(list(zip(cells.take(rare).to_pylist(), places, strict=True)))
            texts = [respelled(text) if self._suits(text, at) else "" for text, at in pairs]
            values, found = parse(pa.array(texts, pa.string()), first_mark)
            doubles[rare], flags[rare] = values[codes], found[codes]
        return doubles.reshape(shape), flags.reshape(shape)

    def _suits(self, text: str, across: int) -> bool:
        """True is a number only in a column that starts so, and a column has one currency."""
        symbol = currency(text)
        if symbol is not None:
            return self.currencies.setdefault(across, symbol) == symbol
        return self._has_truths[across] or not is_truth(text)


def _plain_texts(columns: Columns, has_comma: Mask, rows: Indices, across: Indices) -> list[str]:
    cells = zip(columns.texts(rows, across), has_comma[across].tolist(), strict=True)
    return [plain(text, "," if is_comma else ".") for text, is_comma in cells]


class _Marks:
    """Chooses the decimal mark of each column."""

    def __init__(self, columns: Columns, flags: Flags, request: Request) -> None:
        self._columns, self._flags, self._request = columns, flags, request
        self._seen: list[int] = np.bitwise_or.reduce(flags, axis=0).tolist()
        self._own = ["." if x & POINT else "," if x & COMMA else None for x in self._seen]
        self._in_file = set(filter(None, self._own))
        pairs = zip(self._own, request.trained or (), strict=False)
        self._is_as_trained = all(own == x.mark for own, x in pairs if own and x.mark)

    def settle(self) -> list[tuple[str | None, bool]]:
        """Each mark, or None for a column that has none, and whether it is only assumed."""
        columns, flags = self._columns, self._flags
        if (given := self._request.decimal) is not None:
            if cell := first_cell(flags & (COMMA if given == "." else POINT)):
                cause = f"{shown(columns.text(cell))} does not have a decimal {MARKS[given]}"
                fix = f"correct it, or drop {option('decimal', given)}"
                raise columns.error(cell, f"{cause}; {fix}")
            return [(given, False)] * len(self._own)
        for at in (at for at, seen in enumerate(self._seen) if seen & POINT and seen & COMMA):
            first, later = sorted(int(np.argmax(flags[:, at] & bit)) for bit in (POINT, COMMA))
            raise columns.error(
                (later, at),
                f"{shown(columns.text((later, at)))} and {shown(columns.text((first, at)))} on "
                f"line {columns.grid.line(first)} have different decimal marks; use the same for "
                "both",
            )
        return [
            self._open(at) if own is None and seen & AMBIGUOUS else (own, False)
            for at, (own, seen) in enumerate(zip(self._own, self._seen, strict=True))
        ]

    def _open(self, at: int) -> tuple[str, bool]:
        """For a column in which only cells such as 1.234 and 1,234 have a mark."""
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
            f"{shown(self._columns.text(cell))} may have decimals or thousands, and the other "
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
        has_commas = any("," in respelled(each) for each in texts)
        return "." if is_usual and not has_commas and len(self._in_file) < 2 else None


def _check_as_trained(
    columns: Columns, at: int, now: Style, then: Style, decimal: str | None
) -> None:
    name = shown(columns.name(at))
    if now.currency and then.currency and now.currency != then.currency:
        raise UsageError(
            f"the column {name} is in {now.currency}, but the model was trained on "
            f"{then.currency}; convert it"
        )
    if now.mark == "," and then.is_assumed and decimal is None:
        raise UsageError(
            f"the column {name} has decimal commas, but in training its cells such as 1.234 were "
            f"taken to have decimals; if they had, use {option('decimal', ',')} here, and "
            "otherwise train again with it"
        )
