"""Which rule a live torch optimizer follows, and what each of its groups is held to."""

from collections import ChainMap
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch

from truestep.auditing.probing import find_rule_and_state
from truestep.auditing.reading import (
    Found,
    Names,
    Reading,
    arguments_of,
    as_stepped,
    reading_of,
    state_by_names,
)
from truestep.auditing.views import Terms, Unjudged
from truestep.core.formats import FLOAT32
from truestep.spec.optim import RULES, rule_of
from truestep.spec.optim.rule import Rule

_OWN = {
    getattr(torch.optim, name): RULES[name.lower()]
    for name in ("SGD", "Adagrad", "Adam", "AdamW", "RMSprop")
}
_PATHS = ("foreach", "fused", "capturable", "differentiable")
_DECOUPLED = "decoupled_weight_decay"


class TorchReading:
    """Raises Unjudged if no step of this optimizer can be judged."""

    def __init__(
        self, optimizer: Any, rule: Rule | None, names: Names, ignored: Collection[str]
    ) -> None:
        kind = type(optimizer)
        self._optimizer, self._is_told, self._is_own = optimizer, rule is not None, kind in _OWN
        arguments, passed_on = _arguments(kind)
        if self._is_own:
            rule = rule or _OWN[kind]
            found = Found(rule, state_by_names(rule, names))
        elif rule is None and kind.__module__.startswith("torch.optim."):
            raise Unjudged(f"{kind.__name__} follows none of the elementwise rules")
        else:
            rules = [rule] if rule else RULES.values()
            options = {x: x for x in passed_on if any(x in y.options.options for y in rules)}
            found = find_rule_and_state(kind, rule, {**options, **names}, state_by_names)
        self._has_two_decays = found.rule.name in ("adam", "adamw")
        ignored = {*ignored, *_PATHS, *[_DECOUPLED] * self._has_two_decays}
        found = replace(found, rule=as_stepped(optimizer, found.rule))
        self.reading: Reading = reading_of(kind.__name__, arguments, found, names, ignored)

    def terms(self, group: Mapping[str, Any]) -> Terms:
        values: Any = ChainMap(dict(group), vars(self._optimizer))
        if self._is_own:  # which ignores a group's own starting value
            starts = (x.initial for x in self.reading.rule.buffers.values())
            values.update({x: self._optimizer.defaults[x] for x in starts if x in values})
        terms = self.reading.terms(values, self.reading.arguments)
        # Another class was identified at the flag's default, and may give the flag no meaning.
        default = self.reading.arguments.get(_DECOUPLED, flag := group.get(_DECOUPLED))
        follows_flag = flag is not None and (self._is_own or flag != default)
        if self._has_two_decays and follows_flag and not self._is_told and terms.rule.choice:
            name = "adamw" if flag else "adam"
            terms = replace(terms, rule=rule_of(replace(terms.rule.choice, rule=name)))
        if group.get("capturable") or group.get("differentiable"):
            # These paths work their coefficients out in the count's format.
            terms = replace(terms, option_formats=(*terms.option_formats, FLOAT32))
        is_decoupled = terms.rule.switches.get("decay") == "decoupled"
        if not self._is_own:
            return terms
        return replace(
            terms, rounding="nearest", decays_apart=is_decoupled and not group.get("fused")
        )


def _arguments(kind: type) -> tuple[dict[str, Any], list[str]]:
    """What the constructor takes after the parameters, and which of that only its bases name."""
    own: dict[str, Any] | None = None
    every: dict[str, Any] = {}
    for each in kind.__mro__[: kind.__mro__.index(torch.optim.Optimizer)]:
        if "__init__" in vars(each):
            named, takes_any = arguments_of(vars(each)["__init__"])
            named = dict(list(named.items())[2:])
            own, every = named if own is None else own, {**named, **every}
            if not takes_any:
                break
    return every, [name for name in every if name not in (own or {})]
