"""The walk over an expression, for arithmetics that work on one number at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from truestep.spec.arithmetic.expression import Expression

Objects = NDArray[np.object_]


def each_element(function: Callable[..., Any], *arrays: Any) -> Objects:
    """`function` over broadcast elements, as an object array of any rank."""
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), dtype=object)


def objects(values: Any) -> Objects:
    """An array or nested list as an object array, with no number rounded on the way."""
    if isinstance(values, np.ndarray | np.generic) and values.dtype.itemsize < 4:
        with np.errstate(invalid="ignore"):  # a signalling NaN
            return np.asarray(values, dtype=np.float64).astype(object)
    return np.asarray(values, dtype=object)


class Arithmetic(Protocol):
    def evaluate(self, outputs: Sequence[Expression], inputs: Mapping[str, Any]) -> list[Objects]:
        """The value of each output, with `inputs` bound to the variables of those names."""


class ScalarArithmetic(ABC):
    """Gives each primitive its meaning on single numbers; `evaluate` does the rest."""

    def evaluate(self, outputs: Sequence[Expression], inputs: Mapping[str, Any]) -> list[Objects]:
        known: dict[Expression, Objects] = {}

        def value(node: Expression) -> Objects:
            if node not in known:
                known[node] = self._apply(node, value, inputs)
            return known[node]

        with np.errstate(all="ignore"):  # NumPy would report the flags that MPFR leaves set
            return [value(each) for each in outputs]

    def _apply(
        self, node: Expression, value: Callable[[Expression], Objects], inputs: Mapping[str, Any]
    ) -> Objects:
        arguments = map(value, node.arguments)
        match node.primitive:
            case "variable":
                return each_element(self.number, objects(inputs[node.attribute]))
            case "constant":
                return np.asarray(self.number(node.attribute), dtype=object)
            case "any_of" | "between" | "saved":
                return next(arguments)
            case "reshape":
                return next(arguments).reshape(node.shape)
            case "broadcast":
                return np.broadcast_to(next(arguments), node.shape)
            case "total":
                return self._sum(next(arguments), node)
            case "dot":
                return self._sum(each_element(self.multiply, *arguments), node)
            case "integer_power":
                return each_element(lambda base: self.power(base, node.attribute), *arguments)
        return each_element(getattr(self, node.primitive), *arguments)

    def _sum(self, terms: Objects, node: Expression) -> Objects:
        """Adds in index order, which matters only to an arithmetic that rounds."""
        axes = node.attribute
        last = np.moveaxis(terms, axes, range(-len(axes), 0))
        sums = np.empty(last.shape[: last.ndim - len(axes)], dtype=object)
        for index in np.ndindex(sums.shape):
            row = last[(*index, ...)].ravel()
            sums[index] = reduce(self.add, row) if row.size else self.number(0)
        return sums.reshape(node.shape)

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
    def log(self, value: Any) -> Any: ...

    @abstractmethod
    def maximum(self, left: Any, right: Any) -> Any: ...

    @abstractmethod
    def by_sign(self, test: Any, negative: Any, zero: Any, positive: Any) -> Any: ...
