"""Reads a torch optimizer: its rule, the options of each group, and the state of each tensor."""

import re
from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch

from truestep import torch_optim
from truestep.adapters.encodings import DECLARE, HOOK
from truestep.adapters.libraries import get_library
from truestep.adapters.torch.batches import is_dtensor
from truestep.adapters.torch.quantised import Quantised, parts_of, quantised_state
from truestep.auditing.reading import (
    Found,
    Names,
    Reading,
    arguments_of,
    as_stepped,
    find_rule_and_state,
    reading_of,
    state_by_names,
)
from truestep.auditing.torch_tensors import local, sparse_terms
from truestep.auditing.views import (
    Terms,
    Unjudged,
    View,
    checked_view,
    hardware_format,
    or_reason,
)
from truestep.core.errors import UsageError
from truestep.core.formats import FLOAT32, Format
from truestep.core.profiles import Profile, resolve_profile
from truestep.spec.optim import DECOUPLED, RULES, by_decay_flag, get_rule
from truestep.spec.optim.compensation import COMPENSATION
from truestep.spec.optim.rule import Rule

_OWN = {x.value: get_rule(title) for title, x in get_library("torch").optimizers.items()}
_MAPPINGS = (dict, Mapping)  # the first is much the quicker to test for
_PATHS = ("foreach", "fused", "capturable", "differentiable")
# Arguments that say only how state is stored. bitsandbytes keeps its own in `args`.
_STORAGE = re.compile(r"bits?$|8bit|quant|(block|group)_?size|^args$|^is_paged$")


