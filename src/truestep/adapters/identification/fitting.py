"""Holds one family's dialects against what a target did."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from truestep.adapters.base import OptimizerTarget
from truestep.adapters.identification.recording import (
    PERIOD,
    Recording,
    ignored_options,
    record_probes,
    same_results,
)
from truestep.adapters.probe_options import find_space
from truestep.bounds.verdict import Expected, Floats, Tally
from truestep.core.dialects import READINGS, Dialect
from truestep.core.errors import UsageError
from truestep.core.options import Options
from truestep.core.profiles import Assumptions
from truestep.judge.arrays import floats
from truestep.judge.elements import Sample
from truestep.judge.failure import Failure, Refusal
from truestep.judge.steps import CarriedJudge, Oracle, StepQuery
from truestep.spec.optim import rule_of
from truestep.spec.optim.option_values import zero
from truestep.spec.optim.rule import Rule

Judged = tuple[Expected, Sample]


class Fitting:
    """Raises Failure, Refusal or UsageError if the target cannot be run as this family."""

    def __init__(
        self, target: OptimizerTarget, assumed: Assumptions, without: frozenset[str]
    ) -> None:
        self._target, self._oracle = target.blind(), Oracle(assumed)
        self._space = find_space(self._target, assumed.storage, without)
        self.format = assumed.storage
        self.binding, self.family = target.binding, target.binding.rule.name
        self._recordings: dict[tuple[Any, ...], list[Recording]] = {}
        self._fits: dict[str, bool] = {}
        defaults = target.binding.rule.options.defaults
        reported = (name for name, each in self._space.base.items() if each != defaults[name])
        # The options whose value is known. Each dialect has its own default for the others.
        self._known = {*self.binding.arguments, *self.binding.fixed, *reported}
        self.assumed = [name for name in defaults if name not in self._known]
        firsts = [each[0].after[0] for each in self._recorded(target.binding.rule)]
        self._is_finite = any(np.isfinite(each).any() for each in firsts)  # or no search can help
        self.ignored = ignored_options(self._target, self._space, self.format, self._space.varied)

    def repeats(self) -> bool:
        """Whether the target gives the same results when it is run on the probes again."""
        first, self._recordings = self._recorded(self.binding.rule), {}
        try:
            again = self._recorded(self.binding.rule)
        except (Failure, Refusal):
            return False
        return len(first) == len(again) and all(map(same_results, first, again))

    def fits(self, dialect: Dialect) -> bool:
        if not self._is_finite:
            return False
        defaults = rule_of(dialect).options.defaults
        key = repr((dialect.switches, [defaults[name] for name in (*self.assumed, *self.ignored)]))
        if key not in self._fits:
            self._fits[key] = any(self._conforms(*each) for each in self._readings(dialect))
        return self._fits[key]

    def distance(self, dialect: Dialect) -> float:
        """The mean over the probes of the worst error, as a share of the step and at most 1."""
        if not self._is_finite:
            return 1.0
        return min(self._distance(*each) for each in self._readings(dialect))

    def _readings(self, dialect: Dialect) -> Iterator[tuple[Rule, Options]]:
        """Each with the values that the ignored options may act as: zero, or their defaults."""
        is_x = dialect.switches.get("holds") in READINGS["holds"]
        for each in (
            (dialect.changed({"holds": x}) for x in READINGS["holds"]) if is_x else [dialect]
        ):
            rule = rule_of(each)
            yield rule, {name: zero(rule, name) for name in self.ignored}
            if any(rule.options.defaults[name] != zero(rule, name) for name in self.ignored):
                yield rule, {name: rule.options.defaults[name] for name in self.ignored}

    def _recorded(self, rule: Rule) -> list[Recording]:
        """The caller of a plain function makes its first state, so that depends on the dialect."""
        base = {**self._space.base, **{name: rule.options.defaults[name] for name in self.assumed}}
        key = tuple(each.start(base) for each in rule.buffers.values())
        if key not in self._recordings:
            starts = {
                name: base[name]
                for name in (x.initial for x in rule.buffers.values())
                if isinstance(name, str)
            }
            space = replace(self._space, base={**self._space.base, **starts})
            target = self._target.held_to(replace(self.binding.rule, buffers=rule.buffers))
            self._recordings[key] = record_probes(target, space, self.format)
        return self._recordings[key]

    def _conforms(self, rule: Rule, ignored: Options) -> bool:
        tally = Tally()
        try:
            for recording in self._recorded(rule):
                for expected, sample in self._judged(rule, ignored, recording):
                    if tally.judge("param", expected, *_new_and_old(sample)):
                        return False
        except (Failure, Refusal, UsageError):
            return False
        return tally.is_telling() and tally.undecided_share() < 1 / 4

    def _distance(self, rule: Rule, ignored: Options) -> float:
        try:
            recordings = self._recorded(rule)
            errors = [max(map(_error, self._judged(rule, ignored, each))) for each in recordings]
        except (Failure, Refusal, UsageError):
            return 1.0
        return float(np.mean(errors))

    def _judged(self, rule: Rule, ignored: Options, recording: Recording) -> Iterator[Judged]:
        judge = CarriedJudge(self._oracle, Tally(), PERIOD)
        previous: dict[int, StepQuery] = {}
        for taken in recording:
            options = rule.options.resolve(
                {x: taken.options[x] for x in self._known} | dict(ignored)
            )
            for index in range(len(taken.before)) if rule.shares_count else taken.grads:
                last = previous.get(index)
                count = last.steps_taken + 1 if last else 0
                query = previous[index] = StepQuery(rule, options, count, previous=last)
                if index in taken.grads:
                    inputs = {"param": taken.before[index], "grad": taken.grads[index]}
                    sample = Sample(
                        index, inputs["param"].shape, inputs, {"param": taken.after[index]}
                    )
                    yield judge.advance(query, sample)["param"], sample


def _new_and_old(sample: Sample) -> tuple[Floats, Floats]:
    return floats(sample.outputs["param"]).ravel(), floats(sample.inputs["param"]).ravel()


def _error(judged: Judged) -> float:
    expected, sample = judged
    got, before = _new_and_old(sample)
    true, low, high = (
        x.astype(float) for x in (expected.true.low, expected.allowed.low, expected.allowed.high)
    )
    is_outside = expected.allowed.is_bounded & ~((low <= got) & (got <= high))
    size = np.maximum(abs(true - before), abs(got - before))[expected.allowed.is_bounded].max(
        initial=0
    )
    return float(np.fmin(abs(got - true)[is_outside] / size, 1).max(initial=0))
