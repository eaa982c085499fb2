"""One tensor's step, as it was seen in a real run or given to `check_step`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from truestep.bounds.verdict import Evidence, Tally, Violation
from truestep.core.options import Options, as_floats
from truestep.core.profiles import Assumptions
from truestep.core.shapes import Shape
from truestep.judge.arrays import Array, bits, floats
from truestep.judge.causes import (
    Judge,
    conforming,
    conforms,
    fitting_variants,
    looser_profile,
    tally_under,
    without_refuted,
)
from truestep.judge.elements import Sample
from truestep.judge.encoded import Encoded
from truestep.judge.engines import FAR_OUTSIDE
from truestep.judge.failure import Failure, require_form, require_real
from truestep.judge.results import (
    Counterexample,
    Report,
    Result,
    counterexample_of,
    environment,
    result_of,
)
from truestep.judge.rounded_stores import NEW_PARAM
from truestep.judge.step_noise import distance, has_narrow_parts
from truestep.judge.steps import Oracle, StepQuery
from truestep.judge.stored_steps import StoredJudge, StoredSample
from truestep.spec.optim.rule import Rule

# A float32 count sticks here, which is a hazard and no fault.
STICKING_COUNT = 2**24
_WINDOW = 64  # elements
_LEAST_NEIGHBOURS = 7
_NEIGHBOURS = 256  # of a failing element, on which the known faults are tried


@dataclass(frozen=True)
class Moment:
    """Arrays under the rule's names, and "step" and the running numbers where they show."""

    arrays: Mapping[str, Array]
    numbers: Mapping[str, Fraction]
    encoded: Mapping[str, Encoded] = field(default_factory=dict)  # what `arrays` has decoded

    def take(self, indices: Any) -> "Moment":
        arrays = {name: each[indices] for name, each in self.arrays.items()}
        return Moment(arrays, self.numbers, {k: x.take(indices) for k, x in self.encoded.items()})

    def with_decoded(self) -> "Moment":
        with np.errstate(all="ignore"):
            decoded = {name: each.values() for name, each in self.encoded.items()}
        return replace(self, arrays={**self.arrays, **decoded})


