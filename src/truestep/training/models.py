"""What a run gives back: its metrics, and a model that takes raw rows and is saved to a file."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal

import numpy as np

from truestep.backends import get_backend
from truestep.core.backend import Tensor
from truestep.core.errors import UsageError, unknown
from truestep.core.files import PathLike, write_json
from truestep.core.formats import get_format
from truestep.core.recipes import Recipe, get_recipe
from truestep.core.shapes import Shape
from truestep.graph.graphs import Graph
from truestep.graph.layouts import on_host
from truestep.graph.nodes import TensorType
from truestep.graph.reading import read_discrete
from truestep.graph.state import State
from truestep.training.arrays import (
    Scaling,
    converted,
    doubles,
    in_compute_format,
    read_rows,
    restored,
    rounded_rows,
    wide_format,
)
from truestep.training.checkpoints import (
    OP_LIST,
    naming_file,
    op_names,
    require_same_ops,
    require_same_structure,
    structure,
)
from truestep.training.config import TrainingConfig
from truestep.training.data import Table
from truestep.training.data.datasets import Style
from truestep.training.data.loading import load
from truestep.training.data.options import ReadOptions, option_text, quoted
from truestep.training.objective import MLP, Model, trace_model
from truestep.training.problem import require_finite, training_rows

KIND, VERSION = "model", 2
_NAMES = ("task", "classes", "feature_names", "label_name")
_USUAL_LOSSES = (["reshape", "mse_loss"], ["mse_loss"], ["cross_entropy"])

SCHEMA = 1
StopReason = Literal["epochs", "early_stopping", "diverged"]
Metrics = dict[str, Any]


@dataclass(frozen=True, eq=False)
class TrainedModel:
    """`state` is in the recipe's storage format, and predictions run in its compute format."""

    model: Model = field(repr=False)
    state: State
    recipe: Recipe
    task: str
    classes: tuple[Any, ...] | None  # None for regression, and where the targets were indices
    feature_names: tuple[str, ...] | None = field(repr=False)
    label_name: str | None
    input_scaling: Scaling | None = field(repr=False)
    target_scaling: Scaling | None = field(repr=False)
    _row: TensorType = field(repr=False)
    _target_shape: Shape | None = field(repr=False)  # of one row, where outputs are in its terms
    _batch_size: int = field(repr=False)
    _run: Mapping[str, Any] = field(repr=False)  # the identity of the run that made it
    _styles: tuple[Style, ...] | None = field(repr=False)  # of the training file's columns

    def predict(self, inputs: Any) -> Tensor:
        """Each row's class, or its value in the targets' units.

        `inputs` is an array of raw rows, a `Dataset`, or the path of a data file.
        """
        outputs, wide = self.outputs(inputs), wide_format(self.recipe.compute)
        if self.task == "classification":
            if outputs.ndim < 2:
                raise UsageError("the model gives no score for each class; read its outputs")
            indices: Tensor = _scores(outputs).argmax(axis=1)
            return indices if self.classes is None else np.array(self.classes)[indices]
        values = converted(outputs, wide)
        require_finite(values, "model's outputs")
        if self._target_shape is not None:
            values = values.reshape(len(values), *self._target_shape)
        return self.target_scaling.undo(values) if self.target_scaling else values

    def probabilities(self, inputs: Any) -> Tensor:
        """The softmax of each row's scores, in float64, with a column for each class."""
        if self.task != "classification":
            raise UsageError("a regression has no probabilities")
        scores = _scores(self.outputs(inputs))
        with np.errstate(under="ignore"):
            weights = np.exp(scores - scores.max(axis=1, keepdims=True))
            return np.asarray(weights / weights.sum(axis=1, keepdims=True))

    def outputs(self, inputs: Any) -> Tensor:
        """What the model itself gives for the standardised rows, as a NumPy array."""
        from truestep.impl.devices import get_device

        device = get_device(self.state.device)
        rows, state = device.put(self._prepared(inputs)), in_compute_format(self.state, self.recipe)
        graph = cache(lambda count: Graph(trace_model(self.model, self._row, count), get_backend))
        parts = (rows[at : at + self._batch_size] for at in range(0, len(rows), self._batch_size))
        runs = (graph(len(x)).forward(state, x, training=False, seed=0) for x in parts)
        with device.current():
            return np.asarray(on_host(device.xp.concatenate([run.output for run in runs])))

    def read(
        self, path: PathLike, *, decimal: str | None = None, encoding: str | None = None
    ) -> Table:
        """The model's columns in a data file, with a cell such as 1.234 read as in training."""
        if (names := self.feature_names) is None:
            raise UsageError("the model has no names for its features, so give it an array")
        trained = self._styles or (Style(),) * len(names)
        options = ReadOptions(features=names, decimal=decimal, encoding=encoding, trained=trained)
        return load(path, options)

    def save(self, path: PathLike) -> None:
        """It replaces a model file, and no other."""
        from truestep.impl import files

        scalings = {"input": self.input_scaling, "target": self.target_scaling}
        contents = {
            "mlp": self.model.sizes if type(self.model) is MLP else None,
            "state": dict(self.state),
            "recipe": str(self.recipe),
            **{name: getattr(self, name) for name in _NAMES},
            **{f"{name}_scaling": x and _saved(x) for name, x in scalings.items()},
            "row": {"shape": self._row.shape, "kind": self._row.kind},
            "target_shape": self._target_shape,
            "batch_size": self._batch_size,
            "run": self._run,
            "styles": self._styles and [each._asdict() for each in self._styles],
        }
        files.save(path, contents, KIND, VERSION)

    def _prepared(self, inputs: Any) -> Tensor:
        wide = wide_format(self.recipe.compute)
        if isinstance(inputs, str | os.PathLike):
            inputs = self.read(inputs)
        is_table = isinstance(inputs, Table)
        rows = self._columns(inputs) if is_table else read_rows(inputs, "inputs")
        if rows.shape[1:] != self._row.shape:
            wanted = ", ".join(map(str, ("n", *self._row.shape)))
            raise UsageError(f"the inputs have shape {rows.shape}, but must have shape ({wanted})")
        if self._row.kind == "index":
            return read_discrete(rows, "index", "inputs")
        rows = rows if is_table else rounded_rows(rows, wide, "inputs")
        require_finite(rows, "inputs")
        scaled = self.input_scaling.apply(rows) if self.input_scaling else rows
        return converted(scaled, self.recipe.compute)

    def _columns(self, table: Table) -> Tensor:
        rows, names = table.features(wide_format(self.recipe.compute)), table.feature_names
        if self.feature_names is None:
            return rows
        places = {name: at for at, name in enumerate(names)}
        if missing := [name for name in self.feature_names if name not in places]:
            raise unknown("column", missing[0], names)
        picked = [places[name] for name in self.feature_names]
        for at, then in zip(picked, self._styles or (), strict=False):
            if table._styles and table._styles[at].is_assumed and then.mark == ",":
                raise UsageError(
                    f"the column {quoted(names[at])} was taken to have decimal points, but had "
                    f"commas in training; give the file's path, or load it with "
                    f"{option_text('decimal', ',')}"
                )
        return rows[:, picked]


