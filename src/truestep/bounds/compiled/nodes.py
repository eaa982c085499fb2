"""Numbers and conditions that record what is done to them, for the error rules to run on.

A `Real` stands for the exact result of its operations on each element of a tensor. Machine code
later encloses it between two doubles, so that a `Test` of it is true, false, or too near to tell.
Each node knows a range that holds all of its elements, which settles much in advance.
"""

import math
import operator
from collections.abc import Callable, Hashable, Sequence
from itertools import count
from typing import Any

import gmpy2
import numpy as np
from gmpy2 import mpfr

from truestep.bounds.compiled.upper import double_above, exact_product, negated
from truestep.bounds.interval import ZERO, Interval, greater_multiple, has_width, point
from truestep.bounds.overriding import Lazy, overrides
from truestep.core.shapes import Shape

_serials = count()


class Node(Lazy):
    """The `data` of a leaf is its arrays, or the names that they will be given under."""

    __slots__ = (
        "arguments",
        "ceiling",
        "data",
        "floor",
        "is_uniform",
        "operation",
        "serial",
        "shape",
    )

    def __init__(
        self,
        operation: str,
        arguments: Sequence["Node"],
        span: tuple[float, float],
        data: Any = None,
        shape: Shape = (),
    ) -> None:
        self.operation, self.arguments, self.data = operation, arguments, data
        self.floor, self.ceiling = span
        self.shape = shape_of(arguments, shape)
        # Whether it is the same for every element.
        self.is_uniform: bool = operation in ("constant", "parameter") or (
            bool(arguments) and all(each.is_uniform for each in arguments)
        )
        self.serial = next(_serials)

    __hash__ = object.__hash__

    def __bool__(self) -> bool:
        raise TypeError("an error rule may not branch on a tensor's value")

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        return _UFUNCS[ufunc](*operands) if method == "__call__" and not options else NotImplemented

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        if function is np.count_nonzero and not options:  # only ever asked to skip needless work
            return int(self.ceiling > 0)
        return where(*arguments) if function is np.where else NotImplemented


def shape_of(nodes: Sequence[Node], shape: Shape = ()) -> Shape:
    shapes = {shape, *(each.shape for each in nodes)} - {()}
    return np.broadcast_shapes(*shapes) if len(shapes) > 1 else next(iter(shapes), ())


def with_shape(node: Node, shape: Shape) -> Any:
    """The same elements, broadcast."""
    if node.shape == shape:
        return node
    return type(node)(node.operation, node.arguments, (node.floor, node.ceiling), node.data, shape)


class Test(Node):
    """Its range is from 0 for false to 1 for true."""

    __slots__ = ()
    __test__ = False  # for pytest

    def __and__(self, other: Any) -> "Test":
        return both(self, other)

    __rand__ = __and__

    def __invert__(self) -> "Test":
        if self.operation == "not":
            return self.arguments[0]  # type: ignore[return-value]
        return _test("not", [self], 1 - self.ceiling, 1 - self.floor)

    def __or__(self, other: Any) -> "Test":
        return ~both(~self, ~condition(other))

    __ror__ = __or__


def condition(value: Any, shape: Shape = ()) -> Test:
    if isinstance(value, Test):
        return value
    if np.ndim(value):
        flags = np.asarray(value, bool)
        return Test("flags", (), (0, 1), (flags, ~flags), flags.shape)
    return Test("settled", (), (bool(value), bool(value)), shape=shape)


def unknown() -> Test:
    """A test that is not worked out, so that both of its outcomes are allowed for."""
    return Test("settled", (), (0, 1))


def _test(operation: str, arguments: Sequence[Node], floor: float, ceiling: float) -> Test:
    if floor == ceiling:
        return condition(floor, shape_of(arguments))
    return Test(operation, arguments, (0, 1))


def both(left: Any, right: Any) -> Test:
    a, b = condition(left), condition(right)
    for x, y in ((a, b), (b, a)):
        if y.floor or x is y:
            return with_shape(x, shape_of((x, y)))  # type: ignore[no-any-return]
    return _test("and", [a, b], min(a.floor, b.floor), min(a.ceiling, b.ceiling))


def less(left: Any, right: Any) -> Test:
    a, b = real(left), real(right)
    return _test("less", [a, b], a.ceiling < b.floor, a.floor < b.ceiling and a is not b)


def equal(left: Any, right: Any) -> Test:
    return ~less(left, right) & ~less(right, left)


