"""Modules, and the parameters that they declare. Neither holds numbers: a `State` does."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from truestep.core import attributes as read
from truestep.core.errors import UsageError
from truestep.core.shapes import Shape
from truestep.graph.nodes import EntryRole, Node, TensorType
from truestep.graph.reading import read_label, read_reals
from truestep.graph.values import TracedValue, Tracer, Value, active_tracer, by_mode, node_of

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
        new = TracedValue(tracer, node_of(tracer, value, "a statistic")).detach()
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


class Module:
    """Subclass it, set parameters and modules as attributes, and write `forward`.

    They may be in lists, tuples and dicts too. State entries are named by their path from the
    outermost module, as in torch.
    """

    def forward(self, *inputs: Any, **options: Any) -> Any:
        raise UsageError(f"{type(self).__name__} needs a forward method")

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        tracer = active_tracer(f"calling a {type(self).__name__}")
        outer, path = tracer.scope, register_module(tracer, self)
        tracer.scope = path or outer
        try:
            result = self.forward(*inputs, **options)
        finally:
            tracer.scope = outer
        if path and isinstance(result, Value):
            node = tracer.names[path] = result._node(tracer)
            tracer.nodes[node].label = tracer.nodes[node].label or path
        return result

    def _members(self) -> Mapping[Any, Any]:
        return vars(self)


class Sequential(Module):
    """Applies modules, or any functions of one value, in turn. They are named 0, 1, and so on."""

    def __init__(self, *layers: Callable[..., Any]) -> None:
        for layer in layers:
            if isinstance(layer, type) or not callable(layer):
                raise UsageError(f"Sequential takes layers such as ReLU(), not {layer!r}")
        self.layers = layers

    def forward(self, input: Any) -> Any:
        for layer in self.layers:
            input = layer(input)
        return input

    def __getitem__(self, position: int) -> Any:
        return self.layers[position]

    def __len__(self) -> int:
        return len(self.layers)

    def _members(self) -> Mapping[Any, Any]:
        return {**dict(enumerate(self.layers)), **vars(self)}


def register_module(tracer: Tracer, module: Module) -> str:
    """The module's path. One that no module of this trace holds becomes an outermost one."""
    if id(module) not in tracer.paths:
        tracer.paths.update((id(each), (each, path)) for path, each in _walk("", module, set()))
    return tracer.paths[id(module)][1]


def _walk(path: str, item: Any, seen: set[int]) -> Iterator[tuple[str, Module | Parameter]]:
    """Each module and parameter in `item`. One that is shared keeps its first path."""
    if not isinstance(item, Module | Parameter | list | tuple | dict) or id(item) in seen:
        return
    seen.add(id(item))
    if isinstance(item, Module | Parameter):
        yield path, item
    if not isinstance(item, Parameter):
        held = item._members() if isinstance(item, Module) else item
        for key, member in held.items() if isinstance(held, Mapping) else enumerate(held):
            yield from _walk(f"{path}.{key}" if path else str(key), member, seen)