@dataclass(frozen=True)
class RecordedStep:
    """`options` are resolved. With no "grad" in `before`, nothing should have changed."""

    rule: Rule
    assumptions: Assumptions
    options: Options
    before: Moment
    after: Moment
    whole: Shape | None = None  # the parameter's shape, where the arrays are flat or a sample
    stored_numbers: tuple[str, ...] = ()  # running numbers that are held in the parameter's format

    @property
    def is_idle(self) -> bool:
        return "grad" not in self.before.arrays

    @property
    def shape(self) -> Shape:
        return tuple(self.before.arrays["param"].shape)

    @property
    def param_shape(self) -> Shape:
        return self.shape if self.whole is None else self.whole

    @property
    def couples(self) -> bool:
        return self.rule.couples(self.param_shape, self.options, self.steps_taken)

    @property
    def size(self) -> int:
        return self.before.arrays["param"].size

    @property
    def steps_taken(self) -> int:
        return int(self.before.numbers.get("step", 0))

    def shape_of(self, name: str) -> Shape:
        """That of an array in the real tensors."""
        return self.rule.buffer_shapes(self.param_shape).get(name, self.param_shape)

    def held_shape(self, name: str) -> Shape:
        """That of an array here."""
        if (own := self.shape_of(name)) == self.param_shape:
            return self.shape
        return own if self.whole is None else (math.prod(own),)

    def take(self, indices: Any) -> "RecordedStep":
        before, after = self.before.take(indices), self.after.take(indices)
        return replace(self, before=before, after=after, whole=self.param_shape)

    def window(self, at: int) -> slice:
        """The least part of flat arrays that shows a fault at this element.

        It is aligned, so that each element keeps its lane of a vector. A block's scale may have
        come from any other block, so quantised state is kept whole.
        """
        if self.couples or self.after.encoded:
            return slice(0, self.size)
        return slice(start := at // _WINDOW * _WINDOW, start + _WINDOW)

    def query(self) -> StepQuery:
        running = self.rule.running_numbers(self.before.numbers)
        query = StepQuery(self.rule, self.options, self.steps_taken, previous=running)
        return query.about(self.param_shape)

    def sample(self, tensor: int) -> Sample:
        inputs = dict(self.before.arrays)
        if self.assumptions.parameter_rounding == "kahan":
            inputs[NEW_PARAM] = self.after.arrays["param"]
        read, written = self.before.encoded, self.after.encoded
        return StoredSample(tensor, self.shape, inputs, self.after.arrays, 1, read, written)

    def judge(self, oracle: Oracle, tally: Tally) -> None:
        """Raises Failure."""
        self.require_forms()
        if self.is_idle:
            self.require_unchanged()
            tally.outputs.setdefault("param", Evidence()).elements += self.size
            return
        query = self.query()
        StoredJudge(oracle, tally, 1).judge([(query, self.sample(0))])
        self.require_numbers(oracle, query)

    def require_forms(self) -> None:
        for name, got in self.after.arrays.items():
            if name == "param":
                require_form(name, got, self.shape, self.before.arrays[name])
            else:
                require_real(name, got, self.held_shape(name))

    def require_numbers(self, oracle: Oracle, query: StepQuery) -> None:
        taken, numbers = self.steps_taken, self.after.numbers
        allowed = (taken + 1, taken) if taken == STICKING_COUNT else (taken + 1,)
        if self.rule.uses_step(self.options) and numbers.get("step", taken + 1) not in allowed:
            raise Failure("count", f"the step count is {numbers['step']}, not {taken + 1}")
        oracle.require_numbers(query, numbers, self.stored_numbers)

    def require_unchanged(self) -> None:
        for name, new in self.after.arrays.items():
            if name == "param" and self.rule.switches.get("holds", "y") != "y":
                continue  # such a step moves every parameter between x and y
            if (old := self.before.arrays.get(name)) is None:
                old = self._unused(name, new)
            if old.dtype == new.dtype and np.array_equal(bits(old), bits(new)):
                continue
            was, now = floats(old), floats(new)
            for at in np.flatnonzero((was != now) & ~(np.isnan(was) & np.isnan(now)))[:1]:
                found = Violation(name, (int(at),), was[at], was[at], was[at], float(now[at]))
                raise Failure("absent", f"{name}[{at}] changed, with no step due", None, found)
        old_count, count = self.steps_taken, self.after.numbers.get("step")
        if self.rule.uses_step(self.options) and count not in (None, old_count):
            raise Failure(
                "absent", f"the step count went from {old_count} to {count}, with no step due"
            )
        for name, number in self.rule.running.items():
            old_number = self.before.numbers.get(name, number.start(self.options))
            if float(self.after.numbers.get(name, old_number)) != float(old_number):
                raise Failure("absent", f"{name} changed, with no step due")

    def _unused(self, name: str, new: Array) -> Array:
        """What a buffer may hold that was made ahead of its first use."""
        start, param = self.rule.buffers[name].start(self.options), self.before.arrays["param"]
        if start is None and np.array_equal(new, param):
            return param
        return np.full_like(new, float(start or 0))

    def report(self, known: Failure | None = None) -> Report:
        """`known` is how it has just failed, which spares judging it again."""
        tally, found, assumed = Tally(), None, self.assumptions
        try:
            if known:
                raise known
            self.judge(Oracle(assumed), tally)
        except Failure as failure:
            found = self._explained(failure, tally)
        names = {"subject": self.rule.name, "dialect": self.rule.dialect, "variant": ""}
        result = result_of(tally, assumed, found, None, cases=1, **names)
        return Report(results=[result], environment=environment())

    def _explained(self, failure: Failure, tally: Tally) -> Counterexample:
        """The cause is sought with a quicker judge, of the element at fault."""
        failure.tensor, assumed = None, self.assumptions
        part = self._near(failure.violation) if failure.violation else self.judge
        usual = tally if part == self.judge else tally_under(part, Oracle(assumed))[0]
        fits = partial(conforms, part, undecided=usual.undecided_share())
        causes = fitting_variants(self.rule, assumed, fits) if failure.violation else []
        retry = partial(conforming, part, undecided=usual.undecided_share())
        is_open = failure.violation and not causes
        found = counterexample_of(
            failure,
            assumed.storage,
            [self.shape],
            options=[as_floats(self.options)],
            causes=causes,
            looser_profile=looser_profile(assumed, retry, False) if is_open else None,
        )
        return found if self.size <= _NEIGHBOURS or self.couples else self.confirmed(found)

    def confirmed(self, found: Counterexample) -> Counterexample:
        """With only those causes, found on some of the elements, that hold for all of them."""
        fits = partial(conforms, self.judge)
        return replace(
            found, causes=without_refuted(found.causes, self.rule, self.assumptions, fits)
        )

    def _near(self, found: Violation) -> Judge:
        """Of one element, and of others from all over the tensor."""
        if self.couples and self.size > _NEIGHBOURS and found.output == "param":
            return partial(self._judge_if_nearer, self._distance(Oracle(self.assumptions)))
        if self.size <= _NEIGHBOURS or self.couples or self.after.encoded:
            return self.judge
        spread = np.unravel_index(
            np.linspace(0, self.size - 1, _NEIGHBOURS).astype(int), self.shape
        )
        return self.take(tuple(map(np.append, found.index, spread))).judge

    def _distance(self, oracle: Oracle) -> float:
        query, sample = self.query(), self.sample(0)
        inputs, outputs = map(query.in_own_shapes, (sample.inputs, sample.outputs))
        asked, traced = oracle.trace(query, inputs)
        whole = replace(sample, inputs=asked.inputs, outputs=outputs)
        return distance(traced, whole, oracle.assumptions)

    def _judge_if_nearer(self, usual: float, oracle: Oracle, tally: Tally) -> None:
        """A whole tensor is slow to judge, so a variant must first come nearer than the rule.

        No profile is looser than a part that is in a narrow format already.
        """
        if oracle.assumptions == self.assumptions:
            is_likely = self._distance(oracle) < 0.99 * usual
        else:
            is_likely = not has_narrow_parts(self.rule)
        if not is_likely:
            raise Failure("value", "it explains no more of the step")
        self.judge(oracle, tally)

    def result(self, known: Failure | None = None) -> Result:
        """For flat arrays: the verdict, with the causes that a real run makes likely."""
        (result,) = self.report(known).results
        found = result.counterexample
        if found is None or found.index is None:
            return result
        position = found.index[0]
        if self.is_idle:
            found = replace(
                found,
                causes=["a tensor with no gradient, or a step skipped for overflow, is touched"],
            )
        # A small fault of every element also puts just one outside, but only narrowly.
        elif result.worst_ratio > FAR_OUTSIDE and self._is_alone(position):
            cause = "a stray write, or a fault of this position or these inputs"
            cause += f": its {self.size - 1} neighbours conform"
            found = replace(found, causes=[cause, *found.causes], looser_profile=None)
        elif not found.causes and self._is_mostly_unchanged(str(found.output)):
            found = replace(found, causes=[f"{found.output} is not updated here"])
        return replace(result, counterexample=found)

    def _is_mostly_unchanged(self, name: str) -> bool:
        old = self.before.arrays.get(name)
        return old is not None and np.mean(old == self.after.arrays[name]) > 0.9

    def _is_alone(self, position: int) -> bool:
        if self.size <= _LEAST_NEIGHBOURS or self.couples or self.after.encoded:
            return False
        others = self.take(np.arange(self.size) != position)
        tally, is_clean = tally_under(others.judge, Oracle(self.assumptions))
        return is_clean and tally.is_telling()
