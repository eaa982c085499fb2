"""Compiles a kernel that is written as LLVM code.

It needs none of numba's passes, which would take longer than LLVM's own. It shares numba's target,
its lock on LLVM and its choice of a cache folder.
"""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import llvmlite
import numba
from llvmlite import binding, ir
from numba.core.compiler_lock import global_compiler_lock

from truestep.impl.cache import cached
from truestep.impl.cpu.compiler import code_digest, target

_KERNEL = ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * 3)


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
    function = ir.Function(source, _KERNEL, name)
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
