"""Compiles a listing with LLVM, to a vector loop that runs with the CPU rounding upward.

The arithmetic is written with LLVM's constrained intrinsics, which it may not rearrange.
"""

import ctypes
import math
import threading
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np
from llvmlite import binding as llvm

from truestep.bounds.compiled.tape import Listing, Tape

LANES = 8
_ELEMENTS = {"float64": "double", "float32": "float", "bfloat16": "i16", "bool": "i8"}
# With no instruction for it, LLVM would widen a half by a library call that need not be there.
if llvm.get_host_cpu_features().get("f16c"):
    _ELEMENTS["float16"] = "half"

_REAL, _FLAG, _WORD = (f"<{LANES} x {each}>" for each in ("double", "i1", "i64"))
_MODE = 'metadata !"round.dynamic", metadata !"fpexcept.ignore"'
_ROUNDED = {"add": "fadd", "multiply": "fmul", "divide": "fdiv", "fused": "fma", "sqrt": "sqrt"}
_ARITY = {"fma": 3, "sqrt": 1}
_EXACT = {
    "negate": f"fneg {_REAL} {{0}}",
    "less": f"fcmp olt {_REAL} {{0}}, {{1}}",
    "at_most": f"fcmp ole {_REAL} {{0}}, {{1}}",
    "and": f"and {_FLAG} {{0}}, {{1}}",
    "or": f"or {_FLAG} {{0}}, {{1}}",
    "not": f"xor {_FLAG} {{0}}, <{', '.join(['i1 true'] * LANES)}>",
    "select": f"select {_FLAG} {{0}}, {_REAL} {{1}}, {_REAL} {{2}}",
    "magnitude": f"call {_REAL} @llvm.fabs.v{LANES}f64({_REAL} {{0}})",
    "ceiling": f"call {_REAL} @llvm.ceil.v{LANES}f64({_REAL} {{0}})",
}
# The declarations, and the lines that set the rounding and that put it back. On x86 these also
# turn off the flushing of subnormals, which another library may have turned on.
_X86 = (
    ["declare void @llvm.x86.sse.stmxcsr(ptr)", "declare void @llvm.x86.sse.ldmxcsr(ptr)"],
    [
        "%old = alloca i32",
        "%new = alloca i32",
        f"store i32 {0x5F80}, ptr %new",
        "call void @llvm.x86.sse.stmxcsr(ptr %old)",
        "call void @llvm.x86.sse.ldmxcsr(ptr %new)",
    ],
    ["call void @llvm.x86.sse.ldmxcsr(ptr %old)"],
)
_PORTABLE = (
    ["declare i32 @llvm.get.rounding()", "declare void @llvm.set.rounding(i32)"],
    ["%old = call i32 @llvm.get.rounding()", "call void @llvm.set.rounding(i32 2)"],
    ["call void @llvm.set.rounding(i32 %old)"],
)
_SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
_PARAMETERS = "ptr %operands, i64 %count, ptr %numbers"
_compiling = threading.Lock()


@cache
def loaded_as(dtype: np.dtype[Any]) -> str:
    """float32 holds each of the other formats."""
    return dtype.name if dtype.name in _ELEMENTS else "float32"


def native_code(lines: Iterable[str]) -> Any:
    """LLVM's engine for a module. The code lives as long as that does."""
    with _compiling:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        target = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
            llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), opt=1, jit=True
        )
        module = llvm.parse_assembly("\n".join(lines), llvm.create_context())
        engine = llvm.create_mcjit_compiler(module, target)
        engine.finalize_object()
    return engine


class Machine:
    def __init__(self, listing: Listing) -> None:
        self._engine = native_code(_module(listing))
        self._function = _SIGNATURE(self._engine.get_function_address("run"))
        self._stored = [dtype for _, dtype in listing.stores]

    def new_results(self, length: int) -> list[Any]:
        return [np.empty(length, dtype) for dtype in self._stored]

    def run(self, loaded: Sequence[Any], numbers: Any, results: Sequence[Any]) -> None:
        """On contiguous vectors of one length. It does not hold the interpreter's lock."""
        if (length := len(results[0])) < LANES:
            padded = self.new_results(LANES)
            self.run([np.resize(each, LANES) for each in loaded], numbers, padded)
            for result, each in zip(results, padded, strict=True):
                result[:] = each[:length]
            return
        addresses = np.array([each.ctypes.data for each in (*loaded, *results)], np.uintp)
        self._function(addresses.ctypes.data, length, numbers.ctypes.data)


machine_for = lru_cache(maxsize=512)(Machine)


def _probe() -> Machine:
    tape = Tape()
    left, right = (tape("load", at, "float64") for at in range(2))
    results = (tape("multiply", left, right), tape("add", left, right), tape("sqrt", left))
    return Machine(tape.listing([(each, "float64") for each in results])[0])


@cache
def rounds_upward() -> bool:
    """Whether this machine's code does what it is taken to do, with subnormals too."""
    tiny, above_one = 5e-324, math.nextafter(1, 2)
    left, right = np.array([tiny, 1, 3]), np.array([0.25, tiny, 0])
    machine = _probe()
    product, total, root = results = machine.new_results(3)
    machine.run([left, right], np.zeros(1), results)
    is_kept = product[:1].view(np.int64)[0] == 1
    return bool(is_kept and total[1] == above_one and root[2] > math.sqrt(3))


