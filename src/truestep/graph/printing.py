"""A graph and its tensors as text: a listing with a node on each line, or a tree.

No printed digit comes by way of a double, so wide and exact numbers show as they are.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from decimal import MAX_EMAX, MIN_EMIN, Context, Decimal
from fractions import Fraction
from typing import Any

import numpy as np

from truestep.core.backend import Backend, Tensor
from truestep.core.formats import Format
from truestep.graph.layouts import on_host
from truestep.graph.nodes import Node, TracedProgram, node_title

_LONGEST_RATIO = 2048  # bits; past them, the leading digits say more
_BRIEF_ELEMENTS = 4  # elements
_ABRIDGED_PAST = 1000  # elements

# Deeper branches go on in a tree of their own, or the indentation alone would grow as n².
_MAX_INDENT = 24
Children = Callable[[int], Sequence[int]]


def listing(program: TracedProgram) -> str:
    lines = [_node_line(index, node) for index, node in enumerate(program.nodes)]
    lines += [f"update {name!r} = %{index}" for name, index in program.updates.items()]
    return "\n".join([*lines, f"return {', '.join(f'%{index}' for index in program.outputs)}"])


def _node_line(index: int, node: Node) -> str:
    inputs = node.inputs[: node.op.count_mentioned(node.inputs)] if node.op else node.inputs
    arguments = ["None" if each is None else f"%{each}" for each in inputs]
    for name, value in node.attributes.items():
        if node.op is None or value != node.op.attributes[name].default:
            arguments.append(f"{name}={_literal_text(value)}")
    if node.name == "constant" and not node.type.shape:
        arguments.append(_literal_text(node.data.item()))
    call = f"{node.name}({', '.join(arguments)})" if arguments else node.name
    return f"{node_title(index, node)}: {node.type} = {call}"


def record_text(
    backend: Backend, index: int, node: Node, value: Tensor, grad: Tensor | None, is_whole: bool
) -> str:
    """A node's line, and its tensors. Unless `is_whole`, large ones and long ratios are cut."""
    lines = [_node_line(index, node)]
    for prefix, tensor in (("  value ", value), ("  grad  ", grad)):
        if tensor is not None:
            lines.append(prefix + _tensor_text(backend, tensor, node.type.kind, prefix, is_whole))
    return "\n".join(lines)


def _literal_text(value: Any) -> str:
    """A number as its author probably wrote it."""
    if isinstance(value, bool) or not isinstance(value, Fraction | int):
        return repr(value)
    ratio = Fraction(value)
    is_long_float = ratio.denominator > 1 << 32 and abs(ratio) < 1 << 53 and float(ratio) == ratio
    return repr(float(ratio)) if is_long_float else number_text(ratio, None)


def _tensor_text(
    backend: Backend, tensor: Tensor, kind: str, prefix: str, is_whole: bool = False
) -> str:
    """A tensor in NumPy's layout, for a line that starts with `prefix`."""
    tensor = on_host(tensor)

    def element(position: int) -> str:
        return _element(backend, tensor, kind, position, is_whole)

    if not tensor.ndim:
        return element(0)
    formatter: Any = {"all": element}
    # Laying out the positions converts only the elements that are shown.
    return np.array2string(
        np.arange(tensor.size).reshape(tensor.shape),
        max_line_width=100,
        separator=", ",
        prefix=prefix,
        formatter=formatter,
        threshold=tensor.size if is_whole else _ABRIDGED_PAST,
    )


def brief_text(backend: Backend, tensor: Tensor, kind: str) -> str:
    """The first few elements, on one line."""
    tensor = on_host(tensor)
    shown = ", ".join(
        _element(backend, tensor, kind, at) for at in range(min(tensor.size, _BRIEF_ELEMENTS))
    )
    return f"[{shown}{', ...' * (tensor.size > _BRIEF_ELEMENTS)}]" if tensor.ndim else shown


def number_text(number: Any, format: Format | None, is_whole: bool = False) -> str:
    """A ratio if it is exact. In a format, enough digits to tell it from its neighbours."""
    if not isinstance(number, Fraction):
        has_ends = is_whole and getattr(number, "is_defined", False)
        return f"[{number.low}, {number.high}]" if has_ends else str(number)
    if format is not None:
        return _decimal(number, math.ceil(format.precision * math.log10(2)) + 1)
    top, bottom = number.as_integer_ratio()
    if top.bit_length() + bottom.bit_length() > _LONGEST_RATIO and not is_whole:
        return f"~{_decimal(number, 40)}"
    # Python refuses to print an integer of over 4,300 digits, but not a Decimal.
    return f"{Decimal(top)}/{Decimal(bottom)}".removesuffix("/1")


def _element(backend: Backend, tensor: Tensor, kind: str, at: int, is_whole: bool = False) -> str:
    element = tensor.flat[at : at + 1]
    if kind != "real":
        return str(element[0])
    number = backend.rationals(element)[0]
    if number == 0 and math.copysign(1, float(element[0])) < 0:
        return "-0"
    return number_text(number, backend.format, is_whole)


def _decimal(number: Fraction, digits: int) -> str:
    context = Context(prec=digits, Emin=MIN_EMIN, Emax=MAX_EMAX)
    return f"{context.divide(number.numerator, number.denominator):g}"


def tree_lines(
    roots: Sequence[int], children: Children, text: Callable[[int], str], depth: int | None
) -> Iterator[str]:
    """A graph as a tree of linear size: a shared node is opened once, nearest to a root."""
    levels = _levels(roots, children)
    opened: set[int] = set()
    pending = deque((root, 0, False) for root in roots)
    while pending:
        top, top_level, is_continued = pending.popleft()
        if is_continued:
            yield ""
            opened.remove(top)
        stack = [(top, top_level, "", "")]
        while stack:
            node, level, branch, indent = stack.pop()
            below, note = children(node), ""
            if below and (node in opened or level > levels[node]):
                note = " (shared)"
            elif below and level == depth:
                note = " ..."
            elif below:
                opened.add(node)
                if level - top_level == _MAX_INDENT:
                    note = " (continued below)"
                    pending.append((node, level, True))
                else:
                    stack += _branches(below, level + 1, indent)
            yield f"{branch}{text(node)}{note}"


def _branches(below: Sequence[int], level: int, indent: str) -> list[tuple[int, int, str, str]]:
    """The lines for a node's children, last first, since they go on a stack."""
    last = (below[-1], level, f"{indent}└─ ", f"{indent}   ")
    return [last, *((x, level, f"{indent}├─ ", f"{indent}│  ") for x in reversed(below[:-1]))]


def _levels(roots: Sequence[int], children: Children) -> dict[int, int]:
    levels, queue = dict.fromkeys(roots, 0), deque(roots)
    while queue:
        node = queue.popleft()
        for child in children(node):
            if child not in levels:
                levels[child] = levels[node] + 1
                queue.append(child)
    return levels
