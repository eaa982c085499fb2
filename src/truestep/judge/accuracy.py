"""Compares results that conform with what the most accurate form would give."""

import numpy as np

from truestep.bounds.expected import Measures
from truestep.bounds.verdict import Tally, row_length
from truestep.core.profiles import Assumptions
from truestep.judge.arrays import floats
from truestep.judge.ops import OpCall, Results, by_format

# How many times its own bound the error of the most accurate form must be, to be far from it.
FAR = 8


def accuracy_hazards(call: OpCall, results: Results, assumptions: Assumptions) -> list[str]:
    """For results that conform: those that are far outside the most accurate form's bound."""
    hazards = []
    for assumed, outputs in by_format(call, results, assumptions):
        expected = call.unmasked.expected(assumed, first_forms=True)
        for name, got in (call.masks.results(outputs) if call.masks else outputs).items():
            tally = Tally()
            tally.judge(name, expected[name], floats(got), 0.0)
            if tally.worst_ratio > FAR:
                hazards.append(f"{name} is far less accurate than in the op's most accurate form")
    return hazards


def relative_error(measures: Measures) -> float:
    """Of the worst row, in root mean square, against its own size or the whole output's."""
    errors, sizes = measures.error, measures.size
    if not errors.any():
        return 0.0
    starts = np.arange(0, errors.size, row_length(errors.shape))
    lengths = np.diff(starts, append=errors.size)
    with np.errstate(all="ignore"):
        unit = np.max(sizes) or 1.0  # so that no square of a double overflows
        error, size = (np.add.reduceat((np.ravel(x) / unit) ** 2, starts) for x in (errors, sizes))
        ratios = np.sqrt(error / np.maximum(size, size.sum() / errors.size * lengths))
    return float(np.nan_to_num(ratios, nan=0, posinf=np.inf).max())
