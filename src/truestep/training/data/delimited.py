"""Reads a table of text, such as CSV or TSV: finds its separator and header, and checks its rows.

A column name that the caller knows tells the header from any titles above it.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from io import BufferedReader
from itertools import islice

import numpy as np

from truestep.core.errors import UsageError
from truestep.training.data.cells import Columns, read_numbers
from truestep.training.data.datasets import Dataset, Mask, Numbers, Style, Table
from truestep.training.data.grids import (
    LINE_END,
    Grid,
    TextRow,
    long_cells,
    read_rows,
    read_text,
    split,
)
from truestep.training.data.labels import (
    AS_CLASSES,
    AS_QUANTITIES,
    Labels,
    TextColumn,
    numeric_labels,
    text_labels,
)
from truestep.training.data.options import (
    MAX_ROW_BYTES,
    MAX_TITLE_ROWS,
    MISSING,
    ReadOptions,
    check_features,
    normalized,
    not_found,
    quoted,
    search_key,
)

_SEPARATORS = ",;\t| :"
_DECLARED = re.compile(r'"?sep=([\t -!#-~])"?[,;\t ]*[\r\n]', re.I)  # Excel's first line
_COMMENT = re.compile(r"# (?!of )")  # np.savetxt puts it before a header
_NUMERIC = re.compile(r"[-+−]?[.,]?\d[\d.,]*(e[-+]?\d+)?", re.I)
_HEAD_LINES = 5000
_DATA_ROWS = 15  # that the usual width is taken from

_NO_NAME = re.compile(r"(Unnamed: \d+(\.\d+)?)?")  # pandas writes it for a name that it lacked
_FRACTION = re.compile(r"[-+]?\d*[.,]\d+([eE][-+]?\d+)?")
_SUMMARY = re.compile(r"((grand|sub) ?)?totals?:?|sum|summe|gesamt", re.I)
_MEAN = re.compile("mean|average", re.I)  # in a short table, it may well be a class


@dataclass(frozen=True)
class _Header:
    separator: str
    names: list[str]
    line: int
    body: tuple[int, int]  # the offset and the line of what follows
    notes: tuple[str, ...]


@dataclass(frozen=True)
class _Guess:
    """The likeliest header under one separator."""

    separator: str
    rows: list[TextRow]
    row: int
    has_name: bool
    score: tuple[int, ...]


def _find_header(text: bytes, options: ReadOptions) -> _Header:
    head = _head(text)
    lines = [each.decode(errors="ignore") for each in head]  # the last may be cut
    declared = _DECLARED.match(lines[0]) if lines else None
    comments = {at + 1 for at, line in enumerate(lines) if _COMMENT.match(line)}
    lines = [line[2:] if at + 1 in comments else line for at, line in enumerate(lines)]
    guesses, refusals = [], []
    for separator in declared[1] if declared else _SEPARATORS:
        filled = (x for x in _head_rows(lines, separator, int(bool(declared))) if any(x.cells))
        try:
            with long_cells():
                rows = list(islice(filled, MAX_TITLE_ROWS + 1 + _DATA_ROWS))
        except UsageError as error:  # past a limit, perhaps under this separator alone
            refusals.append(error)
            continue
        if not rows:
            is_whole = sum(map(len, head)) == len(text)
            raise UsageError("it is empty" if is_whole else "its first lines are blank")
        guesses.append(_guess(separator, rows, options, comments))
    if refusals and not any(each.has_name for each in guesses):
        raise refusals[0]
    best = max(guesses, key=lambda guess: guess.score)
    _check_header(best, options)
    line, last_line, cells = best.rows[best.row]
    return _Header(
        best.separator,
        [normalized(each) for each in cells[: _width(cells)]],
        line,
        (sum(map(len, head[:last_line])), last_line + 1),
        (f"the header is on line {line}; the text above it was skipped",) if best.row else (),
    )


def _which_are_numbers(cells: Sequence[str]) -> list[bool]:
    """Which cells look like numbers. That tells a row of data from other lines."""
    return [_NUMERIC.fullmatch(each) is not None for each in cells[: _width(cells)]]


def _head(text: bytes) -> list[bytes]:
    ends = islice(re.compile(rb"\r\n?|\n").finditer(text, 0, 2 * MAX_ROW_BYTES), _HEAD_LINES, None)
    return text[: next((each.end() for each in ends), 2 * MAX_ROW_BYTES)].splitlines(keepends=True)


def _head_rows(lines: list[str], separator: str, at: int) -> Iterator[TextRow]:
    """The rows from index `at`. A quote that a title never closes ends with its line."""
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


def _guess(separator: str, rows: list[TextRow], options: ReadOptions, comments: set[int]) -> _Guess:
    """The first row with the name, among rows as wide as the data. Failing that, any with it."""
    is_comment = [row.line in comments for row in rows]
    data = [row.cells for row in rows if row.line not in comments] or [x.cells for x in rows]
    usual, count = (_usual_width(list(map(size, data))) for size in (_width, len))
    # A header is wider than the data where the last columns are empty.
    widths = [min(_width(x), usual) if len(x) == count else _width(x) for *_, x in rows]
    order = sorted(range(len(rows)), key=lambda x: (widths[x] != usual, -widths[x], is_comment[x]))
    named = next((row for row in order if _has_name(rows, row, options.known_name)), None)
    row, has_name = order[0] if named is None else named, named is not None
    is_wide_enough = usual > 1 or (has_name and len(options.features) == 1)
    is_padding = separator == " " and any(x.endswith(tuple(_SEPARATORS)) for x in rows[row].cells)
    fits = widths[row] == usual and is_wide_enough and not is_padding
    is_wordy = fits and rows[row].cells[usual - 1][:1].isalpha()
    # Without the name, the other terms pick the header that the message lists.
    score = (fits and has_name, is_wordy, has_name, fits, has_name * usual, widths.count(usual))
    return _Guess(separator, rows, row, has_name, score)


def _usual_width(sizes: list[int]) -> int:
    """The commonest size among the last rows, which are past any title."""
    count = min(_DATA_ROWS, (len(sizes) + 1) // 2)
    return Counter(sizes[::-1][:count]).most_common(1)[0][0]


def _has_name(rows: list[TextRow], row: int, name: str) -> bool:
    if row > MAX_TITLE_ROWS:
        return False
    # A search of the whole line spares most rows the work on each cell.
    cells, words = rows[row].cells, re.findall(r"[^\W_]+", search_key(name))
    line = search_key(",".join(cells))
    return all(each in line for each in words) and search_key(name) in map(search_key, cells)


def _check_header(guess: _Guess, options: ReadOptions) -> None:
    """Refuses a header that is not there, and one whose choice would drop rows of data."""
    rows, row, name = guess.rows, guess.row, options.known_name
    names, line = [normalized(each) for each in rows[row].cells], rows[row].line
    if not (guess.has_name and options.features) and _is_data(guess, names):
        raise UsageError(f"line {line} holds data, not names; add a header above it")
    if not guess.has_name:
        raise not_found(name, names)
    below = _which_are_numbers(rows[row + 1].cells) if row + 1 < len(rows) else []
    for above in rows[: row if any(below) else 0]:
        if _which_are_numbers(above.cells) == below:
            raise UsageError(
                f"line {above.line} holds data, but the header with {quoted(name)} is on "
                f"line {line}; move the header to the top"
            )


def _is_data(guess: _Guess, names: list[str]) -> bool:
    """Numbers can be names: pandas counts from 0, and a spectrum has its wavelengths."""
    named = [each for each in names if each]
    is_number = _which_are_numbers(named)
    is_counted = any(named == [str(at + first) for at in range(len(named))] for first in (0, 1))
    if is_counted or sum(is_number) < max(1, len(named) - 1):
        return False
    if all(is_number):
        return True
    # One word among numbers is a label if it comes again, and otherwise the label's name.
    word, below = named[is_number.index(False)], range(guess.row + 1, len(guess.rows))
    return any(_has_name(guess.rows, row, word) for row in below)


def read_delimited(file: BufferedReader, options: ReadOptions) -> Table:
    names, body, notes = _read_rows(file, options)
    features, label = options.choose(names)
    _check_widths(body, len(names), is_last_read=len(names) - 1 in features + label)
    _check_last_row(body)
    if not label:
        numbers, styles = read_numbers(Columns(body, names, np.array(features)), options)
        return Table(options.features, notes, numbers, _styles=styles)
    notes += _unnamed_notes(body, names, [at for at in features if not _is_name(names[at])])
    features = [at for at in features if _is_name(names[at])]
    feature_names, label_name = tuple(names[at] for at in features), names[label[0]]
    check_features(feature_names, label_name)
    numbers, styles, labels = _labelled(body, names, features, label[0], options)
    notes += labels.notes
    return Dataset(
        feature_names, notes, numbers, label_name, labels.classes, labels.targets, _styles=styles
    )


def _read_rows(
    file: BufferedReader, options: ReadOptions
) -> tuple[list[str], Grid, tuple[str, ...]]:
    """The header's names, the rows of data, and notes."""
    text, notes = read_text(file, options.encoding)
    header = _find_header(text, options)
    grid, width = split(text, header.separator, *header.body), len(header.names)
    _check_quotes(grid, width)
    is_comment = _comments(grid, width)
    is_data = (grid.widths > 0) & ~is_comment
    if not is_data.any():
        raise UsageError(f"it has no rows below the header on line {header.line}")
    if options.label is None:
        _check_gaps(grid, is_data, width)
    notes += header.notes
    if is_comment.any():
        notes += (f"comments were skipped, the first on line {grid.lines[is_comment][0]}",)
    return header.names, grid.take(is_data), notes


