"""Shows a check's report. What comes from a user or a target is printed as plain text."""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from truestep.core.errors import escaped
from truestep.core.op_table import OPS
from truestep.judge.results import Expectations, Report, Result
from truestep.reports.terminal import bare_table, fits, printable

_STYLES = {"pass": "green", "fail": "bold red", "undecided": "yellow", "skip": "dim"}
_MOST_ROWS = 32  # beyond this, the formats of a subject share a line
_LONGEST_SUBJECT = 16

Line = tuple[str, str]  # text and its style


def show(report: Report, console: Console) -> None:
    is_long = len(report.results) > _MOST_ROWS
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
    file = report.expectations.file if report.expectations else ""
    sections = (
        (f"* Expected in {file}", _expected),
        ("Not passed", _not_passed),
        ("Notes", Result.remarks),
        ("Hazards, which conform but may hurt", lambda result: result.hazards),
    )
    for heading, lines_of in sections:
        yield from _section(heading, _grouped(report.results, lines_of, width))
    for result, twins in _failures(report.results, is_long):
        assert result.counterexample
        problem, _, details = result.counterexample.text().partition("\n")
        yield f"\nFAIL {result.title}: {problem}", _STYLES["fail"]
        yield details, ""
        if twins:
            yield f"  {'also fails' if is_long else 'fails alike'} in {', '.join(twins)}", ""
    if report.expectations:
        yield from _against_the_file(report.expectations, width)
    yield _summary(report)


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


def _summary(report: Report) -> Line:
    counts: Counter[str] = Counter(each.verdict for each in report.results)
    summary = ", ".join(f"{counts[each]} {each}" for each in _STYLES if counts[each])
    style = _STYLES[report.verdict]
    if report.expectations:
        surprises = len(report.expectations.surprises)
        summary += f"; {surprises} not as expected" if surprises else "; all as expected"
        style = _STYLES["fail"] if surprises else ""
    return f"\n{report.target}{_place(report)}, seed {report.seed}: {summary}", style


def _plain(name: str) -> Text:
    return Text(escaped(name))


def _verdict(result: Result) -> Text:
    return Text(result.verdict + "*" * (result.expected is not None), _STYLES[result.verdict])


def _subject(result: Result) -> str:
    """A long name of an op gives way to its alias, which `--op` takes too."""
    is_long = len(result.subject) > _LONGEST_SUBJECT and result.subject in OPS
    return (*OPS[result.subject].aliases, result.subject)[0] if is_long else result.name


def _grid(results: Sequence[Result]) -> Table:
    lines: defaultdict[tuple[str, str], dict[str, Text]] = defaultdict(dict)
    for each in results:
        worst = f" {each.worst_ratio:.2f}" if each.verdict == "pass" else ""
        lines[_subject(each), each.variant][each.dtype] = _verdict(each).append(worst)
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
    for heading in ("elements", "undecided", "telling", "worst"):
        table.add_column(heading, justify="right", no_wrap=True)
    for each in results:
        figures = (
            f"{each.elements:,}",
            f"{each.undecided:,}",
            f"{each.telling_share:.0%}",
            f"{each.worst_ratio:.3g}",
        )
        names = (_subject(each), *[each.variant] * has_variants, each.dtype)
        table.add_row(*map(_plain, names), _verdict(each), *(figures if each.elements else ()))
    return table


def _expected(result: Result) -> list[str]:
    """A reason stays on one line, so that it cannot pose as a line of the report."""
    return [f"{result.verdict}: {' '.join(result.expected.split())}"] if result.expected else []


def _not_passed(result: Result) -> list[str]:
    is_shown = result.verdict in ("skip", "undecided") and result.expected is None
    return [f"{result.verdict}: {result.reason}"] if is_shown else []


def _grouped(
    results: Sequence[Result], lines_of: Callable[[Result], Iterable[str]], width: int
) -> Iterator[str]:
    """Each line once, followed by the rows that it holds for, unless it holds for all."""
    rows = defaultdict(list)
    for result in results:
        for line in lines_of(result):
            rows[line].append(result)
    for line, having in rows.items():
        yield f"  {line}"
        if len(having) < len(results):
            names = textwrap.wrap(_name(having, results), max(width - 4, 20))
            yield from (f"    {each}" for each in names)


def _name(rows: Sequence[Result], results: Sequence[Result]) -> str:
    """A short name for some of the rows. A path is named only where its siblings differ."""
    dtypes = defaultdict(list)
    for row in rows:
        siblings = (x for x in results if (x.name, x.dtype) == (row.name, row.dtype))
        is_shared = all(x in rows or (x.verdict == "skip" != row.verdict) for x in siblings)
        dtypes[row.name if is_shared else f"{row.name} {row.variant}"].append(row.dtype)
    subjects, every = defaultdict(list), {each.dtype for each in results}
    for subject, names in dtypes.items():
        where = "" if set(names) == every else f" in {', '.join(dict.fromkeys(names))}"
        subjects[where].append(subject)
    return "; ".join(", ".join(each) + names for names, each in subjects.items())


def _failures(results: Sequence[Result], is_long: bool) -> Iterator[tuple[Result, list[str]]]:
    """One new failure for each case, or in a long report for each path, with its other formats."""
    alike = defaultdict(list)
    for result in results:
        if (case := result.counterexample) and result.expected is None:
            where = (case.problem, case.shapes, case.options, case.conditions, case.causes)
            alike[result.name, result.variant, "" if is_long else repr(where)].append(result)
    yield from ((first, [each.dtype for each in rest]) for first, *rest in alike.values())


def _place(report: Report) -> str:
    if report.environment.get("device") == "cuda-host":
        return " on the CPU, through a stand-in for a GPU"
    return f" on {report.environment['gpu']}" if "gpu" in report.environment else ""
