"""A model with its loss, traced once for each size of batch."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from truestep.backends import get_backend
from truestep.core.errors import UsageError
from truestep.core.op_table import OPS
from truestep.graph.graphs import Graph
from truestep.graph.nodes import Program
from truestep.graph.tensor_types import TensorType
from truestep.graph.tracing import record
from truestep.graph.values import Value, function_of
from truestep.training.config import RegularizationConfig
from truestep.training.dropout import with_dropout

Model = Callable[[Any], Any]
Loss = Callable[[Any, Any], Any]


def batched(row: TensorType, count: int) -> TensorType:
    return TensorType((count, *row.shape), row.kind)


def trace_model(model: Model, row: TensorType, count: int) -> Program:
    """The model alone, on `count` rows."""
    program = record(model, [batched(row, count)])
    output = program.nodes[program.outputs[0]].type
    if program.gives_tuple or output.kind != "real" or output.shape[:1] != (count,):
        found = "a tuple" if program.gives_tuple else str(output)
        raise UsageError(f"the model must give one real array with {count} rows, not {found}")
    return program


def weight_count(program: Program) -> int:
    return sum(math.prod(entry.shape) for entry in program.initializers)


def widest_row(program: Program, count: int) -> int:
    """The elements for each of its `count` examples in the largest tensor that the data reach."""
    reached: set[int | None] = set(program.inputs)
    most = 0
    for index, node in enumerate(program.nodes):
        if index in reached or reached.intersection(node.inputs):
            reached.add(index)
            most = max(most, math.prod(node.type.shape))
    return -(-most // count)


def _squared_error(prediction: Value, target: Value) -> Value:
    if (given := math.prod(prediction.shape[1:])) != (wanted := math.prod(target.shape[1:])):
        raise UsageError(
            f"the model gives {given} number(s) a row, but a target has {wanted}; "
            f'for classes, give integer targets or task="classification"'
        )
    is_flat = min(prediction.ndim, target.ndim) < 3
    return function_of(OPS["mse_loss"])(
        prediction, target.reshape(prediction.shape) if is_flat else target
    )


class Objective:
    """The graphs of a run. The loss defaults to cross-entropy for indices, else squared error."""

    def __init__(
        self,
        model: Model,
        loss: Loss | None,
        input: TensorType,
        target: TensorType,
        regularization: RegularizationConfig,
    ) -> None:
        if regularization.mixup_alpha and input.kind != "real":
            raise UsageError("mixup blends the inputs, but these are indices; set mixup_alpha=none")
        self._model, self._rows, self._regularization = model, (input, target), regularization
        entropy = function_of(OPS["cross_entropy"])
        usual: Loss = entropy if target.kind == "index" else _squared_error
        self._plain_loss = self._training_loss = loss or usual
        if loss is None and target.kind == "index":
            self._training_loss = partial(entropy, label_smoothing=regularization.label_smoothing)
        self.training = cache(self._training)
        self.evaluation = cache(self._evaluation)

    def _training(self, count: int) -> Graph:
        """(input, target) -> loss. Under mixup, a second pair and the first one's share follow."""
        function: Callable[..., Value] = self._unmixed
        types = [batched(row, count) for row in self._rows]
        if self._regularization.mixup_alpha:
            function, types = self._mixed, [*types, *types, TensorType(())]
        program = with_dropout(record(function, types), self._regularization.dropout)
        return Graph(program, get_backend)

    def _evaluation(self, count: int) -> Graph:
        """(input, target) -> (loss, prediction), with no regularisation."""
        return Graph(self.judging(count), get_backend)

    def judging(self, count: int) -> Program:
        """The inputs, the model's nodes, and then those of the loss."""
        return record(self._judged, [batched(row, count) for row in self._rows])

    def _unmixed(self, input: Value, target: Value) -> Value:
        return _scalar(self._training_loss(self._model(input), target))

    def _mixed(
        self, input: Value, target: Value, other: Value, other_target: Value, share: Value
    ) -> Value:
        rest = 1 - share
        prediction = self._model(share * input + rest * other)
        own, others = (_scalar(self._training_loss(prediction, x)) for x in (target, other_target))
        return share * own + rest * others

    def _judged(self, input: Value, target: Value) -> tuple[Value, Value]:
        prediction = self._model(input)
        return _scalar(self._plain_loss(prediction, target)), prediction


def _scalar(loss: Any) -> Value:
    if not isinstance(loss, Value) or loss.shape:
        raise UsageError(f"the loss must give one number, the mean over the batch, not {loss!r}")
    return loss
