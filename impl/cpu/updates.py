"""Compiles a traced optimizer update to a vector loop over contiguous operands.

A kernel is `void kernel(void **operands, int64 count, double *coefficients)`. Each operation is
rounded as IEEE 754 says, and none is fused or reordered, so an element's result does not depend on
its position, on the vector width or on the CPU.

Two words follow the operands, for stochastic rounding: the tensor's key, and the index of the first
element. Element e gets output e of the SplitMix64 generator whose state is the key, mixed. No state
passes from one element to the next, so threads may take them in any order.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cache

from truestep.impl.cpu import ir
from truestep.impl.cpu.compiler import compiled, has_float16_conversion
from truestep.impl.cpu.ir import Value, cast, op, select
from truestep.impl.tracing import INCREMENT, RANDOM_BITS, ROUNDS, Program

_VECTOR_BYTES = 64  # LLVM splits a vector that is wider than the CPU's registers
_PREFETCH_BYTES = 2048  # how far ahead to ask for memory; it helps tensors that outgrow the cache

_STORED = {"float64": "double", "float32": "float", "float16": "i16", "bfloat16": "i16"}
_ARITHMETIC = {
    "add": "fadd",
    "subtract": "fsub",
    "multiply": "fmul",
    "divide": "fdiv",
    "negate": "fneg",
}

_REBIAS = (127 - 15) << 23  # moves an exponent from float16's bias to float32's
_FLOAT16_NORMAL = 0x0400  # the smallest normal number
_FLOAT16_NORMAL_AS_FLOAT32 = (_FLOAT16_NORMAL << 13) + _REBIAS
_FLOAT16_SPACING = 2.0**-24  # below that
_FLOAT16_INFINITY = 0x7C00
_FLOAT16_NAN = 0x7E00
_FLOAT32_INFINITY = 0x7F80_0000
_FLOAT32_HALF = 0x3F00_0000
_BFLOAT16_QUIET = 0x0040
_DROPPED_BITS = {"bfloat16": 16, "float16": 13}


@cache
def kernel_address(program: Program, dtypes: tuple[str, ...]) -> int:
    """The kernel of `program` for operands of the named dtypes, compiled or read from disk."""

    def body(operands: Value, count: Value, coefficients: Value) -> None:
        *bases, key, first = (_item(operands, "i64", at) for at in range(len(dtypes) + 2))
        numbers = read_coefficients(program, coefficients, dtypes[0])
        are_paired = set(dtypes) == {"bfloat16"}
        for index, lanes in runs(count, dtypes[0], 1 + are_paired):
            elements = (_Pairs if are_paired and lanes else Elements)(bases, dtypes, index, lanes)
            write_update(program, elements, numbers, key, op("add", first, index))

    return compiled(ir.function_text(body, 3))


def read_coefficients(program: Program, address: Value, dtype: str) -> list[Value]:
    """From doubles, in the type that `dtype` is computed in."""
    used = [each for each in program.instructions if each.operation == "coefficient"]
    numbers = [_item(address, "double", at) for at in range(len(used))]
    return numbers if dtype == "float64" else [cast("fptrunc", each, "float") for each in numbers]


def runs(count: Value, dtype: str, vectors: int = 1) -> Iterator[tuple[Value, int]]:
    """Yields an index and its lanes twice: for the full vectors, then for the rest one by one."""
    lanes = vectors * _VECTOR_BYTES // (8 if dtype == "float64" else 4)
    whole = op("and", count, -lanes)
    for start, stop, width in ((ir.word(0), whole, lanes), (whole, count, 0)):
        for index in ir.loop(start, stop, width or 1):
            yield index, width


def _item(address: Value, element: str, index: int) -> Value:
    return ir.load(ir.pointer(address, element, index), element)


class Elements:
    """The `lanes` elements of each operand from `index` on; with 0 lanes, the one at `index`."""

    def __init__(
        self, bases: list[Value], dtypes: tuple[str, ...], index: Value, lanes: int
    ) -> None:
        self.dtypes, self.lanes, self._bases, self.index = dtypes, lanes, bases, index

    @property
    def order(self) -> Sequence[int]:
        """Each lane's distance from `index`."""
        return range(self.lanes)

    def load(self, operand: int) -> Value:
        dtype = self.dtypes[operand]
        return _widen(self._read(operand, _STORED[dtype], self.lanes), dtype)

    def _read(self, operand: int, element: str, lanes: int) -> Value:
        if lanes:
            ahead = op("add", self._bases[operand], _PREFETCH_BYTES)
            ir.prefetch(ir.pointer(ahead, _STORED[self.dtypes[operand]], self.index))
        return ir.load(self._place(operand), element, lanes)

    def store(self, operand: int, value: Value) -> None:
        ir.store(self._place(operand), ir.splat(narrow(value, self.dtypes[operand]), self.lanes))

    def _place(self, operand: int) -> Value:
        return ir.pointer(self._bases[operand], _STORED[self.dtypes[operand]], self.index)


