"""A sequential test of stochastic rounding, which no single step can show to be fair.

A fair store passes over the number nearest to its value, for the one on the other side, with a
probability equal to the value's distance from the nearest, in units of their spacing. Call that a
far rounding. The bounds on the value before its store give bounds on that probability, and their
sums bound the number of far roundings that are due. Rounding to nearest makes none. Truncation
makes none where the far number is the larger in size, and nothing else where it is the smaller, so
there is also a count for each side on which the far number may lie.

With k far roundings where m are due, rᵏ·exp(m(1 − r)) is a supermartingale for each r > 0, if each
store draws afresh. By Ville's inequality it ever reaches 1/α with a chance of at most α, however
long the run. The test takes the largest over some values of r and over the counts, and shares α
among them. Each tensor is tested alone, since correct code may give the same bits to all of them.
"""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

from truestep.auditing.hazards import ulps
from truestep.auditing.recording import Seen
from truestep.core.formats import Format
from truestep.core.subnormals import keeping_subnormals
from truestep.judge.arrays import Array, floats
from truestep.judge.failure import Failure
from truestep.judge.measures import unstored_range
from truestep.judge.rounded_stores import FALSE_ALARM_RATE
from truestep.judge.steps import Oracle, StepQuery

_MOST_COUNTED = 4096  # elements of a tensor in each step
# The stores that each count is of. The last shows random bits that repeat from step to step.
_COUNTS = (
    "",
    " where that is away from zero",
    " where that is toward zero",
    " where that is upward",
    " where that is downward",
    " where the last store did so too",
)
_TOO_MANY = np.array([1 + 1 / 64, 1 + 1 / 16, 1.25, 2, 4, 64])[:, None]
_TOO_FEW = 1 / _TOO_MANY
_THRESHOLD = math.log(2 * _TOO_MANY.size * len(_COUNTS) / FALSE_ALARM_RATE)
# For a pass, the tested tensors must hold this share of the elements.
_LEAST_TESTED = 0.9


class _Track:
    """One tensor's far roundings: those made, those that truncation would make, and those due."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._sums = np.zeros((4, len(_COUNTS)))
        self._made, self._truncating, self._least, self._most = self._sums
        self._last_far = np.zeros(0, int)

    def add(self, positions: Array, low: Array, high: Array, new: Array, format: Format) -> None:
        """Each value lay between `low` and `high` before it was stored as `new`."""
        value = low / 2 + high / 2
        spacing = ulps(value, format)
        nearest = np.rint(value / spacing) * spacing
        side = np.where(value < nearest, -1, 1)
        ends = [np.maximum((each - nearest) * side / spacing, 0) for each in (low, high)]
        least, most = np.sort(ends, axis=0)
        is_far, is_inward = (new - nearest) * side > 0, side * value < 0
        # A value is left out if its nearest number is in doubt, or if it may be flushed.
        is_counted = (most < 0.5) & (abs(value) >= 2 * float(format.smallest_normal))
        kinds = (~is_inward, is_inward, side > 0, side < 0, np.isin(positions, self._last_far))
        terms = np.array([is_far, is_inward & (least > 0), least, most])
        self._sums += terms[:, is_counted] @ np.array([is_counted, *kinds]).T[is_counted]
        self._last_far = positions[is_far & is_counted]

    def fault(self) -> str | None:
        for at in np.flatnonzero(self._rejects(self._made)):
            return (
                f"stochastic rounding is {'biased' if self._made[0] else 'absent'}: it chose the "
                f"farther neighbour {self._made[at]:,.0f} times{_COUNTS[at]}, and a fair store "
                f"would about {self._least[at]:,.0f} to {self._most[at]:,.0f} times"
            )
        return None

    @property
    def is_tested(self) -> bool:
        """Whether rounding to nearest and truncation would each have failed by now."""
        return all(self._rejects(x).any() for x in (np.zeros(len(_COUNTS)), self._truncating))

    def _rejects(self, made: Array) -> Array:
        sides = ((_TOO_FEW, self._least), (_TOO_MANY, self._most))
        logs = np.concatenate([made * np.log(rates) + due * (1 - rates) for rates, due in sides])
        return np.asarray(logs.max(0) > _THRESHOLD)


class Fairness:
    """The test, for the tensors of one rule in one format."""

    def __init__(self) -> None:
        self._tracks: dict[str, _Track] = {}

    @keeping_subnormals()
    def judge(self, batch: Sequence[Seen], query: StepQuery) -> None:
        """Raises Failure, whose `tensor` is a place in the batch."""
        ranges = _ranges(batch, query)
        for at, (seen, (low, high)) in enumerate(zip(batch, ranges, strict=True)):
            step, picked = seen.step, _picked(seen.step.size)
            track = self._tracks.setdefault(seen.name, _Track(math.prod(seen.shape)))
            positions = picked if seen.positions is None else seen.positions[picked]
            new = floats(step.after.arrays["param"][picked])
            track.add(positions, low, high, new, step.assumptions.storage)
            if problem := track.fault():
                raise Failure("bias", problem, at)

    def untested(self) -> list[str]:
        return [name for name, each in self._tracks.items() if not each.is_tested]

    def shortfall(self) -> str | None:
        """Why this is not enough for a pass, if it is not."""
        sizes = {name: each.size for name, each in self._tracks.items()}
        untested = self.untested()
        if sum(map(sizes.__getitem__, untested)) <= (1 - _LEAST_TESTED) * sum(sizes.values()):
            return None
        return (
            f"{max(untested, key=sizes.__getitem__)} has had too few stores that tell stochastic "
            "rounding from truncation and from rounding to nearest; audit more steps, or add "
            "compute=float32 to the profile if the step computes in that"
        )


@lru_cache(maxsize=256)
def _picked(size: int) -> Array:
    return np.random.default_rng(0).choice(size, min(size, _MOST_COUNTED), replace=False)


def _ranges(batch: Sequence[Seen], query: StepQuery) -> Iterator[Array]:
    """For each tensor, the least and the greatest of its picked values before their store."""
    oracle, steps = Oracle(batch[0].step.assumptions), [each.step for each in batch]
    if query.couples:
        for each in steps:
            yield unstored_range(oracle, query, each.before.arrays)[:, _picked(each.size)]
        return
    parts = [each.before.take(_picked(each.size)).arrays for each in steps]
    inputs = {name: np.concatenate([each[name] for each in parts]) for name in parts[0]}
    ends = np.cumsum([each["param"].size for each in parts])
    yield from np.split(unstored_range(oracle, query, inputs), ends[:-1], axis=1)
