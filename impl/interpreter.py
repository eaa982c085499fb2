"""Runs a traced update on whole arrays, one instruction at a time, in any format.

Its stochastic rounding has the random bits and the choices of `cpu.updates`.
"""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import gmpy2
import numpy as np

from truestep.core.formats import FLOAT16, Format
from truestep.impl.holding import OBJECT, computing_in, converted, each, unlocked
from truestep.impl.numbers import Array
from truestep.impl.tracing import INCREMENT, LEAVES, RANDOM_BITS, ROUNDS, Program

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
            return _random_neighbours(values[0], self._formats[0], key)
        if operation == "excess":
            left, right = values
            return np.where(left == np.inf, left, np.where(left < right, self._zero, left - right))
        if operation == "by_sign":
            picked = value = values[0]
            for test, choice in zip((np.less, np.equal, np.greater), values[1:], strict=True):
                picked = np.where(test(value, self._zero), choice, picked)
            return picked
        return _OPERATIONS[operation](*values)


def _needed(program: Program) -> list[int]:
    """The instructions that a store depends on, in order."""
    needed = {position for _, position in program.stores}
    for position, (operation, arguments) in reversed(list(enumerate(program.instructions))):
        if position in needed and operation not in LEAVES:
            needed.update(arguments)
    return sorted(needed)


@dataclass
class _Update:
    kernel: Any  # a `Kernel`, or a subclass's own kind
    coefficients: Any
    key: int = 0


class Batch:
    """As `optim.engines` describes. It writes nothing until it has read everything."""

    def __init__(self) -> None:
        self._calls: list[_Update] = []
        self._tensors: list[tuple[_Update, Array, Sequence[Array], int]] = []
        self._gradients: Sequence[Array] = ()

    def add_call(self, kernel: Kernel, coefficients: list[Any]) -> int:
        self._calls.append(_Update(kernel, kernel.read(coefficients)))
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


def _random_neighbours(values: Array, format: Format, key: int) -> Array:
    """Of a vector, in its own dtype. Above the largest number, the next is left to overflow."""
    uniform = _uniform(key, len(values))
    if values.dtype == OBJECT:
        return each(lambda x, draw: _neighbour(x, draw, format), values, uniform)
    wide = values.astype(np.float64) if values.dtype == np.float32 else values
    binade = np.frexp(wide)[1] - 1
    last_place = np.clip(binade, format.min_exponent, format.max_exponent) - format.fraction_bits
    spacing = np.ldexp(1.0, last_place).astype(wide.dtype)
    units = np.abs(wide) / spacing
    whole = np.floor(units)
    is_up = units - whole >= (1 - uniform).astype(wide.dtype)
    if format == FLOAT16:  # the compiled kernels read a subnormal's draw from the other end
        is_up = np.where(
            binade < format.min_exponent, uniform.astype(wide.dtype) < units - whole, is_up
        )
    size = np.where(is_up, whole + 1, whole) * spacing
    return np.asarray(np.copysign(size, wide), values.dtype)


def _neighbour(value: Any, draw: float, format: Format) -> Any:
    if not gmpy2.is_regular(value):
        return value
    binade = gmpy2.get_exp(value) - 1
    spacing = gmpy2.exp2(max(binade, format.min_exponent) - format.fraction_bits)
    whole, part = gmpy2.modf(abs(value) / spacing)
    return gmpy2.copy_sign((whole + int(part >= 1 - draw)) * spacing, value)


def _uniform(key: int, count: int) -> Array:
    states = _mix(np.array([key], np.uint64)) + np.arange(count, dtype=np.uint64) * INCREMENT
    return np.asarray((_mix(states) >> 64 - RANDOM_BITS) / 2**RANDOM_BITS)


def _mix(words: Array) -> Array:
    for shift, factor in ROUNDS:
        words = (words ^ words >> shift) * factor
    return np.asarray(words ^ words >> 31)
