"""Traces an error rule to a program of the interpreter, by running it on numbers that record."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import gmpy2
import numpy as np
from gmpy2 import mpfr

from truestep.bounds import row_rules
from truestep.bounds.compiled.tape import Register, Tape
from truestep.bounds.compiled.upper import negated
from truestep.bounds.error_rules import multiply
from truestep.bounds.interpreted.machine import LIBRARY, REDUCTIONS, Machine, Program
from truestep.bounds.interval import (
    ONE,
    ZERO,
    Interval,
    greater,
    image,
    lesser,
    wave,
    where,
)
from truestep.bounds.overriding import Lazy, Unsupported, overrides
from truestep.bounds.rounding import Rounding

_CONDITIONS = (bool, np.bool_)


class Kernel(NamedTuple):
    """With no program, the rule gives back its operand at `same_as`."""

    program: Program | None
    planes: int
    is_wide: bool = False
    same_as: int = 0


class Number(Lazy):
    """A number or a condition, for each row or each element. Its `+ - * /` round upward."""

    __slots__ = ("is_wide", "register", "trace")
    floor, ceiling = -np.inf, np.inf

    def __init__(self, trace: "Trace", register: Register, is_wide: bool) -> None:
        self.trace, self.register, self.is_wide = trace, register, is_wide

    @property
    def shape(self) -> tuple[int, int]:
        """A program takes any number of rows, so only their length means anything."""
        return 1, self.trace.length

    def __bool__(self) -> bool:
        raise TypeError("an error rule may not branch on a tensor's value")

    def __neg__(self) -> "Number":
        return Number(self.trace, self.trace.tape.negate(self.register), self.is_wide)

    def __abs__(self) -> "Number":
        return self.trace("magnitude", self)

    def __add__(self, other: Any) -> "Number":
        if isinstance(other, Number) or other:
            return self.trace("add", self, self.trace.above(other))
        return self

    def __sub__(self, other: Any) -> "Number":
        return self.__add__(_minus(other))

    def __rsub__(self, other: Any) -> "Number":
        return (-self).__add__(other)

    def __mul__(self, other: Any) -> "Number":
        if isinstance(other, Number):
            return self.trace("multiply", self, other)
        if other == 1:
            return self
        ends = self.trace.above(other), -self.trace.above(_minus(other))
        return self.trace("greater", *(self.trace("multiply", self, each) for each in ends))

    def __truediv__(self, other: Any) -> "Number":
        return self.trace("divide", self, other)

    def __rtruediv__(self, other: Any) -> "Number":
        return self.trace("divide", other, self)

    # A number of the machine is below a constant just if it is below the next such number up.
    def __lt__(self, other: Any) -> "Number":
        return self.trace("less", self, self.trace.above(other))

    def __ge__(self, other: Any) -> "Number":
        return self.trace("at_most", self.trace.above(other), self)

    def __gt__(self, other: Any) -> "Number":
        return self.trace("less", -self.trace.above(_minus(other)), self)

    def __le__(self, other: Any) -> "Number":
        return self.trace("at_most", self, -self.trace.above(_minus(other)))

    def __eq__(self, other: Any) -> "Number":  # type: ignore[override]
        return self.trace("equal", self, other)

    def __and__(self, other: Any) -> Any:
        if isinstance(other, _CONDITIONS):
            return self if other else False
        return self.trace("and", self, other)

    def __invert__(self) -> "Number":
        return self.trace("not", self)

    def __or__(self, other: "Number") -> "Number":
        return ~(~self & ~other)  # type: ignore[no-any-return]

    __radd__, __rmul__, __rand__, __hash__ = __add__, __mul__, __and__, object.__hash__

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any) -> Any:
        if ufunc in (np.maximum, np.minimum):
            return self.trace("greater" if ufunc is np.maximum else "lesser", *operands)
        if ufunc is np.bitwise_and:
            return self & operands[operands[0] is self]
        return ~self if ufunc is np.invert else NotImplemented

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        if function is np.count_nonzero:  # only ever asked to skip needless work
            return 1
        if function is not np.where:
            return NotImplemented
        test, when_true, when_false = arguments
        if isinstance(test, _CONDITIONS) or when_true is when_false:
            return when_true if test is self or test else when_false
        return self.trace("select", *arguments)


def _minus(value: Any) -> Any:
    return negated(value) if type(value) is mpfr else -value


class Trace:
    """Records one kernel, for rows of `length` elements."""

    def __init__(self, machine: Machine, length: int) -> None:
        self.machine, self.length, self.tape = machine, length, Tape()
        self._constants: dict[Any, Number] = {}

    def __call__(self, operation: str, *operands: Any) -> Number:
        numbers = [x if isinstance(x, Number) else self._exactly(x) for x in operands]
        is_wide = operation in REDUCTIONS or any(each.is_wide for each in numbers)
        registers = [self.widened(x) if is_wide else x.register for x in numbers]
        if operation in ("greater", "lesser", "and") and registers[0] == registers[1]:
            return Number(self, registers[0], is_wide)
        return Number(
            self, self.tape(operation, *registers), is_wide and operation not in REDUCTIONS
        )

    def widened(self, number: Number) -> Register:
        return number.register if number.is_wide else self.tape("spread", number.register)

    def above(self, value: Any) -> Number:
        """A constant is rounded upward."""
        if isinstance(value, Number):
            return value
        if value not in self._constants:
            rounded = self.machine.above(value if type(value) is mpfr else mpfr(int(value), 128))
            self._constants[value] = Number(self, self.tape.number(rounded), False)
        return self._constants[value]

    def _exactly(self, value: Any) -> Number:
        value = int(value) if isinstance(value, _CONDITIONS) else value
        if self.above(value).register != (-self.above(_minus(value))).register:
            raise Unsupported("a constant that the machine's numbers cannot hold")
        return self.above(value)

    def operand(self, position: int, is_wide: bool = False) -> Interval:
        """From three planes of the wide or the narrow array: low, high and `is_bounded`."""
        width, planes = "wide" if is_wide else "narrow", range(3 * position, 3 * position + 3)
        return Interval(*(Number(self, self.tape("load", x, width), is_wide) for x in planes))

    def kernel(self, rule: Callable[..., Any], operands: Sequence[Interval]) -> Kernel:
        """`rule` gives an interval or a list of numbers."""
        # What the rule works out from constants alone is then a number of the machine too.
        with gmpy2.context(precision=self.machine.precision, round=gmpy2.RoundUp):
            result = rule(*operands)
        for at, operand in enumerate(operands):
            if result is operand:
                return Kernel(None, 3, same_as=at)
        parts = [result.low, result.high, result.is_bounded] if type(result) is Interval else result
        numbers = [x if isinstance(x, Number) else self._exactly(x) for x in parts]
        if is_wide := any(each.is_wide for each in numbers):
            stores = [(self.widened(each), "wide") for each in numbers]
        else:
            stores = [(each.register, "narrow") for each in numbers]
        return Kernel(self.machine.assemble(*self.tape.listing(stores)), len(parts), is_wide)


def _above(size: Number, precision: int, least: Any) -> Number:
    """For `size` ≥ 0: the next multiple of the spacing that so many bits have from `least` on."""
    trace = size.trace
    shift = greater(trace("binade", size), least) * 2 ** (trace.machine.precision - precision)
    return size + shift - shift  # type: ignore[no-any-return]


@overrides(Rounding.above, Number)
def _next_up(rounding: Rounding, numbers: Number) -> Number:
    """Below 0 the shift is negative too, so that the sum stays in its binade."""
    trace, spare = numbers.trace, numbers.trace.machine.precision - rounding.precision
    limits = np.finfo(trace.machine.dtype)
    least, most = (gmpy2.get_exp(x) for x in (rounding.smallest_normal, rounding.largest))
    if spare < 2 or most + spare >= limits.maxexp or least - rounding.precision <= limits.minexp:
        raise Unsupported("a format whose midpoints the machine's numbers cannot hold")
    size = greater(trace("binade", numbers), rounding.smallest_normal) * 2**spare
    shift = where(numbers < 0, -size, size)
    return numbers + shift - shift  # type: ignore[no-any-return]


@overrides(Rounding.has, Number)
def _has(rounding: Rounding, numbers: Number) -> Any:
    size = abs(numbers)
    is_on_grid = _above(size, rounding.precision, rounding.smallest_normal) == size
    return is_on_grid & (size <= rounding.largest)


def _is_integer(numbers: Number) -> Any:
    size, shift = abs(numbers), 2 ** (numbers.trace.machine.precision - 1)
    return (size + shift - shift == size) | (size >= shift)


@overrides(image, Number)
def _image(function: Callable[..., Any], *arguments: Interval) -> Interval:
    return range_of(function.__name__, *arguments)


def range_of(name: str, *arguments: Interval) -> Interval:
    """As the function of that name in `Outward`."""
    trace = next(each.low.trace for each in arguments if isinstance(each.low, Number))
    x, *others = (
        Interval(-trace.above(_minus(each.low)), trace.above(each.high), each.is_bounded)
        for each in arguments
    )
    if name == "power":
        result = _power(x, *others)
    elif name == "sqrt":
        low = where(x.low > 0, -(-x.low / trace("sqrt", x.low)), ZERO)
        result = Interval(low, trace("sqrt", x.high), x.low >= 0)
    elif name in ("sin", "cos"):
        result = wave(name, x, _library)
    elif name in LIBRARY:
        first, last = (x.high, x.low) if name == "erfc" else (x.low, x.high)
        result = Interval(_library(name, first).low, _library(name, last).high)
    else:
        raise Unsupported(f"{name} of a tensor")
    is_finite = (abs(result.low) < gmpy2.inf()) & (abs(result.high) < gmpy2.inf())
    is_bounded = reduce(operator.and_, (each.is_bounded for each in arguments), is_finite)
    return result.undecided_unless(is_bounded)


def _library(name: str, x: Number, *others: Number) -> Interval:
    """Around the C library's result. Only three of its functions give a 0 that is not exact."""
    value, machine = x.trace(name, x, *others), x.trace.machine
    error = abs(value) * mpfr(machine.kind.trusted)
    if name not in ("exp", "erfc", "pow"):
        return Interval(value, value).widened(error)
    error = error + where(x == 0, ZERO, 16 * machine.tiniest)
    is_negative = (x < 0) & ~_is_integer(others[0] / 2) if others else np.False_
    return Interval(value, value).widened(error).with_signs(~is_negative, is_negative)


