"""What was seen of a run, and what must hold of each call however its arithmetic rounds."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from truestep.bounds.expected import Floats
from truestep.core.options import Options
from truestep.judge.arrays import same_values
from truestep.judge.failure import Failure
from truestep.spec.optim import lbfgs

HISTORY_NAMES = ("old_stps", "old_dirs", "ro")
SCALAR_NAMES = ("ro", "H_diag", "t")
STATE_NAMES = (*HISTORY_NAMES, "H_diag", "d", "t")

# Each name's flat arrays: one for each pair of the history, and otherwise just one.
ShownState = Mapping[str, Sequence[Floats]]


@dataclass(frozen=True, eq=False)
class Evaluation:
    point: Floats
    loss: float
    grad: Floats

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and bool(np.isfinite([self.point, self.grad]).all())


@dataclass(frozen=True, eq=False)
class StepRecord:
    """One `step(closure)`."""

    start: Floats
    evaluations: Sequence[Evaluation]
    end: Floats
    returned: float | None
    has_reason: bool  # whether the optimizer says why it stopped
    state: ShownState | None


@dataclass(frozen=True)
class RunRecord:
    name: str  # of the rule, with its dialect
    options: Options  # resolved
    calls: Sequence[StepRecord]


@dataclass(eq=False)
class Fault(Failure):
    shown: str = "point(), evaluations"  # source text for what a reproduction prints


def most_evaluations(name: str, options: Options) -> int:
    """A call's last iteration begins below the budget, and may then pass it."""
    before = max(lbfgs.evaluation_budget(options) - 1, 1)
    if options["line_search_fn"]:
        return before + lbfgs.trial_budget(name, options, before)
    return min(before + 1, int(options["max_iter"]))


def check_count(count: int, most: int) -> None:
    if count > most:
        problem = f"the call made more evaluations than the {most} that its budget allows"
        raise Fault("budget", problem, shown="len(evaluations)")


def check_start(call: StepRecord) -> None:
    if not call.evaluations or not same_values(call.evaluations[0].point, call.start):
        raise Fault("start", "the call did not begin by evaluating the parameters as they were")


def check_end(call: StepRecord) -> None:
    """For a call whose first evaluation is finite."""
    if call.returned != (first := call.evaluations[0].loss):
        problem = f"the call returned {call.returned}, not its first loss, {first}"
        raise Fault("loss", problem, shown="returned")
    bad = [each for each in call.evaluations if not each.is_finite]
    if bad and not np.isfinite(call.end).all():
        raise Fault("non-finite", "the parameters are not finite after a trial that was not")
    if any(same_values(each.point, call.end) for each in bad):
        raise Fault("non-finite", "the call ended where the loss or its gradient is not finite")
