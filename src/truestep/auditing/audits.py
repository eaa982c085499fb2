"""The settings and the course of an audit, whichever library's optimizer it is attached to."""

import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from truestep.auditing import judging
from truestep.auditing.hazards import Hazards
from truestep.auditing.judging import LOG, explain, explain_bias
from truestep.auditing.recording import (
    Begun,
    Coverage,
    Recorder,
    Sampler,
    Seen,
    Unjudged,
    View,
    Views,
    gather,
)
from truestep.auditing.report import AuditReport, BadStep, Skipped
from truestep.bounds.verdict import Tally
from truestep.core import attributes as read
from truestep.core.errors import UsageError, summarize
from truestep.core.files import PathLike, read_path
from truestep.core.formats import FLOAT32
from truestep.core.profiles import Assumptions, Profile, resolve_profile
from truestep.judge.failure import Failure
from truestep.judge.results import Counterexample, environment
from truestep.judge.steps import StepQuery
from truestep.spec.optim.rule import Rule


@dataclass(frozen=True)
class Settings:
    every: int
    sample: int | None
    seed: int
    profile: Profile | str | None
    cases: PathLike | None

    def __post_init__(self) -> None:
        for name, least in (("every", 1), ("sample", 1), ("seed", 0)):
            if (value := getattr(self, name)) is not None or name != "sample":
                object.__setattr__(self, name, read.at_least(name, value, least))
        profile = self.profile
        if "storage" in profile if isinstance(profile, str) else getattr(profile, "storage", None):
            raise UsageError("an audit takes the storage format from each tensor; leave it out")
        resolve_profile(profile, FLOAT32)
        if self.cases is not None and not os.path.isdir(read_path(self.cases)):
            raise UsageError(f"cases must be a folder that exists, or None, not {self.cases}")


_CAPTURED = "its step was captured in a CUDA graph, whose replays no audit can see"


