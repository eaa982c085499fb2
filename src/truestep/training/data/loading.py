"""Loads a data file of any kind. Its content says which, and not its name."""

import gzip
import os
import re
from collections.abc import Iterable
from dataclasses import replace
from importlib.resources import files
from io import BufferedReader
from typing import cast

import numpy as np

from truestep.core.errors import UsageError
from truestep.training.data.datasets import Dataset, Table, Task, side_by_side
from truestep.training.data.labels import numeric_labels
from truestep.training.data.npz import read_npz
from truestep.training.data.options import (
    MAX_BYTES,
    ReadOptions,
    check_limit,
    column_names,
    option_text,
    quoted,
)

_ZIP = (b"PK\x03\x04", b"PK\x05\x06")
_ID = re.compile(r"(?i:(.*[ _.-])?id|index|idx|row|#|no\.?)|.*[a-z]I[dD]")
_FEW_ROWS = 10  # fewer may count up by chance


def load_data(
    path: str | os.PathLike[str],
    label: str,
    *,
    task: Task | None = None,
    ignore: str | Iterable[str] = (),
    decimal: str | None = None,
    encoding: str | None = None,
) -> Dataset:
    """A CSV, TSV or .npz file. Every column but `label` and those to `ignore` is a feature.

    `task`, `decimal` ("." or ",") and `encoding` come from the file unless they are given.
    """
    (label,) = column_names([label], "label")
    options = ReadOptions(
        label, (), column_names(ignore, "each of ignore"), task, decimal, encoding
    )
    return cast(Dataset, load(path, options))


def load_features(
    path: str | os.PathLike[str],
    names: Iterable[str],
    *,
    decimal: str | None = None,
    encoding: str | None = None,
) -> Table:
    """The columns with these names, in this order, for prediction. The others are not read."""
    features = column_names(names, "each of names")
    return load(path, ReadOptions(features=features, decimal=decimal, encoding=encoding))


def load_digits() -> Dataset:
    """UCI's handwritten digits, by E. Alpaydin and C. Kaynak (CC BY 4.0): 1,797 images of 8 × 8."""
    stored = files(__package__).joinpath("digits.csv.gz").read_bytes()
    header, *lines = gzip.decompress(stored).decode().splitlines()
    *names, label = header.split(",")
    # The file is clean, so it needs no more than NumPy's reader.
    table = side_by_side([np.loadtxt(lines, np.uint8, delimiter=",")])
    labels = numeric_labels(label, table.columns(slice(-1, None)), "classification")
    pixels = table.columns(slice(-1))
    return Dataset(tuple(names), (), pixels, label, labels.classes, labels.targets)


def load(path: str | os.PathLike[str], options: ReadOptions) -> Table:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"a data file must be a path, not {type(path).__name__}")
    name = repr(os.fspath(path))
    if b"\0" in os.fsencode(path):
        raise UsageError(f"cannot read {name}: a path holds no zero byte")
    try:
        with open(path, "rb") as file:
            table = _read(file, options)
    except UsageError as error:
        raise UsageError(f"{name}: {error}") from None
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror or error}") from None
    notes = table.notes + (_id_notes(table) if options.label else ())
    return replace(table, notes=tuple(f"{name}: {each}" for each in notes))


def _id_notes(table: Table) -> tuple[str, ...]:
    """A model can learn the order of the rows from a feature that numbers them."""
    notes, doubles = [], table._features.doubles
    steps = np.diff(doubles[:_FEW_ROWS], axis=0)
    may_count = (steps == 1).all(axis=0) & (len(doubles) >= _FEW_ROWS)
    for name, column, counts in zip(table.feature_names, doubles.T, may_count, strict=True):
        if _ID.fullmatch(name) or (counts and (np.diff(column) == 1).all()):
            fix = f"if it numbers the rows, use {option_text('ignore', name)}"
            notes.append(f"{quoted(name)} is a feature; {fix}")
    return tuple(notes)


def _read(file: BufferedReader, options: ReadOptions) -> Table:
    check_limit(os.fstat(file.fileno()).st_size, MAX_BYTES, "bytes")
    if file.peek(4).startswith(_ZIP):
        return read_npz(file, options)
    from truestep.training.data.delimited import read_delimited  # it loads pyarrow

    return read_delimited(file, options)
