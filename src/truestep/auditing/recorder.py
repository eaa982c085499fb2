"""Copies what an optimizer holds before a step, and pairs it with what it holds after."""

import math
from dataclasses import dataclass, replace

import numpy as np

from truestep.auditing.sampling import Sampler
from truestep.auditing.snapshots import Snapshots
from truestep.auditing.views import Unjudged, View
from truestep.core.formats import FLOAT32, get_format
from truestep.core.profiles import Assumptions, Profile, at_least, resolve_profile
from truestep.core.shapes import Shape
from truestep.judge.arrays import Array, is_on_gpu
from truestep.judge.recorded_step import Moment, RecordedStep
from truestep.judge.rounded_stores import rule_under
from truestep.spec.optim.compensation import COMPENSATION


@dataclass(frozen=True)
class Begun:
    view: View
    positions: Array | None
    before: Moment


@dataclass(frozen=True)
class Seen:
    """One tensor's step, of all its elements or of those at `positions`."""

    name: str
    shape: Shape
    positions: Array | None
    step: RecordedStep

    def index(self, at: int) -> tuple[int, ...]:
        position = at if self.positions is None else self.positions[at]
        return tuple(map(int, np.unravel_index(position, self.shape)))


class Recorder:
    def __init__(self, sampler: Sampler, profile: Profile | str | None) -> None:
        self._sampler, self._profile, self._snapshots = sampler, profile, Snapshots()

    def begin(self, name: str, view: View, number: int) -> Begun:
        positions = self._sampler.positions(name, math.prod(view.arrays["param"].shape), number)
        if positions is not None and view.reduces:
            positions = None
        arrays = {
            key: self._snapshots.copy((name, key), each, positions)
            for key, each in view.arrays.items()
        }
        if "grad" in arrays and view.grad_scale is not None:
            wide = at_least(get_format(arrays["grad"].dtype)).dtype
            arrays["grad"] = arrays["grad"].astype(wide, copy=False)
            arrays["grad"] /= np.array(view.grad_scale, wide)
        return Begun(view, positions, Moment(arrays, view.numbers))

    def end(self, name: str, begun: Begun, view: View | str) -> Seen:
        """Raises Unjudged."""
        if isinstance(view, str):
            raise Unjudged(view)
        terms, shape = begun.view.terms, tuple(begun.view.arrays["param"].shape)
        for option, value in terms.options.items():
            if view.terms.options.get(option) != value:
                raise Unjudged(f"the step changes its own option {option}")
        if tuple(view.arrays["param"].shape) != shape:
            raise Unjudged("the step changes its shape")
        assumed = self._assumptions(begun.view)
        rule = rule_under(terms.rule, assumed)
        is_idle = "grad" not in begun.before.arrays
        arrays = {
            key: self._snapshots.look((name, key, "new"), each, begun.positions)
            for key, each in view.arrays.items()
            if key != "grad"
        }
        if COMPENSATION in rule.buffers and terms.rounding == "nearest" and not is_idle:
            arrays[COMPENSATION] = np.zeros_like(arrays["param"])  # it is known to keep none
        counts = ["step"] * rule.uses_step(terms.options)
        for key in () if is_idle else (*rule.buffers_in_use(terms.options), *counts, *rule.running):
            if key not in arrays and key not in view.numbers:
                raise Unjudged(f"its state has no {key}; say where that is in names=")
        after = Moment(arrays, {} if is_idle and view.shares_count else view.numbers)
        step = RecordedStep(
            rule, assumed, terms.options, begun.before, after, begun.view.param_shape
        )
        return Seen(name, shape, begun.positions, step)

    def _assumptions(self, view: View) -> Assumptions:
        """The user's profile, with what the optimizer's own settings call for."""
        param = view.arrays["param"]
        assumed = resolve_profile(self._profile, get_format(param.dtype), is_on_gpu(param))
        for format in view.terms.option_formats:
            if assumed.coefficient.contains(format):
                assumed = replace(assumed, coefficient=format)
        if (rounding := view.terms.rounding) not in (None, "nearest"):
            if assumed.storage.contains(FLOAT32):
                raise Unjudged(f"{rounding} rounding is modelled only in 16-bit formats")
            assumed = replace(assumed, rounding=str(rounding))
        return assumed
