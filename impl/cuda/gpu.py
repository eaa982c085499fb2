"""An NVIDIA GPU, through CuPy."""

from contextlib import AbstractContextManager
from functools import cache
from typing import Any

from truestep.core.errors import UsageError, summarize
from truestep.impl.cuda.device import CudaDevice, Launch
from truestep.impl.numbers.dtypes import Array


class Gpu(CudaDevice):
    def __init__(self, cupy: Any, index: int) -> None:
        super().__init__(f"cuda:{index}", cupy)
        self.index = index

    @property
    def model(self) -> str:
        return str(self.xp.cuda.runtime.getDeviceProperties(self.index)["name"].decode())

    def holds(self, value: Any) -> bool:
        return type(value) is self.xp.ndarray and value.data.device_id == self.index

    def current(self) -> AbstractContextManager[Any]:
        scope: AbstractContextManager[Any] = self.xp.cuda.Device(self.index)
        return scope

    def is_capturing(self) -> bool:
        with self.current():
            return bool(self.xp.cuda.get_current_stream().is_capturing())

    def _load(self, source: str, name: str) -> Launch:
        from truestep.impl.cuda.compiler import cached_cubin

        with self.current() as device:
            module = self.xp.cuda.Module()
            module.load(cached_cubin(source, int(device.compute_capability)))
            function = module.get_function(name)

        def launch(blocks: int, threads: int, struct: Array) -> None:
            function((blocks,), (threads,), (struct,))

        return launch


def find_gpu(index: int | None) -> Gpu:
    """None means CuPy's current one. The error says what is missing."""
    cupy, count = _survey()
    index = cupy.cuda.runtime.getDevice() if index is None else index
    if index >= count:
        raise UsageError(f"there is no cuda:{index}; this machine has {count} GPU(s)")
    return _gpu(cupy, index)


_gpu = cache(Gpu)


@cache
def _survey() -> tuple[Any, int]:
    try:
        import cupy
    except ImportError as error:
        cause = "it is not installed" if error.name == "cupy" else summarize(error)
        raise UsageError(f"a GPU needs CuPy, but {cause}; install truestep's cupy extra") from None
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        if not cupy.cuda.runtime.driverGetVersion():
            raise UsageError("CuPy finds no GPU: no NVIDIA driver is installed") from None
        raise UsageError(f"CuPy finds no usable GPU: {error}") from None
    return cupy, count
