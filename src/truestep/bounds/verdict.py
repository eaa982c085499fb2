"""Compares results with their bounds, element by element, and adds up the evidence."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from truestep.bounds.bounded import bound, given
from truestep.bounds.evidence import Evidence, Measures
from truestep.bounds.interval import PRECISION, ZERO, Interval, enclosing, once_each, points, upward
from truestep.bounds.overriding import overridable
from truestep.bounds.rounding import rounding_to
from truestep.core.errors import TruestepError
from truestep.core.lru_cache import LruCache
from truestep.core.profiles import Assumptions
from truestep.spec.arithmetic.enclosure import Enclosure
from truestep.spec.arithmetic.exact import Exact
from truestep.spec.arithmetic.expression import Expression
from truestep.spec.arithmetic.repeats import find_repeats

Verdict = Literal["pass", "fail", "undecided", "skip"]
Floats = NDArray[np.float64]

MISSED_TRUTH = "a bound misses the true value; this is a bug in truestep"
_TRUTH = Exact(PRECISION, rational_bits=4 * PRECISION)
_MOST_KEPT = 5000


@dataclass(frozen=True)
class Expected:
    """One output's true value, as an enclosure, and the interval that a result must lie in."""

    true: Interval
    allowed: Interval
    underflow: float = 0.0  # a true value up to this size may be stored as zero

    def undecided_unless(self, condition: Any) -> "Expected":
        return replace(self, allowed=self.allowed.undecided_unless(condition))

    def take(self, indices: Any) -> "Expected":
        true, allowed = (x.rearranged(lambda a: a[indices]) for x in (self.true, self.allowed))
        return Expected(true, allowed, self.underflow)

    def measure(self, got: Floats, before: Any) -> Measures:
        is_bounded = np.broadcast_to(self.allowed.is_bounded, got.shape)
        numbers = (got, before, self.true.low, self.true.high, self.allowed.low, self.allowed.high)
        with upward():
            lengths = np.frompyfunc(_lengths, 6, 3)(*numbers)
        error, room, size = (np.where(is_bounded, each, 0).astype(float) for each in lengths)
        return Measures(error, room, np.where(size > self.underflow, size, 0))


def _lengths(
    got: float, before: Any, true: Any, above: Any, low: Any, high: Any
) -> tuple[Any, ...]:
    """The truth lies from `true` to `above`. Its size is the least that it can have."""
    size = max(true, -above, true - before, before - above, 0)
    return abs(got - true), max(high - true, true - low), size


def underflow_of(assumptions: Assumptions) -> float:
    format = assumptions.result_format
    return 2 * float(rounding_to(format, assumptions.flushes(format)).absolute)


_Inputs = Mapping[str, "Floats | Expected"]
# A small case comes again for each target of a row, and often in each format.
_expectations: LruCache[dict[str, Expected]] = LruCache(512)
_truths: LruCache[list[Interval]] = LruCache(512)


@overridable
def expect(
    outputs: Mapping[str, Expression],
    inputs: _Inputs,
    assumptions: Assumptions,
    first_forms: bool = False,
) -> dict[str, Expected]:
    """What each output should be. An input that cannot be seen is an earlier step's `Expected`.

    With `first_forms`, the bounds are those of the most accurate forms alone.
    """
    nodes, case = list(outputs.values()), _case(outputs, inputs)

    def work_out() -> dict[str, Expected]:
        read = {name: _input(each, assumptions) for name, each in inputs.items()}
        intervals, values = ({name: x[part] for name, x in read.items()} for part in (0, 1))
        allowed = bound(nodes, intervals, assumptions, first_forms)
        truths = _truths.get(case, lambda: _truth(nodes, values))
        found = zip(outputs, truths, allowed, strict=True)
        return {name: _pair(true, x, underflow_of(assumptions)) for name, true, x in found}

    return dict(_expectations.get(case and (case, assumptions, first_forms), work_out))


def true_value(coefficient: Expression) -> Interval:
    return _truths.get(coefficient, lambda: _truth([coefficient], {}))[0]


