"""The strong Wolfe line search of libtorch. Here it steps back from values that are not finite."""

from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from truestep.impl.optim.vectors import Number, Point

BUDGET = 25  # trials after the first


class Trial(NamedTuple):
    """The point at x + t·d, and the slope of the loss along d there."""

    t: Number
    slope: Number
    point: Point

    @property
    def loss(self) -> Number:
        return self.point.loss


def _cubic_minimiser(one: Trial, other: Trial, least: Number, most: Number) -> Number:
    """Of the cubic through two trials, within limits. Where it has none, halfway between those."""
    left, right = (one, other) if one.t <= other.t else (other, one)
    width = right.t - left.t
    d1 = left.slope + right.slope - 3 * (right.loss - left.loss) / width
    d2 = np.sqrt(d1 * d1 - left.slope * right.slope)
    t = right.t - width * ((right.slope + d2 - d1) / (right.slope - left.slope + 2 * d2))
    return (least + most) / 2 if np.isnan(t) else min(max(t, least), most)


class Search:
    """One search from `start`, where t = 0. `probe(t)` evaluates a trial.

    It gives up on a bracket that is narrower than `resolution`.
    """

    def __init__(
        self,
        probe: Callable[[Number], Trial],
        start: Trial,
        resolution: Number,
        number: Callable[[Fraction], Number],
    ) -> None:
        self._probe = probe
        self._start = start
        self._resolution = resolution
        self._decrease, self._curvature = number(Fraction(1, 10**4)), number(Fraction(9, 10))
        self._spent = 0

    def run(self, t: Number) -> Trial:
        """A finite trial that is no higher than the start. It may be the start."""
        before, trial = self._start, self._probe(t)
        while self._spent < BUDGET:
            if not self._decreases(trial) or (self._spent > 1 and trial.loss >= before.loss):
                return self._zoom([before, trial])
            if self._is_flat(trial):
                return trial
            if trial.slope >= 0:
                return self._zoom([before, trial])
            least = trial.t + (trial.t - before.t) / 100
            before, trial = trial, self._next(_cubic_minimiser(before, trial, least, 10 * trial.t))
        return self._zoom([self._start if trial.point.finite else before, trial])

    def _zoom(self, ends: list[Trial]) -> Trial:
        low, crowded = _lower(ends), False
        while self._spent < BUDGET:
            t, crowded = _inside(ends, crowded)
            trial, high = self._next(t), 1 - low
            if not self._decreases(trial) or trial.loss >= ends[low].loss:
                ends[high] = trial
                low = _lower(ends)
            elif self._is_flat(trial):
                return trial
            else:
                if trial.slope * (ends[high].t - ends[low].t) >= 0:
                    ends[high] = ends[low]
                ends[low] = trial
            if abs(ends[1].t - ends[0].t) < self._resolution:
                break
        return ends[low]

    def _next(self, t: Number) -> Trial:
        self._spent += 1
        return self._probe(t)

    def _decreases(self, trial: Trial) -> bool:
        return bool(trial.loss <= self._start.loss + self._decrease * trial.t * self._start.slope)

    def _is_flat(self, trial: Trial) -> bool:
        return bool(abs(trial.slope) <= -self._curvature * self._start.slope)


def _lower(ends: list[Trial]) -> int:
    return 0 if ends[0].loss <= ends[1].loss else 1


def _inside(ends: list[Trial], crowded: bool) -> tuple[Number, bool]:
    """The next t, and whether it crowds an end of the bracket, which two in a row may not."""
    least, most = sorted(end.t for end in ends)
    t, margin = _cubic_minimiser(ends[0], ends[1], least, most), (most - least) / 10
    if min(most - t, t - least) >= margin:
        return t, False
    if not crowded and least < t < most:
        return t, True
    return most - margin if most - t < t - least else least + margin, False
