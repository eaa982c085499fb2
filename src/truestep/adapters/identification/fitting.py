"""Runs a target on a few short cases, and holds a family's dialects against its parameters."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import filterfalse
from typing import Any

import numpy as np

from truestep.adapters.base import OptimizerTarget
from truestep.adapters.inputs import actions
from truestep.adapters.inputs.cases import Step, StepCase, Tensor
from truestep.adapters.inputs.edge_cases import FALL_AND_RISE
from truestep.adapters.inputs.layouts import place
from truestep.adapters.inputs.space import Space, fit_shape
from truestep.adapters.probe_options import find_space
from truestep.bounds.expected import Expected, Floats
from truestep.bounds.verdict import Tally
from truestep.core.errors import UsageError
from truestep.core.formats import Format
from truestep.core.options import Options
from truestep.core.profiles import Assumptions
from truestep.judge.arrays import Array, floats, same_values
from truestep.judge.elements import Sample
from truestep.judge.failure import Failure, Refusal, require_form
from truestep.judge.step_noise import has_narrow_parts, judge_change
from truestep.judge.steps import CarriedJudge, Oracle, StepQuery
from truestep.spec.optim.option_values import dyadic, zero
from truestep.spec.optim.rule import RANKED_SHAPES, Rule

PERIOD = 5
_NOISY_SHAPE = (48, 80)
_STEPS = (*FALL_AND_RISE[:2], replace(FALL_AND_RISE[2], rate=1.0), Step(seed=3, rate=0.1))


@dataclass(frozen=True)
class _Taken:
    """One call of the optimizer. `grads` lacks the tensors that had no gradient."""

    options: Options
    before: list[Array]
    grads: Mapping[int, Array]
    after: list[Array]


Recording = list[_Taken]


def _record(target: OptimizerTarget, case: StepCase, format: Format) -> Recording:
    """Raises Failure or Refusal."""
    rule, options, taken = target.binding.rule, case.groups[0], []
    start = actions.start_of(case, rule, format)
    before = [each.array.copy() for each in start.params]
    run = target.start(start)
    for action in actions.actions_of(case, rule, format):
        if isinstance(action, actions.SetRate):
            run.set_rate(action.rate)
            options = {**options, "lr": action.rate}
        elif isinstance(action, actions.TakeStep):
            grads = {at: x.array.copy() for at, x in enumerate(action.grads) if x is not None}
            run.step(action.grads)
            after = [each.copy() for each in run.params()]
            for old, new in zip(before, after, strict=True):
                require_form("param", new, old.shape, old)
            taken.append(_Taken(options, before, grads, after))
            before = after
    return taken


def _record_probes(target: OptimizerTarget, space: Space, format: Format) -> list[Recording]:
    """Raises Refusal if it takes none of the cases."""
    recordings, refusal = [], None
    for case in {repr(each): each for each in map(space.fit, _probes(space))}.values():
        try:
            recordings.append(_record(target, case, format))
        except Refusal as error:
            refusal = error
    if refusal and not recordings:
        raise refusal
    return recordings


def _case(options: Options, values: str = "small") -> StepCase:
    return StepCase((options,), (Tensor((PERIOD,)),), _STEPS, values, period=PERIOD)


def _settings(space: Space) -> list[Options]:
    """Every term at once, and then with each flag."""
    base = dyadic(space.rule)
    flags = [name for name in space.varied if isinstance(base[name], bool)]
    return [space.options(each) for each in (base, *({**base, name: True} for name in flags))]


def _probes(space: Space) -> Iterator[StepCase]:
    first, *flagged = _settings(space)
    yield from map(_case, (first, *flagged))
    defaults = space.rule.options.defaults
    yield _case({**first, **{name: x for name, x in defaults.items() if x == 0}})
    # These show an option that is built in, such as ε, which the others would hide.
    yield from (_case(defaults, each) for each in ("zero_param", "near_eps"))
    yield _case({**defaults, "lr": first["lr"]}, "normal")
    late = (replace(_STEPS[0], absent=frozenset({1})), *_STEPS[1:3])
    yield replace(_case(first), tensors=(Tensor((1,)), Tensor((PERIOD,), seed=1)), steps=late)
    if space.rule.uses_step(first):  # it may change its course after some steps, as RAdam does
        yield replace(_case(first), steps=_STEPS[:2], rounds=5)
    # Some optimizers treat matrices or kernels apart.
    yield replace(_case(first), tensors=(Tensor((2, 2)), Tensor((2, 1, 2, 1))), steps=_STEPS[:2])
    if has_narrow_parts(space.rule.family.rule()):  # whose noise only many elements average out
        noisy = replace(_case({**defaults, "lr": first["lr"]}, "tiny_param"), steps=_STEPS[:1])
        yield replace(noisy, tensors=(Tensor(_NOISY_SHAPE),), period=math.prod(_NOISY_SHAPE))


def _same_results(first: Recording, second: Recording) -> bool:
    pairs = zip(first, second, strict=True)
    return all(all(map(same_values, old.after, new.after)) for old, new in pairs)


def ignored_options(
    target: OptimizerTarget, space: Space, format: Format, names: Iterable[str]
) -> list[str]:
    """Those of `names` that it takes, and whose value changes no bit of any result."""
    known: dict[str, Recording | None] = {}

    def result(case: StepCase, options: Options) -> Recording | None:
        if (key := repr(fitted := space.fit(replace(case, groups=(options,))))) not in known:
            try:
                known[key] = _record(target, fitted, format)
            except Refusal:
                known[key] = None
        return known[key]

    def comparisons(name: str, case: StepCase) -> Iterator[bool]:
        for base in _settings(space):
            for other in ({**base, name: x} for x in space.varied.get(name, ()) if x != base[name]):
                if not space.rule.options.conflict(other):
                    first, second = result(case, base), result(case, other)
                    if first is not None and second is not None:
                        yield _same_results(first, second)

    def is_ignored(name: str) -> bool:
        # An option may act on some ranks only, or only late, or now and then inside a sign.
        tensors = tuple(Tensor(x, seed=len(x)) for x in (*RANKED_SHAPES, (67,)))
        varied = replace(_case({}, "normal"), tensors=tensors, period=67, rounds=3)
        alike = (each for case in (_case({}), varied) for each in comparisons(name, case))
        return next(alike, False) and all(alike)

    return list(filter(is_ignored, names))


Judged = tuple[Expected, Sample]


class Fitting:
    """Raises Failure, Refusal or UsageError if the target cannot be run as this family."""

    def __init__(
        self, target: OptimizerTarget, assumed: Assumptions, without: frozenset[str]
    ) -> None:
        self._target, self._oracle = target.blind(), Oracle(assumed)
        self._space = find_space(self._target, assumed.storage, without)
        self.format = assumed.storage
        self.binding = target.binding
        self._recordings: dict[tuple[Any, ...], list[Recording]] = {}
        self._fits: dict[str, bool] = {}
        defaults = target.binding.rule.options.defaults
        reported = (name for name, each in self._space.base.items() if each != defaults[name])
        # The options whose value is known. Each dialect has its own default for the others.
        self._known = {*self.binding.arguments, *self.binding.fixed, *reported}
        self.assumed = [name for name in defaults if name not in self._known]
        firsts = [each[0].after[0] for each in self._recorded(target.binding.rule)]
        self._is_finite = any(np.isfinite(each).any() for each in firsts)  # or no search can help
        ignored = ignored_options(self._target, self._space, self.format, self._space.varied)
        self.ignored = list(filter(self._moves_parameters, ignored))

    def _moves_parameters(self, name: str) -> bool:
        """Whether the rule's own parameters depend on it. ASGD's t0 acts on a buffer alone."""
        rule, values = self.binding.rule, self._space.varied[name]

        def truth(value: Any, recording: Recording) -> list[bytes]:
            try:
                judged = self._judged(rule, {name: value}, recording)
                return [expected.least_true().tobytes() for expected, _ in judged]
            except UsageError:  # the value conflicts with another option
                return []

        recordings = filterfalse(_is_noisy, self._recorded(rule))
        return any(len({(*truth(x, each),) for x in values}) > 1 for each in recordings)

    def couples(self) -> bool:
        """Whether the gradient of one element moves another."""
        shape, ends = fit_shape(self.binding.rule, (2, 3)), []
        for first in (1.0, -8.0):
            grad = np.reshape([first, 2, -3, 0.5, 1, 4], shape).astype(self.format.dtype)
            group = actions.Group(_settings(self._space)[0], [0])
            try:
                run = self._target.start(actions.Start([place(np.ones_like(grad))], [group]))
                run.step([place(grad)])
            except (Failure, Refusal):
                return not self.binding.rule.is_elementwise
            ends.append(run.params()[0].reshape(-1)[1:].copy())
        return not same_values(*ends)

    def repeats(self) -> bool:
        """Whether the target gives the same results when it is run on the probes again."""
        first, self._recordings = self._recorded(self.binding.rule), {}
        try:
            again = self._recorded(self.binding.rule)
        except (Failure, Refusal):
            return False
        return len(first) == len(again) and all(map(_same_results, first, again))

    def fits(self, dialect: Rule) -> bool:
        if not self._is_finite:
            return False
        defaults = dialect.options.defaults
        key = repr((dialect.switches, [defaults[name] for name in (*self.assumed, *self.ignored)]))
        if key not in self._fits:
            self._fits[key] = any(self._conforms(*each) for each in self._readings(dialect))
        return self._fits[key]

    def distance(self, dialect: Rule) -> float:
        """The mean over the probes of the worst error, as a share of the step and at most 1."""
        if not self._is_finite:
            return 1.0
        return min(self._distance(*each) for each in self._readings(dialect))

    def _readings(self, dialect: Rule) -> Iterator[tuple[Rule, Options]]:
        """Each with the values that the ignored options may act as: zero, or their defaults."""
        for rule in (dialect, *(other for _, other in dialect.readings())):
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
            self._recordings[key] = _record_probes(target, space, self.format)
        return self._recordings[key]

    def _conforms(self, rule: Rule, ignored: Options) -> bool:
        tally = Tally()
        try:
            for recording in self._recorded(rule):
                if has_narrow_parts(rule) or _is_noisy(recording):
                    self._judge_noise(rule, ignored, recording, tally)
                    continue
                for expected, sample in self._judged(rule, ignored, recording):
                    if tally.judge("param", expected, *_new_and_old(sample)):
                        return False
        except (Failure, Refusal, UsageError):
            return False
        return tally.is_telling() and tally.undecided_share() < 1 / 4

    def _distance(self, rule: Rule, ignored: Options) -> float:
        try:
            recordings = filterfalse(_is_noisy, self._recorded(rule))
            errors = [max(map(_error, self._judged(rule, ignored, each))) for each in recordings]
        except (Failure, Refusal, UsageError):
            return 1.0
        return float(np.mean(errors))

    def _judged(self, rule: Rule, ignored: Options, recording: Recording) -> Iterator[Judged]:
        judge = CarriedJudge(self._oracle, Tally(), PERIOD)
        for query, sample in self._asked(rule, ignored, recording):
            # A fit is no verdict, so the many that miss need no exact confirmation.
            yield judge.advance(query, sample)["param"].outer(), sample

    def _judge_noise(
        self, rule: Rule, ignored: Options, recording: Recording, tally: Tally
    ) -> None:
        """Raises Failure. The true state stands in for the target's, which errs far less."""
        states = defaultdict[int, dict[str, Array]](dict)
        for asked, sample in self._asked(rule, ignored, recording):
            query, inputs = asked.about(sample.shape), {**sample.inputs, **states[sample.tensor]}
            traced, own = self._oracle.trace(query, inputs)[1], Tally()
            judge_change(traced, replace(sample, inputs=inputs), self._oracle.assumptions, own)
            tally.add(own)
            wide = {name: floats(each) for name, each in inputs.items()}
            for name, each in self._oracle.expect_as_held(query, wide, rule.buffers).items():
                states[sample.tensor][name] = each.least_true().astype(self.format.dtype)

    def _asked(
        self, rule: Rule, ignored: Options, recording: Recording
    ) -> Iterator[tuple[StepQuery, Sample]]:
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
                    outputs = {"param": taken.after[index]}
                    yield query, Sample(index, inputs["param"].shape, inputs, outputs)


def _is_noisy(recording: Recording) -> bool:
    return bool(recording[0].before[0].shape == _NOISY_SHAPE)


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
