"""How far one run's loss is from another's, in its curve and in its fall."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from truestep.comparison.numbers import Array, difference, doubles
from truestep.comparison.results import LossGap, Progress

_LEAST_STEPS = 4


def loss_gap(losses: Sequence[Any], true: Sequence[Any], steps: int) -> LossGap:
    """Steps are paired and their distances have no sign, so curves that cross do not look close."""
    if min(len(losses), len(true)) < steps:
        return LossGap(math.inf, 0.0)
    distances = np.abs([doubles(difference(*pair)) for pair in zip(losses, true, strict=True)])
    sizes = np.abs([doubles(each) for each in true])
    gaps = map(_gap, quarters(distances), quarters(sizes))
    return max(gaps, key=lambda gap: gap.value)


@np.errstate(all="ignore")  # a loss may be near the end of the range
def mean_fall(falls: Array) -> Progress:
    return Progress(float(falls.mean()), two_standard_errors(falls))


@np.errstate(all="ignore")
def progress(falls: Array | None, true: Array | None) -> Progress | None:
    """One run's fall in the loss over the reference's, if that is clear of its own noise."""
    if falls is None or true is None:
        return None
    whole = mean_fall(true)
    if not whole.noise < abs(whole.value) < math.inf:
        return None
    share = float(falls.mean()) / whole.value
    if not math.isfinite(share):
        return Progress(-math.inf, 0.0)
    return Progress(share, two_standard_errors((falls - share * true) / whole.value))


def final_loss(metrics: Mapping[str, float]) -> float | None:
    """That of the trained model in evaluation mode. A run that ended early has none."""
    return metrics.get("train_loss", metrics.get("val_loss"))


def final_distance(metrics: Mapping[str, float], true: Mapping[str, float]) -> float | None:
    """Between the final losses. It is infinite if only the true one is finite."""
    own, wanted = final_loss(metrics), final_loss(true)
    if own is None or wanted is None or not math.isfinite(wanted):
        return None
    return abs(own - wanted) if math.isfinite(own) else math.inf


def quarters(values: Array) -> list[Array]:
    """A short run has fewer parts, since the noise of a mean shows only among several steps."""
    return np.array_split(values, min(max(len(values) // _LEAST_STEPS, 1), 4))


def two_standard_errors(values: Array) -> float:
    """Of their mean. One value alone may be off by its own size."""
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
    return LossGap(float(shares.mean()), two_standard_errors(shares))
