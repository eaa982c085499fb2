"""A model, its data and a config: all of a run that no format or device changes."""

import math
import os
import secrets
from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import numpy as np

from truestep.backends import get_backend
from truestep.core.errors import UsageError
from truestep.core.formats import FLOAT64
from truestep.core.recipes import Recipe
from truestep.graph.graphs import Graph
from truestep.graph.nodes import Program
from truestep.graph.state import State
from truestep.graph.tensor_types import TensorType
from truestep.training.callables import require_traceable
from truestep.training.config import TrainingConfig
from truestep.training.data import Dataset
from truestep.training.examples import Arrays, is_whole, read_rows
from truestep.training.memory import MemoryBudgetError
from truestep.training.mlp import HIDDEN, MLP
from truestep.training.objective import (
    Loss,
    Model,
    Objective,
    trace_model,
    weight_count,
    widest_row,
)
from truestep.training.settings import choice


class Purpose(IntEnum):
    """Each has draws of its own, so that no setting shifts those of another."""

    SPLIT = 1
    ORDER = 2
    MIXUP = 3
    DROPOUT = 4


def seed_of(config: TrainingConfig) -> int:
    return secrets.randbits(63) if config.seed is None else config.seed


def training_rows(count: int, config: TrainingConfig) -> int:
    return math.floor(count * (1 - config.val_split))


def default_model(data: Dataset, hidden: Sequence[int] = HIDDEN) -> MLP:
    return MLP(len(data.feature_names), len(data.classes or "1"), hidden)


class Problem:
    """It allocates no state and converts no data. `inputs` is an array, or a `Dataset` alone."""

    def __init__(
        self,
        model: Model,
        inputs: Any,
        targets: Any,
        config: TrainingConfig,
        *,
        loss: Loss | None = None,
        task: str | None = None,
        standardize: bool = True,
    ) -> None:
        require_traceable("the model", model)
        require_traceable("loss", loss)
        self.model, self.has_own_loss = model, loss is not None
        self.seed = seed_of(config)
        self.config = config.with_seed(self.seed)
        task = None if task is None else choice("task", "classification", "regression")("", task)
        self.data: Dataset | Arrays
        if isinstance(inputs, Dataset):
            target = self._take_dataset(inputs, targets, task)
        else:
            target = self._take_arrays(inputs, targets, task)
        self.objective = Objective(model, loss, self.input, target, config.regularization)
        self.scales_inputs = standardize and self.input.kind == "real"
        self.scales_targets = standardize and loss is None and target.kind == "real"
        self.parameters = weight_count(self.program)
        self.width = widest_row(self.program, self.output.shape[0])
        if target.kind == "index" and loss is None:
            self._check_classes()
        self.objective.training(self._count)

    @property
    def output(self) -> TensorType:
        return self.program.nodes[self.program.outputs[0]].type

    def draws(self, purpose: Purpose, *position: int) -> np.random.Generator:
        """They depend on the seed and the position alone, so the position is the random state."""
        key = (int(purpose), *position)
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=key))

    def check_memory(self, recipe: Recipe, device: str = "cpu") -> int:
        """The estimate in megabytes, if both the budget and the machine allow it."""
        required = self.config.check_memory_budget(self.parameters, self.width, recipe)
        if device == "cpu" and hasattr(os, "sysconf"):
            installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20
            if required > installed:
                raise MemoryBudgetError(required, installed, "this machine's memory")
        return required

    def init(self, recipe: Recipe, device: str = "cpu") -> State:
        """Every format rounds the same draws."""
        graph = Graph(self.program, get_backend)
        return graph.init(recipe.storage, seed=self.seed, device=device)

    def batch_spans(self) -> list[range]:
        """Where each batch lies in an epoch's order. The last one may be short."""
        total, size = len(self.train_rows), self.config.batch_size
        spans = [range(at, min(at + size, total)) for at in range(0, total, size)]
        is_lone = len(spans) > 1 and len(spans[-1]) == 1
        if is_lone and trace_model(self.model, self.input, 1).cannot_train:  # batch norm
            spans[-2:] = [range(spans[-2].start, total)]
        return spans

    def _split(self, count: int) -> None:
        kept = training_rows(count, self.config)
        if not kept:
            raise UsageError(
                f"val_split={float(self.config.val_split)} leaves no row of {count} to train on"
            )
        order = self.draws(Purpose.SPLIT).permutation(count)
        self.train_rows, self.val_rows = order[:kept], order[kept:]
        self._count = min(kept, self.config.batch_size)

    def _take_dataset(self, data: Dataset, targets: Any, task: str | None) -> TensorType:
        if targets is not None or task not in (None, data.task):
            raise UsageError("a Dataset has its own targets and task; give the config by name")
        self.data, self.input = data, TensorType(len(data.feature_names))
        self._split(len(data))
        self.program = trace_model(self.model, self.input, self._count)
        return TensorType((), "index") if data.classes else TensorType(1)

    def _take_arrays(self, inputs: Any, targets: Any, task: str | None) -> TensorType:
        inputs, targets = read_rows(inputs, "inputs"), read_rows(targets, "targets")
        if len(inputs) != len(targets):
            raise UsageError(f"there are {len(inputs)} inputs, but {len(targets)} targets")
        self._split(len(inputs))
        self.input, self.program = self._traced(inputs.shape[1:], is_whole(inputs))
        has_classes = self.output.shape[1:2] > (1,) and self.output.shape[1:] != targets.shape[1:]
        is_discrete = targets.dtype.kind in "iubUS" or isinstance(targets.flat[0], str)
        classify = task == "classification" if task else has_classes and is_discrete
        if classify and targets.shape[1:] == (1,) and len(self.output.shape) == 2:
            targets = targets[:, 0]
        self.data = Arrays(inputs, targets, classify)
        return TensorType(targets.shape[1:], "index" if classify else "real")

    def _traced(self, shape: tuple[int, ...], may_index: bool) -> tuple[TensorType, Program]:
        """Integers are indices only for a model that takes no reals."""
        try:
            return TensorType(shape), trace_model(self.model, TensorType(shape), self._count)
        except UsageError as error:
            if not may_index or "must be an index" not in str(error):
                raise
        row = TensorType(shape, "index")
        return row, trace_model(self.model, row, self._count)

    def _check_classes(self) -> None:
        scores, names = math.prod(self.output.shape[1:2]), self.data.classes
        if names and len(names) != scores:
            raise UsageError(
                f"the model gives {scores} score(s), but there are {len(names)} classes"
            )
        indices = self.data.targets(FLOAT64)
        if len(wrong := np.argwhere((indices < 0) | (indices >= scores))):
            raise UsageError(
                f"the target in row {wrong[0][0]} is {indices[tuple(wrong[0])]}, "
                f"but the model's classes are 0 to {scores - 1}"
            )
