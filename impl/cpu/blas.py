"""NumPy's own OpenBLAS, for compiled code to call.

OpenBLAS blocks a sum differently on one thread and on several, and its idle threads spin on the
cores that ours need. So it is held to one thread during a job, and our threads share the tiles.
"""

import ctypes
from dataclasses import dataclass
from importlib import import_module
from itertools import product


@dataclass(frozen=True)
class Library:
    """The addresses of its functions."""

    integer_bits: int
    gemm: dict[str, int]  # by the dtype's character
    get_threads: int
    set_threads: int


_OWN_THREADS = 1  # in the other builds, a thread count is per thread or calls are not thread-safe
_NAMES = ("cblas_sgemm", "cblas_dgemm", "openblas_get_num_threads", "openblas_set_num_threads")


def address_of(function: object) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


def _open(library: ctypes.CDLL, spelling: str) -> Library | None:
    if library[spelling.format("openblas_get_parallel")]() != _OWN_THREADS:
        return None
    describe = library[spelling.format("openblas_get_config")]
    describe.restype = ctypes.c_char_p
    single, double, *threads = (address_of(library[spelling.format(name)]) for name in _NAMES)
    bits = 64 if b"USE64BITINT" in describe() else 32
    return Library(bits, {"f": single, "d": double}, *threads)


def _find() -> Library | None:
    """A look-up in NumPy's extension module also searches the libraries that it links to."""
    for prefix, suffix in product(("scipy_", ""), ("64_", "")):
        try:
            extension = ctypes.CDLL(import_module("numpy._core._multiarray_umath").__file__)
            return _open(extension, f"{prefix}{{}}{suffix}")
        except (AttributeError, ImportError, OSError):
            continue
    return None


LIBRARY = _find()  # None with any other BLAS: products then go through `numpy.matmul`
