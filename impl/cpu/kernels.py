"""Compiles a traced program to a vector loop over contiguous operands.

A kernel is `void kernel(void **operands, int64 count, double *coefficients)`. Each operation is
rounded as IEEE 754 says, and none is fused or reordered, so an element's result does not depend on
its position, on the vector width or on the CPU. Two words follow the operands, for stochastic
rounding: the tensor's key, and the index of the first element.
"""

import math
from functools import cache
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from truestep.impl.cpu.compiler import has_float16_conversion
from truestep.impl.cpu.generated import generated_kernel
from truestep.impl.cpu.half import Converter
from truestep.impl.cpu.lanes import repeated
from truestep.impl.cpu.stochastic import RandomRounder
from truestep.impl.tracing import Program

_VECTOR_BYTES = 64  # LLVM splits a vector that is wider than the CPU's registers
_PREFETCH_BYTES = 2048  # how far ahead to ask for memory; it helps tensors that outgrow the cache

_I32, _I64, _DOUBLE = ir.IntType(32), ir.IntType(64), ir.DoubleType()
_STORED = {
    "float64": _DOUBLE,
    "float32": ir.FloatType(),
    "float16": ir.IntType(16),
    "bfloat16": ir.IntType(16),
}
_ARITHMETIC = {
    "add": "fadd",
    "subtract": "fsub",
    "multiply": "fmul",
    "divide": "fdiv",
    "negate": "fneg",
}


class _Loop:
    """Emits the program as a loop that takes `lanes` elements at a time."""

    def __init__(self, builder: Any, program: Program, dtypes: tuple[str, ...], lanes: int) -> None:
        self._builder = builder
        self._program = program
        self._dtypes = dtypes
        self._lanes = lanes
        self._double = dtypes[0] == "float64"
        self._vector = ir.VectorType(_DOUBLE if self._double else ir.FloatType(), lanes)
        self._converter = Converter(builder, lanes, has_float16_conversion())

    def emit(self, operands: Any, coefficients: Any, start: Any, stop: Any) -> None:
        b = self._builder
        bases = [
            b.inttoptr(self._item(operands, _I64, operand), _STORED[dtype].as_pointer())
            for operand, dtype in enumerate(self._dtypes)
        ]
        splats = {
            arguments[0]: self._splat(self._item(coefficients, _DOUBLE, arguments[0]))
            for operation, arguments in self._program.instructions
            if operation == "coefficient"
        }
        if any(each.operation == "random_neighbour" for each in self._program.instructions):
            key, first = (self._item(operands, _I64, len(bases) + at) for at in range(2))
            self._rounder = RandomRounder(b, self._lanes, key, first)
        with cgutils.for_range_slice(b, start, stop, _I64(self._lanes)) as (index, _):
            self._body([b.gep(base, [index]) for base in bases], splats, index)

    def _body(self, pointers: list[Any], splats: dict[int, Any], index: Any) -> None:
        values: list[Any] = []
        for operation, arguments in self._program.instructions:
            if operation == "coefficient":
                values.append(splats[arguments[0]])
            elif operation == "load":
                values.append(self._load(pointers[arguments[0]], self._dtypes[arguments[0]]))
            elif operation == "random_neighbour":
                values.append(self._rounder.round(values[arguments[0]], self._dtypes[0], index))
            else:
                values.append(self._compute(operation, *(values[each] for each in arguments)))
        for operand, position in self._program.stores:
            self._store(values[position], pointers[operand], self._dtypes[operand])

    def _compute(self, operation: str, *values: Any) -> Any:
        b = self._builder
        if operation == "sqrt":
            name = f"llvm.sqrt.v{self._lanes}f{64 if self._double else 32}"
            kind = ir.FunctionType(self._vector, [self._vector])
            return b.call(cgutils.get_or_insert_function(b.module, kind, name), values)
        if operation == "nearest":
            dtype = self._dtypes[0]
            return self._converter.widen(self._converter.narrow(values[0], dtype), dtype)
        if operation == "excess":
            left, right = values
            zero, infinity = ir.Constant(self._vector, None), self._splat(_DOUBLE(math.inf))
            rest = b.select(b.fcmp_ordered("<", left, right), zero, b.fsub(left, right))
            return b.select(b.fcmp_ordered("==", left, infinity), left, rest)
        if operation == "maximum":
            left, right = values
            larger = b.select(b.fcmp_ordered(">", left, right), left, right)
            return b.select(b.fcmp_unordered("uno", left, left), left, larger)
        return getattr(b, _ARITHMETIC[operation])(*values)

    def _item(self, address: Any, kind: Any, index: int) -> Any:
        b = self._builder
        return b.load(b.gep(b.inttoptr(address, kind.as_pointer()), [_I64(index)]))

    def _splat(self, coefficient: Any) -> Any:
        b = self._builder
        value = coefficient if self._double else b.fptrunc(coefficient, self._vector.element)
        return repeated(b, value, self._lanes)

    def _as_vector(self, pointer: Any, dtype: str) -> Any:
        kind = ir.VectorType(_STORED[dtype], self._lanes)
        return self._builder.bitcast(pointer, kind.as_pointer())

    def _prefetch(self, pointer: Any) -> None:
        """A hint only: an address past the end of the array does no harm."""
        b = self._builder
        ahead = b.gep(b.bitcast(pointer, cgutils.voidptr_t), [_I64(_PREFETCH_BYTES)])
        kind = ir.FunctionType(ir.VoidType(), [ahead.type, _I32, _I32, _I32])
        prefetch = cgutils.get_or_insert_function(b.module, kind, "llvm.prefetch.p0")
        for_reading, every_level, data_cache = _I32(0), _I32(3), _I32(1)
        b.call(prefetch, [ahead, for_reading, every_level, data_cache])

    def _load(self, pointer: Any, dtype: str) -> Any:
        if self._lanes > 1:
            self._prefetch(pointer)
        stored = self._builder.load(self._as_vector(pointer, dtype), align=1)
        return self._converter.widen(stored, dtype) if dtype.endswith("16") else stored

    def _store(self, value: Any, pointer: Any, dtype: str) -> None:
        stored = self._converter.narrow(value, dtype) if dtype.endswith("16") else value
        self._builder.store(stored, self._as_vector(pointer, dtype), align=1)


@cache
def kernel_address(program: Program, dtypes: tuple[str, ...]) -> int:
    """The kernel of `program` for operands of the named dtypes, compiled or read from disk."""
    lanes = _VECTOR_BYTES // (8 if dtypes[0] == "float64" else 4)

    def emit(builder: Any, operands: Any, count: Any, coefficients: Any) -> None:
        whole = builder.and_(count, _I64(-lanes))  # full vectors, then the rest one by one
        _Loop(builder, program, dtypes, lanes).emit(operands, coefficients, _I64(0), whole)
        _Loop(builder, program, dtypes, 1).emit(operands, coefficients, whole, count)

    return generated_kernel(emit, identity=repr((program, dtypes)))
