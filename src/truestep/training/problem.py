"""A model, its config and its checked data: all of a run that no device or recipe changes."""

import hashlib
import math
import os
import secrets
import sys
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import Any

import numpy as np

from truestep.backends import get_backend
from truestep.core.backend import Tensor
from truestep.core.errors import UsageError
from truestep.core.formats import FLOAT64, Format
from truestep.core.recipes import Recipe
from truestep.graph.graphs import Graph
from truestep.graph.nodes import TensorType, TracedProgram
from truestep.graph.state import State
from truestep.training.arrays import (
    ArrayDataset,
    Scaling,
    converted,
    doubles,
    is_integer,
    read_rows,
    wide_format,
)
from truestep.training.config import MemoryBudgetError, RegularizationConfig, TrainingConfig
from truestep.training.data import Dataset
from truestep.training.objective import (
    HIDDEN,
    MLP,
    Loss,
    Model,
    Objective,
    hidden_layers,
    trace_model,
    weight_count,
    widest_row,
)
from truestep.training.optimizer_config import OptimizerConfig
from truestep.training.settings import choice


class RandomStream(IntEnum):
    """Each use of randomness has its own stream, so that a setting shifts no other's draws."""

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
    """A model, its data and a config, checked against each other before anything is allocated.

    `inputs` is an array, or a `Dataset` that has its own targets.
    """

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
        _require_traceable("the model", model)
        _require_traceable("loss", loss)
        self.model, self.has_own_loss = model, loss is not None
        self.seed = seed_of(config)
        self.config = config.with_seed(self.seed)
        task = None if task is None else choice("task", "classification", "regression")("", task)
        self.data: Dataset | ArrayDataset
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

    def draws(self, stream: RandomStream, *position: int) -> np.random.Generator:
        """A generator that depends on the seed and the position alone, so none need be saved."""
        key = (int(stream), *position)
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
        """The initial state. Every format rounds the same random draws."""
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
        order = self.draws(RandomStream.SPLIT).permutation(count)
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
        self.input, self.program = self._traced(inputs.shape[1:], is_integer(inputs))
        has_classes = self.output.shape[1:2] > (1,) and self.output.shape[1:] != targets.shape[1:]
        is_discrete = targets.dtype.kind in "iubUS" or isinstance(targets.flat[0], str)
        classify = task == "classification" if task else has_classes and is_discrete
        if classify and targets.shape[1:] == (1,) and len(self.output.shape) == 2:
            targets = targets[:, 0]
        self.data = ArrayDataset(inputs, targets, classify)
        return TensorType(targets.shape[1:], "index" if classify else "real")

    def _traced(self, shape: tuple[int, ...], may_index: bool) -> tuple[TensorType, TracedProgram]:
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


class PreparedData:
    """The standardised data, on the host, in a format that holds float64 and `format`."""

    def __init__(self, problem: Problem, format: Format) -> None:
        self.problem, self.format = problem, wide_format(format)
        data = problem.data
        if isinstance(data, ArrayDataset) and problem.input.kind == "index":
            inputs = data.indices()
        else:
            inputs = data.features(self.format)
        self.inputs, self.input_scaling = self._scaled(inputs, problem.scales_inputs, "inputs")
        targets = data.targets(self.format)
        self.targets, self.target_scaling = self._scaled(targets, problem.scales_targets, "targets")
        self.digests = {"inputs": _digest(inputs), "targets": _digest(targets)}

    def require_in_range(self, format: Format) -> None:
        for what, rows in (("inputs", self.inputs), ("targets", self.targets)):
            ends = np.stack([rows.min(keepdims=True), rows.max(keepdims=True)])
            if rows.dtype != np.int64 and _not_finite(converted(ends, format)).any():
                peak = np.abs(doubles(ends)).max()
                raise UsageError(f"the {what} reach {peak:.3g}, past the range of {format}")

    def _scaled(self, rows: Tensor, scales: bool, what: str) -> tuple[Tensor, Scaling | None]:
        require_finite(rows, what)
        if not scales:
            return rows, None
        scaling = Scaling.fit(rows[self.problem.train_rows], self.format)
        return scaling.apply(rows), scaling


def _not_finite(values: Tensor) -> Tensor:
    with np.errstate(all="ignore"):
        return np.asarray(values - values != 0)


def require_finite(rows: Tensor, what: str) -> None:
    if len(wrong := np.argwhere(_not_finite(rows))):
        raise UsageError(f"row {wrong[0][0]} of the {what} holds {rows[tuple(wrong[0])]}")


def _digest(rows: Tensor) -> str:
    if rows.dtype == object:
        rows = np.array([x.as_integer_ratio() for x in rows.flat], str)
    return hashlib.sha256(np.ascontiguousarray(rows).view(np.uint8).data).hexdigest()


def unused_settings(problem: Problem) -> list[str]:
    """A note for each setting that was changed from its default, but that the run never reads."""
    return [f"the setting {name} has no effect, since {why}" for name, why in _unused(problem)]


def _unused(problem: Problem) -> Iterator[tuple[str, str]]:
    optimizer, given = problem.config.optimizer, problem.config.regularization
    for name in optimizer._unread():
        if getattr(optimizer, name) != getattr(OptimizerConfig(), name):
            yield f"optimizer.{name}", f"{optimizer.kind} does not read it"
    usual = RegularizationConfig()
    if given.dropout not in (0, usual.dropout) and not hidden_layers(problem.program):
        yield "regularization.dropout", "the model has no hidden layer without its own"
    has_entropy = problem.data.task == "classification" and not problem.has_own_loss
    if given.label_smoothing not in (0, usual.label_smoothing) and not has_entropy:
        yield "regularization.label_smoothing", "the loss is not the default cross-entropy"


def is_torch_module(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].nn.Module)


def read_function(name: str, value: Any) -> Any:
    """`value`, if it is a function or None."""
    if value is not None and not callable(value):
        raise UsageError(f"{name} must be a function, not {value!r}")
    return value


def _require_traceable(name: str, value: Any) -> None:
    if is_torch_module(read_function(name, value)):
        raise UsageError(f"{name} must be made of truestep's ops, but it is a torch module")
