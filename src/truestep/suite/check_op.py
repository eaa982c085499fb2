"""Judges one op or VJP that the caller has already run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from truestep.adapters.attention import KEPT
from truestep.adapters.references.arguments import Arguments, found_at, leaves
from truestep.adapters.references.op import Reference, is_reference
from truestep.core.errors import UsageError
from truestep.core.families import ATTENTION
from truestep.core.formats import get_format
from truestep.core.op_table import get_op, with_outputs
from truestep.core.profiles import Profile
from truestep.core.schemes import is_scaled
from truestep.core.signatures import OpSignature
from truestep.core.subnormals import keeping_subnormals
from truestep.judge.arrays import Array, to_numpy
from truestep.judge.dropout import needs_reading, read_mask, require_share
from truestep.judge.failure import Failure
from truestep.judge.ops import OpCall
from truestep.judge.recorded_op import judge_recorded
from truestep.judge.results import Report, Result, counterexample_of, environment
from truestep.suite.referenced import Referenced
from truestep.suite.scaled.recorded import judge_scaled


def check_op(
    op: str | OpSignature | Callable[..., Any],
    inputs: Sequence[Any],
    output: Any,
    *,
    profile: Profile | str | None = None,
    **attributes: Any,
) -> Report:
    """Judges the output of an op. `attributes` are torch's, such as `dim`.

    `op` is a name, comes from `define_op`, or is a plain function or module that takes the inputs
    and the attributes. If it has several outputs, `output` is a tuple. An optional input may be
    None, or left off the end.
    """
    if is_reference(op):
        got = {path: to_numpy(each, "a result") for path, each in leaves(output)}
        reference = Reference(op, Arguments(op, inputs, attributes), {})
        return _report(Referenced(reference, got, profile).forward())
    if is_scaled(op):
        return _report(judge_scaled(op, inputs, lambda: output, profile, attributes))
    signature, attributes = with_outputs(get_op(op), attributes)
    outputs = signature.per_output(output, "result")
    return _report(judge_call(signature, inputs, None, outputs, profile, attributes, inputs))


def check_vjp(
    op: str | OpSignature | Callable[..., Any],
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
    if is_reference(op):
        arguments = Arguments(op, inputs, attributes)
        if not isinstance(gradients, tuple | list) or len(gradients) != len(inputs):
            raise UsageError("gradients must be a tuple with one array or None for each input")
        seeds = {path: to_numpy(each, "cotangent") for path, each in leaves(cotangent)}
        judge = Referenced(Reference(op, arguments, {}), None, profile)
        return _report(judge.vjp(seeds, [found_at([gradients], x) for x in arguments.paths]))
    signature, attributes = with_outputs(get_op(op), attributes)
    arrays = [to_numpy(x, "cotangent") for x in signature.per_output(cotangent, "cotangent")]
    cotangent = signature.packed(arrays)
    return _report(judge_call(signature, inputs, cotangent, gradients, profile, attributes, inputs))


def _report(result: Result) -> Report:
    return Report(results=[result], environment=environment())


@keeping_subnormals()
def judge_call(
    signature: OpSignature,
    inputs: Sequence[Any],
    cotangent: Any,
    results: Sequence[Any],
    profile: Profile | str | None,
    attributes: Mapping[str, Any],
    given: Sequence[Any],
) -> Result:
    """`given` are the inputs as their library holds them."""
    if not isinstance(inputs, tuple | list):
        raise UsageError(f"inputs must be a tuple of arrays, not {type(inputs).__name__}")
    arrays = [None if x is None else to_numpy(x, "an input") for x in signature.complete(inputs)]
    known = None
    if signature.family is ATTENTION and needs_reading(arrays, attributes):
        arrays[KEPT], known = _dropout_shown(signature, arrays, attributes, cotangent, results)
    call = OpCall(signature, arrays, attributes, cotangent)
    outputs = signature.output_shapes(call.shapes, attributes)
    if cotangent is None:
        got: list[Array | None] = [to_numpy(each, "a result") for each in results]
    else:
        signature.check_cotangents([x.shape for x in call.cotangents.values()], outputs)
        got = _gradients(results, call, len(inputs))
    result = judge_recorded(call, got, profile, given)
    return result if known is None else _with_share(result, call, known)


def _dropout_shown(
    op: OpSignature,
    inputs: Sequence[Array | None],
    attributes: Mapping[str, Any],
    cotangent: Any,
    results: Any,
) -> tuple[Array, Array]:
    seed = None if cotangent is None else op.per_output(cotangent, "cotangent")[0]
    at = 0 if seed is None else 2
    got = results[at] if isinstance(results, tuple | list) and len(results) > at else None
    return read_mask(inputs, attributes, seed, None if got is None else to_numpy(got, "a result"))


def _with_share(result: Result, call: OpCall, known: Array) -> Result:
    """A mask that was read from the result must also drop as many weights as it should."""
    notes = [*result.notes, "the dropout's mask was read from the result"]
    p = float(call.op.resolve(call.attributes)["dropout_p"])
    try:
        require_share(call.arrays["dropout_mask"], known, p)
    except Failure as failure:
        shapes = [each for each in call.shapes if each is not None]
        found = counterexample_of(
            failure, get_format(result.dtype), shapes, options=[call.attributes]
        )
        result = replace(
            result, verdict="fail", reason=found.problem, counterexample=found, resolution={}
        )
    return replace(result, notes=notes)


def _gradients(given: Any, call: OpCall, inputs_given: int) -> list[Array | None]:
    count = len(call.inputs)
    if not isinstance(given, tuple | list) or len(given) not in (inputs_given, count):
        raise UsageError(
            f"gradients must be a tuple with one array for each input of {call.op.name}"
        )
    padded = [*given, *[None] * (count - len(given))]
    return [None if each is None else to_numpy(each, "a result") for each in padded]
