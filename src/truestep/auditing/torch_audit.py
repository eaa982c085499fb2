"""Audits a torch optimizer through its step hooks: its rule, its tensors and this rank's share."""

import inspect
import sys
from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from truestep.adapters.libraries import get_library
from truestep.auditing.audits import Audit, Settings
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
from truestep.auditing.recording import (
    Coverage,
    Role,
    Terms,
    Unjudged,
    View,
    Views,
    checked_view,
    hardware_format,
    or_reason,
)
from truestep.core.errors import UsageError
from truestep.core.formats import FLOAT32
from truestep.core.profiles import resolve_profile
from truestep.spec.optim import DECOUPLED, RULES, by_decay_flag, get_rule
from truestep.spec.optim.compensation import COMPENSATION
from truestep.spec.optim.rule import Rule


def _local(value: Any, what: str, param: Any) -> Any:
    """A plain dense tensor with this rank's share of `value`. Raises Unjudged."""
    if not isinstance(value, torch.Tensor):
        return value
    tensor: Any = value.detach()
    module = sys.modules.get("torch.distributed.tensor")
    if module and isinstance(tensor, module.DTensor):
        if tensor.placements != getattr(param, "placements", None):
            raise Unjudged(f"{what} is not sharded as the parameter is")
        if any(each.is_partial() for each in tensor.placements):
            raise Unjudged(f"{what} is a partial sum")
        tensor = tensor.to_local()
    if type(tensor) is not torch.Tensor:
        raise Unjudged(f"{what} is a {type(tensor).__name__}, which may be quantised")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise Unjudged(f"{what} is sparse")
    if tensor.is_meta or tensor.is_quantized:
        raise Unjudged(f"{what} {'has no data' if tensor.is_meta else 'is quantised'}")
    return tensor


def _holds_elements(value: Any) -> bool:
    """Whether a piece of state is more than a number or a setting."""
    if isinstance(value, Mapping):
        return any(map(_holds_elements, value.values()))
    if isinstance(value, list | tuple):
        return any(map(_holds_elements, value))
    return isinstance(value, torch.Tensor) and value.numel() > 1


_OWN = {x.value: get_rule(title) for title, x in get_library("torch").optimizers.items()}
_PATHS = ("foreach", "fused", "capturable", "differentiable")


class _TorchReading:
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
        has_two_decays = by_decay_flag(found.rule, True) is not None
        ignored = {*ignored, *_PATHS, *[DECOUPLED] * has_two_decays}
        found = replace(found, rule=as_stepped(optimizer, found.rule))
        self.reading: Reading = reading_of(kind.__name__, arguments, found, names, ignored)

    def terms(self, group: Mapping[str, Any]) -> Terms:
        values: Any = ChainMap(dict(group), vars(self._optimizer))
        if self._is_own:  # which ignores a group's own starting value
            starts = (x.initial for x in self.reading.rule.buffers.values())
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


Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_HOOKED_STEP = torch.optim.Optimizer.profile_hook_step(print).__code__