def _labelled(
    body: Grid, names: list[str], features: list[int], label: int, options: ReadOptions
) -> tuple[Numbers, tuple[Style, ...], Labels]:
    count, column = len(features), Columns(body, names, np.array([label]))
    is_number = column.are_numbers()[:, 0]
    if not (is_number.all() or options.task == "regression"):
        columns = Columns(body, names, np.array(features), range(count))
        return *read_numbers(columns, options), _text_labels(column, is_number, options)
    # Together, so that the features can show the labels' decimal mark.
    columns = Columns(body, names, np.array([*features, label]), range(count))
    both, styles = read_numbers(columns, options)
    values = both.columns(slice(count, None))
    labels = numeric_labels(names[label], values, options.task, lambda: _text_column(column))
    return both.columns(slice(count)), styles[:count], labels


def _text_column(column: Columns) -> TextColumn:
    return TextColumn(*column.spellings(0), lambda row: column.place((row, 0)))


def _text_labels(column: Columns, is_number: Mask, options: ReadOptions) -> Labels:
    if options.task is None and is_number.any():
        is_rare = is_number if 2 * is_number.sum() < len(is_number) else ~is_number
        row = int(np.argmax(is_rare))
        text, other = column.text((row, 0)), column.text((int(np.argmin(is_rare)), 0))
        if text and not MISSING.fullmatch(text):  # these have their own messages
            raise column.error(
                (row, 0),
                f"the labels mix numbers and text, as in {quoted(text)} and {quoted(other)}; "
                f"correct it, or use {AS_CLASSES} or {AS_QUANTITIES}",
            )
    return text_labels(column.name(0), _text_column(column), options.task)


