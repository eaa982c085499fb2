"""Holds a step's gradients to the noise of correct runs. It knows no library.

A correct run is the model's own kernels on the whole batch, from parameters that are nudged by less
than a rounding. Each run then rounds everything in another way, and its distance from the true
gradient is one sample of what rounding does. What accumulation adds is worked out, and not run.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from truestep.bounds.noise.statistics import LONE_LIMIT, group_limit
from truestep.core.formats import Format
from truestep.judge.arrays import Array

_CHUNK = 8192  # it stays in the cache, and BLAS starts no threads for it
_PATTERN, _SKETCH = 16381, 4096
_TYPICAL = 0.42  # a rounding's relative error in root mean square, in roundoffs
# Wide formats have bits to spare, so their noise is taken several times over. That covers other
# orders of summation, and makes a run flip any kink that the step may have flipped.
_WIDE_MARGIN = 8


class Gradient(NamedTuple):
    """Each parameter's part on this rank, flat."""

    parts: Sequence[Array]
    norm: float = math.nan  # of the whole, before any clipping

    @property
    def is_finite(self) -> bool:
        return all(np.isfinite(each).all() for each in self.parts)


def roundoff_of(format: Format) -> float:
    return float(format.roundoff) * (_WIDE_MARGIN if format.precision > 16 else 1)


def nudges(size: int, narrowest: Format, rng: np.random.Generator, is_loud: bool) -> Array:
    """Relative changes for a parameter, to be repeated if it is longer than they are.

    In 16 bits no change is smaller than an ulp, so only a few elements get one.
    """
    length = min(size, _PATTERN)
    is_wide = narrowest.precision > 16
    share = 1 if is_loud or is_wide else max(1 / 32, 0.5 / max(length, 1))
    step = 1.5 * roundoff_of(narrowest) * (4 if is_loud and is_wide else 1)
    signs = rng.choice((-1.0, 0.0, 1.0), length, p=(share / 2, 1 - share, share / 2))
    return np.asarray(step * signs, np.float32)


def _sums(values: Array, true: Array) -> tuple[float, float]:
    """Σe² and Σe·t, for the errors e of `values`."""
    square = along = 0.0
    for start in range(0, true.size, _CHUNK):
        truth = true[start : start + _CHUNK]
        errors = values[start : start + _CHUNK].astype(np.float64)
        errors -= truth
        square, along = square + float(errors @ errors), along + float(errors @ truth)
    return square, along


