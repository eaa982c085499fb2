"""Finds the separator and the header. A name that the caller knows tells the header from titles."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from truestep.core.errors import UsageError
from truestep.training.data.grids import Row, long_cells, read_rows
from truestep.training.data.limits import MAX_ROW_BYTES, MAX_TITLE_ROWS
from truestep.training.data.names import key, missing, shown, tidy
from truestep.training.data.requests import Request

SEPARATORS = ",;\t| :"
_DECLARED = re.compile(r'"?sep=([\t -!#-~])"?[,;\t ]*[\r\n]', re.I)  # Excel's first line
_COMMENT = re.compile(r"# (?!of )")  # np.savetxt puts it before a header
_NUMERIC = re.compile(r"[-+−]?[.,]?\d[\d.,]*(e[-+]?\d+)?", re.I)
_HEAD_LINES = 5000
_DATA_ROWS = 15  # that the usual width is taken from


@dataclass(frozen=True)
class Header:
    separator: str
    names: list[str]
    line: int
    body: tuple[int, int]  # the offset and the line of what follows
    notes: tuple[str, ...]


@dataclass(frozen=True)
class _Guess:
    """The likeliest header under one separator."""

    separator: str
    rows: list[Row]
    row: int
    has_name: bool
    score: tuple[int, ...]


def find_header(text: bytes, request: Request) -> Header:
    head = _head(text)
    lines = [each.decode(errors="ignore") for each in head]  # the last may be cut
    declared = _DECLARED.match(lines[0]) if lines else None
    comments = {at + 1 for at, line in enumerate(lines) if _COMMENT.match(line)}
    lines = [line[2:] if at + 1 in comments else line for at, line in enumerate(lines)]
    guesses, refusals = [], []
    for separator in declared[1] if declared else SEPARATORS:
        filled = (x for x in _rows(lines, separator, int(bool(declared))) if any(x.cells))
        try:
            with long_cells():
                rows = list(islice(filled, MAX_TITLE_ROWS + 1 + _DATA_ROWS))
        except UsageError as error:  # past a limit, perhaps under this separator alone
            refusals.append(error)
            continue
        if not rows:
            is_whole = sum(map(len, head)) == len(text)
            raise UsageError("it is empty" if is_whole else "its first lines are blank")
        guesses.append(_guess(separator, rows, request, comments))
    if refusals and not any(each.has_name for each in guesses):
        raise refusals[0]
    best = max(guesses, key=lambda guess: guess.score)
    _check(best, request)
    line, last_line, cells = best.rows[best.row]
    return Header(
        best.separator,
        [tidy(each) for each in cells[: _width(cells)]],
        line,
        (sum(map(len, head[:last_line])), last_line + 1),
        (f"the header is on line {line}; the text above it was skipped",) if best.row else (),
    )


def which_are_numbers(cells: Sequence[str]) -> list[bool]:
    """By their look, to tell a row of data from other lines."""
    return [_NUMERIC.fullmatch(each) is not None for each in cells[: _width(cells)]]


def _head(text: bytes) -> list[bytes]:
    ends = islice(re.compile(rb"\r\n?|\n").finditer(text, 0, 2 * MAX_ROW_BYTES), _HEAD_LINES, None)
    return text[: next((each.end() for each in ends), 2 * MAX_ROW_BYTES)].splitlines(keepends=True)


def _rows(lines: list[str], separator: str, at: int) -> Iterator[Row]:
    """From the index `at`. A title may open a quote and never close it, so it ends at its line."""
    while at < len(lines):
        rest = map(lines.__getitem__, range(at, len(lines)))
        try:
            row = next(read_rows(rest, separator, at + 1, strict=True))
        except csv.Error:
            row = next(read_rows([lines[at]], separator, at + 1))
        yield row._replace(cells=[each.strip() for each in row.cells])
        at = row.last_line


def _width(cells: Sequence[str]) -> int:
    return next((at for at in range(len(cells), 0, -1) if cells[at - 1]), 0)


def _guess(separator: str, rows: list[Row], request: Request, comments: set[int]) -> _Guess:
    """The first row with the name, among rows as wide as the data. Failing that, any with it."""
    is_comment = [row.line in comments for row in rows]
    data = [row.cells for row in rows if row.line not in comments] or [x.cells for x in rows]
    usual, count = (_usual(list(map(size, data))) for size in (_width, len))
    # A header is wider than the data where the last columns are empty.
    widths = [min(_width(x), usual) if len(x) == count else _width(x) for *_, x in rows]
    order = sorted(range(len(rows)), key=lambda x: (widths[x] != usual, -widths[x], is_comment[x]))
    named = next((row for row in order if _has_name(rows, row, request.known_name)), None)
    row, has_name = order[0] if named is None else named, named is not None
    is_wide_enough = usual > 1 or (has_name and len(request.features) == 1)
    is_padding = separator == " " and any(x.endswith(tuple(SEPARATORS)) for x in rows[row].cells)
    fits = widths[row] == usual and is_wide_enough and not is_padding
    is_wordy = fits and rows[row].cells[usual - 1][:1].isalpha()
    # Without the name, the other terms pick the header that the message lists.
    score = (fits and has_name, is_wordy, has_name, fits, has_name * usual, widths.count(usual))
    return _Guess(separator, rows, row, has_name, score)


def _usual(sizes: list[int]) -> int:
    """Among the last rows, which are past any title."""
    count = min(_DATA_ROWS, (len(sizes) + 1) // 2)
    return Counter(sizes[::-1][:count]).most_common(1)[0][0]


def _has_name(rows: list[Row], row: int, name: str) -> bool:
    if row > MAX_TITLE_ROWS:
        return False
    # A search of the whole line spares most rows the work on each cell.
    cells, words = rows[row].cells, re.findall(r"[^\W_]+", key(name))
    line = key(",".join(cells))
    return all(each in line for each in words) and key(name) in map(key, cells)


def _check(guess: _Guess, request: Request) -> None:
    """Refuses a header that is not there, and one whose choice would drop rows of data."""
    rows, row, name = guess.rows, guess.row, request.known_name
    names, line = [tidy(each) for each in rows[row].cells], rows[row].line
    if not (guess.has_name and request.features) and _is_data(guess, names):
        raise UsageError(f"line {line} holds data, not names; add a header above it")
    if not guess.has_name:
        raise missing(name, names)
    below = which_are_numbers(rows[row + 1].cells) if row + 1 < len(rows) else []
    for above in rows[: row if any(below) else 0]:
        if which_are_numbers(above.cells) == below:
            raise UsageError(
                f"line {above.line} holds data, but the header with {shown(name)} is on "
                f"line {line}; move the header to the top"
            )


def _is_data(guess: _Guess, names: list[str]) -> bool:
    """Numbers can be names: pandas counts from 0, and a spectrum has its wavelengths."""
    named = [each for each in names if each]
    is_number = which_are_numbers(named)
    is_counted = any(named == [str(at + first) for at in range(len(named))] for first in (0, 1))
    if is_counted or sum(is_number) < max(1, len(named) - 1):
        return False
    if all(is_number):
        return True
    # One word among numbers is a label if it comes again, and otherwise the label's name.
    word, below = named[is_number.index(False)], range(guess.row + 1, len(guess.rows))
    return any(_has_name(guess.rows, row, word) for row in below)
