"""torch's tensors as the arrays that the kernels take, and back, with no copy."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from torch._C._dynamo.guards import TensorGuards

from truestep.core.errors import UsageError
from truestep.core.formats import BFLOAT16
from truestep.impl.cpu import headers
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
        values = tensor.numpy()
    elif tensor.is_cuda:
        with (device := get_device(str(tensor.device))).current():
            values = device.xp.asarray(tensor)
    else:
        raise UsageError(f"{what} must be on the CPU or on CUDA, and not on {tensor.device}")
    held: Array = values.view(_BFLOAT16) if is_narrow else values
    return held


class Windows:
    """Arrays in the memory of a list of tensors, which are new in each step but alike in form.

    On the CPU the same arrays are moved there, in a tenth of the time that making them takes. They
    keep no tensor alive, so they must not be read once the tensors may have gone.
    """

    def __init__(self) -> None:
        self._forms: Any = None  # compares types, dtypes, devices, shapes and strides in one call
        self._arrays: tuple[Array, ...] = ()

    def onto(self, tensors: Sequence[Any], make: Callable[[], list[Array]]) -> Sequence[Array]:
        """`make` gives their arrays, checked, and is called only if their forms have changed."""
        if not (self._forms and self._forms.check(*tensors)):
            self._forms, arrays = None, make()
            if not all(each.is_cpu for each in tensors):
                return arrays
            self._arrays = tuple(
                as_strided(np.empty(0, each.dtype), each.shape, each.strides) for each in arrays
            )
            self._forms = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        addresses = array("q", map(torch.Tensor.data_ptr, tensors))
        headers.point()(self._arrays, addresses.buffer_info()[0])
        return self._arrays


def tensor_of(values: Array) -> torch.Tensor:
    """Of float32 or float64."""
    return torch.as_tensor(values)


def on_torchs_stream(device: torch.device) -> AbstractContextManager[Any]:
    """Inside, CuPy's kernels are queued behind torch's."""
    return _on_stream(device) if device.type == "cuda" else nullcontext()


@contextmanager
def _on_stream(device: torch.device) -> Iterator[None]:
    gpu = get_device(str(device))
    # torch's own streams have this method only from 2.10.
    handle = torch.cuda.current_stream(device).cuda_stream
    stream = SimpleNamespace(__cuda_stream__=lambda: (0, handle))
    with gpu.current(), gpu.xp.cuda.Stream.from_external(stream):
        yield
