"""Judges one call of an op or of its VJP."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from truestep.bounds.expected import Expected, Floats, expect
from truestep.bounds.overriding import lazy_kind
from truestep.bounds.verdict import Evidence, Tally, row_length
from truestep.core.errors import WorkLimitError
from truestep.core.formats import Format, format_of, get_format
from truestep.core.lru_cache import LruCache
from truestep.core.profiles import Assumptions, narrowest
from truestep.core.shapes import Shape
from truestep.core.signatures import OpSignature
from truestep.core.subnormals import keeping_subnormals
from truestep.judge.arrays import Array, floats, is_discrete
from truestep.judge.elements import Claim, Sample
from truestep.judge.engines import MOST_WHOLE, judge
from truestep.judge.error_maps import located
from truestep.judge.failure import Failure, require_real
from truestep.judge.large_tensors import held_by, judge_element
from truestep.judge.lost_bits import lost_bits
from truestep.judge.masks import Masks, find_masks, traced_masks
from truestep.judge.noise import Question, judge_noise, noise_failure
from truestep.judge.splits import Split, find_splits, judge_split
from truestep.judge.ties import judge_ties
from truestep.spec.arithmetic.expression import Expression
from truestep.spec.arithmetic.tensors import select
from truestep.spec.ops import trace
from truestep.spec.ops.op import Trace

Results = Sequence[Array | None]

_MOST_KEPT = 5000
_MOST_BOUNDED = 2**21  # elements of an elementwise call, or intermediates of an undecided output

_traces: LruCache[dict[str, Expression]] = LruCache(512)


@dataclass(eq=False)
class OpCall:
    """A call of the op itself or, if there is a cotangent, of its VJP. `inputs` are complete."""

    op: OpSignature
    inputs: Sequence[Array | None]
    attributes: Mapping[str, Any]
    cotangent: Any = None  # an array, or a tuple of them for an op with several outputs
    apart: Mapping[str, Array] = field(default_factory=dict)  # where an output is taken for 0
    _last: LruCache[dict[str, Expected]] = field(default_factory=lambda: LruCache(1), init=False)

    @cached_property
    def traced(self) -> Trace:
        return trace(self.op, self.inputs, self.attributes)

    @cached_property
    def outputs(self) -> dict[str, Expression]:
        whole = self._outputs(self.inputs, [*self.cotangents.values()])
        return whole | {name: select(x, 0, whole[name]) for name, x in self.apart.items()}

    @cached_property
    def masks(self) -> Masks | None:
        if self.op.is_built_in:
            return find_masks(self.op, self.inputs, self.attributes, self.cotangent is not None)
        if not self.op.reads_values or self.cotangent is not None:
            return None
        return traced_masks(self.inputs, self.traced.infinite())

    @property
    def unmasked(self) -> "OpCall":
        """The call that the bounds are worked out for."""
        return self._with_stand_ins or self

    @cached_property
    def _with_stand_ins(self) -> "OpCall | None":
        if (masks := self.masks) is None or masks.is_traced:
            return None
        return OpCall(self.op, masks.inputs, self.attributes, self.cotangent, masks.apart)

    def question(self, outputs: Mapping[str, Array], assumed: Assumptions) -> Question:
        given = self.masks.results(outputs) if self.masks else outputs
        return Question(self.unmasked.outputs, self.unmasked.reals, given, assumed)

    @cached_property
    def formats(self) -> dict[str, Format]:
        return {name: format_of(each, name) for name, each in self.reals.items()}

    def assumed(self, assumptions: Assumptions, result: Format) -> Assumptions:
        return assumptions.for_tensors(self.formats.values(), result)

    @cached_property
    def work(self) -> int:
        return self.op.work(self.shapes, self.attributes)

    @property
    def shapes(self) -> list[Shape | None]:
        return [None if each is None else each.shape for each in self.inputs]

    @cached_property
    def cotangents(self) -> dict[str, Array]:
        return self.op.by_cotangent(self.cotangent)

    @cached_property
    def arrays(self) -> dict[str, Array]:
        pairs = zip(self.traced.names, self.inputs, strict=True)
        return {name: each for name, each in pairs if each is not None} | self.cotangents

    @cached_property
    def reals(self) -> dict[str, Array]:
        return self.traced.reals | self.cotangents

    @cached_property
    def result_names(self) -> list[str]:
        """Of what a target returns, in order. Not each is an output: an index has no gradient."""
        return [f"grad_{x}" for x in self.traced.names] if self.cotangents else [*self.op.outputs]

    @cached_property
    def is_elementwise(self) -> bool:
        return self.op.is_elementwise(self.shapes, self.attributes) and not self.apart

    @cached_property
    def splits(self) -> list[Split]:
        """The maxima in the VJP of a user's op, unless it lists their contenders."""
        if self.op.is_built_in or not self.cotangents or self.traced.contenders() is not None:
            return []
        return find_splits(self.outputs)

    @property
    def caveats(self) -> list[str]:
        """What a pass leaves out."""
        if self.work <= MOST_WHOLE or not self.splits:
            return []
        return ["not judged in so large a call: whether the gradients of tied maxima add up"]

    def expected(self, assumptions: Assumptions, first_forms: bool = False) -> dict[str, Expected]:
        def work_out() -> dict[str, Expected]:
            values = {name: floats(each) for name, each in self.reals.items()}
            return expect(self.outputs, values, assumptions, first_forms)

        return self._last.get((assumptions, first_forms), work_out)

    def expected_of(
        self, elements: Mapping[str, Floats], assumptions: Assumptions
    ) -> dict[str, Expected]:
        """For an elementwise call: at these elements of each array, instead of its own."""

        def work_out() -> dict[str, Expected]:
            own, names = self.arrays, self.traced.names
            inputs = [elements[x] != 0 if own[x].dtype == bool else elements[x] for x in names]
            outputs = self._outputs(inputs, [elements[x] for x in self.cotangents])
            return expect(outputs, {name: elements[name] for name in self.reals}, assumptions)

        if lazy_kind(elements):
            return work_out()
        return self._last.get((assumptions, *(x.tobytes() for x in elements.values())), work_out)

    def _outputs(self, inputs: Results, cotangents: Sequence[Array]) -> dict[str, Expression]:
        """Calls that differ only in their real values share one trace, if they are small."""

        def stated() -> dict[str, Expression]:
            is_own = inputs is self.inputs
            traced = self.traced if is_own else trace(self.op, inputs, self.attributes)
            return traced.vjp(*(x.shape for x in cotangents)) if cotangents else traced.forward()

        arrays = [each for each in (*inputs, *cotangents) if each is not None]
        is_small = all(isinstance(x, np.ndarray) and x.size <= _MOST_KEPT for x in arrays)
        if self.op.reads_values or not is_small:
            return stated()
        shapes = [None if each is None else each.shape for each in (*inputs, *cotangents)]
        known = [(each.dtype, each.tobytes()) for each in arrays if is_discrete(each)]
        known += [(x.dtype, np.isneginf(x).tobytes()) for x in self.op.biases(inputs)]
        attributes = self.op.resolve(self.attributes).values()
        return _traces.get((self.op, len(cotangents), *attributes, *shapes, *known), stated)


