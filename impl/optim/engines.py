"""What runs an elementwise update: compiled code for each device, or the interpreter."""

from array import array
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

from truestep.core.formats import HARDWARE_FORMATS, Format
from truestep.core.recipes import working_format
from truestep.impl import interpreter
from truestep.impl.cpu import batch as cpu
from truestep.impl.cuda import updates
from truestep.impl.cuda.device import CudaDevice
from truestep.impl.devices import CPU, Device
from truestep.impl.numbers import Array
from truestep.impl.tracing import (
    Program,
)


class Batch(Protocol):
    """The tensors of a step. They are added and sealed once, and then run any number of times."""

    def add_call(self, kernel: Any, coefficients: list[float], /) -> int:
        """The number of a kernel with its coefficients, for `add`."""

    def add(self, call: int, param: Array, buffers: Sequence[Array], index: int) -> None:
        """Adds parameter number `index` and its buffers: one shape, and the kernel's dtypes."""

    def seal(self) -> None:
        """Ends the adding."""

    def set_coefficients(self, call: int, coefficients: list[float]) -> None: ...

    def set_key(self, call: int, key: int) -> None:
        """For stochastic rounding; above 0. A tensor's own key is this plus its number."""

    def set_gradients(self, gradients: Sequence[Array]) -> None:
        """One for each added tensor, before each run. The caller keeps them alive until then."""

    def gradients_inside(self, edges: "array[int]") -> list[int]:
        """The position of each gradient that reaches into a range of addresses.

        `edges` has the start and the end of each range, rising.
        """

    def run(self) -> None: ...


class Engine(NamedTuple):
    # For operands in these formats, and arithmetic in that one.
    kernel: Callable[[Program, Sequence[Format], Format], Any]
    batch: Callable[[], Batch]
    device: Device = CPU


INTERPRETER = Engine(interpreter.Kernel, interpreter.Batch)  # for any format, on the CPU


@cache
def engine_for(device: Device) -> Engine:
    """The compiled one. It takes only what `is_compiled` allows."""
    if isinstance(device, CudaDevice):
        return Engine(partial(_by_dtypes, updates.Update), partial(updates.Batch, device), device)
    return Engine(partial(_by_dtypes, cpu.kernel_header), cpu.Batch)


def is_compiled(format: Format, state_format: Format, rounding: str) -> bool:
    usual = working_format(format)
    is_roundable = rounding != "stochastic" or format != usual
    return format in HARDWARE_FORMATS and state_format in (format, usual) and is_roundable


def _by_dtypes(build: Any, program: Program, formats: Sequence[Format], arithmetic: Format) -> Any:
    return build(program, [each.dtype for each in formats])
