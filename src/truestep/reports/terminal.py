"""Shows a report in a terminal. What comes from a user or a target is printed as plain text."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from truestep.conformance.results import Report, Result

_STYLES = {"pass": "green", "fail": "bold red", "undecided": "yellow", "skip": "dim"}


def printable(text: str) -> str:
    """`text` with control characters escaped, so that it cannot steer the terminal."""
    return "".join(x if x.isprintable() or x == "\n" else ascii(x)[1:-1] for x in text)


@contextmanager
def progress_bar() -> Iterator[Callable[[int, int, str], None]]:
    """A bar on standard error, if that is a terminal."""
    console = Console(stderr=True)
    columns = (
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}"),
    )
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("starting", total=None)
        yield lambda done, total, title: bar.update(
            task, completed=done, total=total, description=title
        )


def show(report: Report, console: Console) -> None:
    def say(text: str, style: str = "") -> None:
        console.print(Text(printable(text), style), soft_wrap=True)

    console.print(_table(report.results))
    sections = (
        ("Not passed", _not_passed),
        ("Notes", Result.remarks),
        ("Hazards, which conform but may hurt", lambda result: result.hazards),
    )
    for heading, lines_of in sections:
        if lines := list(_grouped(report.results, lines_of)):
            say(f"\n{heading}", "bold")
            say("\n".join(lines))
    for result, twins in _failures(report.results):
        problem, _, details = str(result.counterexample).partition("\n")
        say(f"\nFAIL {result.title}: {problem}", _STYLES["fail"])
        say(details)
        if twins:
            say(f"  fails alike in {', '.join(twins)}")
    counts: Counter[str] = Counter(each.verdict for each in report.results)
    summary = ", ".join(f"{counts[each]} {each}" for each in _STYLES if counts[each])
    say(f"\n{report.target}, seed {report.seed}: {summary}", _STYLES[report.verdict])


def _table(results: Sequence[Result]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 0, 0, 1))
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
        verdict = Text(each.verdict, _STYLES[each.verdict])
        names = (each.subject, *[each.variant] * has_variants, each.dtype)
        table.add_row(*names, verdict, *(figures if each.elements else ()))
    return table


def _not_passed(result: Result) -> list[str]:
    return [f"{result.verdict}: {result.reason}"] if result.verdict in ("skip", "undecided") else []


def _grouped(
    results: Sequence[Result], lines_of: Callable[[Result], Iterable[str]]
) -> Iterator[str]:
    """Each line once, followed by the rows that it holds for, unless it holds for all."""
    rows = defaultdict(list)
    for result in results:
        for line in lines_of(result):
            rows[line].append(result)
    for line, having in rows.items():
        yield f"  {line}" + (
            "" if len(having) == len(results) else f"\n    {_name(having, results)}"
        )


def _name(rows: Sequence[Result], results: Sequence[Result]) -> str:
    """A short name for some of the rows. A path is named only where its siblings differ."""
    dtypes = defaultdict(list)
    for row in rows:
        siblings = (x for x in results if (x.subject, x.dtype) == (row.subject, row.dtype))
        is_shared = all(x in rows or (x.verdict == "skip" != row.verdict) for x in siblings)
        dtypes[row.subject if is_shared else f"{row.subject} {row.variant}"].append(row.dtype)
    subjects = defaultdict(list)
    for subject, names in dtypes.items():
        subjects[", ".join(dict.fromkeys(names))].append(subject)
    return "; ".join(f"{', '.join(each)} in {names}" for names, each in subjects.items())


def _failures(results: Sequence[Result]) -> Iterator[tuple[Result, list[str]]]:
    """One failure for each case, with the other formats in which the same case fails."""
    alike = defaultdict(list)
    for result in results:
        if case := result.counterexample:
            where = (case.problem, case.shapes, case.options, case.conditions, case.causes)
            alike[result.subject, result.variant, repr(where)].append(result)
    yield from ((first, [each.dtype for each in rest]) for first, *rest in alike.values())
