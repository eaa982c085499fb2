"""Looks for a way to read a run's evaluations as iterations of L-BFGS.

A target does not say where an iteration ends, which trial it took, or how a close test went. So
each choice that the bounds leave open is tried, depth first. The run conforms if one reading
reaches its end, and fails only if every reading meets a fault. The comparisons that a reading rests
on count as evidence only if that reading stands.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from truestep.bounds.expected import Expected, Floats
from truestep.bounds.verdict import Evidence, Tally, Violation
from truestep.core.profiles import Assumptions
from truestep.judge.arrays import same_values
from truestep.spec.optim import lbfgs
from truestep.suite.lbfgs.estimates import Branches, Estimator, Known
from truestep.suite.lbfgs.iteration import (
    Ending,
    LbfgsMemory,
    SearchLine,
    SearchReading,
    as_shown,
    direction_in,
    line_from,
    memories,
    scale_in,
)
from truestep.suite.lbfgs.record import (
    HISTORY_NAMES,
    SCALAR_NAMES,
    Evaluation,
    Fault,
    RunRecord,
    ShownState,
    StepRecord,
)

# Counted apart, so that first steps cannot stand in for later ones that have no bound.
PLAIN_POINT, POINT = "a point along −g", "a point along the two-loop direction"
WOLFE = "the Wolfe conditions"


@dataclass(frozen=True)
class _BoundCheck:
    output: str  # a kind of point, or a name in the state
    expected: Expected
    got: Floats
    before: Floats | float = 0.0
    # Which evaluation's point, or which entry of the history. None for the final ones.
    entry: int | None = None

    @property
    def holds(self) -> bool:
        allowed = self.expected.allowed
        return bool(
            np.all(~allowed.is_bounded | ((allowed.low <= self.got) & (self.got <= allowed.high)))
        )

    def names(self, found: Violation | None, state_source: Callable[[str], str]) -> tuple[str, str]:
        """The element at fault, in words and as source text."""
        index = found.index[0] if found else 0
        is_point = self.output in (PLAIN_POINT, POINT)
        if is_point and self.entry is None:
            return f"element {index} of the final point", f"point()[{index}]"
        if is_point:
            words = f"element {index} of the point of evaluations[{self.entry}]"
            return words, f"evaluations[{self.entry}][0][{index}]"
        entry = "" if self.entry is None else f"[{self.entry}]"
        entry += "" if self.output in SCALAR_NAMES else f"[{index}]"
        return self.output + entry, f"float({state_source(self.output)}{entry})"


def _point_check(
    memory: LbfgsMemory, line: SearchLine, got: Floats, entry: int | None = None
) -> _BoundCheck:
    return _BoundCheck(
        POINT if memory.history else PLAIN_POINT, line.point, got, line.start.point, entry
    )


def _history_checks(
    estimator: Estimator, memory: LbfgsMemory, state: ShownState
) -> Iterator[_BoundCheck]:
    for index, entry in enumerate(memory.history):
        for name, expected in zip(HISTORY_NAMES, entry, strict=True):
            yield _BoundCheck(name, expected, state[name][index], entry=index)
    yield _BoundCheck("H_diag", scale_in(estimator, memory), state["H_diag"][0], 1.0)


def _last_line_checks(
    estimator: Estimator,
    shown: LbfgsMemory,
    line: SearchLine,
    state: ShownState,
    end: Floats | None,
) -> Iterator[_BoundCheck]:
    """The direction from the target's own history, and the `end` from its own t and d."""
    (direction,), (length,) = state["d"], state["t"]
    expected = line.direction
    if shown.history:
        (expected,) = estimator.expect(
            direction_in(estimator, estimator.variable(line.start.grad), shown)
        )
    yield _BoundCheck("d", expected, direction)
    if end is not None:
        values = (line.start.point, estimator.stored(length), estimator.stored(direction))
        (point,) = estimator.expect(lbfgs.moved(*estimator.variables(*values)))
        yield _point_check(shown, replace(line, point=point), end)


def count(tally: Tally, found: Iterable[_BoundCheck | Branches]) -> None:
    """An outcome is that of the Wolfe conditions at an accepted trial."""
    for each in found:
        if isinstance(each, _BoundCheck):
            tally.judge(each.output, each.expected, each.got, each.before)
        else:
            _count_elements(tally, WOLFE, 1, is_decided=not each.may_fail)


def _count_elements(tally: Tally, output: str, number: int, is_decided: bool) -> None:
    if number:
        evidence = tally.outputs.setdefault(output, Evidence())
        evidence.elements += number
        evidence.undecided += 0 if is_decided else number


# Iterations tried for each evaluation of a run, before what is left of it is called undecided.
_ATTEMPTS = 4


@dataclass(frozen=True)
class Place:
    """How far one reading has come."""

    call: int = 0
    used: int = 0  # of that call's evaluations
    iterations: int = 0  # begun in that call
    here: Evaluation | None = None
    memory: LbfgsMemory = field(default_factory=LbfgsMemory)
    found: tuple[_BoundCheck | Branches, ...] = ()
    is_lost: bool = False  # the bounds say nothing from here on

    def finding(self, *found: _BoundCheck | Branches) -> "Place":
        return replace(self, found=(*self.found, *found))


