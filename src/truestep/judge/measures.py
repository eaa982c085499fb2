"""How far a step should have moved each element."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from truestep.bounds.compiled.leaves import raw
from truestep.bounds.compiled.nodes import condition, real
from truestep.bounds.compiled.programs import Named, Program, working_at
from truestep.bounds.expected import Floats, expect
from truestep.bounds.overriding import Unsupported
from truestep.core.subnormals import keeping_subnormals
from truestep.judge.arrays import Array
from truestep.judge.rounded_stores import expect_unstored
from truestep.judge.steps import Oracle, StepQuery
from truestep.spec.arithmetic.expression import variable
from truestep.spec.optim.compensation import change


@keeping_subnormals()
def true_changes(
    oracle: Oracle, query: StepQuery, inputs: Mapping[str, Floats], wanted: Collection[str]
) -> dict[str, Floats]:
    """For each wanted output that is an input too: the least that it can be, or else NaN."""
    traced = {x: y for x, y in oracle.trace(query, inputs)[1].items() if x in wanted}
    changes = {x: change(y, variable(x, y.shape)) for x, y in traced.items() if x in inputs}
    is_finite = np.logical_and.reduce([np.isfinite(each) for each in inputs.values()])
    expected = expect(changes, inputs, oracle.assumptions)
    return {name: np.where(is_finite, x.least_true(), np.nan) for name, x in expected.items()}


@keeping_subnormals()
def unstored_range(oracle: Oracle, query: StepQuery, inputs: Mapping[str, Array]) -> Floats:
    """Two rows: the least and the greatest new parameter before its store. NaN if unbounded."""

    def program(vectors: Mapping[str, Any]) -> Program:
        leaves = {name: raw(each) for name, each in vectors.items()}
        asked, traced = oracle.trace(query, leaves)
        allowed = expect_unstored(traced, asked.inputs, oracle.assumptions)[0]["param"].allowed
        return Program(
            [-real(allowed.low), real(allowed.high), condition(allowed.is_bounded)], True
        )

    with working_at(oracle.assumptions.storage.precision):
        fused = None
        if query.couples:
            inputs = query.in_own_shapes(inputs)
        else:
            with suppress(Unsupported):  # on names, plain arithmetic is one loop
                fused = program({name: Named(name, each.dtype) for name, each in inputs.items()})
        (less_low,), (high,), (is_bounded,) = (fused or program(inputs)).evaluate(inputs)
    alike = (each for each in inputs.values() if each.shape == inputs["param"].shape)
    is_known = is_bounded & np.logical_and.reduce([*map(np.isfinite, (*alike, high + less_low))])
    return np.where(is_known, [-less_low, high], np.nan).reshape(2, -1)
