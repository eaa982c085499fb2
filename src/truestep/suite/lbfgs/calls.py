"""What must hold of each call however its arithmetic rounds."""

import numpy as np

from truestep.core.options import Options
from truestep.spec.optim import lbfgs
from truestep.suite.lbfgs.record import Call, Fault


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


def check_start(call: Call) -> None:
    if not call.evaluations or not call.evaluations[0].is_at(call.start):
        raise Fault("start", "the call did not begin by evaluating the parameters as they were")


def check_end(call: Call) -> None:
    """For a call whose first evaluation is finite."""
    if call.returned != (first := call.evaluations[0].loss):
        problem = f"the call returned {call.returned}, not its first loss, {first}"
        raise Fault("loss", problem, shown="returned")
    bad = [each for each in call.evaluations if not each.is_finite]
    if bad and not np.isfinite(call.end).all():
        raise Fault("non-finite", "the parameters are not finite after a trial that was not")
    if any(each.is_at(call.end) for each in bad):
        raise Fault("non-finite", "the call ended where the loss or its gradient is not finite")
