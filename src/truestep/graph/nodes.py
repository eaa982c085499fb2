"""A traced function as plain data.

Nodes refer to one another by position, so no walk over them, and no release of them, recurses.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from truestep.core.formats import Format
from truestep.core.shapes import Shape
from truestep.core.signatures import OpSignature
from truestep.graph.tensor_types import TensorType

EntryRole = Literal["trainable", "frozen", "statistic"]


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
class Program:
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


def title(index: int, node: Node) -> str:
    """How a listing refers to a node. `repr` escapes any control character in the label."""
    return f"%{index} {node.label!r}" if node.label else f"%{index}"


def where(index: int, name: str, scope: str) -> str:
    """How an error refers to a node."""
    return f"node %{index} ({name} in layer {scope!r})" if scope else f"node %{index} ({name})"
