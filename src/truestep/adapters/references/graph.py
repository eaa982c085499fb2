"""What a reference computes, apart from its library, its dtypes and its layouts.

Integers and booleans that no real value decides are known when it is traced, and are plain arrays.
Equal nodes are one object, in one trace and across traces, so a graph is its own key in a cache.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import compress
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from truestep.core.errors import UsageError
from truestep.core.formats import format_of
from truestep.core.op_table import OPS
from truestep.core.shapes import Shape, broadcast
from truestep.judge.arrays import Array, is_real
from truestep.judge.masks import masks_in
from truestep.spec.arithmetic.tensors import NOWHERE

# One for each axis of an operand of a product. An axis of length 1 has none.
Labels: TypeAlias = tuple[Hashable | None, ...]
# The ops that only move elements, and so round nothing.
MOVES = ("reshape", "broadcast", "permute", "strided", "take", "select", "stop_gradient")


class Untraceable(UsageError):
    """A reference does something that has no meaning here. Its tracer adds the source line."""


class Escaped(Untraceable):
    """A value left the library that traces it, so the reference may be written for another."""


class Known:
    """An array that compares by its values."""

    def __init__(self, array: Any) -> None:
        self.array = np.array(array, order="C")
        self._key = (
            self.array.shape,
            self.array.dtype,
            zlib.crc32(self.array.reshape(-1).view("B").data),
        )

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        is_alike = isinstance(other, Known) and self._key == other._key
        return is_alike and np.array_equal(self.array, other.array, equal_nan=True)  # type: ignore[attr-defined]


@dataclass(frozen=True, eq=False)
class Tensor:
    """`op` is one that `lowering` knows, or the name of a built-in op."""

    op: str
    arguments: tuple[Any, ...]  # a built-in op's may also be Known, or None
    detail: Any
    shape: Shape

    __array_ufunc__ = None  # so that an array on the left of an operator leaves it to us

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def operands(self) -> list[Tensor]:
        return [each for each in self.arguments if isinstance(each, Tensor)]

    @property
    def attributes(self) -> dict[str, Any]:
        """Of a built-in op."""
        return dict(self.detail)

    def __neg__(self) -> Tensor:
        return elementwise("negate", self)

    def __add__(self, other: Any) -> Tensor:
        return self if is_number(other, 0) else elementwise("add", self, other)

    def __radd__(self, other: Any) -> Tensor:
        return self.__add__(other)

    def __sub__(self, other: Any) -> Tensor:
        return self + -lift(other)

    def __rsub__(self, other: Any) -> Tensor:
        return (-self).__add__(other)

    def __mul__(self, other: Any) -> Tensor:
        return self if is_number(other, 1) else elementwise("multiply", self, other)

    def __rmul__(self, other: Any) -> Tensor:
        return self.__mul__(other)

    def __truediv__(self, other: Any) -> Tensor:
        return self if is_number(other, 1) else elementwise("divide", self, other)

    def __rtruediv__(self, other: Any) -> Tensor:
        return elementwise("divide", other, self)

    def __pow__(self, other: Any) -> Tensor:
        return self if is_number(other, 1) else elementwise("power", self, other)

    def __rpow__(self, other: Any) -> Tensor:
        return elementwise("power", other, self)


_nodes = WeakValueDictionary[Hashable, Tensor]()


def node(op: str, arguments: Sequence[Any], detail: Hashable, shape: Sequence[int]) -> Tensor:
    key = op, tuple(arguments), detail, tuple(shape)
    return _nodes.setdefault(key, Tensor(*key))


def variable(name: str, values: Array) -> Tensor:
    """Of its values, only where the masks lie is part of the graph."""
    masks = masks_in(values)
    where = None if masks is None else (Known(masks), bool((values[masks] == -np.inf).all()))
    return node("variable", (), (name, format_of(values, name), where), values.shape)


def lift(value: Any) -> Tensor:
    """A number or an array whose values are exact."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, Fraction | int) or (isinstance(value, float) and math.isfinite(value)):
        return node("number", (), Fraction(value), ())
    if (array := np.asarray(value)).dtype.kind not in "biuf" and not is_real(array):
        raise Untraceable(f"a value of dtype {array.dtype}")
    reals = array.astype(float)
    if reals.size and not np.array_equal(reals, np.full_like(reals, reals.flat[0]), True):
        return node("known", (), Known(reals), reals.shape)
    first = float(reals.flat[0]) if reals.size else 0.0
    special = first if math.isinf(first) else math.nan  # one object, since no NaN equals another
    return spread(
        lift(first) if math.isfinite(first) else node("number", (), special, ()), reals.shape
    )


def number_in(value: Any) -> Any:
    """The one number that it holds everywhere, or None."""
    if not isinstance(value, Tensor):
        return value if isinstance(value, int | float | Fraction) else None
    value = unspread(value)
    return value.detail if value.op == "number" else None


