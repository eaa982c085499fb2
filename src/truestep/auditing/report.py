"""What an audit found."""

import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from truestep.bounds.verdict import Verdict
from truestep.core.errors import UsageError, escaped
from truestep.judge.results import Report, Result

_WIDTH = 100
_MOST_NAMED = 8


@dataclass(frozen=True, kw_only=True)
class BadStep:
    """The first thing that did not conform. If a row failed, its counterexample has more."""

    step: int  # counted from 1, since the audit was attached
    tensor: str
    output: str | None = None  # "param" or a buffer; None if no one element is at fault
    index: tuple[int, ...] | None = None
    problem: str
    causes: Sequence[str]
    case: str | None = None  # the file that `truestep check` replays
    rank: int | None = None

    def __str__(self) -> str:
        return f"step {self.step}, {_named(self.tensor, self.rank)}: {self.problem}"


@dataclass(frozen=True, kw_only=True)
class Skipped:
    tensor: str
    reason: str
    remedy: str = ""
    first_step: int
    steps: int
    rank: int | None = None


@dataclass(frozen=True, kw_only=True)
class Hazard:
    tensor: str
    kind: str
    effect: str
    remedy: str
    rank: int | None = None


@dataclass(frozen=True, kw_only=True)
class AuditReport(Report):
    """`results` has a row for each rule and format, and under `torch.distributed` for each rank."""

    steps: int = 0  # calls of the optimizer
    audited_steps: int = 0
    overflowed_steps: int = 0  # audited calls that a scaler told to change nothing
    every: int = 1
    sample: int | None = None
    failures: Sequence[BadStep] = ()  # at most one of each rank, the earliest first
    skipped: Sequence[Skipped] = ()
    hazards: Sequence[Hazard] = ()
    errors: Sequence[str] = ()  # faults in the audit itself
    notes: Sequence[str] = ()
    ranks: Sequence[int] = ()
    world_size: int | None = None

    @property
    def failure(self) -> BadStep | None:
        return next(iter(self.failures), None)

    @property
    def verdict(self) -> Verdict:
        """A pass only if something was judged and nothing was skipped."""
        judged = "fail" if self.failures else super().verdict
        return "undecided" if judged == "pass" and (self.skipped or self.errors) else judged

    def assert_passed(self) -> None:
        """For a test: raises AssertionError, with the whole report, unless it passed."""
        __tracebackhide__ = True
        if self.verdict != "pass":
            raise AssertionError(str(self))

    @staticmethod
    def merge(reports: Iterable["AuditReport"]) -> "AuditReport":
        """One report from those of several ranks."""
        every = sorted(reports, key=lambda each: list(each.ranks))
        ranks = [rank for each in every for rank in each.ranks]
        if not every or len(set(ranks)) < max(len(ranks), len(every)):
            raise UsageError("merging needs one report from each of some ranks")
        if len({(each.every, each.sample, each.world_size) for each in every}) > 1:
            raise UsageError("reports that differ in every, sample or world size cannot be merged")
        is_begun = any(each.audited_steps for each in every)
        unseen = [x for each in every if is_begun and not each.audited_steps for x in each.ranks]
        return replace(
            every[0],
            results=[x for each in every for x in each.results],
            steps=max(each.steps for each in every),
            audited_steps=max(each.audited_steps for each in every),
            overflowed_steps=max(each.overflowed_steps for each in every),
            failures=sorted((x for each in every for x in each.failures), key=lambda x: x.step),
            skipped=[x for each in every for x in each.skipped],
            hazards=[x for each in every for x in each.hazards],
            errors=[
                *(x for each in every for x in each.errors),
                *(f"it saw no step on rank {rank}" for rank in unseen),
            ],
            notes=list(dict.fromkeys(x for each in every for x in each.notes)),
            ranks=ranks,
        )

    def __str__(self) -> str:
        return "\n".join(map(escaped, _lines(self)))

    def __repr__(self) -> str:
        return f"<AuditReport: {_headline(self)!r}>"


