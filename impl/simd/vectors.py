"""The values of a kernel: integers, vectors of 16 numbers and pointers; and its loops.

A vector takes NumPy's operators and some of its functions. LLVM splits one that is wider than the
CPU's registers, so sums have the same order on any CPU. A single number is held as a vector with
that number in every lane.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numpy.lib.mixins import NDArrayOperatorsMixin

from truestep.impl.cpu.updates import repeated
from truestep.impl.numbers import DType

I32, I64 = ir.IntType(32), ir.IntType(64)

_builder: ContextVar[Any] = ContextVar("builder")


def builder() -> Any:
    return _builder.get()


@contextmanager
def emitting(into: Any) -> Iterator[None]:
    token = _builder.set(into)
    try:
        yield
    finally:
        _builder.reset(token)


def call(name: str, result: Any, *arguments: Any) -> Any:
    """Of one of LLVM's own functions."""
    kind = ir.FunctionType(result, [each.type for each in arguments])
    return builder().call(cgutils.get_or_insert_function(builder().module, kind, name), arguments)


def word(number: "Int | int") -> Any:
    return number.value if isinstance(number, Int) else I64(number)


def _arithmetic(name: str) -> Callable[["Int", "Int | int"], "Int"]:
    return lambda left, right: Int(getattr(builder(), name)(left.value, word(right)))


def _comparison(symbol: str) -> Callable[["Int", "Int | int"], "Int"]:
    def compare(left: "Int", right: "Int | int") -> "Int":
        return Int(builder().zext(builder().icmp_signed(symbol, left.value, word(right)), I64))

    return compare


class Int:
    """A 64-bit integer. A comparison gives 0 or 1, and division is for operands that are ≥ 0."""

    def __init__(self, value: Any) -> None:
        self.value = value

    __add__ = __radd__ = _arithmetic("add")
    __mul__ = __rmul__ = _arithmetic("mul")
    __sub__, __and__, __or__ = _arithmetic("sub"), _arithmetic("and_"), _arithmetic("or_")
    __floordiv__, __mod__ = _arithmetic("udiv"), _arithmetic("urem")
    __lt__, __ge__ = _comparison("<"), _comparison(">=")
    equals, differs = _comparison("=="), _comparison("!=")

    @property
    def truth(self) -> Any:
        """Whether it is not zero, as one bit."""
        return builder().icmp_signed("!=", self.value, I64(0))

    def __bool__(self) -> bool:
        raise TypeError("a kernel branches on a value with `when`, not with `if`")


def choose(flag: Int, chosen: Int | int, other: Int | int) -> Int:
    return Int(builder().select(flag.truth, word(chosen), word(other)))


def least(left: Int, right: Int | int) -> Int:
    return choose(left < right, left, right)


def loop(stop: Int | int, start: Int | int = 0, step: int = 1) -> Iterator[Int]:
    """Yields once. What the body emits runs for each index."""
    b = builder()
    with cgutils.for_range_slice(b, word(start), word(stop), I64(step)) as (index, _):
        yield Int(index)
        last = b.block
    last.terminator.set_metadata("llvm.loop", _as_written(b.module))


def _as_written(module: Any) -> Any:
    """Tells LLVM to leave a loop alone. Unrolling these would only make them slow to compile."""
    hints = ["llvm.loop.disable_nonforced", "llvm.loop.unroll.disable"]
    nodes = [module.add_metadata([hint]) for hint in hints]
    node = module.add_metadata([f"loop {len(module.metadata)}", *nodes])
    node.operands = (node, *nodes)  # a loop's node must start with itself
    return node


def when(flag: Int) -> AbstractContextManager[Any]:
    return builder().if_then(flag.truth)  # type: ignore[no-any-return]


LANES = 16
SINGLE, DOUBLE, BOOL = np.dtype(np.float32), np.dtype(np.float64), np.dtype(bool)
ELEMENTS: dict[DType, Any] = {SINGLE: ir.FloatType(), DOUBLE: ir.DoubleType(), BOOL: ir.IntType(1)}

# What each of NumPy's functions does to vectors.
FUNCTIONS: dict[Any, Callable[..., "Vector"]] = {}


