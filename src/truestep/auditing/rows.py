"""Judges the tensors of a step, and adds up the evidence for each rule and format."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from truestep.auditing.recorder import Seen
from truestep.auditing.stochastic import Fairness
from truestep.bounds.evidence import MOST_UNDECIDED
from truestep.bounds.verdict import Tally
from truestep.core.profiles import Assumptions
from truestep.judge.failure import Failure
from truestep.judge.findings import result_of
from truestep.judge.results import Counterexample, Result
from truestep.judge.steps import Oracle, StepQuery, VisibleJudge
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
        alike[step.rule, step.assumptions, shape, *step.options.values(), *forms].append(each)
    return list(alike.values())


def judge(batch: Sequence[Seen], query: StepQuery, tally: Tally) -> None:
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
        VisibleJudge(Oracle(first.assumptions), tally, 1).judge(observed)
        first.require_numbers(first.assumptions)


def is_decided(seen: Seen, query: StepQuery, batch: Tally) -> bool:
    """Whether nearly all of each output of one tensor in a batch had a finite bound."""

    def has_few(tally: Tally) -> bool:
        return all(x.undecided <= MOST_UNDECIDED * seen.step.size for x in tally.outputs.values())

    if has_few(batch) or all(x.elements == seen.step.size for x in batch.outputs.values()):
        return has_few(batch)
    judge([seen], query, own := Tally())
    return has_few(own)


@dataclass
class Row:
    rule: Rule
    assumptions: Assumptions
    tally: Tally = field(default_factory=Tally)
    fairness: Fairness = field(default_factory=Fairness)
    steps: int = 0
    last_step: int = 0
    counterexample: Counterexample | None = None

    def add(self, tally: Tally, step: int) -> None:
        self.steps, self.last_step = self.steps + (step != self.last_step), step
        self.tally.add(tally)

    def result(self, rank: int | None) -> Result:
        result = result_of(
            self.tally,
            self.assumptions,
            self.counterexample,
            subject=self.rule.name,
            dialect=self.rule.dialect,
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
        more = f" and {len(untested) - _MOST_NAMED:,} more" * (len(untested) > _MOST_NAMED)
        names = ", ".join(untested[:_MOST_NAMED]) + more
        return [f"stochastic rounding is not tested in {names}, which had too few stores"]
