"""What differs between training and evaluation. One trace holds both."""

from typing import Any

from truestep.core import attributes as read
from truestep.core.shapes import Shape
from truestep.graph.nodes import Node
from truestep.graph.tensor_types import TensorType
from truestep.graph.tracer import active_tracer
from truestep.graph.values import Traced, Value, node_of


def by_mode(training: Any, evaluating: Any) -> Value:
    """The first value in a run with `training=True`, else the second. Only that one is computed."""
    tracer = active_tracer("by_mode")
    inputs = tuple(node_of(tracer, each, "a value of by_mode") for each in (training, evaluating))
    first, second = (tracer.nodes[each].type for each in inputs)
    if (first.shape, first.kind) != (second.shape, second.kind):
        raise tracer.refusal("by_mode", inputs, f"the types {first} and {second} differ")
    return Traced(tracer, tracer.add(Node("by_mode", first if first.format else second, inputs)))


def random_mask(shape: int | Shape, p: Any) -> Value:
    """A mask that each run draws from its `seed`. An element is false with probability `p`."""
    tracer = active_tracer("random_mask")
    attributes = {"p": read.probability("p", p)}
    node = Node("random_mask", TensorType(shape, "mask"), attributes=attributes)
    return Traced(tracer, tracer.add(node))
