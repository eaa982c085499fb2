"""The row of dynamic loss scaling. A scaler, like ours or like torch's, steps SGD with momentum."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import lru_cache, partial
from typing import Any

import numpy as np
from hypothesis import strategies as st

from truestep.bounds.expected import Expected, Floats, expect
from truestep.bounds.verdict import Tally
from truestep.core.options import Options
from truestep.core.profiles import Assumptions
from truestep.core.shapes import Shape
from truestep.judge.arrays import Array, floats, same_values
from truestep.judge.elements import Expectation, Sample, judge_elements
from truestep.judge.failure import Failure, Refusal, require_array
from truestep.judge.steps import Oracle
from truestep.spec.arithmetic.expression import Expression, lift, variable
from truestep.spec.optim import get_rule
from truestep.spec.optim.gradients import SCALING_OPTIONS, next_scale, unscaled
from truestep.suite.inputs.smaller import subsets
from truestep.suite.inputs.strategies import examples
from truestep.suite.loop.base import LoopRow
from truestep.suite.loop.gradients import ASSORTED, PERIOD, Gradients, gradients

# The first step is not damped, so a skipped step that counts as one shows in the next.
_SGD_OPTIONS = {"lr": 1.0, "momentum": 0.5, "dampening": 0.5}
_STATE = "optimizer.state_dict()['state']"


# The first of each rounds nowhere, and the second is the default but for the interval.
_CHOICES: dict[str, tuple[Any, ...]] = {
    "init_scale": (4.0, 65536.0, 1000.0, 128.0),
    "growth_factor": (4.0, 2.0, 1.1, 3.0),
    "backoff_factor": (0.25, 0.5, 0.3, 0.9),
    "growth_interval": (2, 3, 1, 4),
}
_GENERATED = 12
_MOST_IDLE_STEPS = 10_000
_BUFFER = "momentum_buffer"

# What one element of a step's gradients is replaced by, and how far along them it lies.
Overflow = tuple[float, float]
_INF, _MINUS_INF, _NAN = (math.inf, 0.0), (-math.inf, 1.0), (math.nan, 0.5)

_Tensors = dict[tuple[int, str], Array]


@dataclass(frozen=True)
class ScalingCase:
    grads: Gradients
    options: Options
    steps: tuple[Overflow | None, ...]
    idle: int = 0  # steps with zero gradients that come first, to near the end of a long interval


class ScalingRow(LoopRow[ScalingCase]):
    def _fixed_cases(self) -> Iterable[ScalingCase]:
        sharp, usual, odd, _ = (
            self._options({name: each[at] for name, each in _CHOICES.items()}) for at in range(4)
        )
        one = Gradients(((1,),), "counting")
        yield ScalingCase(one, sharp, (_INF, None))
        # It grows twice, and a skip breaks the next streak.
        yield ScalingCase(one, sharp, (None,) * 5 + (_INF, None, None))
        yield ScalingCase(ASSORTED, usual, (None, _MINUS_INF, _NAN, None))
        # Each element is finite, though in float16 their sum is not.
        yield ScalingCase(Gradients(((4,),), "ones", 2.0**15), usual, (None,))
        yield ScalingCase(one, odd, (None, _NAN, _INF, None))
        if 2 < (interval := sharp["growth_interval"]) <= _MOST_IDLE_STEPS:
            yield ScalingCase(one, sharp, (None,) * 3, interval - 2)

    def _generated_cases(self) -> Iterable[ScalingCase]:
        return (replace(x, options=self._options(x.options)) for x in _drawn(self._setup.seed))

    def _options(self, choices: Options) -> Options:
        return {**choices, **self._binding.fixed}

    def _fields(self, has_failed: bool) -> dict[str, Any]:
        if self._binding.fixed.get("growth_interval", 0) > _MOST_IDLE_STEPS:
            self._notes.append("the interval is too long for the growth to be exercised")
        return super()._fields(has_failed)

    def _drive(self, case: ScalingCase, asked: ScalingCase, oracle: Oracle, tally: Tally) -> None:
        options, streak = SCALING_OPTIONS.resolve(case.options), case.idle
        params = self._start(case)
        scale = self._scale(lift(options["init_scale"]), oracle, tally)
        for index, overflow in enumerate(case.steps):
            grads = self._gradients(case, index, overflow)
            is_finite = all(np.isfinite(floats(each)).all() for each in grads)
            if is_finite and self._may_overflow(grads, scale):
                return  # the step may be taken or skipped
            new_scale, streak = next_scale(scale, streak, is_finite, options)
            try:
                before = self._snapshot(params)
                self._give("grads", grads, case.grads)
                self._require_answer(self._step(), is_finite)
                if is_finite:
                    expectation = partial(_expected, scale, oracle.assumptions)
                    self._judge_step(grads, before, self._snapshot(params), expectation, tally)
                else:
                    self._require_untouched(before, self._snapshot(params))
                scale = self._scale(new_scale, oracle, tally)
            except Failure as failure:
                failure.calls = case.idle + index + 1
                raise

    def _start(self, case: ScalingCase) -> list[Array]:
        zeros = [np.zeros(shape, self._format.dtype) for shape in case.grads.shapes]
        params, library = self._give("params", zeros, case.grads), self._transcript.library
        # With a fused optimizer, it is the optimizer that unscales and skips.
        options = _SGD_OPTIONS | ({"fused": True} if self._target.variant == "fused" else {})
        self._run(
            "optimizer = $sgd(params, **$options)", sgd=library.member("SGD"), options=options
        )
        self._construct("scaler", case.options)
        if library.name == "torch":
            self._run("scaler.scale(torch.ones((), device=params[0].device))  # makes the scale")
        if case.idle:
            self._give("grads", zeros, case.grads)
            self._step(case.idle)
        return params

    def _step(self, times: int = 1) -> bool | None:
        """Whether the scaler says that it stepped, if it says."""
        loop = f"for _ in range({times}): " * (times > 1)
        if self._target.library != "torch":
            self._run(f"{loop}stepped = scaler.step(optimizer, grads)")
            return bool(self._transcript.evaluate("bool(stepped)"))
        self._run("for p, g in zip(params, grads): p.grad = g")
        try:
            self._run(f"{loop}scaler.step(optimizer); scaler.update()")
        except Failure as failure:
            if "unscale FP16" in failure.problem:
                raise Refusal("GradScaler does not unscale float16 gradients") from None
            raise
        return None

    def _snapshot(self, params: Sequence[Array]) -> _Tensors:
        """Copies of the parameters and of the optimizer's state, by tensor and name."""
        found = {(at, "param"): each.copy() for at, each in enumerate(params)}
        for at, state in self._transcript.evaluate(_STATE).items():
            for name, x in state.items():
                if x is not None and (name != "step" or x):  # a count of 0 is as good as absent
                    found[at, name] = np.array(x if isinstance(x, int) else require_array(name, x))
        return found

    def _gradients(self, case: ScalingCase, index: int, overflow: Overflow | None) -> list[Array]:
        grads = case.grads.arrays(self._format, self._setup.seed, index)
        if overflow and (filled := [each for each in grads if each.size]):
            value, where = overflow
            grad = filled[round(where * (len(filled) - 1))]
            grad.flat[round(where * (grad.size - 1))] = value
        return grads

    def _may_overflow(self, grads: Sequence[Array], scale: Expression) -> bool:
        """Whether a scale below 1 takes a finite gradient to the end of the range."""
        most = max(np.abs(floats(each)).max(initial=0.0) for each in grads)
        return bool(scale.attribute < 1 and 2 * most >= self._format.largest * scale.attribute)

    def _scale(self, wanted: Expression, oracle: Oracle, tally: Tally) -> Expression:
        """Judges the scale, and gives the target's own for the next step."""
        expected = expect({"scale": wanted}, {}, oracle.assumptions)["scale"]
        source = "scaler.get_scale()" if self._target.library == "torch" else "scaler.scale"
        self._judge_number("scale", source, expected, tally)
        got = self._number(source, "scale")
        return lift(Fraction(got)) if math.isfinite(got) else wanted

    def _require_answer(self, stepped: bool | None, is_finite: bool) -> None:
        if stepped not in (None, is_finite):
            self._shown = "stepped"
            which = "every gradient is finite" if is_finite else "a gradient is not finite"
            raise Failure("answer", f"the step returned {stepped}, though {which}")

    def _require_untouched(self, before: _Tensors, after: _Tensors) -> None:
        for key in dict.fromkeys([*before, *after]):
            if key not in before or key not in after or not same_values(before[key], after[key]):
                tensor, name = key
                self._shown = "params[{}]" if name == "param" else f"{_STATE}.get({{}})"
                verb = "changed" if key in before else "created"
                raise Failure("touched", f"a step that must be skipped {verb} {name!r}", tensor)

    def _judge_step(
        self,
        grads: Sequence[Array],
        before: _Tensors,
        after: _Tensors,
        expectation: Expectation,
        tally: Tally,
    ) -> None:
        """The parameters show what the optimizer was given, and whether it stepped just once."""
        samples = []
        for at, grad in enumerate(grads):
            old = {name: before[at, name] for name in ("param", _BUFFER) if (at, name) in before}
            if grad.size:
                inputs = {"scaled_grad": grad, **old}
                samples.append(Sample(at, grad.shape, inputs, {"param": after[at, "param"]}))
        self._shown = "params[{}]"
        for names in dict.fromkeys(tuple(each.inputs) for each in samples):
            alike = [each for each in samples if tuple(each.inputs) == names]
            judge_elements(alike, expectation, tally, PERIOD, {})

    def _simpler(self, case: ScalingCase) -> Iterator[ScalingCase]:
        for kept in subsets(len(case.steps)):
            yield replace(case, steps=tuple(case.steps[at] for at in kept))
        yield replace(case, idle=0)
        yield from (replace(case, grads=each) for each in case.grads.simpler())
        for name, choices in _CHOICES.items():
            yield replace(case, options=self._options({**case.options, name: choices[0]}))

    def _described(self, case: ScalingCase) -> tuple[Sequence[Shape], Options]:
        return case.grads.shapes, case.options


def _expected(
    scale: Expression, assumptions: Assumptions, inputs: Mapping[str, Floats]
) -> dict[str, Expected]:
    """The step of SGD on the unscaled gradient, which cannot be seen."""
    shape, sgd = inputs["param"].shape, get_rule("sgd")
    grad = expect({"grad": unscaled(variable("scaled_grad", shape), scale)}, inputs, assumptions)
    traced = sgd.trace(shape, sgd.options.resolve(_SGD_OPTIONS), int(_BUFFER in inputs), inputs)
    return expect(traced, {**inputs, **grad}, assumptions)


@lru_cache(maxsize=8)
def _drawn(seed: int) -> list[ScalingCase]:
    options = st.fixed_dictionaries({name: st.sampled_from(x) for name, x in _CHOICES.items()})
    step = st.sampled_from((None, None, None, None, _INF, _MINUS_INF, _NAN))
    steps = st.lists(step, min_size=2, max_size=5).map(tuple)
    return examples(st.builds(ScalingCase, gradients, options, steps), _GENERATED, seed)
