"""Audits the optimizers of `truestep.impl.optim`."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from truestep.auditing.audits import Audit
from truestep.auditing.coverage import Coverage, Role
from truestep.auditing.reading import as_stepped
from truestep.auditing.settings import Settings
from truestep.auditing.views import Terms, Unjudged, View, Views, checked_view, or_reason
from truestep.core.errors import UsageError
from truestep.core.formats import HARDWARE_FORMATS
from truestep.core.profiles import at_least
from truestep.impl.devices import device_of, to_host
from truestep.impl.holding import converted
from truestep.impl.optim import Optimizer
from truestep.impl.optim.first_order import FirstOrder
from truestep.impl.optim.watching import SlotView, slot_views, watch
from truestep.spec.optim import get_rule
from truestep.spec.optim.rule import Rule


class ImplAudit(Audit):
    def __init__(
        self, optimizer: Optimizer, settings: Settings, rule: Rule | None, model: Any
    ) -> None:
        if not isinstance(optimizer, FirstOrder):
            raise UsageError(f"{optimizer.rule} is no elementwise rule, and only those are audited")
        if not isinstance(model, Mapping | None):
            raise UsageError("for a truestep optimizer, model must be a dict of its named arrays")
        super().__init__(type(optimizer).__name__, settings)
        self._optimizer, self._model = optimizer, model or {}
        self._rule = as_stepped(optimizer, rule or get_rule(optimizer.rule))
        self._coverage = Coverage(self._parameters, self._sampler) if model else None
        self._detach.append(watch(optimizer, self._watch))

    def _watch(self, grads: Any) -> Callable[[], None]:
        params = [each.param for each in slot_views(self._optimizer)]
        if any(each.is_capturing() for each in set(map(device_of, params)) if each):
            self._skip_captured(self._names())
        else:
            self._begin(lambda: self._views(list(grads)))
        return self._after

    def _after(self) -> None:
        self._end(lambda: self._views([None for _ in slot_views(self._optimizer)]))

    def _names(self) -> list[str]:
        given = {id(array): str(name) for name, array in self._model.items()}
        slots = enumerate(slot_views(self._optimizer))
        return [given.get(id(slot.param), f"param {at}") for at, slot in slots]

    def _views(self, grads: list[Any]) -> Views:
        views: dict[str, View | str] = {}
        for name, slot, grad in zip(self._names(), slot_views(self._optimizer), grads, strict=True):
            if name in views:
                views[name] = "two tensors have this name"
            else:
                views[name] = or_reason(self._view, slot, grad)
        return views

    def _view(self, slot: SlotView, grad: Any) -> View:
        for what, format in (("it", slot.format), ("its state", slot.state_format)):
            if format not in HARDWARE_FORMATS:
                raise Unjudged(f"{what} is in {format}, which is emulated")
        wide = at_least(slot.format)
        if grad is not None and not (
            device_of(grad) and grad.dtype in (slot.param.dtype, wide.dtype)
        ):
            grad = converted(np.asarray(to_host(grad)), wide)  # as the step reads it
        known = {k: x for k, x in slot.options.items() if k in self._rule.options.options}
        for name in (k for k, x in slot.options.items() if k not in known and x):
            raise Unjudged(f"its option {name} is active, and {self._rule.name} has no such one")
        terms = Terms(self._rule, self._rule.options.resolve(known), rounding=slot.rounding)
        numbers = {k: x for k, x in slot.numbers.items() if k in ("step", *self._rule.running)}
        return checked_view(terms, slot.param, grad, slot.buffers, numbers)

    def _parameters(self) -> Iterator[tuple[str, Any, Role]]:
        held = {id(each.param) for each in slot_views(self._optimizer)}
        for name, array in self._model.items():
            yield str(name), array, "held" if id(array) in held else "loose"
