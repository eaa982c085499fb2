"""The device "cuda-host": CUDA source compiled for the CPU, and run over an emulated grid."""

import ctypes
import os
import platform
import shlex
import shutil
import subprocess
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from truestep.core.errors import UsageError
from truestep.impl.cuda.device import CudaDevice, Launch, compiled, header
from truestep.impl.cuda.host import namespace
from truestep.impl.numbers import Array

_FLAGS = (
    "-x c++ -std=c++17 -O0 -ffp-contract=off -fno-math-errno -fno-strict-aliasing -shared -fPIC"
)
_FAULTS = (
    "a grid that a GPU would refuse",
    "arguments that are not the size of its struct",
    "an access that is not aligned",
    "a barrier or a shuffle that only some threads reached",
)


class HostDevice(CudaDevice):
    def __init__(self) -> None:
        super().__init__("cuda-host", namespace)
        self._compiler = _find_compiler()

    def _load(self, source: str, name: str) -> Launch:
        function = _library(self._compiler, source)[name]
        function.argtypes = (ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p, ctypes.c_uint64)

        def launch(blocks: int, threads: int, struct: Array) -> None:
            if struct.size != 1:
                raise TypeError("CuPy passes a NumPy array by value only if it has one element")
            if fault := function(blocks, threads, struct.ctypes.data, struct.nbytes):
                raise RuntimeError(f"the kernel {name} had {_FAULTS[fault - 1]}")

        return launch


def _find_compiler() -> tuple[str, ...]:
    command = tuple(shlex.split(os.environ.get("CXX") or "c++"))
    if not shutil.which(command[0]):
        raise UsageError(f"cuda-host needs a C++ compiler, but {command[0]!r} is missing; set CXX")
    return command


@cache
def _library(compiler: tuple[str, ...], source: str) -> ctypes.CDLL:
    whole = header("host/grid.h") + source
    if "__syncthreads" in source or "__shfl" in source:
        whole = "#define HAS_FIBERS\n" + header("host/grid.h") + header("host/fibers.h") + source
    with TemporaryDirectory() as folder:
        path = Path(folder, "kernel.so")

        def build() -> bytes:
            command = [*compiler, *_FLAGS.split(), "-", "-o", str(path)]
            done = subprocess.run(command, input=whole.encode(), capture_output=True)
            if done.returncode:
                raise RuntimeError(done.stderr.decode(errors="replace"))
            return path.read_bytes()

        path.write_bytes(compiled((whole, compiler, _FLAGS, platform.platform()), build))
        return ctypes.CDLL(str(path))