class TorchReading:
    """Raises Unjudged if no step of this optimizer can be judged."""

    def __init__(
        self,
        optimizer: Any,
        rule: Rule | None,
        names: Names,
        ignored: Collection[str],
        profile: Profile | str | None,
    ) -> None:
        # Probing is in float32, where there is no compensation to find.
        names = dict(names)
        self._compensation, self._profile = names.pop(COMPENSATION, COMPENSATION), profile
        self._layouts = lru_cache(maxsize=None)(self._layout)
        kind = type(optimizer)
        self._optimizer, self._is_told, self._is_own = optimizer, rule is not None, kind in _OWN
        arguments, passed_on = _arguments(kind)
        if self._is_own:
            rule = rule or _OWN[kind]
            found = Found(rule, state_by_names(rule, names))
        else:
            rules = [rule] if rule else RULES.values()
            options = {x: x for x in passed_on if any(x in y.options.options for y in rules)}
            found = find_rule_and_state(kind, rule, {**options, **names}, state_by_names)
        has_two_decays = by_decay_flag(found.rule, True) is not None
        ignored = {*ignored, *_PATHS, *[DECOUPLED] * has_two_decays}
        self._is_ours = isinstance(optimizer, torch_optim.Optimizer)
        ignored |= {"rounding", "seed", "state_dtype"} if self._is_ours else set()
        self._is_declared = hasattr(optimizer, HOOK)
        self._may_quantise = self._is_declared or bool(found.state.layouts)
        if self._may_quantise:
            ignored |= set(filter(_STORAGE.search, arguments))
        found = replace(found, rule=as_stepped(optimizer, found.rule))
        self.reading: Reading = reading_of(kind.__name__, arguments, found, names, ignored)

    def terms(self, group: Mapping[str, Any]) -> Terms:
        values: Any = ChainMap(dict(group), vars(self._optimizer))
        if self._is_own:  # which ignores a group's own starting value, unless that is the rate
            starts = {x.initial for x in self.reading.rule.buffers.values()} - {"lr"}
            values.update({x: self._optimizer.defaults[x] for x in starts if x in values})
        terms = self.reading.terms(values, self.reading.arguments)
        # Another class was identified at the flag's default, and may give the flag no meaning.
        default = self.reading.arguments.get(DECOUPLED, flag := group.get(DECOUPLED))
        follows_flag = flag is not None and (self._is_own or flag != default)
        if follows_flag and not self._is_told and (meant := by_decay_flag(terms.rule, flag)):
            terms = replace(terms, rule=meant.family.rule(terms.rule.row, terms.rule.changes))
        if group.get("capturable") or group.get("differentiable"):
            # These paths work their coefficients out in the count's format.
            terms = replace(terms, option_formats=(*terms.option_formats, FLOAT32))
        is_decoupled = terms.options.get(DECOUPLED, terms.rule.switches.get("decay") == "decoupled")
        if self._is_ours:
            return replace(terms, rounding=group["rounding"])
        if not self._is_own:
            return replace(terms, judges_codes="encodings" not in self.reading.ignored)
        return replace(
            terms, rounding="nearest", decays_apart=is_decoupled and not group.get("fused")
        )

    def views(
        self, terms: Terms, group: Mapping[str, Any], with_gradients: bool
    ) -> Iterator[View | Unjudged]:
        """Of each parameter of the group."""
        scale = getattr(self._optimizer, "grad_scale", None)
        scale = None if scale is None else float(scale)
        for param in group["params"]:
            grad = param.grad if with_gradients else None
            yield or_reason(self._view, terms, group, param, grad, scale)

    def _layout(
        self, format: Format | None, rounding: str | None
    ) -> tuple[list[tuple[str, str, str]], set[str], bool]:
        """For a parameter in this format: its buffers, all known keys, and whether it is narrow."""
        keys = self.reading.state.buffers
        asked = format and resolve_profile(self._profile, format).parameter_rounding
        if "kahan" in (asked, rounding):
            keys = {**keys, COMPENSATION: self._compensation}
        buffers = [(name, key, f"its state {name}") for name, key in keys.items()]
        is_narrow = format is not None and not format.contains(FLOAT32)
        return buffers, {*keys.values(), *self.reading.ignored}, is_narrow

    def _quantised(self, param: Any, size: int, rule: Rule) -> dict[str, Quantised]:
        if not self._may_quantise:
            return {}
        try:
            return quantised_state(self._optimizer, param, size, rule, self.reading.state.layouts)
        except UsageError as error:
            remedy = f"correct {HOOK}" if self._is_declared else DECLARE
            raise Unjudged(str(error), remedy) from None

    def _keys_of(self, state: Mapping[Any, Any], quantised: Mapping[str, Quantised]) -> set[Any]:
        """Those that hold the parts. A method that declares them may work them out from any."""
        used = {key for each in quantised.values() for key in each.layout.keys}
        return {
            key
            for key, each in state.items()
            if self._is_declared or any(part[0] in used for part in parts_of({key: each}))
        }

    def _view(
        self, terms: Terms, group: Mapping[str, Any], param: Any, grad: Any, scale: float | None
    ) -> View:
        state, format = self._optimizer.state.get(param, {}), hardware_format(param)
        if not isinstance(state, _MAPPINGS):
            raise Unjudged("its state is no dict", "keep each parameter's state in a dict")
        keys, known, is_narrow = self._layouts(format, terms.rounding)
        own = local(param, "it", param)
        if quantised := self._quantised(param, own.numel(), terms.rule):
            keys = [each for each in keys if each[0] not in quantised]
            known = known | self._keys_of(state, quantised)
        # Beside a parameter of one element, a buffer looks like a count. Larger ones tell.
        peers = self._optimizer.state.values() if param.numel() == 1 else [state]
        for key in state:
            for peer in () if key in known else peers:
                if isinstance(peer, _MAPPINGS) and _holds_elements(peer.get(key)):
                    raise Unjudged.of_state(key, terms.rule)
        held = {name: (state[key], what) for name, key, what in keys if key in state}
        held |= {} if grad is None else {"grad": (grad, "its gradient")}
        sparse = {name: found for name, (x, _) in held.items() if (found := sparse_terms(x))}
        buffers = {name: local(*each, param) for name, each in held.items() if name not in sparse}
        places, count = self.reading.state.running, self.reading.state.count
        numbers, stored, is_shared = {}, list[str](), False
        for name, key in places.items():
            if key in state or key in group:
                numbers[name] = (state if key in state else group)[key]
            # torch's loader casts a tensor's own numbers to its dtype, and they stay so.
            stored += [name] * (is_narrow and hardware_format(state.get(key)) == format)
        if count and (count.key in state or count.key in group):
            is_shared = count.key in group and (count.shared or count.key not in state)
            taken = (group if is_shared else state)[count.key]
            numbers["step"] = taken - count.offset if count.offset else taken
        view = checked_view(
            terms,
            own,
            buffers.pop("grad", None),
            buffers,
            numbers,
            grad_scale=scale,
            shares_count=is_shared,
            unsharded=None if own is param else tuple(param.shape),
            stored_numbers=tuple(stored),
            quantised=quantised,
            sparse=sparse,
        )
        # A view with no gradient is of an idle step, or holds the count of the next one.
        if own is not param and is_dtensor(param) and grad is not None and view.couples:
            reason = f"it is sharded, and {terms.rule.name} needs the whole tensor"
            raise Unjudged(reason, "audit a short run without sharding")
        return view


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


def _holds_elements(value: Any) -> bool:
    """Whether a piece of state is more than a number or a setting."""
    if isinstance(value, torch.Tensor):
        return value.numel() > 1
    if isinstance(value, Mapping):
        return any(map(_holds_elements, value.values()))
    return isinstance(value, list | tuple) and any(map(_holds_elements, value))
