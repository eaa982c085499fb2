"""A traced function as plain data: tensor types, nodes, and the ops that only rearrange.

Nodes refer to one another by position, so neither a walk over them nor their release recurses.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from truestep.core import attributes as read
from truestep.core.backend import Tensor
from truestep.core.errors import UsageError
from truestep.core.formats import Format, get_format
from truestep.core.shapes import Shape
from truestep.core.signatures import OpSignature

Kind = Literal["real", "index", "mask"]

EntryRole = Literal["trainable", "frozen", "statistic"]


@dataclass(frozen=True, init=False)
class TensorType:
    """A shape and a kind. A real with no declared `format` takes that of each run."""

    shape: Shape
    kind: Kind
    format: Format | None

    def __init__(self, shape: int | Shape, kind: Kind = "real", format: object = None) -> None:
        sizes = read.integers("a shape", shape)
        if any(size < 0 for size in sizes):
            raise UsageError(f"a shape cannot have a negative size: {sizes}")
        if read.one_of("real", "index", "mask")("kind", kind) != "real" and format is not None:
            raise UsageError(f"only a real has a format, not the kind {kind!r}")
        object.__setattr__(self, "shape", sizes)
        object.__setattr__(self, "kind", kind)
        object.__setattr__(self, "format", None if format is None else get_format(format))

    def __str__(self) -> str:
        return f"{self.format or self.kind}[{', '.join(map(str, self.shape))}]"


@dataclass(slots=True)
class Node:
    """`name` is that of `op` or, where there is none, one of these:

    input, state, constant   leaves; a constant's `data` holds its values
    random_mask              a leaf that is drawn in each run, false with probability `p`
    by_mode                  its first input in training, and its second otherwise
    detach                   its input, with no gradient
    """

    name: str
    type: TensorType
    inputs: tuple[int | None, ...] = ()
    op: OpSignature | None = None
    attributes: Mapping[str, Any] = field(default_factory=dict)
    work: int = 0
    data: Any = None
    label: str | None = None
    scope: str = ""  # the path of the module that made it

    def sources(self, training: bool) -> tuple[int | None, ...]:
        """The inputs that it reads in one mode."""
        return (self.inputs[0 if training else 1],) if self.name == "by_mode" else self.inputs


@dataclass(frozen=True)
class Entry:
    """One named array of a state."""

    name: str
    shape: Shape
    role: EntryRole


@dataclass(frozen=True)
class TracedProgram:
    nodes: Sequence[Node]
    inputs: Sequence[int]
    outputs: Sequence[int]
    gives_tuple: bool
    names: Mapping[str, int]
    initializers: Mapping[Entry, Any]
    reads: Mapping[str, int]  # the node of each entry that is used
    updates: Mapping[str, int]  # the node of each running statistic after a run in training
    format: Format | None
    has_modes: bool
    cannot_train: str | None


def node_title(index: int, node: Node) -> str:
    """How a listing refers to a node. `repr` escapes any control character in the label."""
    return f"%{index} {node.label!r}" if node.label else f"%{index}"


def node_location(index: int, name: str, scope: str) -> str:
    """How an error refers to a node."""
    return f"node %{index} ({name} in layer {scope!r})" if scope else f"node %{index} ({name})"


def _transpose(node: Node, input: Tensor) -> Tensor:
    return input.swapaxes(node.attributes["dim0"], node.attributes["dim1"]) if input.ndim else input


def _slice(node: Node, input: Tensor) -> Tensor:
    part = slice(*(node.attributes[each] for each in ("start", "end", "step")))
    return input[(*[slice(None)] * (node.attributes["dim"] % input.ndim), part)]


def _concatenate(node: Node, *inputs: Tensor) -> Tensor:
    return np.concatenate(inputs, axis=int(node.attributes["dim"]))


# These ops do no arithmetic, so they take an index or a mask too, and then give one.
REARRANGING_OPS: dict[str, Callable[..., Tensor]] = {
    "reshape": lambda node, input: input.reshape(node.type.shape),
    "transpose": _transpose,
    "slice": _slice,
    "concatenate": _concatenate,
}


class RearrangingKernel:
    """Hands its input on, or rearranges an index or a mask. It needs no backend."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._move: Callable[..., Tensor] = REARRANGING_OPS.get(
            node.name, lambda node, input: input
        )

    def forward(self, *inputs: Tensor | None) -> Tensor:
        return self._move(self._node, *inputs)

    def backward(self, cotangent: Tensor, *inputs: Tensor | None) -> Sequence[Tensor | None]:
        return (cotangent,)
