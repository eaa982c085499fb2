"""truestep's optimizers as ordinary torch optimizers, which step torch's own memory.

Each takes its rule's options, and `state_dtype`, `rounding` and `seed` as in `truestep.impl.optim`.
Its state has torch's names, so a state dict moves to and from torch's class of the same rule.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from itertools import chain, repeat
from operator import attrgetter, is_
from typing import Any, ClassVar, cast

import numpy as np
import torch

from truestep.core.errors import UsageError, unknown
from truestep.core.formats import Format
from truestep.impl import optim
from truestep.impl.numbers import Array
from truestep.impl.optim.arguments import changed_options, read_format
from truestep.impl.optim.first_order import FirstOrder
from truestep.impl.optim.slots import Slot
from truestep.impl.optim.stepping import COMPENSATION, read_rounding
from truestep.impl.torch_arrays import Windows, array_of, on_torchs_stream

__all__ = [
    *("ASGD", "LAMB", "SGD", "AdEMAMix", "Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW"),
    *("Adamax", "Lion", "Muon", "NAdam", "Optimizer", "RAdam", "RMSprop", "Rprop"),
]  # fmt: skip

_STORAGE = {"state_dtype": None, "rounding": "nearest", "seed": 0}
_GRAD = attrgetter("grad")
Group = dict[str, Any]


class _TorchSlot(Slot):
    """Its buffers are torch's tensors, which are made in the first step that needs them."""

    tensor: torch.Tensor
    state: dict[str, Any]
    made: dict[str, torch.Tensor]

    def checked_gradient(self, grad: Any, wide: bool = False, any_format: bool = False) -> Any:
        """The stepper checks a gradient whenever its form changes."""
        return grad

    def add_buffers(self, wanted: Any) -> None:
        """A parameter that never has a gradient gets no state."""

    def new_buffer(self, name: str, values: Any, format: Format | None = None) -> Array:
        self.made[name] = self.like_buffer(name).fill_(values)
        return array_of(self.made[name])

    def like_buffer(self, name: str) -> torch.Tensor:
        dtype = getattr(torch, self.state_format.name)
        if name in self.buffer_shapes:
            return self.tensor.new_empty(self.buffer_shapes[name], dtype=dtype)
        return torch.empty_like(self.tensor, dtype=dtype)


@cache
def _with_torch_slots(kind: Any) -> Any:
    return type(kind.__name__, (kind,), {"_slot_kind": _TorchSlot})


