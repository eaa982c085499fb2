"""Finds out, by probing, which tensors an optimizer quantises the state of, and how that decodes.

A fault must not hide the encoding, and a wrong guess must not look like a fault. So a layout holds
if its values are plainly an encoding of the rule's, as they are when only the step is wrong. It
also holds if the next step conforms to them, as it does when only the encoding is wrong.
"""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from truestep.adapters.encodings import DECLARE, Layout, likeliest_layout, may_be_codes
from truestep.adapters.inputs.actions import Group, Start
from truestep.adapters.inputs.edge_cases import fullest
from truestep.adapters.inputs.layouts import place
from truestep.adapters.inputs.space import Space, fit_shape
from truestep.adapters.inputs.values import stored
from truestep.adapters.probed import ProbedRun, ProbedTarget, StateMap
from truestep.bounds.verdict import Tally
from truestep.core.options import Options
from truestep.core.shapes import Shape
from truestep.judge.arrays import Array, floats, is_real, same_values
from truestep.judge.failure import Failure, Refusal
from truestep.judge.steps import Oracle, StepQuery
from truestep.judge.stored_steps import StoredJudge, StoredSample

# Past the suite's largest tensor. A row is no power of 2, which tells rows from blocks.
LARGEST = (1024, 384)
WIDTH = 64  # of the other tensors that are tried


@dataclass(frozen=True)
class Quantisation:
    """`layouts` is empty where the optimizer declares them, or where there is a `problem`."""

    least: int  # elements that were seen to be quantised; half as many were not
    block: int = 1  # the longest, or 1 if it depends on the shape
    layouts: Mapping[str, Layout] = field(default_factory=dict)
    left_off: Options = field(default_factory=dict)  # with which such a tensor takes no step
    problem: str | None = None  # why it cannot be judged

    @property
    def most_plain(self) -> int:
        return self.least // 2 if self.least > WIDTH else 0

    @property
    def reason(self) -> str:
        return f"its state is quantised for a tensor of {self.least:,} elements, and {self.problem}"


def find_quantisation(target: ProbedTarget, space: Space, oracle: Oracle) -> Quantisation | None:
    """The target has its mapping for small tensors, if one was found.

    Raises Failure or Refusal if it takes no step on a large tensor.
    """
    needed = (each.needs for each in space.rule.buffers.values() if each.needs)
    left_off: Options = {}
    try:
        is_quantised = (prober := _Prober(target, space, oracle, left_off)).is_quantised(LARGEST)
    except (Failure, Refusal):  # a further buffer may be what it cannot quantise
        left_off = {name: space.rule.options.defaults[name] for name in needed}
        is_quantised = (prober := _Prober(target, space, oracle, left_off)).is_quantised(LARGEST)
    if not is_quantised:
        return None
    found = Quantisation(prober.least(), left_off=left_off)
    if not target.reads_codes:
        return replace(found, problem="that is judged only in torch")
    try:
        return prober.decoded(found)
    except (Failure, Refusal) as why:
        return replace(found, problem=why.problem if isinstance(why, Failure) else str(why))


