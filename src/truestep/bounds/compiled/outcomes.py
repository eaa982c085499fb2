"""What the compiled arithmetic can tell of each element of a result."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from truestep.bounds.compiled.leaves import within
from truestep.bounds.compiled.nodes import Node, Real, Test, both, condition, greater, real, where
from truestep.bounds.expected import MISSED_TRUTH, Expected, Measures
from truestep.bounds.interval import Interval
from truestep.bounds.verdict import Evidence, Tally
from truestep.core.errors import TruestepError

DISAGREEMENT = "the compiled and the exact arithmetic disagree; this is a bug in truestep"


class Outcomes(NamedTuple):
    """A flag is set only where it surely holds. An open element has none of the first three."""

    passed: Any
    undecided: Any
    failed: Any
    changing: Any
    unchanged: Any
    telling: Any
    misses_truth: Any
    less_error: Any  # negated, so that its upper end overstates no error
    room: Any
    less_size: Any
    most_size: Any

    def open(self, evidence: Evidence) -> Any:
        """The elements for the exact arithmetic, which also sees changes too small to show here."""
        if self.misses_truth.any():
            raise TruestepError(MISSED_TRUTH)
        is_open = np.asarray(~(self.passed | self.undecided))
        if not (evidence.changing or self.changing.any()):
            is_open.flat[np.flatnonzero(~(self.unchanged | self.undecided))[:4]] = True
        return is_open

    @property
    def faint(self) -> Any:
        """Where these numbers cannot tell the true value from 0."""
        return self.passed & (self.less_size >= 0) & (self.most_size > 0)

    def measures(self) -> Measures:
        lengths = (-self.less_error, self.room, -self.less_size)
        return Measures(*(np.where(self.undecided, 0, np.maximum(x, 0)) for x in lengths))

    def add_to(
        self,
        tally: Tally,
        name: str,
        is_decided: Any,
        faint_are_zeros: bool,
        weights: Any = 1,
        rows: Any = None,
    ) -> None:
        """As `Tally.judge`. Weights count in the shares, and not in the number of elements."""
        evidence = tally.outputs.setdefault(name, Evidence())
        evidence.elements += int(np.count_nonzero(is_decided))
        evidence.undecided += int(np.count_nonzero(is_decided & self.undecided))
        evidence.changing += int(np.sum((is_decided & self.changing) * weights))
        evidence.telling += int(np.sum((is_decided & self.telling) * weights))
        measures = tally.latest[name] = self.measures()
        tally.note_ratios(measures, is_decided & self.passed)
        # A faint value that is not 0 is far below its bound, and so counts against a pass.
        size = np.where(self.faint & (not faint_are_zeros), measures.room / 2, measures.size)
        evidence.count_rows(measures._replace(size=size * is_decided), rows, weights)


def outcome_nodes(expected: Expected, got: Real, before: Any) -> Sequence[Node]:
    """The fields of `Outcomes`, as `Tally.judge` has them. `got` is `raw`."""
    true, allowed, before = expected.true, expected.allowed, real(before)
    is_bounded = condition(allowed.is_bounded)
    inside = within(got, -sys.float_info.max, sys.float_info.max) & is_inside(got, allowed)
    changing = (before < true.low) | (before > true.high)
    size = greater(abs(real(true.low)), abs(real(true.low) - before))
    counted = where(size > expected.underflow, size, 0)
    return Outcomes(
        passed=is_bounded & inside,
        undecided=~is_bounded,
        failed=is_bounded & ~inside,
        changing=changing,
        unchanged=~changing,
        telling=is_bounded & changing & ((before < allowed.low) | (before > allowed.high)),
        misses_truth=is_bounded
        & ((real(true.high) < allowed.low) | (real(true.low) > allowed.high)),
        less_error=real(-abs(got - true.low)),
        room=room_of(expected),
        less_size=real(-counted),
        most_size=real(counted),
    )


def room_of(expected: Expected) -> Real:
    true, allowed = real(expected.true.low), expected.allowed
    return real(greater(real(allowed.high) - true, true - allowed.low))


def is_inside(got: Real, allowed: Interval) -> Test:
    """Never surely true of a NaN, and never surely false either."""
    return both(got >= allowed.low, got <= allowed.high)