class TorchAudit(Audit):
    def __init__(
        self,
        optimizer: Any,
        settings: Settings,
        rule: Rule | None,
        model: Any,
        names: Names,
        ignored: Collection[str],
    ) -> None:
        if not isinstance(model, torch.nn.Module | None):
            raise UsageError(f"model must be a torch module, not {type(model).__name__}")
        self._whole, self._optimizer, self._model = optimizer, _stepping(optimizer), model
        super().__init__(type(self._optimizer).__name__, settings)
        if _is_capturing():  # probing takes steps of its own
            raise UsageError("attach the audit before the capture of a CUDA graph begins")
        # Probing is in float32, where there is no compensation to find.
        names = dict(names)
        self._compensation = names.pop(COMPENSATION, COMPENSATION)
        self._reading = or_reason(_TorchReading, self._optimizer, rule, names, ignored)
        self._coverage = (
            None if model is None else Coverage(partial(self._parameters, model), self._sampler)
        )
        self._closure_calls: int | None = None
        self._objection: str | None = None
        self._has_overflowed = False
        # A compiled step must call the hooks, and not trace them.
        untraced: Any = torch.compiler.disable
        self._before, self._after_closure = untraced(self._on_arguments), untraced(self._on_closure)
        self._first = self._optimizer.register_step_pre_hook(untraced(self._pre_hook))
        last = self._optimizer.register_step_post_hook(untraced(self._post_hook))
        self._optimizer._optimizer_step_post_hooks.move_to_end(last.id, last=False)
        self._detach += [self._first.remove, last.remove]

    def _pre_hook(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A later hook may still clip the gradients, so the copies are taken after the last."""
        if self._is_nested():
            return None
        hooks = optimizer._optimizer_step_pre_hooks
        if (last := next(reversed(hooks))) == self._first.id:
            return self._before(args, kwargs)
        theirs = hooks[last]

        def both(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            hooks[last] = theirs
            return self._before(*(theirs(optimizer, args, kwargs) or (args, kwargs)))

        hooks[last] = both
        return None

    def _on_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        closure = args[1] if args[1:] else kwargs.get("closure")
        others = [*args[2:], *(x for name, x in kwargs.items() if name != "closure")]
        self._closure_calls, self._objection = None, None
        if _is_capturing():
            names, groups = self._names(), self._optimizer.param_groups
            self._skip_captured(names[id(x)] for each in groups for x in each["params"])
            return args, kwargs
        if any(each is not None for each in others) or not (closure is None or callable(closure)):
            self._objection = "its step was given arguments that no rule models"
        elif closure is not None and self._recorder:
            self._closure_calls, watched = 0, partial(self._call_closure, closure)
            if args[1:]:
                return (args[0], watched, *args[2:]), kwargs
            return args, {**kwargs, "closure": watched}
        self._begin(self._views_before)
        return args, kwargs

    def _call_closure(self, closure: Any, *args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        self._after_closure()
        return loss

    def _on_closure(self) -> None:
        self._closure_calls = (self._closure_calls or 0) + 1
        if self._closure_calls > 1:
            self._objection = "its step calls the closure more than once"
        if self._closure_calls <= 2:
            self._begin(self._views_before)

    def _post_hook(self, *_: Any) -> None:
        if self._is_nested():
            return
        if self._closure_calls == 0:
            self._objection = "its step did not call the closure"
            self._begin(self._views_before)
        self._end(partial(self._views, False), self._has_overflowed)

    def _is_nested(self) -> bool:
        """A subclass's step may call its base's, and then torch runs the hooks for both."""
        frame, depth = inspect.currentframe(), 0
        while frame:
            depth += frame.f_code is _HOOKED_STEP and frame.f_locals["self"] is self._optimizer
            frame = frame.f_back
        return depth > 1

    def _views_before(self) -> Views:
        found_inf = getattr(self._optimizer, "found_inf", None)
        self._has_overflowed = found_inf is not None and bool(found_inf)
        return self._views(not self._has_overflowed)

    def _views(self, with_gradients: bool) -> Views:
        names, views = self._names(), dict[str, View | str]()
        for group in self._optimizer.param_groups:
            terms = or_reason(self._terms, group)
            for param in group["params"]:
                if (name := names[id(param)]) in views:
                    views[name] = "the optimizer holds it twice"
                elif isinstance(terms, str):
                    views[name] = terms
                else:
                    grad = param.grad if with_gradients else None
                    views[name] = or_reason(self._view, terms, group, param, grad)
        return views

    def _terms(self, group: Mapping[str, Any]) -> Terms:
        if self._objection:
            raise Unjudged(self._objection)
        if isinstance(self._reading, str):
            raise Unjudged(self._reading)
        terms = self._reading.terms(group)
        if self._closure_calls and terms.rule.switches.get("holds") == "x":
            raise Unjudged("its step moves the parameters before it calls the closure")
        return terms

    def _view(self, terms: Terms, group: Mapping[str, Any], param: Any, grad: Any) -> View:
        assert not isinstance(self._reading, str)
        reading, state = self._reading.reading, self._optimizer.state.get(param, {})
        keys = reading.state.buffers
        format, profile = hardware_format(param), self._settings.profile
        if format and resolve_profile(profile, format).parameter_rounding == "kahan":
            keys = {**keys, COMPENSATION: self._compensation}
        if not isinstance(state, Mapping):
            raise Unjudged("its state is no dict")
        # Beside a parameter of one element, a buffer looks like a count. Larger ones tell.
        peers = self._optimizer.state.values() if param.numel() == 1 else [state]
        for key in (each for each in state if each not in (*keys.values(), *reading.ignored)):
            if any(isinstance(x, Mapping) and _holds_elements(x.get(key)) for x in peers):
                raise Unjudged(f"its state {key!r} is no part of {terms.rule.name}")
        buffers = {x: _local(state.get(key), f"its state {x}", param) for x, key in keys.items()}
        held = {**group, **state}
        places = reading.state.running
        numbers = {name: held[key] for name, key in places.items() if key in held}
        count = reading.state.count
        is_shared = (
            count is not None and count.key in group and (count.shared or count.key not in state)
        )
        if count and count.key in held:
            numbers["step"] = (group if is_shared else state)[count.key] - count.offset
        scale = getattr(self._optimizer, "grad_scale", None)
        view = checked_view(
            terms,
            _local(param, "it", param),
            _local(grad, "its gradient", param),
            buffers,
            numbers,
            grad_scale=None if scale is None else float(scale),
            shares_count=is_shared,
        )
        # torch's loader casts a tensor's own numbers to its dtype, and they stay so.
        is_narrow = format is not None and not format.contains(FLOAT32)
        stored = (x for x, key in places.items() if hardware_format(state.get(key)) == format)
        view = replace(view, unsharded=tuple(param.shape), stored_numbers=(*stored,) * is_narrow)
        # A view with no gradient is of an idle step, or holds the count of the next one.
        if hasattr(param, "placements") and grad is not None and view.couples:
            raise Unjudged(f"it is sharded, and {terms.rule.name} needs the whole tensor")
        return view

    def _names(self) -> dict[int, str]:
        """By the model's name, or the group's, or else by its place as in a state dict."""
        given = (
            {id(x): name for name, x in self._model.named_parameters()}
            if self._model is not None
            else {}
        )
        names: dict[int, str] = {}
        taken = set(given.values())
        for group in (*self._whole.param_groups, *self._optimizer.param_groups):
            own = dict(enumerate(group.get("param_names", ())))
            for at, param in enumerate(group["params"]):
                if id(param) not in names:
                    name = own[at] if at in own and own[at] not in taken else f"param {len(names)}"
                    taken.add(names.setdefault(id(param), given.get(id(param), str(name))))
        return names

    def _parameters(self, model: Any) -> Iterator[tuple[str, Any, Role]]:
        """Those that another rank steps are for its audit."""
        mine, anyones = (
            {id(x) for group in each.param_groups for x in group["params"]}
            for each in (self._optimizer, self._whole)
        )
        for name, param in model.named_parameters():
            if id(param) not in anyones and param.requires_grad:
                yield name, param, "loose"
            elif id(param) in mine or id(param) not in anyones:
                with suppress(Unjudged):
                    yield (
                        name,
                        _local(param, "it", param),
                        "held" if id(param) in mine else "frozen",
                    )


def _is_capturing() -> bool:
    """Whether this thread's CUDA stream is recording its kernels, and not running them."""
    cuda: Any = torch.cuda
    return bool(cuda.is_initialized() and cuda.is_current_stream_capturing())


def _stepping(optimizer: Any) -> Any:
    """The optimizer that takes this rank's steps."""
    module = sys.modules.get("torch.distributed.optim")
    if module and isinstance(optimizer, getattr(module, "ZeroRedundancyOptimizer", ())):
        if not isinstance(inner := getattr(optimizer, "optim", None), torch.optim.Optimizer):
            raise UsageError("with overlap_with_ddp, no step is called that could be audited")
        return inner
    if not hasattr(optimizer, "_optimizer_step_pre_hooks"):
        name = type(optimizer).__name__
        raise UsageError(f"{name} has no step hooks; pass the torch optimizer that it wraps")
    return optimizer
