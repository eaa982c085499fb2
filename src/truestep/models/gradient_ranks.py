"""torch.distributed in a check of gradients: the other ranks, and what FSDP does to a model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from truestep.adapters.torch.batches import is_dtensor
from truestep.core.errors import TruestepError, UsageError, summarize
from truestep.models.gradient_step import Ranks, Value


class _Stopped(UsageError):
    """Another rank raised, and waits for no answer."""


class Group(Ranks):
    def __init__(self, group: Any) -> None:
        self._group = group
        self.rank, self.count = dist.get_rank(group), dist.get_world_size(group)

    def _exchange(self, value: Any, error: str | None) -> list[Any]:
        found: list[Any] = [None] * self.count
        dist.all_gather_object(found, (value, error), self._group)
        return found

    def gather(self, value: Value) -> list[Value]:
        found = self._exchange(value, None)
        for rank, (_, error) in enumerate(found):
            if error:
                raise _Stopped(f"on rank {rank}, {error}")
        return [value for value, _ in found]

    def abandon(self, error: Exception) -> None:
        """Tells the other ranks, which would otherwise wait at their next exchange."""
        if not isinstance(error, _Stopped):
            self._exchange(
                None, str(error) if isinstance(error, TruestepError) else summarize(error)
            )


@contextmanager
def ranks_of(model: torch.nn.Module) -> Iterator[Ranks]:
    if not (dist.is_available() and dist.is_initialized()):
        yield Ranks()
        return
    wrappers = (
        x for x in model.modules() if isinstance(x, torch.nn.parallel.DistributedDataParallel)
    )
    ranks = Group(next((each.process_group for each in wrappers), None))
    try:
        yield ranks
    except Exception as error:
        ranks.abandon(error)
        raise


def whole(tensor: Any) -> torch.Tensor:
    """Every rank must ask for the same tensors, in the same order."""
    found: torch.Tensor = tensor.detach()
    return tensor.detach().full_tensor() if is_dtensor(tensor) else found


def local_part(values: torch.Tensor, parameter: Any) -> torch.Tensor:
    """What this rank holds of `values`, if they are laid out as the parameter is."""
    if not is_dtensor(parameter):
        return values
    from torch.distributed.tensor import DTensor, Replicate

    mesh = parameter.device_mesh
    if not is_dtensor(values):
        values = DTensor.from_local(values, mesh, [Replicate()] * mesh.ndim, run_check=False)
    spread: Any = values
    part: torch.Tensor = spread.redistribute(mesh, parameter.placements).to_local()
    return part


def fsdp_policy(module: Any) -> Any:
    """The mixed-precision policy of a module that `fully_shard` was applied to, or None."""
    return module._get_fsdp_state()._mp_policy if hasattr(module, "_get_fsdp_state") else None


def reshard(module: Any) -> None:
    """After a forward pass alone, FSDP shows gathered parameters, which have no `.grad`."""
    if fsdp_policy(module):
        module.reshard()


def make_local(module: torch.nn.Module) -> None:
    """Sets attributes under which the module talks to no rank. FSDP's casts stay."""
    if isinstance(module, torch.nn.parallel.DistributedDataParallel):
        vars(module)["forward"] = module.module
    if (policy := fsdp_policy(module)) is None:
        return
    casts: dict[str, Callable[..., Any]] = {
        "_forward_pre_hooks": partial(_cast_inputs, policy),
        "_forward_hooks": lambda _, inputs, output: _cast(output, policy.output_dtype),
    }
    for table, cast in casts.items():
        hooks = vars(module)[table] = vars(module)[table].copy()
        hooks.update({key: cast for key, each in hooks.items() if _is_fsdps(each)})


def _is_fsdps(hook: Any) -> bool:
    name = getattr(hook, "__module__", None) or ""
    return name.startswith("torch.distributed.") and "fsdp" in name


def _cast_inputs(policy: Any, module: Any, args: Any, kwargs: Any) -> Any:
    return _cast((args, kwargs), policy.param_dtype if policy.cast_forward_inputs else None)


def _cast(value: Any, dtype: torch.dtype | None) -> Any:
    if dtype is None:
        return value
    return torch.utils._pytree.tree_map_only(
        torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, value
    )
