"""Which nodes a run evaluates, and which gradients it needs. Each pass is linear in the nodes."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from truestep.graph.nodes import Node, Program

# Calling a kernel costs as much as some terms do, however small its tensors are.
CALL_WORK = 8


class Schedule(NamedTuple):
    order: list[int]  # the nodes to evaluate, leaves too
    wanted: dict[int, list[bool]]  # for each node to sweep, last first: which inputs get gradients
    work: int


def schedule(
    program: Program, training: bool, sinks: Iterable[int], seeded: Iterable[int]
) -> Schedule:
    """For a run that carries cotangents from the outputs `seeded` to the leaves `sinks`."""
    nodes = program.nodes
    ends = [*program.outputs, *(program.updates.values() if training else ())]
    order = _ancestors(nodes, ends, training)
    moving = set(sinks)
    for index in order:
        if any(_carried(nodes[index], training, moving)):
            moving.add(index)
    reached, wanted = moving.intersection(seeded), {}
    for index in reversed(order):
        if index in reached and (node := nodes[index]).inputs:
            wanted[index] = _carried(node, training, moving)
            pairs = zip(node.sources(training), wanted[index], strict=True)
            reached.update(source for source, flag in pairs if flag and source is not None)
    work = sum(map(call_work, (nodes[index] for index in order)))
    return Schedule(order, wanted, work + 2 * sum(call_work(nodes[index]) for index in wanted))


def call_work(node: Node) -> int:
    return max(node.work, CALL_WORK) if node.op else 0


def _ancestors(nodes: Sequence[Node], ends: Iterable[int], training: bool) -> list[int]:
    needed: set[int | None] = set(ends)
    for index in reversed(range(len(nodes))):
        if index in needed:
            needed.update(nodes[index].sources(training))
    return [index for index in range(len(nodes)) if index in needed]


def _carried(node: Node, training: bool, moving: set[int]) -> list[bool]:
    """For each input, whether it varies with a sink and the node has a gradient for it."""
    flags = [source in moving and node.name != "detach" for source in node.sources(training)]
    if node.op and not node.op.takes_list:
        return [x and y.role != "statistic" for x, y in zip(flags, node.op.inputs, strict=True)]
    return flags
