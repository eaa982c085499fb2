"""The report on one step or one call, with the likely cause of a failure."""

from collections.abc import Callable, Sequence
from functools import partial

from truestep.bounds.verdict import Tally
from truestep.core.options import Options
from truestep.core.profiles import Assumptions
from truestep.core.shapes import Shape
from truestep.judge.causes import fitting_variants
from truestep.judge.environment import environment
from truestep.judge.failure import Failure
from truestep.judge.findings import counterexample_of, result_of
from truestep.judge.rejudge import Judge, conforming, conforms, looser_profile, tally_under
from truestep.judge.results import Report
from truestep.judge.steps import Oracle
from truestep.spec.optim.rule import Rule


def report_on(
    judge: Judge,
    assumptions: Assumptions,
    subject: str,
    variant: str,
    shapes: Sequence[Shape],
    options: Options,
    rule: Rule | None,
    near: Callable[[Shape], Judge] | None = None,
) -> Report:
    """`near` gives a quicker judge of the element at an index, to look for the cause with."""
    tally, counterexample = Tally(), None
    try:
        judge(Oracle(assumptions), tally)
    except Failure as failure:
        failure.tensor = None
        part = near(failure.violation.index) if near and failure.violation else judge
        usual = tally if part == judge else tally_under(part, Oracle(assumptions))[0]
        fits = partial(conforms, part, undecided=usual.undecided_share())
        causes = fitting_variants(rule, assumptions, fits) if rule and failure.violation else []
        retry = partial(conforming, part, undecided=usual.undecided_share())
        is_open = failure.violation and not causes
        counterexample = counterexample_of(
            failure,
            assumptions.storage,
            shapes,
            options=[options],
            causes=causes,
            looser_profile=looser_profile(assumptions, retry, False) if is_open else None,
        )
    names = {"subject": subject, "dialect": rule.dialect if rule else "", "variant": variant}
    result = result_of(tally, assumptions, counterexample, None, cases=1, **names)
    return Report(results=[result], environment=environment())
