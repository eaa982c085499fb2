"""Runs a graph: orders its nodes, binds a kernel to each, and sweeps forward and backward.

A plan settles all that does not depend on the numbers, once for each kind of run. Every pass is
linear in the number of nodes.
"""

from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from truestep.core.backend import Backend, Kernel, Tensor
from truestep.core.errors import UsageError, unknown
from truestep.core.op_table import OPS
from truestep.graph.layouts import Layout, device_context, gpu_of, owned_copy, to_device
from truestep.graph.nodes import Node, RearrangingKernel, TracedProgram, node_location
from truestep.graph.reading import Seed, read_input, read_seed, read_tensor
from truestep.graph.runs import KeptNodes, Run
from truestep.graph.state import State

# Calling a kernel costs as much as some terms do, however small its tensors are.
_CALL_WORK = 8

# One item for each node, and a last one that stays None, for absent inputs.
Slots = list[Any]
Fetch = Callable[[Slots], Sequence[Any]]
# Which of a kernel's results goes to which node, and what adds it if it is not the first there.
Route = tuple[int, int, Callable[..., Tensor] | None]


class NodeOrder(NamedTuple):
    order: list[int]  # the nodes to evaluate, leaves too
    wanted: dict[int, list[bool]]  # for each node to sweep, last first: which inputs get gradients
    work: int


def order_nodes(
    program: TracedProgram, training: bool, sinks: Iterable[int], seeded: Iterable[int]
) -> NodeOrder:
    """Plans a run that carries cotangents from the outputs `seeded` to the leaves `sinks`."""
    nodes = program.nodes
    ends = [*program.outputs, *(program.updates.values() if training else ())]
    order = _ancestors(nodes, ends, training)
    varying = set(sinks)
    for index in order:
        if any(_needs_gradient(nodes[index], training, varying)):
            varying.add(index)
    reached, wanted = varying.intersection(seeded), {}
    for index in reversed(order):
        if index in reached and (node := nodes[index]).inputs:
            wanted[index] = _needs_gradient(node, training, varying)
            pairs = zip(node.sources(training), wanted[index], strict=True)
            reached.update(source for source, flag in pairs if flag and source is not None)
    work = sum(map(_call_work, (nodes[index] for index in order)))
    return NodeOrder(order, wanted, work + 2 * sum(_call_work(nodes[index]) for index in wanted))


def linear_layer(nodes: Sequence[Node], node: Node) -> str:
    """The name of the layer that a `linear` node is: by its weight, or else by its module."""
    weight = nodes[node.inputs[1] or 0]
    label = weight.label if weight.name == "state" else None
    return (label or node.scope or "linear").removesuffix(".weight")


def _call_work(node: Node) -> int:
    return max(node.work, _CALL_WORK) if node.op else 0


def _ancestors(nodes: Sequence[Node], ends: Iterable[int], training: bool) -> list[int]:
    needed: set[int | None] = set(ends)
    for index in reversed(range(len(nodes))):
        if index in needed:
            needed.update(nodes[index].sources(training))
    return [index for index in range(len(nodes)) if index in needed]


def _needs_gradient(node: Node, training: bool, varying: set[int]) -> list[bool]:
    """For each input, whether it varies with a sink and the node has a gradient for it."""
    flags = [source in varying and node.name != "detach" for source in node.sources(training)]
    if node.op and not node.op.takes_list:
        return [x and y.role != "statistic" for x, y in zip(flags, node.op.inputs, strict=True)]
    return flags


