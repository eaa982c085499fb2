"""A user's file of the rows that are known not to pass, which lets a check gate their CI.

Whatever is wrong with the file is refused by its name and a line. An update keeps its comments,
its reasons and its other entries.
"""

import os
import re
import tomllib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from truestep.adapters.binding import require_known
from truestep.adapters.loading import RULE_NAMES
from truestep.core.errors import UsageError, escaped, unknown
from truestep.core.files import PathLike, read_path, read_text, require_writable, write_atomically
from truestep.core.formats import get_format
from truestep.core.op_table import OPS, get_op
from truestep.core.schemes import SCALED_OPS
from truestep.judge.failure import PUBLIC_KINDS
from truestep.judge.results import Expectations, Report, Result, row_title
from truestep.suite.plan import Plan, PlannedRow
from truestep.suite.programs import Program
from truestep.suite.request import Request

VERSION = 1
_WHAT = "file of expected failures"
_OUTCOMES = (*PUBLIC_KINDS, "undecided", "skip")
# No file or module can be named here, since to find a rule in one would run its code.
_ROW = re.compile(r"\s*([\w+*()-]+(?:@[\w+=-]+)?)\s+(?:(\d+ ranks|[\w-]+)\s+)?(\w+)\s*")
_HEADING = "# Rows of `truestep check` that are known not to pass. Give each your own reason.\n"
RowPath = tuple[str, str]  # a subject with its dialect, and one of its paths


@dataclass(frozen=True)
class ExpectedRow:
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
class _FileText:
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
    source: _FileText
    target: str
    entries: Mapping[str, ExpectedRow]  # by title


def _outcome_of(result: Result) -> str:
    """One of `_OUTCOMES`, or "pass"."""
    return result.counterexample.kind if result.counterexample else result.verdict


def _parse(source: _FileText, subjects: Collection[str]) -> ExpectedFile:
    data = _toml(source)
    with source.at("version"):
        _check_version(data.get("version"))
    for key in data:
        with source.at(key):
            if key not in (known := ("version", "target", "rows")):
                raise UsageError(f"this is no {_WHAT}, which has {', '.join(known)} and no {key!r}")
    with source.at("target"):
        target = _text(data, "target")
    with source.at("rows"):
        if not isinstance(rows := data.get("rows", {}), dict):
            raise UsageError("rows must be a table, under the heading [rows]")
    entries: dict[str, ExpectedRow] = {}
    for key, fields in rows.items():
        with source.at(key):
            entry = _entry(key, fields, subjects)
            if entries.setdefault(entry.title, entry) is not entry:
                raise UsageError(f"the row {entry.title} is listed twice")
    return ExpectedFile(source, target, entries)


def _toml(source: _FileText) -> dict[str, Any]:
    try:
        return tomllib.loads(source.text)
    except (RecursionError, ValueError) as error:
        last = f"line {len(source.text.splitlines())}, where it ends"
        why = str(error).replace("end of document", last)
        raise UsageError(f"{source.path} is not valid TOML: {why}") from None


def _check_version(version: Any) -> None:
    if version is None:
        raise UsageError(f"this is no {_WHAT}, which starts with version = {VERSION}")
    if type(version) is not int or version < 1:
        raise UsageError(f"the version must be {VERSION}, not {version!r}")
    if version > VERSION:
        raise UsageError(f"version {version} needs a newer truestep; this one reads {VERSION}")


def _entry(key: str, fields: Any, subjects: Collection[str]) -> ExpectedRow:
    if (row := _ROW.fullmatch(key)) is None:
        raise UsageError(f"{key!r} is no row: write its subject, any path and its dtype, in quotes")
    if not isinstance(fields, dict):
        raise UsageError(f'{key!r} must be written as {{ outcome = "...", reason = "..." }}')
    require_known("key", fields, ("outcome", "reason"))
    require_known("outcome", [outcome := _text(fields, "outcome")], _OUTCOMES)
    subject, path, dtype = row.groups("")
    with suppress(UsageError):
        # The table shows some ops by an alias, which a user's own op may have as its name.
        subject = subject if subject in subjects else get_op(subject).name
    return ExpectedRow(key, subject, path, get_format(dtype).name, outcome, _text(fields, "reason"))


def _text(table: Mapping[str, Any], key: str) -> str:
    if key not in table:
        raise UsageError(f"the {key} is missing")
    if not isinstance(text := table[key], str) or not text.strip():
        raise UsageError(f"the {key} must be some text in quotes, not {text!r}")
    return text


def _empty_text(target: str) -> str:
    import tomlkit  # only an update needs it

    return _HEADING + tomlkit.dumps({"version": VERSION, "target": escaped(target)})


def _updated_text(file: ExpectedFile, results: Iterable[Result]) -> str:
    import tomlkit

    text = file.source.text
    document: Any = tomlkit.parse(text.replace("\r\n", "\n"))
    for result in results:
        entry, outcome = file.entries.get(result.title), _outcome_of(result)
        if entry and outcome == "pass":
            del document["rows"][entry.key]
        elif entry and entry.outcome != outcome:
            document["rows"][entry.key]["outcome"] = outcome
        elif not entry and outcome != "pass":
            fields = tomlkit.inline_table()
            fields.update(outcome=outcome, reason=escaped(_first_reason(result)))
            document.setdefault("rows", tomlkit.table())[result.title] = fields
    return tomlkit.dumps(document).replace("\n", "\r\n" if "\r\n" in text else "\n")