def is_number(value: Any, number: Any) -> bool:
    return not getattr(value, "shape", ()) and number_in(value) == number


def values_of(x: Tensor) -> Array | None:
    """If they are known."""
    if (number := number_in(x)) is not None:
        return (
            np.broadcast_to(float(number), x.shape)
            if float(number) == number or number != number
            else None
        )
    return np.broadcast_to(unspread(x).detail.array, x.shape) if unspread(x).op == "known" else None


def unspread(x: Tensor) -> Tensor:
    return x.arguments[0] if x.op == "broadcast" else x


_FOLDED = {"negate": np.negative, "add": np.add, "multiply": np.multiply, "maximum": np.maximum}


def elementwise(op: str, *operands: Any, detail: Hashable = None) -> Tensor:
    """Broadcasts are put off, and what is known and needs no rounding is worked out now."""
    given = list(map(lift, operands))
    shape, own = broadcast(*(x.shape for x in given)), list(map(unspread, given))
    if op in _FOLDED and all(each.op in ("number", "known") for each in own):
        arrays: list[Any] = list(map(values_of, own))
        if all(each is not None for each in arrays) and _is_exact(op, arrays):
            with np.errstate(invalid="ignore"):
                return spread(lift(_FOLDED[op](*arrays)), shape)
    if op == "maximum" and (rest := [x for x in own if number_in(x) != -math.inf]) and not rest[1:]:
        return spread(rest[0], shape)
    return spread(node(op, own, detail, broadcast(*(x.shape for x in own))), shape)


def _is_exact(op: str, arrays: Sequence[Array]) -> bool:
    if op == "multiply" and any(np.isin(each, (0, 1)).all() for each in arrays):
        return True
    are_whole = (~np.isfinite(x) | ((abs(x) < 2**24) & (x == np.rint(x))) for x in arrays)
    return op in ("negate", "maximum") or all(each.all() for each in are_whole)


def built_in(name: str, *inputs: Any, **attributes: Any) -> Tensor:
    """An index or a mask is an array."""
    op = OPS[name]
    given = op.complete([x if x is None or isinstance(x, Tensor) else Known(x) for x in inputs])
    shapes = [None if x is None else tuple(np.shape(x)) for x in op.complete(inputs)]
    resolved = op.resolve(attributes)
    return node(name, given, tuple(resolved.items()), op.output_shape(shapes, resolved))


def select(mask: Array, chosen: Any, other: Any) -> Tensor:
    given = lift(chosen), lift(other)
    shape, own = broadcast(mask.shape, *(x.shape for x in given)), list(map(unspread, given))
    if mask.all() or not mask.any():
        return spread(own[not mask.all()], shape)
    mask = _compact(mask)
    if (first := values_of(own[0])) is not None and (second := values_of(own[1])) is not None:
        return spread(lift(np.where(mask, first, second)), shape)
    return spread(
        node("select", own, Known(mask), broadcast(mask.shape, *(x.shape for x in own))), shape
    )


def _compact(array: Array) -> Array:
    """Without the axes along which it is only broadcast."""
    return array[tuple(slice(None) if each else slice(1) for each in array.strides)]


# Moving elements


def spread(x: Tensor, shape: Sequence[int]) -> Tensor:
    if x.shape == (shape := tuple(shape)):
        return x
    x = unspread(x)
    is_reshape = x.size == math.prod(shape) > 0 and x.shape
    return reshape(x, shape) if is_reshape else node("broadcast", [x], None, shape)


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    if x.shape == (shape := tuple(shape)):
        return x
    if x.op == "reshape":
        return reshape(x.arguments[0], shape)
    if not unspread(x).shape:
        return spread(unspread(x), shape)
    return (
        lift(x.detail.array.reshape(shape))
        if x.op == "known"
        else node("reshape", [x], None, shape)
    )


def permute(x: Tensor, order: Sequence[int]) -> Tensor:
    shape = [x.shape[at] for at in order]
    if x.op == "permute":
        return permute(x.arguments[0], [x.detail[at] for at in order])
    if (long := [at for at in order if x.shape[at] != 1]) == sorted(long) or not unspread(x).shape:
        return reshape(x, shape)
    if x.op == "known":
        return lift(x.detail.array.transpose(order))
    return node("permute", [x], tuple(order), shape)


