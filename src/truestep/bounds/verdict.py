"""Adds up what the bounds say of each output's results, and whether that is enough for a pass."""

import marshal
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from truestep.bounds.expected import (
    Expected,
    Floats,
    Measures,
    Outcomes,
)
from truestep.bounds.interval import ZERO, upward
from truestep.core.shapes import Shape

MOST_UNDECIDED = 0.01

# Resolutions are counted in quarters of a binade, from 2⁻⁶⁴ up. Each is rounded up to its bin.
_BINS_PER_BINADE, _BIN_OF_ONE, _BINS = 4, 256, 320
_VECTOR_ROWS = 16


def row_length(shape: Shape) -> int:
    """Rows run along the last axis. A tensor of one row is cut into several."""
    size = math.prod(shape)
    return max(shape[-1] if shape and size > shape[-1] else size // _VECTOR_ROWS, 1)


def row_numbers(shape: Shape) -> NDArray[np.int64]:
    return np.arange(math.prod(shape)).reshape(shape) // row_length(shape)


@dataclass(eq=False)
class Evidence:
    """Counts of one output's elements, and of its rows."""

    elements: int = 0
    undecided: int = 0
    # Those whose true value differs from the one before, and those whose bound excludes it.
    changing: int = 0
    telling: int = 0
    # For each resolution, the rows that have it. A row of true zeros has none.
    rows: NDArray[np.float64] = field(default_factory=lambda: np.zeros(_BINS))

    @staticmethod
    def of(outcomes: Outcomes, weights: Any, rows: Any) -> "Evidence":
        def count(flags: Any) -> int:
            return int(np.count_nonzero(flags) if weights is None else np.vdot(flags, weights))

        elements = outcomes.is_bounded.size if weights is None else int(weights.sum())
        flags = outcomes.is_bounded, outcomes.changing, outcomes.telling
        bounded, changing, telling = map(count, flags)
        evidence = Evidence(elements, elements - bounded, changing, telling)
        evidence.count_rows(outcomes.measures, rows, 1 if weights is None else weights)
        return evidence

    def add(self, other: "Evidence") -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)

    def count_rows(self, measures: Measures, rows: Any = None, weights: Any = 1) -> None:
        """`rows` numbers each element's row. Without it, an element stands for `weights` rows."""
        room, size = measures.room.ravel(), measures.size.ravel()
        with np.errstate(all="ignore"):
            relative = room / np.where(size > 0, size, np.nan)
            if rows is not None and relative.size:
                is_start, numbers = np.ones(relative.size, bool), rows.ravel()
                is_start[1:] = numbers[1:] != numbers[:-1]
                relative, weights = np.fmin.reduceat(relative, is_start.nonzero()[0]), 1
            bins = np.floor(_BINS_PER_BINADE * np.log2(relative)) + (_BIN_OF_ONE + 1)
        # A row with no resolution goes to one more bin, which is dropped.
        places = np.fmin(np.maximum(np.minimum(bins, _BINS - 1), 0), _BINS).astype(int)
        if isinstance(weights, np.ndarray):
            self.rows += np.bincount(places, weights.ravel(), _BINS + 1)[:_BINS]
        else:
            self.rows += np.bincount(places, None, _BINS + 1)[:_BINS] * weights

    def sharpen(self, resolution: float) -> None:
        """A test on many rows at once reaches so far, in those that are not blind by themselves."""
        if 0 < resolution < 1:
            at = max(math.floor(_BINS_PER_BINADE * math.log2(resolution)) + _BIN_OF_ONE + 1, 0)
            self.rows[at] += self.rows[at + 1 : _BIN_OF_ONE + 1].sum()
            self.rows[at + 1 : _BIN_OF_ONE + 1] = 0

    def merit(self) -> tuple[bool, float]:
        """Of two accounts of one output, the one for which this is less says more."""
        return self.shortfall("") is not None, self.resolution or 0

    def note_telling_sum(self) -> None:
        """Tied elements may each be zero, but not all at once: their sum is judged instead."""
        self.telling = max(self.telling, min(self.changing, 1))
        self.rows[_BIN_OF_ONE + 1 :] = 0

    @property
    def lacks_bounds(self) -> bool:
        return self.undecided == self.elements > 0

    @property
    def resolution(self) -> float | None:
        """A relative error that would fail in any eighth of the rows. None if all are zeros."""
        if not (count := self.rows.sum()):
            return None
        finer = np.cumsum(self.rows)
        at = int(np.argmax(8 * (count - finer) < count))
        return float(2 ** ((at - _BIN_OF_ONE) / _BINS_PER_BINADE)) if at else 0.0

    def shortfall(self, name: str) -> str | None:
        """Why this output has not earned a pass, if it has not."""
        if self.lacks_bounds:
            return f"no element of {name} has a finite bound"
        if self.undecided > MOST_UNDECIDED * self.elements:
            return (
                f"{self.undecided:,} of {self.elements:,} elements of {name} have no finite bound"
            )
        if self.changing and not self.telling:
            return f"{name} should change, but would also conform unchanged"
        if (self.resolution or 0) > 1:
            blind = self.rows[_BIN_OF_ONE + 1 :].sum() / self.rows.sum()
            return f"the bound of {name} is wider than its values in {blind:.0%} of the rows"
        return None


