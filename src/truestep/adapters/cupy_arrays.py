"""Arrays for a target that is written for NumPy, or on a GPU for CuPy."""

from typing import Any

import numpy as np

from truestep.adapters.devices import current_device, transferring
from truestep.adapters.inputs.layouts import GuardedArray
from truestep.adapters.scripts import view_source
from truestep.impl.devices import get_device
from truestep.judge.arrays import Array


def array_kinds() -> tuple[type, ...]:
    """The types that such a target's results may have."""
    device = current_device()
    return (np.ndarray, np.generic) if device == "cpu" else (get_device(device).xp.ndarray,)


def moved(values: Array) -> Any:
    with transferring():
        return get_device(current_device()).put(values)


def as_array(placed: GuardedArray) -> Any:
    """With the same strides and offset, in the same memory or in a copy of all of it."""
    if current_device() == "cpu":
        return placed.array
    buffer = moved(placed.buffer)
    placed.follow(buffer)
    if placed.layout == "expanded":
        cell = buffer[placed.offset : placed.offset + 1].reshape(())
        return get_device(current_device()).xp.broadcast_to(cell, placed.array.shape)
    return eval(f"buffer{view_source(placed)}", {"buffer": buffer})
