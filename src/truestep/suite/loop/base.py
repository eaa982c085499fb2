"""What the rows of this package share."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypeVar

import numpy as np

from truestep.adapters.inputs.layouts import GuardedArray, place
from truestep.adapters.inputs.space import fit_layouts
from truestep.bounds.verdict import Expected, Tally
from truestep.core.formats import HARDWARE_FORMATS, Format
from truestep.core.options import Options
from truestep.core.shapes import Shape
from truestep.judge.arrays import Array
from truestep.judge.elements import outside_bound
from truestep.judge.failure import Failure, Refusal
from truestep.judge.findings import counterexample_of, element_source, expectation_comment
from truestep.judge.results import Counterexample, Result
from truestep.judge.steps import Oracle
from truestep.suite.loop.callee import Callee
from truestep.suite.loop.gradients import Gradients
from truestep.suite.loop.transcript import Transcript
from truestep.suite.row import Row, RowTarget, Setup

Case = TypeVar("Case")


@dataclass(frozen=True)
class LoopTarget(RowTarget):
    subject: str
    row: "type[LoopRow[Any]]"
    callee: Callee
    library: str = "numpy"  # whose arrays it takes
    variant: str = ""
    dialect: str = ""
    reads_grad: bool = False  # it takes torch parameters, and finds the gradients in `.grad`
    formats: tuple[Format, ...] | None = None  # those that it has by default; None is all

    def run(self, setup: Setup) -> Result:
        return self.row(self, setup).run()


@dataclass(frozen=True, kw_only=True)
class Misreading(Oracle):
    """A known fault: the target answers as the spec does for the case that `misread` gives."""

    misread: Callable[[Any], Any]


class LoopRow(Row[Case]):
    # Each known fault, by its description.
    FAULTS: ClassVar[dict[str, Callable[[Any], Any]]] = {}

    def __init__(self, target: LoopTarget, setup: Setup) -> None:
        super().__init__(setup)
        self._target, self._callee = target, target.callee
        self._features = frozenset({"layouts"}) - setup.without
        if target.library == "numpy":
            self._features |= {"negative-strides"}
        self._begin()

    @abstractmethod
    def _drive(self, case: Case, asked: Case, oracle: Oracle, tally: Tally) -> None:
        """Plays `case` through the transcript, and holds the results to the spec's for `asked`."""

    @abstractmethod
    def _described(self, case: Case) -> tuple[Sequence[Shape], Options]:
        """The shapes and the options that a counterexample shows."""

    def try_out(self, case: Case) -> None:
        """Raises Failure or Refusal."""
        self._play(case, self._oracle, Tally())

    def _begin(self) -> None:
        self._transcript = Transcript(self._callee, self._target.library)
        self._given: list[tuple[str, GuardedArray]] = []
        self._shown = "result"  # source text for what is being judged

    def _play(self, case: Case, oracle: Oracle, tally: Tally) -> None:
        self._begin()
        asked = oracle.misread(case) if isinstance(oracle, Misreading) else case
        self._drive(case, asked, oracle, tally)
        for name, placed in self._given:
            if not placed.is_intact():
                raise Failure("stray", f"the call wrote outside {name}")

    def _give(self, name: str, arrays: Sequence[Array], like: Gradients) -> list[Array]:
        """Defines a list for the target, in the layouts of `like`, and returns its arrays."""
        if self._format not in HARDWARE_FORMATS:
            raise Refusal(f"{self._target.subject} is not checked in {self._format}")
        layouts = fit_layouts(tuple(map(like.layout, range(len(arrays)))), self._features)
        placed, copies = (list(map(place, arrays, layouts)) for _ in range(2))
        self._transcript.define(name, placed, copies)
        self._given += [(f"{name}[{at}]", each) for at, each in enumerate(copies)]
        return [each.array for each in copies]

    def _judge_number(self, name: str, source: str, expected: Expected, tally: Tally) -> None:
        self._shown = source
        got = np.array(self._transcript.number(source, name))
        self._shown = f"float({source})"
        if violation := tally.judge(name, expected, got, 0.0):
            raise replace(outside_bound(violation, None, {}), kind="number")

    def _counterexample(self, case: Case, failure: Failure, first: Case) -> Counterexample:
        # This leaves its transcript. Every known fault fits a case that failed only by chance.
        has_cause = not self._passes([case]) and failure.violation is not None
        lines = self._transcript.source()
        if failure.kind != "raised":
            shown = self._shown if failure.tensor is None else self._shown.format(failure.tensor)
            shown = element_source(shown, failure) if failure.kind == "value" else shown
            lines.append(f"print({shown})  # {expectation_comment(failure, self._format)}")
        conditions = [f"{x.layout} {name}" for name, x in self._given if x.layout != "contiguous"]
        if len(dtypes := dict.fromkeys(str(x.array.dtype) for _, x in self._given)) > 1:
            conditions.append(f"mixed dtypes ({', '.join(dtypes)})")
        shapes, options = self._described(case)
        return counterexample_of(
            failure,
            self._format,
            shapes,
            options=[options],
            step=failure.calls or None,
            conditions=list(dict.fromkeys(conditions)),
            causes=list(self._causes(case)) if has_cause else [],
            looser_profile=self._looser_profile(case) if has_cause else None,
            reproduction="\n".join(lines),
        )

    def _causes(self, case: Case) -> Iterable[str]:
        """The known faults that account for this case and for every fixed one."""
        for text, misread in self.FAULTS.items():
            oracle = Misreading(self._setup.assumptions, misread=misread)
            if self._conforms([case], oracle) and self._passes(self._fixed_cases(), oracle):
                yield text

    def _fields(self, has_failed: bool) -> dict[str, Any]:
        target = self._target
        names = {"subject": target.subject, "dialect": target.dialect, "variant": target.variant}
        return {**names, "options": self._callee.describe()}
