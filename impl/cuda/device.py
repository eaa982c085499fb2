"""A device that runs CUDA source: an NVIDIA GPU through CuPy, and what its stand-in shares.

A kernel is declared with `KERNEL` of common.cuh. It has one parameter, a struct, passed by value.

NVRTC, which needs no GPU, is called directly, because CuPy's own route always adds -ftz=true.
Without it, and with no product fused into a sum, each operation rounds as it does on the CPU.
"""

from abc import abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from importlib.resources import files
from typing import Any

from truestep.core.cache import cached, user_cache
from truestep.core.errors import UsageError, summarize
from truestep.impl.devices import Device, device_of, to_host
from truestep.impl.numbers import Array

# Called with the blocks, the threads of a block, and the struct as a NumPy array of one element.
# It queues the kernel on the current stream, and the struct may be changed once it has returned.
Launch = Callable[[int, int, Array], None]

# The C++ type that holds each dtype.
TYPES = {"float64": "double", "float32": "float", "float16": "Half", "bfloat16": "BFloat"}


@cache
def header(name: str) -> str:
    """The text of a .cuh file in this package."""
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


class CudaDevice(Device):
    def __init__(self, name: str, xp: Any) -> None:
        self.name, self.xp = name, xp
        self._kernels: dict[tuple[str, str], Launch] = {}

    def put(self, array: Any) -> Any:
        if device_of(array) is self:
            return array
        with self.current():
            return self.xp.asarray(to_host(array))

    def kernel(self, source: str, name: str) -> Launch:
        """The kernel `name` of `source`, which follows common.cuh."""
        if (launch := self._kernels.get((source, name))) is None:
            launch = self._kernels[source, name] = self._load(header("common.cuh") + source, name)
        return launch

    @abstractmethod
    def _load(self, source: str, name: str) -> Launch: ...


def compiled(identity: object, build: Callable[[], bytes]) -> bytes:
    return cached(user_cache("cuda"), identity, build)


_OPTIONS = ("-std=c++17", "--ftz=false", "--fmad=false", "--prec-div=true", "--prec-sqrt=true")


def cubin(source: str, architecture: int) -> bytes:
    """Machine code for sm_<architecture>."""
    from cupy_backends.cuda.libs import nvrtc

    program = nvrtc.createProgram(source, "truestep.cu", (), ())
    try:
        nvrtc.compileProgram(program, (*_OPTIONS, f"-arch=sm_{architecture}"))
        return bytes(nvrtc.getCUBIN(program))
    except nvrtc.NVRTCError as error:
        raise RuntimeError(f"{error}\n{nvrtc.getProgramLog(program)}") from None
    finally:
        nvrtc.destroyProgram(program)


def _cached_cubin(source: str, architecture: int) -> bytes:
    from cupy_backends.cuda.libs import nvrtc

    identity = (source, architecture, _OPTIONS, nvrtc.getVersion())
    return compiled(identity, lambda: cubin(source, architecture))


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
        with self.current() as device:
            module = self.xp.cuda.Module()
            module.load(_cached_cubin(source, int(device.compute_capability)))
            function = module.get_function(name)

        def launch(blocks: int, threads: int, struct: Array) -> None:
            function((blocks,), (threads,), (struct,))

        return launch


def find_gpu(index: int | None) -> Gpu:
    """None means CuPy's current one. The error says what is missing."""
    cupy, count = _load_cupy()
    index = cupy.cuda.runtime.getDevice() if index is None else index
    if index >= count:
        raise UsageError(f"there is no cuda:{index}; this machine has {count} GPU(s)")
    return _gpu(cupy, index)


_gpu = cache(Gpu)


@cache
def _load_cupy() -> tuple[Any, int]:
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