def load_model(path: PathLike, model: Model | None = None, *, device: str = "cpu") -> TrainedModel:
    """A file holds no code, so any model but an `MLP` must be given again."""
    from truestep.impl.devices import get_device

    saved, device = read_model_file(path), get_device(device).name
    with naming_file(path, "load"):
        if model is None:
            if saved["mlp"] is None:
                raise UsageError("it holds the weights of a model of your own; give that model too")
            first, *hidden, last = saved["mlp"]
            model = MLP(first, last, hidden)
        recipe, row = get_recipe(saved["recipe"]), TensorType(**saved["row"])
        graph = Graph(trace_model(model, row, saved["batch_size"]), get_backend)
        blank = graph.init(recipe.storage, fill=0, device=device)
        state, styles = restored(blank, saved["state"]), saved.get("styles")
        _require_trained_model(model, row, saved)
        return TrainedModel(
            model,
            state,
            recipe,
            **{name: saved[name] for name in _NAMES},
            input_scaling=_loaded(saved["input_scaling"]),
            target_scaling=_loaded(saved["target_scaling"]),
            _row=row,
            _target_shape=saved["target_shape"],
            _batch_size=saved["batch_size"],
            _run=saved["run"],
            _styles=styles and tuple(Style(**each) for each in styles),
        )