Verdict = Literal["pass", "fail", "undecided", "skip"]


@dataclass(frozen=True)
class Violation:
    """An element outside its bound."""

    output: str
    index: tuple[int, ...]
    true: Any
    low: Any
    high: Any
    got: float


@dataclass
class Tally:
    """The evidence so far. `worst_ratio` is the largest error over the error allowed."""

    outputs: dict[str, Evidence] = field(default_factory=dict)
    worst_ratio: float = 0.0
    noise_ratio: float = 0.0  # how near a test of the noise came to its limit
    latest: dict[str, Measures] = field(default_factory=dict)  # of what was judged last
    result_bits: int = 0  # every bit that is set in some result, as a double
    # A hasty tally leaves values that are too small for the interpreter in doubt, since another
    # case may earn the pass. One with doubts understates its evidence.
    is_hasty: bool = False
    has_doubts: bool = False

    def judge(
        self,
        output: str,
        expected: Expected,
        got: Floats,
        before: Any,
        weights: Any = None,
        rows: Any = None,
        narrowed: Callable[[Any], Expected] | None = None,
    ) -> Violation | None:
        """Counts `got`, where each element stands for `weights` equal ones; gives the first fault.

        `before` is what "no change" would leave: the previous value, or zero for an op. `rows`
        numbers the row of each element, which is otherwise a row of its own. `narrowed` is a
        cheaper `expected.take`, for the elements that need the exact arithmetic.
        """

        def settled(outcomes: Outcomes, chosen: Any) -> tuple[Outcomes, Expected]:
            exact = (narrowed or expected.take)(chosen).exact()
            again = exact.outcomes(got[chosen], before[chosen] if np.ndim(before) else before)
            return _patched(outcomes, chosen, again), exact

        outcomes = expected.outcomes(got, before)
        if has_open := np.count_nonzero(is_open := outcomes.is_open):
            outcomes, exact = settled(outcomes, is_open)
        evidence, own = (
            self.outputs.setdefault(output, Evidence()),
            Evidence.of(outcomes, weights, rows),
        )
        is_still = not (evidence.changing or own.changing) and np.count_nonzero(outcomes.is_unsure)
        if is_still or (np.count_nonzero(outcomes.is_faint) and (own.resolution or 0) > 1):
            self.has_doubts |= self.is_hasty
            if not self.is_hasty:
                outcomes = settled(outcomes, outcomes.is_unsure)[0]
                own = Evidence.of(outcomes, weights, rows)
        evidence.add(own)
        self.latest[output] = outcomes.measures
        self.note_ratios(outcomes.measures, ~outcomes.is_open)
        self.note_bits(got)
        if not has_open:
            return None
        found, positions, true, allowed = None, np.argwhere(is_open), exact.true, exact.allowed
        for at in np.flatnonzero(outcomes.is_open[is_open]):
            index = tuple(positions[at].tolist())
            # Where the truth is 0, its enclosure may still have a width.
            shown = ZERO if true.low[at] < 0 < true.high[at] else true.low[at]
            ends = allowed.low[at], allowed.high[at]
            each = Violation(output, index, shown, *ends, float(got[index]))
            with upward():
                self.worst_ratio = max(self.worst_ratio, _excess(got[index], each))
            found = found or each
        return found

    def note_ratios(self, measures: Measures, is_inside: Any) -> None:
        """Against the wider side: a result that underflows to 0 sits on the narrow side's end."""
        with np.errstate(all="ignore"):
            ratios = measures.error / measures.room
        worst = np.fmax.reduce(np.where(is_inside, ratios, 0), axis=None, initial=0)
        self.worst_ratio = max(self.worst_ratio, min(float(worst), 1.0))

    def note_bits(self, results: Any) -> None:
        patterns = np.asarray(results, np.float64).view(np.uint64)
        self.result_bits |= int(np.bitwise_or.reduce(patterns, axis=None))

    def add(self, other: "Tally") -> None:
        self.worst_ratio = max(self.worst_ratio, other.worst_ratio)
        self.noise_ratio = max(self.noise_ratio, other.noise_ratio)
        self.result_bits |= other.result_bits
        self.has_doubts |= other.has_doubts
        for name, evidence in other.outputs.items():
            self.outputs.setdefault(name, Evidence()).add(evidence)

    def as_bytes(self) -> bytes:
        """All that `add` takes, and whether it has doubts."""
        outputs = {
            name: (x.elements, x.undecided, x.changing, x.telling, x.rows.tobytes())
            for name, x in self.outputs.items()
        }
        ratios = float(self.worst_ratio), float(self.noise_ratio)
        return marshal.dumps((outputs, *ratios, self.result_bits, self.has_doubts))

    @staticmethod
    def from_bytes(content: bytes) -> "Tally":
        outputs, worst, noise, result_bits, has_doubts = marshal.loads(content)
        evidence = {
            k: Evidence(x[0], x[1], x[2], x[3], np.frombuffer(x[4])) for k, x in outputs.items()
        }
        return Tally(evidence, worst, noise, result_bits=result_bits, has_doubts=has_doubts)

    def total(self, count: str) -> int:
        return sum(getattr(each, count) for each in self.outputs.values())

    def undecided_share(self) -> float:
        return self.total("undecided") / max(self.total("elements"), 1)

    def has_bounds(self) -> bool:
        """Whether each output had an element with a finite bound."""
        return not any(each.lacks_bounds for each in self.outputs.values())

    def is_telling(self) -> bool:
        """Whether each output has bounds, and would not conform unchanged. A pass takes more."""
        moved = all(each.telling or not each.changing for each in self.outputs.values())
        return bool(self.total("elements")) and self.has_bounds() and moved

    def shortfall(self) -> str | None:
        """Why this is not enough for a pass, if it is not. Each output must earn it alone."""
        if not self.total("elements"):
            return "there were no elements to judge"
        return next(filter(None, (x.shortfall(name) for name, x in self.outputs.items())), None)

    def resolutions(self) -> dict[str, float]:
        found = {name: each.resolution for name, each in self.outputs.items()}
        return {name: each for name, each in found.items() if each is not None}


def _patched(whole: Outcomes, chosen: Any, exact: Outcomes) -> Outcomes:
    def patched(old: Any, new: Any) -> Any:
        if isinstance(old, Measures):
            return Measures(*map(patched, old, new))
        (copy := np.array(np.broadcast_to(old, np.shape(chosen))))[chosen] = new
        return copy

    return Outcomes(*map(patched, whole, exact))


def _excess(got: Any, outside: Violation) -> float:
    error = got - outside.true
    room = (outside.high if error > 0 else outside.low) - outside.true
    return abs(float(error / room)) if room and math.isfinite(got) else math.inf
