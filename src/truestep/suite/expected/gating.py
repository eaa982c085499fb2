"""Holds a run against the file, or writes the run into it."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from truestep.core.errors import UsageError
from truestep.core.files import PathLike, read_path, read_text, require_writable, write_atomically
from truestep.judge.results import Expectations, Report, Result
from truestep.suite.expected.fitting import require_fit
from truestep.suite.expected.reading import WHAT, ExpectedFile, Source, outcome_of, parse
from truestep.suite.expected.writing import empty_text, updated_text
from truestep.suite.plan import Plan, PlannedRow


@dataclass(frozen=True)
class Gate:
    path: Path
    updates: bool

    def check_before(self, plan: Plan, name: str, rows: Sequence[PlannedRow]) -> None:
        require_fit(self._read(name), plan, name, rows)

    def judged(self, report: Report) -> Report:
        file, changes = self._read(report.target), []  # it may have been edited during the run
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

    def _read(self, target: str) -> ExpectedFile:
        if self.updates and not self.path.exists():
            return parse(Source(self.path, empty_text(target)))
        return parse(Source(self.path, read_text(self.path, WHAT)))

    def _rewrite(self, file: ExpectedFile, results: Sequence[Result]) -> ExpectedFile:
        updated = parse(Source(self.path, updated_text(file, results)))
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
        if (listed := entry.outcome if entry else "pass") != outcome_of(result):
            yield f"{result.title}: expected {listed}, got {outcome_of(result)}"


def _marked(result: Result, file: ExpectedFile) -> Result:
    entry = file.entries.get(result.title)
    if entry and entry.outcome == outcome_of(result):
        return replace(result, expected=entry.reason)
    return result
