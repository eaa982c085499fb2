"""Placed arrays as torch tensors."""

import torch

from truestep.conformance.failure import Refusal
from truestep.conformance.inputs.layouts import Placed
from truestep.core.formats import HARDWARE_FORMATS, get_format


def as_tensor(placed: Placed) -> torch.Tensor:
    """A tensor over the same memory, with the same strides and offset."""
    format = get_format(placed.buffer.dtype)
    if format not in HARDWARE_FORMATS:
        raise Refusal(f"torch does no arithmetic in {format}")
    integers = torch.from_numpy(placed.buffer.view(f"i{placed.buffer.itemsize}"))
    buffer = integers.view(getattr(torch, format.name))
    return buffer.as_strided(placed.array.shape, placed.strides, placed.offset)
