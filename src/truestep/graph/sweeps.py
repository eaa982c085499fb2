"""The forward and the reverse sweep, over a flat list of kernels that are bound once."""

from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import Any

from truestep.core.backend import Backend, Kernel, Tensor
from truestep.core.errors import UsageError
from truestep.core.op_table import OPS
from truestep.graph.moves import Move
from truestep.graph.nodes import Node, where
from truestep.graph.schedule import Schedule

# One item for each node, and a last one that stays None, for absent inputs.
Slots = list[Any]
Fetch = Callable[[Slots], Sequence[Any]]
# Which of a kernel's results goes to which node, and what adds it if it is not the first there.
Route = tuple[int, int, Callable[..., Tensor] | None]


class Sweeps:
    """Its kernels own buffers, so it serves one thread, and each call spoils the last one's."""

    def __init__(
        self,
        nodes: Sequence[Node],
        backend: Backend,
        training: bool,
        schedule: Schedule,
        seeded: Sequence[int],
    ) -> None:
        self._nodes, self._backend = nodes, backend
        self.reached: set[int] = set()  # the nodes that get a gradient
        self._forward: list[tuple[int, Callable[..., Tensor], Fetch]] = []
        swept: dict[int, tuple[Kernel, Fetch]] = {}
        for index in schedule.order:
            if (node := nodes[index]).inputs:
                kernel = self._kernel(node, schedule.wanted.get(index))
                fetch = _fetcher(node.sources(training))
                self._forward.append((index, kernel.forward, fetch))
                swept[index] = kernel, fetch
        self._seeds = self._routes(enumerate(seeded))
        self._backward = []
        for index, wanted in schedule.wanted.items():
            kernel, fetch = swept[index]
            sources = enumerate(nodes[index].sources(training))
            routes = self._routes((at, x) for at, x in sources if wanted[at] and x is not None)
            self._backward.append((index, kernel.backward, fetch, routes))

    def forward(self, values: Slots) -> None:
        """Fills in `values`, which holds the leaves."""
        try:
            for index, forward, fetch in self._forward:
                values[index] = forward(*fetch(values))
        except UsageError as error:
            node = self._nodes[index]
            problem = str(error).removeprefix(f"{node.name}: ")
            raise UsageError(f"{where(index, node.name, node.scope)}: {problem}") from None

    def backward(self, values: Slots, cotangents: Sequence[Tensor]) -> Slots:
        """The gradient of each node that is reached, straight after `forward`."""
        grads: Slots = [None] * len(values)
        _deliver(grads, cotangents, self._seeds)
        for index, backward, fetch, routes in self._backward:
            _deliver(grads, backward(grads[index], *fetch(values)), routes)
        return grads

    def _kernel(self, node: Node, wanted: Sequence[bool] | None) -> Kernel:
        if node.op is None or node.type.kind != "real":
            return Move(node)
        shapes = [None if each is None else self._nodes[each].type.shape for each in node.inputs]
        return self._backend.kernel(
            node.op, shapes, node.attributes, wanted or [False] * len(shapes)
        )

    def _routes(self, pairs: Iterable[tuple[int, int]]) -> list[Route]:
        routes: list[Route] = []
        for position, target in pairs:
            add = None
            if target in self.reached:
                shapes = [self._nodes[target].type.shape] * 2
                add = self._backend.kernel(OPS["add"], shapes, {}, [False, False]).forward
            self.reached.add(target)
            routes.append((position, target, add))
        return routes


def _deliver(grads: Slots, results: Sequence[Tensor | None], routes: Sequence[Route]) -> None:
    for position, target, add in routes:
        grads[target] = results[position] if add is None else add(grads[target], results[position])


def _fetcher(sources: Sequence[int | None]) -> Fetch:
    slots = [-1 if each is None else each for each in sources]
    # With one position, itemgetter would give the item itself.
    return itemgetter(*slots) if len(slots) > 1 else itemgetter(slice(slots[0], slots[0] + 1))
