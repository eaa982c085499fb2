"""The ways to write a number: 1.5, 1,5, 1 200, ($1,200.50), 1200-, ５．１."""

import re
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from truestep.training.data.limits import MAX_NUMBER_BYTES
from truestep.training.data.numbers import Mask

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
_TRUTHS = {"false": "0", "true": "1"}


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
    marks = _text(cells).translate(None, b"0123456789+-eE")
    mark = chr(marks[0]) if marks else first_mark
    if mark not in _OTHER or marks.count(mark.encode()) < len(marks):
        return None
    try:
        doubles, flags = _read(cells, mark)
    except pa.ArrowInvalid:
        return None
    # Only these can have an exponent past the limit.
    is_extreme = (doubles == 0) | np.isinf(doubles)
    if not _matching(cells.filter(is_extreme), _grammar(mark)).all():
        return None
    if mark != first_mark and len(at := np.flatnonzero(flags & AMBIGUOUS)):
        doubles[at] = _read(cells.take(at), first_mark)[0]
    return doubles, flags


def _read_any(cells: pa.StringArray, first_mark: str) -> tuple[Doubles, Flags]:
    doubles, flags = np.zeros(len(cells)), np.full(len(cells), BAD, np.uint8)
    places = np.arange(len(cells))
    for mark in (first_mark, _OTHER[first_mark]):
        if (fits := _matching(cells, _grammar(mark))).any():
            doubles[places[fits]], flags[places[fits]] = _read(cells.filter(fits), mark)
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


def _text(cells: pa.StringArray) -> bytes:
    """All of them, end to end."""
    _, offsets, data = cells.buffers()
    start, end = np.frombuffer(offsets, np.int32)[[cells.offset, cells.offset + len(cells)]]
    return bytes(data[start:end])


def _read(numbers: pa.StringArray, mark: str) -> tuple[Doubles, Flags]:
    text, ends = _text(numbers), np.cumsum(pc.binary_length(numbers).to_numpy())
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


def is_truth(text: str) -> bool:
    return text.lower() in _TRUTHS


def currency(text: str) -> str | None:
    found = _CURRENCY.search(text.translate(_NARROW))
    return found[0] if found else None


def respelled(text: str) -> str:
    """With a sign in front and no currency. Text that is no number stays no number."""
    text = _TRUTHS.get(text.lower(), text).translate(_NARROW)
    before, *after = _CURRENCY.split(text, maxsplit=1)
    if after and not all(re.search(r"\d", each) for each in (before, *after)):
        text = before.strip() + after[0].strip()
    negative = _NEGATIVE.fullmatch(text)
    return f"-{negative[1] or negative[2]}" if negative else text


def plain(text: str, mark: str) -> str:
    """A valid number, as Python reads it."""
    return (respelled(text) if _RARE.search(text) else text).translate(_TABLES[mark])
