"""Runs planned rows, in this process or in several. The results are the same, and in order."""

import gc
import multiprocessing
import signal
import time
from collections.abc import Generator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from itertools import groupby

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


def run_in_processes(
    plan: Plan, rows: Sequence[PlannedRow], jobs: int
) -> Generator[Result, None, None]:
    # A fork would inherit the target's threads and their locks.
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), _prepare, (plan,))
    # The rows of one subject stay together, since they share their generated cases.
    shares = [list(each) for _, each in groupby(range(len(rows)), lambda at: rows[at].subject)]
    if len(shares) < 4 * jobs:
        shares = [[at] for at in range(len(rows))]
    try:
        for results in pool.map(_run_rows, shares):
            yield from results
    except BrokenExecutor:
        raise TruestepError("a worker process died; --jobs 1 shows where") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _prepare(plan: Plan) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends a worker with no traceback
    _worker_rows.extend(plan.rows()[1])


def _run_rows(indices: Sequence[int]) -> list[Result]:
    # What is loaded by now lives on, and each full collection would walk all of it again.
    gc.freeze()
    results = [_worker_rows[each].run() for each in indices]
    gc.collect()
    return results
