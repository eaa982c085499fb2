"""One iteration: what a conforming optimizer can hold before it, the line that it then takes, and
the ways in which a run of evaluations can be one strong Wolfe search along that line.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from truestep.bounds.expected import Expected, Floats
from truestep.bounds.interval import Interval, points
from truestep.core.options import Options
from truestep.spec.arithmetic.expression import Expression, lift
from truestep.spec.arithmetic.tensors import broadcast_to
from truestep.spec.optim import lbfgs
from truestep.spec.optim.lbfgs import SCALAR, Pair
from truestep.suite.lbfgs.estimates import Branches, Estimator, is_sure, outcome_of
from truestep.suite.lbfgs.record import HISTORY_NAMES, Evaluation, ShownState


@dataclass(frozen=True)
class LbfgsMemory:
    # Each entry is s, y and 1/(y·s), as in `HISTORY_NAMES`.
    history: tuple[tuple[Expected, ...], ...] = ()
    scale: Expected | None = None  # H, once a pair has set it
    grad: Floats | None = None  # where the last iteration began, if there was one
    step: Expected | None = None  # how far it moved, if it did

    @property
    def is_sure(self) -> bool:
        newest = (*self.history[-1], self.scale) if self.history else ()
        return all(is_sure(each.allowed) for each in newest if each)


@dataclass(frozen=True)
class SearchLine:
    """One iteration's start, its direction, its first length and the point that they give."""

    start: Evaluation
    direction: Expected
    length: Expected
    point: Expected
    is_level: Branches


def memories(
    estimator: Estimator, old: LbfgsMemory, grad: Floats, size: int
) -> Iterator[LbfgsMemory]:
    """With the new pair stored, or skipped, or each in turn if rounding can decide it."""
    skipped = replace(old, grad=grad, step=None)
    if old.step is None or old.grad is None:  # with no move, the gradient has not changed
        yield skipped
        return
    pair, scale, test = lbfgs.new_pair(*estimator.variables(old.step, grad, old.grad))
    change, inverse, new_scale, left, right = estimator.expect(
        pair.change, pair.inverse_curvature, scale, test.left, test.right
    )
    is_curved = outcome_of(test, left.allowed, right.allowed)
    if is_curved.may_hold:
        history = lbfgs.remembered(old.history, (old.step, change, inverse), size)
        yield replace(skipped, history=history, scale=new_scale)
    if is_curved.may_fail:
        yield skipped


def line_from(
    estimator: Estimator,
    start: Evaluation,
    memory: LbfgsMemory,
    options: Options,
    is_first_ever: bool,
) -> SearchLine | None:
    """None where the bounds say nothing of the direction, or the move can overflow."""
    if not memory.is_sure:
        return None
    grad = estimator.variable(start.grad)
    direction = direction_in(estimator, grad, memory)
    length = lbfgs.initial_length(grad, options["lr"], is_first_ever)
    point = lbfgs.moved(estimator.variable(start.point), length, direction)
    test = lbfgs.is_level(lbfgs.inner(grad, direction), options["tolerance_change"])
    d, t, x, left, right = estimator.expect(direction, length, point, test.left, test.right)
    if not (is_sure(x.allowed) and np.any(estimator.sharp(d.allowed))):
        return None
    return SearchLine(start, d, t, x, outcome_of(test, left.allowed, right.allowed))


def direction_in(estimator: Estimator, grad: Expression, memory: LbfgsMemory) -> Expression:
    history = [Pair(*estimator.variables(*each)) for each in memory.history]
    scale = estimator.variable(memory.scale) if memory.scale else lift(1)
    return lbfgs.direction(grad, history, scale)


def scale_in(estimator: Estimator, memory: LbfgsMemory) -> Expected:
    return memory.scale or estimator.expect(broadcast_to(1, SCALAR))[0]


def as_shown(estimator: Estimator, memory: LbfgsMemory, state: ShownState) -> LbfgsMemory:
    """With the target's own history, so that its earlier rounding is not held against it."""
    entries = zip(*(map(estimator.stored, state[name]) for name in HISTORY_NAMES), strict=True)
    scale = estimator.stored(state["H_diag"][0]) if memory.history else None
    return replace(memory, history=tuple(entries), scale=scale)


@dataclass(frozen=True)
class SeenTrial:
    evaluation: Evaluation
    length: Interval | None  # None if the point itself is not finite


@dataclass(frozen=True)
class Ending:
    """The search made `count` trials, and then took `accepted`, which may be its start."""

    count: int
    accepted: Evaluation
    length: Any  # at least τ
    wolfe: Branches | None = None  # None if the search ran out
    has_collapsed: bool = False


class SearchReading:
    """`evaluations` begin with the first trial. Any later trial on the line conforms."""

    def __init__(
        self, estimator: Estimator, line: SearchLine, evaluations: Sequence[Evaluation], budget: int
    ) -> None:
        self._estimator, self._start = estimator, line.start
        self._evaluations, self._budget = evaluations[:budget], budget
        length, first = line.length.allowed, evaluations[0]
        self.direction = estimator.direction_of(
            line.start.point, first.point, length, line.direction.allowed
        )
        self._trials = [SeenTrial(line.start, points(np.zeros(1))), SeenTrial(first, length)]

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
        self._trials.append(SeenTrial(new, length))
        return True

    def _wolfe(self, trial: Evaluation, length: Interval) -> Branches:
        variable, start = self._estimator.variable, self._start
        direction = variable(self.direction)
        first_slope, slope = (lbfgs.inner(variable(x.grad), direction) for x in (start, trial))
        loss, tau, first_loss = self._estimator.variables(trial.loss, length, start.loss)
        both = self._estimator.outcomes(
            lbfgs.decreases_enough(loss, tau, first_loss, first_slope),
            lbfgs.flattens_enough(slope, first_slope),
        )
        return Branches(all(x.may_hold for x in both), any(x.may_fail for x in both))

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

    def _can_overflow(self, trials: Sequence[SeenTrial]) -> bool:
        """A trial that overflows need not be evaluated, so it may have been spent unseen."""
        longest = max((x.length for x in trials if x.length), key=lambda each: each.high[0])
        point, length, d = self._estimator.variables(self._start.point, longest, self.direction)
        return not is_sure(*self._estimator.bounds(lbfgs.moved(point, lbfgs.furthest(length), d)))

    def _has_collapsed(self, trials: Sequence[SeenTrial]) -> bool:
        """The last trial is one end of the bracket, and the other is no nearer than this."""
        if (last := trials[-1].length) is None:
            return False
        nearest = min(
            (each.length for each in trials[:-1] if each.length),
            key=lambda each: max(each.low[0] - last.high[0], last.low[0] - each.high[0]),
        )
        return self._estimator.outcome(lbfgs.is_narrow, last, nearest, self.direction).may_hold
