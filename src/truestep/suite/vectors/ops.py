"""Those of the suite's cases of an op that make short lines, and a few of its long sums."""

import math
from collections.abc import Iterator
from dataclasses import replace

from truestep.adapters.inputs.cases import OpCase
from truestep.adapters.op_request import OpRequest
from truestep.core.errors import UsageError
from truestep.core.profiles import Assumptions
from truestep.core.signatures import OpSignature
from truestep.judge.ops import OpCall
from truestep.suite.inputs.op_edge_cases import op_cases
from truestep.suite.inputs.op_strategies import generated_op_cases
from truestep.suite.inputs.op_values import op_values
from truestep.suite.programs.messages import judged_results, op_message
from truestep.suite.vectors.vector import Vector

# In bit patterns: a line of at most this many is always kept, and longer ones share the rest.
_SHORT = 1280
_LONG_IN_ALL = 2**15


def op_vectors(
    request: OpRequest, is_vjp: bool, assumptions: Assumptions, seed: int
) -> list[Vector]:
    op, vectors = request.op, {}
    for case in _chosen(request, is_vjp, seed):
        inputs, cotangent = op_values(op, case, assumptions.storage)
        call = OpCall(op, inputs, case.attributes, cotangent if is_vjp else None)
        message = op_message(call, judged_results(call, frozenset()))
        if (key := message.line(0)) not in vectors:
            # No interval says that a result must be a mask, so such a call keeps its masks.
            has_ends = call.masks and not call.masks.apart and call.masks.lowest is None
            vectors[key] = Vector(
                message, (call.unmasked if has_ends else call).expected(assumptions)
            )
    if not vectors:
        raise UsageError(request.limits.why_nothing_fits(op))
    return list(vectors.values())


def _chosen(request: OpRequest, is_vjp: bool, seed: int) -> Iterator[OpCase]:
    op, limits, room = request.op, request.limits, _LONG_IN_ALL
    every = (*op_cases(op, is_vjp), *generated_op_cases(op, seed))
    fitted = filter(None, (limits.fit(op, each) for each in every))
    plain = (replace(each, layouts=(), frozen=(), seed=seed) for each in fitted)
    cases = list({repr(each): each for each in plain}.values())
    yield from (each for each in cases if _length(op, each, is_vjp) <= _SHORT)
    # These values show a dropped term or a narrow accumulator, and only in a long sum.
    for kind in ("ends", "rise_and_fall", "integers"):
        for case in (each for each in cases if each.values == kind):
            if _SHORT < (length := _length(op, case, is_vjp)) <= room:
                room -= length
                yield case


def _length(op: OpSignature, case: OpCase, is_vjp: bool) -> int:
    inputs = sum(math.prod(each) for each in case.shapes if each is not None)
    output = math.prod(op.output_shape(case.shapes, case.attributes))
    return 4 * inputs + output if is_vjp else inputs + 3 * output
