"""Compiles a traced optimizer update to a vector loop over contiguous operands.

A kernel is `void kernel(void **operands, int64 count, double *coefficients)`. Each operation is
rounded as IEEE 754 says, and none is fused or reordered, so an element's result does not depend on
its position, on the vector width or on the CPU.

Two words follow the operands, for stochastic rounding: the tensor's key, and the index of the first
element. Element e gets output e of the SplitMix64 generator whose state is the key, mixed. No state
passes from one element to the next, so threads may take them in any order.
"""

import math
from functools import cache
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from truestep.impl.cpu.compiler import generated_kernel, has_float16_conversion
from truestep.impl.tracing import Program

_I32, _I64 = ir.IntType(32), ir.IntType(64)


def repeated(builder: Any, scalar: Any, lanes: int) -> Any:
    """A vector with `scalar` in every lane. LLVM folds that of a constant."""
    empty, firsts = (ir.Constant(ir.VectorType(x, lanes), None) for x in (scalar.type, _I32))
    return builder.shuffle_vector(builder.insert_element(empty, scalar, _I32(0)), empty, firsts)


class _Singles:
    """Emits code on `lanes` float32 numbers, and on their bits."""

    def __init__(self, builder: Any, lanes: int) -> None:
        self._builder, self._lanes = builder, lanes
        self._words = ir.VectorType(_I32, lanes)
        self._floats = ir.VectorType(ir.FloatType(), lanes)

    def _all(self, scalar: Any) -> Any:
        return repeated(self._builder, scalar, self._lanes)

    def _word(self, value: int) -> Any:
        return self._all(_I32(value))

    def _float(self, value: float) -> Any:
        return self._all(self._floats.element(value))


_REBIAS = (127 - 15) << 23  # moves an exponent from float16's bias to float32's
_FLOAT16_NORMAL = 0x0400  # the smallest normal number
_FLOAT16_INFINITY = 0x7C00
_FLOAT16_NAN = 0x7E00
_FLOAT32_INFINITY = 0x7F80_0000
_FLOAT32_HALF = 0x3F00_0000
_BFLOAT16_QUIET = 0x0040


class _Converter(_Singles):
    """Emits conversions between float32 and the bit patterns of the 16-bit formats.

    Narrowing rounds to nearest even. Subnormals, infinities and NaN survive in both directions.
    `native`: the CPU has float16 conversions.
    """

    def __init__(self, builder: Any, lanes: int, native: bool) -> None:
        super().__init__(builder, lanes)
        self._native = native
        self._shorts = ir.VectorType(ir.IntType(16), lanes)
        self._halves = ir.VectorType(ir.HalfType(), lanes)

    def widen(self, bits: Any, dtype: str) -> Any:
        b = self._builder
        if dtype == "float16" and self._native:
            return b.fpext(b.bitcast(bits, self._halves), self._floats)
        words = b.zext(bits, self._words)
        wide = self._from_float16(words) if dtype == "float16" else b.shl(words, self._word(16))
        return b.bitcast(wide, self._floats)

    def narrow(self, value: Any, dtype: str) -> Any:
        b = self._builder
        if dtype == "float16" and self._native:
            return b.bitcast(b.fptrunc(value, self._halves), self._shorts)
        convert = self._to_float16 if dtype == "float16" else self._to_bfloat16
        is_nan = b.fcmp_unordered("uno", value, value)
        return b.trunc(convert(b.bitcast(value, self._words), is_nan), self._shorts)

    def _below(self, words: Any, limit: int) -> Any:
        return self._builder.icmp_signed("<", words, self._word(limit))

    def _round_off(self, words: Any, bits: int) -> Any:
        """Drops the low `bits`, to nearest even. A carry moves into the exponent, as it should."""
        b = self._builder
        odd = b.and_(b.lshr(words, self._word(bits)), self._word(1))
        nudge = b.add(odd, self._word((1 << (bits - 1)) - 1))
        return b.lshr(b.add(words, nudge), self._word(bits))

    def _to_bfloat16(self, words: Any, is_nan: Any) -> Any:
        # Rounding could carry a NaN's payload over into infinity or zero.
        b = self._builder
        nan = b.or_(b.lshr(words, self._word(16)), self._word(_BFLOAT16_QUIET))
        return b.select(is_nan, nan, self._round_off(words, 16))

    def _from_float16(self, words: Any) -> Any:
        b = self._builder
        magnitude = b.and_(words, self._word(0x7FFF))
        shifted = b.shl(magnitude, self._word(13))
        subnormal = b.fmul(b.sitofp(magnitude, self._floats), self._float(2.0**-24))
        finite = b.select(
            self._below(magnitude, _FLOAT16_NORMAL),
            b.bitcast(subnormal, self._words),
            b.add(shifted, self._word(_REBIAS)),
        )
        special = b.or_(shifted, self._word(_FLOAT32_INFINITY))
        unsigned = b.select(self._below(magnitude, _FLOAT16_INFINITY), finite, special)
        return b.or_(unsigned, b.shl(b.xor(words, magnitude), self._word(16)))

    def _to_float16(self, words: Any, is_nan: Any) -> Any:
        b = self._builder
        magnitude = b.and_(words, self._word(0x7FFF_FFFF))
        normal = self._round_off(b.sub(magnitude, self._word(_REBIAS)), 13)
        infinity = self._word(_FLOAT16_INFINITY)
        normal = b.select(self._below(normal, _FLOAT16_INFINITY), normal, infinity)
        # Just above 1/2, float32 is spaced like float16's subnormals, so this sum rounds to them.
        aligned = b.fadd(b.bitcast(magnitude, self._floats), self._float(0.5))
        subnormal = b.sub(b.bitcast(aligned, self._words), self._word(_FLOAT32_HALF))
        tiny = self._below(magnitude, (_FLOAT16_NORMAL << 13) + _REBIAS)
        unsigned = b.select(is_nan, self._word(_FLOAT16_NAN), b.select(tiny, subnormal, normal))
        return b.or_(unsigned, b.lshr(b.xor(words, magnitude), self._word(16)))