def _case(outputs: Mapping[str, Expression], inputs: _Inputs) -> Hashable | None:
    """What tells a small case from any other."""
    arrays = {name: x for name, x in inputs.items() if isinstance(x, np.ndarray)}
    if len(arrays) < len(inputs) or any(x.size > _MOST_KEPT for x in arrays.values()):
        return None
    return *outputs.items(), *((name, each.tobytes()) for name, each in arrays.items())


def _truth(nodes: Sequence[Expression], values: Mapping[str, Any]) -> list[Interval]:
    results = _TRUTH.evaluate(nodes, values)
    with upward():
        return [once_each(lambda x: enclosing(x.low), [Interval(x, x)]) for x in results]


def _input(values: Floats | Expected, assumptions: Assumptions) -> tuple[Interval, Any]:
    """For the bounded and the exact arithmetic. Values that repeat become one object."""
    if isinstance(values, Expected):
        return values.allowed, np.frompyfunc(Enclosure, 2, 1)(values.true.low, values.true.high)
    repeats = find_repeats([values], values.shape)
    distinct = repeats.pick(values) if repeats else values
    with upward():
        interval = given(points(distinct), assumptions)
    if repeats is None:
        return interval, values
    return interval.rearranged(repeats.spread), repeats.spread(distinct.astype(object))


def _pair(true: Interval, allowed: Interval, underflow: float) -> Expected:
    with upward():
        agree = (true.high >= allowed.low) & (true.low <= allowed.high)
    # The two arithmetics share no step, so this catches a fault in either before it is a verdict.
    if np.any(allowed.is_bounded & ~agree):
        raise TruestepError(MISSED_TRUTH)
    return Expected(true, allowed, underflow)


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
    latest: dict[str, Measures] = field(default_factory=dict)  # of what was judged last
    result_bits: int = 0  # every bit that is set in some result, as a double

    def judge(
        self,
        output: str,
        expected: Expected,
        got: Floats,
        before: Any,
        weights: Any = 1,
        rows: Any = None,
    ) -> Violation | None:
        """Counts `got`, where each element stands for `weights` equal ones; gives the first fault.

        `before` is what "no change" would leave: the previous value, or zero for an op. `rows`
        numbers the row of each element, which is otherwise a row of its own.
        """
        true, allowed = expected.true, expected.allowed
        is_bounded = np.broadcast_to(allowed.is_bounded, got.shape)
        with upward():
            inside = (allowed.low <= got) & (got <= allowed.high)
            changing = (before < true.low) | (before > true.high)
            telling = is_bounded & changing & ((before < allowed.low) | (before > allowed.high))
        measures = self.latest[output] = expected.measure(got, before)
        self.note_ratios(measures, inside)
        self.note_bits(got)
        evidence = self.outputs.setdefault(output, Evidence())
        counts = np.broadcast_to(weights, got.shape)
        evidence.elements += int(counts.sum())
        evidence.undecided += int(counts[~is_bounded].sum())
        evidence.changing += int(counts[changing].sum())
        evidence.telling += int(counts[telling].sum())
        evidence.count_rows(measures, rows, counts)
        found = None
        for at in map(tuple, np.argwhere(is_bounded & ~inside).tolist()):
            # Where the truth is 0, its enclosure may still have a width.
            shown = ZERO if true.low[at] < 0 < true.high[at] else true.low[at]
            each = Violation(output, at, shown, allowed.low[at], allowed.high[at], float(got[at]))
            with upward():
                self.worst_ratio = max(self.worst_ratio, _excess(got[at], each))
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
        self.result_bits |= other.result_bits
        for name, evidence in other.outputs.items():
            self.outputs.setdefault(name, Evidence()).add(evidence)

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


def _excess(got: Any, outside: Violation) -> float:
    error = got - outside.true
    room = (outside.high if error > 0 else outside.low) - outside.true
    return abs(float(error / room)) if room and math.isfinite(got) else math.inf
