"""Reads an .npz file as a table. An array with more axes is a column for each element of a row."""

import re
from collections.abc import Sequence
from io import BufferedReader
from itertools import chain
from zipfile import ZipFile

import numpy as np

from truestep.core.errors import UsageError, summarize
from truestep.training.data.archives import Archive, Entry
from truestep.training.data.arrays import side_by_side
from truestep.training.data.datasets import Dataset, Table
from truestep.training.data.labels import Labels, Typed, numeric_labels, text_labels
from truestep.training.data.limits import MAX_COLUMNS, check_limit
from truestep.training.data.names import find, key, listing, missing, option, shown, tidy
from truestep.training.data.numbers import Numbers, distinct, first_cell
from truestep.training.data.requests import Request, check_features

NAMES = "feature_names"  # scikit-learn's name for the names of a matrix's columns
_PART = re.compile(r"(?<![a-z])(train|test|val|valid|validation|dev)(?![a-z])", re.I)


def read_npz(file: BufferedReader, request: Request) -> Table:
    read = _unlabelled if request.label is None else _labelled
    try:
        with ZipFile(file) as zipped:
            return read(Archive(zipped), request)
    except (UsageError, MemoryError):
        raise
    except Exception as error:  # zipfile, its decompressors and NumPy share no narrower class
        raise UsageError(f"it is damaged ({summarize(error)})") from None


def _labelled(archive: Archive, request: Request) -> Dataset:
    others, (at,) = request.choose([each.name for each in archive.entries], "array")
    label, entries = archive.entries[at], [archive.entries[each] for each in others]
    if not label.shape or label.width != 1:
        raise UsageError(
            f"the array {shown(label.name)} has shape {label.shape}; it must hold one label for "
            "each row, so take the argmax of one-hot rows"
        )
    used = [each for each in entries if _holds_features(each, label)]
    names = list(chain(*_column_names(archive, used)))
    check_features(names, label.name)
    numbers = _finite(_numbers(archive, used, label), names)
    labels = _labels(archive, label, request)
    notes = list(labels.notes)
    if len(used) > 1 and any(each.width > 1 for each in used):
        notes.append(f"the features are the arrays {listing([each.name for each in used])}")
    if unused := {each.name for each in entries} - {each.name for each in used} - {NAMES}:
        notes.append(f"these arrays were left out: {listing(sorted(unused))}")
    return Dataset(tuple(names), tuple(notes), numbers, label.name, labels.classes, labels.targets)


def _holds_features(entry: Entry, label: Entry) -> bool:
    """Not a scalar, a list of names, or another part of a split, as x_test is beside y_train."""
    if not entry.shape or entry.name == NAMES:
        return False
    part, label_part = (_PART.search(each.name) for each in (entry, label))
    if part and label_part and part[0].lower() != label_part[0].lower():
        return False
    return entry.is_numeric or entry.shape[0] == label.shape[0]


def _unlabelled(archive: Archive, request: Request) -> Table:
    entries = [each for each in archive.entries if each.shape and each.name != NAMES]
    wanted = set(map(key, request.features))
    groups = zip(entries, _column_names(archive, entries), strict=True)
    used = {entry: names for entry, names in groups if not wanted.isdisjoint(map(key, names))}
    notes: tuple[str, ...] = ()
    if not used:
        matrices = [each for each in entries if len(each.shape) > 1 and each.width == len(wanted)]
        if len(matrices) != 1 or any(each.name == NAMES for each in archive.entries):
            raise missing(request.features[0], [each.name for each in entries], "array")
        used = {matrices[0]: list(request.features)}
        notes = (f"the columns of {shown(matrices[0].name)} were taken in their order",)
    picked = np.array(find(request.features, list(chain(*used.values()))))
    numbers = _numbers(archive, list(used), next(iter(used))).columns(picked)
    return Table(request.features, notes, _finite(numbers, request.features))


def _column_names(archive: Archive, entries: Sequence[Entry]) -> list[list[str]]:
    """Of each entry."""
    check_limit(sum(each.width for each in entries), MAX_COLUMNS, "columns")
    lists = [each for each in archive.entries if each.name == NAMES and each.shape]
    matrices = [each for each in entries if len(each.shape) > 1]
    given = {}
    if lists and matrices:
        widest = max(matrices, key=lambda each: each.width)
        if lists[0].shape[0] * lists[0].width != widest.width:
            raise UsageError(
                f"{NAMES!r} has shape {lists[0].shape}, but {shown(widest.name)} has "
                f"{widest.width} columns"
            )
        given[widest] = [tidy(each) for each in archive.texts(lists[0])]
    return [given.get(each) or _element_names(each) for each in entries]


def _element_names(entry: Entry) -> list[str]:
    if len(entry.shape) == 1:
        return [entry.name]
    return [f"{entry.name}[{at}]" for at in range(entry.width)]


def _numbers(archive: Archive, entries: Sequence[Entry], like: Entry) -> Numbers:
    if not like.shape[0]:
        raise UsageError(f"the array {shown(like.name)} has no rows")
    for entry in entries:
        name, fix = shown(entry.name), f"correct it, or use {option('ignore', entry.name)}"
        if entry.shape[0] != like.shape[0]:
            raise UsageError(
                f"the array {name} has {entry.shape[0]:,} rows, but {shown(like.name)} has "
                f"{like.shape[0]:,}; {fix}"
            )
        if not (entry.is_numeric or entry.dtype.hasobject):  # objects have their own message
            raise UsageError(f"the array {name} holds {entry.dtype}, not real numbers; {fix}")
    return side_by_side([archive.matrix(each) for each in entries])


def _finite(numbers: Numbers, names: Sequence[str]) -> Numbers:
    if cell := first_cell(~np.isfinite(numbers.doubles)):
        raise UsageError(
            f"{_place(names[cell[1]], cell[0])}: {numbers.doubles[cell]} is not a finite float64; "
            "fill it in or delete the row"
        )
    return numbers


def _labels(archive: Archive, label: Entry, request: Request) -> Labels:
    if label.dtype.kind in "bSU" and (label.dtype.kind, request.task) != ("b", "regression"):
        typed = Typed(*distinct(archive.texts(label)), lambda row: _place(label.name, row))
        return text_labels(label.name, typed, request.task)
    column = _finite(_numbers(archive, [label], label), [label.name])
    return numeric_labels(label.name, column, request.task)


def _place(name: str, row: int) -> str:
    return f"row index {row}, column {shown(name)}"
