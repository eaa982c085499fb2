"""Keeps subnormal numbers while results are judged, whatever mode the caller has set."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from truestep.core.errors import UsageError

_C_LIBRARY = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)


def _flushes() -> bool:
    return sys.float_info.min / 2 * 2 == 0


def _environment() -> Any:
    """This thread's floating-point environment. No C library's `fenv_t` is larger."""
    saved = (ctypes.c_uint64 * 32)()
    _C_LIBRARY.fegetenv(saved)
    return saved


# C's FE_DFL_ENV is a macro that differs between libraries, so the importing thread's environment
# stands in for it. If that flushes already, only Linux has a known value, in glibc and in musl.
_LINUX_DEFAULT = ctypes.c_void_p(-1) if sys.platform == "linux" else None
_KEEPING = _LINUX_DEFAULT if _flushes() else _environment()


@contextmanager
def keeping_subnormals(required: bool = True) -> Iterator[None]:
    """Turns flush-to-zero off in this block. If it cannot, and that is `required`, it raises.

    The mode is on in an XLA callback, and after `torch.set_flush_denormal(True)`.
    """
    if not _flushes():
        yield
        return
    callers = _environment()
    try:
        if _KEEPING is not None:
            _C_LIBRARY.fesetenv(_KEEPING)
        if required and _flushes():
            raise UsageError("this thread flushes subnormals to zero; turn that off for the check")
        yield
    finally:
        _C_LIBRARY.fesetenv(callers)
