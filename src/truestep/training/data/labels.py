"""Makes a column of labels into classes or regression targets."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, NamedTuple
from unicodedata import normalize

import numpy as np

from truestep.core.errors import UsageError
from truestep.graph.printing import number_text
from truestep.training.data.datasets import Indices, Item, Numbers, Task, distinct
from truestep.training.data.options import (
    MAX_CLASSES,
    MISSING,
    normalized,
    option_text,
    quoted,
    quoted_list,
    visible,
)

FEW_CLASSES = 20
AS_CLASSES = option_text("task", "classification")
AS_QUANTITIES = option_text("task", "regression")
_PADDED = re.compile(r"[-+]?0\d")


@dataclass(frozen=True)
class Labels:
    classes: tuple[str, ...] | None
    targets: Numbers | Indices
    notes: tuple[str, ...] = ()


class TextColumn(NamedTuple):
    """A column of text."""

    spellings: Sequence[str]  # the different texts, in order of appearance
    codes: Indices  # each row's place among them
    place: Callable[[int], str]  # where a row is in the file

    def error(self, code: int, cause: str) -> UsageError:
        return UsageError(f"{self.place(int(np.argmax(self.codes == code)))}: {cause}")


def numeric_labels(
    name: str,
    column: Numbers,
    task: Task | None,
    read_texts: Callable[[], TextColumn] | None = None,
) -> Labels:
    """`read_texts` gives the labels' text, where the file has any."""
    if task == "regression" or (not task and (column.doubles != np.rint(column.doubles)).any()):
        return Labels(None, column)
    texts = read_texts() if read_texts else None
    notes: tuple[str, ...] = ()
    if task is None:
        values, counts = np.unique(column.doubles, return_counts=True)
        found = f"{quoted(name)} holds {len(values):,} different whole numbers"
        if texts and any(map(_PADDED.match, texts.spellings)):  # as a postcode is
            _check_repeats(name, texts.spellings, len(texts.codes))
        elif not _are_codes(values.tolist(), counts.tolist()):
            note = f"{found}, read as quantities; for classes use {AS_CLASSES}"
            return Labels(None, column, (note,))
        if len(values) > 2:
            notes = (f"{found}, read as classes; for quantities use {AS_QUANTITIES}",)
    labels = (
        _classes_of_texts(name, column, texts, task) if texts else _numeric_classes(name, column)
    )
    return replace(labels, notes=notes)


def _are_codes(values: Sequence[float], counts: Sequence[int]) -> bool:
    """Whether sorted whole numbers, seen so many times each, name classes."""
    is_numbered = values[0] in (0, 1) and values[-1] - values[0] == len(values) - 1
    if len(values) <= FEW_CLASSES:
        return len(values) <= 2 or is_numbered or sum(counts) >= 2 * len(values)
    # Counts and ages are numbered too, but they thin out toward one end.
    return is_numbered and len(values) <= MAX_CLASSES and min(counts) >= max(2, max(counts) / 10)


def _numeric_classes(name: str, column: Numbers) -> Labels:
    """A class for each exact value, so two numbers that share a double are two classes."""
    doubles, codes = np.unique(column.doubles[:, 0], return_inverse=True)
    _check_count(name, len(doubles), least=1)
    rows = np.flatnonzero(~column.is_exact[:, 0])
    spellings, at = distinct(column.true_values(rows, np.zeros_like(rows)))
    codes[rows] = len(doubles) + at
    used, codes = np.unique(codes, return_inverse=True)
    candidates = [*doubles.tolist(), *spellings]
    values = [Fraction(candidates[each]) for each in used]
    ordered = sorted(set(values))
    _check_count(name, len(ordered))
    return Labels(_class_names(ordered), _ranks(values, ordered)[codes])


def _class_names(values: Sequence[Fraction]) -> tuple[str, ...]:
    short = [str(x) if x.denominator == 1 else repr(float(x)) for x in values]
    return tuple(short if len(set(short)) == len(short) else [number_text(x, None) for x in values])


