"""A check's report as one HTML page."""

from collections import defaultdict

from truestep.auditing.report import AuditReport
from truestep.judge.results import Report, Result
from truestep.models.report import ModelReport
from truestep.reports import check_text, heat_map
from truestep.reports.pages import page

_ORDER = ("fail", "undecided", "pass", "skip")
_OPEN_FAILURES = 4  # the rest are folded away
_BASES = {
    "bound": "This rests on the bound, which is a proof: no admitted rounding gives this value.",
    "noise": "This rests on the noise, which is no proof: the errors are far larger than, or lean "
    "unlike, those of the noisiest admitted rounding.",
}


def render(report: Report) -> str:
    rows = sorted(report.results, key=lambda x: (_ORDER.index(x.verdict), x.expected is not None))
    failures = [each for each in rows if each.counterexample]
    grid: defaultdict[tuple[str, str], defaultdict[str, list[Result]]]
    grid = defaultdict(lambda: defaultdict(list))
    for each in rows if len(rows) > check_text.MOST_ROWS else ():
        grid[each.name, each.variant][each.dtype].append(each)
    numbers = {id(each): at for at, each in enumerate(failures, 1)}
    return page(
        "check.html",
        report=report,
        text=check_text,
        # An audit's verdict also rests on what it skipped, which no row shows.
        audit=str(report) if isinstance(report, AuditReport) else "",
        model=report if isinstance(report, ModelReport) else None,
        rows=rows,
        grid=grid,
        dtypes=list(dict.fromkeys(each.dtype for each in report.results)),
        failures=failures,
        open_failures=_OPEN_FAILURES,
        number_of=lambda result: numbers.get(id(result)),
        bases=_BASES,
        heat_map=heat_map,
    )
