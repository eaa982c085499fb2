"""How a loss scaler is driven: ours and its like, or torch's. Each steps SGD with momentum."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import lru_cache, partial
from typing import Any

import numpy as np
from hypothesis import strategies as st

from truestep.adapters.transcript import keywords_source, torch_device
from truestep.bounds.verdict import Expected, Floats, Tally, expect
from truestep.core.options import Options
from truestep.core.profiles import Assumptions
from truestep.core.shapes import Shape
from truestep.judge.arrays import Array, floats, same_values
from truestep.judge.elements import Expectation, Sample, judge_elements
from truestep.judge.failure import Failure, Refusal, require_array
from truestep.judge.steps import Oracle
from truestep.spec.arithmetic.expression import Expression, lift, variable
from truestep.spec.optim import get_rule
from truestep.spec.optim.loss_scaling import OPTIONS, next_scale, unscaled
from truestep.suite.inputs.smaller import subsets
from truestep.suite.inputs.strategies import examples
from truestep.suite.loop.base import LoopRow
from truestep.suite.loop.gradients import ASSORTED, PERIOD, Gradients, gradients
from truestep.suite.loop.transcript import Transcript

# The first step is not damped, so a skipped step that counts as one shows in the next.
SGD_OPTIONS = {"lr": 1.0, "momentum": 0.5, "dampening": 0.5}
STATE = "optimizer.state_dict()['state']"


class Scaler(ABC):
    """The transcript holds `params` before `start`, and `grads` before each `step`."""

    scale: str  # source text

    def __init__(self, transcript: Transcript) -> None:
        self._transcript = transcript

    @abstractmethod
    def start(self, options: Options) -> None: ...

    @abstractmethod
    def step(self, times: int = 1) -> bool | None:
        """Whether it says that it stepped, if it says."""

    def state(self) -> dict[tuple[int, str], Any]:
        """The optimizer's state by tensor and name. None and a count of 0 are as good as absent."""
        saved: Mapping[int, Mapping[str, Any]] = self._transcript.value(STATE)
        entries = (((at, name), x) for at, each in saved.items() for name, x in each.items())
        return {key: x for key, x in entries if x is not None and (key[1] != "step" or x)}

    def _repeat(self, line: str, times: int) -> None:
        self._transcript.run(line if times == 1 else f"for _ in range({times}): {line}")


class OurScaler(Scaler):
    scale = "scaler.scale"

    def start(self, options: Options) -> None:
        self._transcript.imports("from truestep.impl import optim")
        self._transcript.run(f"optimizer = optim.SGD(params{keywords_source(SGD_OPTIONS)})")
        self._transcript.construct("scaler", options)

    def step(self, times: int = 1) -> bool | None:
        self._repeat("stepped = scaler.step(optimizer, grads)", times)
        return bool(self._transcript.value("bool(stepped)"))


class TorchScaler(Scaler):
    """With a fused optimizer, it is the optimizer that unscales and skips."""

    scale = "scaler.get_scale()"

    def __init__(self, transcript: Transcript, is_fused: bool) -> None:
        super().__init__(transcript)
        self._options = SGD_OPTIONS | ({"fused": True} if is_fused else {})

    def start(self, options: Options) -> None:
        self._transcript.run(f"optimizer = torch.optim.SGD(params{keywords_source(self._options)})")
        self._transcript.construct("scaler", options)
        self._transcript.run(f"scaler.scale(torch.ones((){torch_device()}))  # makes the scale")

    def step(self, times: int = 1) -> bool | None:
        self._transcript.run("for p, g in zip(params, grads): p.grad = g")
        try:
            self._repeat("scaler.step(optimizer); scaler.update()", times)
        except Failure as failure:
            if "unscale FP16" in failure.problem:
                raise Refusal("GradScaler does not unscale float16 gradients") from None
            raise
        return None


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

