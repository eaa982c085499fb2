"""What one run of a graph gives back."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from truestep.core import attributes as read
from truestep.core.backend import Backend, Tensor
from truestep.core.errors import UsageError, unknown
from truestep.core.files import replace_files
from truestep.graph.nodes import Node, TracedProgram, node_title
from truestep.graph.printing import brief_text, listing, record_text, tree_lines
from truestep.graph.state import State


class KeptNodes(NamedTuple):
    """The intermediates that a run was asked to keep, and what it takes to print them."""

    program: TracedProgram
    backend: Backend
    training: bool
    copies: Mapping[int, tuple[Tensor, Tensor | None]]  # the value and gradient of each kept node


@dataclass(frozen=True, eq=False)
class Record:
    """A kept node. `layer` is the path of the module that made it. Printing shows both tensors."""

    index: int
    label: str | None
    op: str
    layer: str
    value: Tensor
    grad: Tensor | None
    _node: Node = field(repr=False)
    _backend: Backend = field(repr=False)

    def __str__(self) -> str:
        return self._text(is_whole=False)

    def _text(self, is_whole: bool) -> str:
        return record_text(self._backend, self.index, self._node, self.value, self.grad, is_whole)


class Run:
    """output       an array, or a tuple of them
    state        the state that was given; after training, a new one with the new running
                 statistics, which shares all other arrays with it
    grads        the gradient of each trainable entry, by name; None after `forward`
    input_grads  after `vjp`, one for each input, with None for an index or a mask
    """

    __slots__ = ("_kept", "grads", "input_grads", "output", "state")
    _kept: KeptNodes

    def __init__(self, output: Any, state: State) -> None:
        self.output, self.state = output, state
        self.grads: Any = None
        self.input_grads: Any = None

    def __iter__(self) -> Any:
        raise UsageError("a Run does not unpack; read its output, grads, input_grads or state")

    def __repr__(self) -> str:
        program, outputs = self._kept.program, self._outputs()
        texts = (self._brief(index, outputs[index]) for index in program.outputs)
        return f"<Run with output {', '.join(texts)}>"

    def __getitem__(self, label: str) -> Record:
        """The kept node with this label. Of several, it is the last."""
        if (index := self._index(label)) not in self._kept.copies:
            raise UsageError(f"{label!r} was not kept; run with keep=[{label!r}] or keep=True")
        return self._record(index)

    @property
    def nodes(self) -> list[Record]:
        """The kept nodes, in the order of their evaluation."""
        return list(map(self._record, self._kept.copies))

    def tree(self, label: str | None = None, *, depth: int | None = None) -> str:
        """The outputs, or the node `label`, down to `depth` levels, with all that was kept."""
        if depth is not None and read.integer("depth", depth) < 0:
            raise UsageError(f"depth must be at least 0, not {depth}")
        program, _, training, copies = self._kept
        known = {**{index: (x, None) for index, x in self._outputs().items()}, **copies}

        def children(index: int) -> list[int]:
            return [each for each in program.nodes[index].sources(training) if each is not None]

        def text(index: int) -> str:
            node = program.nodes[index]
            words = [f"{node_title(index, node)}: {node.name}"]
            words += [str(node.type)] if node.type.shape else []
            for word, tensor in zip(("value", "grad"), known.get(index, ()), strict=False):
                words += [] if tensor is None else [f"{word} {self._brief(index, tensor)}"]
            return "  ".join(words)

        roots = program.outputs if label is None else [self._index(label)]
        return "\n".join(tree_lines(roots, children, text, depth))

    def write(self, directory: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Writes the listing to graph.txt, and each kept node to log.txt."""
        if not self._kept.copies:
            raise UsageError("no node was kept, so there is no log; run with keep=True")
        texts = {
            "graph.txt": listing(self._kept.program),
            "log.txt": "\n".join(each._text(is_whole=True) for each in self.nodes),
        }
        _write_files(directory, texts, read.flag("overwrite", overwrite))

    def _outputs(self) -> dict[int, Tensor]:
        program = self._kept.program
        outputs = self.output if program.gives_tuple else [self.output]
        return dict(zip(program.outputs, outputs, strict=True))

    def _index(self, label: str) -> int:
        if not isinstance(label, str) or label not in self._kept.program.names:
            raise unknown("label", label, self._kept.program.names)
        return self._kept.program.names[label]

    def _record(self, index: int) -> Record:
        node, (value, grad) = self._kept.program.nodes[index], self._kept.copies[index]
        return Record(
            index, node.label, node.name, node.scope, value, grad, node, self._kept.backend
        )

    def _brief(self, index: int, tensor: Tensor) -> str:
        return brief_text(self._kept.backend, tensor, self._kept.program.nodes[index].type.kind)


def _write_files(
    directory: str | os.PathLike[str], texts: Mapping[str, str], replace: bool
) -> None:
    if not isinstance(directory, str | os.PathLike):
        raise UsageError(f"a directory must be a path, not {directory!r}")
    for path in (Path(directory, name) for name in texts):
        if os.path.lexists(path) and not replace:
            raise UsageError(f"{str(path)!r} exists; choose another directory or overwrite=True")
    try:
        Path(directory).mkdir(parents=True, exist_ok=True)
        replace_files(Path(directory), {name: [f"{x}\n".encode()] for name, x in texts.items()})
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot write to {os.fspath(directory)!r}: {error}") from None