@dataclass(frozen=True)
class _Dead:
    """A reading that met a fault."""

    place: Place
    kind: str
    problem: str
    check: _BoundCheck | None = None

    @property
    def depth(self) -> tuple[int, ...]:
        return self.place.call, self.place.used, self.place.iterations, len(self.place.found)


class Reader:
    def __init__(
        self, run: RunRecord, assumptions: Assumptions, state_source: Callable[[str], str]
    ) -> None:
        self._run, self._options, self._state_source = run, run.options, state_source
        self._assumptions, self._estimator = assumptions, Estimator(assumptions, is_exact=False)
        self._dead: list[_Dead] = []

    def judge(self, tally: Tally) -> None:
        """Raises the fault of the reading that went furthest, if none stands."""
        if (place := self._reading()) is None:  # the exact arithmetic has the last word
            self._estimator, self._dead = Estimator(self._assumptions), []
            place = self._reading()
        if place is None:
            raise self._fault(max(self._dead, key=lambda each: each.depth), tally)
        count(tally, place.found)
        left = sum(len(x.evaluations) * len(x.start) for x in self._run.calls[place.call :])
        left -= place.used * len(self._run.calls[0].start) if left else 0
        _count_elements(tally, POINT, left, is_decided=False)

    def _reading(self) -> Place | None:
        attempts = _ATTEMPTS * sum(len(each.evaluations) + 1 for each in self._run.calls)
        stack: list[Iterator[Place]] = [iter([Place()])]
        while stack:
            if (place := next(stack[-1], None)) is None:
                stack.pop()
            elif place.is_lost or place.call == len(self._run.calls) or not attempts:
                return place
            else:
                attempts -= 1
                stack.append(self._iterate(place, place.here) if place.here else self._begin(place))
        return None

    def _call(self, place: Place) -> StepRecord:
        return self._run.calls[place.call]

    def _is_spent(self, place: Place) -> bool:
        return place.used == len(self._call(place).evaluations)

    def _begin(self, place: Place) -> Iterator[Place]:
        first = self._call(place).evaluations[0]
        place = replace(place, used=1, here=first)
        small = self._is_small(first.grad, "tolerance_grad")
        if small.may_hold and self._ends_at(place, first.point, "tolerance_grad is met"):
            yield Place(place.call + 1, memory=place.memory, found=place.found)
        if small.may_fail:
            yield place

    def _iterate(self, before: Place, start: Evaluation) -> Iterator[Place]:
        options, is_first_ever = self._options, before.memory.grad is None
        for memory in memories(self._estimator, before.memory, start.grad, options["history_size"]):
            place = replace(before, iterations=before.iterations + 1, memory=memory)
            line = line_from(self._estimator, start, memory, options, is_first_ever)
            if line is None:
                yield replace(place, is_lost=True)
                return
            if line.is_level.may_fail:
                yield from self._move(place, line)
            if line.is_level.may_hold and self._ends_at(place, start.point, "g·d is too small"):
                yield from self._close(place, line)

    def _move(self, place: Place, line: SearchLine) -> Iterator[Place]:
        call, options = self._call(place), self._options
        if not options["line_search_fn"] and place.iterations == options["max_iter"]:
            yield from self._move_unseen(place, line)
        elif self._is_spent(place):
            self._die(place, "stop", "the call stopped, though no stopping test holds")
        else:
            first = call.evaluations[place.used]
            check = _point_check(place.memory, line, first.point, place.used)
            if not self._hold(place, [check]):
                return
            place = place.finding(check)
            if options["line_search_fn"]:
                yield from self._search(place, line)
            elif first.is_finite:
                place = self._moved(place, line, first.point, line.length.allowed.high[0])
                yield from self._go_on(replace(place, used=place.used + 1), line, first)
            else:  # how to recover is the target's choice; where it ends is checked apart
                yield replace(place, used=place.used + 1, is_lost=True)

    def _move_unseen(self, place: Place, line: SearchLine) -> Iterator[Place]:
        """The last move of a call with no search is not evaluated."""
        end = self._call(place).end
        check = _point_check(place.memory, line, end)
        if self._ends_at(place, end, "max_iter is reached") and self._hold(place, [check]):
            place = self._moved(place.finding(check), line, end, line.length.allowed.high[0])
            yield from self._close(place, line)

    def _moved(self, place: Place, line: SearchLine, point: Floats, length: object) -> Place:
        step = self._estimator.step(line.start.point, point, length, line.direction.allowed)
        return replace(place, memory=replace(place.memory, step=step))

    def _search(self, place: Place, line: SearchLine) -> Iterator[Place]:
        call = self._call(place)
        budget = lbfgs.trial_budget(self._run.name, self._options, place.used)
        search = SearchReading(self._estimator, line, call.evaluations[place.used :], budget)
        can_end_last = False
        for ending in search.endings():
            after = replace(place, used=place.used + ending.count)
            if self._is_spent(after) and not same_values(ending.accepted.point, call.end):
                continue
            can_end_last |= ending.count == search.count
            if self._is_silent_stall(after, line, ending):
                problem = "the call made no progress, met no stopping test and gave no reason"
                self._die(after, "stall", problem)
                continue
            after = self._moved(after, line, ending.accepted.point, ending.length)
            after = after.finding(ending.wolfe) if ending.wolfe else after
            yield from self._go_on(after, line, ending.accepted)
        if not can_end_last:
            self._die_in_search(
                replace(place, used=place.used + search.count), search.count, budget
            )

    def _die_in_search(self, place: Place, count: int, budget: int) -> None:
        if count < budget:
            problem = (
                f"a search left its line after {count} of its {budget} trials, "
                "for no point that meets the Wolfe conditions"
            )
        else:
            problem = (
                f"a search that used its {budget} trial(s) took none that is as low as its start"
            )
        self._die(place, "search", problem)

    def _is_silent_stall(self, place: Place, line: SearchLine, ending: Ending) -> bool:
        """A search that takes its start has a step of 0, which is no sign of convergence."""
        call = self._call(place)
        if ending.accepted is not line.start or place.iterations > 1:
            return False
        if ending.has_collapsed or call.has_reason:
            return False
        losses = (call.evaluations[place.used - 1].loss, line.start.loss)
        return not self._is_settled(*losses).may_hold

    def _go_on(self, place: Place, line: SearchLine, here: Evaluation) -> Iterator[Place]:
        """After a move, the call ends if and only if a stopping test holds."""
        tests = self._stopping_tests(place, line, here)
        certain = [name for name, each in tests.items() if not each.may_fail]
        possible = [name for name, each in tests.items() if each.may_hold]
        may_end = certain or (possible if self._is_spent(place) else [])
        if may_end and self._ends_at(place, here.point, may_end[0]):
            yield from self._close(place, line)
        if not certain:
            yield replace(place, here=here)

    def _stopping_tests(
        self, place: Place, line: SearchLine, here: Evaluation
    ) -> dict[str, Branches]:
        if place.iterations == self._options["max_iter"]:
            return {"max_iter is reached": Branches(True, False)}
        if place.used >= lbfgs.evaluation_budget(self._options):
            return {"max_eval is reached": Branches(True, False)}
        assert place.memory.step
        return {
            "tolerance_grad is met": self._is_small(here.grad, "tolerance_grad"),
            "the step is within tolerance_change": self._is_small(
                place.memory.step, "tolerance_change"
            ),
            "the change of the loss is within tolerance_change": self._is_settled(
                here.loss, line.start.loss
            ),
        }

    def _is_small(self, vector: Known, tolerance: str) -> Branches:
        return self._estimator.outcome(lbfgs.is_small, vector, tolerance=self._options[tolerance])

    def _is_settled(self, *losses: float) -> Branches:
        tolerance = self._options["tolerance_change"]
        return self._estimator.outcome(lbfgs.is_settled, *losses, tolerance=tolerance)

    def _ends_at(self, place: Place, point: Floats, why: str) -> bool:
        if self._is_spent(place) and same_values(point, self._call(place).end):
            return True
        self._die(place, "go on", f"the call went on after evaluation {place.used}, though {why}")
        return False

    def _close(self, place: Place, line: SearchLine) -> Iterator[Place]:
        """Ends the call. ShownState that the target shows is judged, and then taken as it is."""
        call, memory, estimator = self._call(place), place.memory, self._estimator
        if (state := call.state) is not None:
            for name in HISTORY_NAMES:
                if len(state[name]) != len(memory.history):
                    problem = f"{name} holds {len(state[name])} entries, not {len(memory.history)}"
                    self._die(place, "state", problem)
                    return
            checks = list(_history_checks(estimator, memory, state))
            if not self._hold(place, checks, "state"):
                return
            place, memory = place.finding(*checks), as_shown(estimator, memory, state)
            end = call.end if memory.step else None
            checks = list(_last_line_checks(estimator, memory, line, state, end))
            if not self._hold(place, checks, "state"):
                return
            place = place.finding(*checks)
        yield Place(place.call + 1, memory=memory, found=place.found)

    def _hold(self, place: Place, checks: Iterable[_BoundCheck], kind: str = "value") -> bool:
        broken = next((each for each in checks if not each.holds), None)
        if broken:
            self._dead.append(_Dead(place, kind, "is outside its bound", broken))
        return not broken

    def _die(self, place: Place, kind: str, problem: str) -> None:
        self._dead.append(_Dead(place, kind, problem))

    def _fault(self, dead: _Dead, tally: Tally) -> Fault:
        count(tally, dead.place.found)
        fault = Fault(dead.kind, dead.problem, calls=dead.place.call + 1)
        if check := dead.check:
            fault.violation = tally.judge(check.output, check.expected, check.got, check.before)
            name, fault.shown = check.names(fault.violation, self._state_source)
            fault.problem = f"in iteration {dead.place.iterations}, {name} {dead.problem}"
        return fault
