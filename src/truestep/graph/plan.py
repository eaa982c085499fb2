"""One kind of run of one graph, with all that can be settled before the numbers come."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from truestep.core.backend import Tensor
from truestep.core.errors import UsageError, unknown
from truestep.graph.layouts import Layout
from truestep.graph.nodes import Program
from truestep.graph.places import entered, gpu_of, own, placed
from truestep.graph.reading import Seed, read_input, read_seed, read_tensor
from truestep.graph.runs import LruCache, Run
from truestep.graph.schedule import schedule
from truestep.graph.state import State
from truestep.graph.sweeps import Slots, Sweeps


class Request(NamedTuple):
    layout: Layout
    training: bool | None
    keep: bool | tuple[str, ...]
    seeded: tuple[int, ...]  # the outputs that are given a cotangent; none in a forward run
    varied: tuple[int, ...]  # the inputs whose gradient is wanted


class Plan:
    def __init__(self, program: Program, request: Request) -> None:
        _check(program, request)
        layout, nodes = request.layout, program.nodes
        self._program, self._backend = program, layout.backend
        self._training = training = bool(request.training)
        seeded = [program.outputs[at] for at in request.seeded]
        trainable = layout.names("trainable") if seeded else ()
        varied = [program.inputs[at] for at in request.varied]
        sinks = [*varied, *(program.reads[x] for x in trainable if x in program.reads)]
        chosen = schedule(program, training, sinks, seeded)
        self._work = chosen.work
        self._backend.admit(self._work)
        self._kept = _kept(program, request.keep, chosen.order)
        self._sweeps = Sweeps(nodes, self._backend, training, chosen, seeded)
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
            output: Any = tuple(own(values[index]) for index in program.outputs)
        else:
            output = own(values[program.outputs[0]])
        run = Run(output, self._updated(state, values) if self._updates else state)
        grads = self._sweeps.backward(values, seeds) if self._seeds else None
        if grads is not None:
            self._hand_over(run, grads, reuse)
        run._kept = self._keep(values, grads)
        return run

    def _constants(self, order: Sequence[int]) -> Slots:
        leaves: Slots = [None] * (len(self._program.nodes) + 1)
        for index in order:
            if (node := self._program.nodes[index]).name == "constant":
                backend, is_real = self._backend, node.type.kind == "real"
                leaves[index] = backend.tensor(node.data) if is_real else placed(backend, node.data)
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
            values[index] = placed(self._backend, np.asarray(draws >= float(node.attributes["p"])))

    def _updated(self, state: State, values: Slots) -> State:
        arrays = list(state._arrays)
        for index, position in self._updates:
            arrays[position] = own(values[index])
        return State(state._layout, arrays)

    def _hand_over(self, run: Run, grads: Slots, reuse: bool) -> None:
        found = {name: grads[at] if zeros is None else zeros for name, at, zeros in self._grads}
        run.grads = found if reuse else {name: own(each) for name, each in found.items()}
        if self._input_grads:
            run.input_grads = tuple(
                each and own(grads[each[0]] if each[1] is None else each[1])
                for each in self._input_grads
            )

    def _keep(self, values: Slots, grads: Slots | None) -> LruCache:
        copies = {
            index: (own(values[index]), own(grads[index]) if grads else None)
            for index in self._kept
        }
        return LruCache(self._program, self._backend, self._training, copies)


class GpuPlan(Plan):
    def run(self, *arguments: Any) -> Run:
        with entered(self._backend):
            return super().run(*arguments)


def make_plan(program: Program, request: Request) -> Plan:
    return (GpuPlan if gpu_of(request.layout.backend) else Plan)(program, request)


def _check(program: Program, request: Request) -> None:
    if request.training is None and program.has_modes:
        raise UsageError("this graph acts differently in training; say training=True or False")
    if request.training and program.cannot_train:
        raise UsageError(program.cannot_train)
    check_format(program, request.layout)
    held = {entry.name: entry for entry in request.layout.entries}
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


def check_format(program: Program, layout: Layout) -> None:
    if program.format and layout.backend.format not in (None, program.format):
        raise UsageError(
            f"the graph is declared in {program.format}, and cannot run in {layout.backend.format}"
        )


def _kept(program: Program, keep: bool | tuple[str, ...], order: list[int]) -> list[int]:
    if isinstance(keep, bool):
        return order if keep else []
    evaluated = set(order)
    for label in keep:
        if label not in program.names:
            raise unknown("label", label, program.names)
        if program.names[label] not in evaluated:
            raise UsageError(f"{label!r} cannot be kept, since no result of this run depends on it")
    return sorted({program.names[label] for label in keep})
