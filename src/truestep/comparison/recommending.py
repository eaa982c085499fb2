"""Measures how far a recipe's loss is from the reference's, and picks the cheapest that is close.

A recipe must keep to the reference's loss curve, and make as much progress as it does.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from truestep.comparison.errors import Array, difference, doubles
from truestep.comparison.results import (
    Event,
    LossGap,
    Progress,
    RecipeResult,
    Recommendation,
    Reference,
    event_words,
)

_LEAST_STEPS = 4

RecipeVerdict = Literal["meets", "too close", "misses", "unknown", "diverged", "failed"]

_WORST_FIRST: tuple[RecipeVerdict, ...] = ("misses", "unknown", "too close", "meets")
# A smaller share of lost updates is not worth a sentence.
_NOTABLE_LOSS = 0.05
# A recipe's progress may be this far from the reference's, or as far as the tolerance if that is
# more. Progress is a difference of losses, so it is far less steady than their level.
_PROGRESS_TOLERANCE = 0.05


def loss_gap(losses: Sequence[Any], true: Sequence[Any], steps: int) -> LossGap:
    """Steps are paired and their distances have no sign, so curves that cross do not look close."""
    if min(len(losses), len(true)) < steps:
        return LossGap(math.inf, 0.0)
    distances = np.abs([doubles(difference(*pair)) for pair in zip(losses, true, strict=True)])
    sizes = np.abs([doubles(each) for each in true])
    gaps = map(_gap, _quarters(distances), _quarters(sizes))
    return max(gaps, key=lambda gap: gap.value)


def has_missed(losses: list[Any], true: Sequence[Any], tolerance: float) -> bool:
    """Whether a run that has just ended a quarter cannot meet the tolerance, however it goes on."""
    ends = np.cumsum([len(each) for each in _quarters(np.empty(len(true)))])
    if len(losses) not in ends[:-1]:
        return False
    return loss_gap([*losses, *true[len(losses) :]], true, len(true)).value > tolerance


@np.errstate(all="ignore")  # a loss may be near the end of the range
def mean_fall(falls: Array) -> Progress:
    return Progress(float(falls.mean()), _two_standard_errors(falls))


@np.errstate(all="ignore")
def relative_progress(falls: Array | None, true: Array | None) -> Progress | None:
    """One run's fall in the loss over the reference's, if that is clear of its own noise."""
    if falls is None or true is None:
        return None
    whole = mean_fall(true)
    if not whole.noise < abs(whole.value) < math.inf:
        return None
    share = float(falls.mean()) / whole.value
    if not math.isfinite(share):
        return Progress(-math.inf, 0.0)
    return Progress(share, _two_standard_errors((falls - share * true) / whole.value))


def _final_loss(metrics: Mapping[str, float]) -> float | None:
    """The trained model's loss in evaluation mode. A run that ended early has none."""
    return metrics.get("train_loss", metrics.get("val_loss"))


def final_distance(metrics: Mapping[str, float], true: Mapping[str, float]) -> float | None:
    """The distance between the final losses. It is infinite if only the true one is finite."""
    own, wanted = _final_loss(metrics), _final_loss(true)
    if own is None or wanted is None or not math.isfinite(wanted):
        return None
    return abs(own - wanted) if math.isfinite(own) else math.inf


