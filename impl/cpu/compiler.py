"""Compilation with numba, behind a disk cache that cannot go stale.

numba checks only the file that defines a cached function, and not what that function calls. So each
cached function here is named by a digest of everything that its machine code depends on. A name of
its own also gives it files of its own, which other processes compiling other kernels never touch.
"""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from importlib.resources import files
from pathlib import Path
from typing import Any, TypeVar, cast

import llvmlite
import numba
from llvmlite import binding, ir
from numba.core.caching import FunctionCache
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from truestep.core.errors import UsageError
from truestep.impl.cache import cached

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
_GENERATORS = source_digest("cpu")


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


_KERNEL_TYPE = ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * 3)


def generated_kernel(emit: Callable[..., None], identity: str) -> int:
    """The address of what `emit(builder, *three_words)` writes. `identity` decides that code."""
    name = f"kernel_{code_digest(identity)}"
    with global_compiler_lock:
        if not (address := _engine().get_function_address(name)):
            build, folder = partial(_object_code, emit, name), _folder()
            code = cached(folder, (name, llvmlite.__version__), build) if folder else build()
            _engine().add_object_file(binding.ObjectFileRef.from_data(code))
            _engine().finalize_object()
            address = _engine().get_function_address(name)
    return int(address)


def _object_code(emit: Callable[..., None], name: str) -> bytes:
    source, machine = ir.Module(name), _machine()
    source.triple, source.data_layout = machine.triple, str(machine.target_data)
    function = ir.Function(source, _KERNEL_TYPE, name)
    function.attributes.add("nounwind")
    builder = ir.IRBuilder(function.append_basic_block())
    emit(builder, *function.args)
    builder.ret_void()
    module = binding.parse_assembly(str(source))
    module.verify()
    options = binding.create_pipeline_tuning_options(speed_level=1)
    passes = binding.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return bytes(machine.emit_object(module))


def _new_machine() -> Any:
    triple, cpu, features = target()
    # As numba does. In the small model, a kernel's constants must be loaded within 2 GiB of it.
    reloc = "static" if triple.startswith("x86") else "default"
    return binding.Target.from_triple(triple).create_target_machine(
        cpu, features, opt=2, reloc=reloc, codemodel="jitdefault", jit=True
    )


_machine = cache(_new_machine)


@cache
def _engine() -> Any:
    """It holds the code of every kernel until the process ends, and owns a machine."""
    return binding.create_mcjit_compiler(binding.parse_assembly(""), _new_machine())


@cache
def _folder() -> Path | None:
    try:
        return Path(numba.njit(cache=True)(_new_machine).stats.cache_path, "kernels")
    except (OSError, RuntimeError):  # no folder can hold the cache
        return None
