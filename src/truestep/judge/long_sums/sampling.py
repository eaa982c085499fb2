"""Finds the long sum in a traced output, and reads the terms of some of its elements."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from truestep.judge.arrays import Array, floats
from truestep.spec.arithmetic.arrays import taken
from truestep.spec.arithmetic.expression import Expression

FEWEST_TERMS = 64
FEWEST_SUMS = 32
_MOST_SUMS = 256
_MOST_TERMS = 2**22  # in one sample

_MOVES = ("variable", "reshape", "broadcast", "take")
_FACTORS = {"total": 1, "dot": 2}  # of a term; a further argument is one more term


@dataclass(frozen=True)
class LongSum:
    """Each element of `output` is an element of `node`, over `divisor`."""

    output: Expression
    node: Expression
    divisor: float

    @property
    def length(self) -> int:
        return math.prod(self.node.arguments[0].shape[axis] for axis in self.node.attribute)

    @property
    def sample_size(self) -> int:
        return min(math.prod(self.output.shape), _MOST_SUMS, _MOST_TERMS // self.length)


@dataclass(frozen=True)
class Sample:
    """One row for each sum, in float64, before any division."""

    factors: list[Array]  # one or two matrices, whose product holds the terms
    start: Array
    got: Array
    stored: Array  # Σ|v| over the values that some admitted form rounds outside the accumulator
    is_mean: bool

    def only(self, rows: Array) -> "Sample":
        factors = [each[rows] for each in self.factors]
        start, got, stored = self.start[rows], self.got[rows], self.stored[rows]
        return replace(self, factors=factors, start=start, got=got, stored=stored)


def find_long_sum(output: Expression) -> LongSum | None:
    """None unless the first form is a sum of inputs or of their products, with enough of both."""
    node, divisor = output, 1.0
    while node.primitive in ("reshape", "any_of") or _is_scaled(node):
        divisor *= float(node.arguments[1].attribute) if _is_scaled(node) else 1
        node = node.arguments[0]
    if node.primitive not in _FACTORS or not all(map(_is_moved, node.arguments)):
        return None
    found = LongSum(output, node, divisor)
    is_long = found.length >= FEWEST_TERMS and found.sample_size >= FEWEST_SUMS
    return found if is_long and _is_readable(output) else None


def draw_sample(found: LongSum, inputs: Mapping[str, Array], got: Array, floor: float) -> Sample:
    """The choice depends on the shapes alone. A stored value counts as at least `floor`."""
    at = np.sort(np.random.default_rng(0).choice(got.size, found.sample_size, replace=False))
    reader = _Reader(inputs, floor)
    factors, start = reader.operands(found.node, at)
    _, stored = reader.read(found.output, at)
    count = found.divisor
    return Sample(factors, start, floats(got.flat[at]) * count, stored * count, count != 1)


def _is_scaled(node: Expression) -> bool:
    return node.primitive == "divide" and node.arguments[1].primitive == "constant"


def _is_moved(node: Expression) -> bool:
    """Whether its elements are those of an input, or padding."""
    return node.primitive in _MOVES and all(map(_is_moved, node.arguments))


def _is_readable(node: Expression) -> bool:
    """Whether `_Reader.read` knows each of its forms."""
    if node.primitive == "dot" or _is_moved(node):
        return all(map(_is_moved, node.arguments))
    if _is_scaled(node) or node.primitive == "running_mean":
        return _is_readable(node.arguments[0])
    is_known = node.primitive in ("reshape", "any_of", "total", "add")
    is_known |= node.primitive == "take" and len(node.arguments) == 1
    return is_known and all(map(_is_readable, node.arguments))


def _rows(array: Array, node: Expression, at: Array) -> Array:
    """For each element `at` of a reduction, the elements of `array` that it reduces."""
    axes = node.attribute
    last = np.moveaxis(array, axes, range(-len(axes), 0))[None]
    return last[np.unravel_index(at, last.shape[: last.ndim - len(axes)])].reshape(len(at), -1)


class _Reader:
    """Evaluates single elements, so that the cost does not grow with the whole product."""

    def __init__(self, inputs: Mapping[str, Array], floor: float) -> None:
        self._inputs, self._floor = inputs, floor
        self._arrays: dict[Expression, Array] = {}

    def operands(self, node: Expression, at: Array) -> tuple[list[Array], Array]:
        count = _FACTORS[node.primitive]
        factors = [floats(_rows(self._moved(x), node, at)) for x in node.arguments[:count]]
        starts = (self.read(each, at)[0] for each in node.arguments[count:])
        return factors, sum(starts, np.zeros(len(at)))

    def read(self, node: Expression, at: Array) -> tuple[Array, Array]:
        """The values at these flat positions, and the sizes that were stored on the way."""
        if _is_moved(node):
            return floats(self._moved(node).flat[at]), np.zeros(len(at))
        first = node.arguments[0]
        match node.primitive:
            case "reshape" | "running_mean":
                return self.read(first, at)
            case "any_of":
                values, sizes = zip(*(self.read(each, at) for each in node.arguments), strict=True)
                return values[0], np.max(sizes, axis=0)
            case "take":
                positions = np.asarray(node.attribute).flat[at]
                value, size = self.read(first, np.maximum(positions, 0))
                return value * (positions >= 0), size * (positions >= 0)
            case "divide":  # perhaps by way of a rounded reciprocal
                value, size = np.array(self.read(first, at)) / float(node.arguments[1].attribute)
                size = size + abs(value)
            case "add":
                places = (_broadcast_from(x, node, at) for x in node.arguments)
                value, size = np.sum(list(map(self.read, node.arguments, places)), axis=0)
            case _:
                value, size = self._sum(node, at)
        return value, size + np.maximum(abs(value), self._floor)

    def _sum(self, node: Expression, at: Array) -> tuple[Array, Array]:
        if _is_moved(terms := node.arguments[0]):
            factors, start = self.operands(node, at)
            return math.prod(factors[1:], start=factors[0]).sum(1) + start, np.zeros(len(at))
        indices = np.broadcast_arrays(*np.indices(terms.shape, sparse=True))
        parts = np.ravel_multi_index([_rows(each, node, at) for each in indices], terms.shape)
        values, sizes = self.read(terms, np.ravel(parts))
        return values.reshape(len(at), -1).sum(1), sizes.reshape(len(at), -1).sum(1)

    def _moved(self, node: Expression) -> Array:
        if node not in self._arrays:
            sources = [self._moved(each) for each in node.arguments]
            match node.primitive:
                case "variable":
                    array = self._inputs[node.attribute]
                case "reshape":
                    array = sources[0].reshape(node.shape)
                case "broadcast":
                    array = np.broadcast_to(sources[0], node.shape)
                case _:
                    array = taken(sources, np.zeros(1, sources[0].dtype), node.attribute)
            self._arrays[node] = array
        return self._arrays[node]


def _broadcast_from(operand: Expression, node: Expression, at: Array) -> Array:
    """The position in `operand` of each element `at` of `node`."""
    indices = np.unravel_index(at, node.shape)[len(node.shape) - len(operand.shape) :]
    return np.broadcast_to(np.ravel_multi_index(indices, operand.shape, mode="clip"), at.shape)
