"""A model with its loss and its dropout, traced once for each size of batch."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cache, partial
from itertools import pairwise
from typing import Any

from truestep.backends import get_backend
from truestep.core import attributes as read
from truestep.core.errors import UsageError
from truestep.core.op_table import OPS
from truestep.graph.graphs import Graph
from truestep.graph.modules import Sequential
from truestep.graph.nodes import Node, TensorType, TracedProgram
from truestep.graph.tracing import record
from truestep.graph.values import Tracer, Value, function_of
from truestep.nn import Linear, ReLU
from truestep.training.config import RegularizationConfig

Model = Callable[[Any], Any]
Loss = Callable[[Any, Any], Any]

_LAYERS = ("linear", "matmul", "conv2d")

HIDDEN = (128, 64)


def _batched(row: TensorType, count: int) -> TensorType:
    return TensorType((count, *row.shape), row.kind)


def trace_model(model: Model, row: TensorType, count: int) -> TracedProgram:
    """Traces the model without its loss, on a batch of `count` rows."""
    program = record(model, [_batched(row, count)])
    output = program.nodes[program.outputs[0]].type
    if program.gives_tuple or output.kind != "real" or output.shape[:1] != (count,):
        found = "a tuple" if program.gives_tuple else str(output)
        raise UsageError(f"the model must give one real array with {count} rows, not {found}")
    return program


def weight_count(program: TracedProgram) -> int:
    return sum(math.prod(entry.shape) for entry in program.initializers)


def widest_row(program: TracedProgram, count: int) -> int:
    """The elements for each of its `count` examples in the largest tensor that the data reach."""
    reached = _descendants(program, program.inputs)
    most = max(math.prod(x.type.shape) for at, x in enumerate(program.nodes) if at in reached)
    return -(-most // count)


def _descendants(program: TracedProgram, roots: Iterable[int]) -> set[int | None]:
    """`roots`, and every node that depends on one of them."""
    reached: set[int | None] = set(roots)
    for index, node in enumerate(program.nodes):
        if reached.intersection(node.inputs):
            reached.add(index)
    return reached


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
        types = [_batched(row, count) for row in self._rows]
        if self._regularization.mixup_alpha:
            function, types = self._mixed, [*types, *types, TensorType(())]
        program = _with_dropout(record(function, types), self._regularization.dropout)
        return Graph(program, get_backend)

    def _evaluation(self, count: int) -> Graph:
        """(input, target) -> (loss, prediction), with no regularisation."""
        return Graph(self.evaluation_program(count), get_backend)

    def evaluation_program(self, count: int) -> TracedProgram:
        """Its nodes are the inputs, then the model's, and then those of the loss."""
        return record(self._loss_and_prediction, [_batched(row, count) for row in self._rows])

    def _unmixed(self, input: Value, target: Value) -> Value:
        return _scalar(self._training_loss(self._model(input), target))

    def _mixed(
        self, input: Value, target: Value, other: Value, other_target: Value, share: Value
    ) -> Value:
        rest = 1 - share
        prediction = self._model(share * input + rest * other)
        own, others = (_scalar(self._training_loss(prediction, x)) for x in (target, other_target))
        return share * own + rest * others

    def _loss_and_prediction(self, input: Value, target: Value) -> tuple[Value, Value]:
        prediction = self._model(input)
        return _scalar(self._plain_loss(prediction, target)), prediction


def _scalar(loss: Any) -> Value:
    if not isinstance(loss, Value) or loss.shape:
        raise UsageError(f"the loss must give one number, the mean over the batch, not {loss!r}")
    return loss


def _with_dropout(program: TracedProgram, p: Fraction) -> TracedProgram:
    """Adds dropout before each of the `hidden_layers`, whatever way the model was written."""
    if not p or not (chosen := hidden_layers(program)):
        return program
    tracer, moved = Tracer(), list[int]()
    for index, node in enumerate(program.nodes):
        tracer.scope = node.scope
        inputs = [None if each is None else moved[each] for each in node.inputs]
        if index in chosen and inputs[0] is not None:
            inputs[0] = _dropped(tracer, inputs[0], p)
        moved.append(tracer.add(replace(node, inputs=tuple(inputs))))
    return replace(
        program,
        nodes=tracer.nodes,
        inputs=[moved[each] for each in program.inputs],
        outputs=[moved[each] for each in program.outputs],
        names={name: moved[each] for name, each in program.names.items()},
        reads={name: moved[each] for name, each in program.reads.items()},
        updates={name: moved[each] for name, each in program.updates.items()},
        has_modes=True,
    )


def hidden_layers(program: TracedProgram) -> set[int]:
    """The nodes that apply weights to a hidden tensor which has no dropout of its own.

    A tensor is hidden if it depends on both the data and the weights.
    """
    nodes, chosen = program.nodes, set()
    of_data = _descendants(program, program.inputs)
    of_weights = _descendants(program, program.reads.values())
    dropped: set[int | None] = set()
    for index, node in enumerate(nodes):
        if node.name == "dropout" or (node.name == "by_mode" and node.inputs[0] in dropped):
            dropped.add(index)
        if node.name in _LAYERS and node.inputs[0] not in dropped:
            hidden, weight = node.inputs[:2]
            if hidden in of_data and {hidden, weight} <= of_weights and weight not in of_data:
                chosen.add(index)
    return chosen


def _dropped(tracer: Tracer, index: int, p: Fraction) -> int:
    kept = tracer.nodes[index].type
    mask = tracer.add(Node("random_mask", TensorType(kept.shape, "mask"), attributes={"p": p}))
    dropped = tracer.apply(OPS["dropout"], (index, mask), {"p": p})
    return tracer.add(Node("by_mode", kept, (dropped, index)))


class MLP(Sequential):
    """Linear layers with a ReLU between each two."""

    def __init__(self, in_features: int, out_features: int, hidden: Sequence[int] = HIDDEN) -> None:
        widths = (read.count("a hidden width", each) for each in read.integers("hidden", hidden))
        self.sizes = (in_features, *widths, out_features)
        layers = [x for pair in pairwise(self.sizes) for x in (Linear(*pair), ReLU())]
        super().__init__(*layers[:-1])
