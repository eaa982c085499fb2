"""Reads the user's batches once, whatever their structure, and feeds them to module and loss."""

import copy
import dataclasses
import itertools
import sys
from collections import UserDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from truestep.adapters import binding
from truestep.core.errors import UsageError

MAX_BYTES = 4 << 30

Loss = Callable[..., Any]


def read_batches(batches: Any, steps: int) -> list[Any]:
    """One batch for each step, copied. An iterable that ends sooner is gone through again."""
    if isinstance(batches, torch.Tensor | np.ndarray | Mapping | str) or _is_one_batch(batches):
        raise UsageError("batches must be an iterable of batches; for one batch, pass [batch]")
    if not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__"):
        raise UsageError(f"batches must be an iterable of batches, not {type(batches).__name__}")
    generators = {each: each.get_state() for each in _generators(batches)}
    try:
        taken = _take(batches, steps)
    finally:
        for generator, state in generators.items():
            generator.set_state(state)
    if not taken:
        raise UsageError("there are no batches; an iterator that was used before is empty")
    return list(itertools.islice(itertools.cycle(taken), steps))


def _is_one_batch(batches: Any) -> bool:
    return isinstance(batches, tuple) and any(isinstance(x, torch.Tensor) for x in batches)


def _generators(loader: Any) -> list[torch.Generator]:
    """A DataLoader's random generators, which reading it would advance."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    holders = (loader, getattr(loader, "sampler", None), getattr(batch_sampler, "sampler", None))
    found = (getattr(each, "generator", None) for each in holders)
    return [each for each in found if isinstance(each, torch.Generator)]


def _take(batches: Any, steps: int) -> list[Any]:
    taken: list[Any] = []
    size = 0

    def keep(tensor: torch.Tensor) -> torch.Tensor:
        nonlocal size
        size += tensor.numel() * tensor.element_size()
        if size > MAX_BYTES:
            raise UsageError(
                f"the first {len(taken) + 1} batches hold more than {MAX_BYTES >> 30} GiB; "
                "ask for fewer steps"
            )
        return tensor.detach().clone()  # a loader may fill the same tensor again

    while True:
        before = len(taken)
        for batch in itertools.islice(batches, steps - before):
            taken.append(map_tensors(batch, keep))
        # A loader shuffles anew for each epoch. A list would give the same batches again.
        if len(taken) in (before, steps) or isinstance(batches, list | tuple):
            return taken


def map_tensors(batch: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """A new batch of the same structure. NumPy's numeric arrays become tensors."""
    if isinstance(batch, np.ndarray) and batch.dtype.kind in "biuf":
        batch = torch.from_numpy(batch.copy())
    if isinstance(batch, torch.Tensor):
        return change(batch)
    if isinstance(batch, PackedSequence):  # its batch sizes must stay on the CPU
        data = change(batch.data)
        orders = (x if x is None else x.to(data.device, copy=True) for x in batch[2:])
        return PackedSequence(data, batch.batch_sizes, *orders)
    if isinstance(batch, Mapping):
        mapping = copy.copy(batch) if isinstance(batch, dict | UserDict) else {}
        for key, each in batch.items():
            mapping[key] = map_tensors(each, change)
        return mapping
    if isinstance(batch, list | tuple):
        items = [map_tensors(each, change) for each in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        made = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(made, field.name, map_tensors(getattr(batch, field.name), change))
        return made
    return copy.deepcopy(batch)


def own_loss(output: Any) -> Any:
    """The loss of a model that works it out itself."""
    return getattr(output, "loss", output)


class Feeder:
    """Splits a batch into the module's arguments and the loss's."""

    def __init__(self, module: torch.nn.Module, loss: Loss) -> None:
        self._has_target = _wants_a_target(loss)
        declared = binding.signature_of(module.forward) or []
        self._keywords = binding.named(declared)
        self._takes_any_keyword = any(each.kind == each.VAR_KEYWORD for each in declared)

    def __call__(self, module: torch.nn.Module, batch: Any) -> tuple[Any, ...]:
        """Runs the module, and returns the arguments of the loss."""
        if isinstance(batch, Mapping):
            output, target = self._by_name(module, batch)
        elif isinstance(batch, list | tuple) and batch and not isinstance(batch, PackedSequence):
            inputs = batch[:-1] if self._has_target and len(batch) > 1 else batch
            output, target = module(*inputs), batch[-1]
        else:
            output, target = module(batch), batch
        return (output, target) if self._has_target else (output,)

    def _by_name(self, module: torch.nn.Module, batch: Mapping[Any, Any]) -> tuple[Any, Any]:
        named = {key: each for key, each in batch.items() if key in self._keywords}
        if self._takes_any_keyword and not (self._has_target and named):
            named = dict(batch)
        if not named:
            return module(batch), batch
        rest = [each for key, each in batch.items() if key not in named]
        return module(**named), rest[0] if len(rest) == 1 else batch


def _wants_a_target(loss: Loss) -> bool:
    declared = (
        binding.signature_of(loss.forward if isinstance(loss, torch.nn.Module) else loss) or []
    )
    positional = [x for x in declared if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
    is_variadic = any(each.kind == each.VAR_POSITIONAL for each in declared)
    return is_variadic or sum(each.default is each.empty for each in positional) != 1


def one_real(loss: Any, advice: str = "") -> torch.Tensor:
    """What a loss returned, once it is seen to be that."""
    if isinstance(loss, torch.Tensor) and loss.numel() == 1 and loss.is_floating_point():
        return loss
    got = f"shape {tuple(loss.shape)} of {loss.dtype}" if hasattr(loss, "dtype") else None
    raise UsageError(
        f"the loss must return a tensor with one real, not {got or type(loss).__name__}{advice}"
    )


def is_dtensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))
