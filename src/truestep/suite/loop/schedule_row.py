"""The row of a schedule that gives the rate of any step that it is asked for."""

import random
import sys
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypeVar

from truestep.bounds.expected import Expected, expect
from truestep.bounds.verdict import Tally
from truestep.core.formats import FLOAT64
from truestep.core.options import Options
from truestep.core.shapes import Shape
from truestep.judge.failure import Failure, Refusal
from truestep.judge.results import Counterexample, with_dialect
from truestep.judge.steps import Oracle
from truestep.spec.optim.schedules import DIALECTS
from truestep.spec.optim.sequences import get_schedule
from truestep.suite.inputs.smaller import smaller_numbers
from truestep.suite.loop.base import LoopRow, LoopTarget
from truestep.suite.loop.schedule_options import ScheduleOptions
from truestep.suite.row import Setup

# What `--without` can leave out, beside "groups" and "reloads".
OMISSIONS = ("empty-phases", "past-the-end", "last-epoch")
_LATE = 2**24 + 1  # float32 cannot count this far
_GENERATED = 10


@dataclass(frozen=True, kw_only=True)
class RatesCase:
    options: Options  # and `lr`
    # Misreadings: another dialect answers, or the counts are off or exchanged.
    dialect: str | None = None
    shift: int = 0
    is_exchanged: bool = False


Case = TypeVar("Case", bound=RatesCase)


class RatesRow(LoopRow[Case]):
    """What the rows of schedules share, however their targets are called."""

    FAULTS: ClassVar = {
        "the count is one too high": lambda case: replace(case, shift=1),
        "the count is one too low": lambda case: replace(case, shift=-1),
        "the step and the epoch are exchanged": lambda case: replace(case, is_exchanged=True),
        "the cosine starts as the warm-up ends, as in cosine_annealing_warmup@transformers": (
            lambda case: replace(case, dialect="transformers")
        ),
        "the warm-up does not shift the cosine, as in cosine_annealing_warmup": (
            lambda case: replace(case, dialect="")
        ),
    }
    _IS_STEPPED = False

    def __init__(self, target: LoopTarget, setup: Setup) -> None:
        super().__init__(target, setup)
        self._schedule = get_schedule(with_dialect(target.subject, target.dialect))
        self._options = ScheduleOptions(self._schedule, self._binding, self._IS_STEPPED)
        self._known: dict[Any, Expected] = {}
        self._point = (0, 0)  # the step and the epoch that were judged last

    @abstractmethod
    def _ask(self, case: Case, asked: Case, oracle: Oracle, tally: Tally) -> None: ...

    def _wanted(self, every: Iterable[Options]) -> list[Options]:
        if "empty-phases" not in self._setup.without:
            return list(every)
        is_set = self._options.has_empty_phase(self._options.plain)
        return [each for each in every if is_set or not self._options.has_empty_phase(each)]

    def _drawn(self) -> Iterator[tuple[Options, random.Random]]:
        source = random.Random(self._setup.seed)
        for _ in range(_GENERATED):
            yield from ((each, source) for each in self._wanted(self._options.drawn(source)))

    def _last_step(self, options: Options) -> float:
        return self._options.end(options) if "past-the-end" in self._setup.without else _LATE**2

    def _drive(self, case: Case, asked: Case, oracle: Oracle, tally: Tally) -> None:
        # Left alone, jax would work out a schedule in float32.
        jax = sys.modules.get("jax") if self._format == FLOAT64 else None
        try:
            with jax.enable_x64(True) if jax else nullcontext():
                self._ask(case, asked, oracle, tally)
        except Failure as failure:
            # No run is misled by an exception, so it turns an odd choice of ours down.
            if failure.kind == "raised" and (oddity := self._options.oddity(case.options)):
                raise Refusal(f"with {oddity}, {failure.problem}") from None
            if jax and isinstance(self._transcript.names.get("rate"), jax.Array):
                self._transcript.header += [
                    "import jax",
                    'jax.config.update("jax_enable_x64", True)',
                ]
            raise

    def _expected(
        self, asked: Case, point: tuple[int, int], oracle: Oracle, last: float | None = None
    ) -> Expected:
        """`last` is the rate of the step before, if the target may have gone on from that."""
        title = with_dialect(self._target.subject, asked.dialect or "")
        schedule = self._schedule
        if asked.dialect is not None:
            schedule = DIALECTS.get(title) or get_schedule(self._target.subject)
        step, epoch = (max(x + asked.shift, 0) for x in point[:: -1 if asked.is_exchanged else 1])
        arguments = {**asked.options, "step": step, "epoch": epoch}
        key = schedule, oracle.assumptions, last, *arguments.values()
        if key not in self._known:
            rate = schedule.trace(arguments, last if step else None)
            self._known[key] = expect({"rate": rate}, {}, oracle.assumptions)["rate"]
        return self._known[key]

    def _may_end(self, options: Options, step: int, failure: Failure) -> bool:
        """Whether it raised on a step that is later than any in a run of its length."""
        is_over = self._schedule.may_end and step > self._options.end(options) + 1
        return is_over and isinstance(failure.__cause__, ValueError)

    def _conditions(self, case: Case) -> Iterator[str]:
        if self._options.has_empty_phase(case.options):
            yield "a phase of length zero"
        if self._point[0] > self._options.end(case.options) and self._schedule.follows == ("step",):
            yield "a step after the last phase"

    def _counterexample(self, case: Case, failure: Failure, first: Case) -> Counterexample:
        found = super()._counterexample(case, failure, first)
        self._passes([case])  # the search for a cause has played others since
        return replace(found, conditions=list(self._conditions(case)))

    def _described(self, case: Case) -> tuple[Sequence[Shape], Options]:
        given = {name: x for name, x in case.options.items() if x is not None}
        return [()], {**given, "step": self._point[0], "epoch": self._point[1]}


