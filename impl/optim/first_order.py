"""The optimizers that step each parameter from its own gradient and buffers, in fused passes.

An audit can watch their steps and see their state, with no copy of either.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from truestep.core.errors import UsageError
from truestep.core.formats import FLOAT32, Format
from truestep.core.options import Options
from truestep.core.shapes import Shape
from truestep.impl.devices import CPU
from truestep.impl.numbers import Array
from truestep.impl.optim import saving
from truestep.impl.optim.arguments import Params, Unscaled, read_format
from truestep.impl.optim.engines import INTERPRETER, Engine, engine_for, is_compiled
from truestep.impl.optim.optimizer import Gradients, Optimizer
from truestep.impl.optim.rule import Buffers, Rule, precisely
from truestep.impl.optim.slots import Slot, check_unaliased
from truestep.impl.optim.stepping import Rounding, Step, read_rounding


class FirstOrder(Optimizer):
    """A parameter whose gradient is None keeps its value, its buffers and its step count.

    `state_dtype` is the format of the buffers. `rounding` may be "nearest", "kahan", or
    "stochastic" with random bits that `seed` decides. Unless `format` is named, `rounding` and a
    `state_dtype` of float32 leave parameters of more than 16 bits alone.
    """

    _definition: ClassVar[Rule]

    def __init_subclass__(cls) -> None:
        if hasattr(cls, "_definition"):
            cls._declared = cls._definition.options

    def __init__(
        self, params: Params, *, state_dtype: object, rounding: str, seed: int, **options: Any
    ) -> None:
        state_format = read_format(state_dtype)
        self._rounding = read_rounding(rounding, seed)
        super().__init__(params, **options)
        self._last: Step | None = None
        for slot in self._slots:
            if state_format and (slot.takes_rounding or state_format != FLOAT32):
                slot.state_format = state_format
        self._is_compiled = self._can_compile(self._rounding, [x.state_format for x in self._slots])
        for slot, wanted in zip(self._slots, self._wanted(), strict=True):
            slot.buffer_shapes = self._definition.buffer_shapes(slot.shape)
            slot.add_buffers(wanted)
            slot.numbers = self._definition.numbers

    @classmethod
    def state_size(cls, options: Options, shape: Shape) -> int:
        rule = cls._definition
        names, shapes = (
            rule.buffers(rule.for_tensor(options, shape, FLOAT32)),
            rule.buffer_shapes(shape),
        )
        return sum(math.prod(shapes.get(name, shape)) for name in names)

    @classmethod
    def is_elementwise(cls) -> bool:
        """Whether the step of an element reads no other element."""
        return not cls._definition.is_staged

    def state_dict(self) -> dict[str, Any]:
        states = map(saving.save_slot, self._slots, self._wanted())
        return super().state_dict() | {
            "rounding": self._rounding.mode,
            "seed": self._rounding.seed,
            "formats": [(slot.format.name, slot.state_format.name) for slot in self._slots],
            "state": dict(enumerate(states)),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._load_with(state_dict, self._saved_options(state_dict))

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_last": None}  # a plan holds addresses

    def _load_with(self, saved: Mapping[str, Any], all_options: Sequence[Options]) -> None:
        own = self._rounding
        rounding = read_rounding(saved.get("rounding", own.mode), saved.get("seed", own.seed))
        # A dict that names no rounding need not have a compensation, which then starts at 0.
        named = rounding._replace(mode=saved.get("rounding", "nearest"))
        wanted = self._wanted_by(all_options, named)
        states = saving.read_slots(saved, self._definition, self._slots, wanted)
        self._is_compiled = self._can_compile(rounding, [each.format for each in states])
        for group, options in zip(self._groups, all_options, strict=True):
            group.options = options
        for slot, step, format, buffers, numbers in states:
            slot.step, slot.state_format, slot.buffers = step, format, buffers
            slot.numbers = numbers
            slot.version += 1
        self._rounding, self._last = rounding, None

    def _step_with(self, grads: Gradients) -> None:
        self._prepare(grads, [group.options for group in self._groups]).take()

    def _prepare(self, grads: Gradients, settings: Sequence[Options]) -> Step:
        """The next step, checked and not yet taken. `settings` is what each group's rule reads."""
        given, wide = self._one_for_each(grads), type(grads) is Unscaled
        slots = [x for x, grad in zip(self._slots, given, strict=True) if grad is not None]
        if any_format := self._format is not None:
            wide = any(getattr(given[x.index], "dtype", None) != x.dtype for x in slots)
        checked = [slot.checked_gradient(given[slot.index], wide, any_format) for slot in slots]
        step, self._last = self._last, None
        if not (step and step.renew(slots, settings, wide)):
            step = Step(self._engine(), self._definition, self._precise, self._rounding, wide)
            for number, members in enumerate(self._members):
                present = [slot for slot in members if given[slot.index] is not None]
                step.add_group(number, settings[number], present)
            step.batch.seal()
        if self._device.is_capturing():
            self._check_capture(step, settings)
        step.batch.set_gradients(checked)
        for at in step.batch.gradients_inside(self._footprint.edges):
            check_unaliased(self._slots, self._footprint, slots[at].param, checked[at])
        step.gradients, self._last = checked, step
        return step

    def _check_capture(self, step: Step, settings: Sequence[Options]) -> None:
        refusal = "this step cannot be captured in a CUDA graph"
        if self._definition.is_staged:
            raise UsageError(f"{refusal}: a replay would use temporary arrays that are freed")
        if not self._repeats(step, settings):
            raise UsageError(
                f"{refusal}: its coefficients are worked out on the host, and a replay would need "
                "those of the next step"
            )

    def _numbers_of(self, group: int, slot: Slot) -> Mapping[str, Any]:
        """The count and the running numbers that its next step starts from."""
        return slot.counts()

    def _repeats(self, step: Step, settings: Sequence[Options]) -> bool:
        return step.repeats(settings)

    def _can_compile(self, rounding: Rounding, state_formats: Sequence[Format]) -> bool:
        for slot, state_format in zip(self._slots, state_formats, strict=True):
            if not is_compiled(slot.format, state_format, mode := rounding.mode_for(slot)):
                if self._device is CPU:
                    return False
                raise UsageError(
                    f"{slot.format} with {state_format} state and {mode} rounding runs only on "
                    f"the CPU, but the parameters are on {self._device}"
                )
        return True

    def _engine(self) -> Engine:
        return engine_for(self._device) if self._is_compiled else INTERPRETER

    def _precise(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function` of the options, in numbers as long as the parameters need."""
        return partial(precisely, self._wide_format, function) if self._wide_format else function

    def _wanted(self) -> list[Buffers]:
        return self._wanted_by([group.options for group in self._groups], self._rounding)

    def _wanted_by(self, all_options: Sequence[Options], rounding: Rounding) -> list[Buffers]:
        """The buffers of each slot."""
        rule = self._definition
        return [
            rounding.buffers(rule.buffers(rule.for_tensor(options, slot.shape, slot.format)), slot)
            for options, slots in zip(all_options, self._members, strict=True)
            for slot in slots
        ]


# Given the gradients before a step, it returns what to call after it.
Watcher = Callable[[Any], Callable[[], None]]


@dataclass(frozen=True)
class SlotView:
    param: Array
    buffers: Mapping[str, Array]
    numbers: Mapping[str, Any]  # "step", and the running numbers
    options: Options
    format: Format
    state_format: Format
    rounding: str


def slot_views(optimizer: FirstOrder) -> Iterator[SlotView]:
    for number, slots in enumerate(optimizer._members):
        options = optimizer._groups[number].options
        for slot in slots:
            numbers = optimizer._numbers_of(number, slot)
            formats = (slot.format, slot.state_format, optimizer._rounding.mode_for(slot))
            yield SlotView(slot.param, slot.buffers, numbers, options, *formats)


class _Watched:
    """Stands in for one optimizer's `_step_with`. A copy of the optimizer is not watched."""

    def __init__(self, optimizer: FirstOrder) -> None:
        self.optimizer = optimizer
        self.watchers: list[Watcher] = []

    def __call__(self, grads: Gradients) -> None:
        given = list(grads) if isinstance(grads, Iterator) else grads
        endings = [each(given) for each in self.watchers]
        type(self.optimizer)._step_with(self.optimizer, given)
        for each in endings:
            each()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Watched, (self.optimizer,)


def watch(optimizer: FirstOrder, watcher: Watcher) -> Callable[[], None]:
    """Returns what ends the watch."""
    watched = vars(optimizer).setdefault("_step_with", _Watched(optimizer))
    watched.watchers.append(watcher)
    return partial(_unwatch, watched, watcher)


def _unwatch(watched: _Watched, watcher: Watcher) -> None:
    watched.watchers.remove(watcher)
    if not watched.watchers:
        del vars(watched.optimizer)["_step_with"]