class Vector(NDArrayOperatorsMixin):
    """Each operation is rounded as IEEE 754 says. float32 meets float64 as it does in NumPy."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self.dtype = next(dtype for dtype, kind in ELEMENTS.items() if kind == value.type.element)

    def astype(self, dtype: Any) -> "Vector":
        if dtype == self.dtype:
            return self
        convert = builder().fpext if dtype == DOUBLE else builder().fptrunc
        return Vector(convert(self.value, ir.VectorType(ELEMENTS[np.dtype(dtype)], LANES)))

    @property
    def wide(self) -> "Vector":
        return self.astype(DOUBLE)

    @property
    def first(self) -> Any:
        return builder().extract_element(self.value, I32(0))

    def __array_ufunc__(self, function: Any, method: str, *operands: Any, **rest: Any) -> "Vector":
        return FUNCTIONS[function](*operands)  # `x += y` too gives a new vector

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> "Vector":
        return FUNCTIONS[function](*args, **kwargs)

    def __bool__(self) -> bool:
        raise TypeError("a kernel picks between values with `where`, not with `if`")


def constants(kind: Any, values: Sequence[Any]) -> Any:
    return ir.Constant(ir.VectorType(kind, len(values)), list(values))


def shuffled(value: Any, lanes: Sequence[int], other: Any = None) -> Any:
    """The chosen lanes of `value`, followed by those of `other`."""
    return builder().shuffle_vector(value, other or value, constants(I32, lanes))


def splat(scalar: Any) -> Any:
    return repeated(builder(), scalar, LANES)


def vector(number: Any, dtype: DType) -> Vector:
    """A vector, an `Int` or a constant, in `dtype`."""
    if isinstance(number, Vector):
        return number.astype(dtype)
    if isinstance(number, Int):
        return Vector(splat(builder().sitofp(number.value, ELEMENTS[dtype])))
    return Vector(splat(ELEMENTS[dtype](dtype.type(number).item())))


def _common(*operands: Any) -> list[Any]:
    dtype = np.result_type(*(each.dtype for each in operands if isinstance(each, Vector)))
    return [vector(each, dtype).value for each in operands]


def where(condition: Vector | Int, chosen: Any, other: Any) -> Vector:
    flags = condition.truth if isinstance(condition, Int) else condition.value
    return Vector(builder().select(flags, *_common(chosen, other)))


def _intrinsic(name: str) -> Callable[..., Vector]:
    def apply(*operands: Any) -> Vector:
        values = _common(*operands)
        bits = 8 * Vector(values[0]).dtype.itemsize
        return Vector(call(f"llvm.{name}.v{LANES}f{bits}", values[0].type, *values))

    return apply


def _instruction(name: str, *settings: str) -> Callable[..., Vector]:
    return lambda *operands: Vector(getattr(builder(), name)(*settings, *_common(*operands)))


multiply_add = _intrinsic("fmuladd")  # fused where the CPU can
sqrt, absolute, copysign, floor = map(_intrinsic, ("sqrt", "fabs", "copysign", "floor"))


def is_nan(values: Vector) -> Vector:
    return _instruction("fcmp_unordered", "uno")(values, values)


def across(values: Vector, combine: Callable[[Vector, Vector], Vector]) -> Vector:
    """Combines the lanes pairwise. Every lane gets the result."""
    for distance in (LANES >> level for level in range(1, LANES.bit_length())):
        partners = Vector(shuffled(values.value, [lane ^ distance for lane in range(LANES)]))
        values = combine(values, partners)
    return Vector(splat(values.first))


FUNCTIONS.update(
    {
        np.add: _instruction("fadd"),
        np.subtract: _instruction("fsub"),
        np.multiply: _instruction("fmul"),
        np.divide: _instruction("fdiv"),
        np.negative: _instruction("fneg"),
        np.bitwise_and: _instruction("and_"),
        np.bitwise_or: _instruction("or_"),
        np.invert: _instruction("not_"),
        np.less: _instruction("fcmp_ordered", "<"),
        np.less_equal: _instruction("fcmp_ordered", "<="),
        np.greater: _instruction("fcmp_ordered", ">"),
        np.greater_equal: _instruction("fcmp_ordered", ">="),
        np.equal: _instruction("fcmp_ordered", "=="),
        np.absolute: absolute,
        np.sqrt: sqrt,
        np.sign: lambda x: where(x > 0, 1, where(x < 0, -1, x)),
        np.floor: floor,
        np.where: where,
        # A NaN on the left fails the comparison, and so stays.
        np.maximum: lambda left, right: where(_or_nan(left <= right, right), right, left),
        np.minimum: lambda left, right: where(_or_nan(left > right, right), right, left),
    }
)


def _or_nan(flags: Vector, values: Any) -> Any:
    return flags | is_nan(values) if isinstance(values, Vector) else flags


_ANY_ALIGNMENT = I32(1)


@dataclass(frozen=True)
class Span:
    """The next 16 positions of a row. At the row's end, `mask` says which of them exist."""

    start: Int
    mask: Vector | None = None

    def only(self, values: Vector, fill: float = 0) -> Vector:
        """`values`, with `fill` in the lanes that are past the end."""
        return values if self.mask is None else where(self.mask, values, fill)

    def moved(self, distance: Int) -> "Span":
        return Span(self.start + distance, self.mask)

    def is_at(self, position: Int) -> Vector:
        """True in the lane that holds `position`, if one does."""
        offsets = splat((position - self.start).value)
        return Vector(builder().icmp_signed("==", constants(I64, range(LANES)), offsets))


