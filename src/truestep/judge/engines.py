"""The one way in to the engines, for steps and ops alike: picks one by the size of the work.

The interpreter starts at once, and the compiled arithmetic is faster for each element. Both leave
each failure, and what their numbers cannot tell, to the exact arithmetic.
"""

import math
import operator
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from truestep.bounds.expected import Expected
from truestep.bounds.verdict import Tally, Violation, row_numbers
from truestep.core.subnormals import keeping_subnormals
from truestep.judge.arrays import Array, floats
from truestep.judge.elements import Claim, Sample, judge_elements, outside_bound
from truestep.judge.failure import Failure
from truestep.judge.large_elements import judge_large, most_interpreted
from truestep.judge.large_tensors import in_tiles, judge_tensors

# Where elements depend on one another, a failure takes the exact arithmetic over all the terms.
MOST_WHOLE = 2**14
FAR_OUTSIDE = 8  # times the error allowed


@keeping_subnormals()
def judge(claim: Claim, samples: Sequence[Sample], tally: Tally, period: int = 1) -> None:
    """Raises at the first result outside its bound.

    A `period` above 1 says that the inputs repeat a short pattern, as the suite's large ones do.
    """
    if claim.traced is None:
        size = sum(math.prod(each.shape) for each in samples)
        if period == 1 and (size > most_interpreted(claim.assumptions) or not claim.measures):
            judge_large(claim, samples, tally)
        else:
            judge_elements(samples, claim.expectation, tally, period, claim.initial)
        return
    for sample in samples:
        if period > 1 or claim.terms <= MOST_WHOLE:
            _judge_whole(claim, sample, tally)
            continue
        for own, tile, start in in_tiles(claim, sample):
            try:
                judge_tensors(own, tile, tally, partial(_judge_whole, own, tile, tally))
            except Failure as failure:
                if not (start and (found := failure.violation)):
                    raise
                index = tuple(map(operator.add, start, found.index))
                raise outside_bound(replace(found, index=index), sample.tensor, {}) from None


def _judge_whole(claim: Claim, sample: Sample, tally: Tally) -> None:
    """An op's evidence is counted by rows. In a step, each element must tell for itself."""
    inputs = {name: floats(each) for name, each in sample.inputs.items()}
    expected, is_step, found = claim.expectation(inputs), claim.is_step, []
    for name, got in sample.outputs.items():
        if name in expected:
            before = inputs.get(name, claim.initial.get(name, 0.0)) if is_step else 0.0
            rows = None if is_step else row_numbers(got.shape)
            found.append(tally.judge(name, expected[name], floats(got), before, rows=rows))
    if not (violations := [each for each in found if each]):
        return
    if not is_step:
        raise outside_bound(violations[0], None, {})
    violation = _clearest(violations, expected, sample, tally)
    shape, values = np.shape(sample.outputs[violation.output]), {}
    for name, each in inputs.items():
        with suppress(ValueError):  # an input that is larger than the output has no one value
            values[name] = float(np.broadcast_to(each, shape)[violation.index])
    raise outside_bound(violation, sample.tensor, values)


def _clearest(
    firsts: Sequence[Violation], expected: Mapping[str, Expected], sample: Sample, tally: Tally
) -> Violation:
    """The first element that is far outside its bound, or else the worst one."""

    def distances(first: Violation) -> Array:
        measures = tally.latest[first.output]
        with np.errstate(all="ignore"):
            ratios = np.where(measures.error == 0, 0, measures.error / measures.room)
        return np.asarray(np.fmin(ratios, FAR_OUTSIDE))

    first = max(firsts, key=lambda each: distances(each).max())
    name, got = first.output, floats(sample.outputs[first.output])
    is_chosen = np.arange(got.size).reshape(got.shape) == distances(first).argmax()
    found = Tally().judge(name, expected[name].take(is_chosen), got[is_chosen], 0.0)
    return replace(found, index=tuple(np.argwhere(is_chosen)[0].tolist())) if found else first
