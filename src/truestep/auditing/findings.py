"""Judges the recorded steps of an audit's optimizers, and keeps what it finds."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from truestep.auditing import judging
from truestep.auditing.hazards import Hazards
from truestep.auditing.judging import LOG, AuditRow, explain, explain_bias
from truestep.auditing.lbfgs import NOTE, LbfgsCall
from truestep.auditing.recording import Sampler, Seen, gather
from truestep.auditing.report import BadStep, Skipped
from truestep.auditing.views import Unjudged
from truestep.bounds.verdict import Tally
from truestep.core.options import Options
from truestep.core.profiles import Assumptions
from truestep.judge.encoded import UNJUDGED_CODES
from truestep.judge.failure import Failure
from truestep.judge.results import Counterexample, counterexample_of
from truestep.judge.sparse import is_sparse
from truestep.judge.steps import StepQuery
from truestep.spec.optim.rule import Rule

# Every element is held to its bound in every audited step. Resolutions and hazards are statistics
# of a sample, and cost far more. So they are measured after these gaps, of which the last repeats.
# It is prime, lest it keep time with the loop.
_GAPS = (1, 1, 1, 1, 1, 7, 19, 53, 127)

_UNBOUNDED = Unjudged(
    "over 1% of its elements have no finite bound",
    "look for NaN, infinity or huge values in it and its gradient; in float16, raise ε; if the "
    "step computes in float32, add compute=float32 to the profile",
)


class Findings:
    """Each `number` is that of a step of the optimizer in question."""

    def __init__(self, sampler: Sampler, rank: int | None, folder: Path | None) -> None:
        self._sampler, self._rank, self._folder = sampler, rank, folder
        self.rows: dict[tuple[Rule | None, Assumptions], AuditRow] = {}
        self.hazards = Hazards()
        self.skipped: dict[tuple[str, str], Skipped] = {}
        self.failures: list[BadStep] = []
        self.errors: list[str] = []
        self.notes: list[str] = []
        # For each tensor: its place among the gaps, and the step in which it was last measured.
        self._measured: dict[str, tuple[int, int]] = {}

    def judge(self, batch: Sequence[Seen], number: int, every: int) -> None:
        """For tensors that ask the spec the same question."""
        first, tally = batch[0].step, Tally()
        query, weight = first.query(), self._weight(batch, number, every)
        try:
            judging.judge(batch, query, tally, measures=bool(weight))
        except Failure as failure:
            if len(tensors := _apart(batch)) > len(batch):
                return self.judge(tensors, number, every)  # to find the one at fault
            found = explain(batch[failure.tensor or 0], failure, number, self._rank, self._folder)
            return self._fail_row(self._row(batch[0], tally, number, 1), *found)
        if first.is_idle:
            return
        row = self._row(batch[0], tally, number, weight)
        for each in batch:
            self.hazards.note_numbers(each, number)
        if not batch[0].view.terms.judges_codes and UNJUDGED_CODES not in self.notes:
            self.notes.append(UNJUDGED_CODES)
        if not (weight or tally.total("undecided")):
            return
        tensors = _apart(batch)
        if first.assumptions.parameter_rounding == "stochastic":
            try:
                row.fairness.judge(tensors, query)
            except Failure as failure:
                seen = tensors[failure.tensor or 0]
                return self._fail_row(row, *explain_bias(seen, failure, number, self._rank))
        for each in tensors if tally.total("undecided") else ():
            self.hazards.note_non_finite(each, number)
            if not judging.is_decided(each, query, tally):
                self.skip(each.name, _UNBOUNDED, number)
        if weight and not (first.couples or is_sparse(first.rule)):
            self._follow(tensors, query, number, weight)

    def judge_call(
        self, call: LbfgsCall | Unjudged, options: Options, names: Sequence[str], number: int
    ) -> None:
        """Of L-BFGS, which holds the tensors of these names."""
        try:
            if isinstance(call, Unjudged):
                raise call
            call.judge(options)
        except Unjudged as why:
            for name in names:
                self.skip(name, why, number)
            return
        except Failure as failure:
            tensor = names[0] + " and the other parameters" * (len(names) > 1)
            bad = BadStep(
                step=number, tensor=tensor, problem=failure.problem, causes=(), rank=self._rank
            )
            self.fail(bad)
            assert isinstance(call, LbfgsCall)
            found = counterexample_of(failure, call.assumed.storage, [], step=number)
            self._row_of(None, call.assumed).counterexample = replace(found, problem=str(bad))
        self._row_of(None, call.assumed).add(call.tally, number, 1)
        self.notes += [NOTE] * (NOTE not in self.notes)

    def fail(self, bad: BadStep) -> None:
        self.failures.append(bad)
        LOG.error("truestep: the audit failed, and ends, at %r", str(bad))

    def skip(self, name: str, why: Unjudged, number: int) -> None:
        reason, remedy = why.args
        if old := self.skipped.get((name, reason)):
            self.skipped[name, reason] = replace(old, steps=old.steps + 1)
            return
        if all(each != reason for _, each in self.skipped):
            LOG.warning(
                "truestep: the audit skips %r, and any like it: %r", name, "; ".join(why.args)
            )
        self.skipped[name, reason] = Skipped(
            tensor=name, reason=reason, remedy=remedy, first_step=number, steps=1, rank=self._rank
        )

    def _weight(self, batch: Sequence[Seen], number: int, every: int) -> int:
        """How many audited steps this one's measurements stand for. At 0, none are taken."""
        step = batch[0].step
        if step.is_idle or step.couples or step.assumptions.parameter_rounding != "nearest":
            return 1  # no quick test serves for these
        names = [name for each in batch for name in each.views]
        times, last = min(self._measured.get(name, (0, number - every)) for name in names)
        row = self.rows.get((step.rule, step.assumptions))
        if 0 <= number - last < _GAPS[times] and row and row.is_settled:
            return 0
        self._measured |= dict.fromkeys(names, (min(times + 1, len(_GAPS) - 1), number))
        return max(min(number - last, _GAPS[-1]) // every, 1)

    def _fail_row(self, row: AuditRow, bad: BadStep, found: Counterexample) -> None:
        row.counterexample = found
        self.fail(bad)

    def _row(self, seen: Seen, tally: Tally, number: int, weight: int) -> AuditRow:
        row = self._row_of(seen.step.rule, seen.step.assumptions)
        row.add(tally, number, weight)
        return row

    def _row_of(self, rule: Rule | None, assumed: Assumptions) -> AuditRow:
        key = (rule, assumed)
        return self.rows.get(key) or self.rows.setdefault(key, AuditRow(*key))

    def _follow(self, tensors: Sequence[Seen], query: StepQuery, number: int, weight: int) -> None:
        steps = {}
        for each in tensors:
            followed = self._sampler.followed(each.name, math.prod(each.shape))
            places = followed if each.positions is None else each.positions.searchsorted(followed)
            step = steps[each.name] = each.step.take(places)
            # A step that unscales is meant to store the result.
            if each.view.grad_scale is None and "grad" in each.view.arrays:
                now = gather(each.view.arrays["grad"], followed)
                self.hazards.note_gradient(each.name, step.before.arrays["grad"], now, number)
        self.hazards.follow(steps, query, all(x.view.terms.decays_apart for x in tensors), weight)


def _apart(batch: Sequence[Seen]) -> list[Seen]:
    return [tensor for each in batch for tensor in each.apart()]
