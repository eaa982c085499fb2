"""Machine operations that numba lacks. Every address is an int64."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_WORD = types.int64


def _define(result: Any, arity: int) -> Callable[[Callable[..., Any]], Callable[..., int]]:
    """Makes an intrinsic of `arity` int64 arguments from `emit(builder, *arguments)`."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            value = emit(builder, *arguments)
            return context.get_dummy_value() if value is None else value

        typed = result(*[_WORD] * arity), generate
        # numba reads the number of arguments off the typing function.
        typers: list[Any] = [
            lambda context: typed,
            lambda context, a: typed,
            lambda context, a, b: typed,
            lambda context, a, b, c: typed,
            lambda context, a, b, c, d: typed,
        ]
        return intrinsic(typers[arity])

    return decorate


def _pointer(builder: Any, address: Any, kind: Any = _I64) -> Any:
    return builder.inttoptr(address, kind.as_pointer())


@_define(_WORD, 1)
def load(builder: Any, address: Any) -> Any:
    return builder.load(_pointer(builder, address))


@_define(_WORD, 1)
def load_int32(builder: Any, address: Any) -> Any:
    return builder.sext(builder.load(_pointer(builder, address, _I32)), _I64)


@_define(types.void, 2)
def store(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, _pointer(builder, address))


@_define(_WORD, 1)
def load_atomic(builder: Any, address: Any) -> Any:
    return builder.load_atomic(_pointer(builder, address), "seq_cst", 8)


@_define(_WORD, 2)
def fetch_add(builder: Any, address: Any, amount: Any) -> Any:
    """Adds atomically, and returns the value from before."""
    return builder.atomic_rmw("add", _pointer(builder, address), amount, "seq_cst")


@_define(_WORD, 2)
def exchange(builder: Any, address: Any, value: Any) -> Any:
    """Stores atomically, and returns the value from before."""
    return builder.atomic_rmw("xchg", _pointer(builder, address), value, "seq_cst")


@_define(_WORD, 2)
def call_int32(builder: Any, function: Any, argument: Any) -> Any:
    """Calls a C function that takes an int or nothing, and gives an int or nothing."""
    pointer = _pointer(builder, function, ir.FunctionType(_I32, [_I32]))
    return builder.sext(builder.call(pointer, [builder.trunc(argument, _I32)]), _I64)


@_define(types.void, 4)
def call_kernel(builder: Any, kernel: Any, operands: Any, count: Any, coefficients: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [_I64] * 3)
    builder.call(_pointer(builder, kernel, kind), [operands, count, coefficients])


def mover(size: int) -> Callable[..., int]:
    """An intrinsic `(target, source)` that copies `size` bytes, at any alignment."""

    def move(builder: Any, target: Any, source: Any) -> None:
        kind = ir.IntType(8 * size)
        value = builder.load(_pointer(builder, source, kind), align=1)
        builder.store(value, _pointer(builder, target, kind), align=1)

    return _define(types.void, 2)(move)


def stack_space(size: int) -> Callable[..., int]:
    """An intrinsic that gives the address of `size` bytes, which last until its caller returns."""

    def allocate(builder: Any) -> Any:
        space = cgutils.alloca_once(builder, ir.IntType(8), size=size)
        space.align = 64
        return builder.ptrtoint(space, _I64)

    return _define(_WORD, 0)(allocate)