class Real(Node):
    __slots__ = ()
    __hash__ = object.__hash__

    def __neg__(self) -> "Real":
        if self.operation == "constant":
            return constant(negated(self.data), self.shape)
        if self.operation == "negate":
            return self.arguments[0]  # type: ignore[return-value]
        return Real("negate", [self], (-self.ceiling, -self.floor))

    def __abs__(self) -> Any:
        if self.floor >= 0 or self.ceiling <= 0:
            return self if self.floor >= 0 else -self
        return Real("greater", [self, -self], (0.0, max(-self.floor, self.ceiling)))

    def __add__(self, other: Any) -> Any:
        return add(self, other)

    def __sub__(self, other: Any) -> Any:
        return add(self, -real(other))

    def __rsub__(self, other: Any) -> Any:
        return add(other, -self)

    def __mul__(self, other: Any) -> Any:
        return multiply(self, other)

    def __truediv__(self, other: Any) -> Any:
        return multiply(self, reciprocal(other))

    def __rtruediv__(self, other: Any) -> Any:
        return multiply(other, reciprocal(self))

    __radd__, __rmul__ = __add__, __mul__

    def __lt__(self, other: Any) -> Test:
        return less(self, other)

    def __gt__(self, other: Any) -> Test:
        return less(other, self)

    def __le__(self, other: Any) -> Test:
        return ~less(other, self)

    def __ge__(self, other: Any) -> Test:
        return ~less(self, other)

    def __eq__(self, other: Any) -> Test:  # type: ignore[override]
        return equal(self, other)


def constant(number: Any, shape: Shape = ()) -> Real:
    if gmpy2.is_nan(number):  # of a coefficient that has no bound
        return Real("anything", (), (-math.inf, math.inf), shape=shape)
    span = -double_above(negated(number)), double_above(number)
    return Real("constant", (), span, number, shape)


def parameter(name: Hashable, span: tuple[float, float]) -> Real:
    """A constant within `span`, whose value each run is given under this name."""
    return Real("parameter", (), span, name)


@overrides(has_width, Node)
def _has_width(value: Interval) -> bool:
    """The two ends of a coefficient are one parameter if they are equal."""
    return getattr(value.low, "operation", None) == "parameter" and not value.is_point


def real(value: Any) -> Real:
    if isinstance(value, Real):
        return value
    number = value[()] if isinstance(value, np.ndarray) else value
    if isinstance(number, gmpy2.mpq):
        ends = point(number)
        return between(ends.low, ends.high)
    return constant(number if type(number) is mpfr else mpfr(number, 128))


def between(low: Any, high: Any) -> Real:
    """Some number from `low` to `high`, of which no more is known."""
    a, b = real(low), real(high)
    if a.operation == b.operation == "constant" and a.data == b.data:
        return with_shape(a, shape_of((a, b)))  # type: ignore[no-any-return]
    return Real("between", [a, b], (a.floor, b.ceiling))


def _is(node: Node, number: float) -> bool:
    return bool(node.floor == node.ceiling == number)


def _zero(shape: Shape) -> Any:
    return constant(ZERO, shape) if shape else ZERO


def _sum_above(x: float, y: float) -> float:
    total = x + y
    return math.inf if total != total else total and math.nextafter(total, math.inf)


def _product_above(x: float, y: float) -> float:
    if not (x and y):
        return 0.0
    product = math.nextafter(x * y, math.inf)
    return product if (x > 0) == (y > 0) else min(product, 0.0)


def add(left: Any, right: Any) -> Any:
    a, b = real(left), real(right)
    for x, y in ((a, b), (b, a)):
        if _is(y, 0):
            return with_shape(x, shape_of((x, y)))
    return Real("add", [a, b], (-_sum_above(-a.floor, -b.floor), _sum_above(a.ceiling, b.ceiling)))


def multiply(left: Any, right: Any) -> Any:
    a, b = real(left), real(right)
    for x, y in ((a, b), (b, a)):
        if _is(y, 0):
            return _zero(shape_of((x, y)))
        if _is(y, 1):
            return with_shape(x, shape_of((x, y)))
    a, b = (b, a) if a.operation == "constant" or a.is_uniform > b.is_uniform else (a, b)
    if b.is_uniform and (folded := _with_one_constant(a, b)) is not None:
        return folded
    corners = [(x, y) for x in (a.floor, a.ceiling) for y in (b.floor, b.ceiling)]
    floor = -max(_product_above(-x, y) for x, y in corners)
    span = floor, max(_product_above(x, y) for x, y in corners)
    return Real("multiply", [a, b], span)