def spans(length: Int) -> Iterator[Span]:
    """Yields twice: for a loop over the whole vectors, and for what is left."""
    whole = length & -LANES
    for start in loop(whole, step=LANES):
        yield Span(start)
    with when(whole < length):
        left = splat(builder().trunc((length - whole).value, I32))
        yield Span(whole, Vector(builder().icmp_signed("<", constants(I32, range(LANES)), left)))


class Pointer:
    """To numbers of `dtype`. A span picks a vector, and an integer picks a single number.

    A load gives 0 past the end of a row. A store rounds to `dtype`.
    """

    def __init__(self, address: Int, dtype: DType) -> None:
        self.address, self.dtype = address, dtype

    def __add__(self, elements: Int | int) -> "Pointer":
        return Pointer(self.address + elements * self.dtype.itemsize, self.dtype)

    def __getitem__(self, at: Span | Int | int) -> Vector:
        if not isinstance(at, Span):
            return Vector(splat(builder().load((self + at)._to(ELEMENTS[self.dtype]))))
        return Vector(self._load(at, ELEMENTS[self.dtype], f"f{8 * self.dtype.itemsize}"))

    def flags(self, at: Span) -> Vector:
        """Reads an array of bool, whatever `dtype` is."""
        stored = Pointer(self.address, BOOL)._load(at, ir.IntType(8), "i8")
        return Vector(builder().icmp_unsigned("!=", stored, ir.Constant(stored.type, None)))

    def __setitem__(self, at: Span | Int | int, number: Any) -> None:
        values = vector(number, self.dtype)
        if not isinstance(at, Span):
            builder().store(values.first, (self + at)._to(ELEMENTS[self.dtype]))
        elif at.mask is None:
            builder().store(values.value, (self + at.start)._to_vector(), align=1)
        else:
            pointer = (self + at.start)._to_vector()
            name = f"llvm.masked.store.v{LANES}f{8 * self.dtype.itemsize}.p0"
            call(name, ir.VoidType(), values.value, pointer, _ANY_ALIGNMENT, at.mask.value)

    def every(self, step: Int | int, at: Span) -> Vector:
        """Element `step`·i for each position i. It reads 16·`step` elements, whatever the mask.

        A step that is known at compile time is done by a shuffle, which suits small ones.
        """
        start = self + at.start * step
        if isinstance(step, int):
            stretch = builder().load(start._to_vector(step), align=1)
            return Vector(shuffled(stretch, range(0, LANES * step, step)))
        values = vector(0, self.dtype).value
        for lane in range(LANES):
            values = builder().insert_element(values, start[step * lane].first, I32(lane))
        return Vector(values)

    def add_to_every(self, step: Int | int, at: Span, values: Vector) -> None:
        """The reverse of `every`. It may add 0 to the rest of that stretch."""
        b, start, terms = builder(), self + at.start * step, at.only(values).value
        if isinstance(step, int):
            lanes = [LANES if each % step else each // step for each in range(LANES * step)]
            spread = shuffled(terms, lanes, vector(0, self.dtype).value)
            pointer = start._to_vector(step)
            b.store(b.fadd(b.load(pointer, align=1), spread), pointer, align=1)
        else:
            for lane in loop(LANES):
                start[step * lane] += Vector(splat(b.extract_element(terms, lane.value)))

    def integer(self, at: Int | int) -> Int:
        """Reads an array of int64."""
        return Int(builder().load(builder().gep(self._to(I64), [word(at)])))

    def copy_from(self, source: "Pointer", length: Int) -> None:
        for at in spans(length):
            self[at] = source[at]

    def clear(self, length: Int) -> None:
        for at in spans(length):
            self[at] = 0

    def _to(self, kind: Any) -> Any:
        return builder().inttoptr(self.address.value, kind.as_pointer())

    def _to_vector(self, count: int = 1) -> Any:
        return self._to(ir.VectorType(ELEMENTS[self.dtype], LANES * count))

    def _load(self, at: Span, element: Any, code: str) -> Any:
        kind = ir.VectorType(element, LANES)
        pointer, name = (self + at.start)._to(kind), f"llvm.masked.load.v{LANES}{code}.p0"
        if at.mask is None:
            return builder().load(pointer, align=1)
        return call(name, kind, pointer, _ANY_ALIGNMENT, at.mask.value, ir.Constant(kind, None))


class Variable:
    """A vector that a loop can change."""

    def __init__(self, start: Vector) -> None:
        self._slot = cgutils.alloca_once_value(builder(), start.value)

    def get(self) -> Vector:
        return Vector(builder().load(self._slot))

    def set(self, values: Vector) -> None:
        builder().store(values.value, self._slot)


class Sum(Variable):
    """A running sum in float64, lane by lane."""

    def __init__(self) -> None:
        super().__init__(vector(0, DOUBLE))

    def add(self, at: Span, terms: Vector) -> None:
        self.set(self.get() + at.only(terms))

    def total(self) -> Vector:
        return across(self.get(), Vector.__add__)