def _headline(report: AuditReport) -> str:
    parts = [f"audit of {report.target}: {report.verdict}"]
    parts += [f"at {report.failure}"] if report.failure else []
    parts += [] if report.results else ["NOTHING WAS JUDGED"]
    if skipped := {(each.tensor, each.rank) for each in report.skipped}:
        parts.append(f"{len(skipped):,} TENSOR{'S' * (len(skipped) > 1)} SKIPPED")
    return ", ".join(parts + ["THE AUDIT STOPPED ON AN ERROR"] * bool(report.errors))


def _lines(report: AuditReport) -> Iterator[str]:
    yield _headline(report)
    yield f"  {_scope(report)}"
    yield "  judged: the optimizer's step only, and not the gradients that it was given"
    for row in report.results:
        yield from _wrapped(_row(row), 2)
        yield from _wrapped(f"resolution: {row.resolutions}", 4) * bool(row.resolution)
    for row in (each for each in report.results if each.counterexample):
        problem, *details = str(row.counterexample).splitlines()
        yield from (f"FAIL {problem}", *details)
    explained = {x.counterexample.problem for x in report.results if x.counterexample}
    for bad in (each for each in report.failures if str(each) not in explained):
        yield f"FAIL {bad}"
        yield from (line for each in bad.causes for line in _wrapped(each, 2))
    yield from (f"  replay with   truestep check {x.case}" for x in report.failures if x.case)
    skipped = defaultdict(list)
    for each in report.skipped:
        when = f"{each.steps:,} step{'s' * (each.steps > 1)} from step {each.first_step:,}"
        remedy = f": {each.remedy}" * bool(each.remedy)
        skipped[f"{each.reason} ({when}){remedy}"].append(_named(each.tensor, each.rank))
    hazards = defaultdict(list)
    for x in report.hazards:
        hazards[f"{x.kind}: {x.remedy}"].append(f"{_named(x.tensor, x.rank)} ({x.effect})")
    sections: dict[str, Mapping[str, Sequence[str]]] = {
        "SKIPPED, and so not known to be right": skipped,
        "Errors in the audit": dict.fromkeys(report.errors, ()),
        "Hazards, which conform but may hurt": hazards,
        "Notes": dict.fromkeys(report.notes, ()),
    }
    for heading, entries in sections.items():
        yield from [heading] * bool(entries)
        for text, names in entries.items():
            yield from _wrapped(text, 2)
            yield from (f"    {each}" for each in names[:_MOST_NAMED])
            yield from [f"    and {len(names) - _MOST_NAMED:,} more"] * (len(names) > _MOST_NAMED)


def _scope(report: AuditReport) -> str:
    parts = [f"{report.audited_steps:,} of {report.steps:,} steps"]
    parts += [f"one in {report.every:,}"] * (report.every > 1)
    parts += [f"{report.overflowed_steps:,} overflowed"] * bool(report.overflowed_steps)
    if report.sample:
        parts.append(f"a sample of {report.sample:,} elements of each tensor (seed {report.seed})")
    else:
        parts.append("all elements")
    if report.world_size:
        ranks = f"rank{'s' * (len(report.ranks) > 1)} {', '.join(map(str, report.ranks))}"
        is_whole = len(report.ranks) == report.world_size
        parts.append(
            f"all {report.world_size} ranks" if is_whole else f"only {ranks} of {report.world_size}"
        )
    return ", ".join(parts)


def _row(row: Result) -> str:
    verdict = f"{row.verdict} ({row.reason})" if row.verdict == "undecided" else row.verdict
    counts = f"{row.elements:,} values, {row.undecided:,} undecided"
    return f"{row.title}: {verdict}, {counts}, worst error {row.worst_ratio:.3g} of the allowed"


def _wrapped(text: str, indent: int) -> list[str]:
    margin = " " * indent
    return textwrap.wrap(text, _WIDTH, initial_indent=margin, subsequent_indent=margin)


def _named(tensor: str, rank: int | None) -> str:
    return tensor if rank is None else f"{tensor} on rank {rank}"
