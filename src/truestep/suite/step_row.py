"""A row for an update rule."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

from truestep.adapters.base import OptimizerTarget
from truestep.adapters.identification.fitting import ignored_options
from truestep.adapters.identification.search import identified_cause
from truestep.adapters.inputs import edge_cases
from truestep.adapters.inputs.cases import StepCase
from truestep.adapters.numpy.optimizers import FunctionTarget
from truestep.adapters.probe_options import describe_space, find_space, find_window
from truestep.adapters.state_mapping import probe
from truestep.bounds.verdict import Tally
from truestep.core.formats import FLOAT32, HARDWARE_FORMATS, Format
from truestep.judge.causes import fitting_variants
from truestep.judge.encoded import CODES, UNJUDGED_CODES
from truestep.judge.failure import Failure, Refusal, excuse_mix
from truestep.judge.results import LATE_STATE, Counterexample, Result, counterexample_of
from truestep.judge.sparse import is_sparse
from truestep.judge.steps import Oracle
from truestep.spec.optim.compensation import compensated
from truestep.spec.optim.rule import RANKED_SHAPES, Rule
from truestep.suite.hazards import Hazards
from truestep.suite.history import History
from truestep.suite.inputs.quantised_cases import quantised_cases, shorter_periods
from truestep.suite.inputs.shrinking import simpler_step_cases
from truestep.suite.inputs.strategies import generated_step_cases
from truestep.suite.row import Row, Setup


class StepRow(Row[StepCase]):
    def __init__(self, target: OptimizerTarget, setup: Setup) -> None:
        super().__init__(setup)
        self._given = target
        rounding, rule = setup.assumptions.parameter_rounding, target.binding.rule
        target = target.held_to(compensated(rule)) if rounding == "kahan" else target
        without = setup.without
        # A compensation belongs to 16-bit tensors alone, so one rule cannot serve such a mix.
        if setup.assumptions.rounding == "kahan" or self._format not in HARDWARE_FORMATS:
            without |= {"mixed-dtypes"}
        space = find_window(target, find_space(target, self._format, without), self._format)
        found = probe(target, space, self._oracle, without)
        self._codes = found.quantisation
        if self._codes and self._codes.problem and not self._codes.most_plain:
            raise Refusal(self._codes.reason)
        self._target, self._space, self._mapping = found.target, found.space, found.mapping
        self._rule, self._extra_cases = target.binding.rule, list(found.extra_cases)
        self._caveats = list(found.caveats)  # notes on what a pass leaves out
        self._notes += filter(None, [target.binding.advice, *target.notes, *found.notes])
        if not rule.is_elementwise:
            self._extra_cases += edge_cases.matrix_cases(rule)
        name, may_vary = target.binding.window_argument, "accumulation" not in without
        if name and may_vary and space.window == 1 and "accumulation" not in space.features:
            self._caveats.append(f"no accumulation was seen with {name}, so none was judged")
        if missing := [str(x) for x in range(len(RANKED_SHAPES)) if x not in rule.ranks]:
            self._notes.append(f"the rule is not defined for a rank of {', '.join(missing)}")
        if setup.huge:
            self._extra_cases.append(edge_cases.huge_case(self._rule))
        if rounding != "nearest":
            # A decay that is applied apart from the step may miss the compensation.
            steps = partial(edge_cases.small_steps, self._rule, self._format, rounding)
            self._extra_cases += map(steps, (0.0, 1.0))
        elif isinstance(target, FunctionTarget):
            self._choose_reading()

    def run(self) -> Result:
        """A pass on small or dense tensors says nothing of quantised state or a sparse gradient."""
        result = super().run()
        if result.verdict == "pass" and is_sparse(self._rule) and not self._target.shows_state:
            reason = "its state was not found, so every gradient stored all of its elements"
            return replace(result, verdict="undecided", reason=reason)
        if not self._codes or result.verdict == "fail":
            return result
        if self._codes.problem:
            raise Refusal(self._codes.reason)
        if "encodings" not in self._space.features:
            return replace(result, notes=[*result.notes, UNJUDGED_CODES])
        if result.verdict == "pass" and not any(x.endswith(CODES) for x in result.resolution):
            return replace(result, verdict="undecided", reason="no case had quantised state")
        return result

    def _choose_reading(self) -> None:
        """One algorithm may keep a buffer with either sign, or be handed x or y."""
        own, trial = self._rule, self._space.fit(edge_cases.plain_case(self._rule))
        for switch, other in own.readings():
            if not self._passes([trial]):
                self._hold_to(other)
                if self._passes([trial]):
                    self._notes.append(other.meaning(switch))
                else:
                    self._hold_to(own)

    def _hold_to(self, rule: Rule) -> None:
        self._rule, self._target = rule, self._target.held_to(rule)
        self._space = replace(self._space, rule=rule)

    def _fixed_cases(self) -> Iterable[StepCase]:
        cases = list(edge_cases.step_cases(self._rule))
        if self._codes and not self._codes.problem:
            cases += quantised_cases(self._rule, cases, self._codes)
        if "mixed-dtypes" in self._space.features:
            cases += edge_cases.mixed_cases(self._rule, self._format)
        if "accumulation" in self._space.features:
            cases += edge_cases.window_cases(self._rule)
        return self._fitted(cases)

    def _costly_cases(self) -> Iterable[StepCase]:
        return self._fitted(self._extra_cases)

    def _is_huge(self, case: StepCase) -> bool:
        return any(each.shape == (edge_cases.HUGE,) for each in case.tensors)

    def _generated_cases(self) -> Iterable[StepCase]:
        cases = generated_step_cases(self._rule, self._setup.seed)
        return self._fitted(cases[: self._target.most_generated])

    def _fitted(self, cases: Iterable[StepCase]) -> Iterator[StepCase]:
        return (replace(self._space.fit(each), seed=self._setup.seed) for each in cases)

    def _play(self, case: StepCase, oracle: Oracle, tally: Tally) -> None:
        codes, largest = self._codes, max(math.prod(each.shape) for each in case.tensors)
        if codes and codes.problem and largest > codes.most_plain:
            raise Refusal(codes.reason)
        try:
            self._history(case, oracle, tally)
        except Failure as failure:
            filled = [replace(x, shape=tuple(n or 1 for n in x.shape)) for x in case.tensors]
            is_undefined = not self._rule.is_elementwise and filled != [*case.tensors]
            if failure.kind == "raised" and is_undefined:  # an empty tensor has no mean
                self._play(replace(case, tensors=tuple(filled)), oracle, tally)
                self._hazards.add("it raises on an empty tensor")
                return
            if other := next((each.dtype for each in case.tensors if each.dtype), None):
                alone = replace(case, tensors=tuple(replace(x, dtype=other) for x in case.tensors))
                excuse_mix(failure, other, partial(self._history, alone, oracle, Tally()))
            raise

    def _history(self, case: StepCase, oracle: Oracle, tally: Tally) -> None:
        History(self._target_for(case), self._space, oracle, tally, self._hazards).play(case)

    def _target_for(self, case: StepCase) -> OptimizerTarget:
        is_own = case.window == self._space.window
        return self._target if is_own else self._target.accumulating(case.window) or self._target

    def _simpler(self, case: StepCase) -> Iterable[StepCase]:
        if case not in self._costly_cases():
            yield from shorter_periods(case) if self._codes else ()
            yield from simpler_step_cases(case, self._space)

    def _counterexample(self, case: StepCase, failure: Failure, first: StepCase) -> Counterexample:
        fields: dict[str, Any] = {}
        # Every variant fits a case that failed only by chance.
        if (
            failure.kind == "value"
            and case not in self._costly_cases()
            and not self._passes([case])
        ):
            fields["causes"] = self._identified(case) or self._variants((case, first))
            if not fields["causes"]:
                fields["looser_profile"] = self._looser_profile(case) or self._compensation()
            if not any(fields.values()):
                fields["causes"] = list(self._symptoms(case, failure))
        return counterexample_of(
            failure,
            case.tensors[failure.tensor or 0].format(self._format),
            [each.shape for each in case.tensors],
            options=case.groups,
            step=failure.calls or None,
            conditions=list(_conditions(case, self._format)),
            reproduction=failure.reproduce and failure.reproduce(),
            **fields,
        )

    def _row_under(self, rule: Rule, setup: Setup) -> "StepRow | None":
        try:
            return StepRow(self._given.held_to(rule), setup)
        except (Failure, Refusal):  # which says nothing of the row that has failed
            return None

    def _identified(self, case: StepCase) -> list[str]:
        if case.window > 1:  # the probes of `identify` take each call for a step
            return []
        row_of = cache(partial(self._row_under, setup=self._setup))

        def passes(rule: Rule) -> bool:
            return (row := row_of(rule)) is not None and row._passes(row._fixed_cases())

        def explains(rule: Rule) -> bool:
            return (row := row_of(rule)) is not None and row._passes(row._fitted([case]))

        assumed, without = self._setup.assumptions, self._setup.without
        return identified_cause(self._given, assumed, without, passes, explains)

    def _variants(self, cases: Sequence[StepCase]) -> list[str]:
        def fits(oracle: Oracle) -> bool:
            return self._conforms(cases, oracle) and self._passes(self._fixed_cases(), oracle)

        def ignores(name: str) -> bool:
            with suppress(Failure):
                return bool(ignored_options(self._target, self._space, self._format, [name]))
            return False

        return fitting_variants(self._rule, self._setup.assumptions, fits, ignores)

    def _compensation(self) -> str | None:
        """The profile for Kahan's summation, if that is what the hidden state holds."""
        assumed = self._setup.assumptions
        if (
            self._target.shows_state
            or self._format.contains(FLOAT32)
            or assumed.rounding != "nearest"
        ):
            return None
        setup = replace(self._setup, assumptions=assumed.changed(setting := "rounding=kahan"))
        row = self._row_under(self._rule, setup)
        return setting if row and row._passes([*row._fixed_cases(), *row._costly_cases()]) else None

    def _symptoms(self, case: StepCase, failure: Failure) -> Iterator[str]:
        """Causes that the form of a shrunk case points to, each put to a test."""
        assert failure.violation
        if failure.violation.got == failure.inputs.get(failure.violation.output):
            yield "this element is not updated"
        elif any(each.absent for each in case.steps) and self._rule.uses_step(case.groups[0]):
            row = self._row_under(replace(self._rule, shares_count=True), self._setup)
            if row and row._passes([*row._fitted([case]), *row._fixed_cases()]):
                rest = "--without absent-gradients checks the rest"
                yield f"one step count serves all tensors ({rest})"
        elif any(each.reload for each in case.steps):
            steps = tuple(replace(each, reload=False) for each in case.steps)
            if self._conforms([replace(case, steps=steps)], self._oracle):
                yield "options or state are lost on load"

    def _fields(self, has_failed: bool) -> dict[str, Any]:
        if not has_failed:
            self._notes += self._caveats
            self._hazards |= Hazards(self._target, self._space, self._format).find()
        return {
            "subject": self._rule.name,
            "dialect": self._given.binding.rule.dialect,
            "variant": self._target.variant,
            "options": describe_space(self._space, self._target.binding),
            "state_mapping": self._mapping,
        }


def _conditions(case: StepCase, format: Format) -> Iterator[str]:
    """What is left in a shrunk case beside options and values."""
    for position, role in enumerate(("parameter", "gradient", "state")):
        layouts = {each.layouts[position] for each in case.tensors} - {"contiguous"}
        yield from (f"{layout} {role}" for layout in sorted(layouts))
    if case.start:
        yield f"{LATE_STATE} {case.start}"
    if any(each.dtype for each in case.tensors):
        yield f"mixed dtypes ({', '.join(each.format(format).name for each in case.tensors)})"
    if case.window > 1:
        yield f"accumulation over {case.window} calls"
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
