"""The settings and the course of an audit, whichever library's optimizers it is attached to."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from truestep.auditing import judging, replicas
from truestep.auditing.coverage import Coverage, Parameters
from truestep.auditing.findings import Findings
from truestep.auditing.judging import LOG
from truestep.auditing.recording import Begun, Recorder, Sampler, Seen
from truestep.auditing.report import AuditReport, Skipped
from truestep.auditing.views import Unjudged, View, Views
from truestep.core import attributes as read
from truestep.core.errors import UsageError, summarize
from truestep.core.files import PathLike, read_path
from truestep.core.formats import FLOAT32
from truestep.core.lru_cache import fleeting
from truestep.core.profiles import Profile, resolve_profile
from truestep.judge.results import environment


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


_CAPTURED = Unjudged(
    "its step was captured in a CUDA graph, whose replays no audit can see",
    "audit some steps that are not captured, and close the audit before the capture",
)


class Auditor:
    """What the optimizers of one audit share."""

    def __init__(self, settings: Settings) -> None:
        self.settings, (self.rank, self.world_size) = settings, _place()
        sampler = Sampler(settings.sample, settings.seed)
        folder = None if settings.cases is None else Path(settings.cases).absolute()
        self.recorder: Recorder | None = Recorder(sampler, settings.profile)
        self.findings, self.coverage = Findings(sampler, self.rank, folder), Coverage(sampler)
        self.courses: list[Course] = []

    @property
    def steps(self) -> int:
        return max((each.steps for each in self.courses), default=0)

    def stop(self) -> None:
        self.recorder = None
        for each in self.courses:
            each.abandon()

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """A fault of the audit ends the audit, loudly, and not the run. So does a failure."""
        try:
            with np.errstate(all="ignore"):
                yield
        except Exception as error:
            where = "" if self.rank is None else f" on rank {self.rank}"
            self.findings.errors.append(
                f"it stopped in step {self.steps}{where}: {summarize(error)}"
            )
            self.stop()
            LOG.exception("truestep: the audit stopped on an error; the run goes on unaudited")
        if self.findings.failures:
            self.stop()


class Course:
    """The steps of one optimizer, which holds the tensors that `names` gives."""

    def __init__(
        self,
        auditor: Auditor,
        names: Callable[[], Iterable[str]] = tuple,
        parameters: Parameters | None = None,
    ) -> None:
        self._auditor, self._findings = auditor, auditor.findings
        self.names, self._parameters = names, parameters
        self.steps = self.audited = self.overflowed = 0
        self._begun: tuple[Views, list[Begun]] | Exception | None = None
        auditor.courses.append(self)

    @property
    def is_due(self) -> bool:
        """Whether the step that is being taken, or else the next, is to be audited."""
        return self._auditor.recorder is not None and self.steps % self._auditor.settings.every == 0

    def abandon(self) -> None:
        self._begun = None

    def skip_captured(self) -> None:
        """Call it in place of `begin`, whatever `every` is. To read a tensor ends a capture."""
        self.abandon()
        for name in self.names() if self._auditor.recorder else ():
            self._findings.skip(name, _CAPTURED, self.steps + 1)

    def begin(self, views: Callable[[], Views]) -> None:
        """Call it once the gradients are known. It may be called again for the same step."""
        auditor, number = self._auditor, self.steps + 1
        if self._parameters and auditor.recorder:
            # What no optimizer holds is looked at by the first to reach each step.
            leads = self.steps == auditor.steps
            with auditor.guarded():
                for name, why in auditor.coverage.uncovered(self._parameters, self.is_due, leads):
                    self._findings.skip(name, why, number)
        if not (self.is_due and (recorder := auditor.recorder)):
            return
        try:
            with np.errstate(all="ignore"), fleeting():
                every = views()
                judged = {name: x for name, x in every.items() if isinstance(x, View)}
                self._begun = every, recorder.begin(judged, number)
        except Exception as error:
            self._begun = error  # it counts only if the optimizer itself takes these arguments

    def end(self, views: Callable[[], Views], has_overflowed: bool = False) -> None:
        """Call it after each step that was taken."""
        auditor, begun, self._begun = self._auditor, self._begun, None
        self.steps += 1
        if begun is None or not (recorder := auditor.recorder):
            return
        with auditor.guarded(), fleeting():
            if isinstance(begun, Exception):
                raise begun
            self.audited += 1
            self.overflowed += has_overflowed
            for batch in judging.batches(self._paired(recorder, *begun, views())):
                self._findings.judge(batch, self.steps, auditor.settings.every)
                if self._findings.failures:
                    return
            if self._parameters:
                auditor.coverage.mark(self._parameters)

    def _paired(
        self, recorder: Recorder, before: Views, begun: Sequence[Begun], after: Views
    ) -> Iterator[Seen]:
        for name, view in before.items():
            if isinstance(view, Unjudged):
                self._findings.skip(name, view, self.steps)
        for found in (x for each in begun for x in recorder.end(each, after)):
            if isinstance(found, Seen):
                yield found
            else:
                self._findings.skip(*found, self.steps)


class Audit:
    """A running audit. It ends with `close`, with its `with` block, or at the first failure."""

    def __init__(self, target: str, settings: Settings) -> None:
        self._target, self._auditor = target, Auditor(settings)
        self._detach: list[Callable[[], None]] = []

    @property
    def report(self) -> AuditReport:
        """What has been found so far."""
        auditor, found, settings = self._auditor, self._auditor.findings, self._auditor.settings
        return AuditReport(
            results=[each.result(auditor.rank) for each in found.rows.values()],
            target=self._target,
            seed=settings.seed,
            environment=environment(),
            steps=auditor.steps,
            audited_steps=max(each.audited for each in auditor.courses),
            overflowed_steps=max(each.overflowed for each in auditor.courses),
            every=settings.every,
            sample=settings.sample,
            failures=list(found.failures),
            skipped=[*found.skipped.values(), *self._unstepped()],
            hazards=found.hazards.found(auditor.rank),
            errors=list(found.errors),
            notes=[*found.notes, *(x for each in found.rows.values() for x in each.notes())],
            ranks=[] if auditor.rank is None else [auditor.rank],
            world_size=auditor.world_size,
        )

    def gather(self) -> AuditReport:
        """The merged report of all ranks, which also fails if their replicas differ.

        Under `torch.distributed`, every rank must call it.
        """
        if (count := self._auditor.world_size) is None:
            return self.report
        held = self._replicas()  # first, since an error in it belongs in the report
        every = [(self.report, held)] * count
        sys.modules["torch.distributed"].all_gather_object(every, every[0])
        merged = AuditReport.merge(report for report, _ in every)
        if merged.failures:  # which may itself have parted the replicas
            return merged
        failures, skipped = replicas.compared([each for _, each in every], merged.steps)
        for each in failures:
            LOG.error("truestep: the audit failed at %r", str(each))
        return replace(merged, failures=failures, skipped=[*merged.skipped, *skipped])

    def close(self) -> None:
        """Detaches it and frees its snapshots. The report stays."""
        self._auditor.stop()
        while self._detach:
            self._detach.pop()()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _replicas(self) -> replicas.Held:
        """The parameters of which other ranks may hold a copy."""
        return {}

    def _unstepped(self) -> list[Skipped]:
        """One optimizer's pass says nothing of another that never stepped."""
        auditor = self._auditor
        if not auditor.steps or auditor.findings.failures:
            return []
        return [
            Skipped(
                tensor=name,
                reason="its optimizer took no step",
                remedy="call that optimizer's step, or leave it out of the audit",
                first_step=1,
                steps=auditor.steps,
                rank=auditor.rank,
            )
            for course in auditor.courses
            if not course.steps
            for name in course.names()
        ]


def _place() -> tuple[int | None, int | None]:
    """This process's rank, and how many there are."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None, None
