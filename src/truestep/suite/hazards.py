"""Short runs at everyday settings that show what conforms but hurts."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from truestep import spec
from truestep.adapters.base import OptimizerTarget, Run
from truestep.adapters.inputs.actions import Group, Inject, Start
from truestep.adapters.inputs.layouts import place
from truestep.adapters.inputs.space import Space, fit_shape
from truestep.core.formats import Format
from truestep.core.options import Options, with_epsilon
from truestep.judge.arrays import Array, floats
from truestep.judge.failure import Failure, Refusal
from truestep.spec.arithmetic.exact import ends

_STEPS = 32


class Hazards:
    def __init__(self, target: OptimizerTarget, space: Space, format: Format) -> None:
        self._target, self._space, self._format = target, space, format
        self._rule, self._shows_state = space.rule, target.shows_state and space.window == 1
        self._shape = fit_shape(self._rule, (1,))

    def find(self) -> set[str]:
        found: set[str] = set()
        for probe in (
            self._zero_gradient,
            self._lost_update,
            self._stuck_squares,
            self._negative_variance,
            self._stuck_count,
            self._shared_gradient,
            self._ignored_start,
        ):
            # These runs go past the suite's inputs, and give no verdict.
            with suppress(Failure, Refusal):
                found.update(probe())
        return found

    def _zero_gradient(self) -> Iterator[str]:
        options = self._options(weight_decay=0.0)
        if options.get("eps") and not np.isfinite(self._play(options, [0.0]).params()[0]).all():
            yield "ε underflows, and a zero gradient gives NaN"

    def _lost_update(self) -> Iterator[str]:
        options = self._options()
        for grad, what in ((1.0, "the update"), (0.0, "weight decay")):
            should_move = self._truth(options, grad, None)[0] != (1, 1)
            if should_move and _value(self._play(options, [grad] * _STEPS).params()[0]) == 1:
                yield f"at p = 1, {what} is lost to rounding on every step"

    def _stuck_squares(self) -> Iterator[str]:
        options = self._options(weight_decay=0.0)
        in_use = self._rule.buffer_shapes(self._shape, options)
        name = next((each for each in self._rule.squares if each in in_use), None)
        if name is None or not self._shows_state:
            return
        if _value(self._play(options, [1e-3]).states()[0].buffers[name]) == 0:
            yield f"g² underflows: a gradient of 0.001 leaves {name} at 0"
        run = self._play(options, [1.0])
        state = {key: each.copy() for key, each in run.states()[0].buffers.items()}
        after_one = {"step": 1, **state, **self._rule.numbers_after(options, 1)}
        should_fall = self._truth(options, 0.0, after_one)[1][name][1] < _value(state[name])
        self._advance(run, [0.0] * _STEPS)
        if should_fall and _value(run.states()[0].buffers[name]) == _value(state[name]):
            yield f"{name} never decays"

    def _negative_variance(self) -> Iterator[str]:
        options = self._options(centered=True, alpha=0.5, weight_decay=0.0)
        if options.get("centered"):
            run = self._play(options, [0.3] * (self._format.precision + 8))
            if np.isnan(run.params()[0]).any():
                yield "a steady gradient gives NaN: the centered variance rounds to zero or below"

    def _stuck_count(self) -> Iterator[str]:
        options = self._options(lr_decay=1e-3)
        can_be_set = self._shows_state and "late-states" in self._space.features
        if self._rule.uses_step(options) and can_be_set:
            run = self._play(options, [])
            shapes = self._rule.buffer_shapes(self._shape, options).items()
            buffers = {name: place(np.ones(x, self._format.dtype)) for name, x in shapes}
            run.inject(Inject(2**24, [buffers], self._rule.numbers_after(options, 2**24)))
            self._advance(run, [1.0])
            if run.states()[0].count == 2**24:
                yield "the step count sticks at 2²⁴"

    def _shared_gradient(self) -> Iterator[str]:
        # A function's caller owns the arrays, and may keep the gradient as state on purpose.
        if self._shows_state and "reloads" in self._target.features:
            run, grad = self._play(self._options(momentum=0.9), []), place(self._full(1.0))
            run.step([grad])
            if any(np.shares_memory(grad.array, x) for x in run.states()[0].buffers.values()):
                yield "the state shares memory with the gradient"

    def _ignored_start(self) -> Iterator[str]:
        for name in (each.initial for each in self._rule.buffers.values()):
            values = self._space.varied.get(str(name), ())
            if len(values) > 1 and "groups" in self._space.features:
                groups = [
                    Group(self._options(**{"lr": 0.5, str(name): x}), [i])
                    for i, x in enumerate(values[:2])
                ]
                run = self._target.start(Start([place(self._full(0.0)) for _ in groups], groups))
                run.step([place(self._full(1.0)) for _ in groups])
                if _value(run.params()[0]) == _value(run.params()[1]) != 0:
                    yield f"a group's own {name} is ignored"

    def _options(self, **changes: Any) -> Options:
        return self._space.options({**self._rule.options.defaults, **changes})

    def _full(self, value: float) -> Array:
        return np.full(self._shape, value, self._format.dtype)

    def _play(self, options: Options, grads: list[float]) -> Run:
        run = self._target.start(Start([place(self._full(1.0))], [Group(options, [0])]))
        self._advance(run, grads)
        return run

    def _advance(self, run: Run, grads: list[float]) -> None:
        for grad in np.repeat(grads, self._space.window):
            run.step([place(self._full(grad))])

    def _truth(self, options: Options, grad: float, state: Any) -> tuple[Any, dict[str, Any]]:
        """The ends of the true parameter and buffers, one step on from p = 1."""
        options = with_epsilon(options, 2 * self._format.roundoff)
        param, new = spec.step(self._rule, self._full(1.0), self._full(grad), state, **options)
        buffers = {name: ends(x.flat[0]) for name, x in new.items() if name in self._rule.buffers}
        return ends(param.item()), buffers


def _value(array: Array) -> float:
    return float(floats(array).flat[0])