def _check_quotes(grid: Grid, width: int) -> None:
    """A cell may span lines, but not two that each look like a row of data."""
    for row in np.flatnonzero(grid.last_lines > grid.lines).tolist():
        lines = LINE_END.split(grid.separator.join(grid.row(row)))
        rows = ([x.strip(' "') for x in line.split(grid.separator)] for line in lines)
        looks = Counter((len(cells), *_which_are_numbers(cells)) for cells in rows)
        if any(count > 1 and size >= width and any(x) for (size, *x), count in looks.items()):
            raise UsageError(
                f"line {grid.lines[row]}, a stray quote has taken in the next rows, up to line "
                f"{grid.last_lines[row]}; delete the quote, or close it on its own line"
            )


def _comments(grid: Grid, width: int) -> Mask:
    """A line that starts with # is a comment, unless it could be a row."""
    rows = np.flatnonzero((grid.widths != width) & (grid.widths > 0))
    rows = rows[grid.lines[rows] == grid.last_lines[rows]]
    is_comment = np.zeros(len(grid), bool)
    is_comment[rows] = [
        first.startswith("# ") or first == "#" or (first.startswith("#") and count == 1)
        for first, count in zip(grid.cells(rows, 0), grid.widths[rows].tolist(), strict=True)
    ]
    return is_comment


