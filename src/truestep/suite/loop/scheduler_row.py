"""The row of a scheduler in torch's manner: it sets an optimizer's rates, one step at a time.

It may work each rate out from the last. So a rate that is outside the bound of its definition is
held to that of one step from the rate before it, which was judged itself. The rounding that may
build up is then only what each step adds, and no bound has to cover a whole run.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from truestep.bounds.verdict import Tally
from truestep.core.options import Options
from truestep.judge.failure import Failure, Refusal
from truestep.judge.steps import Oracle
from truestep.spec.optim.schedules import RATES, plain_name
from truestep.suite.loop.base import LoopTarget
from truestep.suite.loop.schedule_row import RatesCase, RatesRow, earlier
from truestep.suite.row import Setup

_ALL_JUDGED = 48  # steps in a run, up to which each is judged
_LONG = 5000  # steps in a run, from which there are few cases
_LONGEST = 2**22
_AT_ONCE = 2**14  # steps in one call of the target, which has a time limit
_JUMP = 16  # by how many times an error must grow between two steps for a jump to be sought

_ADVANCE = "advance(optimizer, scheduler, rates, {})"
_HELPERS = (
    "import copy",
    "import torch",
    """
def new_optimizer(*rates):
    groups = [{"params": [torch.zeros(1)], "lr": each} for each in rates]
    return torch.optim.SGD(groups, lr=rates[0])

def rates_of(optimizer):
    return [float(group["lr"]) for group in optimizer.param_groups]

def advance(optimizer, scheduler, rates, steps):
    for _ in range(steps):
        optimizer.step()
        scheduler.step()
        rates.append(rates_of(optimizer))
