"""Runs each recipe's trial, measures some of its steps, and makes the comparison from them.

No figure claims more correct bits than the reference is known to have.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from truestep.comparison.errors import (
    Array,
    ErrorNorms,
    UpdateCounts,
    count_updates,
    difference,
    doubles,
    error_of,
    is_finite,
    lost_updates,
    pooled,
)
from truestep.comparison.products import by_harm, find_remedy, product_errors
from truestep.comparison.recommending import (
    final_distance,
    has_missed,
    loss_gap,
    mean_fall,
    recommend,
    relative_progress,
    verdict,
)
from truestep.comparison.results import (
    EVENT_KINDS,
    Bits,
    Comparison,
    Event,
    EventKind,
    LossGap,
    Memory,
    Point,
    RecipeResult,
    Reference,
    StepError,
)
from truestep.comparison.trials import (
    CompareOptions,
    NamedArrays,
    RecipeTrial,
    Shadow,
    TrialError,
    layer_of,
)
from truestep.core.errors import UsageError, WorkLimitError
from truestep.core.formats import Format
from truestep.core.recipes import Recipe

MEASURED_STEPS = 10
# Progress is measured on the batches of so many steps, or of one in `_ONE_IN` if that is more.
_PROGRESS_STEPS, _ONE_IN = 32, 10
_MISSING = ("misses", "too close", "diverged")

_SHARED_CODE = (
    "The reference shares the model's code, so correct bits count rounding only: a wrong formula "
    "or custom backward is as wrong in the reference, and does not show."
)
_OWN_CODE = (
    "The reference is a separate model, so correct bits count all that differs from it, "
    "quantised layers included."
)


class _Measurement(NamedTuple):
    """One parameter in one measured step."""

    step: int
    layer: str
    gradient: ErrorNorms
    update: ErrorNorms
    counts: UpdateCounts


@dataclass
class _RunRecord:
    """What was seen of one run. The reference keeps `weights`, and the others `drifts`.

    `falls` has how far the loss of some batches fell over the whole run, if it came to its end.
    """

    name: str
    description: str
    measured: list[int] = field(default_factory=list)
    losses: list[Any] = field(default_factory=list)
    weights: dict[int, NamedArrays] = field(default_factory=dict)
    drifts: dict[int, float] = field(default_factory=dict)
    measurements: list[_Measurement] = field(default_factory=list)
    events: dict[EventKind, Event] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    falls: Array | None = None
    products: list[Mapping[str, Any]] = field(default_factory=list)  # of each measured step
    # The reference keeps the losses of the first weights, as each format rounds those.
    initial: dict[Format | None, list[Any]] = field(default_factory=dict)
    memory: Memory = field(init=False)
    skipped: int = 0
    diverged_at: int | None = None
    failure: str | None = None


def _run_trial(
    trial: RecipeTrial,
    steps: int,
    reference: _RunRecord | None,
    is_hopeless: Callable[[list[Any]], bool] | None = None,
) -> _RunRecord:
    """With no `reference`, the trial is the reference, and only its last step is measured.

    With `is_hopeless`, of the losses so far, only the verdict is wanted, and the run may end early.
    """
    record = _RunRecord(trial.name, trial.description)
    record.measured = [] if reference is None else reference.measured or _spread(1, steps)
    measured, start = record.measured or [steps], trial.weights() if reference is None else {}
    sampled, initial = _sampled(steps), (reference or record).initial
    try:
        if trial.storage not in initial:
            initial[trial.storage] = trial.losses(sampled)
        for step in range(1, steps + 1):
            weights = _take_step(trial, record, step, step in measured, bool(is_hopeless))
            if not trial.is_finite():
                record.diverged_at = step
                break
            if is_hopeless and is_hopeless(record.losses):
                break
            # A warm-up starts at a rate of zero, and such a step says nothing about updates.
            if not record.measured and (step == steps or _drift_bits(weights(), start) < math.inf):
                record.measured = _spread(step, steps)
            if step in record.measured and reference is None:
                record.weights[step] = weights()
            elif step in record.measured and reference is not None and not is_hopeless:
                record.drifts[step] = _drift_bits(weights(), reference.weights.get(step))
        else:
            pairs = zip(initial[trial.storage], trial.losses(sampled), strict=True)
            record.falls = np.array([doubles(difference(*each)) for each in pairs])
            record.metrics = {} if is_hopeless else trial.metrics()
    except TrialError as error:
        record.failure = str(error)
    record.memory = trial.memory()
    return record


def _spread(first: int, last: int) -> list[int]:
    gaps = MEASURED_STEPS - 1
    return sorted({first + (last - first) * each // gaps for each in range(MEASURED_STEPS)})


def _sampled(steps: int) -> list[int]:
    """The steps whose batches measure progress, the same for every run.

    Evenly spread steps could all meet one batch of a short epoch.
    """
    count = min(steps, max(_PROGRESS_STEPS, steps // _ONE_IN))
    return sorted(1 + int(x) for x in np.random.default_rng(0).choice(steps, count, replace=False))


def _take_step(
    trial: RecipeTrial, record: _RunRecord, step: int, is_measured: bool, is_plain: bool
) -> Callable[[], NamedArrays]:
    """Takes and records one step. It returns what gives the weights after it."""
    shadow = trial.shadow() if is_measured and not is_plain else None
    before = {} if shadow is None else trial.weights()
    watch = set() if is_plain else set(EVENT_KINDS) - set(record.events)
    outcome, after = trial.step(step, watch, shadow is not None), cache(trial.weights)
    record.losses.append(outcome.loss)
    record.skipped += outcome.is_skipped
    record.products += [outcome.products] * bool(outcome.products)
    for event in outcome.events:
        record.events.setdefault(event.kind, event)
    if shadow is not None and outcome.gradients is not None and not outcome.is_skipped:
        gradients = outcome.gradients
        record.measurements += _measure_step(trial, shadow, step, before, gradients, after())
    return after


def _measure_step(
    trial: RecipeTrial,
    shadow: Shadow,
    step: int,
    before: NamedArrays,
    gradients: NamedArrays,
    after: NamedArrays,
) -> list[_Measurement]:
    try:
        true_gradients = shadow.gradients(step)
        if not all(map(is_finite, true_gradients.values())):  # there is nothing to be right about
            return []
        true_after = shadow.stepped(step, true_gradients)
        # With the run's own gradients, what is missing from an update is down to storing it.
        due_after = shadow.stepped(step, gradients)
    except WorkLimitError:
        return []
    storage = trial.storage
    assert storage is not None  # an exact run has no shadow

    def measure(name: str) -> _Measurement:
        old, new, true = before[name], after[name], true_after[name]
        update = ErrorNorms(error_of(new, true).error, error_of(true, old).error)
        changes = difference(due_after[name], old), difference(new, old)
        counts = count_updates(old, *changes, storage)
        gradient = error_of(gradients[name], true_gradients[name])
        return _Measurement(step, layer_of(name), gradient, update, counts)

    return [measure(name) for name in before]


def _drift_bits(weights: NamedArrays, true: NamedArrays | None) -> float:
    if true is None:  # the reference did not get so far
        return 0.0
    return pooled(error_of(weights[name], true[name]) for name in true).bits


def compare_trials(
    reference: RecipeTrial,
    witness: RecipeTrial | None,
    trial_for: Callable[[Recipe], RecipeTrial],
    options: CompareOptions,
    *,
    steps: int,
    subject: str,
    notes: Sequence[str] = (),
    shares_code: bool = True,
) -> Comparison:
    """`witness` is a run of another width that checks the reference, or None if that is exact.

    Trials run in turn. One with the name of the reference or the witness is not run again.
    """
    recipes, tolerance = options.begin(), float(options.tolerance)
    true = _run_trial(reference, steps, None)
    if true.failure is not None:
        raise UsageError(f"the {true.name} reference could not run: {true.failure}")
    check = None if witness is None else _run_trial(witness, steps, true)
    known = _Scorer(true, check, steps)
    done = {each.name: each for each in (true, check) if each is not None}
    results, summary = dict[str, RecipeResult](), known.reference(shares_code)

    def run(recipe: Recipe) -> _RunRecord:
        if (name := str(recipe)) not in done:
            done[name] = _run_trial(trial_for(recipe), steps, true)
        results[name] = known.result(done[name])
        return done[name]

    def meets(recipe: Recipe) -> bool:
        is_hopeless = partial(has_missed, true=true.losses, tolerance=tolerance)
        record = done.get(str(recipe)) or _run_trial(trial_for(recipe), steps, true, is_hopeless)
        return verdict(known.result(record), tolerance) == "meets"

    for recipe in recipes:
        record = run(recipe)
        can_tell = summary.progress and summary.progress.noise < abs(summary.progress.value)
        if can_tell and record.products and verdict(results[record.name], tolerance) in _MISSING:
            remedy, kept = find_remedy(recipe, by_harm(record.products), meets)
            results[record.name] = replace(results[record.name], remedy=remedy)
            if kept:
                run(kept)
    found = tuple(results.values())
    recommendation = recommend(found, summary, true.diverged_at is not None, tolerance)
    return Comparison(subject, steps, summary, found, recommendation, tuple(notes))


class _Scorer:
    """Gives each run's figures, capped at what the reference itself is known to have."""

    def __init__(self, true: _RunRecord, witness: _RunRecord | None, steps: int) -> None:
        self._true, self._witness, self._steps = true, witness, steps
        self._gap = 0.0 if witness is None else loss_gap(witness.losses, true.losses, steps).value

    def result(self, record: _RunRecord) -> RecipeResult:
        gap = loss_gap(record.losses, self._true.losses, self._steps)
        if final_distance(record.metrics, self._true.metrics) == math.inf:
            gap = LossGap(math.inf, 0.0)
        drifts = dict.fromkeys(record.weights, math.inf) or record.drifts
        layers = dict.fromkeys(each.layer for each in record.measurements)
        return RecipeResult(
            record.name,
            record.description,
            _floats(record.losses),
            record.metrics,
            LossGap(gap.value, gap.noise + self._gap),
            tuple(self._point(record, *each) for each in drifts.items()),
            self._error(record) if record.measurements else None,
            {layer: self._error(record, layer=layer) for layer in layers},
            tuple(sorted(record.events.values(), key=lambda each: each.step)),
            record.memory,
            record.skipped,
            record.diverged_at,
            record.failure,
            relative_progress(record.falls, self._true.falls),
            product_errors(record.products),
        )

    def reference(self, shares_code: bool) -> Reference:
        true, witness = self._true, self._witness.name if self._witness else None
        drift, (gradient, update) = self._drift(self._steps), self._step_bits(None, None)
        step_witness = witness and ("exact" if true.measurements else witness)
        if witness is None:
            statement = "The reference is exact."
        elif true.diverged_at is not None:
            statement = f"The {true.name} reference diverged in step {true.diverged_at}."
        else:
            checked = (
                "Against exact arithmetic, its last step has"
                if true.measurements
                else "From the same state, a step of each agrees to"
            )
            statement = (
                f"The reference is a {true.name} run. Its last weights agree with a {witness} "
                f"run's to {drift:.1f} bits. {checked} {gradient:.1f} bits in the gradient and "
                f"{update:.1f} in the update. No figure claims more."
            )
        known = witness, drift, step_witness, gradient, update
        fall = None if true.falls is None else mean_fall(true.falls)
        statement = f"{statement} {_SHARED_CODE if shares_code else _OWN_CODE}"
        losses = _floats(true.losses)
        return Reference(true.name, losses, true.metrics, *known, statement, fall, shares_code)

    def _point(self, record: _RunRecord, step: int, drift: float) -> Point:
        is_measured = any(each.step == step for each in record.measurements)
        error = self._error(record, step=step) if is_measured else None
        return Point(step, _capped(drift, self._drift(step)), error)

    def _error(
        self, record: _RunRecord, step: int | None = None, layer: str | None = None
    ) -> StepError:
        measurements = _select(record.measurements, step, layer)
        gradient, update = map(_capped, _bits(measurements), self._step_bits(step, layer))
        return StepError(gradient, update, lost_updates(each.counts for each in measurements))

    def _drift(self, step: int) -> float:
        return math.inf if self._witness is None else self._witness.drifts.get(step, 0.0)

    def _step_bits(self, step: int | None, layer: str | None) -> tuple[float, float]:
        """The bits that one step of the reference is known to have in its gradient and update."""
        if self._witness is None:
            return math.inf, math.inf
        measurements = _select(self._true.measurements, None, layer)
        measurements = measurements or _select(self._witness.measurements, step, layer)
        return _bits(measurements) if measurements else (0.0, 0.0)


def _select(
    measurements: Sequence[_Measurement], step: int | None, layer: str | None
) -> list[_Measurement]:
    return [x for x in measurements if step in (None, x.step) and layer in (None, x.layer)]


def _bits(measurements: Sequence[_Measurement]) -> tuple[float, float]:
    return pooled(x.gradient for x in measurements).bits, pooled(
        x.update for x in measurements
    ).bits


def _capped(bits: float, known: float) -> Bits:
    return Bits(min(bits, known), bits > known)


def _floats(losses: Sequence[Any]) -> tuple[float, ...]:
    return tuple(float(doubles(each)) for each in losses)
