"""Turns trials into a comparison. No figure claims more bits than the reference has."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from truestep.comparison.errors import lost_updates, pooled
from truestep.comparison.gaps import final_distance, loss_gap, mean_fall, progress
from truestep.comparison.numbers import doubles
from truestep.comparison.recommending import recommend
from truestep.comparison.results import (
    Bits,
    Comparison,
    LossGap,
    Point,
    RecipeResult,
    Reference,
    StepError,
)
from truestep.comparison.tracks import Probe, Track, follow
from truestep.comparison.trials import Trial
from truestep.core.errors import UsageError

_SHARED_CODE = (
    "The reference shares the model's code, so correct bits count rounding only: a wrong formula "
    "or custom backward is as wrong in the reference, and does not show."
)


def compare_trials(
    reference: Trial,
    witness: Trial | None,
    trials: Iterable[Trial],
    *,
    steps: int,
    tolerance: float,
    subject: str,
    notes: Sequence[str] = (),
) -> Comparison:
    """`witness` is a run of another width that checks the reference, or None if that is exact.

    Trials run in turn. One with the name of the reference or the witness is not run again.
    """
    true = follow(reference, steps, None)
    if true.failure is not None:
        raise UsageError(f"the {true.name} reference could not run: {true.failure}")
    check = None if witness is None else follow(witness, steps, true)
    known = _Known(true, check, steps)
    done = {each.name: each for each in (true, check) if each is not None}
    results = tuple(known.result(done.get(x.name) or follow(x, steps, true)) for x in trials)
    summary = known.reference()
    recommendation = recommend(results, summary, true.diverged_at is not None, float(tolerance))
    return Comparison(subject, steps, summary, results, recommendation, tuple(notes))


class _Known:
    """What is known of the reference, and each run's figures within that."""

    def __init__(self, true: Track, witness: Track | None, steps: int) -> None:
        self._true, self._witness, self._steps = true, witness, steps
        self._gap = 0.0 if witness is None else loss_gap(witness.losses, true.losses, steps).value

    def result(self, track: Track) -> RecipeResult:
        gap = loss_gap(track.losses, self._true.losses, self._steps)
        if final_distance(track.metrics, self._true.metrics) == math.inf:
            gap = LossGap(math.inf, 0.0)
        drifts = dict.fromkeys(track.weights, math.inf) or track.drifts
        layers = dict.fromkeys(each.layer for each in track.probes)
        return RecipeResult(
            track.name,
            track.description,
            _floats(track.losses),
            track.metrics,
            LossGap(gap.value, gap.noise + self._gap),
            tuple(self._point(track, *each) for each in drifts.items()),
            self._error(track) if track.probes else None,
            {layer: self._error(track, layer=layer) for layer in layers},
            tuple(track.events.values()),
            track.memory,
            track.skipped,
            track.diverged_at,
            track.failure,
            progress(track.falls, self._true.falls),
        )

    def reference(self) -> Reference:
        true, witness = self._true, self._witness.name if self._witness else None
        drift, (gradient, update) = self._drift(self._steps), self._step_bits(None, None)
        step_witness = witness and ("exact" if true.probes else witness)
        if witness is None:
            statement = "The reference is exact."
        elif true.diverged_at is not None:
            statement = f"The {true.name} reference diverged in step {true.diverged_at}."
        else:
            checked = (
                "Against exact arithmetic, its last step has"
                if true.probes
                else "From the same state, a step of each agrees to"
            )
            statement = (
                f"The reference is a {true.name} run. Its last weights agree with a {witness} "
                f"run's to {drift:.1f} bits. {checked} {gradient:.1f} bits in the gradient and "
                f"{update:.1f} in the update. No figure claims more."
            )
        known = witness, drift, step_witness, gradient, update
        fall = None if true.falls is None else mean_fall(true.falls)
        statement = f"{statement} {_SHARED_CODE}"
        return Reference(true.name, _floats(true.losses), true.metrics, *known, statement, fall)

    def _point(self, track: Track, step: int, drift: float) -> Point:
        is_probed = any(each.step == step for each in track.probes)
        error = self._error(track, step=step) if is_probed else None
        return Point(step, _capped(drift, self._drift(step)), error)

    def _error(self, track: Track, step: int | None = None, layer: str | None = None) -> StepError:
        probes = _select(track.probes, step, layer)
        gradient, update = map(_capped, _bits(probes), self._step_bits(step, layer))
        return StepError(gradient, update, lost_updates(each.counts for each in probes))

    def _drift(self, step: int) -> float:
        return math.inf if self._witness is None else self._witness.drifts.get(step, 0.0)

    def _step_bits(self, step: int | None, layer: str | None) -> tuple[float, float]:
        """The bits that one step of the reference is known to have in its gradient and update."""
        if self._witness is None:
            return math.inf, math.inf
        probes = _select(self._true.probes, None, layer)
        probes = probes or _select(self._witness.probes, step, layer)
        return _bits(probes) if probes else (0.0, 0.0)


def _select(probes: Sequence[Probe], step: int | None, layer: str | None) -> list[Probe]:
    return [x for x in probes if step in (None, x.step) and layer in (None, x.layer)]


def _bits(probes: Sequence[Probe]) -> tuple[float, float]:
    return pooled(x.gradient for x in probes).bits, pooled(x.update for x in probes).bits


def _capped(bits: float, known: float) -> Bits:
    return Bits(min(bits, known), bits > known)


def _floats(losses: Sequence[Any]) -> tuple[float, ...]:
    return tuple(float(doubles(each)) for each in losses)