def _quarters(values: Array) -> list[Array]:
    """A short run has fewer parts, since the noise of a mean shows only among several steps."""
    return np.array_split(values, min(max(len(values) // _LEAST_STEPS, 1), 4))


def _two_standard_errors(values: Array) -> float:
    """The noise of their mean. One value alone may be off by its own size."""
    if len(values) < 2:
        return abs(float(values[0]))
    with np.errstate(all="ignore"):
        return 2 * float(np.std(values, ddof=1)) / math.sqrt(len(values))


def _gap(distances: Array, sizes: Array) -> LossGap:
    if not distances.any():
        return LossGap(0.0, 0.0)
    with np.errstate(all="ignore"):
        shares = distances / sizes.mean()
    if not np.isfinite(shares).all():
        return LossGap(math.inf, 0.0)
    return LossGap(float(shares.mean()), _two_standard_errors(shares))


def recommend(
    recipes: Sequence[RecipeResult], reference: Reference, has_diverged: bool, tolerance: float
) -> Recommendation:
    """Cost is memory. Of those that meet the tolerance at one cost, it picks the nearest."""
    if has_diverged or not all(map(math.isfinite, reference.losses)):
        reason = (
            f"No recipe can be judged, because the {reference.name} reference did not stay finite. "
            "Look at the data and the learning rate before the precision."
        )
        return Recommendation(tolerance, None, reason, {}, ())

    def rank(result: RecipeResult) -> tuple[int, bool, float]:
        return result.memory.total, verdict(result, tolerance) == "meets", result.loss_gap.value

    rejected: dict[str, str] = {}
    for each in sorted(recipes, key=rank):
        if (against := _objection(each, tolerance)) is None:
            reason = (
                f"{each.name} is the cheapest recipe whose loss stays within {percent(tolerance)} "
                f"of the reference's and makes its progress: it is {_gap_text(each)} away and "
                f"makes {_progress_text(each)}, in {each.memory.total:,} bytes."
            )
            cautions = _cautions(each, reference, tolerance)
            return Recommendation(tolerance, each.name, reason, rejected, cautions)
        rejected[each.name] = against
    reason = (
        f"No recipe's loss is shown to stay within {percent(tolerance)} of the reference's and to "
        "make its progress."
    )
    if (fall := reference.progress) and any(verdict(x, tolerance) == "unknown" for x in recipes):
        reason = (
            f"The run is too short to tell: the reference's loss fell by {fall.value:.2g} ± "
            f"{fall.noise:.2g}, which is no clear progress to hold a recipe to. Run more steps."
        )
    return Recommendation(tolerance, None, reason, rejected, ())


def percent(share: float) -> str:
    return f"{100 * share:,.0f}%" if share >= 0.1 else f"{100 * share:.2g}%"


def verdict(result: RecipeResult, tolerance: float) -> RecipeVerdict:
    gap = result.loss_gap
    if result.failure is not None:
        return "failed"
    if result.diverged_at is not None or not all(map(math.isfinite, result.losses)):
        return "diverged"
    if gap.value == math.inf and not math.isfinite(_final_loss(result.metrics) or 0):
        return "diverged"
    if _never_stepped(result):
        return "misses"
    found = _on_level(result, tolerance), _on_progress(result, tolerance)
    return next(each for each in _WORST_FIRST if each in found)


def _on_level(result: RecipeResult, tolerance: float) -> RecipeVerdict:
    return _within(result.loss_gap.value, result.loss_gap.noise, tolerance)


def _on_progress(result: RecipeResult, tolerance: float) -> RecipeVerdict:
    if (made := result.progress) is None:
        return "unknown"
    return _within(abs(made.value - 1), made.noise, max(tolerance, _PROGRESS_TOLERANCE))


def _within(distance: float, noise: float, limit: float) -> RecipeVerdict:
    if distance + noise <= limit:
        return "meets"
    return "too close" if distance - noise <= limit else "misses"


def _objection(result: RecipeResult, tolerance: float) -> str | None:
    """Why a recipe does not meet the tolerance, or None if it does."""
    match verdict(result, tolerance):
        case "meets":
            return None
        case "failed":
            return f"It could not run: {result.failure}"
        case "diverged" if result.diverged_at is not None:
            return f"It diverged in step {result.diverged_at}{_origin(result.events)}."
        case "diverged" if all(map(math.isfinite, result.losses)):
            return f"Its final loss, in evaluation mode, is not finite{_origin(result.events)}."
        case "diverged":
            step = next(at for at, loss in enumerate(result.losses, 1) if not math.isfinite(loss))
            return f"Its loss was not finite in step {step}{_origin(result.events)}."
        case "unknown":
            return "The run is too short to tell whether it makes the reference's progress."
        case "too close" if _on_level(result, tolerance) == "too close":
            return f"Its loss is {_gap_text(result)} away: too close to the tolerance to call."
        case "too close":
            made = _progress_text(result)
            return f"It makes {made} of the reference's progress: too close to call."
        case "misses" if _never_stepped(result):
            return "Loss scaling skipped all of its steps. Run more."
        case "misses" if _on_progress(result, tolerance) != "misses":
            return f"Its loss is {_gap_text(result)} away{_symptoms(result)}."
        case "misses":
            made = f"makes {_progress_text(result)} of the reference's progress{_symptoms(result)}."
            if _on_level(result, tolerance) == "misses":
                return f"Its loss is {_gap_text(result)} away, and it {made}"
            return f"It {made}"


def _never_stepped(result: RecipeResult) -> bool:
    """Whether every step was skipped. Neither its loss nor its memory then shows a real run."""
    return result.skipped == len(result.losses)


def _gap_text(result: RecipeResult) -> str:
    return f"{percent(result.loss_gap.value)} ± {percent(result.loss_gap.noise)}"


def _progress_text(result: RecipeResult) -> str:
    assert result.progress is not None
    return f"{result.progress.value:.1%} ± {result.progress.noise:.1%}"


def _origin(events: Sequence[Event]) -> str:
    first = next((each for each in events if each.kind != "underflow"), None)
    return "" if first is None else f"; {_event_text(first)}"


def _event_text(event: Event) -> str:
    kind, phase, layer = event_words(event)
    return f"the first {kind} came from {event.op}{layer}, in {phase} of step {event.step}"


def _symptoms(result: RecipeResult) -> str:
    """What may explain a gap. An underflow in the graph is too common to count."""
    found = [_event_text(each) for each in result.events if each.phase == "update"]
    if (lost := _lost(result)) is not None:
        found.append(f"{percent(lost)} of its updates are lost")
    if result.skipped:
        found.append(f"loss scaling skipped {result.skipped} of its steps")
    if not found and result.error is not None:
        found.append(f"a gradient has {result.error.gradient.value:.1f} correct bits")
    return "".join(f"; {each}" for each in found)


def _lost(result: RecipeResult) -> float | None:
    """The share of lost updates, if it is notable beyond its noise."""
    lost = result.error and result.error.lost
    return lost.lost if lost and lost.lost - lost.noise >= _NOTABLE_LOSS else None


def _cautions(chosen: RecipeResult, reference: Reference, tolerance: float) -> tuple[str, ...]:
    found = []
    if not _has_moved(reference.losses, tolerance):
        found.append(
            "The run is too short to tell much: the reference's loss curve did not clearly move by "
            "more than the tolerance, so the verdict rests on that little progress. Run more steps."
        )
    distance = final_distance(chosen.metrics, reference.metrics)
    size = _final_loss(reference.metrics)
    if distance and size and distance > tolerance * abs(size):
        found.append(
            f"The verdict is on the losses in training. The final loss of {chosen.name}, in "
            f"evaluation mode, is {percent(distance / abs(size))} from the reference's."
        )
    if (lost := _lost(chosen)) is not None:
        found.append(
            f"{chosen.name} loses {percent(lost)} of its updates, which can cost more in a longer "
            "run or at a lower learning rate."
        )
    return tuple(found)


@np.errstate(all="ignore")  # a loss may be near the end of the range
def _has_moved(losses: Sequence[float], tolerance: float) -> bool:
    parts = _quarters(np.array(losses))
    first, last = parts[0], parts[-1]
    noise = math.hypot(_two_standard_errors(first), _two_standard_errors(last))
    return bool(abs(first.mean() - last.mean()) - noise > tolerance * np.abs(last).mean())