class _Prober:
    def __init__(
        self, target: ProbedTarget, space: Space, oracle: Oracle, left_off: Options
    ) -> None:
        self._target, self._rule, self._oracle = target, space.rule, oracle
        self._map, self._format = target.state_map or StateMap({}, None), oracle.assumptions.storage
        self._options = space.options({**fullest(space.rule), **left_off, "weight_decay": 0.0})

    def _stepped(self, grad: Array, layouts: Mapping[str, Layout] | None = None) -> ProbedRun:
        target = replace(self._target, state_map=replace(self._map, layouts=layouts or {}))
        run = target.start(Start([place(np.zeros_like(grad))], [Group(self._options, [0])]))
        run.step([place(grad)])
        return run

    def is_quantised(self, shape: Shape) -> bool:
        ones = np.ones(fit_shape(self._rule, shape), self._format.dtype)
        run = self._stepped(ones)
        return bool(run.encoded(0) or (ones.itemsize > 1 and self._codes(run.held(0), ones.size)))

    def least(self) -> int:
        size = WIDTH
        while size < math.prod(LARGEST):
            with suppress(Failure, Refusal):  # as for a tensor that is less than a block
                if self.is_quantised((size // WIDTH, WIDTH)):
                    break
            size *= 2
        return size

    def _codes(self, held: Mapping[Any, Array], size: int) -> list[Any]:
        mapped = list(self._map.buffers.values())
        keys = mapped if mapped and all(key in held for key in mapped) else held
        return [key for key in keys if may_be_codes(held[key], size)]

    def decoded(self, found: Quantisation) -> Quantisation:
        """Raises Refusal if no layouts hold."""
        shape = fit_shape(self._rule, (max(found.least // 256, 64), LARGEST[1]))
        first, second = stored(np.random.default_rng(0).standard_normal((2, *shape)), self._format)
        run = self._stepped(first)
        if declared := run.encoded(0):
            blocks = (x.block for x in declared.values() if x.block not in (shape[-1], first.size))
            return replace(found, block=max(blocks, default=1))
        held = {key: each.copy() for key, each in run.held(0).items()}
        query = StepQuery(self._rule, self._rule.options.resolve(self._options), 0).about(shape)
        layouts, plain, are_plain = self._layouts(query, first, held)
        known = {*plain, *(key for each in layouts.values() for key in each.keys)}
        for key in (each for each in self._codes(held, first.size) if each not in known):
            raise Refusal(f"no scales were found for {key!r}; {DECLARE}")
        if not (are_plain or self._steps_from(layouts, query, first, second)):
            raise Refusal(f"no way of decoding it fits; {DECLARE}")
        run.step([place(second)])
        for key, each in run.held(0).items():
            is_other = key not in known and each.size > 1
            if is_other and (key not in held or not same_values(held[key], each)):
                raise Refusal(f"its state {key!r} is no part of the rule")
        return replace(found, block=max(x.block or 1 for x in layouts.values()), layouts=layouts)

    def _layouts(
        self, query: StepQuery, grad: Array, held: Mapping[Any, Array]
    ) -> tuple[dict[str, Layout], list[Any], bool]:
        """Those that fit best, the keys of the other buffers, and whether each plainly fits."""
        layouts, plain, are_plain = dict[str, Layout](), list[Any](), True
        given = floats(grad if query.couples else grad.reshape(-1))
        inputs = {"param": np.zeros_like(given), "grad": given}
        expected = self._oracle.expect_as_held(query, inputs, self._rule.buffers)
        wide = {key: x for key, x in held.items() if is_real(x) and x.itemsize > 1}
        for name, shape in self._rule.buffer_shapes(grad.shape, query.options).items():
            true, key = expected[name].least_true().astype(float), self._map.buffers.get(name)
            true = true.reshape(shape)
            alike = (k for k, x in wide.items() if x.shape == shape and k not in plain)
            fitting = (
                k for k in alike if k == key or np.allclose(floats(wide[k]), true, 0.1, 1e-4)
            )
            if keys := list(fitting):
                plain.append(key if key in keys else keys[0])
            elif shape == grad.shape and (
                best := likeliest_layout(str(key or name), held, true, layouts.values())
            ):
                layouts[name], are_plain = best[0], are_plain and best[1]
            else:
                raise Refusal(f"no codes and scales in it give {name}; {DECLARE}")
        return layouts, plain, are_plain

    def _steps_from(
        self, layouts: Mapping[str, Layout], query: StepQuery, first: Array, second: Array
    ) -> bool:
        """Whether the second step moves the parameter as the decoded state says."""
        run = self._stepped(first, layouts)
        (state,), shapes = run.states(), self._rule.buffer_shapes(first.shape, query.options)
        if not shapes.keys() <= state.buffers.keys():
            return False
        inputs = {"param": run.params()[0].copy(), "grad": second}
        inputs |= {name: state.buffers[name].copy() for name in shapes}
        run.step([place(second)])
        sample = StoredSample(
            0, first.shape, inputs, {"param": run.params()[0]}, read=state.encoded
        )
        try:
            following = replace(query, steps_taken=1, previous=query)
            StoredJudge(self._oracle, tally := Tally(), 1).judge([(following, sample)])
        except Failure:
            return False
        return tally.is_telling()
