"""`python -m fused`, with proofs_tests/ on the path: truestep's verdicts on the fused kernels."""

from collections import Counter, defaultdict
from typing import Annotated

import torch
import typer
from tiled.calls import DTYPES
from tiled.data import KINDS

from fused import KERNELS
from fused.verdicts import catcher_of, is_fault, verdict_of

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
Only = Annotated[str, typer.Option(help="Kernels whose names hold one of these words.")]
_EVERY = ",".join(DTYPES)
Dtypes = Annotated[str, typer.Option("--dtype", help="Formats, with commas between.")]


def _chosen(only, dtypes):
    torch.set_num_threads(1)
    kernels = [x for x in KERNELS if any(word in x.name for word in only.split() or [""])]
    if not kernels or not set(dtypes.split(",")) <= set(DTYPES):
        raise typer.BadParameter(f"no kernel holds {only!r}, or no format is called {dtypes!r}")
    return [(name, DTYPES[name], each) for name in dtypes.split(",") for each in kernels]


@app.command()
def score(only: Only = "", dtypes: Dtypes = _EVERY):
    """One `check_call` of each fault on normal data, and then the suite for what that misses."""
    counts = defaultdict(Counter)
    for name, dtype, subject in _chosen(only, dtypes):
        for fault in (each for each in subject.faults if is_fault(subject, each, dtype)):
            counts[name][catcher := catcher_of(subject, fault, dtype)] += 1
            if catcher != "one call":
                print(f"{catcher:11}{name:10}{subject.name}: {fault}", flush=True)
    for name, each in counts.items():
        print(f"{name}: of {each.total()} faults, caught by {dict(each)}")


@app.command("false-alarms")
def false_alarms(only: Only = "", dtypes: Dtypes = _EVERY, seed: int = 0):
    """Each correct kernel on each kind of data. Exits with 1 if one fails."""
    counts, worst = Counter(), 0.0
    for name, dtype, subject in _chosen(only, dtypes):
        for kind in (*KINDS, "activations"):
            report = verdict_of(subject, None, dtype, kind, seed, is_small=True)
            counts[report.verdict] += 1
            worst = max(worst, *(each.noise_ratio for each in report.results))
            if report.verdict != "pass":
                reasons = (f"{x.variant}: {x.reason}" for x in report.results if x.reason)
                print(f"{report.verdict:10}{name:10}{subject.name}, {kind}:", *reasons, flush=True)
    print(f"{dict(counts)}; the largest noise_ratio is {worst:.3g}")
    raise typer.Exit(int(counts["fail"] > 0))


if __name__ == "__main__":
    app()
