"""The course of one row: fixed cases, generated cases, and the shrinking of a failure."""

import math
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, TypeVar

from truestep.adapters.watching import RowWatch
from truestep.bounds.verdict import Evidence, Tally
from truestep.core.formats import Format
from truestep.core.profiles import Assumptions
from truestep.judge.causes import conforms, looser_profile, tally_under
from truestep.judge.failure import Failure, Refusal
from truestep.judge.results import Counterexample, Result, result_of
from truestep.judge.steps import Oracle
from truestep.suite.inputs.shrinking import shrink

Case = TypeVar("Case")

OUT_OF_MEMORY = "ran out of memory here"
_REPLAYS = 4  # of a failing case, to see that it repeats
_FEWEST_ELEMENTS = 8  # of an output in a case that earns its pass, if any case has so many


@dataclass(frozen=True)
class Setup:
    """What the user chose for a row."""

    assumptions: Assumptions
    seed: int
    without: frozenset[str]
    huge: bool
    device: str = "cpu"
    deadline: float | None = None  # on `time.monotonic()`; it ends generation and shrinking

    def has_time(self) -> bool:
        return self.deadline is None or time.monotonic() < self.deadline


class RowTarget(ABC):
    """A target that brings its own kind of row, since it is no op and no elementwise rule."""

    subject: str
    dialect: str = ""
    variant: str = ""
    formats: tuple[Format, ...] | None = None  # the only ones that it has rows in by default

    @abstractmethod
    def run(self, setup: Setup) -> Result:
        """Raises Refusal if it is not offered in this format."""