class Audit:
    """A running audit. It ends with `close`, with its `with` block, or at the first failure."""

    def __init__(self, target: str, settings: Settings) -> None:
        self._target, self._settings = target, settings
        self._folder = None if settings.cases is None else Path(settings.cases).absolute()
        self._sampler = Sampler(settings.sample, settings.seed)
        self._recorder: Recorder | None = Recorder(self._sampler, settings.profile)
        self._begun: dict[str, Begun | str] | Exception | None = None
        self._rows: dict[tuple[Rule, Assumptions], judging.AuditRow] = {}
        self._hazards = Hazards()
        self._coverage: Coverage | None = None
        self._skipped: dict[tuple[str, str], Skipped] = {}
        self._failures: list[BadStep] = []
        self._errors: list[str] = []
        self._notes: list[str] = []
        self._steps = self._audited = self._overflowed = 0
        self._rank, self._world_size = _place()
        self._detach: list[Callable[[], None]] = []

    @property
    def report(self) -> AuditReport:
        """What has been found so far."""
        return AuditReport(
            results=[each.result(self._rank) for each in self._rows.values()],
            target=self._target,
            seed=self._settings.seed,
            environment=environment(),
            steps=self._steps,
            audited_steps=self._audited,
            overflowed_steps=self._overflowed,
            every=self._settings.every,
            sample=self._settings.sample,
            failures=list(self._failures),
            skipped=list(self._skipped.values()),
            hazards=self._hazards.found(self._rank),
            errors=list(self._errors),
            notes=[*self._notes, *(x for each in self._rows.values() for x in each.notes())],
            ranks=[] if self._rank is None else [self._rank],
            world_size=self._world_size,
        )

    def gather(self) -> AuditReport:
        """The merged report of all ranks. Under `torch.distributed`, every rank must call it."""
        if self._world_size is None:
            return self.report
        reports = [self.report] * self._world_size
        sys.modules["torch.distributed"].all_gather_object(reports, reports[0])
        return AuditReport.merge(reports)

    def close(self) -> None:
        """Detaches it and frees its snapshots. The report stays."""
        self._stop()
        while self._detach:
            self._detach.pop()()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _is_due(self) -> bool:
        """Whether the step that is now being taken is to be audited."""
        return self._recorder is not None and self._steps % self._settings.every == 0

    def _stop(self) -> None:
        self._recorder = self._begun = None

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """A fault of the audit ends the audit, loudly, and not the run."""
        try:
            with np.errstate(all="ignore"):
                yield
        except Exception as error:
            where = "" if self._rank is None else f" on rank {self._rank}"
            self._errors.append(f"it stopped in step {self._steps}{where}: {summarize(error)}")
            self._stop()
            LOG.exception("truestep: the audit stopped on an error; the run goes on unaudited")

    def _skip_captured(self, names: Iterable[str]) -> None:
        """Call it in place of `_begin`, whatever `every` is. To read a tensor ends a capture."""
        self._begun = None
        for name in names if self._recorder else ():
            self._skip(name, _CAPTURED, self._steps + 1)

    def _begin(self, views: Callable[[], Views]) -> None:
        """Call it once the gradients are known. It may be called again for the same step."""
        if self._coverage and self._recorder:
            with self._guarded():
                for name, reason in self._coverage.uncovered(self._is_due):
                    self._skip(name, reason, self._steps + 1)
        if not (self._is_due and (recorder := self._recorder)):
            return
        try:
            with np.errstate(all="ignore"):
                self._begun = {
                    name: x if isinstance(x, str) else recorder.begin(name, x, self._steps + 1)
                    for name, x in views().items()
                    if isinstance(x, str) or math.prod(x.arrays["param"].shape)
                }
        except Exception as error:
            self._begun = error  # it counts only if the optimizer itself takes these arguments

    def _end(self, views: Callable[[], Views], has_overflowed: bool = False) -> None:
        """Call it after each step that was taken."""
        begun, self._begun = self._begun, None
        self._steps += 1
        if begun is None:
            return
        with self._guarded():
            if isinstance(begun, Exception):
                raise begun
            self._audited += 1
            self._overflowed += has_overflowed
            old = {name: x.view for name, x in begun.items() if isinstance(x, Begun)}
            for batch in judging.batches(self._pair(begun, views())):
                if self._recorder:
                    self._judge(batch, old)
            if self._coverage and self._recorder:
                self._coverage.mark()

    def _pair(self, begun: dict[str, Begun | str], views: Views) -> Iterator[Seen]:
        for name, each in begun.items():
            if isinstance(each, str):
                self._skip(name, each)
            elif self._recorder:
                try:
                    yield self._recorder.end(name, each, views.get(name, "it left the optimizer"))
                except Unjudged as why:
                    self._skip(name, str(why))

    def _judge(self, batch: Sequence[Seen], old: dict[str, View]) -> None:
        first, tally = batch[0].step, Tally()
        query = first.query()
        try:
            judging.judge(batch, query, tally)
        except Failure as failure:
            place = (self._steps, self._rank, self._folder)
            bad, found = explain(batch[failure.tensor or 0], failure, *place)
            return self._fail(self._row(batch[0], tally), bad, found)
        if first.is_idle:
            return
        row = self._row(batch[0], tally)
        if first.assumptions.parameter_rounding == "stochastic":
            try:
                row.fairness.judge(batch, query)
            except Failure as failure:
                seen = batch[failure.tensor or 0]
                return self._fail(row, *explain_bias(seen, failure, self._steps, self._rank))
        for each in batch:
            self._hazards.note_numbers(each, self._steps)
            if tally.total("undecided"):
                self._hazards.note_non_finite(each, self._steps)
                if not judging.is_decided(each, query, tally):
                    self._skip(each.name, "over 1% of its elements have no finite bound")
        if not first.couples:
            self._follow(batch, query, [old[each.name] for each in batch])

    def _fail(self, row: judging.AuditRow, bad: BadStep, found: Counterexample) -> None:
        row.counterexample = found
        self._failures.append(bad)
        self._stop()
        LOG.error("truestep: the audit failed, and ends, at %r", str(bad))

    def _row(self, seen: Seen, tally: Tally) -> judging.AuditRow:
        key = (seen.step.rule, seen.step.assumptions)
        row = self._rows.setdefault(key, judging.AuditRow(*key))
        row.add(tally, self._steps)
        return row

    def _follow(self, batch: Sequence[Seen], query: StepQuery, views: Sequence[View]) -> None:
        steps = {}
        for each, view in zip(batch, views, strict=True):
            followed = self._sampler.followed(each.name, math.prod(each.shape))
            places = followed if each.positions is None else each.positions.searchsorted(followed)
            step = steps[each.name] = each.step.take(places)
            if view.grad_scale is None:  # a step that unscales is meant to store the result
                now = gather(view.arrays["grad"], followed)
                self._hazards.note_gradient(each.name, step.before.arrays["grad"], now, self._steps)
        self._hazards.follow(steps, query, all(x.terms.decays_apart for x in views))

    def _skip(self, name: str, reason: str, step: int | None = None) -> None:
        if old := self._skipped.get((name, reason)):
            self._skipped[name, reason] = replace(old, steps=old.steps + 1)
            return
        if all(each != reason for _, each in self._skipped):
            LOG.warning("truestep: the audit skips %r, and any like it: %r", name, reason)
        self._skipped[name, reason] = Skipped(
            tensor=name, reason=reason, first_step=step or self._steps, steps=1, rank=self._rank
        )


def _place() -> tuple[int | None, int | None]:
    """This process's rank, and how many there are."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None, None