def _with_one_constant(x: Real, factor: Real) -> Any:
    """x·factor with its constants multiplied together now, if x has one."""
    if x.operation == "negate":
        positive = _with_one_constant(-x, factor)
        return None if positive is None else -positive
    *others, last = x.arguments if x.operation == "multiply" else [x]
    if (
        others
        and last.is_uniform
        and not (x.is_uniform or last.operation == factor.operation == "constant")
    ):
        return multiply(others[0], multiply(last, factor))
    if (
        not last.operation == factor.operation == "constant"
        or (both := exact_product(last.data, factor.data)) is None
    ):
        return None
    joined = constant(both, shape_of((x, factor)))
    return multiply(others[0], joined) if others else joined


def reciprocal(value: Any) -> Real:
    """That of 0 is +∞ in a number that is never negative."""
    x = real(value)
    if x.floor < 0 and x.ceiling < 0:
        return -reciprocal(-x)
    if x.floor < 0:
        return Real("reciprocal", [x], (-math.inf, math.inf))
    floor = max(math.nextafter(1 / max(x.ceiling, 2.0**-1000), 0), 0.0)
    ceiling = math.nextafter(1 / x.floor, math.inf) if x.floor else math.inf
    return Real("reciprocal", [x], (floor, ceiling))


def square_root(value: Any) -> Real:
    """0 for a negative number."""
    x = real(greater(value, ZERO))
    low, high = math.sqrt(x.floor), math.sqrt(x.ceiling)
    return Real("root", [x], (math.nextafter(low, 0), math.nextafter(high, math.inf)))


def greater(left: Any, right: Any) -> Any:
    a, b = real(left), real(right)
    for x, y in ((a, b), (b, a)):
        if x.floor >= y.ceiling or x is y:
            return with_shape(x, shape_of((x, y)))
    return Real("greater", [a, b], (max(a.floor, b.floor), max(a.ceiling, b.ceiling)))


@overrides(greater_multiple, Node)
def _greater_multiple(numbers: Any, is_not_positive: Any, least: Any, most: Any) -> Any:
    """It needs no test, and so has no doubt near 0."""
    x, c, d = real(numbers), real(least), real(most)
    if x.floor >= 0 or x.ceiling <= 0:
        return multiply(x, d if x.floor >= 0 else c)
    if c.floor < 0:
        return greater(multiply(x, c), multiply(x, d))
    if x.operation == "greater_multiple" and (c.is_uniform or x.arguments[1].is_uniform):
        inner, inner_least, inner_most = x.arguments
        return with_shape(
            _greater_multiple(inner, None, c * inner_least, d * inner_most), shape_of((x, c, d))
        )
    span = -_product_above(-x.floor, c.ceiling), _product_above(x.ceiling, d.ceiling)
    return Real("greater_multiple", [x, c, d], span)


@overrides(Interval.with_signs, Node)
def _with_signs(value: Interval, never_negative: Any, never_positive: Any) -> Interval:
    low = where(never_negative, greater(value.low, ZERO), value.low)
    return Interval(
        low, where(never_positive, lesser(value.high, ZERO), value.high), value.is_bounded
    )


def lesser(left: Any, right: Any) -> Any:
    return -greater(-real(left), -real(right))


def where(test: Any, when_true: Any, when_false: Any) -> Any:
    chooser = condition(test)
    if any(isinstance(x, Test | bool | np.bool_) for x in (when_true, when_false)):
        a, b = condition(when_true), condition(when_false)
        if a is b:
            return with_shape(a, shape_of((chooser, a)))
        return (a & b) | (chooser & a) | (~chooser & b)
    x, y = real(when_true), real(when_false)
    shape = shape_of((chooser, x, y))
    if _is(x, 0) and _is(y, 0):
        return _zero(shape)
    for taken, is_taken in ((x, chooser.floor or x is y), (y, not chooser.ceiling)):
        if is_taken:
            return with_shape(taken, shape)
    return Real("where", [chooser, x, y], (min(x.floor, y.floor), max(x.ceiling, y.ceiling)))


def _lifted(function: Callable[..., Any], lift: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda *operands: function(*map(lift, operands))


# NumPy hands these over when one of its own numbers or arrays is on the left.
_UFUNCS: dict[Any, Callable[..., Any]] = {
    np.maximum: greater,
    np.minimum: lesser,
    np.bitwise_and: both,
    np.invert: operator.invert,
    np.bitwise_or: _lifted(operator.or_, condition),
    **{
        ufunc: _lifted(function, real)
        for ufunc, function in {
            np.add: add,
            np.subtract: operator.sub,
            np.multiply: multiply,
            np.divide: operator.truediv,
            np.less: operator.lt,
            np.less_equal: operator.le,
            np.greater: operator.gt,
            np.greater_equal: operator.ge,
            np.equal: equal,
        }.items()
    },
}
