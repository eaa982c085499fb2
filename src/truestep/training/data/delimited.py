"""Reads a table of text: CSV, TSV and their kin."""

import re
from collections import Counter
from io import BufferedReader

import numpy as np

from truestep.core.errors import UsageError
from truestep.training.data.cells import read_numbers
from truestep.training.data.columns import Columns
from truestep.training.data.datasets import Dataset, Style, Table
from truestep.training.data.decoding import read_text
from truestep.training.data.grids import LINE_END, Grid, split
from truestep.training.data.headers import find_header, which_are_numbers
from truestep.training.data.labels import (
    AS_CLASSES,
    AS_QUANTITIES,
    Labels,
    Typed,
    numeric_labels,
    text_labels,
)
from truestep.training.data.names import MISSING, shown
from truestep.training.data.numbers import Mask, Numbers
from truestep.training.data.requests import Request, check_features

_NO_NAME = re.compile(r"(Unnamed: \d+(\.\d+)?)?")  # pandas writes it for a name that it lacked
_FRACTION = re.compile(r"[-+]?\d*[.,]\d+([eE][-+]?\d+)?")
_SUMMARY = re.compile(r"((grand|sub) ?)?totals?:?|sum|summe|gesamt", re.I)
_MEAN = re.compile("mean|average", re.I)  # in a short table, it may well be a class


def read_delimited(file: BufferedReader, request: Request) -> Table:
    names, body, notes = _read_rows(file, request)
    features, label = request.choose(names)
    _check_widths(body, len(names), is_last_read=len(names) - 1 in features + label)
    _check_last_row(body)
    if not label:
        numbers, styles = read_numbers(Columns(body, names, np.array(features)), request)
        return Table(request.features, notes, numbers, _styles=styles)
    notes += _unnamed_notes(body, names, [at for at in features if not _is_name(names[at])])
    features = [at for at in features if _is_name(names[at])]
    feature_names, label_name = tuple(names[at] for at in features), names[label[0]]
    check_features(feature_names, label_name)
    numbers, styles, labels = _labelled(body, names, features, label[0], request)
    notes += labels.notes
    return Dataset(
        feature_names, notes, numbers, label_name, labels.classes, labels.targets, _styles=styles
    )


def _read_rows(file: BufferedReader, request: Request) -> tuple[list[str], Grid, tuple[str, ...]]:
    """The header's names, the rows of data, and notes."""
    text, notes = read_text(file, request.encoding)
    header = find_header(text, request)
    grid, width = split(text, header.separator, *header.body), len(header.names)
    _check_quotes(grid, width)
    is_comment = _comments(grid, width)
    is_data = (grid.widths > 0) & ~is_comment
    if not is_data.any():
        raise UsageError(f"it has no rows below the header on line {header.line}")
    if request.label is None:
        _check_gaps(grid, is_data, width)
    notes += header.notes
    if is_comment.any():
        notes += (f"comments were skipped, the first on line {grid.lines[is_comment][0]}",)
    return header.names, grid.take(is_data), notes


def _labelled(
    body: Grid, names: list[str], features: list[int], label: int, request: Request
) -> tuple[Numbers, tuple[Style, ...], Labels]:
    count, column = len(features), Columns(body, names, np.array([label]))
    is_number = column.are_numbers()[:, 0]
    if not (is_number.all() or request.task == "regression"):
        columns = Columns(body, names, np.array(features), range(count))
        return *read_numbers(columns, request), _text_labels(column, is_number, request)
    # Together, so that the features can show the labels' decimal mark.
    columns = Columns(body, names, np.array([*features, label]), range(count))
    both, styles = read_numbers(columns, request)
    values = both.columns(slice(count, None))
    labels = numeric_labels(names[label], values, request.task, lambda: _typed(column))
    return both.columns(slice(count)), styles[:count], labels


def _typed(column: Columns) -> Typed:
    return Typed(*column.spellings(0), lambda row: column.place((row, 0)))


def _text_labels(column: Columns, is_number: Mask, request: Request) -> Labels:
    if request.task is None and is_number.any():
        is_rare = is_number if 2 * is_number.sum() < len(is_number) else ~is_number
        row = int(np.argmax(is_rare))
        text, other = column.text((row, 0)), column.text((int(np.argmin(is_rare)), 0))
        if text and not MISSING.fullmatch(text):  # these have their own messages
            raise column.error(
                (row, 0),
                f"the labels mix numbers and text, as in {shown(text)} and {shown(other)}; "
                f"correct it, or use {AS_CLASSES} or {AS_QUANTITIES}",
            )
    return text_labels(column.name(0), _typed(column), request.task)


def _check_quotes(grid: Grid, width: int) -> None:
    """A cell may span lines, but not two that each look like a row of data."""
    for row in np.flatnonzero(grid.last_lines > grid.lines).tolist():
        lines = LINE_END.split(grid.separator.join(grid.row(row)))
        rows = ([x.strip(' "') for x in line.split(grid.separator)] for line in lines)
        looks = Counter((len(cells), *which_are_numbers(cells)) for cells in rows)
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
                f"column {at + 1} has no name, but holds {shown(cells[row])} on line "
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
                f"line {body.line(last)} is marked {shown(cell)}, so it seems to sum up the "
                "rows above; delete it"
            )
