"""The values of a kernel: integers, vectors of 16 numbers and pointers; and its loops.

A vector takes NumPy's operators and some of its functions. LLVM splits one that is wider than the
CPU's registers, so sums have the same order on any CPU. A vector that has one number in every lane
is held, and worked on, as that number alone.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from truestep.impl.cpu import ir
from truestep.impl.numbers import DType

LANES = 16
SINGLE, DOUBLE, BOOL = np.dtype(np.float32), np.dtype(np.float64), np.dtype(bool)
_ELEMENTS: dict[DType, str] = {SINGLE: "float", DOUBLE: "double", BOOL: "i1"}
_DTYPES = {element: dtype for dtype, element in _ELEMENTS.items()}


def word(number: "Int | int") -> ir.Value:
    return ir.word(number.value if isinstance(number, Int) else number)


def _arithmetic(name: str) -> Callable[["Int", "Int | int"], "Int"]:
    return lambda left, right: Int(ir.op(name, left.value, word(right)))


def _comparison(name: str) -> Callable[["Int", "Int | int"], "Int"]:
    return lambda left, right: Int(ir.cast("zext", ir.op(name, left.value, word(right)), "i64"))


class Int:
    """A 64-bit integer. A comparison gives 0 or 1. Division is of one ≥ 0 by one > 0."""

    def __init__(self, value: ir.Value) -> None:
        self.value = value

    __add__ = __radd__ = _arithmetic("add")
    __mul__ = __rmul__ = _arithmetic("mul")
    __sub__, __and__, __or__ = _arithmetic("sub"), _arithmetic("and"), _arithmetic("or")
    __floordiv__, __mod__ = _arithmetic("udiv"), _arithmetic("urem")
    __lt__, __ge__ = _comparison("icmp slt"), _comparison("icmp sge")
    equals, differs = _comparison("icmp eq"), _comparison("icmp ne")

    @property
    def truth(self) -> ir.Value:
        """Whether it is not zero, as one bit."""
        return ir.op("icmp ne", self.value, 0)

    def __bool__(self) -> bool:
        raise TypeError("a kernel branches on a value with `when`, not with `if`")


def choose(flag: Int, chosen: Int | int, other: Int | int) -> Int:
    return Int(ir.select(flag.truth, word(chosen), word(other)))


def least(left: Int, right: Int | int) -> Int:
    return choose(left < right, left, right)


def loop(stop: Int | int, start: Int | int = 0, step: int = 1) -> Iterator[Int]:
    """Yields once. What the body emits runs for each index."""
    return map(Int, ir.loop(word(start), word(stop), step))


def when(flag: Int) -> AbstractContextManager[None]:
    return ir.when(flag.truth)


# What each of NumPy's functions does to vectors.
FUNCTIONS: dict[Any, Callable[..., "Vector"]] = {}


class Vector(NDArrayOperatorsMixin):
    """Each operation is rounded as IEEE 754 says. float32 meets float64 as it does in NumPy."""

    def __init__(self, value: ir.Value) -> None:
        self.value, self.dtype = value, _DTYPES[value.element]

    def astype(self, dtype: Any) -> "Vector":
        if (element := _ELEMENTS[np.dtype(dtype)]) == self.value.element:
            return self
        return Vector(ir.cast("fpext" if element == "double" else "fptrunc", self.value, element))

    @property
    def wide(self) -> "Vector":
        return self.astype(DOUBLE)

    @property
    def binade(self) -> "Vector":
        """The power of two at or below its size, and 0 for a subnormal."""
        info = np.finfo(self.dtype)
        bits = ir.cast("bitcast", self.value, f"i{info.bits}")
        exponent = ir.op("and", bits, (1 << info.nexp) - 1 << info.nmant)
        return Vector(ir.cast("bitcast", exponent, self.value.element))

    def polynomial(self, terms: Sequence[Any]) -> "Vector":
        """The highest power's coefficient comes first."""
        value = vector(terms[0], self.dtype)
        for term in terms[1:]:
            value = multiply_add(value, self, term)
        return value

    @property
    def first(self) -> ir.Value:
        return ir.extract(self.value, 0)

    @property
    def lanes(self) -> ir.Value:
        """All 16, even if they are one number."""
        return ir.splat(self.value, LANES)

    def __array_ufunc__(self, function: Any, method: str, *operands: Any, **rest: Any) -> "Vector":
        return FUNCTIONS[function](*operands)  # `x += y` too gives a new vector

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> "Vector":
        return FUNCTIONS[function](*args, **kwargs)

    def __bool__(self) -> bool:
        raise TypeError("a kernel picks between values with `where`, not with `if`")


