"""What one optimizer step should give, and two ways to hold a target to it."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from gmpy2 import mpq

from truestep.bounds.verdict import Expected, Floats, Tally, expect
from truestep.conformance.arrays import Array, floats
from truestep.conformance.elements import Sample, judge_elements
from truestep.core.options import Options
from truestep.core.profiles import Assumptions
from truestep.spec.arithmetic.enclosure import UNKNOWN, Enclosure
from truestep.spec.arithmetic.expression import Expression, constant
from truestep.spec.arithmetic.forms import between
from truestep.spec.optim.rule import Rule

Running = Mapping[str, Expression]


@dataclass(frozen=True, eq=False)
class Question:
    """One step or change of mode, as the spec is asked about it. `options` are resolved."""

    rule: Rule
    options: Options
    steps_taken: int
    inputs: Mapping[str, Any] = field(default_factory=dict)
    # What the rule's running numbers follow from: the step before, or their very values.
    previous: "Question | Running | None" = None
    mode: str | None = None
    # The running numbers after this step, under each standard that has asked.
    after: dict["Standard", Running] = field(default_factory=dict, init=False)


@dataclass(frozen=True)
class Standard:
    """What a target is held to. `vary` turns the rule into a known variant of it."""

    assumptions: Assumptions
    vary: Callable[[Question], Question] = lambda question: question

    def _running(self, previous: Question | Running | None) -> Running | None:
        """A target may hide them, so they are carried: each as its truth and its bound."""
        if not isinstance(previous, Question):
            return previous
        if self not in previous.after:
            asked, before = self.vary(previous), self._running(previous.previous)
            traced = asked.rule.trace_running(asked.options, asked.steps_taken, before)
            expected = expect(traced, {}, self.assumptions)
            previous.after[self] = {name: _carried(name, x) for name, x in expected.items()}
        return previous.after[self]

    def expect(self, question: Question, inputs: Mapping[str, Any]) -> dict[str, Expected]:
        """`inputs` are flat, and hold "param", "grad" and each buffer past its initial state."""
        asked = self.vary(replace(question, inputs=inputs))
        running = self._running(asked.previous) if asked.rule.running else None
        traced = asked.rule.trace(
            inputs["grad"].shape,
            asked.options,
            asked.steps_taken,
            asked.inputs,
            running,
            asked.mode,
        )
        # Code may multiply an input by a zero option where the spec leaves the term out.
        known = (
            x.allowed.sure if isinstance(x, Expected) else np.isfinite(x) for x in inputs.values()
        )
        is_finite = np.logical_and.reduce(list(known))
        expected = expect(traced, asked.inputs, self.assumptions)
        return {name: each.provided(is_finite) for name, each in expected.items()}


def _carried(name: str, number: Expected) -> Expression:
    true, allowed = (Enclosure(x.low[()], x.high[()]) for x in (number.true, number.allowed))
    return between(
        constant(true, name), constant(allowed if number.allowed.sure else UNKNOWN, name)
    )


Observed = Sequence[tuple[Question, Sample]]


@dataclass
class VisibleJudge:
    """Judges parameters and state from the target's own previous state."""

    standard: Standard
    tally: Tally
    period: int

    def judge(self, observed: Observed) -> None:
        batches = defaultdict(list)
        for question, sample in observed:
            batches[question, tuple(sample.inputs)].append((question, sample))
        for batch in batches.values():
            self._judge_batch(batch[0][0], [sample for _, sample in batch])

    def _judge_batch(self, question: Question, samples: Sequence[Sample]) -> None:
        buffers = question.rule.buffers.items()
        initial = {name: mpq(each.start(question.options) or 0) for name, each in buffers}

        def expectation(inputs: Mapping[str, Floats]) -> Mapping[str, Expected]:
            return self.standard.expect(question, inputs)

        judge_elements(samples, expectation, self.tally, self.period, initial)

    def forget_params(self) -> None:
        """Nothing is carried from step to step."""


@dataclass
class CarriedJudge:
    """Judges parameters alone, with the bound carried from a fresh start through hidden state.

    The parameter's bound is carried too, since the state may hold a more exact copy of it.
    """

    standard: Standard
    tally: Tally
    period: int
    carried: dict[int, dict[str, Expected]] = field(default_factory=dict)
    _asked: dict[int, Question] = field(default_factory=dict)

    def judge(self, observed: Observed) -> None:
        for question, sample in observed:
            self._judge_one(question, sample)

    def advance(self, question: Question, sample: Sample) -> dict[str, Expected]:
        """The next step's bounds on one period of the tensor."""
        if question.previous is None and question.rule.running:
            question = replace(question, previous=self._asked.get(sample.tensor))
        self._asked[sample.tensor] = question
        seen = {name: self._pattern(sample.inputs[name]) for name in ("param", "grad")}
        expected = self.standard.expect(question, seen | self.carried.get(sample.tensor, {}))
        self.carried[sample.tensor] = dict(expected)
        return expected

    def _judge_one(self, question: Question, sample: Sample) -> None:
        expected = self.advance(question, sample)["param"]
        size = sample.inputs["param"].size
        place = np.resize(np.arange(self.period, dtype=np.uint8), size).reshape(sample.shape)
        placed = replace(sample, inputs={**sample.inputs, "": place})

        def expectation(inputs: Mapping[str, Floats]) -> Mapping[str, Expected]:
            return {"param": expected.take(inputs[""].astype(int))}

        judge_elements([placed], expectation, self.tally, self.period, {})

    def _pattern(self, array: Array) -> Floats:
        return floats(array.flat[: self.period])

    def forget_params(self) -> None:
        for each in self.carried.values():
            each.pop("param", None)
