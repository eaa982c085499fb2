"""Declarations of state entries. They hold no numbers: a `State` does."""

from collections.abc import Callable
from typing import Any

import numpy as np

from truestep.core import attributes as read
from truestep.core.errors import UsageError
from truestep.core.shapes import Shape
from truestep.graph.modes import by_mode
from truestep.graph.nodes import EntryRole, Node
from truestep.graph.reading import read_label, read_reals
from truestep.graph.tensor_types import TensorType
from truestep.graph.tracer import Tracer, active_tracer
from truestep.graph.values import Traced, Value, node_of

Initializer = Callable[[np.random.Generator, Shape], Any]


class Parameter(Value):
    """An entry of the state, which acts as a traced value.

    `init` is a number, an array, or a function of a NumPy generator and the shape. In a module, the
    entry is named after the attribute; elsewhere it needs a `name`.
    """

    def __init__(
        self,
        shape: int | Shape,
        init: Initializer | Any = 0,
        *,
        frozen: bool = False,
        name: str | None = None,
        format: object = None,
    ) -> None:
        self._type = TensorType(shape, "real", format)
        self.init = init if callable(init) else read_reals(init, "init")
        self.role: EntryRole = "frozen" if read.flag("frozen", frozen) else "trainable"
        self.name = None if name is None else read_label(name)

    @property
    def type(self) -> TensorType:
        return self._type

    def _node(self, tracer: Tracer) -> int:
        if id(self) not in tracer.reads:
            _, label = tracer.paths.get(id(self), (self, self.name))
            tracer.reads[id(self)] = self, tracer.add(Node("state", self._type, label=label))
        return tracer.latest.get(id(self), tracer.reads[id(self)][1])

    def __repr__(self) -> str:
        return f"<{self.__class__.__name__} {self._type}>"


class Statistic(Parameter):
    """A running statistic: an entry with no gradient, which runs in training update."""

    def __init__(
        self, shape: int | Shape, init: Initializer | Any = 0, *, name: str | None = None
    ) -> None:
        super().__init__(shape, init, name=name)
        self.role = "statistic"

    def update(self, value: Any) -> None:
        """In training, `value` is the statistic from here on, and in the state that is returned."""
        tracer = active_tracer("update")
        new = Traced(tracer, node_of(tracer, value, "a statistic")).detach()
        if (new.shape, new.type.kind) != (self.shape, "real"):
            raise UsageError(f"{self!r} cannot be updated to {new.type}")
        tracer.latest[id(self)] = by_mode(new, self)._node(tracer)


def uniform(bound: float) -> Initializer:
    """Draws from −`bound` to `bound`."""
    limit = float(read.not_negative("bound", bound))
    return lambda generator, shape: generator.uniform(-limit, limit, shape)


def normal(std: float = 1.0) -> Initializer:
    """Draws around 0."""
    spread = float(read.not_negative("std", std))
    return lambda generator, shape: generator.normal(0, spread, shape)
