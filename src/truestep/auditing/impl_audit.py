"""Audits the optimizers of `truestep.impl.optim`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from truestep.auditing.audits import Audit, Course, Settings
from truestep.auditing.coverage import Role
from truestep.auditing.reading import as_stepped
from truestep.auditing.views import (
    PLAIN_TENSORS,
    Terms,
    Unjudged,
    View,
    Views,
    checked_view,
    or_reason,
)
from truestep.core.errors import UsageError
from truestep.core.formats import HARDWARE_FORMATS
from truestep.core.profiles import at_least
from truestep.impl.devices import device_of, to_host
from truestep.impl.holding import converted
from truestep.impl.optim import Optimizer
from truestep.impl.optim.first_order import FirstOrder, SlotView, slot_views, watch
from truestep.spec.optim import get_rule
from truestep.spec.optim.rule import Rule


class ImplAudit(Audit):
    """`optimizers` has each with its rule, if that is given."""

    def __init__(
        self, optimizers: Sequence[tuple[Optimizer, Rule | None]], settings: Settings, model: Any
    ) -> None:
        self._optimizers: list[FirstOrder] = []
        for each, _ in optimizers:
            if not isinstance(each, FirstOrder):
                raise UsageError(f"{each.rule} is no elementwise rule, and only those are audited")
            self._optimizers.append(each)
        if not isinstance(model, Mapping | None):
            raise UsageError("for a truestep optimizer, model must be a dict of its named arrays")
        super().__init__(" and ".join(type(each).__name__ for each in self._optimizers), settings)
        self._model = model or {}
        rules = [as_stepped(each, rule or get_rule(each.rule)) for each, rule in optimizers]
        for each, rule in zip(self._optimizers, rules, strict=True):
            roles = partial(self._roles, each) if model else None
            course = Course(self._auditor, partial(self._names, each), roles)
            self._detach.append(watch(each, partial(self._watch, each, rule, course)))

    def _watch(
        self, optimizer: FirstOrder, rule: Rule, course: Course, grads: Any
    ) -> Callable[[], None]:
        params, views = _params(optimizer), partial(self._views, optimizer, rule)
        if any(each.is_capturing() for each in set(map(device_of, params)) if each):
            course.skip_captured()
        else:
            course.begin(lambda: views(list(grads)))
        return lambda: course.end(lambda: views([None] * len(params)))

    def _names(self, optimizer: FirstOrder) -> list[str]:
        given = {id(array): str(name) for name, array in self._model.items()}
        earlier = self._optimizers[: self._optimizers.index(optimizer)]
        params = enumerate(_params(optimizer), sum(len(_params(each)) for each in earlier))
        return [given.get(id(param), f"param {at}") for at, param in params]

    def _views(self, optimizer: FirstOrder, rule: Rule, grads: list[Any]) -> Views:
        views: dict[str, View | Unjudged] = {}
        slots = slot_views(optimizer)
        for name, slot, grad in zip(self._names(optimizer), slots, grads, strict=True):
            if name in views:
                views[name] = Unjudged("two tensors have this name", "rename one in model=")
            else:
                views[name] = or_reason(_view, rule, slot, grad)
        return views

    def _roles(self, optimizer: FirstOrder) -> Iterator[tuple[str, Any, Role]]:
        mine = set(map(id, _params(optimizer)))
        anyones = {id(x) for each in self._optimizers for x in _params(each)}
        for name, array in self._model.items():
            if id(array) in mine or id(array) not in anyones:
                yield str(name), array, "held" if id(array) in mine else "loose"


def _params(optimizer: FirstOrder) -> list[Any]:
    return [each.param for each in slot_views(optimizer)]


def _view(rule: Rule, slot: SlotView, grad: Any) -> View:
    for what, format in (("it", slot.format), ("its state", slot.state_format)):
        if format not in HARDWARE_FORMATS:
            raise Unjudged(f"{what} is in {format}, which is emulated", PLAIN_TENSORS)
    wide = at_least(slot.format)
    if grad is not None and not (device_of(grad) and grad.dtype in (slot.param.dtype, wide.dtype)):
        grad = converted(np.asarray(to_host(grad)), wide)  # as the step reads it
    known = {k: x for k, x in slot.options.items() if k in rule.options.options}
    for name in (k for k, x in slot.options.items() if k not in known and x):
        reason = Unjudged.of_option(name, rule).reason
        raise Unjudged(reason, "turn it off, or leave out rule=")
    terms = Terms(rule, rule.options.resolve(known), rounding=slot.rounding)
    numbers = {k: x for k, x in slot.numbers.items() if k in ("step", *rule.running)}
    return checked_view(terms, slot.param, grad, slot.buffers, numbers)