class Row(ABC, Generic[Case]):
    _has_products = False

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._format = setup.assumptions.storage
        self._oracle = Oracle(setup.assumptions)
        self._notes: list[str] = []
        self._hazards: set[str] = set()
        self._watch = RowWatch()
        self._play = self._watch.around(self._play)  # type: ignore[method-assign]

    @abstractmethod
    def _fixed_cases(self) -> Iterable[Case]: ...

    def _costly_cases(self) -> Iterable[Case]:
        """Fixed cases that are played once, and never again to explain a failure."""
        return ()

    def _is_huge(self, case: Case) -> bool:
        return False

    @abstractmethod
    def _generated_cases(self) -> Iterable[Case]: ...

    @abstractmethod
    def _play(self, case: Case, oracle: Oracle, tally: Tally) -> None:
        """Raises Failure or Refusal."""

    @abstractmethod
    def _simpler(self, case: Case) -> Iterable[Case]: ...

    @abstractmethod
    def _counterexample(self, case: Case, failure: Failure, first: Case) -> Counterexample:
        """`case` is the shrunk form of `first`."""

    @abstractmethod
    def _fields(self, has_failed: bool) -> dict[str, Any]:
        """The parts of the result that depend on the kind of row."""

    def run(self) -> Result:
        """Raises Refusal if the target takes no case that has an element to judge."""
        tally, counterexample = Tally(), None
        played: list[tuple[Case, Tally]] = []
        refusals: Counter[str] = Counter()
        for case in self._cases():
            try:
                self._play(case, self._oracle, own := Tally(is_hasty=True))
            except Refusal as refusal:
                refusals[str(refusal)] += 1
                continue
            except Failure as failure:
                if failure.lacks_memory and self._is_huge(case):  # the machine's limit, no fault
                    raise Refusal(f"--huge {OUT_OF_MEMORY}: {failure.problem}") from None
                counterexample = self._explained(case, failure)
            played.append((case, own))
            tally.add(own)
            if counterexample:
                break
        if refusals and not (tally.total("elements") or counterexample):
            raise Refusal(next(iter(refusals)))
        self._notes += [f"{count} case(s) refused: {why}" for why, count in refusals.items()]
        earning = _earning([each for _, each in played])
        is_still = not all(each.changing for each in earning.outputs.values())
        if not counterexample and (is_still or earning.shortfall()):
            earning = _earning([self._without_doubts(*each) for each in played])
        fields = self._fields(counterexample is not None)
        fields |= {"cases": len(played), "notes": self._notes, "hazards": sorted(self._hazards)}
        return result_of(tally, self._setup.assumptions, counterexample, earning, **fields)

    def _without_doubts(self, case: Case, hasty: Tally) -> Tally:
        if hasty.has_doubts:
            with suppress(Failure, Refusal):  # of a target that does not repeat
                self._play(case, self._oracle, tally := Tally())
                return tally
        return hasty

    def _explained(self, case: Case, failure: Failure) -> Counterexample:
        """Any cause may seem to fit a target that errs by chance, so that is ruled out first."""
        outcomes = [self._outcome(case) for _ in range(_REPLAYS * self._may_replay(case))]
        always_fails = all(outcomes)
        smallest = self._shrink(case, failure) if always_fails else (case, failure)
        found = self._counterexample(*smallest, case)
        if set(outcomes) <= {_outcome_of(failure)}:
            return found
        times = f"the same case failed in {sum(map(bool, outcomes))} of {_REPLAYS} more tries"
        cause = f"its results do not repeat: {times}{', with other values' * always_fails}"
        conditions = found.conditions if always_fails else ()
        return replace(found, causes=[cause], looser_profile=None, conditions=conditions)

    def _may_replay(self, case: Case) -> bool:
        return case not in self._costly_cases()

    def _outcome(self, case: Case) -> str:
        # It is hasty as at first, since other runs of the noise may name another element.
        failure = self._failure_of([case], self._oracle, Tally(is_hasty=True))
        return _outcome_of(failure) if failure else ""

    def _failure_of(self, cases: Iterable[Case], oracle: Oracle, tally: Tally) -> Failure | None:
        """That of the first case that fails. One that is refused does not."""
        try:
            for case in cases:
                with suppress(Refusal):
                    self._play(case, oracle, tally)
        except Failure as failure:
            return failure
        return None

    def _cases(self) -> Iterator[Case]:
        if death := self._watch.death:  # of an earlier worker, which has played those before it
            yield death.case
            return
        # Fitting to a target can make two cases one.
        yield from {repr(each): each for each in self._fixed_cases()}.values()
        yield from self._costly_cases()
        if self._setup.has_time():  # drawing them takes time too
            for case in self._generated_cases():
                if not self._setup.has_time():
                    break
                yield case
            else:
                return
        self._notes.append("the budget ran out before the last generated case")

    def _shrink(self, case: Case, failure: Failure) -> tuple[Case, Failure]:
        if (death := self._watch.death) and not death.may_shrink:
            return case, failure
        failures = [failure]

        def still_fails(candidate: Case) -> bool:
            again = self._failure_of([candidate], self._oracle, Tally(is_hasty=True))
            if again is None or again.kind != failure.kind:
                return False
            failures.append(again)
            return True

        return shrink(case, self._simpler, still_fails, self._setup.has_time), failures[-1]

    def _passes(self, cases: Iterable[Case], oracle: Oracle | None = None) -> bool:
        """Whether none of them fails."""
        return not any(self._failure_of([x], oracle or self._oracle, Tally()) for x in cases)

    def _conforms(self, cases: Iterable[Case], oracle: Oracle, undecided: float = 1) -> bool:
        return all(conforms(partial(self._play, each), oracle, undecided) for each in cases)

    def _looser_profile(self, case: Case) -> str | None:
        """A loose bound can hide an unrelated fault in one case, so every fixed case must agree."""
        own = tally_under(partial(self._play, case), self._oracle)[0]

        def retry(oracle: Oracle) -> Tally | None:
            if not self._conforms([case], oracle, own.undecided_share()):
                return None
            tally = Tally()
            return None if self._failure_of(self._fixed_cases(), oracle, tally) else tally

        return looser_profile(self._setup.assumptions, retry, self._has_products)


def _outcome_of(failure: Failure) -> str:
    """The text of an exception may hold an address, so only values are told apart."""
    found = failure.violation
    return f"{failure.kind} {found and (found.output, found.index, found.got)}"


def _earning(cases: Sequence[Tally]) -> Tally:
    """For each output, the sharpest case in which it earns a pass; or all, if there is none.

    The suite also tries values that no bound covers, on purpose, so its cases are taken one by one.
    """
    result = Tally()
    for name in dict.fromkeys(name for case in cases for name in case.outputs):
        every = [case.outputs[name] for case in cases if name in case.outputs]
        moving = [each for each in every if each.changing] or every
        fewest = min(max(each.elements for each in moving), _FEWEST_ELEMENTS)
        large = [each for each in moving if each.elements >= fewest]
        earned = [each for each in large if each.shortfall(name) is None]
        earned.sort(key=lambda each: math.inf if each.resolution is None else each.resolution)
        result.outputs[name] = Evidence()
        for each in earned[:1] or large:
            result.outputs[name].add(each)
    return result
