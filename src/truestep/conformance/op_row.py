"""A row for an op or its VJP."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from truestep.bounds.verdict import Tally
from truestep.conformance.arrays import same_values
from truestep.conformance.failure import Failure, Refusal
from truestep.conformance.findings import counterexample_of, expectation_comment
from truestep.conformance.inputs.cases import OpCase
from truestep.conformance.inputs.layouts import Placed, place
from truestep.conformance.inputs.op_edge_cases import op_cases
from truestep.conformance.inputs.op_strategies import generated_op_cases
from truestep.conformance.inputs.op_values import PERIOD, PROBES, op_values
from truestep.conformance.inputs.shrinking import simpler_op_cases
from truestep.conformance.inputs.space import fit_layouts
from truestep.conformance.long_sums import long_sum_hazards
from truestep.conformance.long_sums.probe import PROBE_CASES
from truestep.conformance.op_judge import OpCall, accuracy_hazards, judge_op
from truestep.conformance.results import Counterexample, Result
from truestep.conformance.row import Row, Setup
from truestep.conformance.step_judge import Standard
from truestep.conformance.targets.base import OpTarget
from truestep.conformance.watching import playing

# The largest case in which accuracy is probed, which takes a second bound.
_PROBED_WORK = 1024


class OpRow(Row[OpCase]):
    def __init__(self, target: OpTarget, is_vjp: bool, setup: Setup) -> None:
        super().__init__(setup)
        self._target, self._op, self._is_vjp = target, target.op, is_vjp
        self._notes += target.notes
        self._last: tuple[OpCase, OpCall] | None = None
        every = list(op_cases(self._op, is_vjp))
        self._fixed = list(self._fitted(every))
        if not self._fixed:
            raise Refusal("no case fits what the target takes")
        if dropped := len(every) - len(self._fixed):
            self._notes.append(f"{dropped} of {len(every)} fixed cases do not fit the target")

    def run(self) -> Result:
        result = super().run()
        if result.verdict == "fail" or not self._setup.has_time():
            return result
        return replace(result, hazards=sorted({*result.hazards, *self._probe_long_sums()}))

    def _probe_long_sums(self) -> list[str]:
        """A target that does not take so large a call is not probed."""
        wanted = PROBE_CASES.get((self._op.name, self._is_vjp))
        if wanted is None or (case := next(self._fitted([wanted]), None)) is None:
            return []
        call, inputs, cotangent = self._prepare(case)
        try:
            with playing(case):
                results = self._target.call(inputs, cotangent, case.attributes)
            return long_sum_hazards(call, results, self._setup.assumptions)
        except (Failure, Refusal):
            return []

    def _fixed_cases(self) -> Iterable[OpCase]:
        return self._fixed

    def _generated_cases(self) -> Iterable[OpCase]:
        return self._fitted(generated_op_cases(self._op, self._setup.seed))

    def _fitted(self, cases: Iterable[OpCase]) -> Iterator[OpCase]:
        features = self._target.features - self._setup.without
        for case in filter(None, map(self._target.fit, cases)):
            yield replace(case, layouts=fit_layouts(case.layouts, features), seed=self._setup.seed)

    def _call(self, case: OpCase) -> OpCall:
        """Cases that differ only in layout come together, and share one call and its bounds."""
        plain = replace(case, layouts=())
        if self._last is None or self._last[0] != plain:
            inputs, cotangent = op_values(self._op, case, self._format)
            given = self._target.fit_values(inputs)
            call = OpCall(self._op, given, case.attributes, cotangent if self._is_vjp else None)
            self._last = plain, call
        return self._last[1]

    def _prepare(self, case: OpCase) -> tuple[OpCall, list[Placed | None], Placed | None]:
        """The call as the judge sees it, and the copies of its arrays that the target gets."""
        call = self._call(case)
        *inputs, cotangent = (
            None if each is None else place(each, case.layout(position))
            for position, each in enumerate([*call.inputs, call.cotangent])
        )
        return call, inputs, cotangent

    def _play(self, case: OpCase, standard: Standard, tally: Tally) -> None:
        call, inputs, cotangent = self._prepare(case)
        results = self._target.call(inputs, cotangent, case.attributes)
        judge_op(call, results, standard.assumptions, tally, PERIOD)
        given = filter(None, (*inputs, cotangent))
        for (name, values), placed in zip(call.arrays.items(), given, strict=True):
            if not placed.is_intact():
                raise Failure("stray", f"the call wrote outside {name}")
            if not same_values(placed.array, values):
                self._hazards.add(f"the call overwrites {name}")
        is_probe = case.values in PROBES and standard is self._standard
        if is_probe and self._op.work(case.shapes, case.attributes) <= _PROBED_WORK:
            self._hazards.update(accuracy_hazards(call, results, standard.assumptions))

    def _simpler(self, case: OpCase) -> Iterable[OpCase]:
        return self._fitted(simpler_op_cases(case, self._op))

    def _counterexample(self, case: OpCase, failure: Failure, first: OpCase) -> Counterexample:
        call, inputs, cotangent = self._prepare(case)
        lines = self._target.source(inputs, cotangent, case.attributes)
        if failure.kind != "raised":
            comment = expectation_comment(failure, self._format)
            lines.append(f"print({_shown(failure, call)})  # {comment}")
        causes = self._target.causes if failure.violation else ()
        is_unexplained = failure.violation and not causes
        layouts = zip(call.arrays, filter(None, (*inputs, cotangent)), strict=True)
        return counterexample_of(
            replace(failure, tensor=None),
            self._format,
            [each for each in case.shapes if each is not None],
            options=[case.attributes],
            conditions=[f"{x.layout} {name}" for name, x in layouts if x.layout != "contiguous"],
            causes=causes,
            looser_profile=self._looser_profile(case) if is_unexplained else None,
            reproduction="\n".join(lines),
        )

    def _fields(self, has_failed: bool) -> dict[str, Any]:
        return {"subject": self._op.name, "variant": "vjp" if self._is_vjp else "forward"}


def _shown(failure: Failure, call: OpCall) -> str:
    """Source text for the value at fault, or for all results if no one value is."""
    if failure.violation is None:
        return "results"
    elements = failure.summed or [(failure.violation.output, failure.violation.index)]
    return " + ".join(
        f"results[{call.result_names.index(name)}]{list(index) or ''}.item()"
        for name, index in elements
    )