def _sample(true: Array) -> Array:
    """Where a sketch reads a parameter. Most rows of an embedding's gradient are zero."""
    spread = np.arange(0, true.size, true.size // _SKETCH | 1)
    if true.size <= _SKETCH or np.count_nonzero(true[spread]) > len(spread) // 4:
        return spread
    moving = np.flatnonzero(true != 0)
    return moving[:: len(moving) // _SKETCH | 1] if len(moving) else spread


def _concentration(values: Array) -> float:
    """How much of their roundings lies along the values: all, if there is one distinct value."""
    unit = abs(values).max(initial=0)
    if not unit:
        return 1.0
    sizes, counts = np.unique(abs(values / unit).astype(np.float32), return_counts=True)
    shares = counts * np.square(sizes, dtype=np.float64)
    return float(np.linalg.norm(shares) / shares.sum())


@dataclass(frozen=True)
class Limits:
    """What correct code stays within. The arrays have a number for each parameter."""

    distance: Array  # the most that the norm of the error may be
    lean: Array  # the most that Σe·t / Σt² may be
    whole_lean: float
    weights: Array  # of each parameter's lean in the whole one
    is_zero: Array  # the true gradient is zero, perhaps only by cancellation
    is_faint: Array  # zeros would pass, or a gradient of the usual size where the true one is zero


class Noise:
    """The errors of the step's gradients, and those of the correct runs so far."""

    def __init__(
        self,
        true: Gradient,
        got: Gradient,
        *,
        narrowest: Format,
        stores: Sequence[Format],
        additions: Sequence[int],
        is_clipped: bool,
        loss_scale: float,
    ) -> None:
        """Each gradient is the result of so many `additions` in its store's format."""
        self.true, self._narrowest = [np.asarray(x, np.float64) for x in true.parts], narrowest
        self.sizes = np.array([each.size for each in self.true])
        self.norms = np.sqrt([np.einsum("i,i", each, each) for each in self.true])
        self.squares, self.along = self._measured(got)
        self._runs: list[Array] = []
        self._samples = list(map(_sample, self.true))
        self._concentrations = np.array(list(map(_concentration, self.sketch(true))))
        counts, self._roundoffs = np.array(additions), np.array(list(map(roundoff_of, stores)))
        # Equal addends are rounded alike, so their errors grow as the count and not as its root.
        self._drift = _TYPICAL * self._roundoffs * np.maximum(np.sqrt(counts + 1), 0.4 * counts)
        least = [max(_least(each), _least(narrowest) / loss_scale) for each in stores]
        self._underflow = least * np.sqrt(self.sizes * counts) * _TYPICAL
        # A divisor and a clipping factor are rounded once for all, and a long sum stagnates.
        self._shared = roundoff_of(narrowest) + self._roundoffs * (counts / 16 + 2 * is_clipped)
        self._partial_sums = self._addends = self.norms

    def _measured(self, gradient: Gradient) -> Array:
        pairs = zip(gradient.parts, self.true, strict=True)
        return np.array([_sums(*each) for each in pairs]).T

    def add(self, run: Gradient) -> None:
        """A run that overflowed tells nothing of the noise, and is left out."""
        if np.isfinite(sums := self._measured(run)).all():
            self._runs.append(sums)

    @property
    def runs(self) -> int:
        return len(self._runs)

    def sketch(self, gradient: Gradient) -> list[Array]:
        """A few thousand elements of each parameter, always the same ones."""
        pairs = zip(gradient.parts, self._samples, strict=True)
        return [each[at].astype(np.float64) for each, at in pairs]

    def allow_for(self, shares: Sequence[Array]) -> None:
        """Rows of the batch whose gradients cancel are rounded at their own size.

        `shares` has for each parameter the sketches that add up to its gradient, in order.
        """
        scale = np.sqrt(self.sizes / np.maximum([len(each) for each in self._samples], 1))
        for at, (each, true) in enumerate(zip(shares, self.true, strict=True)):
            if sampled := np.linalg.norm(true[self._samples[at]]):
                scale[at] = self.norms[at] / sampled
            partial = np.linalg.norm(each.cumsum(0), axis=1).max() * scale[at]
            self._partial_sums = _raised(self._partial_sums, at, partial)
            self._addends = _raised(self._addends, at, np.linalg.norm(each) * scale[at])

    def limits(self) -> Limits:
        squares, along = np.stack(self._runs, 1)
        measured, count = np.sqrt(squares.mean(0)), len(self.true)
        typical = np.linalg.norm(self.norms) * np.sqrt(self.sizes / self.sizes.sum())
        # An ε in a norm leaves a little of what would cancel.
        is_next_to_zero = (8 * self.norms <= measured) & (8 * measured <= typical)
        is_zero = is_next_to_zero | (self.norms <= 2.0**-44 * typical)
        added = np.hypot(
            self._drift * self._partial_sums,
            _TYPICAL * roundoff_of(self._narrowest) * self._addends,
        )
        # What cancels exactly in every run need not do so in another order.
        leftover = is_zero * typical * min(roundoff_of(self._narrowest), 2.0**-24)
        added = np.hypot(added, self._underflow + leftover)
        # A nudge does not move such a zero, so its noise has not had a wide format's margin.
        margin = np.where(
            is_zero, roundoff_of(self._narrowest) / float(self._narrowest.roundoff), 1
        )
        noise, sizes = np.hypot(measured * margin, added), np.maximum(self.sizes, 1)
        # A flipped kink is rare and large, so the worst run counts beside the mean.
        distance = self._shared * self.norms + np.maximum(
            noise * group_limit(sizes, sizes * count, squares), 1.5 * np.sqrt(squares.max(0))
        )
        norms = np.where(is_zero, np.inf, self.norms)
        leans, scatter = along / norms**2, self._concentrations * added / norms
        weights = np.where(is_zero, 0, np.square(self.norms / noise))
        weights /= weights.sum() or 1
        lean = _lean_limit(leans, scatter, group_limit(1, count)) + self._shared
        whole = _lean_limit(leans @ weights, scatter @ weights, LONE_LIMIT) + self._shared @ weights
        is_faint = distance > np.where(is_zero, typical, self.norms)
        return Limits(distance, lean, float(whole), weights, is_zero, is_faint & (self.sizes > 0))

    def leans(self, limits: Limits) -> Array:
        """By how much each gradient is longer than the true one, along it."""
        return np.where(limits.is_zero, 0, self.along / self.norms**2)

    def ratios(self, limits: Limits) -> tuple[Array, float]:
        """Each parameter's error over its limit, and the same for the lean of the whole."""
        leans = self.leans(limits)
        distances = np.where(self.squares == 0, 0, np.sqrt(self.squares) / limits.distance)
        own = np.nan_to_num(np.maximum(distances, abs(leans) / limits.lean), nan=np.inf)
        whole = abs(leans @ limits.weights) / limits.whole_lean if limits.weights.any() else 0
        return own, float(np.nan_to_num(whole, nan=np.inf))

    def worst_ratio(self) -> float:
        own, whole = self.ratios(self.limits())
        return max(float(own.max()), whole)


def _least(format: Format) -> float:
    """What underflow may lose. A format with float32's range may be flushed to zero."""
    return max(float(format.smallest_subnormal), min(float(format.smallest_normal), 2.0**-126))


def _raised(values: Array, at: int, least: float) -> Array:
    return np.where(np.arange(len(values)) == at, np.maximum(values, least), values)


def _lean_limit(leans: Array, scatter: Any, deviations: Any) -> Any:
    spread = leans.std(0, ddof=1) if len(leans) > 1 else abs(leans[0])
    return 2 * abs(leans.mean(0)) + deviations * np.hypot(spread, scatter)