class _Sweeps:
    """The forward and the reverse sweep, over a flat list of kernels that are bound once.

    Kernels reuse their buffers, so this serves one thread, and a call overwrites the last results.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        backend: Backend,
        training: bool,
        chosen: NodeOrder,
        seeded: Sequence[int],
    ) -> None:
        self._nodes, self._backend = nodes, backend
        self.reached: set[int] = set()  # the nodes that get a gradient
        self._forward: list[tuple[int, Callable[..., Tensor], Fetch]] = []
        swept: dict[int, tuple[Kernel, Fetch]] = {}
        for index in chosen.order:
            if (node := nodes[index]).inputs:
                kernel = self._kernel(node, chosen.wanted.get(index))
                fetch = _fetcher(node.sources(training))
                self._forward.append((index, kernel.forward, fetch))
                swept[index] = kernel, fetch
        self._seeds = self._routes(enumerate(seeded))
        self._backward = []
        for index, wanted in chosen.wanted.items():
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
            raise UsageError(f"{node_location(index, node.name, node.scope)}: {problem}") from None

    def backward(self, values: Slots, cotangents: Sequence[Tensor]) -> Slots:
        """The gradient of each node that is reached, straight after `forward`."""
        grads: Slots = [None] * len(values)
        _deliver(grads, cotangents, self._seeds)
        for index, backward, fetch, routes in self._backward:
            _deliver(grads, backward(grads[index], *fetch(values)), routes)
        return grads

    def _kernel(self, node: Node, wanted: Sequence[bool] | None) -> Kernel:
        if node.op is None or node.type.kind != "real":
            return RearrangingKernel(node)
        shapes = [None if each is None else self._nodes[each].type.shape for each in node.inputs]
        wanted, special = wanted or [False] * len(shapes), None
        if node.name == "linear" and (own := getattr(self._backend, "linear_kernel", None)):
            special = own(linear_layer(self._nodes, node), shapes, wanted)
        return special or self._backend.kernel(node.op, shapes, node.attributes, wanted)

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


class PlanKey(NamedTuple):
    """A kind of run. A graph keeps a plan for each."""

    layout: Layout
    training: bool | None
    keep: bool | tuple[str, ...]
    seeded: tuple[int, ...]  # the outputs that are given a cotangent; none in a forward run
    varied: tuple[int, ...]  # the inputs whose gradient is wanted


class ExecutionPlan:
    """One kind of run of one graph, ready for its numbers."""

    def __init__(self, program: TracedProgram, key: PlanKey) -> None:
        _check(program, key)
        layout, nodes = key.layout, program.nodes
        self._program, self._backend = program, layout.backend
        self._training = training = bool(key.training)
        seeded = [program.outputs[at] for at in key.seeded]
        trainable = layout.names("trainable") if seeded else ()
        varied = [program.inputs[at] for at in key.varied]
        sinks = [*varied, *(program.reads[x] for x in trainable if x in program.reads)]
        chosen = order_nodes(program, training, sinks, seeded)
        self._work = chosen.work
        self._backend.admit(self._work)
        self._kept = _kept(program, key.keep, chosen.order)
        self._sweeps = _Sweeps(nodes, self._backend, training, chosen, seeded)
        self._leaves = self._constants(chosen.order)
        self._masks = [index for index in chosen.order if nodes[index].name == "random_mask"]
        self._inputs = [self._slot(x, f"the input {nodes[x].label!r}") for x in program.inputs]
        self._seeds = [self._slot(index, "the cotangent") for index in seeded]
        self._read_numpy = read_input if gpu_of(self._backend) else read_tensor  # which is quicker
        self._one = self._backend.tensor(1)
        self._reads = [(index, layout.positions[name]) for name, index in program.reads.items()]
        updates = program.updates if training else {}
        self._updates = [(index, layout.positions[name]) for name, index in updates.items()]
        shapes = {entry.name: entry.shape for entry in layout.entries}
        self._grads = [(x, *self._source(program.reads.get(x), shapes[x])) for x in trainable]
        self._input_grads = [
            self._source(index, nodes[index].type.shape) if index in varied else None
            for index in (program.inputs if varied else ())
        ]

    def run(
        self,
        state: State,
        inputs: Sequence[Any],
        cotangents: Sequence[Any] | None,
        seed: Seed | None,
        reuse: bool,
    ) -> Run:
        """No `cotangents` means 1. With `reuse`, the gradients of the state are not copied."""
        backend, program = self._backend, self._program
        backend.admit(self._work)
        values, arrays = self._leaves.copy(), state._arrays
        for (index, shape, kind, what), given in zip(self._inputs, inputs, strict=False):
            read = self._read_numpy if type(given) is np.ndarray else read_input
            values[index] = read(backend, given, shape, kind, what)
        for index, position in self._reads:
            values[index] = arrays[position]
        seeds = [self._one] if cotangents is None else self._read_cotangents(cotangents)
        if self._masks:
            self._draw_masks(values, seed)
        self._sweeps.forward(values)
        if program.gives_tuple:
            output: Any = tuple(owned_copy(values[index]) for index in program.outputs)
        else:
            output = owned_copy(values[program.outputs[0]])
        run = Run(output, self._updated(state, values) if self._updates else state)
        grads = self._sweeps.backward(values, seeds) if self._seeds else None
        if grads is not None:
            self._store_gradients(run, grads, reuse)
        run._kept = self._keep(values, grads)
        return run

    def _constants(self, order: Sequence[int]) -> Slots:
        leaves: Slots = [None] * (len(self._program.nodes) + 1)
        for index in order:
            if (node := self._program.nodes[index]).name == "constant":
                backend, is_real = self._backend, node.type.kind == "real"
                leaves[index] = (
                    backend.tensor(node.data) if is_real else to_device(backend, node.data)
                )
        return leaves

    def _slot(self, index: int, what: str) -> tuple[int, Any, str, str]:
        declared = self._program.nodes[index].type
        return index, declared.shape, declared.kind, what

    def _source(self, index: int | None, shape: Any) -> tuple[int, Tensor | None]:
        """Where a leaf's gradient is found or, if no cotangent reaches it, its zeros."""
        if index in self._sweeps.reached:
            return index, None
        return -1, np.broadcast_to(self._backend.tensor(0), shape)

    def _read_cotangents(self, cotangents: Sequence[Any]) -> list[Tensor]:
        pairs = zip(cotangents, self._seeds, strict=True)
        return [read_input(self._backend, given, *slot[1:]) for given, slot in pairs]

    def _draw_masks(self, values: Slots, seed: Seed | None) -> None:
        if seed is None:
            raise UsageError("this run draws dropout masks, so it needs seed=, an int or Generator")
        generator = read_seed(seed)
        for index in self._masks:
            node = self._program.nodes[index]
            draws = generator.random(node.type.shape)
            values[index] = to_device(
                self._backend, np.asarray(draws >= float(node.attributes["p"]))
            )

    def _updated(self, state: State, values: Slots) -> State:
        arrays = list(state._arrays)
        for index, position in self._updates:
            arrays[position] = owned_copy(values[index])
        return State(state._layout, arrays)

    def _store_gradients(self, run: Run, grads: Slots, reuse: bool) -> None:
        found = {name: grads[at] if zeros is None else zeros for name, at, zeros in self._grads}
        run.grads = found if reuse else {name: owned_copy(each) for name, each in found.items()}
        if self._input_grads:
            run.input_grads = tuple(
                each and owned_copy(grads[each[0]] if each[1] is None else each[1])
                for each in self._input_grads
            )

    def _keep(self, values: Slots, grads: Slots | None) -> KeptNodes:
        copies = {
            index: (owned_copy(values[index]), owned_copy(grads[index]) if grads else None)
            for index in self._kept
        }
        return KeptNodes(self._program, self._backend, self._training, copies)