def strided(x: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    """A view of the flattened `x`. The strides count elements."""
    own = [size if stride else min(size, 1) for size, stride in zip(shape, strides, strict=True)]
    order = sorted(range(len(own)), key=lambda at: -strides[at])
    sizes = [own[at] for at in order]
    steps = (own[at] == 1 or strides[at] == math.prod(sizes[k + 1 :]) for k, at in enumerate(order))
    if math.prod(own) == x.size and all(steps):
        return spread(permute(reshape(x, sizes), np.argsort(order).tolist()), shape)
    if x.op == "take" or values_of(x) is not None:
        return take([x], strided_positions(shape, strides, offset))
    return spread(node("strided", [x], (tuple(strides), offset), own), shape)


def strided_positions(shape: Sequence[int], strides: Sequence[int], offset: int) -> Array:
    along = zip(np.indices(shape, sparse=True), strides, strict=True)
    return np.asarray(sum((at * stride for at, stride in along), offset))


def positions_in(x: Tensor) -> Array:
    """Where each element of a tensor that only moves them comes from."""
    if x.op in ("take", "strided"):
        return x.detail.array if x.op == "take" else strided_positions(x.shape, *x.detail)
    positions = np.arange(x.size).reshape(x.arguments[0].shape)
    return positions.transpose(x.detail) if x.op == "permute" else positions.reshape(x.shape)


def numbered(sources: Sequence[Tensor]) -> list[Array]:
    """A number from 1 for each element. Whatever a library does to these, `moved` repeats."""
    ends = np.cumsum([0, *(each.size for each in sources)])
    return [
        np.arange(1, x.size + 1).reshape(x.shape) + at for x, at in zip(sources, ends, strict=False)
    ]


def moved(sources: Sequence[Tensor], numbers: Any) -> Tensor:
    """The elements that are `numbered` so. The number 0 stands for a zero."""
    return take(sources, np.asarray(numbers).astype(np.int64) + NOWHERE)


def take(sources: Sequence[Tensor], positions: Array) -> Tensor:
    """A take from a take becomes one, so that filling a tensor row by row costs no more."""
    if sources[0].op == "take":
        inner, first = np.append(sources[0].detail.array, NOWHERE), sources[0].arguments
        later = positions + (sum(each.size for each in first) - sources[0].size)
        own = inner[np.minimum(positions, sources[0].size)]
        positions, sources = (
            np.where(positions < sources[0].size, own, later),
            [*first, *sources[1:]],
        )
    if sources[1:]:
        sizes = np.array([each.size for each in sources])
        which = np.searchsorted(sizes.cumsum(), positions, "right")
        is_used = np.bincount(which[positions != NOWHERE], minlength=len(sizes)) > 0
        positions = np.where(
            positions == NOWHERE, NOWHERE, positions - (sizes * ~is_used).cumsum()[which]
        )
        sources = list(compress(sources, is_used)) or sources[:1]
    values: list[Any] = list(map(values_of, sources))
    if all(each is not None for each in values):
        return lift(np.concatenate([*map(np.ravel, values), [0]])[positions])
    if positions.size == sources[0].size and (positions.ravel() == np.arange(positions.size)).all():
        return reshape(sources[0], positions.shape)
    return node("take", sources, Known(positions), positions.shape)


def scatter(values: Tensor, positions: Array, shape: Shape) -> Tensor:
    """Zeros, to which each value is added at its position."""
    return node("scatter", [spread(values, positions.shape)], Known(positions), shape)


# Products


def contract(left: Tensor, right: Tensor, labels: Sequence[Sequence[Hashable]]) -> Tensor:
    """As `einsum`, with the `labels` of both operands and of the result.

    No label comes twice in an operand, and each that is summed over is in both.
    """
    own = [
        tuple(None if size == 1 else name for name, size in zip(names, x.shape, strict=True))
        for x, names in zip((left, right), labels, strict=False)
    ]
    sizes = sizes_of(left, own[0]) | sizes_of(right, own[1])
    result = tuple(name if name in sizes else None for name in labels[2])
    return node("contract", [left, right], (*own, result), [sizes.get(x, 1) for x in result])


def sizes_of(x: Tensor, labels: Labels) -> dict[Hashable, int]:
    return {name: size for name, size in zip(labels, x.shape, strict=True) if name is not None}


def arranged(x: Tensor, labels: Labels, groups: Sequence[Sequence[Hashable]]) -> Tensor:
    """With one axis for each group of labels. A label that it lacks has length 1."""
    sizes = sizes_of(x, labels)
    places = [labels.index(name) for group in groups for name in group if name in sizes]
    x = permute(x, [*places, *(at for at, name in enumerate(labels) if name is None)])
    return reshape(x, [math.prod(sizes.get(name, 1) for name in group) for group in groups])


def restored(
    x: Tensor, order: Sequence[Hashable], labels: Labels, sizes: Mapping[Any, int]
) -> Tensor:
    """From elements that run along the labels in `order`, to one axis for each of `labels`."""
    x = reshape(x, [sizes[name] for name in order])
    return arranged(x, tuple(order), [[name] for name in labels])
