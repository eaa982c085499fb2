"""Where arrays live: on the CPU, on a GPU, or on the stand-in for one."""

import re
import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import numpy as np

from truestep.core.errors import UsageError

_STAND_IN = "truestep.impl.cuda.host.namespace"


class Device:
    """The CPU. Each GPU is an instance of a subclass, and there is one instance for each name."""

    name = "cpu"
    xp: Any = np  # the namespace that makes arrays here

    def put(self, array: Any) -> Any:
        """`array` from any device on this one. It is copied only if it has to move."""
        return to_host(array)

    def holds(self, value: object) -> bool:
        """Whether `value` is a plain array on this device."""
        return type(value) is self.xp.ndarray

    def current(self) -> AbstractContextManager[Any]:
        """While it is entered, `xp` allocates and computes on this device."""
        return nullcontext()

    def is_capturing(self) -> bool:
        """Whether work on the current stream is recorded in a CUDA graph, and not run."""
        return False

    def __reduce__(self) -> tuple[Any, ...]:
        return get_device, (self.name,)

    def __repr__(self) -> str:
        return self.name


CPU = Device()


def get_device(name: object) -> Device:
    """The name is "cpu", "cuda" for the current GPU, "cuda:1", or "cuda-host" for the stand-in."""
    if isinstance(name, Device):
        return name
    text = name.strip().lower() if isinstance(name, str) else ""
    if text == "cpu":
        return CPU
    if text == "cuda-host":
        return _stand_in()
    if match := re.fullmatch(r"cuda(?::([0-9]{1,4}))?", text):
        from truestep.impl.cuda.device import find_gpu

        return find_gpu(None if match[1] is None else int(match[1]))
    raise UsageError(f"unknown device {name!r}; choose from cpu, cuda, cuda:N, cuda-host")


def device_of(value: object) -> Device | None:
    """None if `value` is no array."""
    if isinstance(value, np.ndarray | np.generic):
        return CPU
    # An array of a library that was never imported cannot exist.
    if (stand_in := sys.modules.get(_STAND_IN)) and isinstance(value, stand_in.ndarray):
        return _stand_in()
    if (cupy := sys.modules.get("cupy")) and isinstance(value, cupy.ndarray):
        return _gpu(value.device.id)
    return None


def common_device(named: Iterable[tuple[str, object]]) -> Device:
    """The one device of the arrays among some named values, or the CPU if there is no array."""
    found: dict[Device, str] = {}
    for name, value in named:
        if device := device_of(value):
            found.setdefault(device, name)
    if len(found) > 1:
        (one, first), (other, second), *_ = found.items()
        raise UsageError(f"{first} is on {one}, but {second} is on {other}; move one of them")
    return next(iter(found), CPU)


def to_host(value: Any) -> Any:
    """An array on a GPU as a NumPy array. Anything else is returned as it is."""
    device = device_of(value)
    return value if device is None or device is CPU else value.get()


@cache
def _gpu(index: int) -> Device:
    from truestep.impl.cuda.device import find_gpu

    return find_gpu(index)


@cache
def _stand_in() -> Device:
    from truestep.impl.cuda.host.device import HostDevice

    return HostDevice()
