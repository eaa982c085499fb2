"""Kernels that do no arithmetic, and so need no backend."""

from collections.abc import Callable, Sequence

import numpy as np

from truestep.core.backend import Tensor
from truestep.graph.nodes import Node


def _transpose(node: Node, input: Tensor) -> Tensor:
    return input.swapaxes(node.attributes["dim0"], node.attributes["dim1"]) if input.ndim else input


def _slice(node: Node, input: Tensor) -> Tensor:
    part = slice(*(node.attributes[each] for each in ("start", "end", "step")))
    return input[(*[slice(None)] * (node.attributes["dim"] % input.ndim), part)]


def _concatenate(node: Node, *inputs: Tensor) -> Tensor:
    return np.concatenate(inputs, axis=int(node.attributes["dim"]))


# The ops that take an index or a mask too, and then give one.
MOVES: dict[str, Callable[..., Tensor]] = {
    "reshape": lambda node, input: input.reshape(node.type.shape),
    "transpose": _transpose,
    "slice": _slice,
    "concatenate": _concatenate,
}


class Move:
    """A node that hands its input on, or rearranges an index or a mask."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._move: Callable[..., Tensor] = MOVES.get(node.name, lambda node, input: input)

    def forward(self, *inputs: Tensor | None) -> Tensor:
        return self._move(self._node, *inputs)

    def backward(self, cotangent: Tensor, *inputs: Tensor | None) -> Sequence[Tensor | None]:
        return (cotangent,)
