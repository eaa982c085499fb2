"""Judges the tensors of a step, adds up the evidence, and turns a failure into a small case."""

import itertools
import logging
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from truestep.auditing.recording import Seen
from truestep.auditing.report import BadStep
from truestep.auditing.stochastic import Fairness
from truestep.bounds.verdict import MOST_UNDECIDED, Tally
from truestep.core.errors import TruestepError, UsageError, some_of
from truestep.core.profiles import Assumptions
from truestep.judge.case_files import SUFFIX, SavedCase, save_case
from truestep.judge.failure import Failure
from truestep.judge.results import Counterexample, Result, result_of
from truestep.judge.steps import Oracle, StepQuery
from truestep.judge.stored_steps import StoredJudge
from truestep.spec.optim.rule import Rule

_MOST_NAMED = 8


def batches(tensors: Iterable[Seen]) -> list[list[Seen]]:
    """Those that ask the spec the same question are judged in one call."""
    alike: defaultdict[Hashable, list[Seen]] = defaultdict(list)
    for each in tensors:
        step = each.step
        forms = (
            (*moment.numbers.items(), *((name, x.dtype) for name, x in moment.arrays.items()))
            for moment in (step.before, step.after)
        )
        shape = step.param_shape if step.rule.may_read_shape else None
        alike[
            step.rule, step.assumptions, shape, step.stored_numbers, *step.options.values(), *forms
        ].append(each)
    return list(alike.values())


def judge(batch: Sequence[Seen], query: StepQuery, tally: Tally, measures: bool = True) -> None:
    """Raises Failure, whose `tensor` is a place in the batch."""
    first = batch[0].step
    for at, each in enumerate(batch):
        try:
            each.step.require_forms()
            if each.step.is_idle:
                each.step.require_unchanged()
        except Failure as failure:
            failure.tensor = at
            raise
    if not first.is_idle:
        observed = [(query, each.step.sample(at)) for at, each in enumerate(batch)]
        oracle = Oracle(first.assumptions)
        StoredJudge(oracle, tally, 1, measures).judge(observed)
        first.require_numbers(oracle, query)


def is_decided(seen: Seen, query: StepQuery, batch: Tally) -> bool:
    """Whether nearly all of each output of one tensor in a batch had a finite bound."""
    sizes = {name: math.prod(seen.step.held_shape(name)) for name in batch.outputs}

    def has_few(tally: Tally) -> bool:
        return all(x.undecided <= MOST_UNDECIDED * sizes[k] for k, x in tally.outputs.items())

    if has_few(batch) or all(x.elements == sizes[k] for k, x in batch.outputs.items()):
        return has_few(batch)
    judge([seen], query, own := Tally())
    return has_few(own)


@dataclass
class AuditRow:
    """The evidence for one rule in one format."""

    rule: Rule | None  # None for L-BFGS, which is no update of each tensor
    assumptions: Assumptions
    tally: Tally = field(default_factory=Tally)
    fairness: Fairness = field(default_factory=Fairness)
    steps: int = 0
    last_step: int = 0
    counterexample: Counterexample | None = None

    @property
    def is_settled(self) -> bool:
        """Whether it has earned a pass, and each output would have failed unchanged."""
        return all(x.telling for x in self.tally.outputs.values()) and not self.tally.shortfall()

    def add(self, tally: Tally, step: int, weight: int) -> None:
        """The resolutions in `tally` stand for `weight` steps."""
        self.steps, self.last_step = self.steps + (step > self.last_step), max(step, self.last_step)
        for each in tally.outputs.values():
            each.rows *= weight
        self.tally.add(tally)

    def result(self, rank: int | None) -> Result:
        result = result_of(
            self.tally,
            self.assumptions,
            self.counterexample,
            subject=self.rule.name if self.rule else "lbfgs",
            dialect=self.rule.dialect if self.rule else "",
            variant="" if rank is None else f"rank {rank}",
            cases=self.steps,
        )
        if result.verdict == "pass" and (reason := self.fairness.shortfall()):
            return replace(result, verdict="undecided", reason=reason)
        return result

    def notes(self) -> list[str]:
        """What a pass of this row leaves out."""
        untested = self.fairness.untested()
        if not untested or self.counterexample or self.fairness.shortfall():
            return []
        names = some_of(untested, _MOST_NAMED)
        return [f"stochastic rounding is not tested in {names}, which had too few stores"]


LOG = logging.getLogger("truestep")


def explain(
    seen: Seen, failure: Failure, number: int, rank: int | None, folder: Path | None
) -> tuple[BadStep, Counterexample]:
    """`number` is the step's. The case is saved in `folder`."""
    window = seen.step.window(failure.violation.index[0] if failure.violation else 0)
    small, start = seen.step.take(window), window.start
    is_whole = small.couples
    if (found := small.result(failure if is_whole else None).counterexample) is None:
        raise TruestepError(f"{failure.problem} in {seen.name}, but conforms when judged alone")
    found = found if is_whole else seen.step.confirmed(found)
    if found.index:
        index = seen.index(start + found.index[0], str(found.output))
        problem = found.problem.replace(str(list(found.index)), str(list(index) or ""), 1)
        found = replace(found, index=index, problem=problem)
    bad = BadStep(
        step=number,
        tensor=seen.name,
        output=found.output,
        index=found.index,
        problem=found.problem,
        causes=found.causes,
        rank=rank,
    )
    if folder:
        bad = replace(
            bad, case=_save(SavedCase(small, str(bad), _offset(seen, start)), bad, folder)
        )
    whole = {"shapes": [seen.shape], "elements": math.prod(seen.shape)}
    return bad, replace(found, problem=str(bad), step=number, **whole)  # type: ignore[arg-type]


def explain_bias(
    seen: Seen, failure: Failure, number: int, rank: int | None
) -> tuple[BadStep, Counterexample]:
    """It is a fault of many steps together, so no case could replay it."""
    bad = BadStep(
        step=number,
        tensor=seen.name,
        output="param",
        problem=failure.problem,
        causes=(),
        rank=rank,
    )
    size, kind = math.prod(seen.shape), failure.public_kind
    return bad, Counterexample(
        problem=str(bad), kind=kind, shapes=[seen.shape], elements=size, step=number, output="param"
    )


def _offset(seen: Seen, start: int) -> int:
    """Where a case begins in its parameter. A sample, or a shard, has no such place."""
    return start if seen.step.size == math.prod(seen.step.param_shape) else 0


def _save(case: SavedCase, bad: BadStep, folder: Path) -> str | None:
    """Under a name that is free. A full disk does not cost the verdict."""
    stem = f"truestep-case-step{bad.step}" + ("" if bad.rank is None else f"-rank{bad.rank}")
    paths = (folder / f"{stem}{f'-{n}' * (n > 1)}{SUFFIX}" for n in itertools.count(1))
    try:
        path = next(each for each in paths if not each.exists())
        save_case(path, case)
    except (OSError, UsageError) as error:
        LOG.warning("truestep: the case was not saved: %s", error)
        return None
    return str(path)