@keeping_subnormals()
def judge_op(
    call: OpCall,
    results: Results,
    assumptions: Assumptions,
    tally: Tally,
    period: int,
    by_noise: bool = False,
) -> None:
    """Raises at the first result that has the wrong form or is wrong.

    A `period` above 1 marks a case of the suite that is made for the bounds. `by_noise` marks one
    that is made for the noise.
    """
    masks, plain, judged = call.masks, call.unmasked, dict[str, Array]()
    groups = by_format(call, results, assumptions)
    for assumed, outputs in groups:
        question = call.question(outputs, assumed)
        with masks.restating() if masks and masks.is_traced else nullcontext():
            if period > 1 or not question.suits_noise:
                _judge_bounds(plain, question.outputs, assumed, tally, period)
            else:
                is_cheap = call.work <= (_MOST_BOUNDED if plain.is_elementwise else MOST_WHOLE)
                _judge_by_both(plain, question, tally, is_cheap and not by_noise)
        if masks:
            masks.judge(outputs, assumed, tally)
        judged |= outputs
    if judged and call.cotangent is not None and (table := plain.traced.contenders()) is not None:
        assumed = call.assumed(assumptions, narrowest(get_format(x.dtype) for x in judged.values()))
        judge_ties(plain.traced.reals, call.cotangent, table, judged, assumed, tally)
    for split in call.splits if judged and call.work <= MOST_WHOLE else ():
        judge_split(split, call.outputs, call.reals, groups)