class _Stepper:
    """One of our optimizers, over those parameters that share a device and a way of storing.

    It holds views, so it serves only while the tensors and their state are the ones that it saw.
    """

    def __init__(
        self, owner: "Optimizer", members: Sequence[tuple[Group, list[torch.Tensor]]], number: int
    ) -> None:
        self._names, self._all_state = list(owner._kind.declared_options().options), owner.state
        self._groups = [group for group, _ in members]
        self._params = [each for _, params in members for each in params]
        self._options = list(map(self._options_of, self._groups))
        groups = [
            {"params": [array_of(each, "a parameter") for each in params], **options}
            for (_, params), options in zip(members, self._options, strict=True)
        ]
        storage = _storage_of(self._groups[0])
        storage["seed"] ^= number  # each stepper numbers its parameters from 0
        self._ours = _with_torch_slots(cast(Any, owner._kind))(groups, **storage)
        self._slots: list[_TorchSlot] = self._ours._slots
        # Each tensor's "step" is a view of this, so that one write serves them all.
        self._counts = np.zeros(len(self._slots))
        for slot, param in zip(self._slots, self._params, strict=True):
            slot.tensor, slot.made, slot.state = param, {}, owner.state.get(param) or {}
            self._adopt(slot, (*owner._kind._definition.buffer_names, COMPENSATION))
        self._taken, self._windows = [each.step for each in self._slots], Windows()
        self._stepped: list[_TorchSlot] = []
        self._note_state()

    def _options_of(self, group: Group) -> dict[str, Any]:
        return {name: _plain(group[name]) for name in self._names}

    def _adopt(self, slot: _TorchSlot, names: Iterable[str]) -> None:
        state = slot.state
        for name in (each for each in names if state.get(each) is not None):
            given, own = state[name], slot.like_buffer(name)
            if given.shape != own.shape:
                raise UsageError(
                    f"the state {name} has shape {tuple(given.shape)}, but its parameter needs "
                    f"{tuple(own.shape)}"
                )
            if (given.dtype, given.device) != (own.dtype, own.device):
                state[name] = own.copy_(given)
            slot.buffers[name] = array_of(state[name], f"the state {name}")
        slot.numbers = {k: _plain(state.get(k, x)) for k, x in slot.numbers.items()}
        slot.step = self._counts[slot.index] = int(state.get("step", 0))
        if state:
            state["step"] = torch.from_numpy(self._counts[slot.index, ...])

    def _held(self) -> list[Any]:
        states = filter(None, map(self._all_state.get, self._params))
        return list(chain.from_iterable(map(dict.values, states)))

    def _addresses(self) -> list[int]:
        return list(map(torch.Tensor.data_ptr, self._tensors))

    def _note_state(self) -> None:
        self._seen = self._held()
        names = (slot.state.get(name) for slot in self._slots for name in slot.buffers)
        self._tensors = [*self._params, *filter(torch.is_tensor, names)]
        self._places = self._addresses()

    def is_current(self, all_state: Any) -> bool:
        """A load, a move to another device or an assignment to the state all end that."""
        if all_state is not self._all_state or len(held := self._held()) != len(self._seen):
            return False
        is_same = all(map(is_, held, self._seen)) and self._addresses() == self._places
        return is_same and self._counts.tolist() == self._taken

    def step(self) -> None:
        for at, group in enumerate(self._groups):
            if (options := self._options_of(group)) != (old := self._options[at]):
                self._ours._groups[at].update({k: x for k, x in options.items() if x != old[k]})
                self._options[at] = options
        grads, slots = list(map(_GRAD, self._params)), self._slots
        if is_partial := any(map(is_, grads, repeat(None))):
            slots = [slot for slot, grad in zip(slots, grads, strict=True) if grad is not None]
            grads = [each for each in grads if each is not None]
        if slots != self._stepped:
            self._stepped, self._windows = slots, Windows()
        arrays: Any = self._windows.onto(grads, partial(_checked, slots, grads))
        if is_partial:
            arrays = map(dict(zip(slots, arrays, strict=True)).get, self._slots)
        with on_torchs_stream(self._params[0].device):
            self._ours.step(list(arrays))
        torch.autograd.graph.increment_version([each.tensor for each in slots])
        self._taken = self._counts[:] = [each.step for each in self._slots]
        if changed := [x for x in slots if x.made or x.numbers or not x.state]:
            for slot in changed:
                self._publish(slot)
            self._note_state()

    def _publish(self, slot: _TorchSlot) -> None:
        if not slot.state:
            slot.state = self._all_state[slot.tensor]
            slot.state["step"] = torch.from_numpy(self._counts[slot.index, ...])
        slot.state |= {**slot.made, **slot.numbers}
        slot.made = {}


def _checked(slots: Sequence[Slot], grads: Sequence[torch.Tensor]) -> list[Array]:
    pairs = zip(slots, grads, strict=True)
    return [Slot.checked_gradient(slot, array_of(grad, "a gradient")) for slot, grad in pairs]


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    return value.item() if isinstance(value, torch.Tensor) else value


def _storage_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {name: group[name] for name in _STORAGE}


class _Steppers(list[_Stepper]):
    """They point into the memory of certain tensors, so a copy starts with none."""

    layout: Sequence[Any] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Steppers, ()


