"""Judges one call of an op or of its VJP."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from truestep.bounds.verdict import Expected, Floats, Tally, expect
from truestep.conformance.arrays import Array, floats
from truestep.conformance.elements import Sample, judge_elements, outside_bound
from truestep.conformance.failure import Failure, require_form
from truestep.core.profiles import Assumptions
from truestep.core.shapes import Shape
from truestep.core.signatures import OpSignature
from truestep.spec.arithmetic.expression import Expression
from truestep.spec.ops import trace_forward, trace_vjp


@dataclass(frozen=True)
class OpCall:
    """A call of the op itself or, if there is a cotangent, of its VJP."""

    op: OpSignature
    inputs: Sequence[Array]
    attributes: Mapping[str, Any]
    cotangent: Array | None = None

    @property
    def arrays(self) -> dict[str, Array]:
        named = dict(zip(self.op.inputs, self.inputs, strict=True))
        return named if self.cotangent is None else {**named, "cotangent": self.cotangent}

    @property
    def work(self) -> int:
        """How many terms the bound is worked out from."""
        shapes = [each.shape for each in self.inputs]
        output = math.prod(self.op.output_shape(shapes, self.attributes))
        return max(
            output * (shapes[0][-1] if self.op.family == "matmul" else 1), *map(math.prod, shapes)
        )

    def trace(self, flat: Shape | None = None) -> dict[str, Expression]:
        """Over the call's own shapes, or with every array in the shape `flat`."""
        shapes = [flat or each.shape for each in self.inputs]
        if self.cotangent is None:
            return trace_forward(self.op, shapes, self.attributes)
        return trace_vjp(self.op, shapes, flat or self.cotangent.shape, self.attributes)


def judge_op(
    call: OpCall,
    results: Sequence[Array | None],
    assumptions: Assumptions,
    tally: Tally,
    period: int,
) -> None:
    """Raises at the first result of the wrong form or outside its bound."""
    traced = call.trace()
    if len(results) != len(traced):
        raise Failure("form", f"there are {len(results)} result(s), not {len(traced)}")
    outputs = {name: x for name, x in zip(traced, results, strict=True) if x is not None}
    for name, got in outputs.items():
        require_form(name, got, traced[name].shape, call.inputs[0])
    shape = call.inputs[0].shape
    if call.op.family == "elementwise" and all(x.shape == shape for x in call.arrays.values()):

        def expectation(inputs: Mapping[str, Floats]) -> Mapping[str, Expected]:
            return expect(call.trace(inputs[call.op.inputs[0]].shape), inputs, assumptions)

        judge_elements([Sample(0, shape, call.arrays, outputs)], expectation, tally, period, {})
        return
    expected = expect(traced, {name: floats(x) for name, x in call.arrays.items()}, assumptions)
    found = [tally.judge(name, expected[name], floats(x), 0.0) for name, x in outputs.items()]
    for violation in filter(None, found):
        raise outside_bound(violation, None, {})