def vector(number: Any, dtype: DType) -> Vector:
    """A vector, an `Int` or a constant, in `dtype`."""
    if isinstance(number, Vector):
        return number.astype(dtype)
    if isinstance(number, Int):
        return Vector(ir.cast("sitofp", number.value, _ELEMENTS[dtype]))
    return Vector(ir.constant(dtype.type(number).item(), _ELEMENTS[dtype]))


def _common(*operands: Any) -> list[ir.Value]:
    dtype = np.result_type(*[each.dtype for each in operands if isinstance(each, Vector)])
    return [vector(each, dtype).value for each in operands]


def where(condition: Vector | Int, chosen: Any, other: Any) -> Vector:
    flags = condition.truth if isinstance(condition, Int) else condition.value
    return Vector(ir.select(flags, *_common(chosen, other)))


def _intrinsic(name: str) -> Callable[..., Vector]:
    return lambda *operands: Vector(ir.intrinsic(name, *_common(*operands)))


def _instruction(name: str) -> Callable[..., Vector]:
    return lambda *operands: Vector(ir.op(name, *_common(*operands)))


multiply_add = _intrinsic("fmuladd")  # fused where the CPU can
sqrt, absolute, copysign, floor = map(_intrinsic, ("sqrt", "fabs", "copysign", "floor"))


def is_nan(values: Vector) -> Vector:
    return _instruction("fcmp uno")(values, values)


