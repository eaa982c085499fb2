"""`python -m whole_models`, with proofs_tests/ on the path: the verdicts on whole models."""

from collections import Counter

import torch
import typer

from whole_models import verdicts
from whole_models.layer_faults import CORRECT_PATCHES, LAYER_FAULTS
from whole_models.loop_faults import CORRECT_LOOPS, LOOP_FAULTS
from whole_models.models import MODELS

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
_EVERY = ",".join(verdicts.MODES)


def _tally(mode, outcomes, usual):
    counts = Counter()
    for name, outcome in outcomes:
        counts[outcome] += 1
        if outcome not in usual:
            print(f"{mode:10}{name}: {outcome}", flush=True)
    print(f"{mode}: of {counts.total()}, {dict(counts)}", flush=True)


@app.command()
def score(modes: str = _EVERY):
    """Each fault. A model gets its reference if the fault's author says so, or else on a miss."""

    def outcomes(mode):
        for fault in LAYER_FAULTS:
            for has_reference in (False, True)[fault.needs_reference :]:
                report = verdicts.of_patch(fault, mode, has_reference)
                if found := verdicts.failures_of(report, fault.model, fault.module):
                    break
            named = "named with a reference" if has_reference else "named"
            missed = f"fails as {found}" if found else "missed"
            yield fault.name, named if verdicts.is_named(report, fault) else missed
        for loop in LOOP_FAULTS:
            yield loop.name, f"loop: {verdicts.of_loop(loop, mode).verdict}"

    torch.set_num_threads(1)
    for mode in modes.split(","):
        _tally(mode, outcomes(mode), ("named", "named with a reference", "loop: fail"))


@app.command("false-alarms")
def false_alarms(modes: str = _EVERY, seed: int = 1):
    """The plain models, the correct patches with a reference and without, and the correct loops."""

    def outcome(report, name):
        if found := verdicts.failures_of(report, name):
            return f"fails as {found}"
        return "undecided" if report.open_rows() else "pass"

    def outcomes(mode):
        for name in MODELS:
            yield name, outcome(verdicts.of_model(name, mode, seed), name)
        for patch in CORRECT_PATCHES:
            for each in (False, True):
                report = verdicts.of_patch(patch, mode, each, seed)
                yield patch.name + " with a reference" * each, outcome(report, patch.model)
        for loop in CORRECT_LOOPS:
            yield loop.name, verdicts.of_loop(loop, mode, seed).verdict

    torch.set_num_threads(1)
    for mode in modes.split(","):
        _tally(mode, outcomes(mode), ("pass",))


if __name__ == "__main__":
    app()
