"""Cuts an op down to what a part of a result needs: a tile, or one element.

Each node keeps its primitive and its rank, and only gets smaller. So an element has the very bound
that it has in the whole op.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from truestep.core.errors import WorkLimitError
from truestep.core.shapes import Shape
from truestep.spec.arithmetic.expression import PRIMITIVES, Expression, variable
from truestep.spec.arithmetic.tensors import NOWHERE, Selection, positions_of, select, take

Box = tuple[range, ...]


class Narrowing:
    """`outputs` and `inputs` become those of the small op, in which "" is the element.

    `work` counts the elements of its nodes, and may not pass `limit`.
    """

    def __init__(
        self, stored: Collection[Expression], arrays: Mapping[str, Any], limit: float
    ) -> None:
        self.outputs: dict[str, Expression] = {}
        self.inputs: dict[str, Any] = {}
        self.work = 0
        self._stored, self._arrays, self._limit = stored, arrays, limit
        self._known: dict[tuple[Expression, Box], Expression] = {}

    def to_element(self, output: Expression, index: Shape) -> None:
        self.to_box(output, tuple(range(at, at + 1) for at in index))

    def to_box(self, output: Expression, box: Box) -> None:
        self.outputs[""] = self._part(output, box)

    def _part(self, node: Expression, box: Box) -> Expression:
        if node.is_coefficient:
            return node
        if (node, box) not in self._known:
            self.work += math.prod(map(len, box))
            if self.work > self._limit:
                raise WorkLimitError("the exact arithmetic has too much to do")
            part = self._known[node, box] = self._build(node, box)
            if node in self._stored and _whole_rows(node, box) == box:
                self.outputs[f"stored {len(self.outputs)}"] = part
        return self._known[node, box]

    def _build(self, node: Expression, box: Box) -> Expression:
        shape = tuple(map(len, box))
        if node.primitive == "variable":
            name = f"{node.attribute} {len(self.inputs)}"
            self.inputs[name] = self._arrays[node.attribute][slices_of(box)]
            return variable(name, shape)
        if isinstance(node.attribute, Selection):
            mask = np.broadcast_to(node.attribute.mask, node.shape)[slices_of(box)]
            return select(mask, *(self._part(x, _needed(x, node, box)) for x in node.arguments))
        if node.primitive == "take":
            return self._taken(node, node.attribute[slices_of(box)])
        if node.primitive == "reshape":
            (source,) = node.arguments
            if [x for x in source.shape if x != 1] == [x for x in node.shape if x != 1]:
                sides = (side for side, length in zip(box, node.shape, strict=True) if length != 1)
                own = tuple(range(1) if each == 1 else next(sides) for each in source.shape)
                return replace(node, arguments=(self._part(source, own),), shape=shape)
            return self._taken(node, _numbered(box, node.shape))
        if (rows := _whole_rows(node, box)) != box:
            inner = tuple(
                range(x.start - y.start, x.stop - y.start) for x, y in zip(box, rows, strict=True)
            )
            whole = self._part(node, rows)
            return take([whole], _numbered(inner, whole.shape))
        parts = tuple(self._part(each, _needed(each, node, box)) for each in node.arguments)
        if node.primitive == "shares":
            present, to_first = node.attribute
            node = replace(
                node, attribute=(np.broadcast_to(present, node.shape)[slices_of(box)], to_first)
            )
        return replace(node, arguments=parts, shape=shape)

    def _taken(self, node: Expression, positions: Any) -> Expression:
        """From the smallest box of each source that holds its positions."""
        sources: list[Expression] = []
        renumbered, start = np.full(positions.shape, NOWHERE), 0
        for source in node.arguments:
            stop = start + math.prod(source.shape)
            if (is_own := (start <= positions) & (positions < stop)).any():
                indices = np.unravel_index(positions[is_own] - start, source.shape or (1,))[
                    : len(source.shape)
                ]
                box = tuple(range(each.min(), each.max() + 1) for each in indices)
                sources.append(self._part(source, box))
                inside = tuple(each - side.start for each, side in zip(indices, box, strict=True))
                renumbered[is_own] = positions_of(*sources)[-1][inside]
            start = stop
        return take(sources, renumbered)


def slices_of(box: Box) -> tuple[Any, ...]:
    return (..., *(slice(each.start, each.stop) for each in box))


def _numbered(box: Box, shape: Shape) -> Any:
    return np.asarray(np.ravel_multi_index(np.ix_(*box), shape) if shape else 0)


def _whole_rows(node: Expression, box: Box) -> Box:
    """A primitive that keeps its shape, but looks along an axis, needs all of that axis."""
    keeps_shape = bool(node.arguments) and node.arguments[-1].shape == node.shape
    axes = PRIMITIVES[node.primitive].axes(node) if keeps_shape else ()
    return tuple(range(node.shape[at]) if at in axes else x for at, x in enumerate(box))


def _needed(argument: Expression, node: Expression, box: Box) -> Box:
    """All of an axis along which the argument is broadcast or reduced."""
    own = dict(enumerate(zip(node.shape, box, strict=True), -len(box)))
    return tuple(
        own[at][1] if at in own and own[at][0] == length else range(length)
        for at, length in enumerate(argument.shape, -len(argument.shape))
    )