def across(values: Vector, combine: Callable[[Vector, Vector], Vector]) -> Vector:
    """Combines the two halves of the lanes, and so on, until one number is left."""
    rest = values.lanes
    while (half := rest.lanes // 2) > 1:
        low, high = (Vector(ir.shuffle(rest, range(at, at + half))) for at in (0, half))
        rest = combine(low, high).value
    return combine(*(Vector(ir.extract(rest, at)) for at in (0, 1)))


def _or_nan(flags: Vector, values: Any) -> Any:
    return flags | is_nan(values) if isinstance(values, Vector) else flags


FUNCTIONS.update(
    {
        np.add: _instruction("fadd"),
        np.subtract: _instruction("fsub"),
        np.multiply: _instruction("fmul"),
        np.divide: _instruction("fdiv"),
        np.negative: _instruction("fneg"),
        np.bitwise_and: _instruction("and"),
        np.bitwise_or: _instruction("or"),
        np.invert: lambda flags: _instruction("xor")(flags, True),
        np.less: _instruction("fcmp olt"),
        np.less_equal: _instruction("fcmp ole"),
        np.greater: _instruction("fcmp ogt"),
        np.greater_equal: _instruction("fcmp oge"),
        np.equal: _instruction("fcmp oeq"),
        np.absolute: absolute,
        np.sqrt: sqrt,
        np.sign: lambda x: where(x > 0, 1, where(x < 0, -1, x)),
        np.floor: floor,
        np.rint: _intrinsic("rint"),
        np.where: where,
        # A NaN on the left fails the comparison, and so stays.
        np.maximum: lambda left, right: where(_or_nan(left <= right, right), right, left),
        np.minimum: lambda left, right: where(_or_nan(left > right, right), right, left),
    }
)


@dataclass(frozen=True)
class Span:
    """The next 16 positions of a row. At the row's end, `mask` says which of them exist.

    With `is_last`, the mask applies only while that bit is set.
    """

    start: Int
    mask: ir.Value | None = None
    is_last: ir.Value | None = None

    def masks(self) -> Iterable[ir.Value | None]:
        """Yields the mask, or None, for each branch that the code is to have."""
        return ir.branches(self.is_last, self.mask, None) if self.is_last else [self.mask]

    def masked(self, read: Callable[[ir.Value | None], ir.Value], element: str) -> ir.Value:
        """The vector that `read` gives for the mask that applies."""
        if self.is_last is None:
            return read(self.mask)
        result = ir.Variable(element, LANES)
        for mask in self.masks():
            result.set(read(mask))
        return result.get()

    def only(self, values: Vector, fill: float = 0) -> Vector:
        """`values`, with `fill` in the lanes that are past the end."""
        value = values.value
        return Vector(
            self.masked(lambda x: ir.select(x, value, fill) if x else value, value.element)
        )

    def moved(self, distance: Int) -> "Span":
        return Span(self.start + distance, self.mask, self.is_last)

    def is_at(self, position: Int) -> Vector:
        """True in the lane that holds `position`, if one does."""
        offset = (position - self.start).value
        return Vector(ir.op("icmp eq", ir.integers(range(LANES), "i64"), offset))


def spans(length: Int, once: bool = False) -> Iterator[Span]:
    """Yields twice: for a loop over the whole vectors, and for what is left.

    `once` has one loop do both, with a branch at each load and store. A long body does not feel
    those, and compiles in half the time.
    """
    whole = length & -LANES
    left = ir.cast("trunc", (length - whole).value, "i32")
    mask = ir.op("icmp slt", ir.integers(range(LANES), "i32"), left)
    if once:
        for start in loop(length, step=LANES):
            yield Span(start, mask, start.equals(whole).truth)
    else:
        yield from map(Span, loop(whole, step=LANES))
        with when(whole < length):
            yield Span(whole, mask)


class Pointer:
    """To numbers of `dtype`. A span picks a vector, and an integer picks a single number.

    A load gives 0 past the end of a row. A store rounds to `dtype`.
    """

    def __init__(self, address: Int, dtype: DType) -> None:
        self.address, self.dtype, self._element = address, dtype, _ELEMENTS[dtype]

    def __add__(self, elements: Int | int) -> "Pointer":
        return Pointer(self.address + elements * self.dtype.itemsize, self.dtype)

    def __getitem__(self, at: Span | Int | int) -> Vector:
        return Vector(self._load(at, self._element))

    def prefetch(self, at: Span) -> None:
        """Any address will do."""
        ir.prefetch(self._place(at.start, self._element))

    def flags(self, at: Span) -> Vector:
        """Reads an array of bool, whatever `dtype` is."""
        return Vector(ir.op("icmp ne", self._load(at, "i8"), 0))

    def integer(self, at: Int | int) -> Int:
        """Reads an array of int64, whatever `dtype` is."""
        return Int(self._load(at, "i64"))

    def __setitem__(self, at: Span | Int | int, number: Any) -> None:
        values = vector(number, self.dtype)
        if isinstance(at, Span):
            for mask in at.masks():
                ir.store(self._place(at.start, self._element), values.lanes, mask)
        else:
            ir.store(self._place(at, self._element), values.first)

    def every(self, step: Int | int, at: Span) -> Vector:
        """Element `step`·i for each position i. It reads 16·`step` elements, whatever the mask.

        A step that is known at compile time is done by a shuffle, which suits small ones.
        """
        start = self + at.start * step
        if isinstance(step, int):
            stretch = ir.load(start._place(0, self._element), self._element, LANES * step)
            return Vector(ir.shuffle(stretch, range(0, LANES * step, step)))
        values = vector(0, self.dtype).lanes
        for lane in range(LANES):
            values = ir.insert(values, start[step * lane].first, lane)
        return Vector(values)

    def add_to_every(self, step: Int | int, at: Span, values: Vector) -> None:
        """The reverse of `every`. It may add 0 to the rest of that stretch."""
        start, terms = self + at.start * step, at.only(values).lanes
        if isinstance(step, int):
            lanes = [LANES if each % step else each // step for each in range(LANES * step)]
            spread = ir.shuffle(terms, lanes, vector(0, self.dtype).value)
            place = start._place(0, self._element)
            ir.store(place, ir.op("fadd", ir.load(place, self._element, len(lanes)), spread))
        else:
            for lane in loop(LANES):
                start[step * lane] += Vector(ir.extract(terms, lane.value))

    def copy_from(self, source: "Pointer", length: Int) -> None:
        if source.dtype == self.dtype:
            target, start = ir.pointer(self.address.value), ir.pointer(source.address.value)
            ir.copy(target, start, (length * self.dtype.itemsize).value)
        else:
            for at in spans(length):
                self[at] = source[at]

    def clear(self, length: Int) -> None:
        ir.clear(ir.pointer(self.address.value), (length * self.dtype.itemsize).value)

    def _place(self, index: Int | int, element: str) -> ir.Value:
        return ir.pointer(self.address.value, element, word(index))

    def _load(self, at: Span | Int | int, element: str) -> ir.Value:
        if isinstance(at, Span):
            place = self._place(at.start, element)
            return at.masked(lambda mask: ir.load(place, element, LANES, mask), element)
        return ir.load(self._place(at, element), element)


class Running:
    """A vector that a loop can change."""

    def __init__(self, start: Vector) -> None:
        self._variable = ir.Variable(start.value.element, LANES)
        self.set(start)

    def get(self) -> Vector:
        return Vector(self._variable.get())

    def set(self, values: Vector) -> None:
        self._variable.set(values.value)


class Sum(Running):
    """A running sum in float64, lane by lane."""

    def __init__(self) -> None:
        super().__init__(vector(0, DOUBLE))

    def add(self, at: Span, terms: Vector) -> None:
        self.set(self.get() + at.only(terms))

    def add_product(self, at: Span, left: Vector, right: Vector) -> None:
        self.set(multiply_add(at.only(left), at.only(right), self.get()))

    def total(self) -> Vector:
        return across(self.get(), Vector.__add__)
