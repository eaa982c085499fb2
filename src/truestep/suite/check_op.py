"""Judges one op or VJP that the caller has already run."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from truestep.bounds.verdict import Tally, Violation
from truestep.core.errors import UsageError, WorkLimitError
from truestep.core.formats import FLOAT32, get_format
from truestep.core.op_table import get_op
from truestep.core.profiles import Assumptions, Profile, resolve_profile, storage_for
from truestep.core.signatures import OpSignature
from truestep.core.subnormals import keeping_subnormals
from truestep.judge.accuracy import (
    FAR,
    accuracy_hazards,
    coarsest_roundoff,
    hidden_errors,
    relative_error,
)
from truestep.judge.arrays import Array, floats, is_on_gpu, is_real, to_numpy
from truestep.judge.causes import causes_of, conforming, flag_for, looser_profile
from truestep.judge.engines import MOST_WHOLE
from truestep.judge.failure import Failure
from truestep.judge.long_sums import long_sum_hazards
from truestep.judge.ops import OpCall, Results, has_unjudged_ties, judge_op
from truestep.judge.results import Report, Result, counterexample_of, environment, result_of
from truestep.judge.steps import Oracle
from truestep.spec.arithmetic.arrays import objects
from truestep.spec.arithmetic.rounded import Rounded

# For an op that is not elementwise, whose bound holds all of its intermediates at once.
_MOST_ELEMENTS, _MOST_TERMS = 2**24, 2**36


def check_op(
    op: str | OpSignature,
    inputs: Sequence[Any],
    output: Any,
    *,
    profile: Profile | str | None = None,
    **attributes: Any,
) -> Report:
    """Judges the output of an op. `attributes` are torch's, such as `dim`.

    `op` is a name, or comes from `define_op`. If it has several outputs, `output` is a tuple.
    An optional input may be None, or left off the end.
    """
    signature = get_op(op)
    outputs = signature.per_output(output, "result")
    return _check_call(signature, inputs, None, outputs, profile, attributes)


def check_vjp(
    op: str | OpSignature,
    inputs: Sequence[Any],
    cotangent: Any,
    gradients: Sequence[Any],
    *,
    profile: Profile | str | None = None,
    **attributes: Any,
) -> Report:
    """Judges the gradient of each input, given the gradient of the output. None is left out.

    For an op with several outputs, `cotangent` is a tuple.
    """
    signature = get_op(op)
    arrays = [to_numpy(x, "cotangent") for x in signature.per_output(cotangent, "cotangent")]
    return _check_call(signature, inputs, signature.packed(arrays), gradients, profile, attributes)


@keeping_subnormals()
def _check_call(
    signature: OpSignature,
    inputs: Sequence[Any],
    cotangent: Any,
    results: Sequence[Any],
    profile: Profile | str | None,
    attributes: Mapping[str, Any],
) -> Report:
    if not isinstance(inputs, tuple | list):
        raise UsageError(f"inputs must be a tuple of arrays, not {type(inputs).__name__}")
    arrays = [None if x is None else to_numpy(x, "an input") for x in signature.complete(inputs)]
    call = OpCall(signature, arrays, attributes, cotangent)
    work = signature.work(call.shapes, attributes)
    outputs = signature.output_shapes(call.shapes, attributes)
    if not call.is_elementwise:
        shapes = [*filter(None, call.shapes), *outputs]
        _limit(max(map(math.prod, shapes)), _MOST_ELEMENTS, "elements in one tensor")
        _limit(work, _MOST_TERMS, "terms")
    if cotangent is None:
        got: list[Array | None] = [to_numpy(each, "a result") for each in results]
    else:
        signature.check_cotangents([x.shape for x in call.cotangents.values()], outputs)
        got = _gradients(results, call, len(inputs))
    return Report(results=[_result(call, got, profile, inputs)], environment=environment())


def _result(
    call: OpCall, got: Results, profile: Profile | str | None, given: Sequence[Any]
) -> Result:
    """`given` are the inputs as the caller's library holds them, which says where they were."""
    by_name = zip(call.result_names, got, strict=True)
    outputs = {name: x for name, x in by_name if x is not None and name in call.outputs}
    formats = call.formats | {k: get_format(x.dtype) for k, x in outputs.items() if is_real(x)}
    assumptions = resolve_profile(profile, storage_for(formats.values()), is_on_gpu(*given))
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
    if len(set(formats.values())) > 1:
        notes.append(f"formats: {', '.join(f'{name} in {x}' for name, x in formats.items())}")
    return replace(result, notes=notes)


def _judged(call: OpCall, got: Results, assumptions: Assumptions) -> Result:
    tally, variant = Tally(), "forward" if call.cotangent is None else "vjp"
    names: dict[str, Any] = {"subject": call.op.name, "variant": variant, "cases": 1}
    try:
        judge_op(call, got, assumptions, tally, 1)
    except Failure as failure:
        outside = failure.violation
        looser = _looser_profile(call, got, assumptions, tally, outside) if outside else None
        found = counterexample_of(
            replace(failure, tensor=None),
            assumptions.storage,
            [each for each in call.shapes if each is not None],
            options=[call.attributes],
            causes=causes_of(call.op, assumptions.storage, looser),
            looser_profile=looser,
        )
        return result_of(tally, assumptions, found, **names)
    is_small = call.work <= MOST_WHOLE
    hazards = accuracy_hazards(call, got, assumptions) if is_small else []
    hazards += long_sum_hazards(call, got, assumptions)
    result = result_of(tally, assumptions, None, hazards=hazards, **names)
    if result.verdict == "pass" and (reason := hidden_errors(call, got, assumptions, tally)):
        return replace(result, verdict="undecided", reason=reason)
    return result


def _looser_profile(
    call: OpCall, got: Results, assumed: Assumptions, first: Tally, found: Violation
) -> str | None:
    """A narrower format is named only for errors of the size of its roundings, or of its own."""

    def judge(oracle: Oracle, tally: Tally) -> None:
        judge_op(call, got, oracle.assumptions, tally, 1)

    def retry(oracle: Oracle) -> Tally | None:
        looser = oracle.assumptions
        is_narrower = replace(looser, flush_to_zero=None, tensor_cores=False, ulps={}) != usual
        is_far = is_narrower and error > FAR * coarsest_roundoff(looser)
        if is_far and not _stagnates(call, found, looser):
            return None
        if tally := conforming(judge, oracle, first.undecided_share()):
            for each in (x for x in got if x is not None):
                tally.note_bits(each)
        return tally

    error = max(map(relative_error, first.latest.values()))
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


def _gradients(given: Any, call: OpCall, inputs_given: int) -> list[Array | None]:
    count = len(call.inputs)
    if not isinstance(given, tuple | list) or len(given) not in (inputs_given, count):
        raise UsageError(
            f"gradients must be a tuple with one array for each input of {call.op.name}"
        )
    padded = [*given, *[None] * (count - len(given))]
    return [None if each is None else to_numpy(each, "a result") for each in padded]


def _limit(work: int, most: int, unit: str) -> None:
    if work > most:
        raise WorkLimitError(f"{work:,} {unit} are past the limit of {most:,}; check a slice")
