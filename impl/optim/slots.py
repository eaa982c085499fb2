"""One parameter with its step count and buffers, and the checks on parameters and gradients."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from truestep.core.errors import UsageError
from truestep.core.formats import Format
from truestep.core.recipes import is_emulated
from truestep.core.shapes import Shape
from truestep.impl.cuda.ops import launching
from truestep.impl.cuda.updates import bits
from truestep.impl.devices import CPU, common_device, device_of, to_host
from truestep.impl.holding import (
    FORMAT_OF_DTYPE,
    OBJECT,
    converted,
    holder,
    holds_only,
    unlocked,
)
from truestep.impl.numbers import QUAD, Array, DType
from truestep.impl.optim.arguments import compute_format, format_in, real_array
from truestep.impl.optim.rule import Buffers
from truestep.impl.overlap import Footprint, overlaps_itself, same_elements


class Slot:
    """The parameter at `index` in the optimizer's order, and its state."""

    def __init__(self, index: int, param: Array, format: Format | None) -> None:
        self.index = index
        self.param = param
        checked = real_array(param, what := f"parameter {index}")
        self.shape, self.dtype = checked.shape, checked.dtype
        if isinstance(param, np.generic) or device_of(param) is None:
            raise UsageError(f"{what} is a NumPy scalar; make it an array of rank 0")
        self.device = device_of(param) or CPU
        self.format = self.state_format = format_in(checked, format, what)
        self.has_own_dtype = FORMAT_OF_DTYPE.get(self.dtype) == self.format
        # Unless the format is named, one optimizer may serve a model that is only partly narrow.
        self.takes_rounding = format is not None or self.dtype.itemsize <= 2
        self.check_param()
        if overlaps_itself(param):
            raise UsageError(f"{what} overlaps itself: its strides are {param.strides}")
        if not self.has_own_dtype and not holds_only(checked, self.format):
            raise UsageError(f"{what} holds numbers that {self.format} lacks; round it first")
        self.compute_format = compute_format(self.format)
        self.compute_dtype = holder(self.compute_format)
        self.step = 0
        self.version = 0  # rises with each step and load, so that a plan can tell if it is stale
        self.buffers: dict[str, Array] = {}
        self.buffer_shapes: Mapping[str, Shape] = {}  # those that are not the parameter's
        self.numbers: Mapping[str, Any] = {}  # replaced as a whole, so that slots can share one

    def counts(self) -> dict[str, Any]:
        """The step count, and those running numbers that have a value by now."""
        return {"step": self.step} | {k: x for k, x in self.numbers.items() if x is not None}

    def dtype_for(self, format: Format) -> DType:
        return self.dtype if format == self.format else holder(format)

    def new_buffer(self, name: str, values: Any, format: Format | None = None) -> Array:
        """A buffer in the parameter's memory order, so that a step reads both in sequence.

        `values` is a number, or an array on any device. `format` defaults to the state's.
        """
        device, format = self.device, format or self.state_format
        dtype = self.dtype_for(format)
        with np.errstate(all="ignore"), device.current():
            if name in self.buffer_shapes:
                buffer: Array = device.xp.empty(self.buffer_shapes[name], dtype)
            elif device is CPU:
                buffer = np.empty_like(self.param, dtype, subok=False, shape=self.shape)
            else:
                buffer = device.xp.empty_like(self.param, dtype)
            # The CPU does any conversion, so that every device starts alike.
            if device_of(values) and values.dtype == dtype and not dtype.hasobject:
                buffer[...] = device.put(values)
            elif device is CPU or device_of(values):
                buffer[...] = device.put(converted(np.asarray(to_host(values)), format))
            else:
                bits(buffer).fill(int(bits(converted(np.array(values), format))))
        return buffer

    def add_buffers(self, wanted: Buffers) -> None:
        """Creates those of the wanted buffers that are missing and have a starting value."""
        for name, initial in wanted.items():
            if name not in self.buffers and initial is not None:
                self.buffers[name] = self.new_buffer(name, initial)

    def check_param(self) -> None:
        param = self.param
        is_locked = self.device is CPU and not param.flags.writeable
        if is_locked and not self.writable().flags.writeable:
            raise UsageError(f"parameter {self.index} is read-only")
        if param.shape != self.shape or param.dtype != self.dtype:
            raise UsageError(
                f"parameter {self.index} was {self.dtype} of shape {self.shape}, "
                f"and is now {param.dtype} of shape {param.shape}"
            )

    def writable(self) -> Array:
        return unlocked(self.param) if is_emulated(self.format) else self.param

    def checked_gradient(self, grad: Any, wide: bool = False, any_format: bool = False) -> Array:
        """`grad` as an array, if it can step this parameter. `wide`: it has the compute dtype.

        With `any_format`, one of another dtype is rounded to the compute format.
        """
        self.check_param()
        dtype = self.compute_dtype if wide else self.dtype
        is_held = self.device.holds(grad) and not dtype.hasobject
        if is_held and grad.dtype == dtype and grad.shape == self.shape:
            return grad  # type: ignore[no-any-return]
        what = f"gradient {self.index}"
        array = real_array(grad, what)
        common_device([(what, array), ("its parameter", self.param)])
        if array.shape != self.shape:
            raise UsageError(f"{what} has shape {array.shape}, but its parameter has {self.shape}")
        if array.dtype == dtype:
            return array
        if not any_format:
            raise UsageError(f"{what} has dtype {array.dtype}, but its parameter has {self.dtype}")
        if self.device is CPU:
            return converted(array, self.compute_format)
        return launching.converted(self.device, array, self.compute_dtype)


def wide_format(slots: Sequence[Slot]) -> Format | None:
    """The parameters' format, if doubles are not enough for its arithmetic."""
    wide = {slot.format if slot.compute_dtype in (QUAD, OBJECT) else None for slot in slots}
    if len(wide) > 1:
        raise UsageError("binary128 parameters cannot be mixed with narrower ones")
    return next(iter(wide), None)


def separate_footprint(slots: Sequence[Slot]) -> Footprint:
    """Where the parameters lie, if there are some and no two share an element."""
    if not slots:
        raise UsageError("the list of parameters is empty")
    seen: dict[int, int] = {}
    for slot in slots:
        if (first := seen.setdefault(id(slot.param), slot.index)) != slot.index:
            raise UsageError(f"parameters {first} and {slot.index} are one array, listed twice")
    footprint = Footprint([slot.param for slot in slots])
    if pair := footprint.overlapping_pair():
        raise UsageError(f"parameters {pair[0]} and {pair[1]} overlap in memory")
    return footprint


def check_unaliased(slots: Sequence[Slot], footprint: Footprint, param: Array, grad: Array) -> None:
    """Refuses a gradient that the step could overwrite before reading it.

    A parameter may be its own gradient, because each element is read before it is written.
    """
    if not same_elements(param, grad) and (shared := footprint.sharing_with(grad)):
        index = next(slot.index for slot in slots if slot.param is param)
        raise UsageError(f"gradient {index} shares memory with parameter {shared[0]}; pass a copy")
