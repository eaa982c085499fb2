"""The row of a schedule."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, ClassVar

from hypothesis import strategies as st

from truestep.bounds.expected import expect
from truestep.bounds.verdict import Tally
from truestep.core.options import Options
from truestep.core.shapes import Shape
from truestep.judge.failure import Failure, Refusal
from truestep.judge.results import with_dialect
from truestep.judge.steps import Oracle
from truestep.spec.optim.schedules import DIALECTS, SCHEDULES
from truestep.suite.inputs.smaller import smaller_numbers
from truestep.suite.inputs.strategies import examples
from truestep.suite.loop.base import LoopRow

# The first of each rounds nowhere, and the second is usual.
_CHOICES: dict[str, tuple[Any, ...]] = {
    "lr": (1.0, 1e-3, 0.3, 3e-7, 10.0),
    "warmup_steps": (4, 100, 1, 7, 2000),
    "step_size": (2, 30, 1, 7, 1000),
    "gamma": (0.5, 0.95, 1.0, 0.1, 1.01),
    "min_lr": (0.25, 1e-6, 0.0, 1e-2, 0.0),
    "t_max": (4, 100, 1, 7, 90000),
    "max_lr": (4.0, 1e-2, 0.1, 1.0, 25.0),
    "pct_start": (0.25, 0.3, 0.5, 0.999, 0.01),
    "total_steps": (8, 1000, 1, 7, 100000),
}
# Laid over the first choices: phases of length zero, and a warm-up shorter than the cosine.
_PHASES: tuple[Options, ...] = (
    {"warmup_steps": 0},
    {"pct_start": 0.0},
    {"pct_start": 1.0},
    {"warmup_steps": 2, "t_max": 10},
)
_LATE = 2**24 + 1  # float32 cannot count this far
_GENERATED = 30


@dataclass(frozen=True)
class ScheduleCase:
    options: Options  # and `lr`
    points: tuple[tuple[int, int], ...]  # (step, epoch), asked in this order
    dialect: str | None = None  # a misreading, in which another dialect answers


def _moved(case: ScheduleCase, by: int) -> ScheduleCase:
    return replace(case, points=tuple((max(s + by, 0), max(e + by, 0)) for s, e in case.points))


class ScheduleRow(LoopRow[ScheduleCase]):
    FAULTS: ClassVar = {
        "the count is one too high": lambda case: _moved(case, 1),
        "the count is one too low": lambda case: _moved(case, -1),
        "the step and the epoch are exchanged": lambda case: replace(
            case, points=tuple(each[::-1] for each in case.points)
        ),
        "the cosine starts as the warm-up ends, as in cosine_annealing_warmup@transformers": (
            lambda case: replace(case, dialect="transformers")
        ),
        "the warm-up does not shift the cosine, as in cosine_annealing_warmup": (
            lambda case: replace(case, dialect="")
        ),
    }

    def _fixed_cases(self) -> Iterable[ScheduleCase]:
        every = [{name: each[index] for name, each in _CHOICES.items()} for index in range(5)]
        every += [{**every[0], **each} for each in _PHASES]
        for options in map(self._options, every):
            counts = _turning_points(options)
            # Neither counter tells the other, and neither rises from call to call.
            yield ScheduleCase(options, tuple(zip(counts, counts[::-1], strict=True)))
            if "warmup_steps" in options and "t_max" in options:
                yield ScheduleCase(options, tuple((_LATE, each) for each in counts))

    def _generated_cases(self) -> Iterable[ScheduleCase]:
        for choices, places in _drawn(self._setup.seed):
            options = self._options(choices)
            span = 2 * max(_lengths(options))
            yield ScheduleCase(options, tuple((s * span // 97, e * span // 97) for s, e in places))

    def _options(self, choices: Options) -> Options:
        names = ("lr", *SCHEDULES[self._target.subject].options)
        return {name: self._binding.fixed.get(name, choices[name]) for name in names}

    def _drive(self, case: ScheduleCase, asked: ScheduleCase, oracle: Oracle, tally: Tally) -> None:
        try:
            self._ask(case, asked, oracle, tally)
        except Failure as failure:
            # No run is misled by an exception, so it turns a phase of length zero down.
            if failure.kind == "raised" and (phase := self._empty_phase(case.options)):
                raise Refusal(f"with {phase}, {failure.problem}") from None
            raise

    def _empty_phase(self, options: Options) -> str | None:
        ends = (("warmup_steps", 0), ("pct_start", 0), ("pct_start", 1))
        varied = (each for each in ends if each[0] not in self._binding.fixed)
        return next((f"{name}={x}" for name, x in varied if options.get(name) == x), None)

    def _ask(self, case: ScheduleCase, asked: ScheduleCase, oracle: Oracle, tally: Tally) -> None:
        subject, is_class = self._target.subject, self._binding.origin.is_class
        dialect = self._target.dialect if asked.dialect is None else asked.dialect
        schedule = DIALECTS.get(with_dialect(subject, dialect), SCHEDULES[subject])
        if is_class:
            self._construct("schedule", case.options)
        for point, meant in zip(case.points, asked.points, strict=True):
            given = {**case.options, **self._counters(*point)}
            rate = schedule.trace({**case.options, **self._counters(*meant)})
            expected = expect({"rate": rate}, {}, oracle.assumptions)["rate"]
            if not expected.allowed.is_bounded:  # Python raises where an array would hold infinity
                continue
            if given.get("pct_start") == 1 and given["step"] == given["total_steps"]:
                continue  # both the peak and the floor belong to this step
            if is_class:
                self._run("rate = schedule.rate({lr!r}, {step}, {epoch})".format(**given))
            else:
                self._call("rate", (), given)
            self._judge_number("rate", "rate", expected, tally)

    def _counters(self, step: int, epoch: int) -> Options:
        """A target that has one argument for both counts its epochs in steps."""
        names = self._binding.arguments
        return {
            "step": step,
            "epoch": step if names.get("step", 0) == names.get("epoch") else epoch,
        }

    def _simpler(self, case: ScheduleCase) -> Iterator[ScheduleCase]:
        if len(case.points) > 1:
            yield from (replace(case, points=(each,)) for each in case.points)
            yield from (replace(case, points=x) for x in (case.points[1:], case.points[:-1]))
            return
        ((step, epoch),) = case.points
        yield from (replace(case, points=((each, epoch),)) for each in _earlier(step))
        yield from (replace(case, points=((step, each),)) for each in _earlier(epoch))
        for name in case.options:
            yield replace(case, options=self._options({**case.options, name: _CHOICES[name][0]}))

    def _described(self, case: ScheduleCase) -> tuple[Sequence[Shape], Options]:
        return [()], {**case.options, **self._counters(*case.points[-1])}


def _earlier(count: int) -> list[int]:
    """A fault in a cycle comes and goes, so each of the first few counts is tried."""
    return [*range(min(count, 10)), *smaller_numbers(count)]


def _lengths(options: Options) -> list[int]:
    """The counts at which the formula changes, or a few for a schedule that has none."""
    lengths = [each for each in options.values() if isinstance(each, int)]
    if "pct_start" in options:
        lengths.append(int(options["pct_start"] * options["total_steps"]))
    return lengths if any(lengths) else [*lengths, 50]


def _turning_points(options: Options) -> list[int]:
    lengths = _lengths(options)
    near = [max(length + side, 0) for length in lengths for side in (-1, 0, 1)]
    last = max(lengths)
    return list(dict.fromkeys([1, 0, *near, last // 2, 2 * last + 1, _LATE, 2]))


@lru_cache(maxsize=8)
def _drawn(seed: int) -> list[tuple[Options, list[tuple[int, int]]]]:
    options = st.fixed_dictionaries({name: st.sampled_from(x) for name, x in _CHOICES.items()})
    places = st.lists(st.tuples(st.integers(0, 97), st.integers(0, 97)), min_size=3, max_size=3)
    return examples(st.tuples(options, places), _GENERATED, seed)
