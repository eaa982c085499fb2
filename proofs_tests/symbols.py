"""An arithmetic of rational functions, in which an identity that holds does so for all values."""

from fractions import Fraction

import numpy as np
from sympy import QQ
from sympy.polys.fields import FracElement, field

from truestep.spec.arithmetic.evaluation import ScalarArithmetic


class Symbols(ScalarArithmetic):
    """Its numbers are quotients of polynomials in lowest terms, so equal ones compare as equal.

    A root, a maximum or a real power is a new unknown, the same one for the same arguments. What
    holds for any function in its place holds for it.
    """

    def __init__(self, count):
        self._field, *self._unused = field([f"s{each}" for each in range(count)], QQ)
        self._meanings, self._applied = {}, {}

    def fresh(self):
        return self._unused.pop()

    def array(self, *shape):
        unknowns = [self.fresh() for _ in range(np.prod(shape, dtype=int))]
        return np.array(unknowns, dtype=object).reshape(shape)

    def standing_for(self, value):
        """An option must be a number. This one is valid for any, and is evaluated as `value`."""
        number = Fraction(1 + len(self._meanings), 1009)
        self._meanings[number] = self.number(value)
        return number

    def number(self, value):
        if isinstance(value, FracElement):
            return value
        return self._meanings.get(value, self._field(QQ(*value.as_integer_ratio())))

    def negate(self, value):
        return -value

    def add(self, left, right):
        return left + right

    def multiply(self, left, right):
        return left * right

    def divide(self, left, right):
        return left / right

    def power(self, base, exponent):
        if isinstance(exponent, int):
            return base**exponent
        return self.function("power", self.number(base), exponent)

    def sqrt(self, value):
        return self.function("sqrt", value)

    def maximum(self, left, right):
        return self.function("maximum", left, right)

    def function(self, name, *arguments):
        if (name, *arguments) not in self._applied:
            self._applied[name, *arguments] = self.fresh()
        return self._applied[name, *arguments]

    def quantized(self, value, grid, direction):
        return self.function(f"{direction} to {grid}", value)

    def by_sign(self, test, negative, zero, positive):
        """An identity with a branch in it is proved only where the test is positive."""
        return positive
