"""The device that rows run on. The suite works on the CPU, and hands the target copies.

While `on_device` is entered, every array that is made for a target, and the source text of each,
is on that device: a torch tensor there, or a CuPy array in place of a NumPy one.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from truestep.core.errors import TruestepError, UsageError, summarize, unknown

DEVICES = ("cpu", "cuda", "cuda-host")
# The targets that are `truestep.impl` on a device.
OURS = {"numpy": "cpu", "cupy": "cuda", "cuda-host": "cuda-host"}

_device = ContextVar("device", default="cpu")


def read_device(target: Any, device: Any) -> str:
    """`device` is a name, a torch device, or None for the target's own."""
    own = OURS.get(target) if isinstance(target, str) else None
    name = (own or "cpu") if device is None else str(device).strip().lower().removesuffix(":0")
    if name.startswith("cuda:"):
        raise UsageError(f"give the device cuda, and pick {name!r} with CUDA_VISIBLE_DEVICES")
    if name not in DEVICES:
        raise unknown("device", str(device), DEVICES)
    if own not in (None, name):
        other = next(each for each in OURS if OURS[each] == name)
        raise UsageError(f"the {target} target runs on {own}; for {name}, check {other}")
    return name


@contextmanager
def on_device(name: str) -> Iterator[None]:
    token = _device.set(name)
    try:
        yield
    finally:
        _device.reset(token)


def current_device() -> str:
    return _device.get()


def require_cpu(what: str) -> None:
    if current_device() != "cpu":
        raise UsageError(f"{what} is checked only on the cpu, not on {current_device()}")


def wait_for_gpu() -> None:
    """So that work on any stream is finished, and its error is raised here and not later."""
    if current_device() == "cuda":
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            torch.cuda.synchronize()
        elif cupy := sys.modules.get("cupy"):
            cupy.cuda.runtime.deviceSynchronize()


def is_gpu_lost() -> bool:
    """After a kernel's illegal access, every use of the GPU raises until the process ends."""
    try:
        wait_for_gpu()
    except RuntimeError:
        return True
    return False


@contextmanager
def transferring() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise TruestepError(
            "the GPU no longer works in this process, as happens after a kernel's illegal access: "
            + summarize(error)
        ) from error
