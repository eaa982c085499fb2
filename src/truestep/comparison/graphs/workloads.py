"""What every recipe trains: a model on its data, or a graph on its batches. Steps count from 1."""

from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import replace
from itertools import islice
from typing import Any, Protocol

import numpy as np

from truestep.backends import get_backend
from truestep.comparison.errors import Array, doubles
from truestep.core.errors import UsageError
from truestep.core.formats import Format
from truestep.graph.graphs import Graph
from truestep.graph.nodes import TensorType
from truestep.graph.reading import read_reals, read_tensor
from truestep.graph.state import State
from truestep.training.batches import BatchLoader, MicroBatch, evaluate
from truestep.training.config import TrainingConfig
from truestep.training.learner import StepGradients, loss_of
from truestep.training.problem import PreparedData, Problem, seed_of

_METRIC_ROWS = 4096  # for the final metrics, which a wide format pays for row by row


class Workload(Protocol):
    """A format of None means exact numbers. Every format rounds the same ones."""

    config: TrainingConfig
    seed: int
    graph: Graph  # of the first batch

    def init(self, format: Format | None) -> State: ...

    def batches(self, step: int, format: Format | None) -> list[MicroBatch]: ...

    def epoch(self, step: int) -> int: ...

    def metrics(self, state: State) -> dict[str, float]: ...


class ModelWorkload:
    """The trainer's split, order and draws. The data are standardised once, in `widest`."""

    def __init__(self, problem: Problem, widest: Format, state: State | None) -> None:
        self.config, self.seed = problem.config, problem.seed
        self._split = "val" if len(problem.val_rows) else "train"
        judged = problem.val_rows if len(problem.val_rows) else problem.train_rows
        self._problem, self._state = copy(problem), state
        self._problem.val_rows = judged[:_METRIC_ROWS]  # they are shuffled
        self._prepared = PreparedData(self._problem, widest)
        self._loaders: dict[Format, BatchLoader] = {}
        self.graph = self.batches(1, None)[0].graph

    def init(self, format: Format | None) -> State:
        return _initial(Graph(self._problem.program, get_backend), self._state, format, self.seed)

    def batches(self, step: int, format: Format | None) -> list[MicroBatch]:
        return self._loader(format).batches(step - 1)

    def epoch(self, step: int) -> int:
        return (step - 1) // self._loader(None).steps_per_epoch

    def metrics(self, state: State) -> dict[str, float]:
        found = evaluate(self._loader(state.format), state, "val")
        return {f"{self._split}_{name}": value for name, value in found.items()}

    def _loader(self, format: Format | None) -> BatchLoader:
        if (format := format or self._prepared.format) not in self._loaders:
            self._loaders[format] = BatchLoader(self._prepared, format)
        return self._loaders[format]


class GraphWorkload:
    """The batches are taken in order, again and again. Only those that `steps` reach are read."""

    def __init__(
        self, graph: Graph, batches: Any, config: TrainingConfig, steps: int, state: State | None
    ) -> None:
        self.config, self._state = config, state
        self.seed = seed_of(config)
        self.graph = Graph(replace(graph._program, format=None), get_backend)
        if not isinstance(batches, Iterable) or isinstance(batches, str | np.ndarray):
            raise UsageError("a graph takes a list of batches, each a tuple of its inputs")
        taken = islice(batches, steps * config.accumulation_steps)
        self.inputs = [self._read(number, each) for number, each in enumerate(taken)]
        if not self.inputs:
            raise UsageError("there is no batch")

    def init(self, format: Format | None) -> State:
        return _initial(self.graph, self._state, format, self.seed)

    def batches(self, step: int, format: Format | None) -> list[MicroBatch]:
        """Their inputs are as given, and each run rounds them."""
        size = self.config.accumulation_steps
        return [self._batch(number) for number in range((step - 1) * size, step * size)]

    def epoch(self, step: int) -> int:
        return (step - 1) * self.config.accumulation_steps // len(self.inputs)

    def metrics(self, state: State) -> dict[str, float]:
        runs = (self.graph.forward(state, *x, training=False, seed=0) for x in self.inputs)
        losses = [float(doubles(loss_of(each))) for each in runs]
        return {"train_loss": sum(losses) / len(losses)}

    def _batch(self, number: int) -> MicroBatch:
        seed = np.random.SeedSequence(self.seed, spawn_key=(number,)).generate_state(1, np.uint64)
        return MicroBatch(self.graph, self.inputs[number % len(self.inputs)], 1, int(seed[0]))

    def _read(self, number: int, batch: Any) -> tuple[Any, ...]:
        """A checked copy of a batch, since a generator may fill one array again for each."""
        types = self.graph.input_types
        is_bare = len(types) == 1 and not isinstance(batch, tuple)
        inputs = (batch,) if is_bare else batch
        if not isinstance(inputs, Sequence) or len(inputs) != len(types):
            raise UsageError(f"batch {number} must be a tuple of the graph's {len(types)} input(s)")
        pairs = enumerate(zip(inputs, types, strict=True))
        return tuple(_copied(*pair, f"input {at} of batch {number}") for at, pair in pairs)


def loss_at(workload: Workload, state: State, step: int) -> Any:
    """The loss on a step's batches and draws, in the state's format. A Fraction if it is finite."""
    runs, batches = [], workload.batches(step, state.format)
    for batch in batches:
        runs.append(batch.graph.forward(state, *batch.inputs, training=True, seed=batch.seed))
        state = runs[-1].state
    return StepGradients({}, runs, [each.count for each in batches]).exact_loss


def _copied(given: Any, declared: TensorType, what: str) -> Array:
    checked = read_tensor(get_backend("float64"), given, declared.shape, declared.kind, what)
    return read_reals(given, what) if declared.kind == "real" else np.array(checked)


def _initial(graph: Graph, given: State | None, format: Format | None, seed: int) -> State:
    name = format or "exact"
    return graph.init(name, seed=seed) if given is None else given.to(name, device="cpu")
