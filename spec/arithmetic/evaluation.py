"""The walk over an expression, for arithmetics that work on one number at a time."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from truestep.core.formats import Format
from truestep.spec.arithmetic.arrays import Objects, each_element, objects
from truestep.spec.arithmetic.expression import PRIMITIVES, Expression


class Arithmetic(Protocol):
    def evaluate(self, outputs: Sequence[Expression], inputs: Mapping[str, Any]) -> list[Objects]:
        """The value of each output, with `inputs` bound to the variables of those names."""


class ScalarArithmetic(ABC):
    """The operations on single numbers, in which the table gives each primitive its meaning."""

    def evaluate(self, outputs: Sequence[Expression], inputs: Mapping[str, Any]) -> list[Objects]:
        known: dict[Expression, Objects] = {}

        def value(node: Expression) -> Objects:
            if node not in known:
                primitive = PRIMITIVES[node.primitive]
                arrays = [*map(value, node.arguments[: primitive.reads])]
                given = [inputs[node.attribute]] if node.primitive == "variable" else arrays
                known[node] = primitive.meaning(self, node, *given)
            return known[node]

        with np.errstate(all="ignore"):  # NumPy would report the flags that MPFR leaves set
            return [value(each) for each in outputs]

    def numbers(self, values: Any) -> Objects:
        """An array or nested list as numbers of this arithmetic."""
        with np.errstate(all="ignore"):
            return each_element(self.number, objects(values))

    def unsure_share(self) -> Any:
        """The share of one of several values whose spans overlap."""
        return self.number(math.nan)

    @abstractmethod
    def number(self, value: Any) -> Any:
        """A float, integer, rational or its text as a number of this arithmetic."""

    @abstractmethod
    def negate(self, value: Any) -> Any: ...

    @abstractmethod
    def add(self, left: Any, right: Any) -> Any: ...

    @abstractmethod
    def multiply(self, left: Any, right: Any) -> Any: ...

    @abstractmethod
    def divide(self, left: Any, right: Any) -> Any: ...

    @abstractmethod
    def power(self, base: Any, exponent: Any) -> Any: ...

    @abstractmethod
    def sqrt(self, value: Any) -> Any: ...

    @abstractmethod
    def function(self, name: str, *arguments: Any) -> Any:
        """One of `FUNCTIONS`, or "pi"."""

    @abstractmethod
    def maximum(self, left: Any, right: Any) -> Any: ...

    @abstractmethod
    def quantized(self, value: Any, grid: Format | None, direction: str) -> Any: ...

    @abstractmethod
    def by_sign(self, test: Any, negative: Any, zero: Any, positive: Any) -> Any: ...
