"""What the caller asks of a data file."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import get_args

from truestep.core.errors import UsageError, unknown
from truestep.training.data.datasets import Style, Task
from truestep.training.data.names import find, shown, tidy

MARKS = {".": "point", ",": "comma"}


@dataclass(frozen=True)
class Request:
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
            return find(self.features, names, kind), []
        label = find([self.label], names, kind)
        ignored = {find([each], names, kind)[0] for each in self.ignore}
        if label[0] in ignored:
            raise UsageError(f"{shown(self.label)} is the label, so it cannot be ignored")
        return sorted(set(range(len(names))) - ignored - set(label)), label


def column_names(names: object, what: str) -> tuple[str, ...]:
    """One name, or several."""
    is_several = isinstance(names, Iterable) and not isinstance(names, str)
    items = tuple(names) if is_several else (names,)  # type: ignore[arg-type]
    for each in items:
        if not isinstance(each, str) or not tidy(each):
            raise UsageError(f"{what} must be the name of a column, not {each!r}")
    return tuple(map(str, items))


def check_features(names: Sequence[str], label: str) -> None:
    if not names:
        raise UsageError(f"it has no features beside the label {shown(label)}")
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise UsageError(f"{count} columns are named {shown(name)}; give each a name of its own")
