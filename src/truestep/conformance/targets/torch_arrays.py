"""Placed arrays as torch tensors."""

import torch

from truestep.conformance.inputs.layouts import Placed
from truestep.conformance.targets.base import require_hardware_format


def as_tensor(placed: Placed) -> torch.Tensor:
    """A tensor over the same memory, with the same strides and offset."""
    require_hardware_format(placed, "torch")
    integers = torch.from_numpy(placed.buffer.view(f"i{placed.buffer.itemsize}"))
    buffer = integers.view(getattr(torch, placed.buffer.dtype.name))
    return buffer.as_strided(placed.array.shape, placed.strides, placed.offset)
