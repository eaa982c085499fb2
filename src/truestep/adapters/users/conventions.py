"""The ways in which other libraries hold an op's tensors, where torch's is not theirs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from truestep.adapters.inputs.layouts import GuardedArray, place
from truestep.adapters.op_calls import CallSite
from truestep.core.errors import unknown
from truestep.core.formats import get_format
from truestep.core.shapes import Shape
from truestep.core.signatures import OpSignature
from truestep.judge.arrays import Array, floats

RESULT = "cotangent"  # which has the result's axes

# Our axes in their order, for a tensor of a given rank.
Order = Callable[[int], Shape]


def _same(rank: int) -> Shape:
    return tuple(range(rank))


def _channels_last(rank: int) -> Shape:
    return (0, *range(2, rank), 1) if rank > 2 else _same(rank)


def _outputs_last(rank: int) -> Shape:
    return (*range(2, rank), 1, 0) if rank > 1 else _same(rank)


def _positions_first(rank: int) -> Shape:
    return (*range(rank - 3), rank - 2, rank - 3, rank - 1) if rank > 2 else _same(rank)


@dataclass(frozen=True)
class Convention:
    name: str
    meaning: str
    orders: Mapping[str, Order] = field(default_factory=dict)
    adds_one: bool = False  # to the weight that it holds

    def their_order(self, name: str, rank: int) -> Shape:
        return self.orders.get(name, _same)(rank)

    def our_order(self, name: str, rank: int) -> Shape:
        return tuple(np.argsort(self.their_order(name, rank)).tolist())

    def our_shape(self, name: str, theirs: Shape) -> Shape:
        return tuple(theirs[axis] for axis in self.our_order(name, len(theirs)))

    def fit_values(self, name: str, values: Array) -> Array:
        """The nearest weights w for which w − 1 is a number of the format."""
        if not (self.adds_one and name == "weight"):
            return values
        most = 2.0 ** (get_format(values.dtype).precision - 1)
        return _plus(_plus(np.clip(floats(values), -most, most).astype(values.dtype), -1), 1)

    def their_site(self, site: CallSite) -> CallSite:
        """The same call, with each array as the target takes it."""
        theirs = {name: self._theirs(name, site.arrays[name]) for name in self._changed(site)}
        inputs = {name: theirs.get(name, each) for name, each in site.inputs.items()}
        return replace(site, inputs=inputs, cotangent=theirs.get(RESULT, site.cotangent))

    def _changed(self, site: CallSite) -> list[str]:
        """An index keeps its axes, since it has none for the classes."""
        named = {*self.orders, *["weight"] * self.adds_one}
        return [name for name in site.arrays if name in named and name in (*site.real, RESULT)]

    def _theirs(self, name: str, placed: GuardedArray) -> GuardedArray:
        values = placed.array.transpose(self.their_order(name, placed.array.ndim))
        return place(_plus(values, -1) if self.adds_one else values, placed.layout)


def _plus(values: Array, term: int) -> Array:
    return np.asarray(floats(values) + term).astype(values.dtype)


TORCH = Convention("torch", "torch's order of axes")
_IMAGES = dict.fromkeys(("input", RESULT), _channels_last)
_CHANNELS_LAST = Convention("channels-last", "the channels last", _IMAGES)
_OTHERS = {
    "linear": Convention("in-out", "a weight of shape (in, out)", {"weight": _outputs_last}),
    "convolution": Convention(
        "channels-last",
        "the channels last, and a weight of shape (height, width, in, out)",
        {**_IMAGES, "weight": _outputs_last},
    ),
    "pooling": _CHANNELS_LAST,
    "batch_norm": _CHANNELS_LAST,
    "group_norm": _CHANNELS_LAST,
    "rope": Convention(
        "positions-first",
        "the positions before the heads",
        dict.fromkeys(("input", RESULT), _positions_first),
    ),
    "linear_cross_entropy": Convention(
        "in-out", "a weight of shape (in, out)", {"linear_weight": _outputs_last}
    ),
    "cross_entropy": Convention(
        "channels-last", "the classes last", dict.fromkeys(("input", "target"), _channels_last)
    ),
    "attention": Convention(
        "positions-first",
        "the positions before the heads",
        dict.fromkeys(("query", "key", "value", RESULT), _positions_first),
    ),
    "norm": Convention("one-plus-weight", "1 + weight as the factor", adds_one=True),
}


def other_convention(op: OpSignature) -> Convention | None:
    return _OTHERS.get(op.family.name)


def named_convention(op: OpSignature, name: Any) -> Convention:
    known = {each.name: each for each in (TORCH, other_convention(op)) if each}
    if not isinstance(name, str) or name not in known:
        raise unknown(f"convention of {op.name}", name, known)
    return known[name]