class _GpuPlan(ExecutionPlan):
    def run(self, *arguments: Any) -> Run:
        with device_context(self._backend):
            return super().run(*arguments)


def make_plan(program: TracedProgram, key: PlanKey) -> ExecutionPlan:
    return (_GpuPlan if gpu_of(key.layout.backend) else ExecutionPlan)(program, key)


def _check(program: TracedProgram, key: PlanKey) -> None:
    if key.training is None and program.has_modes:
        raise UsageError("this graph acts differently in training; say training=True or False")
    if key.training and program.cannot_train:
        raise UsageError(program.cannot_train)
    check_format(program, key.layout)
    held = {entry.name: entry for entry in key.layout.entries}
    for entry in program.initializers:
        if entry.name not in held:
            raise UsageError(f"the state has no entry {entry.name!r}; it is another model's")
        given = held[entry.name]
        if given.shape != entry.shape:
            raise UsageError(
                f"the entry {entry.name!r} has shape {given.shape}, but needs shape {entry.shape}"
            )
        if (given.role == "statistic") != (entry.role == "statistic"):
            raise UsageError(f"the entry {entry.name!r} is {given.role}, but not so in the graph")


def check_format(program: TracedProgram, layout: Layout) -> None:
    if program.format and layout.backend.format not in (None, program.format):
        raise UsageError(
            f"the graph is declared in {program.format}, and cannot run in {layout.backend.format}"
        )


def _kept(program: TracedProgram, keep: bool | tuple[str, ...], order: list[int]) -> list[int]:
    if isinstance(keep, bool):
        return order if keep else []
    evaluated = set(order)
    for label in keep:
        if label not in program.names:
            raise unknown("label", label, program.names)
        if program.names[label] not in evaluated:
            raise UsageError(f"{label!r} cannot be kept, since no result of this run depends on it")
    return sorted({program.names[label] for label in keep})
