"""The comparisons that one reading of a run rests on. They count only if that reading stands."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from truestep.bounds.evidence import Evidence
from truestep.bounds.verdict import Expected, Floats, Tally, Violation
from truestep.spec.optim import lbfgs
from truestep.suite.lbfgs.estimates import Estimator, Outcome
from truestep.suite.lbfgs.memory import Line, Memory, direction_in, scale_in
from truestep.suite.lbfgs.record import HISTORY_NAMES, SCALAR_NAMES, State

# Counted apart, so that first steps cannot stand in for later ones that have no bound.
PLAIN_POINT, POINT = "a point along −g", "a point along the two-loop direction"
WOLFE = "the Wolfe conditions"


@dataclass(frozen=True)
class Check:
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


def point_check(memory: Memory, line: Line, got: Floats, entry: int | None = None) -> Check:
    return Check(POINT if memory.history else PLAIN_POINT, line.point, got, line.start.point, entry)


def history_checks(estimator: Estimator, memory: Memory, state: State) -> Iterator[Check]:
    for index, entry in enumerate(memory.history):
        for name, expected in zip(HISTORY_NAMES, entry, strict=True):
            yield Check(name, expected, state[name][index], entry=index)
    yield Check("H_diag", scale_in(estimator, memory), state["H_diag"][0], 1.0)


def last_line_checks(
    estimator: Estimator, shown: Memory, line: Line, state: State, end: Floats | None
) -> Iterator[Check]:
    """The direction from the target's own history, and the `end` from its own t and d."""
    (direction,), (length,) = state["d"], state["t"]
    expected = line.direction
    if shown.history:
        (expected,) = estimator.expect(
            direction_in(estimator, estimator.variable(line.start.grad), shown)
        )
    yield Check("d", expected, direction)
    if end is not None:
        values = (line.start.point, estimator.stored(length), estimator.stored(direction))
        (point,) = estimator.expect(lbfgs.moved(*estimator.variables(*values)))
        yield point_check(shown, replace(line, point=point), end)


def count(tally: Tally, found: Iterable[Check | Outcome]) -> None:
    """An outcome is that of the Wolfe conditions at an accepted trial."""
    for each in found:
        if isinstance(each, Check):
            tally.judge(each.output, each.expected, each.got, each.before)
        else:
            count_elements(tally, WOLFE, 1, is_decided=not each.may_fail)


def count_elements(tally: Tally, output: str, number: int, is_decided: bool) -> None:
    if number:
        evidence = tally.outputs.setdefault(output, Evidence())
        evidence.elements += number
        evidence.undecided += 0 if is_decided else number
