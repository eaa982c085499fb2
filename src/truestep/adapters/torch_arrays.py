"""Placed arrays as torch tensors."""

import torch

from truestep.adapters.base import require_hardware_format
from truestep.adapters.devices import current_device, transferring
from truestep.adapters.inputs.layouts import GuardedArray
from truestep.core.errors import UsageError


def require_device() -> None:
    if current_device() == "cuda-host":
        raise UsageError("cuda-host stands in for CuPy, and has no torch tensors")
    if current_device() == "cuda" and not torch.cuda.is_available():
        cause = "it finds no GPU" if torch.version.cuda else "it was built without CUDA"
        raise UsageError(f"torch {torch.__version__} cannot run on cuda: {cause}")


def as_tensor(placed: GuardedArray) -> torch.Tensor:
    """With the same strides and offset, in the same memory or in a copy of all of it."""
    require_hardware_format(placed, "torch")
    integers = torch.from_numpy(placed.buffer.view(f"i{placed.buffer.itemsize}"))
    buffer = integers.view(getattr(torch, placed.buffer.dtype.name))
    if current_device() != "cpu":
        require_device()
        with transferring():
            buffer = buffer.to(current_device())
        placed.follow(buffer)
    return buffer.as_strided(placed.array.shape, placed.strides, placed.offset)
