"""Runs a torch function as a kernel, or traces it as a reference."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch._library.custom_ops import OPDEFS
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from truestep.adapters.references import aten
from truestep.adapters.references.graph import Escaped, Tensor
from truestep.adapters.references.recording import Pull, Recording
from truestep.adapters.references.torch_dispatch import Recorder, as_a_function, is_in_a_function
from truestep.core.formats import get_format
from truestep.judge.arrays import Array

# These read or write a tensor's memory with no operator, and so would go unseen.
_UNSEEN = aten.names(
    """numpy tolist data_ptr storage untyped_storage apply_ map_ map2_ __array__ __dlpack__
    __cuda_array_interface__ __deepcopy__"""
)
_DEVICES = ("cpu", "cuda")
_FROM_LISTS = ("tensor", "as_tensor", "asarray", "new_tensor", "new")


def from_numpy(values: Array, like: Any = None) -> torch.Tensor:
    """A contiguous copy, on the device of `like`."""
    bits = torch.from_numpy(np.array(values, order="C").reshape(-1).view(np.uint8))
    dtype, device = getattr(torch, values.dtype.name), getattr(like, "device", "cpu")
    copy = (bits.view(dtype) if values.size else bits.to(dtype)).reshape(values.shape).to(device)
    if torch.is_tensor(like) and (not like.is_contiguous() or like.storage_offset()):
        vars(copy)["is_relaid"] = True
    return copy


def trace(
    function: Callable[..., Sequence[Any]],
    inputs: Sequence[Tensor | Array],
    tensors: Sequence[torch.Tensor],
    recording: Recording,
) -> list[Tensor | Array]:
    """`tensors` are ours to overwrite, and stand for the `inputs`."""
    recorder = Recorder(recording, not any(hasattr(each, "is_relaid") for each in tensors))
    for tensor, value in zip(tensors, inputs, strict=True):
        recorder.memory.bind(tensor, value)
    try:
        # Below autograd, operators such as linear and cross_entropy arrive whole.
        with (
            eagerly(),
            torch.inference_mode(),
            torch.enable_grad(),
            _Guard(recorder, recording),
            recorder,
        ):
            outputs = function(*tensors)
        if recorder.refused:
            raise recorder.refused
        return list(map(recorder.memory.read, outputs))
    finally:
        recorder.memory.restore()


def eagerly() -> AbstractContextManager[Any]:
    """Importing dynamo takes long, and torch 2.5 has no stance."""
    is_used = "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance")
    return torch.compiler.set_stance("force_eager") if is_used else nullcontext()


class _Guard(TorchFunctionMode):
    """Watches for what the dispatcher does not see."""

    def __init__(self, recorder: Recorder, recording: Recording) -> None:
        self._recorder, self._recording = recorder, recording

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        recorder, name, kwargs = self._recorder, getattr(function, "__name__", ""), kwargs or {}
        if recorder.open:
            return function(*args, **kwargs)
        if custom := OPDEFS.get(
            getattr(function, "_name", getattr(function, "_qualified_op_name", ""))
        ):
            with self:
                return as_a_function(custom._init_fn, args, kwargs)
        attribute = getattr(getattr(function, "__self__", None), "__name__", "")
        if name == "_set_grad_enabled" and not is_in_a_function():
            recorder.is_grad_enabled = args[0]
        elif attribute == "data":
            if name == "__set__":
                raise recorder.refuse("an assignment to .data")
            return args[0].detach()
        elif {name, attribute} & _UNSEEN and self._has_reals(args):
            raise recorder.refuse(f"{name}(), which takes real values out of torch", Escaped)
        elif name in _FROM_LISTS:
            lists = [x for x in (*args, *kwargs.values()) if isinstance(x, list | tuple)]
            if self._has_reals(lists):
                raise recorder.refuse(f"{name}() of a list of tensors; use torch.stack")
        result = function(*args, **kwargs)
        for dtype in map(torch.get_autocast_dtype, filter(torch.is_autocast_enabled, _DEVICES)):
            # It leaves a grouped product wide, but would narrow the same one taken in a loop.
            if getattr(result, "dtype", None) == dtype or "grouped_mm" in name:
                self._recording.autocast = get_format(str(dtype).removeprefix("torch."))
        return result

    def _has_reals(self, tree: Any) -> bool:
        with _disable_current_modes():
            tensors = filter(torch.is_tensor, tree_leaves(tree))
            return any(map(self._recorder.memory.content, tensors))


def parameters(reference: Any) -> dict[str, torch.Tensor]:
    """Those that have a gradient, by name. A compiled module has the names of the plain one."""
    named = reference.named_parameters() if isinstance(reference, torch.nn.Module) else ()
    return {name.replace("_orig_mod.", ""): x for name, x in named if x.requires_grad}


def with_parameters(module: Any, values: dict[str, torch.Tensor], args: Any, kwargs: Any) -> Any:
    """What the call assigns to the module, such as a new value of a buffer, is undone."""
    held = [(x, x.copy()) for each in module.modules() for x in (vars(each), each._buffers)]
    try:
        return torch.func.functional_call(module, values, args, kwargs)
    finally:
        for own, before in held:
            own.clear()
            own.update(before)


def differentiated(
    function: Callable[..., Sequence[Any]], tensors: Sequence[Any], held: Sequence[Any]
) -> tuple[Sequence[Any], Pull | None]:
    """The outputs, and their VJP by `tensors` and then by those that the function `held`."""
    with torch.enable_grad():
        # A tensor that is given twice has two gradients.
        own = [
            x.view_as(x) if x.requires_grad and any(x is y for y in tensors[:at]) else x
            for at, x in enumerate(tensors)
        ]
        outputs = function(*own)
    wanted = {at: x for at, x in enumerate([*own, *held]) if x.requires_grad}

    def pull(cotangents: Sequence[Array | None]) -> list[Any]:
        pairs = [
            (y, u)
            for y, u in zip(outputs, cotangents, strict=True)
            if u is not None and y.requires_grad
        ]
        seeds = [from_numpy(u, y) for y, u in pairs]
        found = (
            torch.autograd.grad(
                [y for y, _ in pairs], [*wanted.values()], seeds, materialize_grads=True
            )
            if pairs
            else map(torch.zeros_like, wanted.values())
        )
        by_place = dict(zip(wanted, found, strict=True))
        return [by_place.get(at) for at in range(len(own) + len(held))]

    return outputs, pull if wanted else None
