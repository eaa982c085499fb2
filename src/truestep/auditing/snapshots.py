"""Flat copies of tensors on the host, in memory that is used again at each step."""

import math
from collections.abc import Hashable
from typing import Any

import numpy as np

from truestep.core.formats import get_format
from truestep.impl.devices import CPU, device_of, to_host
from truestep.judge.arrays import Array, to_numpy


class Snapshots:
    def __init__(self) -> None:
        self._memory: dict[Hashable, Array] = {}

    def copy(self, key: Hashable, array: Any, positions: Array | None) -> Array:
        """The next copy under the same `key` overwrites this one."""
        if positions is not None:
            return gather(array, positions)
        dtype, size = get_format(array.dtype).dtype, math.prod(array.shape)
        flat = self._memory.get(key)
        if flat is None or (flat.dtype, flat.size) != (dtype, size):
            flat = self._memory[key] = np.empty(size, dtype)
        if hasattr(array, "detach"):
            import torch

            memory = torch.from_numpy(flat.view(f"i{dtype.itemsize}")).view(array.dtype)
            memory.view(array.shape).copy_(array.detach())
        else:
            flat.reshape(array.shape)[...] = to_host(array)
        return flat

    def look(self, key: Hashable, array: Any, positions: Array | None) -> Array:
        """As `copy`, but in the array's own memory where that will do."""
        if positions is None and _is_flat_on_host(array):
            return to_numpy(array, "a tensor").reshape(-1)
        return self.copy(key, array, positions)


def gather(array: Any, positions: Array) -> Array:
    """Only these elements leave the device."""
    if hasattr(array, "detach"):
        import torch

        index = torch.from_numpy(positions).to(array.device)
        return to_numpy(array.detach().take(index), "a tensor")
    device = device_of(array) or CPU
    if device is CPU:
        return np.asarray(array.flat[positions])
    with device.current():
        return np.asarray(to_host(array.reshape(-1)[device.put(positions)]))


def _is_flat_on_host(array: Any) -> bool:
    if hasattr(array, "detach"):
        return bool(array.device.type == "cpu" and array.is_contiguous())
    return isinstance(array, np.ndarray) and array.flags.c_contiguous
