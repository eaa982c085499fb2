"""Compares results that conform with what an accurate evaluation would give.

A bound admits the worst order of each sum and the narrowest arithmetic, so on long rows it can hide
a real fault. Errors that are far beyond an accurate evaluation's therefore earn no pass.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from truestep.bounds.expected import Floats, Measures
from truestep.bounds.verdict import Tally, row_length
from truestep.core.errors import WorkLimitError
from truestep.core.profiles import Assumptions, at_least
from truestep.judge.arrays import Array, floats, is_discrete
from truestep.judge.engines import MOST_WHOLE
from truestep.judge.large_tensors import rooms_of
from truestep.judge.ops import OpCall, Results, by_format

# How many times its own bound the error of the most accurate form must be, to be far from it.
FAR = 8
_NEAR = 2.0**-16  # two correct evaluations in float32 are nearer than this, on moderate data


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


def hidden_errors(
    call: OpCall, results: Results, assumptions: Assumptions, tally: Tally
) -> str | None:
    """Why the results of `tally`, which conform, may be wrong all the same."""
    if call.unmasked.is_elementwise:  # a few roundings hide nothing
        return None
    for assumed, outputs in by_format(call, results, assumptions):
        roundoff = coarsest_roundoff(assumed)
        measures = {name: tally.latest[name] for name in outputs}
        # Most results are near enough to their true values, and need no second bound.
        far = {name: x for name, x in measures.items() if relative_error(x) > FAR * roundoff}
        rooms = _accurate_rooms(call.unmasked, assumed, outputs) if far else {}
        for name, each in far.items():
            room = np.fmax(roundoff * each.size, np.where(each.room > 0, rooms[name], 0))
            times, row = _worst_row(each.error, room)
            if times > FAR:
                first = np.unravel_index(row * row_length(each.error.shape), each.error.shape)
                return (
                    f"the errors of {name} from {list(map(int, first))} on are inside its bound, "
                    f"but {times:.3g} times what an accurate evaluation can have"
                ).replace(" from [] on", "")
    return None


def looks_right(call: OpCall, results: Results, assumptions: Assumptions) -> bool:
    """Whether the results are near `truestep.impl`'s in float64. That is quick, and no verdict."""
    from truestep.impl import ops

    if not call.op.is_built_in:
        return False
    inputs = [x if x is None or is_discrete(x) else floats(x) for x in call.inputs]
    given = call.op.keywords(inputs, call.attributes)
    if call.cotangent is None:
        values = [getattr(ops, call.op.name)(**given)]
    else:
        values = getattr(ops, f"{call.op.name}_vjp")(floats(call.cotangent), **given)
    ours = dict(zip(call.result_names, values, strict=True))
    for assumed, outputs in by_format(call, results, assumptions):
        most = max(FAR * coarsest_roundoff(assumed), _NEAR)
        for name, got in outputs.items():
            errors = np.asarray(abs(floats(got) - ours[name]))
            if not np.isfinite(errors).all() or _worst_row(errors, abs(ours[name]))[0] > most:
                return False
    return True


def coarsest_roundoff(assumed: Assumptions) -> float:
    formats = (assumed.storage, assumed.compute, assumed.accumulator, assumed.result_format)
    return float(max(each.roundoff for each in (*formats, assumed.partial_sums) if each))


def relative_error(measures: Measures) -> float:
    return _worst_row(measures.error, measures.size)[0]


def _worst_row(errors: Floats, scales: Floats) -> tuple[float, int]:
    """In root mean square, against the row's scale or the whole output's, whichever is larger."""
    if not errors.any():
        return 0.0, 0
    starts = np.arange(0, errors.size, row_length(errors.shape))
    lengths = np.diff(starts, append=errors.size)
    with np.errstate(all="ignore"):
        unit = np.max(scales) or 1.0  # so that no square of a double overflows
        error, scale = (
            np.add.reduceat((np.ravel(x) / unit) ** 2, starts) for x in (errors, scales)
        )
        ratios = np.sqrt(error / np.maximum(scale, scale.sum() / errors.size * lengths))
    row = int(np.argmax(np.nan_to_num(ratios, nan=0, posinf=np.inf)))
    return float(ratios[row]), row


def _accurate_rooms(
    call: OpCall, assumed: Assumptions, outputs: Mapping[str, Array]
) -> dict[str, Floats]:
    """The bounds of the most accurate forms, in at least float32 unless the profile says less."""
    if assumed.compute == assumed.storage:
        assumed = replace(assumed, compute=at_least(assumed.storage))
    if call.work > MOST_WHOLE:
        traced = {name: call.outputs[name] for name in outputs}
        if (rooms := rooms_of(traced, call.reals, assumed)) is not None:
            return rooms
        if call.work > 64 * MOST_WHOLE:
            raise WorkLimitError("so large a result needs the exact arithmetic; check a slice")
    expected = call.expected(assumed, first_forms=True)
    return {
        name: expected[name].outcomes(floats(x), 0.0).measures.room for name, x in outputs.items()
    }
