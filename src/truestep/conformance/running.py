"""Runs planned rows, in this process or in several. The results are the same, and in order."""

import multiprocessing
import signal
import time
from collections.abc import Generator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor

from truestep.conformance.plan import Plan, PlannedRow
from truestep.conformance.results import Result
from truestep.core.errors import TruestepError

_worker_rows: list[PlannedRow] = []


def run_here(rows: Sequence[PlannedRow], budget: float | None) -> Generator[Result, None, None]:
    began = time.monotonic()
    for done, row in enumerate(rows):
        now = time.monotonic()
        # Each row gets an equal share of what is left.
        yield row.run(None if budget is None else now + (began + budget - now) / (len(rows) - done))


def run_in_processes(plan: Plan, count: int, jobs: int) -> Generator[Result, None, None]:
    # A fork would inherit the target's threads and their locks.
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), _prepare, (plan,))
    try:
        # The formats of one subject stay together, since they share their generated cases.
        together = len(plan.setups) if count > jobs * len(plan.setups) else 1
        yield from pool.map(_run_row, range(count), chunksize=together)
    except BrokenExecutor:
        raise TruestepError("a worker process died; --jobs 1 shows where") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _prepare(plan: Plan) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends a worker with no traceback
    _worker_rows.extend(plan.rows()[1])


def _run_row(index: int) -> Result:
    return _worker_rows[index].run()
