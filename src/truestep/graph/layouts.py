"""How a state's arrays are held: their names and shapes, their format and their device.

A pickled `State` refers to `Layout` and `Entry` by their modules, so those two must not move.
"""

import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from truestep.core.backend import Backend, Gpu, Tensor
from truestep.core.errors import UsageError
from truestep.graph.nodes import Entry, EntryRole

# Gives the backend of a format, or of None for exact values, and of an accumulator and a device
# if they are given. Equal arguments get equal backends.
Backends = Callable[..., Backend]


def is_on_gpu(values: Any) -> bool:
    """Whether it is an array like CuPy's, which NumPy cannot read."""
    kind = type(values)
    return hasattr(kind, "get") and hasattr(kind, "data") and hasattr(values.data, "ptr")


def on_host(values: Any) -> Any:
    return values.get() if is_on_gpu(values) else values


def gpu_of(backend: Backend) -> Gpu | None:
    return getattr(backend, "gpu", None)


def device_context(backend: Backend) -> AbstractContextManager[Any]:
    """Inside it, new arrays are on the backend's device."""
    gpu = gpu_of(backend)
    return gpu.current() if gpu else nullcontext()


def to_device(backend: Backend, array: Tensor) -> Any:
    """Moves an array from any device to the backend's."""
    gpu = gpu_of(backend)
    return gpu.put(array) if gpu else on_host(array)


def owned_copy(tensor: Tensor | None) -> Any:
    """A copy that no kernel will write to. Kernels reuse the buffers of their results."""
    if type(tensor) is np.ndarray:
        return tensor.copy()
    if tensor is None:
        return None
    return tensor.copy() if is_on_gpu(tensor) else np.array(tensor, order="C")


def check_device(backend: Backend, values: Any, what: str) -> None:
    """Numbers and lists go to any device, but an array is never moved in silence."""
    gpu = gpu_of(backend)
    if is_on_gpu(values):
        found = None if gpu and gpu.holds(values) else "another GPU" if gpu else "a GPU"
    else:
        found = "cpu" if gpu and isinstance(values, np.ndarray) else None
    if found:
        name = gpu.name if gpu else "cpu"
        raise UsageError(f"{what} is on {found}, but the state is on {name}; move one of them")


class Layout:
    """All of a state but its numbers. States with equal layouts share a graph's kernels."""

    def __init__(
        self,
        backends: Backends,
        format: object,
        entries: Iterable[Entry],
        accumulator: object,
        device: object,
    ) -> None:
        self.backends, self.backend = backends, backends(format, accumulator, device)
        self.device = gpu.name if (gpu := gpu_of(self.backend)) else "cpu"
        self.entries = tuple(entries)
        self.positions = {entry.name: at for at, entry in enumerate(self.entries)}
        self.size = sum(math.prod(entry.shape) for entry in self.entries)
        self._hash = hash((self.backend.format, self.entries))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: Any) -> bool:
        return (self.backend, self.entries) == (other.backend, other.entries)

    def __reduce__(self) -> tuple[Any, ...]:
        format, accumulator = self.backend.format, self.backend.accumulator
        return Layout, (self.backends, format, self.entries, accumulator, self.device)

    def names(self, role: EntryRole) -> tuple[str, ...]:
        return tuple(entry.name for entry in self.entries if entry.role == role)
