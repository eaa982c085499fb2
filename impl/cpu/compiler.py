"""Compiles the text of an LLVM function for this CPU, behind a disk cache that cannot go stale.

Machine code is filed under a digest of the very text that it was compiled from.
"""

import hashlib
import os
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
from llvmlite import binding

from truestep.core.cache import cached, user_cache
from truestep.impl.cpu import ir

# This file's passes and settings decide the machine code too.
_SOURCE = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()
_lock = threading.Lock()

if hasattr(os, "register_at_fork"):
    # A child forked while another thread compiles would wait for this lock for ever.
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


@cache
def target() -> tuple[str, str, str]:
    """The triple, the CPU's name and its features."""
    features = binding.get_host_cpu_features().flatten()
    return binding.get_process_triple(), binding.get_host_cpu_name(), features


def has_float16_conversion() -> bool:
    triple, _, features = target()
    return triple.startswith(("aarch64", "arm64")) or {"+f16c", "+avx"} <= set(features.split(","))


def has_bfloat16_products() -> bool:
    return "+avx512bf16" in target()[2].split(",")


def register_bytes() -> int:
    """Of all the vector registers together."""
    return 32 * 64 if "+avx512f" in target()[2].split(",") else 16 * 32


def compiled(text: str, optimize: bool = False) -> int:
    """The address of the function of `ir.function_text`, valid until the process ends.

    `optimize` runs all of LLVM's passes. Code that is written in vectors gains nothing from them.
    """
    identity = repr((_SOURCE, llvmlite.__version__, target(), optimize)) + text
    name = f"kernel_{hashlib.sha256(identity.encode()).hexdigest()[:24]}"
    with _lock:
        if not (address := _engine().get_function_address(name)):
            named = text.replace(ir.NAME, f"@{name}")
            code = cached(_folder(), name, lambda: _object_code(named, optimize))
            _engine().add_object_file(binding.ObjectFileRef.from_data(code))
            _engine().finalize_object()
            address = _engine().get_function_address(name)
    return int(address)


def _object_code(text: str, optimize: bool) -> bytes:
    module, machine = binding.parse_assembly(text), _machine()
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    builder = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(2))
    if optimize:
        passes = builder.getModulePassManager()
    else:
        passes = binding.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
    passes.run(module, builder)
    return bytes(machine.emit_object(module))


def _new_machine() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    triple, cpu, features = target()
    # In the small code model, a kernel's constants must be loaded within 2 GiB of it.
    reloc = "static" if triple.startswith("x86") else "default"
    return binding.Target.from_triple(triple).create_target_machine(
        cpu, features, opt=1, reloc=reloc, codemodel="jitdefault", jit=True
    )


_machine = cache(_new_machine)


@cache
def _engine() -> Any:
    """It holds the code of every kernel, and owns a machine."""
    return binding.create_mcjit_compiler(binding.parse_assembly(""), _new_machine())


@cache
def _folder() -> Path:
    """Under NUMBA_CACHE_DIR, else beside this package's bytecode, else in the user's cache."""
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        return Path(chosen, "truestep", "kernels")
    own = Path(__file__).parent / "__pycache__" / "kernels"
    with suppress(OSError):
        own.mkdir(parents=True, exist_ok=True)
    return own if os.access(own, os.W_OK) else user_cache("kernels")
