"""Picks the cheapest recipe that keeps to the reference's loss and makes its progress."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from truestep.comparison.events import words
from truestep.comparison.gaps import final_distance, final_loss, quarters, two_standard_errors
from truestep.comparison.results import Event, RecipeResult, Recommendation, Reference

Verdict = Literal["meets", "too close", "misses", "unknown", "diverged", "failed"]

_WORST_FIRST: tuple[Verdict, ...] = ("misses", "unknown", "too close", "meets")
# A smaller share of lost updates is not worth a sentence.
_NOTABLE_LOSS = 0.05
# A recipe's progress may be this far from the reference's, or as far as the tolerance if that is
# more. Progress is a difference of losses, so it is far less steady than their level.
_PROGRESS_TOLERANCE = 0.05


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
        if (against := objection(each, tolerance)) is None:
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


def verdict(result: RecipeResult, tolerance: float) -> Verdict:
    gap = result.loss_gap
    if result.failure is not None:
        return "failed"
    if result.diverged_at is not None or not all(map(math.isfinite, result.losses)):
        return "diverged"
    if gap.value == math.inf and not math.isfinite(final_loss(result.metrics) or 0):
        return "diverged"
    if _never_stepped(result):
        return "misses"
    found = _on_level(result, tolerance), _on_progress(result, tolerance)
    return next(each for each in _WORST_FIRST if each in found)


def _on_level(result: RecipeResult, tolerance: float) -> Verdict:
    return _within(result.loss_gap.value, result.loss_gap.noise, tolerance)


def _on_progress(result: RecipeResult, tolerance: float) -> Verdict:
    if (made := result.progress) is None:
        return "unknown"
    return _within(abs(made.value - 1), made.noise, max(tolerance, _PROGRESS_TOLERANCE))


def _within(distance: float, noise: float, limit: float) -> Verdict:
    if distance + noise <= limit:
        return "meets"
    return "too close" if distance - noise <= limit else "misses"


def objection(result: RecipeResult, tolerance: float) -> str | None:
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
    """Its loss says nothing of training then, and torch has not yet made the optimizer's state."""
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
    kind, phase, layer = words(event)
    return f"the first {kind} came from {event.op}{layer}, in {phase} of step {event.step}"


def _symptoms(result: RecipeResult) -> str:
    """What may explain a gap. An underflow in the graph is too common to."""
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
    size = final_loss(reference.metrics)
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
    parts = quarters(np.array(losses))
    first, last = parts[0], parts[-1]
    noise = math.hypot(two_standard_errors(first), two_standard_errors(last))
    return bool(abs(first.mean() - last.mean()) - noise > tolerance * np.abs(last).mean())
