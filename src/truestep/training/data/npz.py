"""Reads an .npz file as a table. An array with more axes is a column for each element of a row.

Nothing is unpickled, and sizes are checked before any array is read.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from io import BufferedReader
from itertools import chain
from typing import Any
from zipfile import ZipFile, ZipInfo

import numpy as np
from numpy.lib import format as npy

from truestep.core.errors import UsageError, summarize
from truestep.training.data.datasets import (
    Array,
    Dataset,
    Numbers,
    Table,
    distinct,
    first_cell,
    side_by_side,
)
from truestep.training.data.labels import Labels, TextColumn, numeric_labels, text_labels
from truestep.training.data.options import (
    MAX_BYTES,
    MAX_CELLS,
    MAX_COLUMNS,
    ReadOptions,
    check_features,
    check_limit,
    find_columns,
    normalized,
    not_found,
    option_text,
    quoted,
    quoted_list,
    search_key,
)

_FEATURE_NAMES = "feature_names"  # scikit-learn's name for the names of a matrix's columns
_PART = re.compile(r"(?<![a-z])(train|test|val|valid|validation|dev)(?![a-z])", re.I)


@dataclass(frozen=True, eq=False)
class _StoredArray:
    """An array, or one field of an array of records, that is not yet read."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    member: ZipInfo
    field: int | None = None

    @property
    def width(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def is_numeric(self) -> bool:
        return self.dtype.kind in "biuf"


class _Archive:
    def __init__(self, zipped: ZipFile) -> None:
        self._zipped, self._loaded = zipped, dict[str, Array]()
        members = [each for each in zipped.infolist() if each.filename.endswith(".npy")]
        if not members:
            raise UsageError("it is a zip file or a workbook, with no arrays; save it as CSV")
        check_limit(len(members), MAX_COLUMNS, "arrays")
        check_limit(sum(each.file_size for each in members), MAX_BYTES, "bytes, unpacked")
        self.entries = [entry for each in members for entry in self._describe(each)]
        check_limit(sum(math.prod(each.shape) for each in self.entries), MAX_CELLS, "cells")

    def _describe(self, member: ZipInfo) -> Iterator[_StoredArray]:
        name = normalized(member.filename.removesuffix(".npy"))
        with self._zipped.open(member) as file:
            version, _ = npy.read_magic(file)
            read_header = npy.read_array_header_1_0 if version == 1 else npy.read_array_header_2_0
            shape, _, dtype = read_header(file)
        size = 0 if dtype.hasobject else math.prod(shape) * dtype.itemsize
        if min(shape, default=0) < 0 or size > member.file_size:
            raise UsageError(f"the array {quoted(name)} is damaged: it is too short for {shape}")
        if dtype.names is None:
            yield _StoredArray(name, shape, dtype, member)
        for at, field in enumerate(dtype.names or ()):
            # Version 3 is version 2 with its header in UTF-8.
            name = normalized(field.encode("latin-1").decode() if version == 3 else field)
            yield _StoredArray(name, shape + dtype[at].shape, dtype[at].base, member, at)

    def matrix(self, entry: _StoredArray) -> Array:
        if entry.dtype.hasobject:
            raise UsageError(
                f"the array {quoted(entry.name)} holds pickled objects, which are never loaded; "
                "save it after .astype(float) or .astype(str)"
            )
        if entry.member.filename not in self._loaded:
            with self._zipped.open(entry.member) as file:
                self._loaded[entry.member.filename] = npy.read_array(file, allow_pickle=False)
        array = self._loaded[entry.member.filename]
        if entry.field is not None and array.dtype.names:
            array = array[array.dtype.names[entry.field]]
        return array.reshape(entry.shape[0], entry.width)

    def texts(self, entry: _StoredArray) -> list[str]:
        items = self.matrix(entry).ravel().tolist()
        return [each.decode() if isinstance(each, bytes) else str(each) for each in items]


def read_npz(file: BufferedReader, options: ReadOptions) -> Table:
    read = _unlabelled if options.label is None else _labelled
    try:
        with ZipFile(file) as zipped:
            return read(_Archive(zipped), options)
    except (UsageError, MemoryError):
        raise
    except Exception as error:  # zipfile, its decompressors and NumPy share no narrower class
        raise UsageError(f"it is damaged ({summarize(error)})") from None


def _labelled(archive: _Archive, options: ReadOptions) -> Dataset:
    others, (at,) = options.choose([each.name for each in archive.entries], "array")
    label, entries = archive.entries[at], [archive.entries[each] for each in others]
    if not label.shape or label.width != 1:
        raise UsageError(
            f"the array {quoted(label.name)} has shape {label.shape}; it must hold one label for "
            "each row, so take the argmax of one-hot rows"
        )
    used = [each for each in entries if _holds_features(each, label)]
    names = list(chain(*_column_names(archive, used)))
    check_features(names, label.name)
    numbers = _finite(_numbers(archive, used, label), names)
    labels = _labels(archive, label, options)
    notes = list(labels.notes)
    if len(used) > 1 and any(each.width > 1 for each in used):
        notes.append(f"the features are the arrays {quoted_list([each.name for each in used])}")
    if unused := {each.name for each in entries} - {each.name for each in used} - {_FEATURE_NAMES}:
        notes.append(f"these arrays were left out: {quoted_list(sorted(unused))}")
    return Dataset(tuple(names), tuple(notes), numbers, label.name, labels.classes, labels.targets)


def _holds_features(entry: _StoredArray, label: _StoredArray) -> bool:
    """False for a scalar, a list of names, or another split's array, as x_test beside y_train."""
    if not entry.shape or entry.name == _FEATURE_NAMES:
        return False
    part, label_part = (_PART.search(each.name) for each in (entry, label))
    if part and label_part and part[0].lower() != label_part[0].lower():
        return False
    return entry.is_numeric or entry.shape[0] == label.shape[0]


def _unlabelled(archive: _Archive, options: ReadOptions) -> Table:
    entries = [each for each in archive.entries if each.shape and each.name != _FEATURE_NAMES]
    wanted = set(map(search_key, options.features))
    groups = zip(entries, _column_names(archive, entries), strict=True)
    used = {
        entry: names for entry, names in groups if not wanted.isdisjoint(map(search_key, names))
    }
    notes: tuple[str, ...] = ()
    if not used:
        matrices = [each for each in entries if len(each.shape) > 1 and each.width == len(wanted)]
        if len(matrices) != 1 or any(each.name == _FEATURE_NAMES for each in archive.entries):
            raise not_found(options.features[0], [each.name for each in entries], "array")
        used = {matrices[0]: list(options.features)}
        notes = (f"the columns of {quoted(matrices[0].name)} were taken in their order",)
    picked = np.array(find_columns(options.features, list(chain(*used.values()))))
    numbers = _numbers(archive, list(used), next(iter(used))).columns(picked)
    return Table(options.features, notes, _finite(numbers, options.features))


def _column_names(archive: _Archive, entries: Sequence[_StoredArray]) -> list[list[str]]:
    """For each array, the names of its columns."""
    check_limit(sum(each.width for each in entries), MAX_COLUMNS, "columns")
    lists = [each for each in archive.entries if each.name == _FEATURE_NAMES and each.shape]
    matrices = [each for each in entries if len(each.shape) > 1]
    given = {}
    if lists and matrices:
        widest = max(matrices, key=lambda each: each.width)
        if lists[0].shape[0] * lists[0].width != widest.width:
            raise UsageError(
                f"{_FEATURE_NAMES!r} has shape {lists[0].shape}, but {quoted(widest.name)} has "
                f"{widest.width} columns"
            )
        given[widest] = [normalized(each) for each in archive.texts(lists[0])]
    return [given.get(each) or _element_names(each) for each in entries]


def _element_names(entry: _StoredArray) -> list[str]:
    if len(entry.shape) == 1:
        return [entry.name]
    return [f"{entry.name}[{at}]" for at in range(entry.width)]


def _numbers(archive: _Archive, entries: Sequence[_StoredArray], like: _StoredArray) -> Numbers:
    if not like.shape[0]:
        raise UsageError(f"the array {quoted(like.name)} has no rows")
    for entry in entries:
        name, fix = quoted(entry.name), f"correct it, or use {option_text('ignore', entry.name)}"
        if entry.shape[0] != like.shape[0]:
            raise UsageError(
                f"the array {name} has {entry.shape[0]:,} rows, but {quoted(like.name)} has "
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


def _labels(archive: _Archive, label: _StoredArray, options: ReadOptions) -> Labels:
    if label.dtype.kind in "bSU" and (label.dtype.kind, options.task) != ("b", "regression"):
        texts = TextColumn(*distinct(archive.texts(label)), lambda row: _place(label.name, row))
        return text_labels(label.name, texts, options.task)
    column = _finite(_numbers(archive, [label], label), [label.name])
    return numeric_labels(label.name, column, options.task)


def _place(name: str, row: int) -> str:
    return f"row index {row}, column {quoted(name)}"
