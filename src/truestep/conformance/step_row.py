"""A row for an update rule."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from truestep.bounds.verdict import Tally
from truestep.conformance.causes import fitting_variants
from truestep.conformance.failure import Failure
from truestep.conformance.findings import counterexample_of
from truestep.conformance.hazards import Hazards
from truestep.conformance.history import History
from truestep.conformance.inputs import edge_cases
from truestep.conformance.inputs.cases import StepCase
from truestep.conformance.inputs.shrinking import simpler_step_cases
from truestep.conformance.inputs.strategies import generated_step_cases
from truestep.conformance.offer import describe_space, find_space
from truestep.conformance.reproduction import reproduce
from truestep.conformance.results import Counterexample
from truestep.conformance.row import Row, Setup
from truestep.conformance.step_judge import Standard
from truestep.conformance.targets.base import OptimizerTarget
from truestep.core.formats import FLOAT32


class StepRow(Row[StepCase]):
    def __init__(self, target: OptimizerTarget, setup: Setup) -> None:
        super().__init__(setup)
        self._target, self._rule = target, target.binding.rule
        self._space = find_space(target, self._format, setup.without)
        self._mapping: dict[str, str] | None = None
        self._extra_cases: list[StepCase] = []
        self._caveats: list[str] = []  # notes on what a pass leaves out
        self._notes += filter(None, [target.binding.advice])
        if not target.shows_state:
            self._probe()
        if setup.huge:
            self._extra_cases.append(edge_cases.huge_case(self._rule))

    def _probe(self) -> None:
        from truestep.conformance.state_mapping import Unconfirmed, follows_its_params, map_state
        from truestep.conformance.targets.torch_optimizer import TorchTarget

        target = self._target
        assert isinstance(target, TorchTarget)
        try:
            found = map_state(target, self._space, self._standard)
        except Unconfirmed as why:
            self._notes.append(f"no state mapping ({why}): judged from fresh, on parameters alone")
            if not self._format.contains(FLOAT32):
                self._caveats.append("late steps were not exercised: the carried bound is too wide")
            elif "late-states" not in self._setup.without:
                rezero = follows_its_params(target, self._space, self._format)
                self._extra_cases.append(edge_cases.long_run(self._rule, rezero))
                if not rezero:
                    self._caveats.append("it remembers its parameters, so late bounds are wide")
        else:
            self._target, self._mapping = replace(target, state_map=found), found.describe()
            features = self._target.features - self._setup.without
            self._space = replace(self._space, features=features)

    def _fixed_cases(self) -> Iterable[StepCase]:
        return self._fitted(edge_cases.step_cases(self._rule))

    def _costly_cases(self) -> Iterable[StepCase]:
        return self._fitted(self._extra_cases)

    def _generated_cases(self) -> Iterable[StepCase]:
        return self._fitted(generated_step_cases(self._rule, self._setup.seed))

    def _fitted(self, cases: Iterable[StepCase]) -> Iterator[StepCase]:
        return (replace(self._space.fit(each), seed=self._setup.seed) for each in cases)

    def _play(self, case: StepCase, standard: Standard, tally: Tally) -> None:
        History(self._target, self._space, standard, tally, self._hazards).play(case)

    def _simpler(self, case: StepCase) -> Iterable[StepCase]:
        return () if case in self._costly_cases() else simpler_step_cases(case, self._space)

    def _counterexample(self, case: StepCase, failure: Failure, first: StepCase) -> Counterexample:
        fields: dict[str, Any] = {}
        if failure.violation and case not in self._costly_cases():
            fields["causes"] = self._variants((case, first))
            if not fields["causes"]:
                fields["looser_profile"] = self._looser_profile(case)
            if not any(fields.values()):
                symptoms = list(_symptoms(case, failure, self._rule.uses_step(case.groups[0])))
                partly = (f"{each} (and more is wrong)" for each in self._variants([case]))
                fields["causes"] = symptoms or list(partly)
        script = self._target.script(self._space)
        return counterexample_of(
            failure,
            self._format,
            [each.shape for each in case.tensors],
            options=case.groups,
            step=failure.calls or None,
            conditions=list(_conditions(case)),
            reproduction=reproduce(script, case, self._rule, self._format, failure),
            **fields,
        )

    def _variants(self, cases: Sequence[StepCase]) -> list[str]:
        assumptions = self._setup.assumptions
        return fitting_variants(self._rule, assumptions, lambda x: self._conforms(cases, x))

    def _fields(self, has_failed: bool) -> dict[str, Any]:
        if not has_failed:
            self._notes += self._caveats
            self._hazards |= Hazards(self._target, self._space, self._format).find()
        return {
            "subject": self._rule.name,
            "dialect": self._rule.dialect,
            "variant": self._target.variant,
            "options": describe_space(self._space, self._target.binding),
            "state_mapping": self._mapping,
        }


def _conditions(case: StepCase) -> Iterator[str]:
    """What is left in a shrunk case beside options and values."""
    for position, role in enumerate(("parameter", "gradient", "state")):
        layouts = {each.layouts[position] for each in case.tensors} - {"contiguous"}
        yield from (f"{layout} {role}" for layout in sorted(layouts))
    if case.start:
        yield f"a state set to step {case.start}"
    if len(case.groups) > 1:
        yield "two groups"
    if any(each.absent for each in case.steps):
        yield "an absent gradient"
    if any(each.rate is not None for each in case.steps):
        yield "a change of rate"
    if any(each.evaluate for each in case.steps):
        yield "eval() and train()"
    if any(each.reload for each in case.steps):
        yield "a save and load"


def _symptoms(case: StepCase, failure: Failure, uses_step: bool) -> Iterator[str]:
    """Causes that the form of a shrunk case points to."""
    assert failure.violation
    if failure.violation.got == failure.inputs.get(failure.violation.output):
        yield "this element is not updated"
    elif any(each.absent for each in case.steps) and uses_step:
        yield "one step count serves all tensors (--without absent-gradients checks the rest)"
    elif any(each.reload for each in case.steps):
        yield "options or state are lost on load"
