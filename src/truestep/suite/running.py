"""Runs a plan's rows, in this process or in supervised workers. The results are the same."""

import gc
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any

from truestep.adapters.watching import FATAL_KINDS, Death, Phase
from truestep.core.cores import usable_cores
from truestep.core.errors import TruestepError
from truestep.judge.results import Counterexample, Report, Result, environment
from truestep.suite.catalog import is_library
from truestep.suite.expected import Gate
from truestep.suite.plan import Plan, PlannedRow
from truestep.suite.row import OUT_OF_MEMORY
from truestep.suite.workers import Task, Worker, WorkerDied, fatal_error, finish

# Called before each row with the number of rows done, the number in all, and the row's title.
Progress = Callable[[int, int, str], None]
Environment = Mapping[str, Any]

# A process takes as long to start as this many rows take to run.
_ROWS_PER_JOB = 12
# Probing goes on past so many fatal calls, each of which may cost a whole timeout.
_MOST_FATAL_PROBES = 2
# Each step of shrinking a crash costs a new worker, which must import the target.
_MOST_DEATHS_IN_A_ROW = 5
_worker_rows: list[PlannedRow] = []


@dataclass(frozen=True)
class Run:
    plan: Plan
    gate: Gate | None
    budget: float | None
    progress: Progress | None

    def here(self) -> Report:
        name, rows = _planned(self.plan, self.gate)
        results, began = [], time.monotonic()
        for done, row in enumerate(rows):
            results.append(row.run(self.begin_row(began, done, len(rows), row.title)))
        return Report(results=results, target=name, environment=environment(self.plan.device))

    def supervised(self, first: Worker, jobs: int | None) -> Report:
        """The target is never loaded in this process. With no `jobs`, a library gets every core."""
        supervisor = _Supervisor(self)
        finish(supervisor.plan(first))
        rows = supervisor.blanks
        if jobs is None:  # a user's own target may not expect to be run twice at once
            jobs = usable_cores() if is_library(self.plan.target) else 1
            jobs = min(jobs, len(rows) // _ROWS_PER_JOB)
        # The rows of one subject stay together, since they share their generated cases.
        shares = [list(each) for _, each in groupby(range(len(rows)), lambda x: rows[x].subject)]
        queue = deque(shares if len(shares) >= 4 * jobs else ([at] for at in range(len(rows))))
        with ExitStack() as stack:
            others = [stack.enter_context(first.another()) for _ in range(min(jobs, len(rows)) - 1)]
            finish(*(supervisor.work(each, queue) for each in (first, *others)))
        return supervisor.report()

    def begin_row(self, began: float, done: int, total: int, title: str) -> float | None:
        """Gives its deadline. Each row gets an equal share of what is left of the budget."""
        if self.progress:
            self.progress(done, total, title)
        now = time.monotonic()
        return None if self.budget is None else now + (began + self.budget - now) / (total - done)


@dataclass
class _Supervisor:
    run: Run
    name: str = ""
    blanks: Sequence[Result] = ()  # one for each row, with its names alone
    fatal_probes: list[Death] = field(default_factory=list)
    results: dict[int, Result] = field(default_factory=dict)
    environment: Environment = field(default_factory=dict)
    began: float = 0.0
    begun: int = 0

    def plan(self, worker: Worker) -> Task[None]:
        """A fatal probe narrows nothing, so that the rows can show the fault with a case."""
        deaths, job = self.fatal_probes, partial(_load_rows, self.run.plan, self.run.gate)
        while True:
            try:
                self.name, self.blanks, self.environment = yield from worker.call(job, deaths)
                break
            except WorkerDied as died:
                deaths.append(replace(died.death, skips_rest=len(deaths) + 1 >= _MOST_FATAL_PROBES))
                if died.death.phase != Phase.CALL or len(deaths) > _MOST_FATAL_PROBES:
                    raise self._probe_error(deaths[0]) from None
            except TruestepError:
                if deaths:
                    raise self._probe_error(deaths[0]) from None
                raise
        self.began = time.monotonic()

    def work(self, worker: Worker, queue: deque[list[int]]) -> Task[None]:
        while queue:
            for at in queue.popleft():
                title, total = self.blanks[at].title, len(self.blanks)
                deadline = self.run.begin_row(self.began, self.begun, total, title)
                self.begun += 1
                self.results[at] = yield from self._row(worker, at, deadline)

    def report(self) -> Report:
        results = [self.results[at] for at in range(len(self.blanks))]
        if self.fatal_probes:
            if not any(map(_is_fatal, results)):
                raise self._probe_error(self.fatal_probes[0])
            note = f"it {self.fatal_probes[0].what} in a probe of which inputs it takes"
            results = [replace(each, notes=[*each.notes, note]) for each in results]
        return Report(results=results, target=self.name, environment=self.environment)

    def _row(self, worker: Worker, at: int, deadline: float | None) -> Task[Result]:
        """After a death in a probe, the cases are run; after one in a case, that is shrunk."""
        deaths: list[Death] = []
        while True:
            yield from self._revive(worker)
            try:
                result, seen = yield from worker.call(partial(_run_row, at, deadline), deaths)
            except WorkerDied as died:
                death = died.death
                if deaths and (death.case is None or _is_last(deaths[-1])):
                    break
                is_cheap = (death.kind, death.phase) == ("crash", Phase.CALL)
                may_shrink = is_cheap and len(deaths) + 1 < _MOST_DEATHS_IN_A_ROW
                deaths.append(replace(death, skips_rest=True, may_shrink=may_shrink))
                continue
            except TruestepError:
                if deaths:
                    break
                raise
            versions = {**self.environment["versions"], **seen["versions"]}
            threads = {**self.environment["threads"], **seen["threads"]}
            self.environment = {**seen, "versions": versions, "threads": threads}
            if deaths and not _is_fatal(result) and OUT_OF_MEMORY not in result.reason:
                break
            return result
        return _failed(self.blanks[at], deaths[-1])

    def _revive(self, worker: Worker) -> Task[None]:
        if not worker.is_running:
            try:
                job = partial(_load_rows, self.run.plan, None)
                yield from worker.call(job, self.fatal_probes)
            except WorkerDied as died:
                raise self._probe_error(died.death) from None

    def _probe_error(self, death: Death) -> TruestepError:
        return fatal_error(self.run.plan.target, death, "probed")


def _is_last(death: Death) -> bool:
    """Whether the next worker has only to describe it."""
    return death.case is not None and not death.may_shrink


def _is_fatal(result: Result) -> bool:
    return result.counterexample is not None and result.counterexample.kind in FATAL_KINDS


def _failed(blank: Result, death: Death) -> Result:
    """For a death that no worker could describe."""
    condition = "a probe, and none of the cases" if death.case is None else repr(death.case)
    found = Counterexample(
        problem=death.problem, kind=death.kind, shapes=(), elements=0, conditions=[condition]
    )
    return replace(blank, verdict="fail", reason=death.problem, counterexample=found)


def _planned(plan: Plan, gate: Gate | None) -> tuple[str, list[PlannedRow]]:
    name, rows = plan.rows()
    if gate:
        gate.check_before(plan, name, rows)
    return name, rows


def _load_rows(plan: Plan, gate: Gate | None) -> tuple[str, list[Result], Environment]:
    name, _worker_rows[:] = _planned(plan, gate)
    return name, [each.skipped("") for each in _worker_rows], environment(plan.device)


def _run_row(at: int, deadline: float | None) -> tuple[Result, Environment]:
    # What is loaded by now lives on, and each full collection would walk all of it again.
    gc.freeze()
    gc.set_threshold(50_000)  # a row makes many small objects, and few cycles
    result = _worker_rows[at].run(deadline)
    gc.collect()
    return result, environment(_worker_rows[at].setup.device)
