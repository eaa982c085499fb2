"""Compilation with numba, behind a disk cache that cannot go stale.

numba checks only the file that defines a cached function, and not what that function calls. So each
cached function here is named by a digest of everything that its machine code depends on. A name of
its own also gives it files of its own, which other processes compiling other kernels never touch.
"""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.resources import files
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import FunctionCache
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from truestep.core.errors import UsageError

Function = TypeVar("Function", bound=Callable[..., Any])

_KERNEL = numba.void(numba.int64, numba.int64, numba.int64)

if hasattr(os, "register_at_fork"):
    # A child forked while another thread compiles would wait for this lock for ever.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


def source_digest(*packages: str) -> str:
    """A digest of the files in these packages of `truestep.impl`."""
    digest = hashlib.sha256()
    for package in packages:
        for file in sorted(files(f"truestep.impl.{package}").iterdir(), key=lambda x: x.name):
            if file.name.endswith((".py", ".pyc")):
                digest.update(file.read_bytes())
    return digest.hexdigest()


# Read on import, so that it describes the code that is running even if a file is edited later.
_GENERATORS = source_digest("cpu", "numbers")


@cache
def target() -> tuple[str, str, str]:
    """The triple, the CPU's name and its features, after numba's settings."""
    triple, name, features = cpu_target.target_context.codegen().magic_tuple()
    return triple, name, features


def has_float16_conversion() -> bool:
    triple, _, features = target()
    return triple.startswith(("aarch64", "arm64")) or {"+f16c", "+avx"} <= set(features.split(","))


def code_digest(identity: str) -> str:
    """Of all that decides a function's machine code, given what is particular to it."""
    if numba.config.DISABLE_JIT:
        raise UsageError("the optimizers need numba's compiler; unset NUMBA_DISABLE_JIT")
    return hashlib.sha256(repr((_GENERATORS, target(), identity)).encode()).hexdigest()[:24]


def _compile(decorator: Any, function: Any, signature: Any, **options: Any) -> Any:
    function.__qualname__ = f"{function.__name__}_{code_digest(str(signature))}"
    options["error_model"] = "numpy"
    # numba lets out whatever a damaged file makes pickle raise.
    with suppress(Exception):
        return decorator(signature, cache=True, **options)(function)
    with suppress(Exception):
        FunctionCache(function).flush()  # an empty index, so that its files are written anew
        return decorator(signature, cache=True, **options)(function)
    return decorator(signature, **options)(function)  # no folder can hold the cache


# An address stays valid only while its function lives.
_loaded: list[Any] = []


@cache
def kernel_of(function: Callable[[int, int, int], None]) -> int:
    """The address of `function`, compiled."""
    _loaded.append(compiled := _compile(numba.cfunc, function, _KERNEL))
    return int(compiled.address)


def entry_point(signature: str) -> Callable[[Function], Callable[[], Function]]:
    """Replaces a function by a getter of its compiled form, which runs without the GIL."""

    def decorate(function: Function) -> Callable[[], Function]:
        return cache(lambda: _compile(numba.njit, function, signature, nogil=True))

    return decorate


def subroutine(function: Function) -> Function:
    """Marks a function that only compiled code calls."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "error_model": "numpy"}
    return cast(Function, numba.njit(**options)(function))
