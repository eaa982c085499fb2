"""Sums and matrix products of nodes. NumPy rounds to nearest, so each comes with its own bound.

Each operand is first split in two. The coarse part has so few bits that its sums are exact in any
order, and the rest is small. So a sum of integers has no error, and float64 data can be judged.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from truestep.bounds.compiled.leaves import above, arrays_of, from_ends, leaf, settled, spread
from truestep.bounds.compiled.nodes import Node, Real, Test, constant, real
from truestep.bounds.compiled.programs import is_paired
from truestep.core.shapes import Shape, kept_shape

Axes = tuple[int, ...]

# For each term of a sum. It is twice the roundoff, which leaves room for the rounding of the bound.
_PER_TERM = 2.0**-52
_LEAST_SAFE = 2.0**-400  # no product of two numbers this large underflows, and nor does its error


def _split(values: Any, axes: Axes, bits: int) -> tuple[Any, Any]:
    """Multiples of one power of two for each row, `bits` wide at most; and exactly what is left."""
    top = np.frexp(np.abs(values).max(axis=axes, keepdims=True, initial=0))[1]
    unit = np.ldexp(1.0, np.maximum(top - bits, -1022))
    coarse = np.trunc(values / unit) * unit
    return coarse, values - coarse


def _signs(never_negative: bool, never_positive: bool) -> tuple[float, float]:
    return 0.0 if never_negative else -math.inf, 0.0 if never_positive else math.inf


def summed(terms: Real, axes: Axes) -> Any:
    """The axes keep a length of 1."""
    (terms,) = settled(terms)
    shape, count = kept_shape(terms.shape, axes), math.prod(terms.shape[x] for x in axes)
    if terms.operation == "constant":
        return constant(terms.data, shape) * count
    # Along the other axes it stays as short as it is held, since a factor may be broadcast far.
    held = arrays_of(terms)
    own = np.broadcast_shapes(*(each.shape for each in held))
    lengths = [terms.shape[at] if at in axes else length for at, length in enumerate(own)]
    parts = [np.broadcast_to(each, lengths) for each in held]
    sums = [_sum(parts[at::2], axes, count) for at in range(min(len(parts), 2))]
    if len(sums) == 1:
        sums.append((-sums[0][0], -sums[0][1], sums[0][2]))
    ends = [(head, above(tail, error)) for head, tail, error in sums]
    return from_ends(ends, shape, *_signs(terms.floor >= 0, terms.ceiling <= 0))


def _sum(parts: Sequence[Any], axes: Axes, count: int) -> tuple[Any, Any, Any]:
    """An exact head, a tail, and a bound on the tail's error."""
    coarse, rest = _split(parts[0], axes, 53 - count.bit_length())
    small = [rest, *parts[1:]]
    tail, size = (
        sum(f(each).sum(axis=axes, keepdims=True) for each in small) for f in (np.positive, np.abs)
    )
    additions = sum(np.count_nonzero(each, axis=axes, keepdims=True) for each in small) - 1
    error = np.where(additions > 0, np.maximum(size * _PER_TERM, math.ulp(0)) * additions, 0)
    return coarse.sum(axis=axes, keepdims=True), tail, error


def all_along(tests: Test, axes: Axes) -> Any:
    (tests,) = settled(tests)
    yes, no = spread(tests) if 0 in tests.shape else arrays_of(tests)
    parts = yes.all(axis=axes, keepdims=True), no.any(axis=axes, keepdims=True)
    return leaf(parts, kept_shape(tests.shape, axes))


def greatest_along(values: Real, axes: Axes) -> Any:
    parts = spread(values, 2)
    heads = (parts[0].max(axis=axes, keepdims=True), parts[1].min(axis=axes, keepdims=True))
    ends = [(head, 0.0) for head in heads]
    if len(parts) == 4:
        beyond = [above(above(parts[at], -heads[at]), parts[at + 2]) for at in range(2)]
        tails = (beyond[0].max(axis=axes, keepdims=True), beyond[1].min(axis=axes, keepdims=True))
        ends = list(zip(heads, tails, strict=True))
    return from_ends(ends, kept_shape(values.shape, axes), values.floor, values.ceiling)


