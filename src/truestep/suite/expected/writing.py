"""Brings the text of the file in line with a run. Comments, reasons and other entries stay."""

from collections.abc import Iterable
from typing import Any

from truestep.core.errors import escaped
from truestep.judge.results import Result
from truestep.suite.expected.reading import VERSION, ExpectedFile, outcome_of

_HEADING = "# Rows of `truestep check` that are known not to pass. Give each your own reason.\n"


def empty_text(target: str) -> str:
    import tomlkit  # only an update needs it

    return _HEADING + tomlkit.dumps({"version": VERSION, "target": escaped(target)})


def updated_text(file: ExpectedFile, results: Iterable[Result]) -> str:
    import tomlkit

    text = file.source.text
    document: Any = tomlkit.parse(text.replace("\r\n", "\n"))
    for result in results:
        entry, outcome = file.entries.get(result.title), outcome_of(result)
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
