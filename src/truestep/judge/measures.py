"""How far a step should have moved each element."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from truestep.bounds.compiled.leaves import raw
from truestep.bounds.compiled.nodes import condition, real
from truestep.bounds.compiled.programs import Named, Program, working_at
from truestep.bounds.compiled.walks import true_values
from truestep.bounds.interval import points
from truestep.bounds.overriding import Unsupported
from truestep.bounds.verdict import Floats
from truestep.core.formats import FLOAT64
from truestep.core.subnormals import keeping_subnormals
from truestep.judge.arrays import Array
from truestep.judge.rounded_stores import expect_unstored
from truestep.judge.steps import Oracle, StepQuery


@keeping_subnormals()
def true_changes(
    oracle: Oracle, query: StepQuery, inputs: Mapping[str, Floats]
) -> dict[str, Floats]:
    """For each output that is an input too, worked out in pairs of doubles. NaN if undefined."""
    with working_at(FLOAT64.precision):
        old = {name: points(raw(each)).low for name, each in inputs.items()}
        traced = {name: x for name, x in oracle.trace(query, old)[1].items() if name in old}
        new = true_values(list(traced.values()), old)
        changes = [after - old[name] for name, after in zip(traced, new, strict=True)]
        ends = Program([*changes, *(-each for each in changes)], brief=True).evaluate()
        is_finite = np.logical_and.reduce([np.isfinite(each) for each in inputs.values()])
        return {
            name: np.where(is_finite & np.isfinite(up + down), up / 2 - down / 2, np.nan)
            for name, (up,), (down,) in zip(traced, ends, ends[len(traced) :], strict=False)
        }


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
        if not query.reduces:
            with suppress(Unsupported):  # on names, plain arithmetic is one loop
                fused = program({name: Named(name, each.dtype) for name, each in inputs.items()})
        (less_low,), (high,), (is_bounded,) = (fused or program(inputs)).evaluate(inputs)
    is_finite = np.logical_and.reduce([np.isfinite(each) for each in inputs.values()])
    return np.where(
        is_bounded & is_finite & np.isfinite(high + less_low), [-less_low, high], np.nan
    )