def _check_gaps(grid: Grid, is_data: Mask, width: int) -> None:
    """To skip a row among the data would put each later prediction beside the wrong row."""
    is_row = grid.counts >= np.where(grid.widths == 0, min(width, 2), max(width, 2))
    is_row &= grid.separator != " "  # spaces mark no empty cell
    is_gap = (is_row & ~is_data)[: np.flatnonzero(is_data)[-1]]
    if is_gap.any():
        raise UsageError(
            f"line {grid.lines[np.argmax(is_gap)]} is a row with no values, so it can get no "
            "prediction; fill it in or delete it"
        )


def _check_widths(body: Grid, width: int, is_last_read: bool) -> None:
    is_wrong = (body.counts < width) | (body.widths > width)
    if not is_last_read:  # an empty cell at the end would hide a shift of the others
        is_wrong |= body.counts != np.bincount(body.counts).argmax()
    if not is_wrong.any():
        return
    row = int(np.argmax(is_wrong))
    count = int(body.counts[row])
    fix = f"put quotes around a cell that holds {body.separator!r}, or name every column"
    if count < width:
        fix = "complete the row or delete it"
    raise UsageError(
        f"line {body.line(row)} has {count} cell{'s' * (count != 1)}, "
        f"but the header has {width}; {fix}"
    )


def _is_name(name: str) -> bool:
    return not _NO_NAME.fullmatch(name)


def _unnamed_notes(body: Grid, names: list[str], unnamed: list[int]) -> tuple[str, ...]:
    """A column with no name must be empty, or else an index of rows at the left."""
    first_named = next((at for at, name in enumerate(names) if _is_name(name)), 0)
    notes = []
    for at in unnamed:
        cells = body.cells(slice(None), at)
        if not any(cells):
            continue
        if at > first_named or any(map(_FRACTION.fullmatch, cells)):
            row = next(row for row, cell in enumerate(cells) if cell)
            raise UsageError(
                f"column {at + 1} has no name, but holds {quoted(cells[row])} on line "
                f"{body.line(row, at)}; name it in the header"
            )
        notes.append(f"column {at + 1} has no name, and was left out as an index of the rows")
    return tuple(notes)


def _check_last_row(body: Grid) -> None:
    """A row of totals would pass for data if its word were in a column of text."""
    last = len(body) - 1
    for at, cell in enumerate(body.row(last)):
        is_summary = _SUMMARY.fullmatch(cell) or (last > 20 and _MEAN.fullmatch(cell))
        if last and is_summary and body.cells(slice(None), at).count(cell) == 1:
            raise UsageError(
                f"line {body.line(last)} is marked {quoted(cell)}, so it seems to sum up the "
                "rows above; delete it"
            )
