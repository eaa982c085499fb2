"""The jobs of a run, and the file that keeps their results."""

import json
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch

from power.candidates import Candidate, mechanical_rewritings, mutants, spelled_out_rewritings
from power.judging import Record, judge_mutant, judge_ours, judge_rewriting
from power.subjects import SUBJECTS
from truestep.core.errors import UsageError
from truestep.core.files import write_json
from truestep.core.formats import BFLOAT16, FLOAT32, Format

WIDTH_FORMATS = (FLOAT32, BFLOAT16)
_SCHEMA = 1


@dataclass(frozen=True)
class Job:
    role: str  # "mutant", "rewriting" or "ours"
    candidate: Candidate
    setting: str
    judge: Callable[[], Record]

    @property
    def name(self) -> str:
        return f"{self.role} {self.candidate.name} [{self.setting}]"


def plan(subjects: Sequence[str], sample: int, seeds: int, format: Format) -> list[Job]:
    """Those of a subject come together, since they share its trials and the suite's cases."""
    jobs = [
        Job("mutant", each, format.name, partial(judge_mutant, each, format))
        for name in subjects
        for each in mutants(SUBJECTS[name], sample)
    ]
    correct = [*spelled_out_rewritings(), *mechanical_rewritings(subjects, sample)]
    jobs += [
        Job("rewriting", each, f"seed {seed}", partial(judge_rewriting, each, seed))
        for seed in range(seeds)
        for each in correct
        if each.subject in subjects
    ]
    jobs += [
        Job("ours", Candidate(name, "compiled", "impl"), x.name, partial(judge_ours, name, x))
        for name in subjects
        for x in WIDTH_FORMATS
    ]
    return sorted(jobs, key=lambda job: subjects.index(job.candidate.subject))


def run(jobs: Sequence[Job], processes: int) -> Iterator[Record]:
    """The results, in order. Candidates patch our functions, so threads would not do."""
    if processes == 1:
        yield from map(_result, jobs)
        return
    pool = ProcessPoolExecutor(processes, get_context("spawn"), torch.set_num_threads, (1,))
    try:
        yield from pool.map(_result, jobs, chunksize=8)
    finally:
        pool.shutdown(cancel_futures=True)


def load(path: Path) -> dict[str, Record]:
    if not path.exists():
        return {}
    try:
        saved = json.loads(path.read_text())
        if saved["schema"] == _SCHEMA:
            return dict(saved["jobs"])
    except (OSError, ValueError, KeyError, TypeError):
        pass
    raise UsageError(f"{path} holds no results of this command")


def save(results: dict[str, Record], path: Path) -> None:
    write_json({"schema": _SCHEMA, "jobs": results}, path)


def _result(job: Job) -> Record:
    each, start = job.candidate, time.process_time()
    about = {"role": job.role, "name": each.name, "subject": each.subject, "kind": each.kind}
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        verdicts = job.judge()
    return about | verdicts | {"seconds": round(time.process_time() - start, 2)}
