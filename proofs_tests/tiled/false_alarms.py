"""truestep's verdicts on correct kernels, none of which should be `fail`."""

import multiprocessing
import time
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import torch
from rich.table import Table

from tiled import plain
from tiled.calls import check, excess
from tiled.sources import SOURCES
from tiled.trials import Trial

_VERDICTS = ("pass", "undecided", "fail", "error")


class Outcome(NamedTuple):
    trial: Trial
    verdict: str
    seconds: float
    worst_ratio: float | None = None
    noise_ratio: float | None = None
    detail: str = ""

    def __str__(self):
        ratios = {"worst_ratio": self.worst_ratio, "noise_ratio": self.noise_ratio}
        shown = [f"{name} {ratio:.3g}" for name, ratio in ratios.items() if ratio is not None]
        return "  ".join([self.verdict, *shown, self.trial.name, self.detail]).rstrip()


def _judge(trial):
    call, results = trial.run()
    start = time.perf_counter()
    try:
        result = check(call, results, SOURCES[trial.source].profile)
    except Exception as error:  # It is counted and shown, and the other trials still run.
        return Outcome(trial, "error", time.perf_counter() - start, detail=repr(error))
    seconds, detail = time.perf_counter() - start, ""
    if result.verdict == "fail":
        exact = plain.exact(call)
        rms, largest = excess(results, [x.to(call.dtype) for x in exact], exact)
        detail = f"(rms {rms:.3g}x and max {largest:.3g}x the error of rounding float64)"
    noise_ratio = getattr(result, "noise_ratio", None)
    return Outcome(trial, result.verdict, seconds, result.worst_ratio, noise_ratio, detail)


def _judge_all(trials):
    torch.set_num_threads(1)  # On several threads, torch rounds a sum's parts (docs/findings.md).
    return [_judge(trial) for trial in trials]


def _outcomes(trials, jobs):
    """One process takes all the trials of a source and an op, so that each is compiled once."""
    groups = defaultdict(list)
    for trial in trials:
        groups[trial.source, trial.op].append(trial)
    if jobs == 1:
        yield from map(_judge_all, groups.values())
        return
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        yield from pool.map(_judge_all, groups.values())


def _table(outcomes, field):
    groups = defaultdict(list)
    for outcome in outcomes:
        groups[getattr(outcome.trial, field)].append(outcome)
    table = Table(field, *_VERDICTS, "ms to judge")
    for name, group in sorted(groups.items()):
        counts = Counter(each.verdict for each in group)
        mean = 1000 * sum(each.seconds for each in group) / len(group)
        table.add_row(name, *(str(counts[verdict]) for verdict in _VERDICTS), f"{mean:.0f}")
    return table


def false_alarms(trials, jobs, console):
    """Prints the report, and returns how many trials failed or raised."""
    outcomes = []
    for group in _outcomes(trials, jobs):
        outcomes += group
        for outcome in group:
            if outcome.verdict in ("fail", "error"):
                console.print(str(outcome))
    for field in ("source", "op", "kind", "dtype"):
        console.print(_table(outcomes, field))
    for field in ("noise_ratio", "worst_ratio"):
        if rated := [each for each in outcomes if getattr(each, field) is not None]:
            console.print(f"The largest of {field}:")
            for outcome in sorted(rated, key=lambda each: -getattr(each, field))[:10]:
                console.print(f"  {outcome}")
    counts = Counter(each.verdict for each in outcomes)
    console.print(f"{len(outcomes)} trials: {counts['fail']} alarms, {counts['error']} errors.")
    if bad := counts["fail"] + counts["error"]:
        console.print("To run one alone, keep --seed and --trials, and add --only '#NUMBER:'.")
    return bad