def has_unjudged_ties(call: OpCall, results: Results, assumptions: Assumptions) -> bool:
    """Whether a call that is too large for `judge_split` holds a tie."""
    if call.work <= MOST_WHOLE or not call.splits:
        return False
    inputs = {name: floats(each) for name, each in call.reals.items()}
    groups = by_format(call, results, assumptions)[:1]
    return any(split.has_tie(inputs, assumed) for assumed, _ in groups for split in call.splits)


def by_format(
    call: OpCall, results: Results, assumptions: Assumptions
) -> list[tuple[Assumptions, dict[str, Array]]]:
    """The outputs in each format, with the assumptions for that format."""
    names, groups = call.result_names, defaultdict[Format, dict[str, Array]](dict)
    if len(results) != len(names):
        raise Failure("form", f"there are {len(results)} result(s), not {len(names)}")
    for name, got in zip(names, results, strict=True):
        if got is not None and name in call.outputs:
            groups[require_real(name, got, call.outputs[name].shape)][name] = got
    return [(call.assumed(assumptions, format), each) for format, each in groups.items()]


def locate(
    call: OpCall, results: Results, assumptions: Assumptions, failure: Failure
) -> tuple[Failure, dict[str, Any]]:
    """The failure, and the fields of its counterexample that say where and what its errors are."""
    name = failure.violation and failure.violation.output
    groups = by_format(call, results, assumptions) if name in call.outputs else []
    for question in (call.question(x, assumed) for assumed, x in groups if name in x):
        if question.suits_noise:
            causes = lost_bits(question, failure.finding) if failure.finding else []
            failure, region, maps = located(failure, question)
            return failure, {"region": region, "maps": maps, "causes": causes}
    return failure, {"causes": []}


def _judge_by_both(call: OpCall, question: Question, tally: Tally, bounds_all: bool) -> None:
    """Unless it `bounds_all`, the noise says which elements are worth their bounds."""
    outputs, assumed = question.outputs, question.assumed
    own = Tally(is_hasty=tally.is_hasty, latest=tally.latest)
    claim, sample = _claim(call, outputs, assumed), Sample(0, (), call.reals, outputs)
    try:
        if bounds_all:
            _judge_bounds(call, outputs, assumed, own, 1)
        outcome = judge_noise(question, tally.is_hasty)
        own.noise_ratio = outcome.ratio
        if found := outcome.failure:
            name, index = found.element.output, found.element.index
            try:
                judge_element(claim, sample, name, index)
            except Failure as proved:
                raise replace(proved, finding=found, is_proved=True) from None
            raise noise_failure(found, outputs[name].shape)
        for name, evidence in outcome.evidence.items() if not (bounds_all or own.is_hasty) else ():
            if evidence.shortfall(name) and held_by([call.outputs[name]]) <= _MOST_BOUNDED:
                with suppress(WorkLimitError):
                    _judge_bounds(call, {name: outputs[name]}, assumed, own, 1)
            elif (worst := outcome.worst[name]).ratio:
                judge_element(claim, sample, name, worst.element.index)
        own.has_doubts |= outcome.is_overstated
        for name, evidence in outcome.evidence.items():
            evidence.rows[-1] += evidence.rows.sum() * outcome.is_overstated  # so it earns nothing
            own.outputs[name] = min(own.outputs.get(name, evidence), evidence, key=Evidence.merit)
    finally:
        tally.add(own)


def _judge_bounds(
    call: OpCall, outputs: Mapping[str, Array], assumptions: Assumptions, tally: Tally, period: int
) -> None:
    if call.is_elementwise:
        shape = next(iter(call.arrays.values())).shape
        sample = Sample(0, shape, call.arrays, outputs, row_length(shape))
        claim = Claim(partial(call.expected_of, assumptions=assumptions), assumptions)
        return judge(claim, [sample], tally, period)
    judge(_claim(call, outputs, assumptions), [Sample(0, (), call.reals, outputs)], tally, period)


def _claim(call: OpCall, outputs: Mapping[str, Array], assumptions: Assumptions) -> Claim:
    traced = {name: call.outputs[name] for name in outputs}

    def expectation(inputs: Mapping[str, Any]) -> Mapping[str, Expected]:
        """On large tensors, a gradient that was left out is not worked out."""
        return (
            expect(traced, inputs, assumptions) if lazy_kind(inputs) else call.expected(assumptions)
        )

    return Claim(expectation, assumptions, traced, call.work)