""",
)


@dataclass(frozen=True, kw_only=True)
class RunCase(RatesCase):
    steps: int
    resumes: tuple[int, ...] = ()  # the steps at which a new optimizer and scheduler take over
    by_last_epoch: bool = False  # and not by the scheduler's `state_dict`


class SchedulerRow(RatesRow[RunCase]):
    _IS_STEPPED = True

    def __init__(self, target: LoopTarget, setup: Setup) -> None:
        super().__init__(target, setup)
        self._limits: set[str] = set()  # of what the verdict covers
        self._rates: list[list[float]] = []  # of each step and group, in the case at hand
        if "last_epoch" not in self._binding.arguments:
            self._limits.add("it takes no last_epoch, so resuming by that was not judged")
        if "one_cycle_lr" in target.subject:
            self._limits.add("only the learning rate was judged, and not the momentum")

    def _fixed_cases(self) -> Iterable[RunCase]:
        runs = list(map(self._run_of, self._wanted(self._options.fixed())))
        if runs[0].steps > _LONGEST:
            raise Refusal(f"a run of {runs[0].steps:,} steps is too long; set shorter phases")
        if runs[0].steps > _LONG and len(runs) > 2:
            runs = runs[:2]
            self._limits.add("the run is long, so only two sets of options were tried")
        odd = [each for each in runs if self._options.is_edge(each.options)]
        for some in ([each for each in runs if each not in odd], odd):
            yield from some
            if "reloads" not in self._setup.without:
                yield from map(self._resumed, some)
        if "last_epoch" in self._binding.arguments and "last-epoch" not in self._setup.without:
            yield from (replace(self._resumed(each), by_last_epoch=True) for each in runs)

    def _generated_cases(self) -> Iterable[RunCase]:
        for options, source in self._drawn():
            if (case := self._run_of(options)).steps <= _LONG:
                at = source.randint(0, case.steps)
                yield case if "reloads" in self._setup.without else replace(case, resumes=(at,))

    def _run_of(self, options: Options) -> RunCase:
        """A short one goes far past its end, since a cosine may turn again there."""
        end = max(self._options.ends(options))
        steps = min(end + min(2 * end, _ALL_JUDGED // 3) + 2, self._last_step(options))
        return RunCase(options=options, steps=max(int(steps), 0))

    def _resumed(self, case: RunCase) -> RunCase:
        points = (x for x in self._options.turning_points(case.options) if 0 < x <= case.steps)
        return replace(case, resumes=tuple(sorted(points)))

    def _ask(self, case: RunCase, asked: RunCase, oracle: Oracle, tally: Tally) -> None:
        self._transcript.include(*_HELPERS)
        self._build(case.options)
        self._run("rates = [rates_of(optimizer)]")
        self._rates = self._transcript.names["rates"]
        try:
            for step in (each for each in case.resumes if each <= case.steps):
                self._advance(step)
                self._resume(case, step)
            self._advance(case.steps)
        except Failure as failure:
            self._point = (len(self._rates),) * 2
            if not self._may_end(case.options, len(self._rates), failure):
                raise
            self._transcript.lines.pop()  # a reproduction must get as far as its last line
            self._transcript.write(_ADVANCE.format(len(self._rates) - 1 - self._reached))
        steps = self._judged_steps(case)
        bases = self._base_rates(case.options)
        for group, lr in enumerate(bases):
            # Rates that are the first group's, but for a factor of two, conform if those do.
            scale = 1 if lr == bases[0] else 2
            if not group or any(each[group] != scale * each[0] for each in self._rates):
                own = replace(asked, options={**asked.options, "lr": lr})
                self._judge_run(own, group, steps, oracle, tally)

    def _base_rates(self, options: Options) -> list[float]:
        """Equal where there is a floor, since libraries differ on whether that scales."""
        if "groups" in self._setup.without:
            return [options["lr"]]
        has_own = any(x for name, x in options.items() if plain_name(name) in RATES)
        is_told = "lr" in self._binding.arguments or "lr" in self._binding.fixed
        return [options["lr"], options["lr"] * (1 if has_own or is_told else 2)]

    def _build(self, options: Options, **more: int) -> None:
        """With `last_epoch`, the optimizer's state must be in place first."""
        rates = ", ".join(map(repr, self._base_rates(options)))
        self._transcript.prepare(f"optimizer = new_optimizer({rates})")
        if more:
            self._run("optimizer.load_state_dict(saved)")
            self._call("scheduler", ["optimizer"], self._options.passed(options) | more)
        else:
            self._construct("scheduler", self._options.passed(options), ["optimizer"])

    def _advance(self, step: int) -> None:
        while len(self._rates) <= step:
            self._reached = len(self._rates) - 1
            self._run(_ADVANCE.format(min(step - self._reached, _AT_ONCE)))

    def _resume(self, case: RunCase, step: int) -> None:
        """As from a checkpoint that was written after the scheduler's `step`."""
        scheduler = self._transcript.names["scheduler"]
        if not case.by_last_epoch and not hasattr(scheduler, "state_dict"):
            self._limits.add("it has no state_dict, so saving and loading were not judged")
            return
        self._run("saved = copy.deepcopy(optimizer.state_dict())")
        if case.by_last_epoch:
            self._build(case.options, last_epoch=step - 1)
        else:
            self._run("state = copy.deepcopy(scheduler.state_dict())")
            self._build(case.options)
            self._run("optimizer.load_state_dict(saved)")
            self._run("scheduler.load_state_dict(state)")
        self._run("rates[-1] = rates_of(optimizer)")

    def _judged_steps(self, case: RunCase) -> list[int]:
        last = len(self._rates) - 1
        if last <= _ALL_JUDGED:
            return list(range(last + 1))
        marks = (*self._options.turning_points(case.options), *case.resumes)
        spread = (last * each // 7 for each in range(8))
        return sorted({x for x in (*marks, *(x + 1 for x in marks), *spread) if x <= last})

    def _judge_run(
        self, asked: RunCase, group: int, steps: list[int], oracle: Oracle, tally: Tally
    ) -> None:
        """A jump at a step that is not judged would be carried on, and so it is sought out."""

        def error(step: int) -> float:
            """In units of the definition's bound, and 1 within that."""
            allowed = self._expected(asked, (step, step), oracle).allowed
            got, low, high = self._rates[step][group], allowed.low.item(), allowed.high.item()
            if not allowed.is_bounded or low <= got <= high:
                return 1
            excess = float(max(low - got, got - high) / ((high - low) or math.ulp(0)))
            return 2 + excess if math.isfinite(got) else math.inf

        def judge(step: int) -> None:
            self._point = step, step
            last = self._rates[step - 1][group] if step and error(step) > 1 else math.nan
            expected = self._expected(
                asked, self._point, oracle, last if 0 <= last < math.inf else None
            )
            self._judge_number("rate", f"rates[{step}][{group}]", expected, tally)

        judge(0)
        for start, end in pairwise(steps):
            if end - start > 1 and error(end) > _JUMP * error(start):
                level, low, high = min(error(end), 1e300) / math.sqrt(_JUMP), start, end
                while high - low > 1:
                    middle = (low + high) // 2
                    low, high = (low, middle) if error(middle) >= level else (middle, high)
                judge(high)
            judge(end)

    def _simpler(self, case: RunCase) -> Iterator[RunCase]:
        shorter = [x for x in (self._point[0], *earlier(case.steps)) if x < case.steps]
        if case.resumes:
            yield replace(case, resumes=(), by_last_epoch=False)
        if len(case.resumes) > 1:
            yield from (replace(case, resumes=(each,)) for each in case.resumes)
        yield from (replace(case, steps=each) for each in shorter)
        for options in self._wanted(self._options.simpler(case.options)):
            if case.steps <= self._last_step(options):
                yield replace(case, options=options)

    def _conditions(self, case: RunCase) -> Iterator[str]:
        yield from super()._conditions(case)
        if case.resumes:
            way = "last_epoch" if case.by_last_epoch else "state_dict"
            yield f"resuming by {way} at step {', '.join(map(str, case.resumes))}"

    def _fields(self, has_failed: bool) -> dict[str, Any]:
        self._notes += sorted(self._limits)
        return super()._fields(has_failed)
