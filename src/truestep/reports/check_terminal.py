"""Shows a check's report. What comes from a user or a target is printed as plain text."""

import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from truestep.core.errors import escaped
from truestep.judge.results import Expectations, Report, Result
from truestep.reports import check_text
from truestep.reports.terminal import bare_table, fits, printable

_STYLES = {"pass": "green", "fail": "bold red", "undecided": "yellow", "skip": "dim"}

Line = tuple[str, str]  # text and its style


def show(report: Report, console: Console) -> None:
    is_long = len(report.results) > check_text.MOST_ROWS
    table = _grid(report.results) if is_long else _table(report.results)
    if not fits(table, console):
        table.padding = 0  # rather than cut a figure short
    console.print(table)
    for text, style in _below_the_table(report, is_long, console.width):
        console.print(Text(printable(text), style), soft_wrap=True)


def _below_the_table(report: Report, is_long: bool, width: int) -> Iterator[Line]:
    if is_long:
        yield (
            "Each figure is the worst error over the error allowed. --json has the rest.",
            "dim",
        )
    else:
        heading = "Resolution: about the smallest relative error that would have failed"
        lines = (f"  {x.title}: {x.resolutions}" for x in report.results if x.resolution)
        yield from _section(heading, lines)
    for heading, remarks in check_text.remarks(report).items():
        yield from _section(heading, _with_rows(remarks, width))
    for result, twins in _failures(report.results, is_long):
        assert result.counterexample
        problem, _, details = result.counterexample.text().partition("\n")
        yield f"\nFAIL {result.title}: {problem}", _STYLES["fail"]
        yield details, ""
        if twins:
            yield f"  {'also fails' if is_long else 'fails alike'} in {', '.join(twins)}", ""
    if report.expectations:
        yield from _against_the_file(report.expectations, width)
    style = _STYLES[report.verdict]
    if report.expectations:
        style = _STYLES["fail"] if report.expectations.surprises else ""
    yield f"\n{check_text.run(report)}: {check_text.counts(report)}", style


def _section(heading: str, lines: Iterable[str], style: str = "bold") -> list[Line]:
    text = "\n".join(lines)
    return [(f"\n{heading}", style), (text, "")] if text else []


def _against_the_file(found: Expectations, width: int) -> Iterator[Line]:
    def indented(lines: Iterable[str]) -> list[str]:
        return [f"  {each}" for each in lines]

    left_out = textwrap.wrap(", ".join(found.not_run), max(width - 2, 20))
    yield from _section(f"Listed in {found.file}, but not run", indented(left_out))
    yield from _section(f"Updated {found.file}", indented(found.changes))
    heading = f"NOT AS {found.file} EXPECTS; --update-expected accepts these"
    yield from _section(heading, indented(found.surprises), _STYLES["fail"])


def _plain(name: str) -> Text:
    return Text(escaped(name))


def _verdict(result: Result) -> Text:
    return Text(result.verdict + "*" * (result.expected is not None), _STYLES[result.verdict])


def _grid(results: Sequence[Result]) -> Table:
    lines: defaultdict[tuple[str, str], dict[str, Text]] = defaultdict(dict)
    for each in results:
        worst = f" {each.worst_ratio:.2f}" if each.verdict == "pass" else ""
        lines[check_text.subject(each), each.variant][each.dtype] = _verdict(each).append(worst)
    table, dtypes = bare_table(), list(dict.fromkeys(each.dtype for each in results))
    for heading in ("subject", "path", *dtypes):
        table.add_column(heading, no_wrap=True)
    for names, cells in lines.items():
        table.add_row(*map(_plain, names), *map(cells.get, dtypes))
    return table


def _table(results: Sequence[Result]) -> Table:
    table = bare_table()
    has_variants = any(each.variant for each in results)
    for heading in ("subject", *["path"] * has_variants, "dtype", "verdict"):
        table.add_column(heading, no_wrap=True)
    for heading in check_text.FIGURES:
        table.add_column(heading, justify="right", no_wrap=True)
    for each in results:
        names = (check_text.subject(each), *[each.variant] * has_variants, each.dtype)
        table.add_row(*map(_plain, names), _verdict(each), *check_text.figures(each))
    return table


def _with_rows(remarks: Mapping[str, str], width: int) -> Iterator[str]:
    for line, rows in remarks.items():
        yield f"  {line}"
        yield from (f"    {each}" for each in textwrap.wrap(rows, max(width - 4, 20)))


def _failures(results: Sequence[Result], is_long: bool) -> Iterator[tuple[Result, list[str]]]:
    """One new failure for each case, or in a long report for each path, with its other formats."""
    alike = defaultdict(list)
    for result in results:
        if (case := result.counterexample) and result.expected is None:
            where = (case.problem, case.shapes, case.options, case.conditions, case.causes)
            alike[result.name, result.variant, "" if is_long else repr(where)].append(result)
    yield from ((first, [each.dtype for each in rest]) for first, *rest in alike.values())
