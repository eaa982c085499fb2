"""Lets an audit see an optimizer's steps and its state, without a copy of either."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from truestep.core.formats import Format
from truestep.core.options import Options
from truestep.impl.numbers import Array
from truestep.impl.optim.averaging import Averaging
from truestep.impl.optim.first_order import FirstOrder
from truestep.impl.optim.optimizer import Gradients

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
        running = optimizer._running[number] if isinstance(optimizer, Averaging) else None
        for slot in slots:
            numbers = running or {"step": slot.step}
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
