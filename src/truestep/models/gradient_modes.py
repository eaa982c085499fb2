"""Dispatch modes for the runs of a torch model: to watch one, repeat its choices, and widen it."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map, tree_map_only

from truestep.comparison.pytorch.dispatch import KernelCall, reals, tensors

_NARROW = (torch.float32, torch.bfloat16, torch.float16)  # a cast to 8 bits is a quantisation
_CHOICES = ("topk", "sort", "argmax", "argmin", "max.dim", "min.dim")
_JUMPS = ("sign", "sgn", "ge", "gt", "le", "lt", "floor", "ceil", "round")
# The backward of each kink, and its argument that says which side was taken.
_KINKS = {
    **dict.fromkeys(("threshold_backward", "leaky_relu_backward", "hardtanh_backward"), "self"),
    **dict.fromkeys((f"max_pool{x}d_with_indices_backward" for x in "23"), "indices"),
}

Choices = dict[Hashable, list[torch.Tensor]]


def _choice(call: KernelCall) -> Hashable | None:
    """What tells a choice among real numbers from the model's other ones."""
    if call.name in _KINKS and not call.written_names:
        return call.name, call.arguments[_KINKS[call.name]].shape
    if call.name not in _CHOICES and call.kernel.__name__ not in _CHOICES:
        return None
    given = call.arguments["self"]
    is_choice = given.is_floating_point() and not call.written_names
    return (call.name, given.shape, call.arguments.get("k")) if is_choice else None


class _Mode(TorchDispatchMode):  # type: ignore[no-untyped-call]
    supports_higher_order_operators = True

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if not hasattr(func, "overloadpacket"):
            return func(*args, **(kwargs or {}))
        return self._run(KernelCall.of(func, args, kwargs))

    def _run(self, call: KernelCall) -> Any:
        raise NotImplementedError


class Watching(_Mode):
    """Changes nothing, and notes what bears on the verdict."""

    def __init__(self, keeps_kinks: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._keeps_kinks, self.has_kinks = keeps_kinks, False
        self.dtypes: set[torch.dtype] = set()
        self.choices: Choices = defaultdict(list)
        self.generators: dict[torch.Generator, torch.Tensor] = {}  # the model's own, as they were
        self.mixes_rows = self.has_jumps = False

    def _run(self, call: KernelCall) -> Any:
        if (generator := call.arguments.get("generator")) is not None:
            self.generators.setdefault(generator, generator.get_state())
        is_training = call.arguments.get("training", call.name.endswith(("_stats", "with_update")))
        if "batch_norm" in call.name and is_training:
            self.mixes_rows |= len(call.arguments["input"]) > 1  # instance norm has one row
        self.has_jumps |= call.name in _JUMPS and bool(reals(call.arguments))
        result = call.run()
        self.dtypes.update(each.dtype for each in reals(result))
        if (key := _choice(call)) and call.name not in _KINKS:
            self.choices[key].append([*tensors(result)][-1].clone())
        elif key:
            self.has_kinks = True
            if self._keeps_kinks:
                self.choices[key].append(call.arguments[_KINKS[call.name]].clone())
        return result


class Choosing(_Mode):
    """Makes the choices that a watched run made, since rounding may make either."""

    def __init__(self, choices: Choices) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._choices, self._made = choices, Counter[Hashable]()

    def _run(self, call: KernelCall) -> Any:
        key = _choice(call)
        if not key or self._made[key] >= len(self._choices.get(key, ())):
            return call.run()
        indices = self._choices[key][self._made[key]].clone()
        self._made[key] += 1
        if side := _KINKS.get(call.name):
            return call.changed(indices.to, {side}).run()
        if call.name.startswith("arg"):
            return indices
        given, axis = call.arguments["self"], call.arguments.get("dim", -1)
        if indices.ndim == given.ndim:
            return given.gather(axis, indices), indices
        return given.gather(axis, indices.unsqueeze(axis)).squeeze(axis), indices


class Widening(Choosing):  # type: ignore[no-untyped-call]
    """Computes in float64 whatever dtypes the model's code names."""

    def _run(self, call: KernelCall) -> Any:
        if call.kernel.is_view and call.name != "lift_fresh":
            return call.run()
        read = call.arguments.keys() - set(call.written_names)
        try:
            result = super()._run(call.changed(_widened, read))
        except RuntimeError:  # some kernels have no float64
            if call.written:
                raise
            result = call.changed(_single).run()
        return result if call.written else tree_map_only(torch.Tensor, _widened, result)


def _widened(value: Any) -> Any:
    if isinstance(value, torch.dtype) and value in _NARROW:
        return torch.float64
    return value.double() if isinstance(value, torch.Tensor) and value.dtype in _NARROW else value


def _single(value: Any) -> Any:
    is_double = isinstance(value, torch.Tensor) and value.dtype == torch.float64
    return value.float() if is_double else value


def widened(value: Any) -> Any:
    return tree_map(_widened, value)