def _require_trained_model(model: Model, row: TensorType, saved: Mapping[str, Any]) -> None:
    """Weights fit many models, but were trained for one."""
    run = saved["run"]
    rows = training_rows(run["data"]["the number of rows"], TrainingConfig.from_dict(run["config"]))
    program = trace_model(model, row, min(rows, saved["batch_size"]))
    if "structure" in run:
        require_same_structure(run["structure"]["model"], structure(program))
        return
    # Version 1 has only the names of the model's ops, followed by those of the loss.
    was, now = run["model"][OP_LIST], op_names(program)
    has_own_loss = saved["target_shape"] is None
    require_same_ops(was[: len(now)], now)
    if not has_own_loss and was[len(now) :] not in _USUAL_LOSSES:
        require_same_ops(was[:-1], now)


def read_model_file(path: PathLike) -> Any:
    from truestep.impl import files

    return files.load(path, KIND, VERSION)


def _scores(outputs: Tensor) -> Tensor:
    scores = doubles(outputs)
    require_finite(scores, "model's outputs")
    return scores


def _saved(scaling: Scaling) -> dict[str, Any]:
    return {"format": scaling.format.name, "mean": scaling.mean, "scale": scaling.scale}


def _loaded(saved: Mapping[str, Any] | None) -> Scaling | None:
    if saved is None:
        return None
    return Scaling(get_format(saved["format"]), saved["mean"], saved["scale"])


@dataclass(frozen=True, eq=False)
class TrainingResult:
    """model     the best epoch's under early stopping, and otherwise the last one's
    metrics   the row of `history` for that epoch
    history   a row for each epoch
    log       a row for every `log_interval` steps
    config    with the seed that was used
    notes     what the user should know of the run, a line each
    """

    model: TrainedModel = field(repr=False)
    metrics: Metrics
    stop_reason: StopReason
    history: list[Metrics] = field(repr=False)
    log: list[Metrics] = field(repr=False)
    skipped_steps: int = field(repr=False)
    config: TrainingConfig = field(repr=False)
    train_rows: int = field(repr=False)
    val_rows: int = field(repr=False)
    memory_mb: int = field(repr=False)
    notes: tuple[str, ...] = field(repr=False)

    def as_dict(self) -> dict[str, Any]:
        """For JSON, so a number that is not finite is None."""
        model = self.model
        return {
            "schema": SCHEMA,
            "task": model.task,
            "label": model.label_name,
            "classes": model.classes and list(map(str, model.classes)),
            "dtype": str(model.recipe),
            "device": model.state.device,
            "train_rows": self.train_rows,
            "val_rows": self.val_rows,
            "memory_mb": self.memory_mb,
            "stop_reason": self.stop_reason,
            "skipped_steps": self.skipped_steps,
            "metrics": _finite(self.metrics),
            "config": self.config.as_dict(),
            "history": list(map(_finite, self.history)),
            "log": list(map(_finite, self.log)),
        }

    def write_json(self, path: PathLike) -> None:
        write_json(self.as_dict(), path)


def metrics_text(row: Metrics) -> str:
    figures = (f"{x} {y:.4g}" if isinstance(y, float) else f"{x} {y}" for x, y in row.items())
    return ", ".join(figures)


def _finite(row: Metrics) -> Metrics:
    return {name: value if math.isfinite(value) else None for name, value in row.items()}
