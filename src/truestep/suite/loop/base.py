"""What the rows of this package share: the calls of a target, and the report of a failure."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, TypeVar

import numpy as np

from truestep.adapters.binding import OptionBinding
from truestep.adapters.inputs.layouts import GuardedArray, place
from truestep.adapters.inputs.space import fit_layouts
from truestep.adapters.libraries import get_library
from truestep.adapters.transcript import Transcript
from truestep.adapters.watching import target_code
from truestep.bounds.expected import Expected
from truestep.bounds.verdict import Tally
from truestep.core.errors import UsageError
from truestep.core.formats import HARDWARE_FORMATS, Format
from truestep.core.options import Options, as_floats
from truestep.core.shapes import Shape
from truestep.judge.arrays import Array
from truestep.judge.elements import outside_bound
from truestep.judge.failure import Failure, Refusal, require_array
from truestep.judge.results import Counterexample, Result, counterexample_of, element_source
from truestep.judge.steps import Oracle
from truestep.suite.loop.gradients import Gradients
from truestep.suite.loop.ranks import close_ranks
from truestep.suite.row import Row, RowTarget, Setup

Case = TypeVar("Case")


@dataclass(frozen=True)
class LoopTarget(RowTarget):
    subject: str
    row: "type[LoopRow[Any]]"
    binding: OptionBinding  # `fixed` has the value of every option that is not varied
    library: str = "numpy"  # whose arrays it takes
    variant: str = ""
    dialect: str = ""
    reads_grad: bool = False  # it takes torch parameters, and finds the gradients in `.grad`
    formats: tuple[Format, ...] | None = None  # those that it has by default; None is all
    ranks: int = 1  # among which the gradients or the micro-batches are dealt out

    def run(self, setup: Setup) -> Result:
        try:
            return self.row(self, setup).run()
        finally:
            close_ranks()


def with_defaults(binding: OptionBinding, defaults: Options) -> OptionBinding:
    """An option that the target does not name must be set, unless it has one of the `defaults`."""
    unnamed = [each for each in binding.held if each not in binding.fixed]
    for name in (each for each in unnamed if each not in defaults):
        raise UsageError(
            f"{binding.origin.name} has no argument {name!r}; give --map {name}=NAME, "
            f"or --set {name}=VALUE if the value is built in"
        )
    return replace(binding, fixed={**as_floats({x: defaults[x] for x in unnamed}), **binding.fixed})


@dataclass(frozen=True, kw_only=True)
class Misreading(Oracle):
    """A known fault: the target answers as the spec does for the case that `misread` gives."""

    misread: Callable[[Any], Any]


class LoopRow(Row[Case]):
    # Each known fault, by its description.
    FAULTS: ClassVar[dict[str, Callable[[Any], Any]]] = {}

    def __init__(self, target: LoopTarget, setup: Setup) -> None:
        super().__init__(setup)
        self._target, self._binding = target, target.binding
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
        try:
            self._play(self._dealt(case), self._oracle, Tally())
        finally:
            close_ranks()

    def _dealt(self, case: Case) -> Case:
        """A case like it, of which each rank can take an equal part."""
        return case

    def _begin(self) -> None:
        self._transcript = Transcript(get_library(self._target.library))
        self._given: list[tuple[str, GuardedArray]] = []
        self._shown = "result"  # source text for what is being judged

    def _play(self, case: Case, oracle: Oracle, tally: Tally) -> None:
        self._begin()
        asked = oracle.misread(case) if isinstance(oracle, Misreading) else case
        try:
            self._drive(case, asked, oracle, tally)
            for name, placed in self._given:
                if not placed.is_intact():
                    raise Failure("stray", f"the call wrote outside {name}")
        except Failure as failure:
            shown = self._shown if failure.tensor is None else self._shown.format(failure.tensor)
            shown = element_source(shown, failure) if failure.kind == "value" else shown
            script = partial(self._transcript.reproduction, failure, shown, self._format)
            failure.reproduce = failure.reproduce or script
            raise

    def _give(self, name: str, arrays: Sequence[Array], like: Gradients) -> list[Array]:
        """Defines a list for the target, in the layouts of `like`, and returns its arrays."""
        if self._format not in HARDWARE_FORMATS:
            raise Refusal(f"{self._target.subject} is not checked in {self._format}")
        layouts = fit_layouts(tuple(map(like.layout, range(len(arrays)))), self._features)
        placed = list(map(place, arrays, layouts))
        self._transcript.prepare(f"{name} = $arrays", arrays=placed)
        self._given += [(f"{name}[{at}]", each) for at, each in enumerate(placed)]
        return [each.array for each in placed]

    def _run(self, line: str, **values: Any) -> None:
        self._transcript.run(line, **values)
        # The rows read what a call changed in place from the arrays on the CPU.
        for _, placed in self._given:
            placed.refresh()

    def _call(self, result: str, leading: Sequence[str], options: Options) -> None:
        """Calls the target itself."""
        line = f"{result} = $target({', '.join([*leading, '**$options'])})"
        self._run(line, target=self._binding.origin, options=self._binding.all_keywords(options))

    def _call_on_ranks(self, helper: str, leading: Sequence[str], options: Options) -> None:
        """Through a function of the module `ranks`."""
        self._transcript.include(f"from truestep.suite.loop.ranks import {helper}")
        line = f"result = {helper}($target, {self._target.ranks}, {', '.join(leading)}, **$options)"
        self._run(line, target=self._binding.origin, options=self._binding.all_keywords(options))

    def _construct(self, result: str, options: Options, leading: Sequence[str] = ()) -> None:
        """A constructor may turn a value down."""
        try:
            self._call(result, leading, options)
        except Failure as failure:
            if isinstance(failure.__cause__, ValueError | AssertionError):
                raise Refusal(failure.problem) from None
            raise

    def _number(self, expression: str, what: str) -> float:
        """A real number of any library."""
        value = self._transcript.evaluate(expression)
        if isinstance(value, int | float) or getattr(value, "shape", None) == ():
            with target_code():
                return float(value)
        raise Failure("type", f"{what} is of type {type(value).__name__}, not a number")

    def _arrays(self, expression: str, count: int) -> list[Array]:
        """A list of `count` arrays of the target's library."""
        value, kinds = self._transcript.evaluate(expression), self._transcript.library.array_types()
        if not isinstance(value, list | tuple) or len(value) != count:
            raise Failure("type", f"{expression} is not a list of {count} array(s)")
        if odd := [type(each).__name__ for each in value if not isinstance(each, kinds)]:
            raise Failure("type", f"{expression} holds a {odd[0]}, not a {kinds[0].__name__}")
        return [require_array(expression, each) for each in value]

    def _judge_number(self, name: str, source: str, expected: Expected, tally: Tally) -> None:
        self._shown = source
        got = np.array(self._number(source, name))
        self._shown = f"float({source})"
        if violation := tally.judge(name, expected, got, 0.0):
            raise replace(outside_bound(violation, None, {}), kind="number")

    def _counterexample(self, case: Case, failure: Failure, first: Case) -> Counterexample:
        # This leaves its arrays in `_given`. Any known fault fits a case that failed by chance.
        has_cause = not self._passes([case]) and failure.violation is not None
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
            reproduction=failure.reproduce and failure.reproduce(),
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
        fixed, reasons = self._binding.fixed, self._binding.held
        held = {name: {"value": value, "reason": reasons[name]} for name, value in fixed.items()}
        return {
            **names,
            "options": {"varied": self._binding.free, "not_varied": held, "refused": {}},
        }
