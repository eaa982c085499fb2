"""The measuring loop: runs one trial, and keeps what it saw."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from truestep.comparison.errors import Error, Updates, count_updates, error_of, pooled
from truestep.comparison.numbers import Array, difference, doubles, is_finite
from truestep.comparison.results import KINDS, Event, Kind, Memory
from truestep.comparison.trials import Arrays, Mutant, Trial, TrialError, layer_of
from truestep.core.errors import WorkLimitError

MEASURED_STEPS = 10
# Progress is measured on the batches of so many steps, or of one in `_ONE_IN` if that is more.
_PROGRESS_STEPS, _ONE_IN = 32, 10


class Probe(NamedTuple):
    """One parameter in one measured step."""

    step: int
    layer: str
    gradient: Error
    update: Error
    counts: Updates


@dataclass
class Track:
    """`weights` are kept for the reference only, and `drifts` for the others.

    `falls` are those of some batches' losses over the whole run, if it came to its end.
    """

    name: str
    description: str
    measured: list[int] = field(default_factory=list)
    losses: list[Any] = field(default_factory=list)
    weights: dict[int, Arrays] = field(default_factory=dict)
    drifts: dict[int, float] = field(default_factory=dict)
    probes: list[Probe] = field(default_factory=list)
    events: dict[Kind, Event] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    falls: Array | None = None
    memory: Memory = field(init=False)
    skipped: int = 0
    diverged_at: int | None = None
    failure: str | None = None


def follow(trial: Trial, steps: int, reference: Track | None) -> Track:
    """Without a `reference`, the trial is the reference. Only its last step is then probed."""
    track = Track(trial.name, trial.description)
    track.measured = [] if reference is None else reference.measured or _spread(1, steps)
    probed, start = track.measured or [steps], trial.weights()
    sampled = _sampled(steps)
    try:
        initial = trial.losses(sampled)
        for step in range(1, steps + 1):
            weights = _take_step(trial, track, step, step in probed)
            if not all(map(is_finite, weights.values())):
                track.diverged_at = step
                break
            # A warm-up starts at a rate of zero, and such a step says nothing about updates.
            if not track.measured and (step == steps or _bits(weights, start) < math.inf):
                track.measured = _spread(step, steps)
            if step in track.measured and reference is None:
                track.weights[step] = weights
            elif step in track.measured and reference is not None:
                track.drifts[step] = _bits(weights, reference.weights.get(step))
        else:
            pairs = zip(initial, trial.losses(sampled), strict=True)
            track.falls = np.array([doubles(difference(*each)) for each in pairs])
            track.metrics = trial.metrics()
    except TrialError as error:
        track.failure = str(error)
    track.memory = trial.memory()
    return track


def _spread(first: int, last: int) -> list[int]:
    gaps = MEASURED_STEPS - 1
    return sorted({first + (last - first) * each // gaps for each in range(MEASURED_STEPS)})


def _sampled(steps: int) -> list[int]:
    """The same for every run. Evenly spread steps could all meet one batch of a short epoch."""
    count = min(steps, max(_PROGRESS_STEPS, steps // _ONE_IN))
    return sorted(1 + int(x) for x in np.random.default_rng(0).choice(steps, count, replace=False))


def _take_step(trial: Trial, track: Track, step: int, is_probed: bool) -> Arrays:
    """Returns the weights after it."""
    twin = trial.twin() if is_probed else None
    before = {} if twin is None else trial.weights()
    outcome = trial.step(step, set(KINDS) - set(track.events), twin is not None)
    after = trial.weights()
    track.losses.append(outcome.loss)
    track.skipped += outcome.is_skipped
    for event in outcome.events:
        track.events.setdefault(event.kind, event)
    if twin is not None and outcome.gradients is not None and not outcome.is_skipped:
        track.probes += _probe(trial, twin, step, before, outcome.gradients, after)
    return after


def _probe(
    trial: Trial, twin: Mutant, step: int, before: Arrays, gradients: Arrays, after: Arrays
) -> list[Probe]:
    try:
        true_gradients = twin.gradients(step)
        if not all(map(is_finite, true_gradients.values())):  # there is nothing to be right about
            return []
        true_after = twin.stepped(step, true_gradients)
        # With the run's own gradients, what is missing from an update is down to storing it.
        due_after = twin.stepped(step, gradients)
    except WorkLimitError:
        return []
    storage = trial.storage
    assert storage is not None  # an exact run has no twin

    def probe(name: str) -> Probe:
        old, new, true = before[name], after[name], true_after[name]
        update = Error(error_of(new, true).error, error_of(true, old).error)
        changes = difference(due_after[name], old), difference(new, old)
        counts = count_updates(old, *changes, storage)
        gradient = error_of(gradients[name], true_gradients[name])
        return Probe(step, layer_of(name), gradient, update, counts)

    return [probe(name) for name in before]


def _bits(weights: Arrays, true: Arrays | None) -> float:
    if true is None:  # the reference did not get so far
        return 0.0
    return pooled(error_of(weights[name], true[name]) for name in true).bits
