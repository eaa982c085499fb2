"""What one optimizer step should give, and two ways to hold a target to it."""

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache, partial, reduce
from typing import Any

import numpy as np
from gmpy2 import mpq

from truestep.bounds.compiled.accepting import fast_accept, has_short_range
from truestep.bounds.compiled.boxes import bounded_box
from truestep.bounds.expected import Expected, Floats, expect
from truestep.bounds.interval import points
from truestep.bounds.overriding import lazy_kind
from truestep.bounds.verdict import Tally
from truestep.core.formats import Format
from truestep.core.lru_cache import LruCache
from truestep.core.options import Options, with_epsilon
from truestep.core.profiles import Assumptions, resolve_profile
from truestep.core.shapes import Shape
from truestep.core.subnormals import keeping_subnormals
from truestep.judge.arrays import floats
from truestep.judge.elements import Claim, EquivalenceClasses, Sample, judge_in_place, outside_bound
from truestep.judge.engines import MOST_WHOLE, judge
from truestep.judge.failure import Failure
from truestep.judge.rounded_stores import Traced, expect_stored
from truestep.judge.step_noise import judge_change, outgrows_bounds, with_parts_bounded
from truestep.spec.arithmetic.enclosure import UNKNOWN, Enclosure
from truestep.spec.arithmetic.expression import Expression, constant, variable
from truestep.spec.arithmetic.forms import between
from truestep.spec.optim.compensation import COMPENSATION
from truestep.spec.optim.gradients import accumulated
from truestep.spec.optim.rule import Rule, most_terms

Running = Mapping[str, Expression]

# How the inputs begin that hold the gradients of a window's earlier calls.
EARLIER_GRAD = "earlier_grad"

# By the most elements in a question. A search of the dialects asks thousands of very small ones.
_answers: dict[int, LruCache[dict[str, Expected]]] = {8: LruCache(4096), 256: LruCache(512)}


