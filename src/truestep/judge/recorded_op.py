"""The result of one call of an op or its VJP that has already run, with the cause of a failure."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from truestep.bounds.verdict import Tally, Violation
from truestep.core.errors import WorkLimitError
from truestep.core.formats import FLOAT32, Format, get_format
from truestep.core.profiles import Assumptions, Profile, resolve_profile, storage_for
from truestep.judge.accuracy import (
    FAR,
    accuracy_hazards,
    relative_error,
)
from truestep.judge.arrays import floats, is_on_gpu, is_real
from truestep.judge.causes import causes_of, conforming, flag_for, looser_profile
from truestep.judge.engines import MOST_WHOLE
from truestep.judge.failure import Failure
from truestep.judge.ops import OpCall, Results, has_unjudged_ties, judge_op, locate
from truestep.judge.results import Result, counterexample_of, result_of
from truestep.judge.steps import Oracle
from truestep.spec.arithmetic.arrays import objects
from truestep.spec.arithmetic.rounded import Rounded

_MOST_TERMS = 2**44  # the last layer of a large model, 8,192 × 4,096 × 128,256, has 2⁴²


def judge_recorded(
    call: OpCall,
    got: Results,
    profile: Profile | str | None,
    given: Sequence[Any],
    autocast: Format | None = None,
) -> Result:
    """`given` are the inputs as the caller's library holds them, which says where they were.

    Intermediates may be as narrow as `autocast`, whatever the formats of the tensors.
    """
    if call.work > _MOST_TERMS:
        limit = f"the limit of {_MOST_TERMS:,}"
        raise WorkLimitError(f"{call.work:,} terms are past {limit}; check a slice")
    by_name = zip(call.result_names, got, strict=True)
    outputs = {name: x for name, x in by_name if x is not None and name in call.outputs}
    formats = call.formats | {k: get_format(x.dtype) for k, x in outputs.items() if is_real(x)}
    storage = storage_for([*formats.values(), *filter(None, [autocast])])
    assumptions = resolve_profile(profile, storage, is_on_gpu(*given))
    result, flag = _judged(call, got, assumptions), flag_for(call.op, assumptions.storage)
    is_cuda_tensor = any(getattr(each, "is_cuda", False) for each in given)
    if result.verdict != "pass" and is_cuda_tensor and flag and flag.is_on():
        allowed = _judged(call, got, assumptions.changed(flag.setting))
        if result.verdict == "fail" != allowed.verdict or allowed.verdict == "pass":
            result = replace(allowed, hazards=[*allowed.hazards, str(flag)])
    notes = [f"not judged: {x}, which was left out" for x in call.outputs if x not in outputs]
    notes += call.caveats
    if result.verdict == "pass" and has_unjudged_ties(call, got, assumptions):
        reason = "it has tied maxima, whose shares are judged only in a smaller call"
        result = replace(result, verdict="undecided", reason=reason)
    formats = {name: x for name, x in formats.items() if name in (*call.arrays, *outputs)}
    if len(set(formats.values())) > 1:
        notes.append(f"formats: {', '.join(f'{name} in {x}' for name, x in formats.items())}")
    return replace(result, notes=notes)


def _judged(call: OpCall, got: Results, assumptions: Assumptions) -> Result:
    tally, variant = Tally(), "forward" if call.cotangent is None else "vjp"
    names: dict[str, Any] = {"subject": call.op.name, "variant": variant, "cases": 1}
    try:
        judge_op(call, got, assumptions, tally, 1)
    except Failure as failure:
        failure, fields = locate(call, got, assumptions, replace(failure, tensor=None))
        looser = _looser_profile(call, got, assumptions, tally, failure, bool(fields["causes"]))
        fields["causes"] += causes_of(call.op, assumptions.storage, looser)
        shapes = [each for each in call.shapes if each is not None]
        fields |= {"options": [call.attributes], "looser_profile": looser}
        found = counterexample_of(failure, assumptions.storage, shapes, **fields)
        return result_of(tally, assumptions, found, **names)
    hazards = accuracy_hazards(call, got, assumptions) if call.work <= MOST_WHOLE else []
    return result_of(tally, assumptions, None, hazards=hazards, **names)


def _looser_profile(
    call: OpCall,
    got: Results,
    assumed: Assumptions,
    first: Tally,
    failure: Failure,
    has_lost_bits: bool,
) -> str | None:
    """A narrower format is named only for errors of the size of its roundings, or of its own.

    Noise that is in a part of the output, or that all leans one way, is no sign of one.
    """
    found, finding = failure.violation, failure.finding
    is_scattered = not finding or (finding.is_widespread and finding.test != "lean")
    if found is None or not (is_scattered or has_lost_bits):
        return None

    def judge(oracle: Oracle, tally: Tally) -> None:
        judge_op(call, got, oracle.assumptions, tally, 1)

    def retry(oracle: Oracle) -> Tally | None:
        looser = oracle.assumptions
        is_narrower = replace(looser, flush_to_zero=None, tensor_cores=False, ulps={}) != usual
        is_far = error > FAR * looser.coarsest.roundoff
        if is_far and (finding or is_narrower) and not _stagnates(call, found, looser):
            return None
        if finding and looser.compute == assumed.compute:
            is_of_sums = is_narrower and looser.coefficient == assumed.coefficient
            is_slight = error < max(float(assumed.result_format.roundoff) / 2, 2**-12)
            if not (has_lost_bits if is_of_sums else is_slight and not is_narrower):
                return None
        if tally := conforming(judge, oracle, first.undecided_share()):
            for each in (x for x in got if x is not None):
                tally.note_bits(each)
        return tally

    errors = map(relative_error, first.latest.values())  # none, if one element's bound failed it
    error = finding.relative if finding else max(errors, default=float("inf"))
    usual = replace(assumed, flush_to_zero=None, tensor_cores=False, ulps={})
    return looser_profile(assumed, retry, call.op.has_products)


def _stagnates(call: OpCall, found: Violation, assumed: Assumptions) -> bool:
    """Whether adding up in index order, in a short accumulator, gives that very result."""
    is_small = call.work <= MOST_WHOLE
    if not is_small or assumed.accumulator.contains(FLOAT32):
        return False
    reals = {name: objects(floats(each)) for name, each in call.reals.items()}
    (values,) = Rounded(assumed.accumulator).evaluate([call.outputs[found.output]], reals)
    return float(values[found.index]) == found.got