def _power(base: Interval, exponent: Interval) -> Interval:
    """It is monotone in each argument, except that an even power turns at zero."""
    corners = [
        _library("pow", x, y) for x in (base.low, base.high) for y in (exponent.low, exponent.high)
    ]
    ends = reduce(Interval.hull, corners)
    turns = (base.low < 0) & (base.high > 0) & (exponent.low > 0)
    is_whole = (exponent.low == exponent.high) & _is_integer(exponent.low)
    is_defined = ((base.low >= 0) | is_whole) & ((base.least() > 0) | (exponent.low >= 0))
    return Interval(where(turns, lesser(ends.low, ZERO), ends.low), ends.high, is_defined)


# A kernel is given its operands with their rows laid out, and with the result of `rescalings` in
# place of the values that they are counted from.
overrides(Interval.rearranged, Number)(lambda value, move=None: value)
overrides(row_rules.rescalings, Number)(lambda counts, axes: counts.high)
overrides(row_rules.column, Number)(lambda values: values)
overrides(row_rules.row_sums, Number)(lambda matrix: matrix.trace("row_sum", matrix))
overrides(row_rules.row_counts, Number)(row_rules.row_sums)
overrides(row_rules.row_all, Number)(lambda tests: row_rules.row_sums(~tests) == 0)
overrides(row_rules.row_greatest, Number)(lambda matrix: matrix.trace("row_greatest", matrix))
overrides(row_rules.roots, Number)(lambda numbers: numbers.trace("sqrt", numbers))
overrides(row_rules.raised, Number)(lambda base, counts: counts.trace("raised", base, counts))


@overrides(row_rules.terms_of, Number)
def _terms_of(factors: Sequence[Interval], axes: Any, start: Interval | None) -> row_rules.Terms:
    def added_up(terms: Interval) -> list[Any]:
        """Each condition is counted where it does not hold."""
        is_integer = (terms.low == terms.high) & _is_integer(terms.low)
        size = terms.magnitude()
        tests = (size == 0, terms.is_bounded, is_integer, terms.low >= 0, terms.high <= 0)
        return [-terms.low, terms.high, size, *(~each for each in tests)]

    sums = list(map(row_rules.row_sums, added_up(multiply(factors))))
    if start is not None:
        sums = list(map(operator.add, sums, added_up(start)))
    less_low, high, size, nonzero, *exceptions = sums
    is_bounded, *others = (each < ONE for each in exceptions)
    return row_rules.Terms(Interval(-less_low, high, is_bounded), size, nonzero, *others)
