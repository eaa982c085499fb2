"""A row for an op or its VJP."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from truestep.bounds.verdict import Tally
from truestep.conformance.arrays import same_values
from truestep.conformance.failure import Failure
from truestep.conformance.findings import counterexample_of, element_source, expectation_comment
from truestep.conformance.inputs import edge_cases
from truestep.conformance.inputs.cases import OpCase
from truestep.conformance.inputs.layouts import Placed, place
from truestep.conformance.inputs.op_values import PERIOD, op_values
from truestep.conformance.inputs.shrinking import simpler_op_cases
from truestep.conformance.inputs.space import fit_layouts
from truestep.conformance.inputs.strategies import generated_op_cases
from truestep.conformance.op_judge import OpCall, judge_op
from truestep.conformance.results import Counterexample
from truestep.conformance.row import Row, Setup
from truestep.conformance.step_judge import Standard
from truestep.conformance.targets.base import OpTarget


class OpRow(Row[OpCase]):
    def __init__(self, target: OpTarget, is_vjp: bool, setup: Setup) -> None:
        super().__init__(setup)
        self._target, self._op, self._is_vjp = target, target.op, is_vjp

    def _fixed_cases(self) -> Iterable[OpCase]:
        return self._fitted(edge_cases.op_cases(self._op, self._is_vjp))

    def _generated_cases(self) -> Iterable[OpCase]:
        return self._fitted(generated_op_cases(self._op, self._setup.seed))

    def _fitted(self, cases: Iterable[OpCase]) -> Iterator[OpCase]:
        features = self._target.features - self._setup.without
        for case in cases:
            yield replace(case, layouts=fit_layouts(case.layouts, features), seed=self._setup.seed)

    def _prepare(self, case: OpCase) -> tuple[OpCall, list[Placed], Placed | None]:
        """The call as the judge sees it, and the copies of its arrays that the target gets."""
        *inputs, cotangent = arrays = op_values(self._op, case, self._format)
        placed = [place(*pair) for pair in zip(arrays, case.layouts, strict=False)]
        call = OpCall(self._op, inputs, case.attributes, cotangent if self._is_vjp else None)
        return call, placed[:-1], placed[-1] if self._is_vjp else None

    def _play(self, case: OpCase, standard: Standard, tally: Tally) -> None:
        call, inputs, cotangent = self._prepare(case)
        results = self._target.call(inputs, cotangent, case.attributes)
        judge_op(call, results, standard.assumptions, tally, PERIOD)
        for (name, values), placed in zip(call.arrays.items(), (*inputs, cotangent), strict=False):
            assert placed is not None
            if not placed.is_intact():
                raise Failure("stray", f"the call wrote outside {name}")
            if not same_values(placed.array, values):
                self._hazards.add(f"the call overwrites {name}")

    def _simpler(self, case: OpCase) -> Iterable[OpCase]:
        return simpler_op_cases(case, self._op)

    def _counterexample(self, case: OpCase, failure: Failure, first: OpCase) -> Counterexample:
        call, inputs, cotangent = self._prepare(case)
        lines = self._target.source(inputs, cotangent, case.attributes)
        if failure.kind != "raised":
            found = failure.violation
            shown = f"results[{list(call.trace()).index(found.output)}]" if found else "results"
            comment = expectation_comment(failure, self._format)
            lines.append(f"print({element_source(shown, failure)})  # {comment}")
        layouts = zip(call.arrays, case.layouts, strict=False)
        return counterexample_of(
            replace(failure, tensor=None),
            self._format,
            case.shapes,
            options=[case.attributes],
            conditions=[f"{layout} {name}" for name, layout in layouts if layout != "contiguous"],
            looser_profile=self._looser_profile(case) if failure.violation else None,
            reproduction="\n".join(lines),
        )

    def _fields(self, has_failed: bool) -> dict[str, Any]:
        return {"subject": self._op.name, "variant": "vjp" if self._is_vjp else "forward"}