class Optimizer(torch.optim.Optimizer):
    """The base of this module's classes."""

    _kind: ClassVar[type[FirstOrder]]
    _steppers = _Steppers()

    def add_param_group(self, param_group: Group) -> None:
        declared = self._kind.declared_options()
        whole = self.defaults | param_group
        changed_options(declared, False, {}, {x: _plain(whole[x]) for x in declared.options})
        storage = _storage_of(whole)
        read_rounding(storage["rounding"], storage["seed"])
        if (format := read_format(storage["state_dtype"])) and not hasattr(torch, format.name):
            raise unknown("state_dtype", format.name, ["float32", "bfloat16", "float16"])
        super().add_param_group(param_group)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for each in self._current_steppers():
            each.step()
        return loss

    def _current_steppers(self) -> Sequence[_Stepper]:
        layout = [
            (id(group), *map(group.get, _STORAGE), *map(id, group["params"]))
            for group in self.param_groups
        ]
        steppers = self._steppers
        if layout != steppers.layout or not all(x.is_current(self.state) for x in steppers):
            shares = defaultdict[Any, list[Any]](list)
            for group in self.param_groups:
                by_device = defaultdict(list)
                for each in filter(torch.is_floating_point, group["params"]):
                    by_device[each.device].append(each)
                for device, params in by_device.items():
                    shares[device, *map(group.get, _STORAGE)].append((group, params))
                if any(x.is_complex() for x in group["params"]):
                    raise UsageError(f"{type(self).__name__} takes no complex parameter")
            with torch.no_grad():
                steppers = _Steppers(_Stepper(self, x, at) for at, x in enumerate(shares.values()))
            self._steppers, steppers.layout = steppers, layout
        return steppers

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The state is copied, and keeps its dtype, where torch's loader would narrow it."""

        def restore(_: Any) -> None:
            places = chain.from_iterable(each["params"] for each in state_dict["param_groups"])
            params = chain.from_iterable(each["params"] for each in self.param_groups)
            for place, param in zip(places, params, strict=True):
                for name, each in state_dict["state"].get(place, {}).items():
                    if torch.is_tensor(each):
                        self.state[param][name] = each.detach().to(param.device, copy=True)

        def note(_: Any, given: dict[str, Any]) -> None:
            nonlocal state_dict
            state_dict = given  # as the user's hooks have left it

        with (
            self.register_load_state_dict_pre_hook(note),
            self.register_load_state_dict_post_hook(restore, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._steppers = _Steppers()
        for group in self.param_groups:  # those that torch's own class saved lack some keys
            group |= {name: x for name, x in self.defaults.items() if name not in group}


def _class_for(kind: type[FirstOrder]) -> type[Optimizer]:
    """Options may go by position as far as they do in torch's class."""
    argument = inspect.Parameter
    theirs = inspect.signature(getattr(torch.optim, kind.__name__, kind)).parameters.values()
    defaults = kind.declared_options().defaults | _STORAGE
    leading = ["params"]
    for each in list(theirs)[1:]:
        if each.kind is each.KEYWORD_ONLY or each.name not in defaults:
            break
        leading.append(each.name)
    arguments = [
        argument(x, argument.POSITIONAL_OR_KEYWORD, default=defaults.get(x, argument.empty))
        for x in leading
    ]
    arguments += (
        argument(name, argument.KEYWORD_ONLY, default=x)
        for name, x in defaults.items()
        if name not in leading
    )

    def __init__(self: Optimizer, /, *options: Any, **named: Any) -> None:
        given = inspect.Signature(arguments).bind(*options, **named)
        given.apply_defaults()
        Optimizer.__init__(self, given.arguments.pop("params"), given.arguments)

    itself = argument("self", argument.POSITIONAL_OR_KEYWORD)
    vars(__init__)["__signature__"] = inspect.Signature([itself, *arguments])
    members = {"__init__": __init__, "_kind": kind, "__doc__": kind.__doc__, "__module__": __name__}
    return type(kind.__name__, (Optimizer,), members)


SGD, Adagrad, Adadelta = map(_class_for, (optim.SGD, optim.Adagrad, optim.Adadelta))
Adam, AdamW, Adamax = map(_class_for, (optim.Adam, optim.AdamW, optim.Adamax))
NAdam, RAdam, RMSprop = map(_class_for, (optim.NAdam, optim.RAdam, optim.RMSprop))
ASGD, Rprop, Lion, LAMB = map(_class_for, (optim.ASGD, optim.Rprop, optim.Lion, optim.LAMB))
AdEMAMix, Adafactor, Muon = map(_class_for, (optim.AdEMAMix, optim.Adafactor, optim.Muon))