def _classes_of_texts(name: str, column: Numbers, texts: TextColumn, task: Task | None) -> Labels:
    """Classes in order of value. 1 and 1.0 are one, but 3.1 and 3.10 are two, as are 1 and 01."""
    _check_count(name, len(texts.spellings), least=1)
    rows = np.unique(texts.codes, return_index=True)[1]
    values = [Fraction(each) for each in column.true_values(rows, np.zeros_like(rows))]
    keys = [
        (value, text if value.denominator > 1 or _PADDED.match(text) else "")
        for value, text in zip(values, texts.spellings, strict=True)
    ]
    firsts: dict[Fraction, int] = {}
    for code, (value, _) in enumerate(keys if task is None else ()):
        if keys[first := firsts.setdefault(value, code)] != keys[code]:
            raise texts.error(code, _alike(texts.spellings[code], texts.spellings[first]))
    return _classes(name, texts, keys)


def text_labels(name: str, texts: TextColumn, task: Task | None) -> Labels:
    spellings = texts.spellings
    if task == "regression":
        raise UsageError(
            f"regression needs numbers, but {quoted(name)} holds {quoted_list(spellings)}"
        )
    _check_count(name, len(spellings), least=1)
    keys = [normalized(each) for each in spellings]
    for code, fault in _faults(keys, task):
        raise texts.error(code, fault)
    if task is None:
        _check_repeats(name, list(dict.fromkeys(keys)), len(texts.codes))
    return _classes(name, texts, keys)


def _classes(name: str, texts: TextColumn, keys: Sequence[Any]) -> Labels:
    """Spellings with one key are one class, named by the commonest of them."""
    names: dict[Any, str] = {}
    for code in np.argsort(-np.bincount(texts.codes), kind="stable").tolist():
        names.setdefault(keys[code], re.sub(r"\r\n?", "\n", visible(texts.spellings[code])))
    _check_count(name, len(names))
    ordered = sorted(names)
    return Labels(tuple(names[each] for each in ordered), _ranks(keys, ordered)[texts.codes])


def _check_repeats(name: str, texts: Sequence[str], rows: int) -> None:
    if len(texts) > max(FEW_CLASSES, rows / 2):
        raise UsageError(
            f"most rows have a text of their own in {quoted(name)}, such as {quoted(texts[0])}; "
            f"choose another label, or use {AS_CLASSES} or {AS_QUANTITIES}"
        )


def _alike(label: str, other: str) -> str:
    fix = f"spell them alike, or keep them apart with {AS_CLASSES}"
    return f"{quoted(label)} and {quoted(other)} may be one class; {fix}"


def _faults(labels: Sequence[str], task: Task | None) -> Iterator[tuple[int, str]]:
    """Labels that look like mistakes. With a `task`, only an empty one does."""
    firsts: dict[str, str] = {}
    for at, label in enumerate(labels):
        # A row that is commented out has its mark in the label, if that comes first.
        bare = normalize("NFKC", label).casefold().rstrip(".").lstrip("# ")
        other = firsts.setdefault(bare or label, label)
        if not label:
            yield at, "the label is empty; fill it in or delete the row"
        elif task is None and MISSING.fullmatch(label):
            fix = f"fill it in, delete the row, or make it a class with {AS_CLASSES}"
            yield at, f"the label {quoted(label)} marks a missing value; {fix}"
        elif task is None and other != label:
            yield at, _alike(label, other)


def _check_count(name: str, count: int, least: int = 2) -> None:
    if count < least:
        raise UsageError(
            f"every row has the same {quoted(name)}; there must be two classes or more"
        )
    if count > MAX_CLASSES:
        raise UsageError(
            f"{quoted(name)} has {count:,} values, past the limit of {MAX_CLASSES:,} classes"
        )


def _ranks(items: Sequence[Item], ordered: Sequence[Item]) -> Indices:
    rank = {each: at for at, each in enumerate(ordered)}
    return np.array([rank[each] for each in items], np.int64)
