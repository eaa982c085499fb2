"""Draws a graph as a tree, in a size that is linear in its nodes."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence

# Deeper branches go on in a tree of their own, or the indentation alone would grow as n².
MAX_INDENT = 24
Children = Callable[[int], Sequence[int]]


def tree_lines(
    roots: Sequence[int], children: Children, text: Callable[[int], str], depth: int | None
) -> Iterator[str]:
    """A shared node is opened once, at the first place where it is nearest to a root."""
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
                if level - top_level == MAX_INDENT:
                    note = " (continued below)"
                    pending.append((node, level, True))
                else:
                    stack += _branches(below, level + 1, indent)
            yield f"{branch}{text(node)}{note}"


def _branches(below: Sequence[int], level: int, indent: str) -> list[tuple[int, int, str, str]]:
    """Last first, for a stack."""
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
