"""Reads the file. Whatever is wrong with it is refused by the file's name and a line."""

import re
import tomllib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from truestep.core.errors import UsageError, unknown
from truestep.core.formats import get_format
from truestep.core.op_table import get_op
from truestep.judge.failure import PUBLIC_KINDS
from truestep.judge.results import Result, row_title

VERSION = 1
WHAT = "file of expected failures"
OUTCOMES = (*PUBLIC_KINDS, "undecided", "skip")
# No file or module can be named here, since to find a rule in one would run its code.
_ROW = re.compile(r"\s*([\w-]+(?:@[\w+=-]+)?)\s+(?:([\w-]+)\s+)?(\w+)\s*")


@dataclass(frozen=True)
class Entry:
    key: str  # as it is written
    subject: str  # with its dialect
    path: str
    dtype: str
    outcome: str
    reason: str

    @property
    def title(self) -> str:
        return row_title(self.subject, self.path, self.dtype)


@dataclass(frozen=True)
class Source:
    path: Path
    text: str

    @contextmanager
    def at(self, key: str) -> Iterator[None]:
        """Puts the file's name and the line of `key` before the message of an error."""
        try:
            yield
        except UsageError as error:
            raise UsageError(f"{self.path}, line {self._line(key)}: {error}") from None

    def _line(self, key: str) -> int:
        """tomllib keeps no positions. A key that is missing, or that has escapes, gets line 1."""
        start = r"""^(?:[ \t\[]*|[^#\n]*[{,.][ \t]*)["']?"""
        found = re.search(rf"""{start}{re.escape(key)}["']?[ \t]*[=.\]]""", self.text, re.M)
        return self.text.count("\n", 0, found.start()) + 1 if found else 1


@dataclass(frozen=True)
class ExpectedFile:
    source: Source
    target: str
    entries: Mapping[str, Entry]  # by title


def outcome_of(result: Result) -> str:
    """One of `OUTCOMES`, or "pass"."""
    return result.counterexample.kind if result.counterexample else result.verdict


def parse(source: Source) -> ExpectedFile:
    data = _toml(source)
    with source.at("version"):
        _check_version(data.get("version"))
    for key in data:
        with source.at(key):
            if key not in (known := ("version", "target", "rows")):
                raise UsageError(f"this is no {WHAT}, which has {', '.join(known)} and no {key!r}")
    with source.at("target"):
        target = _text(data, "target")
    with source.at("rows"):
        if not isinstance(rows := data.get("rows", {}), dict):
            raise UsageError("rows must be a table, under the heading [rows]")
    entries: dict[str, Entry] = {}
    for key, fields in rows.items():
        with source.at(key):
            entry = _entry(key, fields)
            if entries.setdefault(entry.title, entry) is not entry:
                raise UsageError(f"the row {entry.title} is listed twice")
    return ExpectedFile(source, target, entries)


def _toml(source: Source) -> dict[str, Any]:
    try:
        return tomllib.loads(source.text)
    except (RecursionError, ValueError) as error:
        last = f"line {len(source.text.splitlines())}, where it ends"
        why = str(error).replace("end of document", last)
        raise UsageError(f"{source.path} is not valid TOML: {why}") from None


def _check_version(version: Any) -> None:
    if version is None:
        raise UsageError(f"this is no {WHAT}, which starts with version = {VERSION}")
    if type(version) is not int or version < 1:
        raise UsageError(f"the version must be {VERSION}, not {version!r}")
    if version > VERSION:
        raise UsageError(f"version {version} needs a newer truestep; this one reads {VERSION}")


def _entry(key: str, fields: Any) -> Entry:
    if (row := _ROW.fullmatch(key)) is None:
        raise UsageError(f"{key!r} is no row: write its subject, any path and its dtype, in quotes")
    if not isinstance(fields, dict):
        raise UsageError(f'{key!r} must be written as {{ outcome = "...", reason = "..." }}')
    for name in fields:
        _require_among("key", name, ("outcome", "reason"))
    _require_among("outcome", outcome := _text(fields, "outcome"), OUTCOMES)
    subject, path, dtype = row.groups("")
    with suppress(UsageError):
        subject = get_op(subject).name  # the table shows some ops by an alias
    return Entry(key, subject, path, get_format(dtype).name, outcome, _text(fields, "reason"))


def _require_among(what: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        raise unknown(what, name, known)


def _text(table: Mapping[str, Any], key: str) -> str:
    if key not in table:
        raise UsageError(f"the {key} is missing")
    if not isinstance(text := table[key], str) or not text.strip():
        raise UsageError(f"the {key} must be some text in quotes, not {text!r}")
    return text