INCREMENT = 0x9E37_79B9_7F4A_7C15
ROUNDS = ((30, 0xBF58_476D_1CE4_E5B9), (27, 0x94D0_49BB_1331_11EB))
RANDOM_BITS = 24  # as many as a float32 holds
_DROPPED_BITS = {"bfloat16": 16, "float16": 13}
_FLOAT16_NORMAL_IN_FLOAT32 = 0x3880_0000  # 2⁻¹⁴ in float32
_FLOAT16_SPACING = 2.0**-24  # below that


class _RandomRounder(_Singles):
    """Emits the rounding of `lanes` numbers. `key` and `first`, an element's index, are int64."""

    def __init__(self, builder: Any, lanes: int, key: Any, first: Any) -> None:
        super().__init__(builder, lanes)
        offsets = [lane * INCREMENT % 2**64 for lane in range(lanes)]
        stream = builder.add(self._mix(self._all(key)), ir.VectorType(_I64, lanes)(offsets))
        self._states = self._advance(stream, first)

    def round(self, value: Any, dtype: str, index: Any) -> Any:
        """The elements from `first + index` on, as float32 numbers that `dtype` holds exactly."""
        b = self._builder
        mixed = self._mix(self._advance(self._states, index))
        random = b.trunc(b.lshr(mixed, self._long(64 - RANDOM_BITS)), self._words)
        words, dropped = b.bitcast(value, self._words), _DROPPED_BITS[dtype]
        # The sum carries into the bits that stay with just the right probability.
        nudged = b.add(words, b.lshr(random, self._word(RANDOM_BITS - dropped)))
        rounded = b.and_(nudged, self._word(-1 << dropped))
        if dtype == "float16":  # its subnormals are spaced more widely than that
            size = b.and_(words, self._word(0x7FFF_FFFF))
            subnormal = b.or_(self._subnormal(size, random), b.xor(words, size))
            tiny = b.icmp_signed("<", size, self._word(_FLOAT16_NORMAL_IN_FLOAT32))
            rounded = b.select(tiny, subnormal, rounded)
        is_nan = b.fcmp_unordered("uno", value, value)
        return b.select(is_nan, value, b.bitcast(rounded, self._floats))

    def _subnormal(self, size: Any, random: Any) -> Any:
        b = self._builder
        units = b.fmul(b.bitcast(size, self._floats), self._float(1 / _FLOAT16_SPACING))
        whole = b.sitofp(b.fptosi(units, self._words), self._floats)
        uniform = b.fmul(b.sitofp(random, self._floats), self._float(2.0**-RANDOM_BITS))
        up = b.uitofp(b.fcmp_ordered("<", uniform, b.fsub(units, whole)), self._floats)
        return b.bitcast(b.fmul(b.fadd(whole, up), self._float(_FLOAT16_SPACING)), self._words)

    def _advance(self, states: Any, count: Any) -> Any:
        b = self._builder
        return b.add(states, self._all(b.mul(count, _I64(INCREMENT))))

    def _mix(self, longs: Any) -> Any:
        b = self._builder
        for shift, factor in ROUNDS:
            longs = b.mul(b.xor(longs, b.lshr(longs, self._long(shift))), self._long(factor))
        return b.xor(longs, b.lshr(longs, self._long(31)))

    def _long(self, value: int) -> Any:
        return self._all(_I64(value))


_VECTOR_BYTES = 64  # LLVM splits a vector that is wider than the CPU's registers
_PREFETCH_BYTES = 2048  # how far ahead to ask for memory; it helps tensors that outgrow the cache

_DOUBLE = ir.DoubleType()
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
        self._converter = _Converter(builder, lanes, has_float16_conversion())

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
            self._rounder = _RandomRounder(b, self._lanes, key, first)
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
