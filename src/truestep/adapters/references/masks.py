"""Finds the masks in a graph: −∞, a number near the lowest of its format, or one such as −10⁹.

No bound holds an infinity. So a mask is followed from where it is written to the exponential that
turns it into 0, and only the finite part of each value is computed.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from truestep.adapters.references import functions
from truestep.adapters.references.graph import (
    MOVES,
    Tensor,
    elementwise,
    lift,
    node,
    number_in,
    positions_in,
    select,
    spread,
    values_of,
)
from truestep.core.formats import Format
from truestep.judge.arrays import Array
from truestep.judge.masks import NEAR_LOWEST

UNDEFINED = lift(math.nan)
_HIGHEST_WRITTEN = -8192  # of the constants that count as masks. BERT's is −10,000.


class Masked(NamedTuple):
    finite: Tensor
    hidden: Array | None = None  # it broadcasts to the shape of `finite`
    level: float = -math.inf  # the highest of the masks


class Masks:
    """`storage` is the narrowest format of the call."""

    def __init__(self, storage: Format) -> None:
        self.storage = storage
        self._lowest = -float(storage.largest) * NEAR_LOWEST
        self._far = Fraction(2) ** (storage.max_exponent - 1)
        self._found: dict[Tensor, Masked] = {}

    def split(self, x: Tensor) -> Masked:
        if x not in self._found:
            found = self._split(x)
            has_mask = found is not None and found.hidden is not None and found.hidden.any()
            self._found[x] = (
                found._replace(finite=spread(found.finite, x.shape))
                if found and has_mask
                else Masked(x)
            )
        return self._found[x]

    def _split(self, x: Tensor) -> Masked | None:
        if (values := values_of(x)) is not None and x.op != "broadcast":
            hidden = np.asarray(values <= max(self._lowest, _HIGHEST_WRITTEN))
            return Masked(
                lift(np.where(hidden, 0, values)), hidden, values[hidden].max(initial=-math.inf)
            )
        if x.op == "variable" and (where := x.detail[2]):
            return Masked(
                select(where[0].array, 0, x),
                where[0].array,
                -math.inf if where[1] else self._lowest,
            )
        if x.op in ("multiply", "divide"):
            own, scale = self.split(x.arguments[0]), x.arguments[1]
            is_kept = own.level == -math.inf and 0 < (number_in(scale) or 0) < math.inf
            return own._replace(finite=elementwise(x.op, own.finite, scale)) if is_kept else None
        if x.op == "log_softmax":
            return self._in_log_softmax(x)
        if x.op not in ("add", *MOVES):
            return None
        parts = list(map(self.split, x.arguments))
        if all(each.hidden is None for each in parts):
            return None
        masks = [np.array(False) if each.hidden is None else each.hidden for each in parts]
        finite, level = [x.finite for x in parts], max(x.level for x in parts)
        if x.op == "add":
            return Masked(_added(*finite), masks[0] | masks[1], level)
        if x.op == "select":
            # Where one side is a mask throughout, the other may as well show through.
            shown = [y for y, mask in zip(finite, masks, strict=True) if not mask.all()]
            own_finite = shown[0] if len(shown) == 1 else select(x.detail.array, *finite)
            return Masked(own_finite, np.where(x.detail.array, *masks), level)
        if x.op == "broadcast":
            return parts[0]
        whole = [np.broadcast_to(mask, y.shape) for y, mask in zip(finite, masks, strict=True)]
        hidden = np.concatenate([*map(np.ravel, whole), [False]])[positions_in(x)]
        return Masked(node(x.op, finite, x.detail, x.shape), hidden, level)

    def _in_log_softmax(self, x: Tensor) -> Masked | None:
        """A mask rises by a quarter at most, or `stood_in` leaves its row undecided."""
        source, dim = x.arguments[0], x.attributes["dim"]
        axes, (_, hidden, level) = dim if isinstance(dim, tuple) else (dim,), self.split(source)
        if hidden is None or (values := self.stood_in(source, axes)) is None:
            return None
        hidden = hidden & ~np.broadcast_to(hidden, x.shape).all(axes, keepdims=True)
        result = node(x.op, [values], x.detail, x.shape)
        return Masked(zeroed(result, hidden), hidden, level * 3 / 4)

    def stood_in(self, x: Tensor, axes: tuple[int, ...]) -> Tensor | None:
        """With a number for each mask that is so far below its row that its exponential is 0.

        A row of masks alone is undefined, unless they are plain numbers and so no masks at all.
        """
        finite, hidden, level = self.split(x)
        if hidden is None:
            return None
        is_empty = np.asarray(np.broadcast_to(hidden, x.shape).all(axes, keepdims=True))
        if is_empty.any() and level > self._lowest:
            return None
        values = select(hidden, select(is_empty, UNDEFINED, -self._far), finite)
        return unless_near(values, size_of(finite, axes), max(level, -self._far))


def size_of(x: Tensor, axes: Sequence[int]) -> Tensor:
    return functions.greatest(functions.absolute(x), axes, True)


def unless_near(x: Tensor, size: Tensor, level: Any) -> Tensor:
    """`x`, undecided where scores of this `size` could come near a mask."""
    return elementwise("undecided_unless", x, functions.log(-level / 4 - size))


def zeroed(x: Tensor, hidden: Array) -> Tensor:
    """With 0 where it is hidden, though undecided wherever `x` is."""
    return select(hidden, elementwise("undecided_unless", lift(0), x), x)


def _added(left: Tensor, right: Tensor) -> Tensor:
    return right if number_in(left) == 0 else left if number_in(right) == 0 else left + right
