"""Nodes that hold arrays: those that come in, and those that machine code has worked out."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from gmpy2 import mpfr

from truestep.bounds.compiled.lowering import ancestors
from truestep.bounds.compiled.nodes import (
    Node,
    Real,
    Test,
    condition,
    constant,
    real,
    shape_of,
    with_shape,
)
from truestep.bounds.compiled.programs import Named, Program, is_paired
from truestep.bounds.compiled.upper import double_above, negated, pair_above
from truestep.bounds.interval import Interval, points
from truestep.bounds.overriding import Unsupported, overrides
from truestep.core.shapes import Shape

_LOADED = ("arrays", "flags")
_LEAVES = (*_LOADED, "constant", "settled")


def raw(values: Any) -> Real:
    """An array of any format, or a `Named` one. Use it through `points`, since it may hold NaN."""
    shape = () if isinstance(values, Named) else values.shape
    return Real("arrays", (), (-math.inf, math.inf), (values,), shape)


def within(values: Real, low: float, high: float) -> Test:
    """For `raw` values."""
    return Test("within", [values], (0, 1), (low, high))


def restricted(values: Real, low: float, high: float) -> Interval:
    """`raw` values as points, with nothing claimed for one outside a range that holds 1."""
    is_within = within(values, low, high)
    point = Real("restricted", [values, is_within], (low, high))
    return Interval(point, point, is_within)


@overrides(points, Node)
def _points(values: Real) -> Interval:
    largest = float(ml_dtypes.finfo(values.data[0].dtype).max)
    return restricted(values, -largest, largest)


def leaf(parts: Sequence[Any], shape: Shape) -> Any:
    """From arrays as `Lowering` loads them, which broadcast to `shape`."""
    parts = [_compact(np.asarray(each)) for each in parts]
    if parts[0].dtype == bool:
        if parts[0].all() or parts[1].all():
            return condition(parts[0].all(), shape)
        return Test("flags", (), (0, 1), parts, shape)
    if len(parts) == 4 and not (parts[2].any() or parts[3].any()):
        parts = parts[:2]
    if len(parts) == 2 and np.array_equal(parts[0], -parts[1]):
        parts = parts[:1]
    if len(parts) == 1:
        span = float(parts[0].min(initial=math.inf)), float(parts[0].max(initial=-math.inf))
    else:
        down, up = (float(above(*parts[at::2]).max(initial=-math.inf)) for at in (1, 0))
        span = -down, up
    if span[0] >= span[1]:  # one number, or none
        return constant(real(span[0] if parts[0].size else 0).data, shape)
    return Real("arrays", (), span, parts, shape)


def above(head: Any, tail: Any = None) -> Any:
    """head + tail, rounded upward; +∞ where that is undefined."""
    if tail is None:
        return head
    total = np.asarray(head + tail, np.float64)
    if np.any(head) and np.any(tail):
        # Knuth's sum gives exactly what the rounding to nearest has left out.
        part = total - head
        is_short = ~((head - (total - part)) + (tail - part) <= 0) & (total < math.inf)
        bits = total.view(np.int64)
        bits += ((bits >> 63) | 1) * is_short  # np.nextafter takes ten times as long
    return np.fmin(total, math.inf)


def from_ends(ends: Sequence[Any], shape: Shape, floor: float, ceiling: float) -> Any:
    """From a head and a tail that are at least a real, and two that are at least its negation.

    `floor` and `ceiling` are what is known of it besides.
    """
    finite = [np.isfinite(head + tail) for head, tail in ends]
    heads = [np.where(x, head, math.inf) for x, (head, _) in zip(finite, ends, strict=True)]
    tails = [np.where(x, tail, 0) for x, (_, tail) in zip(finite, ends, strict=True)]
    parts = [*heads, *tails] if is_paired() else list(map(above, heads, tails))
    return _known_within(leaf(parts, shape), floor, ceiling)


def _compact(array: Any) -> Any:
    """With a length of 1 on each axis along which it was broadcast."""
    return array[(..., *(slice(None if stride else 1) for stride in array.strides))]


def settled(*nodes: Node) -> list[Any]:
    """Each as a leaf, so that what follows from it does not work it out again."""
    done: dict[int, Node] = {}
    alike: dict[Shape, list[Node]] = defaultdict(list)
    for node in {x.serial: x for x in nodes if x.operation not in _LEAVES}.values():
        alike[_extent(node)].append(node)
    for roots in alike.values():
        for node, parts in zip(roots, Program(roots).evaluate(), strict=True):
            done[node.serial] = _known_within(leaf(parts, node.shape), node.floor, node.ceiling)
    return [done.get(each.serial, each) for each in nodes]


def _extent(node: Node) -> Shape:
    """Its shape, but for the axes along which all that it comes from is broadcast."""
    held = [x for each in ancestors([node]) if each.operation in _LOADED for x in each.data]
    if any(isinstance(each, Named) for each in held):
        raise Unsupported("a step that is not elementwise arithmetic")
    return np.broadcast_shapes(*(each.shape for each in held))


def _known_within(node: Node, floor: float, ceiling: float) -> Any:
    """Rounding may have taken an end past what was known, such as that it is not negative."""
    node.floor, node.ceiling = max(node.floor, floor), min(node.ceiling, ceiling)
    return node


def arrays_of(node: Node, count: int | None = None) -> list[Any]:
    """Those of a leaf, at its rank but not yet broadcast. `count` asks a real for 2, or for 4."""
    if node.operation == "settled":
        parts = [np.array(bool(node.floor)), np.array(not node.ceiling)]
    elif node.operation == "constant":
        parts = _constant_parts(node)
    else:
        parts = list(node.data)
    if count and len(parts) == 1:
        parts.append(-parts[0])
    parts += [np.zeros(())] * ((count or 0) - len(parts))
    return [x.reshape((1,) * (len(node.shape) - x.ndim) + x.shape) for x in parts]


def _constant_parts(node: Node) -> list[Any]:
    ends = (node.data, negated(node.data))
    if node.floor == node.ceiling:
        return [np.array(node.floor)]
    if not is_paired():
        return [np.array(double_above(each)) for each in ends]
    return [np.array(x) for both in zip(*map(pair_above, ends), strict=True) for x in both]


def spread(node: Node, count: int | None = None) -> list[Any]:
    """`arrays_of` any node, broadcast to its shape."""
    return [np.broadcast_to(each, node.shape) for each in arrays_of(settled(node)[0], count)]


def ends_at(value: Any, index: Shape) -> tuple[Any, Any]:
    """Two MPFR numbers that enclose one element."""
    up, down, up_tail, down_tail = (mpfr(each[index]) for each in spread(value, 4))
    return -(down + down_tail), up + up_tail


def lifted(value: Interval, shape: Shape = ()) -> Interval:
    """With a node of one shape for each of its three parts."""
    nodes = (real(value.low), real(value.high), condition(value.is_bounded))
    low, high, is_bounded = (with_shape(each, shape_of(nodes, shape)) for each in nodes)
    return Interval(low, low if value.is_point else high, is_bounded)


def settled_interval(value: Interval, shape: Shape = ()) -> Interval:
    value = lifted(value, shape)
    low, high, is_bounded = settled(value.low, value.high, value.is_bounded)
    mine, its = arrays_of(low), arrays_of(high)
    is_point = len(mine) == len(its) == 1 and np.array_equal(mine[0], its[0])
    return Interval(low, low if is_point else high, is_bounded)


def moved(node: Node, move: Callable[[Any], Any]) -> Any:
    """`move` rearranges the elements of an array."""
    (done,) = settled(node)
    parts = [move(each) for each in spread(done)]
    if done.operation in ("constant", "settled"):
        return type(done)(done.operation, (), (done.floor, done.ceiling), done.data, parts[0].shape)
    span = done.floor, done.ceiling
    return type(done)(done.operation, (), span, list(map(_compact, parts)), parts[0].shape)


@overrides(Interval.rearranged, Node)
def _rearranged(value: Interval, move: Callable[[Any], Any] = np.asarray) -> Interval:
    if move is np.asarray:
        return lifted(value)
    value = settled_interval(value)
    low = moved(value.low, move)
    return Interval(
        low, low if value.is_point else moved(value.high, move), moved(value.is_bounded, move)
    )