class _Factor:
    """A batch of matrices, whose last axis is summed. An entry is within `radius` of `value`."""

    def __init__(self, node: Node, order: Sequence[int], lengths: Shape, matrix: Shape) -> None:
        parts = [
            np.broadcast_to(each, lengths).transpose(order).reshape(matrix)
            for each in arrays_of(node)
        ]
        self.value, self.tail, self.radius = parts[0], parts[2:3], None
        if len(parts) > 1:
            tails = above(*parts[2:]) if self.tail else None
            self.radius = above(above(parts[0], parts[1]), tails)
        self.size = self.value if node.floor >= 0 and len(parts) == 1 else np.abs(self.value)
        for each in self.tail:
            self.size = self.size + np.abs(each)

    def split(self, bits: int) -> tuple[Any, Any, Any]:
        """The coarse part, the rest, and the size of what the rest was made from."""
        coarse, rest = _split(self.value, (-1,), bits)
        return coarse, sum(self.tail, rest), sum(map(np.abs, self.tail), np.abs(rest))

    def is_coarse(self, bits: int) -> bool:
        first = self.value[:1, :8]
        return not (_split(first, (-1,), bits)[1].any() or self.split(bits)[2].any())

    def may_underflow(self) -> bool:
        radii = [] if self.radius is None else [self.radius]
        numbers = (self.size, *map(np.abs, self.tail), *radii)
        return any(((each < _LEAST_SAFE) & (each > 0)).any() for each in numbers)


def _times(left: Any, right: Any) -> Any:
    return left @ right.mT if left.any() and right.any() else 0.0


def _product(x: _Factor, y: _Factor) -> tuple[Any, Any, Any]:
    """An exact head, a tail, and a bound on the tail's error."""
    count = x.value.shape[-1]
    bits, slip = (53 - count.bit_length()) // 2, (count + 4) * _PER_TERM
    if is_paired() or (x.is_coarse(bits) and y.is_coarse(bits)):
        (x_coarse, x_rest, x_left), (y_coarse, y_rest, y_left) = x.split(bits), y.split(bits)
        head = _times(x_coarse, y_coarse)
        tail = _times(x_coarse, y_rest) + _times(x_rest, sum(y.tail, y.value))
        error = slip * (_times(x.size, y_left) + _times(x_left, y.size))
    else:
        head, tail = 0.0, _times(x.value, y.value)
        is_own_size = x.size is x.value and y.size is y.value
        error = slip * (tail if is_own_size else _times(x.size, y.size))
    if x.radius is not None:
        error += 2 * _times(x.radius, y.size if y.radius is None else y.size + y.radius)
    if y.radius is not None:
        error += 2 * _times(x.size, y.radius)
    if x.may_underflow() or y.may_underflow():
        error += count * 2.0**-1018 * (1 + x.size.max(-1)[..., None] + y.size.max(-1)[:, None])
    return head, tail, error


def contracted(left: Real, right: Real, axes: Axes) -> Any:
    """`summed(left * right, axes)` for operands of one shape, by BLAS, with no product held."""
    x, y = settled(left, right)
    shape = kept_shape(x.shape, axes)
    if "constant" in (x.operation, y.operation):
        factor, other = (x, y) if x.operation == "constant" else (y, x)
        return constant(factor.data, shape) * (summed(other, axes) if factor.data else 1)
    own = [np.broadcast_shapes(*(part.shape for part in arrays_of(each))) for each in (x, y)]
    kinds = [(a > 1, b > 1) for a, b in zip(*own, strict=True)]
    free = [at for at in range(len(shape)) if at not in axes]
    batch = [at for at in free if kinds[at][0] == kinds[at][1]]
    rows, columns = ([at for at in free if at not in batch and kinds[at][n]] for n in range(2))
    factors = []
    for node, sizes, mine, others in ((x, own[0], rows, columns), (y, own[1], columns, rows)):
        lengths = tuple(x.shape[at] if at in axes else n for at, n in enumerate(sizes))
        matrix = tuple(math.prod(lengths[at] for at in each) for each in (batch, mine, axes))
        factors.append(_Factor(node, [*others, *batch, *mine, *axes], lengths, matrix))
    order = [*batch, *rows, *columns, *axes]
    sizes = kept_shape(np.broadcast_shapes(*own), axes)
    matrices = (*factors[0].value.shape[:2], factors[1].value.shape[1])

    def placed(array: Any) -> Any:
        whole = np.broadcast_to(array, matrices).reshape([sizes[at] for at in order])
        return whole.transpose(np.argsort(order))

    head, tail, error = _product(*factors)
    ends = [(placed(sign * head), placed(above(sign * tail, error))) for sign in (1, -1)]
    return from_ends(ends, shape, *_signs(x.floor >= 0 and y.floor >= 0, False))


def are_spread_apart(left: Real, right: Real) -> bool:
    """Whether two leaves have far more products than elements, as in a matrix product."""
    return bool(math.prod(left.shape) > 4 * max(arrays_of(x)[0].size for x in (left, right)))


def dot(left: Real, right: Real, axes: Axes) -> Any:
    x, y = settled(left, right)
    return contracted(x, y, axes) if are_spread_apart(x, y) else summed(real(x * y), axes)