class _Pairs(Elements):
    """Where all operands are bfloat16, two of which share a word: the even elements, then the odd.

    No number then changes its lane. A NaN has no bits that a rounding could carry, since it is the
    CPU's own or an operand's.
    """

    @property
    def order(self) -> Sequence[int]:
        return [*range(0, self.lanes, 2), *range(1, self.lanes, 2)]

    def load(self, operand: int) -> Value:
        words = self._read(operand, "i32", self.lanes // 2)
        even, odd = op("shl", words, 16), op("and", words, -1 << 16)
        return _single(ir.shuffle(even, range(self.lanes), odd))

    def store(self, operand: int, value: Value) -> None:
        words, half = _carried(_bits(ir.splat(value, self.lanes)), 16), self.lanes // 2
        even, odd = (ir.shuffle(words, range(at, at + half)) for at in (0, half))
        ir.store(self._place(operand), op("or", op("lshr", even, 16), op("and", odd, -1 << 16)))


def write_update(
    program: Program, elements: Elements, coefficients: list[Value], key: Value, first: Value
) -> None:
    """`first` is the index in the whole tensor of the first of `elements`."""
    values: list[Value] = []
    dtype = elements.dtypes[0]
    for operation, arguments in program.instructions:
        if operation == "coefficient":
            values.append(coefficients[arguments[0]])
        elif operation == "load":
            values.append(elements.load(arguments[0]))
        elif operation == "random_neighbour":
            random = _random_bits(key, first, elements.order)
            values.append(_random_neighbour(values[arguments[0]], dtype, random))
        else:
            values.append(_compute(operation, dtype, *(values[each] for each in arguments)))
    for operand, position in program.stores:
        elements.store(operand, values[position])


def _compute(operation: str, dtype: str, *values: Value) -> Value:
    if operation == "sqrt":
        return ir.intrinsic("sqrt", *values)
    if operation == "nearest":
        return nearest(values[0], dtype)
    if operation == "excess":
        left, right = values
        rest = select(op("fcmp olt", left, right), 0, op("fsub", left, right))
        return select(op("fcmp oeq", left, math.inf), left, rest)
    if operation == "maximum":
        left, right = values
        return select(_is_nan(left), left, select(op("fcmp ogt", left, right), left, right))
    if operation == "by_sign":
        picked = value = values[0]
        for test, choice in zip(("olt", "oeq", "ogt"), values[1:], strict=True):
            picked = select(op(f"fcmp {test}", value, 0), choice, picked)
        return picked
    return op(_ARITHMETIC[operation], *values)


def _is_nan(value: Value) -> Value:
    return op("fcmp uno", value, value)


def _bits(value: Value) -> Value:
    return cast("bitcast", value, "i32")


def _single(bits: Value) -> Value:
    return cast("bitcast", bits, "float")


def _below(words: Value, limit: int) -> Value:
    return op("icmp slt", words, limit)


def _widen(stored: Value, dtype: str) -> Value:
    """A 16-bit pattern as float32. Subnormals, infinities and NaN survive, as in `narrow`."""
    if stored.element != "i16":
        return stored
    if dtype == "float16" and has_float16_conversion():
        return cast("fpext", cast("bitcast", stored, "half"), "float")
    words = cast("zext", stored, "i32")
    return _single(_from_float16(words) if dtype == "float16" else op("shl", words, 16))


def nearest(value: Value, dtype: str) -> Value:
    return _widen(narrow(value, dtype), dtype)


def narrow(value: Value, dtype: str) -> Value:
    """What is stored for `value`, rounded to nearest even."""
    if _STORED[dtype] != "i16":
        return value
    if dtype == "float16" and has_float16_conversion():
        return cast("bitcast", cast("fptrunc", value, "half"), "i16")
    convert = _to_float16 if dtype == "float16" else _to_bfloat16
    return cast("trunc", convert(_bits(value), _is_nan(value)), "i16")


def _round_off(words: Value, bits: int) -> Value:
    return op("lshr", _carried(words, bits), bits)


def _carried(words: Value, bits: int) -> Value:
    """Above the low `bits`, it is rounded to nearest even. A carry may move into the exponent."""
    odd = op("and", op("lshr", words, bits), 1)
    return op("add", words, op("add", odd, (1 << (bits - 1)) - 1))


def _to_bfloat16(words: Value, is_nan: Value) -> Value:
    # Rounding could carry a NaN's payload over into infinity or zero.
    return select(is_nan, op("or", op("lshr", words, 16), _BFLOAT16_QUIET), _round_off(words, 16))


def _from_float16(words: Value) -> Value:
    magnitude = op("and", words, 0x7FFF)
    shifted = op("shl", magnitude, 13)
    subnormal = _bits(op("fmul", cast("sitofp", magnitude, "float"), _FLOAT16_SPACING))
    finite = select(_below(magnitude, _FLOAT16_NORMAL), subnormal, op("add", shifted, _REBIAS))
    special = op("or", shifted, _FLOAT32_INFINITY)
    unsigned = select(_below(magnitude, _FLOAT16_INFINITY), finite, special)
    return op("or", unsigned, op("shl", op("xor", words, magnitude), 16))


def _to_float16(words: Value, is_nan: Value) -> Value:
    magnitude = op("and", words, 0x7FFF_FFFF)
    normal = _round_off(op("sub", magnitude, _REBIAS), 13)
    normal = select(_below(normal, _FLOAT16_INFINITY), normal, _FLOAT16_INFINITY)
    # Just above 1/2, float32 is spaced like float16's subnormals, so this sum rounds to them.
    subnormal = op("sub", _bits(op("fadd", _single(magnitude), 0.5)), _FLOAT32_HALF)
    finite = select(_below(magnitude, _FLOAT16_NORMAL_AS_FLOAT32), subnormal, normal)
    sign = op("lshr", op("xor", words, magnitude), 16)
    return op("or", select(is_nan, _FLOAT16_NAN, finite), sign)


def _random_bits(key: Value, first: Value, order: Sequence[int]) -> Value:
    """For the elements at these distances from `first`, or with none for that one."""
    states = _mix(key)
    if order:
        offsets = [each * INCREMENT % 2**64 for each in order]
        states = op("add", states, ir.integers(offsets, "i64"))
    mixed = _mix(op("add", states, op("mul", first, INCREMENT)))
    return cast("trunc", op("lshr", mixed, 64 - RANDOM_BITS), "i32")


def _mix(longs: Value) -> Value:
    for shift, factor in ROUNDS:
        longs = op("mul", op("xor", longs, op("lshr", longs, shift)), factor)
    return op("xor", longs, op("lshr", longs, 31))


def _random_neighbour(value: Value, dtype: str, random: Value) -> Value:
    """As a float32 that `dtype` holds exactly."""
    words, dropped = _bits(value), _DROPPED_BITS[dtype]
    # The sum carries into the bits that stay with just the right probability.
    nudged = op("add", words, op("lshr", random, RANDOM_BITS - dropped))
    rounded = op("and", nudged, -1 << dropped)
    if dtype == "float16":  # its subnormals are spaced more widely than that
        size = op("and", words, 0x7FFF_FFFF)
        subnormal = op("or", _random_subnormal(size, random), op("xor", words, size))
        rounded = select(_below(size, _FLOAT16_NORMAL_AS_FLOAT32), subnormal, rounded)
    return select(_is_nan(value), value, _single(rounded))


def _random_subnormal(size: Value, random: Value) -> Value:
    units = op("fmul", _single(size), 1 / _FLOAT16_SPACING)
    whole = cast("sitofp", cast("fptosi", units, "i32"), "float")
    uniform = op("fmul", cast("sitofp", random, "float"), 2.0**-RANDOM_BITS)
    up = cast("uitofp", op("fcmp olt", uniform, op("fsub", units, whole)), "float")
    return _bits(op("fmul", op("fadd", whole, up), _FLOAT16_SPACING))
