"""The ways in which a run of evaluations can be one strong Wolfe search."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from truestep.bounds.interval import Interval, points
from truestep.spec.optim import lbfgs
from truestep.suite.lbfgs.estimates import Estimator, Outcome, is_sure
from truestep.suite.lbfgs.memory import Line
from truestep.suite.lbfgs.record import Evaluation


@dataclass(frozen=True)
class Trial:
    evaluation: Evaluation
    length: Interval | None  # None if the point itself is not finite


@dataclass(frozen=True)
class Ending:
    """The search made `count` trials, and then took `accepted`, which may be its start."""

    count: int
    accepted: Evaluation
    length: Any  # at least τ
    wolfe: Outcome | None = None  # None if the search ran out
    has_collapsed: bool = False


class Search:
    """`evaluations` begin with the first trial. Any later trial on the line conforms."""

    def __init__(
        self, estimator: Estimator, line: Line, evaluations: Sequence[Evaluation], budget: int
    ) -> None:
        self._estimator, self._start = estimator, line.start
        self._evaluations, self._budget = evaluations[:budget], budget
        length, first = line.length.allowed, evaluations[0]
        self.direction = estimator.direction_of(
            line.start.point, first.point, length, line.direction.allowed
        )
        self._trials = [Trial(line.start, points(np.zeros(1))), Trial(first, length)]

    @property
    def count(self) -> int:
        """How many evaluations in a row were found to lie on the line."""
        return len(self._trials) - 1

    def endings(self) -> Iterator[Ending]:
        """The likeliest first, so that the others are seldom worked out."""
        met = []
        while True:
            last = self._trials[-1]
            if last.length and last.evaluation.is_finite:
                wolfe = self._wolfe(last.evaluation, last.length)
                if wolfe.may_hold:
                    met.append(Ending(self.count, last.evaluation, last.length.high[0], wolfe))
                    yield met[-1]
            if not self._extend():
                break
        for count in range(self.count, 0, -1):
            yield from self._ran_out(count)
            for each in met:  # a search may look further, and come back
                if each.count < count:
                    yield Ending(count, each.accepted, each.length, each.wolfe)

    def _extend(self) -> bool:
        if self.count == len(self._evaluations):
            return False
        new, length = self._evaluations[self.count], None
        if np.isfinite(new.point).all():
            length = self._estimator.length_of(self._start.point, new.point, self.direction)
            if length is None:
                return False
        self._trials.append(Trial(new, length))
        return True

    def _wolfe(self, trial: Evaluation, length: Interval) -> Outcome:
        variable, start = self._estimator.variable, self._start
        direction = variable(self.direction)
        first_slope, slope = (lbfgs.inner(variable(x.grad), direction) for x in (start, trial))
        loss, tau, first_loss = self._estimator.variables(trial.loss, length, start.loss)
        both = self._estimator.outcomes(
            lbfgs.decreases_enough(loss, tau, first_loss, first_slope),
            lbfgs.flattens_enough(slope, first_slope),
        )
        return Outcome(all(x.may_hold for x in both), any(x.may_fail for x in both))

    def _ran_out(self, count: int) -> Iterator[Ending]:
        """Out of trials or out of room, it may take any finite point that is no worse."""
        trials = self._trials[: count + 1]
        has_collapsed = self._has_collapsed(trials)
        if not (has_collapsed or count == self._budget or self._can_overflow(trials)):
            return
        usable = [x for x in trials if x.evaluation.is_finite]
        for each in sorted(usable, key=lambda each: each.evaluation.loss):
            if each.length and each.evaluation.loss <= self._start.loss:
                yield Ending(count, each.evaluation, each.length.high[0], None, has_collapsed)

    def _can_overflow(self, trials: Sequence[Trial]) -> bool:
        """A trial that overflows need not be evaluated, so it may have been spent unseen."""
        longest = max((x.length for x in trials if x.length), key=lambda each: each.high[0])
        point, length, d = self._estimator.variables(self._start.point, longest, self.direction)
        return not is_sure(*self._estimator.bounds(lbfgs.moved(point, lbfgs.furthest(length), d)))

    def _has_collapsed(self, trials: Sequence[Trial]) -> bool:
        """The last trial is one end of the bracket, and the other is no nearer than this."""
        if (last := trials[-1].length) is None:
            return False
        nearest = min(
            (each.length for each in trials[:-1] if each.length),
            key=lambda each: max(each.low[0] - last.high[0], last.low[0] - each.high[0]),
        )
        return self._estimator.outcome(lbfgs.is_narrow, last, nearest, self.direction).may_hold
