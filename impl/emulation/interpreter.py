"""Runs a traced update on whole arrays, one instruction at a time, in any format."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import gmpy2
import numpy as np

from truestep.core.formats import Format
from truestep.impl.emulation.holding import OBJECT, computing_in, converted, each, unlocked
from truestep.impl.emulation.stochastic import random_neighbours
from truestep.impl.numbers.dtypes import Array
from truestep.impl.tracing import Program

_LEAVES = ("load", "coefficient")
_OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "negate": np.negative,
    "sqrt": lambda x: each(gmpy2.sqrt, x) if x.dtype == OBJECT else np.sqrt(x),
    "maximum": lambda x, y: np.where((x > y) | (x != x), x, y),
}


class Kernel:
    """`program` for operands in `formats`, with each operation rounded to `arithmetic`."""

    def __init__(self, program: Program, formats: Sequence[Format], arithmetic: Format) -> None:
        self._program, self._formats, self._arithmetic = program, formats, arithmetic
        self._needed = _needed(program)
        self._zero = converted(np.zeros(1), arithmetic)

    def read(self, coefficients: Sequence[Any]) -> Array:
        """A row for each coefficient, which broadcasts."""
        are_floats = all(type(x) is float for x in coefficients)
        column = np.array(coefficients, np.float64 if are_floats else object)[:, None]
        return converted(column, self._arithmetic)

    def run(self, operands: Sequence[Array], coefficients: Array, key: int) -> dict[int, Array]:
        """The new elements of each operand that the program stores, in C order."""
        values: dict[int, Array] = {}
        with np.errstate(all="ignore"), computing_in(self._arithmetic):
            for position in self._needed:
                operation, arguments = self._program.instructions[position]
                if operation == "coefficient":
                    values[position] = coefficients[arguments[0]]
                elif operation == "load":
                    values[position] = converted(operands[arguments[0]].ravel(), self._arithmetic)
                else:
                    values[position] = self._compute(operation, key, *map(values.get, arguments))
        return {x: converted(values[at], self._formats[x]) for x, at in self._program.stores}

    def _compute(self, operation: str, key: int, *values: Any) -> Any:
        if operation == "nearest":
            return converted(converted(values[0], self._formats[0]), self._arithmetic)
        if operation == "random_neighbour":
            return random_neighbours(values[0], self._formats[0], key)
        if operation == "excess":
            left, right = values
            return np.where(left == np.inf, left, np.where(left < right, self._zero, left - right))
        return _OPERATIONS[operation](*values)


def _needed(program: Program) -> list[int]:
    """The instructions that a store depends on, in order."""
    needed = {position for _, position in program.stores}
    for position, (operation, arguments) in reversed(list(enumerate(program.instructions))):
        if position in needed and operation not in _LEAVES:
            needed.update(arguments)
    return sorted(needed)


@dataclass
class _Call:
    kernel: Kernel
    coefficients: Array
    key: int = 0


class Batch:
    """As `optim.engines` describes. It writes nothing until it has read everything."""

    def __init__(self) -> None:
        self._calls: list[_Call] = []
        self._tensors: list[tuple[_Call, Array, Sequence[Array], int]] = []
        self._gradients: Sequence[Array] = ()

    def add_call(self, kernel: Kernel, coefficients: list[Any]) -> int:
        self._calls.append(_Call(kernel, kernel.read(coefficients)))
        return len(self._calls) - 1

    def add(self, call: int, param: Array, buffers: Sequence[Array], index: int) -> None:
        self._tensors.append((self._calls[call], param, buffers, index))

    def seal(self) -> None:
        """There is nothing to lay out."""

    def set_coefficients(self, call: int, coefficients: list[Any]) -> None:
        self._calls[call].coefficients = self._calls[call].kernel.read(coefficients)

    def set_key(self, call: int, key: int) -> None:
        self._calls[call].key = key

    def set_gradients(self, gradients: Sequence[Array]) -> None:
        self._gradients = gradients

    def gradients_inside(self, edges: "array[int]") -> list[int]:
        return []  # no overlap can do harm

    def run(self) -> None:
        writes: list[list[tuple[Array, Array]]] = []
        try:
            self._finish(writes)
        except KeyboardInterrupt:  # as with a compiled kernel, it arrives after a whole step
            self._finish(writes)
            raise
        finally:
            self._gradients = ()

    def _finish(self, writes: list[list[tuple[Array, Array]]]) -> None:
        for at in range(len(writes), len(self._tensors)):
            call, param, buffers, index = self._tensors[at]
            operands = [unlocked(param), self._gradients[at], *buffers]
            results = call.kernel.run(operands, call.coefficients, call.key + index)
            writes.append([(operands[x], values) for x, values in results.items()])
        with np.errstate(all="ignore"):
            for target, values in (pair for pairs in writes for pair in pairs):
                target[...] = values.reshape(target.shape)