@dataclass(frozen=True, eq=False)
class StepQuery:
    """One step or change of mode, as the spec is asked about it. `options` are resolved."""

    rule: Rule
    options: Options
    steps_taken: int
    inputs: Mapping[str, Any] = field(default_factory=dict)
    # What the rule's running numbers follow from: the step before, or their very values.
    previous: "StepQuery | Running | None" = None
    mode: str | None = None
    # The parameter's own shape, which `inputs` do not have. None if the rule cannot depend on it.
    shape: Shape | None = None
    sums_window: bool = False  # a known fault: the gradients of a window are not averaged
    # The running numbers after this step, under each oracle that has asked.
    after: dict["Oracle", dict[str, Expected]] = field(default_factory=dict, init=False)

    def about(self, shape: Shape) -> "StepQuery":
        """For a tensor of this shape, unless it is known to be part of a parameter of another."""
        is_open = self.shape is None and self.rule.may_read_shape
        return replace(self, shape=shape) if is_open else self

    @property
    def couples(self) -> bool:
        """Whether the step needs the whole tensor, with each part of its state in its own shape."""
        return self.shape is not None and self.rule.couples(
            self.shape, self.options, self.steps_taken
        )

    def shape_of(self, name: str) -> Shape:
        """Of an input or an output, where the parameter's shape is known."""
        assert self.shape is not None
        return self.rule.buffer_shapes(self.shape).get(name, self.shape)

    def in_own_shapes(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Whole tensors, or their bounds, that may be flat."""

        def shaped(value: Any, shape: Shape) -> Any:
            if isinstance(value, Expected):
                return value.take(np.arange(math.prod(shape)).reshape(shape))
            return value.reshape(shape)

        return {name: shaped(each, self.shape_of(name)) for name, each in values.items()}


@dataclass(frozen=True)
class Oracle:
    """What a target is held to. `vary` turns the rule into a known variant of it."""

    assumptions: Assumptions
    vary: Callable[[StepQuery], StepQuery] = lambda query: query

    def in_format(self, format: Format) -> "Oracle":
        """For a tensor of another dtype: that format's defaults, but for what the user loosened."""
        own = self.assumptions
        usual, wanted = resolve_profile(None, own.storage), resolve_profile(None, format)
        roles: dict[str, Any] = {"storage": format}
        for role in ("compute", "accumulator", "coefficient"):
            chosen, default = getattr(own, role), getattr(wanted, role)
            is_looser = not chosen.contains(getattr(usual, role)) and default.contains(chosen)
            roles[role] = chosen if is_looser else default
        return replace(self, assumptions=replace(own, **roles))

    def require_numbers(
        self, query: StepQuery, numbers: Mapping[str, Any], stored: Collection[str] = ()
    ) -> None:
        """Raises Failure unless the running numbers that a target shows after the step conform.

        The `stored` ones are held in the parameter's format, and so are worked out in it.
        """
        narrow = replace(self.assumptions, coefficient=self.assumptions.storage)
        for name in (each for each in query.rule.running if each in numbers):
            oracle = replace(self, assumptions=narrow) if name in stored else self
            if (expected := oracle.numbers_after(query).get(name)) is None:
                continue  # a variant that keeps no such number
            low, high = expected.allowed.low[()], expected.allowed.high[()]
            if expected.allowed.is_bounded and not low <= numbers[name] <= high:
                raise Failure("count", f"{name} is {float(numbers[name])!r}, not {high:.9g}")

    def numbers_after(self, query: StepQuery) -> dict[str, Expected]:
        if self not in query.after:
            asked, before = self.vary(query), self._running(query.previous)
            traced = asked.rule.trace_running(asked.options, asked.steps_taken, before, asked.shape)
            query.after[self] = expect(traced, {}, self.assumptions)
        return query.after[self]

    def _running(self, previous: StepQuery | Running | None) -> Running | None:
        """A target may hide them, so they are carried: each as its truth and its bound."""
        if not isinstance(previous, StepQuery):
            return previous
        return {name: _carried(name, x) for name, x in self.numbers_after(previous).items()}

    def trace(self, query: StepQuery, inputs: Mapping[str, Any]) -> tuple[StepQuery, Traced]:
        """`inputs` hold "param", "grad" and each buffer past its initial state.

        Where the step couples elements, they have their own shapes. Otherwise they are vectors of
        any number of elements, such as a sample of the tensor.
        """
        asked, held = self.vary(replace(query, inputs=inputs)), _shape_of(inputs["grad"])
        running = self._running(asked.previous) if asked.rule.running else None
        options = with_epsilon(asked.options, 2 * self.assumptions.storage.roundoff)
        arguments = (options, asked.steps_taken, asked.inputs, running, asked.mode)
        if query.couples and asked.rule is not query.rule:
            mine, its = (x.rule.buffer_shapes(held) for x in (query, asked))
            if any(mine[name] != its[name] for name in mine.keys() & its.keys()):
                raise Failure("form", "this variant of the rule holds its state in other shapes")
        if not asked.rule.may_read_shape or query.couples:
            return asked, asked.rule.trace(held, *arguments)
        if asked.couples:
            raise Failure("form", "this variant of the rule needs the whole tensor")
        assert asked.shape is not None
        return asked, _over_vectors(tuple(asked.rule.trace(asked.shape, *arguments).items()), held)

    def expect(self, query: StepQuery, inputs: Mapping[str, Any]) -> dict[str, Expected]:
        """The inputs and the bounds are flat.

        Cases that differ in shape or layout alone ask the very same, so answers are kept.
        """
        is_plain = all(isinstance(each, np.ndarray | Expected) for each in inputs.values())
        size = inputs["grad"].size if is_plain else math.inf
        if not (kept := next((x for most, x in _answers.items() if size <= most), None)):
            return self._expect(query, inputs)
        has_running = self.vary(query).rule.running
        running = self._running(query.previous) if has_running else None
        numbers = (*query.options.values(), query.steps_taken, *(running or {}).values())
        # A carried bound is an earlier answer, and so the same object if that was kept.
        arrays = ((k, x if isinstance(x, Expected) else x.tobytes()) for k, x in inputs.items())
        key = (self, query.rule, query.mode, query.shape, *numbers, *arrays)
        return dict(kept.get(key, lambda: self._expect(query, inputs)))

    def _expect(self, query: StepQuery, inputs: Mapping[str, Any]) -> dict[str, Expected]:
        if not query.couples:
            return self.expect_as_held(query, inputs)
        expected = self.expect_as_held(query, query.in_own_shapes(inputs))
        return {name: x.take(np.ones(query.shape_of(name), bool)) for name, x in expected.items()}

    def expect_as_held(
        self, query: StepQuery, inputs: Mapping[str, Any], names: Collection[str] | None = None
    ) -> dict[str, Expected]:
        """For inputs as `trace` takes them. The bounds are in the same shapes."""
        inputs = self._accumulated(query, inputs)
        asked, traced = self.trace(query, inputs)
        # Code may multiply an input by a zero option where the spec leaves the term out.
        held = _shape_of(inputs["grad"])
        is_finite = reduce(
            operator.and_, (_is_known(x) for x in inputs.values() if _shape_of(x) == held)
        )
        given = asked.inputs
        traced = {name: x for name, x in traced.items() if names is None or name in names}
        if "param" in traced and not lazy_kind(given):
            traced, given = with_parts_bounded(traced, given, self.assumptions)
        if self.assumptions.parameter_rounding == "nearest" or asked.mode or "param" not in traced:
            expected = expect(traced, given, self.assumptions)
        else:
            expected = expect_stored(traced, given, self.assumptions)
        return {
            name: each.undecided_unless(is_finite) if traced[name].shape == held else each
            for name, each in expected.items()
        }

    def _accumulated(self, query: StepQuery, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        """With the bound of a window's mean as the gradient. Its sum may be stored, as state."""
        window = {x: y for x, y in inputs.items() if x == "grad" or x.startswith(EARLIER_GRAD)}
        if len(window) == 1:
            return inputs
        grads, assumed = [variable(x, y.shape) for x, y in window.items()], self.assumptions
        mean = accumulated(grads, [1] * len(grads))
        grad = {"grad": mean * len(grads) if self.vary(query).sums_window else mean}
        narrowest = min(assumed.storage, assumed.compute, key=lambda each: each.precision)
        others = {name: each for name, each in inputs.items() if name not in window}
        return others | expect(grad, window, replace(assumed, accumulator=narrowest))


@lru_cache(maxsize=512)
def _over_vectors(traced: tuple[tuple[str, Expression], ...], held: Shape) -> Traced:
    """An elementwise step, with the branches that its tensor's shape chose, for other elements."""

    @cache
    def moved(node: Expression) -> Expression:
        if node.is_coefficient:
            return node
        return replace(node, arguments=tuple(map(moved, node.arguments)), shape=held)

    return {name: moved(each) for name, each in traced}


def _is_known(values: Any) -> Any:
    if isinstance(values, Expected):
        return values.is_bounded
    return np.isfinite(values) if isinstance(values, np.ndarray) else points(values).is_bounded


def _shape_of(values: Any) -> Shape:
    return tuple(values.shape)


def _carried(name: str, number: Expected) -> Expression:
    true, allowed = ((x.low[()], x.high[()]) for x in (number.true, number.allowed))
    return _within(
        name, true, allowed if number.allowed.is_bounded else (UNKNOWN.low, UNKNOWN.high)
    )


@lru_cache(maxsize=512)
def _within(name: str, true: tuple[Any, Any], allowed: tuple[Any, Any]) -> Expression:
    """Equal numbers are one expression, so that their bounds are worked out once."""
    return between(*(constant(Enclosure(*each), name) for each in (true, allowed)))


Observed = Sequence[tuple[StepQuery, Sample]]


@dataclass
class VisibleJudge:
    """Judges parameters and state from the target's own previous state."""

    oracle: Oracle
    tally: Tally
    period: int
    measures: bool = True  # as in `Claim`

    @keeping_subnormals()
    def judge(self, observed: Observed) -> None:
        batches = defaultdict(list)
        for query, sample in observed:
            own = query.about(sample.shape)
            batches[query, own.shape, (*sample.inputs,), (*sample.outputs,)].append((own, sample))
        for batch in batches.values():
            self._judge_batch(batch[0][0], [sample for _, sample in batch])

    def _judge_batch(self, query: StepQuery, samples: Sequence[Sample]) -> None:
        buffers = query.rule.buffers.items()
        initial = {name: mpq(each.start(query.options) or 0) for name, each in buffers}
        assumed = self.oracle.assumptions
        claim = Claim(partial(self.oracle.expect, query), assumed, is_step=True, initial=initial)
        if query.couples:
            for sample in samples:
                self._judge_whole(query, claim, sample)
            return
        if assumed.parameter_rounding == "nearest":
            accept = partial(self._fast_accept, query)
            claim = replace(claim, fast_accept=accept, measures=self.measures)
        judge(claim, samples, self.tally, self.period)

    def _judge_whole(self, query: StepQuery, claim: Claim, sample: Sample) -> None:
        inputs, outputs = map(query.in_own_shapes, (sample.inputs, sample.outputs))
        whole = Sample(sample.tensor, query.shape_of("param"), inputs, outputs)
        own = Tally(is_hasty=self.tally.is_hasty, latest=self.tally.latest)
        try:
            _judge_coupled(self.oracle, query, claim, whole, own, self.period)
        except Failure as failure:
            found = failure.violation
            if not found or sample.outputs[found.output].shape == outputs[found.output].shape:
                raise
            # The caller holds the array flat, and the index is into that.
            got = outputs[found.output]
            flat = replace(found, index=(int(np.arange(got.size).reshape(got.shape)[found.index]),))
            if failure.finding:
                raise replace(failure, violation=flat) from None
            raise outside_bound(flat, sample.tensor, failure.inputs) from None
        finally:
            self.tally.add(own)

    def _fast_accept(
        self,
        query: StepQuery,
        inputs: Mapping[str, Any],
        outputs: Mapping[str, Any],
        sample: Callable[[], Mapping[str, Any] | None],
    ) -> tuple[list[Any], list[str]]:
        asked, traced = self.oracle.trace(query, inputs)
        assumed, squares = self.oracle.assumptions, asked.rule.squares
        judged = {name: each for name, each in outputs.items() if name in traced}
        program = partial(fast_accept, traced, asked.inputs, judged, assumed, squares)
        # A variant may read other inputs than those of the sample.
        values = sample() if has_short_range(assumed) and asked.inputs is inputs else None
        box = bounded_box(traced, values, assumed, squares) if values else None
        return [program(box), program()] if box else [program()], list(judged)

    def forget_params(self) -> None:
        """Nothing is carried from step to step."""


def _judge_coupled(
    oracle: Oracle, query: StepQuery, claim: Claim, sample: Sample, tally: Tally, period: int
) -> None:
    """By the bounds, and then by the noise where those say little. `tally` is this step's alone."""
    asked, traced = oracle.trace(query, sample.inputs)
    is_large, is_wide = most_terms(traced) > MOST_WHOLE, outgrows_bounds(traced["param"])
    is_vacuous = is_large and is_wide and oracle.assumptions.noise  # and it would cost the most
    names = {name for name in traced if not (is_vacuous and name == "param")}

    def expectation(inputs: Mapping[str, Floats]) -> Mapping[str, Expected]:
        return _where_defined(query, sample, oracle.expect_as_held(query, inputs, names))

    bounded = {name: each for name, each in traced.items() if name in names}
    if outputs := {name: each for name, each in sample.outputs.items() if name in names}:
        claim = replace(claim, expectation=expectation, traced=bounded, terms=most_terms(bounded))
        judge(claim, [replace(sample, outputs=outputs)], tally, 1 if is_large else period)
    found = tally.outputs.get("param")
    is_sharp = tally.is_hasty and found is not None and 2 * found.telling > found.elements
    if is_large or (is_wide and not is_sharp):
        judge_change(traced, replace(sample, inputs=asked.inputs), oracle.assumptions, tally)


def _where_defined(
    query: StepQuery, sample: Sample, expected: Mapping[str, Expected]
) -> dict[str, Expected]:
    """State of another shape may gather a product of zero and any input that is not finite."""
    others = [name for name in expected if query.shape_of(name) != query.shape]
    if not others or all(np.isfinite(each).all() for each in sample.inputs.values()):
        return dict(expected)
    return {**expected, **{name: expected[name].undecided_unless(np.False_) for name in others}}


@dataclass
class CarriedJudge:
    """Judges parameters alone, with the bound carried from a fresh start through hidden state.

    The parameter's bound is carried too, since the state may hold a more exact copy of it.
    """

    oracle: Oracle
    tally: Tally
    period: int
    carried: dict[int, dict[str, Expected]] = field(default_factory=dict)
    _asked: dict[int, StepQuery] = field(default_factory=dict)
    _alike: dict[int, EquivalenceClasses] = field(default_factory=dict)

    @keeping_subnormals()
    def judge(self, observed: Observed) -> None:
        for query, sample in observed:
            self._judge_one(query, sample)

    def advance(self, query: StepQuery, sample: Sample) -> dict[str, Expected]:
        """The next step's bounds, for each kind of element. At first those are one period."""
        query = query.about(sample.shape)
        if query.previous is None and query.rule.running:
            query = replace(query, previous=self._asked.get(sample.tensor))
        self._asked[sample.tensor] = query
        expected = self.oracle.expect(query, self._inputs(query, sample))
        self.carried[sample.tensor].update(expected)
        if COMPENSATION in expected:  # which is what the parameter itself lacks
            del self.carried[sample.tensor]["param"]
        return expected

    def _judge_one(self, query: StepQuery, sample: Sample) -> None:
        """The noise needs a state that is known, as it is in the first step."""
        if (own := query.about(sample.shape)).couples:
            traced = own.rule.trace(sample.shape, own.options, 0, {})
            is_large = most_terms(traced) > MOST_WHOLE
            is_fresh = sample.tensor not in self.carried and not (own.steps_taken or own.mode)
            is_one_call = not any(name.startswith(EARLIER_GRAD) for name in sample.inputs)
            if is_fresh and is_one_call and (is_large or outgrows_bounds(traced["param"])):
                VisibleJudge(self.oracle, self.tally, self.period).judge([(query, sample)])
            if is_large:
                self.carried[sample.tensor] = {}
                return
        expected = {"param": self.advance(query, sample)["param"]}
        judge_in_place(sample, expected, self.tally, self._alike[sample.tensor])

    def _inputs(self, query: StepQuery, sample: Sample) -> dict[str, Any]:
        """A target may round equal elements differently, as in a vector's tail. They then part."""
        size, carried = sample.inputs["param"].size, self.carried.setdefault(sample.tensor, {})
        seen = {name: each for name, each in sample.inputs.items() if name not in carried}
        old = self._alike.get(sample.tensor) or EquivalenceClasses.repeating(size, self.period)
        new = (
            EquivalenceClasses.repeating(size, size)
            if query.couples
            else old.split_by(seen.values())
        )
        self._alike[sample.tensor] = new
        if not np.array_equal(new.firsts, old.firsts):
            carried.update({name: x.take(old.kinds[new.firsts]) for name, x in carried.items()})
        return {name: floats(each.flat[new.firsts]) for name, each in seen.items()} | carried

    def running_numbers(self, tensor: int) -> dict[str, Expected]:
        """After the tensor's last step."""
        return self.oracle.numbers_after(self._asked[tensor])

    def forget_params(self) -> None:
        for each in self.carried.values():
            each.pop("param", None)
