"""This rank's share of a torch tensor, and what other ranks should hold of it."""

from collections.abc import Hashable, Mapping
from contextlib import suppress
from typing import Any

import torch

from truestep.adapters.torch.batches import is_dtensor
from truestep.auditing.replicas import Copy, Held, digest
from truestep.auditing.views import PLAIN_TENSORS, Unjudged, hardware_format
from truestep.judge.arrays import to_numpy
from truestep.judge.sparse import Sparse

_PLAIN = (torch.Tensor, torch.nn.Parameter)
# FSDP1, Megatron and DeepSpeed set these on plain tensors that are shards.
_SHARD_MARKS = ("_is_flat_param", "_fsdp_flattened", "tensor_model_parallel", "ds_numel")


def local(value: Any, what: str, param: Any) -> Any:
    """A plain dense tensor with this rank's share of `value`. Raises Unjudged."""
    if type(value) not in _PLAIN:
        if not isinstance(value, torch.Tensor):
            return value
        value = _unwrapped(value.detach(), what, param)
    if value.layout is not torch.strided or value.is_nested:
        raise Unjudged(f"{what} is sparse", PLAIN_TENSORS)
    if value.is_meta or value.is_quantized:
        state = "has no data" if value.is_meta else "is quantised"
        raise Unjudged(f"{what} {state}", PLAIN_TENSORS)
    return value


def sparse_terms(value: Any) -> Sparse | None:
    """Those of a plain COO tensor, as they are stored.

    They are copied in torch, since NumPy's view would forbid the step to resize their storage.
    """
    if type(value) is not torch.Tensor or not value.is_sparse or not hardware_format(value):
        return None
    indices, values = (to_numpy(x.clone(), "a tensor") for x in (value._indices(), value._values()))
    return Sparse(indices, values, tuple(value.shape))


def _unwrapped(tensor: Any, what: str, param: Any) -> Any:
    if is_dtensor(tensor):
        remedy = "redistribute it before the step, to the parameter's shards or replicas"
        if tensor.placements != getattr(param, "placements", None):
            raise Unjudged(f"{what} is not sharded as the parameter is", remedy)
        if any(each.is_partial() for each in tensor.placements):
            raise Unjudged(f"{what} is a partial sum", remedy)
        tensor = tensor.to_local()
    if type(tensor) is not torch.Tensor:
        reason = f"{what} is a {type(tensor).__name__}, which may be quantised"
        raise Unjudged(reason, PLAIN_TENSORS)
    return tensor


def is_capturing() -> bool:
    """Whether this thread's CUDA stream is recording its kernels, and not running them."""
    cuda: Any = torch.cuda
    return bool(cuda.is_initialized() and cuda.is_current_stream_capturing())


class Replicas:
    """Collects the signs that plain parameters are replicas, from the start of an audit."""

    def __init__(self, params: Mapping[str, Any]) -> None:
        starts = {name: x for name, each in params.items() if (x := _plain_digest(each, each))}
        # Zeros begin equal in shards too, so they count only if the whole model does.
        whole = digest(torch.tensor([byte for x, _ in starts.values() for byte in x]))[0]
        self._ties = {name: {x if varies else whole} for name, (x, varies) in starts.items()}

    def note_gradients(self, params: Mapping[str, Any]) -> None:
        for name, each in params.items():
            if (found := _plain_digest(each.grad, each)) and found[1]:
                self._ties.setdefault(name, set()).add(b"gradient" + found[0])

    def held(self, params: Mapping[str, Any]) -> Held:
        copies = {}
        for name, each in params.items():
            if any(getattr(each, mark, False) for mark in _SHARD_MARKS):
                continue
            with suppress(Unjudged):
                values, place = local(each, "it", each), _place(each)
                form = (tuple(values.shape), str(values.dtype), place)
                ties = [place] if is_dtensor(each) else self._ties.get(name, ())
                copies[name] = Copy(form, digest(values)[0], frozenset(ties))
        return copies


def _plain_digest(tensor: Any, param: Any) -> tuple[bytes, bool] | None:
    with suppress(Unjudged):
        if tensor is not None and not is_dtensor(tensor):
            return digest(local(tensor, "it", param))
    return None


def _place(param: Any) -> Hashable:
    """Of a DTensor: the ranks that hold the same share of it as this one."""
    if not is_dtensor(param):
        return None
    if (coordinate := param.device_mesh.get_coordinate()) is None:
        return ()
    along = zip(coordinate, param.placements, strict=True)
    index = tuple(slice(None) if placement.is_replicate() else at for at, placement in along)
    return tuple(param.device_mesh.mesh[index].flatten().tolist())
