"""torch's tensors as the arrays that the kernels take, and back, with no copy."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from truestep.core.errors import UsageError
from truestep.core.formats import BFLOAT16
from truestep.impl.devices import get_device
from truestep.impl.numbers import Array

_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_BFLOAT16 = BFLOAT16.dtype


def array_of(tensor: Any, what: str = "a tensor") -> Array:
    """In the same memory: NumPy's on the CPU, and CuPy's on a GPU."""
    dtype = tensor.dtype
    if type(tensor) not in _PLAIN or dtype not in _DTYPES or tensor.layout is not torch.strided:
        kind = type(tensor).__name__ if type(tensor) not in _PLAIN else tensor.layout
        raise UsageError(f"{what} must be a dense real tensor, and not {kind} of {dtype}")
    if tensor.requires_grad:
        tensor = tensor.detach()
    if is_narrow := dtype is torch.bfloat16:  # which torch hands to no other library
        tensor = tensor.view(torch.int16)
    if tensor.is_cpu:
        array = tensor.numpy()
    elif tensor.is_cuda:
        with (device := get_device(str(tensor.device))).current():
            array = device.xp.asarray(tensor)
    else:
        raise UsageError(f"{what} must be on the CPU or on CUDA, and not on {tensor.device}")
    held: Array = array.view(_BFLOAT16) if is_narrow else array
    return held


def tensor_of(array: Array) -> torch.Tensor:
    """Of float32 or float64."""
    return torch.as_tensor(array)


def on_torchs_stream(device: torch.device) -> AbstractContextManager[Any]:
    """Inside, CuPy's kernels are queued behind torch's."""
    return _on_stream(device) if device.type == "cuda" else nullcontext()


@contextmanager
def _on_stream(device: torch.device) -> Iterator[None]:
    gpu = get_device(str(device))
    with gpu.current(), gpu.xp.cuda.Stream.from_external(torch.cuda.current_stream(device)):
        yield
