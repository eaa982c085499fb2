"""The words of a check's report, which the terminal and the page share."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

from truestep.core.op_table import OPS
from truestep.judge.results import Report, Result

VERDICTS = ("pass", "fail", "undecided", "skip")
FIGURES = ("elements", "undecided", "telling", "worst")
MOST_ROWS = 32  # beyond this, the formats of a subject share a line
_LONGEST_SUBJECT = 16


def run(report: Report) -> str:
    """What was checked, and where."""
    seed = "" if report.seed is None else f", seed {report.seed}"
    return f"{report.target}{_place(report)}{seed}"


def counts(report: Report) -> str:
    found: Counter[str] = Counter(each.verdict for each in report.results)
    text = ", ".join(f"{found[each]} {each}" for each in VERDICTS if found[each])
    if report.expectations:
        surprises = len(report.expectations.surprises)
        text += f"; {surprises} not as expected" if surprises else "; all as expected"
    return text


def subject(result: Result) -> str:
    """A long name of an op gives way to its alias, which `--op` takes too."""
    is_long = len(result.subject) > _LONGEST_SUBJECT and result.subject in OPS
    return (*OPS[result.subject].aliases, result.subject)[0] if is_long else result.name


def figures(result: Result) -> tuple[str, ...]:
    """One for each of `FIGURES`, or none if no element was judged."""
    counted = f"{result.elements:,}", f"{result.undecided:,}"
    shares = f"{result.telling_share:.0%}", f"{result.worst_ratio:.3g}"
    return (*counted, *shares) if result.elements else ()


def remarks(report: Report) -> dict[str, dict[str, str]]:
    """Under each heading, each line once, with the rows that it holds for unless that is all."""
    file = report.expectations.file if report.expectations else ""
    sections: dict[str, Callable[[Result], Iterable[str]]] = {
        f"* Expected in {file}": _expected,
        "Not passed": _not_passed,
        "Notes": Result.remarks,
        "Hazards, which conform but may hurt": lambda result: result.hazards,
    }
    return {heading: _grouped(report.results, each) for heading, each in sections.items()}


def _expected(result: Result) -> list[str]:
    """A reason stays on one line, so that it cannot pose as a line of the report."""
    return [f"{result.verdict}: {' '.join(result.expected.split())}"] if result.expected else []


def _not_passed(result: Result) -> list[str]:
    is_shown = result.verdict in ("skip", "undecided") and result.expected is None
    return [f"{result.verdict}: {result.reason}"] if is_shown else []


def _grouped(
    results: Sequence[Result], lines_of: Callable[[Result], Iterable[str]]
) -> dict[str, str]:
    rows = defaultdict(list)
    for result in results:
        for line in lines_of(result):
            rows[line].append(result)
    return {line: _name(x, results) if len(x) < len(results) else "" for line, x in rows.items()}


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


def _place(report: Report) -> str:
    if report.environment.get("device") == "cuda-host":
        return " on the CPU, through a stand-in for a GPU"
    return f" on {report.environment['gpu']}" if "gpu" in report.environment else ""