def _first_reason(result: Result) -> str:
    causes = ", or ".join(result.counterexample.causes) if result.counterexample else ""
    reason = result.reason.strip() or "no reason was given"
    return f"{reason}; likely cause: {causes}" if causes else reason


def _require_fit(file: ExpectedFile, plan: Plan, name: str, rows: Sequence[PlannedRow]) -> None:
    """`name` and `rows` are the plan's."""
    with file.source.at("target"):
        # Two targets have rows of the same names, and one's update would drop the other's entries.
        if _own_name(file.target, plan) != _own_name(escaped(name), plan):
            raise UsageError(
                f"the file is for the target {file.target}, not {name}; keep one for each target"
            )
    known = _paths(rows)
    for entry in file.entries.values():
        if (entry.subject, entry.path) not in known:
            known |= _paths_of(entry.subject, plan)
        if (entry.subject, entry.path) not in known:
            with file.source.at(entry.key):
                raise _no_such_row(entry, known, name)


def _own_name(target: str, plan: Plan) -> str:
    """The command says mine.py:step or mine:step, where Python is given the function."""
    return target if isinstance(plan.target, Program) else target.rpartition(":")[2]


def _paths(rows: Sequence[PlannedRow]) -> set[RowPath]:
    return {(each.name, each.variant) for each in rows}


def _paths_of(subject: str, plan: Plan) -> set[RowPath]:
    """Settings can pick one path of a library, and a user's target may not bind without them."""
    rules, ops = ([], [subject]) if subject in (*OPS, *SCALED_OPS) else ([subject], [])
    with_settings = replace(plan.request, rules=rules, ops=ops, without=frozenset())
    for request in (Request(rules, ops, {}, {}), with_settings):
        with suppress(UsageError):
            return _paths(replace(plan, request=request, are_formats_named=True).rows()[1])
    return set()


def _no_such_row(entry: ExpectedRow, known: set[RowPath], target: str) -> UsageError:
    rule = entry.subject.partition("@")[0]
    near = sorted(row_title(*x, entry.dtype) for x in known if x[0].partition("@")[0] == rule)
    if near:
        return UsageError(f"{target} has no row {entry.title}, but it has {', '.join(near)}")
    if rule in (*RULE_NAMES, *OPS, *SCALED_OPS):
        return UsageError(f"{target} has no row {entry.title}, nor any other of {rule}")
    return unknown("rule or op", rule, dict.fromkeys([*RULE_NAMES, *OPS, *(x for x, _ in known)]))


@dataclass(frozen=True)
class Gate:
    path: Path
    updates: bool

    def check_before(self, plan: Plan, name: str, rows: Sequence[PlannedRow]) -> None:
        _require_fit(self._read(name, {each.subject for each in rows}), plan, name, rows)

    def judged(self, report: Report) -> Report:
        subjects, changes = {each.subject for each in report.results}, []
        file = self._read(report.target, subjects)  # it may have been edited during the run
        if self.updates:
            changes = list(_differences(file, report.results))
            if changes or not self.path.exists():
                file = self._rewrite(file, report.results)
        ran = {each.title for each in report.results}
        expectations = Expectations(
            file=str(self.path),
            surprises=list(_differences(file, report.results)),
            not_run=[title for title in file.entries if title not in ran],
            changes=changes,
        )
        results = [_marked(each, file) for each in report.results]
        return replace(report, results=results, expectations=expectations)

    def _read(self, target: str, subjects: Collection[str]) -> ExpectedFile:
        if self.updates and not self.path.exists():
            return _parse(_FileText(self.path, _empty_text(target)), subjects)
        return _parse(_FileText(self.path, read_text(self.path, _WHAT)), subjects)

    def _rewrite(self, file: ExpectedFile, results: Sequence[Result]) -> ExpectedFile:
        subjects = {each.subject for each in results}
        updated = _parse(_FileText(self.path, _updated_text(file, results)), subjects)
        write_atomically(self.path, updated.source.text.encode())
        return updated


def open_gate(path: PathLike | None, updates: bool) -> Gate | None:
    if path is None:
        if updates:
            raise UsageError("--update-expected needs the file's name: give --expected FILE")
        return None
    if os.path.exists(given := read_path(path)) and not os.path.isfile(given):
        raise UsageError(f"{given} is not a file")
    if updates:
        require_writable(given)
    elif not os.path.exists(given):
        raise UsageError(f"{given} does not exist; add --update-expected to write it")
    return Gate(given, updates)


def _differences(file: ExpectedFile, results: Sequence[Result]) -> Iterator[str]:
    """A row that is not listed should pass."""
    for result in results:
        entry = file.entries.get(result.title)
        if (listed := entry.outcome if entry else "pass") != _outcome_of(result):
            yield f"{result.title}: expected {listed}, got {_outcome_of(result)}"


def _marked(result: Result, file: ExpectedFile) -> Result:
    entry = file.entries.get(result.title)
    if entry and entry.outcome == _outcome_of(result):
        return replace(result, expected=entry.reason)
    return result
