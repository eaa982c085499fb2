"""The figures of a comparison as text, the same in the terminal and on the page."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from truestep.comparison.recommending import percent, verdict
from truestep.comparison.results import (
    Bits,
    Comparison,
    Event,
    LostUpdates,
    ProductError,
    RecipeResult,
    Recommendation,
    StepError,
    event_words,
)

ABSENT = "–"
# A recipe with a smaller share of small updates in every layer has nothing to show of lost ones.
_NOTABLE_SMALL = 0.01
_FEW = 0.001


@dataclass(frozen=True)
class SummaryRow:
    """A recipe's line in the summary."""

    result: RecipeResult
    verdict: str  # "use" for the recommended recipe
    gap: str
    progress: str
    metrics: list[str]
    memory: str
    lost: str


def summary_rows(comparison: Comparison) -> list[SummaryRow]:
    return [_row(comparison, each) for each in by_cost(comparison)]


def _row(comparison: Comparison, result: RecipeResult) -> SummaryRow:
    advice = comparison.recommendation
    word = "use" if result.name == advice.recipe else verdict_under(advice, result)
    memory = size(result.memory.total) if result.failure is None else ABSENT
    missed = lost(result.error.lost) if result.error and result.drift else ABSENT
    made = result.progress.value if result.progress else math.nan
    progress = f"{made:z,.0%}" if math.isfinite(made) else ABSENT
    return SummaryRow(
        result, word, gap(result), progress, metrics(comparison, result.metrics), memory, missed
    )


def verdict_under(advice: Recommendation, result: RecipeResult) -> str:
    """Nothing can be said to miss a reference that did not stay finite."""
    found = verdict(result, advice.tolerance)
    is_judged = advice.recipe is not None or bool(advice.rejected)
    return found if is_judged or found in ("diverged", "failed") else "unknown"


def headline(advice: Recommendation) -> str:
    return (
        "No recipe is recommended" if advice.recipe is None else f"Use {short_name(advice.recipe)}"
    )


def objections_heading(advice: Recommendation) -> str:
    return "Why not" if advice.recipe is None else "Why not these, which cost no more"


def gap(result: RecipeResult) -> str:
    return share(result.loss_gap.value) if math.isfinite(result.loss_gap.value) else ABSENT


def by_cost(comparison: Comparison) -> list[RecipeResult]:
    """Cheapest first. A run that could not go on has no true cost, and comes last."""
    return sorted(
        comparison.recipes, key=lambda x: (bool(x.failure), x.memory.total, x.loss_gap.value)
    )


def lists_the_reference(comparison: Comparison) -> bool:
    return any(each.name == comparison.reference.name for each in comparison.recipes)


def metric_names(comparison: Comparison) -> list[str]:
    runs = (comparison.reference.metrics, *(each.metrics for each in comparison.recipes))
    return list(dict.fromkeys(name for each in runs for name in each))


def metrics(comparison: Comparison, values: dict[str, float]) -> list[str]:
    return [number(values[x]) if x in values else ABSENT for x in metric_names(comparison)]


def number(value: float) -> str:
    return "NaN" if math.isnan(value) else f"{value:#.4g}".removesuffix(".")


def share(value: float | None) -> str:
    """Only everything reads as 100%, and only nothing as 0%."""
    if value is None:
        return ABSENT
    return ">99%" if 0.995 <= value < 1 else percent(value)


def bits(figure: Bits | None) -> str:
    if figure is None:
        return ABSENT
    return "exact" if figure.value == math.inf else f"{'≥' * figure.is_capped}{figure.value:.1f}"


def size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:,.1f} {'KMGT'[power - 1]}iB" if power else f"{count} B"


def lost(updates: LostUpdates | None) -> str:
    if updates is None:
        return ABSENT
    noise = f" ±{percent(updates.noise)}" if updates.noise >= 0.005 else ""
    return _part(updates.lost) + noise


def step_figures(error: StepError | None) -> list[str]:
    """The bits of the gradient and the update; the small, recovered and lost updates."""
    if error is None:
        return [ABSENT] * 5
    found = error.lost
    # What becomes of a handful of updates is chance.
    recovered = found.recovered if found and found.small >= _FEW else None
    shares = _part(found.small if found else None), _part(recovered), lost(found)
    return [bits(error.gradient), bits(error.update), *shares]


def product_figures(error: ProductError) -> list[str]:
    products = error.forward, error.input_gradient, error.weight_gradient
    return [_part(error.saturated), _part(error.underflowed), *map(bits, products)]


def least_bits(error: ProductError) -> float:
    products = error.forward, error.input_gradient, error.weight_gradient
    return min((each.value for each in products if each), default=math.inf)


def short_name(name: str) -> str:
    """A recipe that keeps several layers goes by the first. Its description lists them all."""
    start, keep, layers = name.partition("+keep=")
    first, *others = layers.split(":")
    return start + keep + first + ":..." * bool(others)


def _part(value: float | None) -> str:
    return f"<{percent(_FEW)}" if value and value < _FEW else share(value)


def has_small_updates(result: RecipeResult) -> bool:
    return any(x.lost and x.lost.small >= _NOTABLE_SMALL for x in result.layers.values())


def harm(error: StepError) -> tuple[float, float]:
    """Orders layers: by their lost updates to the nearest percent, then by their updates' error."""
    return round(error.lost.lost, 2) if error.lost else 0.0, -error.update.value


def event_lines(result: RecipeResult) -> Iterator[str]:
    yield from map(_event_line, result.events)
    if result.skipped:
        yield f"loss scaling skipped {result.skipped:,} step{'s' * (result.skipped > 1)}"
    if result.diverged_at is not None:
        yield f"diverged in step {result.diverged_at:,}"
    if result.failure is not None:
        yield f"could not run: {result.failure}"


def _event_line(event: Event) -> str:
    kind, phase, layer = event_words(event)
    op = "" if event.op == event.phase else f": {event.op}"
    return f"{kind} in step {event.step:,}, {phase}{op}{layer}"


def length(comparison: Comparison) -> str:
    return f"{comparison.steps:,} step{'s' * (comparison.steps > 1)}"
