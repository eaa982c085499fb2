"""What a caller asks of a data file, the limits on its size, and how columns are found by name."""

import re
import shlex
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import get_args

from truestep.core.errors import UsageError, some_of, unknown
from truestep.training.data.datasets import Style, Task

MARKS = {".": "point", ",": "comma"}

MAX_BYTES = 2**31  # as stored, as unpacked and as UTF-8
MAX_CELLS = 2**28
MAX_COLUMNS = 200_000
MAX_CLASSES = 10_000
MAX_ROW_BYTES = 2**23
MAX_TITLE_ROWS = 100
MAX_NUMBER_BYTES = 2000  # a double takes at most 1,077
MAX_EXPONENT = 9999

_SHOWN_NAMES = 12
_SHOWN_CHARACTERS = 40
_INVISIBLE = re.compile(r"[\ufeff\u200b\xad]|\x1b\[[0-9;]*m")  # the last is a colour code
# What programs and people write for a value that is missing or not finite.
MISSING = re.compile(r"#?n/?a|<na>|[-+]?(nan|inf|infinity)|null|[-?.–—]|#[a-z/0]+[!?]", re.I)


@dataclass(frozen=True)
class ReadOptions:
    """A label and every column but those to `ignore`, or else just these `features`."""

    label: str | None = None
    features: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    task: Task | None = None
    decimal: str | None = None
    encoding: str | None = None
    trained: tuple[Style, ...] | None = None  # of each feature, in a model's training file

    def __post_init__(self) -> None:
        if self.label is None and not self.features:
            raise UsageError("names must hold at least one column's name")
        if self.task not in (None, *get_args(Task)):
            raise unknown("task", self.task, get_args(Task))
        if self.decimal not in (None, *MARKS):
            raise UsageError(f"decimal must be '.' or ',', not {self.decimal!r}")
        if self.encoding is not None:
            try:
                "a".encode(self.encoding)  # it refuses codecs that are not of text
            except (LookupError, TypeError, ValueError):
                raise UsageError(f"unknown encoding {self.encoding!r}") from None

    @property
    def known_name(self) -> str:
        """A name that the header must hold."""
        return self.features[0] if self.label is None else self.label

    def choose(self, names: Sequence[str], kind: str = "column") -> tuple[list[int], list[int]]:
        """The places of the features, and of the label if there is one."""
        if self.label is None:
            return find_columns(self.features, names, kind), []
        label = find_columns([self.label], names, kind)
        ignored = {find_columns([each], names, kind)[0] for each in self.ignore}
        if label[0] in ignored:
            raise UsageError(f"{quoted(self.label)} is the label, so it cannot be ignored")
        return sorted(set(range(len(names))) - ignored - set(label)), label


def column_names(names: object, what: str) -> tuple[str, ...]:
    """One name or several, as a tuple of checked names."""
    is_several = isinstance(names, Iterable) and not isinstance(names, str)
    items = tuple(names) if is_several else (names,)  # type: ignore[arg-type]
    for each in items:
        if not isinstance(each, str) or not normalized(each):
            raise UsageError(f"{what} must be the name of a column, not {each!r}")
    return tuple(map(str, items))


def check_features(names: Sequence[str], label: str) -> None:
    if not names:
        raise UsageError(f"it has no features beside the label {quoted(label)}")
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise UsageError(f"{count} columns are named {quoted(name)}; give each a name of its own")


def check_limit(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise UsageError(f"it is past the limit of {limit:,} {what}")


def normalized(text: str) -> str:
    """`text` without the differences that a reader cannot see, such as a doubled space."""
    return " ".join(visible(text).split())


def visible(text: str) -> str:
    return unicodedata.normalize("NFC", _INVISIBLE.sub("", text)).strip()


def search_key(name: str) -> str:
    narrow = unicodedata.normalize("NFKC", name)
    return normalized(narrow.replace("_", " ").replace("-", " ")).casefold() or normalized(name)


def find_columns(wanted: Sequence[str], names: Sequence[str], kind: str = "column") -> list[int]:
    """The place of each wanted name. Its exact spelling wins over another case."""
    places = defaultdict(list)
    for at, name in enumerate(names):
        places[search_key(name)].append(at)
    found = []
    for name in wanted:
        alike = places.get(search_key(name), [])
        matches = [at for at in alike if names[at] == normalized(name)] or alike
        if not matches:
            raise not_found(name, names, kind)
        if len(matches) > 1:
            spellings = quoted_list([names[at] for at in matches])
            raise UsageError(
                f"{quoted(name)} could mean any of the {kind}s {spellings}; rename one"
            )
        found.append(matches[0])
    if len(set(found)) < len(found):
        twice = next(at for count, at in enumerate(found) if at in found[:count])
        raise UsageError(f"the {kind} {quoted(names[twice])} is asked for twice")
    return found


def not_found(name: str, names: Sequence[str], kind: str = "column") -> UsageError:
    named = [each for each in names if each]
    nearest = get_close_matches(name, named, n=1)
    hint = f"did you mean {quoted(nearest[0])}?" if nearest else f"it has {quoted_list(named)}"
    return UsageError(f"it has no {kind} {quoted(name)}; {hint}")


def quoted(text: str) -> str:
    return repr(text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}…")


def quoted_list(names: Sequence[str]) -> str:
    return some_of([*map(quoted, names)], _SHOWN_NAMES)


def option_text(name: str, value: str) -> str:
    """An option as Python and the command line spell it."""
    return f"{name}={value!r} (--{name} {shlex.quote(value)})"
