"""A graph as text, one node to a line."""

from fractions import Fraction
from typing import Any

from truestep.core.backend import Backend, Tensor
from truestep.graph.nodes import Node, Program, title
from truestep.graph.number_text import number_text, tensor_text


def listing(program: Program) -> str:
    lines = [line(index, node) for index, node in enumerate(program.nodes)]
    lines += [f"update {name!r} = %{index}" for name, index in program.updates.items()]
    return "\n".join([*lines, f"return {', '.join(f'%{index}' for index in program.outputs)}"])


def line(index: int, node: Node) -> str:
    arguments = ["None" if each is None else f"%{each}" for each in node.inputs]
    for name, value in node.attributes.items():
        if node.op is None or value != node.op.attributes[name].default:
            arguments.append(f"{name}={_written(value)}")
    if node.name == "constant" and not node.type.shape:
        arguments.append(_written(node.data.item()))
    call = f"{node.name}({', '.join(arguments)})" if arguments else node.name
    return f"{title(index, node)}: {node.type} = {call}"


def record_text(
    backend: Backend, index: int, node: Node, value: Tensor, grad: Tensor | None, is_whole: bool
) -> str:
    """A node's line, and its tensors. Unless `is_whole`, large ones and long ratios are cut."""
    lines = [line(index, node)]
    for prefix, tensor in (("  value ", value), ("  grad  ", grad)):
        if tensor is not None:
            lines.append(prefix + tensor_text(backend, tensor, node.type.kind, prefix, is_whole))
    return "\n".join(lines)


def _written(value: Any) -> str:
    """A number as its author probably wrote it."""
    if isinstance(value, bool) or not isinstance(value, Fraction | int):
        return repr(value)
    ratio = Fraction(value)
    is_long_float = ratio.denominator > 1 << 32 and abs(ratio) < 1 << 53 and float(ratio) == ratio
    return repr(float(ratio)) if is_long_float else number_text(ratio, None)