@dataclass(frozen=True, kw_only=True)
class PointsCase(RatesCase):
    points: tuple[tuple[int, int], ...]  # (step, epoch), asked in this order


class FunctionRow(RatesRow[PointsCase]):
    """The target is `f(lr, step, epoch, **options)`."""

    _CALL = ""  # for a target that builds a `schedule` from the options, how that is called

    def _fixed_cases(self) -> Iterable[PointsCase]:
        for options in self._wanted(self._options.fixed()):
            counts = [*self._options.turning_points(options), _LATE]
            counts = [each for each in counts if each <= self._last_step(options)]
            # Neither counter tells the other, and neither rises from call to call.
            yield PointsCase(options=options, points=tuple(zip(counts, counts[::-1], strict=True)))
            if {"warmup_steps", "min_lr", "t_max"} == set(self._schedule.options):
                yield PointsCase(options=options, points=tuple((max(counts), x) for x in counts))

    def _generated_cases(self) -> Iterable[PointsCase]:
        for options, source in self._drawn():
            span = int(min(1.5 * max(self._options.ends(options)) + 1, self._last_step(options)))
            points = tuple((source.randint(0, span), source.randint(0, span)) for _ in range(6))
            yield PointsCase(options=options, points=points)

    def _ask(self, case: PointsCase, asked: PointsCase, oracle: Oracle, tally: Tally) -> None:
        options, names = self._options.passed(case.options), self._binding.arguments
        if self._CALL:
            self._construct("schedule", options)
        # A target that has one argument for both counts its epochs in steps.
        has_one = names.get("step", 0) == names.get("epoch") or "{step})" in self._CALL
        for step, epoch in case.points:
            self._point = step, epoch = step, step if has_one else epoch
            expected = self._expected(asked, self._point, oracle)
            if not expected.allowed.is_bounded:  # Python raises where an array would hold infinity
                continue
            try:
                if self._CALL:
                    self._run(self._CALL.format(lr=options["lr"], step=step, epoch=epoch))
                else:
                    self._call("rate", (), {**options, "step": step, "epoch": epoch})
            except Failure as failure:
                if self._may_end(case.options, step, failure):
                    continue
                raise
            self._judge_number("rate", "rate", expected, tally)

    def _simpler(self, case: PointsCase) -> Iterator[PointsCase]:
        if len(case.points) > 1:
            yield from (replace(case, points=(each,)) for each in case.points)
            yield from (replace(case, points=x) for x in (case.points[1:], case.points[:-1]))
            return
        ((step, epoch),) = case.points
        yield from (replace(case, points=((each, epoch),)) for each in earlier(step))
        yield from (replace(case, points=((step, each),)) for each in earlier(epoch))
        for options in self._wanted(self._options.simpler(case.options)):
            if step <= self._last_step(options):
                yield replace(case, options=options)


class ObjectRow(FunctionRow):
    """The target builds an object with a method `rate`."""

    _CALL = "rate = schedule.rate({lr!r}, {step}, {epoch})"


class FactoryRow(FunctionRow):
    """The target builds a function of the step, as optax's do."""

    _CALL = "rate = schedule({step})"


def earlier(count: int) -> list[int]:
    """A fault in a cycle comes and goes, so each of the first few counts is tried."""
    return [*range(min(count, 10)), *smaller_numbers(count)]