def _module(listing: Listing) -> Iterator[str]:
    declarations, entering, leaving = _X86 if "x86_64" in llvm.get_process_triple() else _PORTABLE
    yield from declarations
    for name in _ROUNDED.values():
        operands = ", ".join([_REAL] * _ARITY.get(name, 2))
        yield f"declare {_REAL} {_constrained(name)}({operands}, metadata, metadata)"
    yield from (f"declare {_REAL} @llvm.{x}.v{LANES}f64({_REAL})" for x in ("fabs", "ceil"))
    # A function of its own, so that no arithmetic moves past a change of the rounding.
    yield f"define void @loop({_PARAMETERS}) noinline strictfp #0 {{"
    yield from _loop(listing)
    yield f"}}\ndefine void @run({_PARAMETERS}) strictfp {{"
    yield from (*entering, f"call void @loop({_PARAMETERS}) strictfp", *leaving, "ret void\n}")
    yield f'attributes #0 = {{ "min-legal-vector-width"="{64 * LANES}" }}'


def _constrained(name: str) -> str:
    return f"@llvm.experimental.constrained.{name}.v{LANES}f64"


def _loop(listing: Listing) -> Iterator[str]:
    """The last vector overlaps the one before it, and works some elements out again."""
    varying: set[int] = set()
    before, inside = list[str](), list[str]()
    for register, (operation, *arguments) in enumerate(listing.instructions):
        if operation == "load" or (operation != "number" and varying.intersection(arguments)):
            varying.add(register)
        lines = inside if register in varying else before
        lines += _instruction(f"%r{register}", operation, arguments)
    yield from ("entry:", *before, f"%last = sub i64 %count, {LANES}\nbr label %body")
    yield "body:\n%wanted = phi i64 [0, %entry], [%next, %body]"
    yield "%past = icmp sgt i64 %wanted, %last\n%at = select i1 %past, i64 %last, i64 %wanted"
    yield from inside
    loads = sum(each[0] == "load" for each in listing.instructions)
    for at, (register, dtype) in enumerate(listing.stores, loads):
        name, element = f"%s{at}", _ELEMENTS[dtype]
        value = f"%r{register}" if dtype == "float64" else name
        if dtype != "float64":
            yield f"{name} = zext {_FLAG} %r{register} to <{LANES} x i8>"
        yield from _address(name, at, element)
        yield f"store <{LANES} x {element}> {value}, ptr {name}.at, align 1"
    yield f"%next = add i64 %wanted, {LANES}\n%more = icmp slt i64 %next, %count"
    yield "br i1 %more, label %body, label %done\ndone:\nret void"


def _instruction(name: str, operation: str, arguments: Sequence[Any]) -> Iterator[str]:
    registers = [f"%r{each}" for each in arguments]
    if operation in _EXACT:
        yield f"{name} = {_EXACT[operation].format(*registers)}"
    elif operation in _ROUNDED:
        operands = "".join(f"{_REAL} {each}, " for each in registers)
        function = _constrained(_ROUNDED[operation])
        yield f"{name} = call {_REAL} {function}({operands}{_MODE}) strictfp"
    elif operation == "binade":  # the power of two at or below a normal number's magnitude
        yield f"{name}.bits = bitcast {_REAL} {registers[0]} to {_WORD}"
        yield f"{name}.kept = and {_WORD} {name}.bits, {_splat('i64', 0x7FF << 52)}"
        yield f"{name} = bitcast {_WORD} {name}.kept to {_REAL}"
    elif operation == "number":
        yield f"{name}.at = getelementptr double, ptr %numbers, i64 {arguments[0]}"
        yield f"{name}.one = load double, ptr {name}.at"
        yield f"{name}.first = insertelement {_REAL} poison, double {name}.one, i32 0"
        everywhere = f"<{LANES} x i32> zeroinitializer"
        yield f"{name} = shufflevector {_REAL} {name}.first, {_REAL} poison, {everywhere}"
    else:
        yield from _load(name, *arguments)


def _load(name: str, position: int, dtype: str) -> Iterator[str]:
    element = _ELEMENTS[dtype]
    stored, singles, words = (f"<{LANES} x {each}>" for each in (element, "float", "i32"))
    yield from _address(name, position, element)
    yield f"{name}{'' if dtype == 'float64' else '.raw'} = load {stored}, ptr {name}.at, align 1"
    if dtype == "bool":
        yield f"{name} = icmp ne {stored} {name}.raw, zeroinitializer"
    elif dtype in ("float32", "float16"):
        yield f"{name} = fpext {stored} {name}.raw to {_REAL}"
    elif dtype == "bfloat16":
        yield f"{name}.low = zext {stored} {name}.raw to {words}"
        yield f"{name}.high = shl {words} {name}.low, {_splat('i32', 16)}"
        yield f"{name}.single = bitcast {words} {name}.high to {singles}"
        yield f"{name} = fpext {singles} {name}.single to {_REAL}"


def _address(name: str, position: int, element: str) -> Iterator[str]:
    yield f"{name}.slot = getelementptr ptr, ptr %operands, i64 {position}"
    yield f"{name}.base = load ptr, ptr {name}.slot"
    yield f"{name}.at = getelementptr {element}, ptr {name}.base, i64 %at"


def _splat(kind: str, value: int) -> str:
    return f"<{', '.join([f'{kind} {value}'] * LANES)}>"
