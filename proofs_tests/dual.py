"""Dual numbers over the exact arithmetic: each carries its derivative in one direction."""

from dataclasses import dataclass
from typing import Any

from truestep.spec.arithmetic.evaluation import ScalarArithmetic
from truestep.spec.arithmetic.exact import Exact, ends

EXACT = Exact(320)
ZERO, ONE, TWO = map(EXACT.number, (0, 1, 2))
negate, add, multiply, divide = EXACT.negate, EXACT.add, EXACT.multiply, EXACT.divide


@dataclass(frozen=True)
class Dual:
    value: Any
    slope: Any = ZERO


def _bell(x):
    height = divide(TWO, EXACT.sqrt(EXACT.function("pi")))
    return multiply(height, EXACT.function("exp", negate(multiply(x, x))))


# From the argument x and the result y.
DERIVATIVES = {
    "exp": lambda x, y: y,
    "log": lambda x, y: divide(ONE, x),
    "log1p": lambda x, y: divide(ONE, add(ONE, x)),
    "tanh": lambda x, y: add(ONE, negate(multiply(y, y))),
    "erf": lambda x, y: _bell(x),
    "erfc": lambda x, y: negate(_bell(x)),
    "cos": lambda x, y: EXACT.function("cos", add(x, divide(EXACT.function("pi"), TWO))),
    "sin": lambda x, y: EXACT.function("cos", x),
}


class Duals(ScalarArithmetic):
    """It refuses a kink, where there is no derivative to compare with."""

    def number(self, value):
        return value if isinstance(value, Dual) else Dual(EXACT.number(value))

    def negate(self, a):
        return Dual(negate(a.value), negate(a.slope))

    def add(self, a, b):
        return Dual(add(a.value, b.value), add(a.slope, b.slope))

    def multiply(self, a, b):
        slope = add(multiply(a.slope, b.value), multiply(a.value, b.slope))
        return Dual(multiply(a.value, b.value), slope)

    def divide(self, a, b):
        quotient = divide(a.value, b.value)
        return Dual(quotient, divide(add(a.slope, negate(multiply(quotient, b.slope))), b.value))

    def power(self, a, b):
        b = self.number(b)
        value = EXACT.power(a.value, b.value)
        lower = EXACT.power(a.value, add(b.value, -ONE))
        slope = multiply(a.slope, multiply(b.value, lower))
        if b.slope != 0:
            slope = add(slope, multiply(b.slope, multiply(value, EXACT.function("log", a.value))))
        return Dual(value, slope)

    def sqrt(self, a):
        root = EXACT.sqrt(a.value)
        return Dual(root, divide(a.slope, multiply(TWO, root)))

    def function(self, name, *arguments):
        value = EXACT.function(name, *(each.value for each in arguments))
        if not arguments:
            return Dual(value)
        (a,) = arguments
        return Dual(value, multiply(a.slope, DERIVATIVES[name](a.value, value)))

    def quantized(self, a, grid, direction):
        assert grid is None, "a cast passes the cotangent on, which is not its derivative"
        return Dual(EXACT.quantized(a.value, grid, direction))

    def maximum(self, a, b):
        return a if a is b else self.by_sign(self.add(a, self.negate(b)), b, None, a)

    def by_sign(self, test, negative, zero, positive):
        low, high = ends(test.value)
        assert low > 0 or high < 0, "a kink"
        return positive if low > 0 else negative