_Snapshot = dict[tuple[int, str], Array]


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
        return {**choices, **self._callee.held}

    def _fields(self, has_failed: bool) -> dict[str, Any]:
        if self._callee.held.get("growth_interval", 0) > _MOST_IDLE_STEPS:
            self._notes.append("the interval is too long for the growth to be exercised")
        return super()._fields(has_failed)

    def _drive(self, case: ScalingCase, asked: ScalingCase, oracle: Oracle, tally: Tally) -> None:
        options, streak = OPTIONS.resolve(case.options), case.idle
        scaler, params = self._start(case)
        scale = self._scale(scaler, lift(options["init_scale"]), oracle, tally)
        for index, overflow in enumerate(case.steps):
            grads = self._gradients(case, index, overflow)
            is_finite = all(np.isfinite(floats(each)).all() for each in grads)
            if is_finite and self._may_overflow(grads, scale):
                return  # the step may be taken or skipped
            new_scale, streak = next_scale(scale, streak, is_finite, options)
            try:
                before = _snapshot(scaler, params)
                self._give("grads", grads, case.grads)
                self._require_answer(scaler.step(), is_finite)
                if is_finite:
                    expectation = partial(_expected, scale, oracle.assumptions)
                    self._judge_step(grads, before, _snapshot(scaler, params), expectation, tally)
                else:
                    self._require_untouched(before, _snapshot(scaler, params))
                scale = self._scale(scaler, new_scale, oracle, tally)
            except Failure as failure:
                failure.calls = case.idle + index + 1
                raise

    def _start(self, case: ScalingCase) -> tuple[Scaler, list[Array]]:
        transcript, target = self._transcript, self._target
        is_torch = target.library == "torch"
        scaler = (
            TorchScaler(transcript, target.variant == "fused")
            if is_torch
            else OurScaler(transcript)
        )
        zeros = [np.zeros(shape, self._format.dtype) for shape in case.grads.shapes]
        params = self._give("params", zeros, case.grads)
        scaler.start(case.options)
        if case.idle:
            self._give("grads", zeros, case.grads)
            scaler.step(case.idle)
        return scaler, params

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

    def _scale(
        self, scaler: Scaler, wanted: Expression, oracle: Oracle, tally: Tally
    ) -> Expression:
        """Judges the scale, and gives the target's own for the next step."""
        expected = expect({"scale": wanted}, {}, oracle.assumptions)["scale"]
        self._judge_number("scale", scaler.scale, expected, tally)
        got = self._transcript.number(scaler.scale, "scale")
        return lift(Fraction(got)) if math.isfinite(got) else wanted

    def _require_answer(self, stepped: bool | None, is_finite: bool) -> None:
        if stepped not in (None, is_finite):
            self._shown = "stepped"
            which = "every gradient is finite" if is_finite else "a gradient is not finite"
            raise Failure("answer", f"the step returned {stepped}, though {which}")

    def _require_untouched(self, before: _Snapshot, after: _Snapshot) -> None:
        for key in dict.fromkeys([*before, *after]):
            if key not in before or key not in after or not same_values(before[key], after[key]):
                tensor, name = key
                self._shown = "params[{}]" if name == "param" else f"{STATE}.get({{}})"
                verb = "changed" if key in before else "created"
                raise Failure("touched", f"a step that must be skipped {verb} {name!r}", tensor)

    def _judge_step(
        self,
        grads: Sequence[Array],
        before: _Snapshot,
        after: _Snapshot,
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


def _snapshot(scaler: Scaler, params: Sequence[Array]) -> _Snapshot:
    """Copies of the parameters and of the optimizer's state, by tensor and name."""
    found = {(at, "param"): each.copy() for at, each in enumerate(params)}
    for key, each in scaler.state().items():
        found[key] = np.array(each if isinstance(each, int) else require_array(key[1], each))
    return found


def _expected(
    scale: Expression, assumptions: Assumptions, inputs: Mapping[str, Floats]
) -> dict[str, Expected]:
    """The step of SGD on the unscaled gradient, which cannot be seen."""
    shape, sgd = inputs["param"].shape, get_rule("sgd")
    grad = expect({"grad": unscaled(variable("scaled_grad", shape), scale)}, inputs, assumptions)
    traced = sgd.trace(shape, sgd.options.resolve(SGD_OPTIONS), int(_BUFFER in inputs), inputs)
    return expect(traced, {**inputs, **grad}, assumptions)


@lru_cache(maxsize=8)
def _drawn(seed: int) -> list[ScalingCase]:
    options = st.fixed_dictionaries({name: st.sampled_from(x) for name, x in _CHOICES.items()})
    step = st.sampled_from((None, None, None, None, _INF, _MINUS_INF, _NAN))
    steps = st.lists(step, min_size=2, max_size=5).map(tuple)
    return examples(st.builds(ScalingCase, gradients, options, steps), _GENERATED, seed)
