"""Modules: functions that declare their own parameters."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from truestep.core.errors import UsageError
from truestep.graph.parameters import Parameter
from truestep.graph.tracer import Tracer, active_tracer
from truestep.graph.values import Value


class Module:
    """Subclass it, set parameters and modules as attributes, and write `forward`.

    They may be in lists, tuples and dicts too. State entries are named by their path from the
    outermost module, as in torch.
    """

    def forward(self, *inputs: Any, **options: Any) -> Any:
        raise UsageError(f"{type(self).__name__} needs a forward method")

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        tracer = active_tracer(f"calling a {type(self).__name__}")
        outer, path = tracer.scope, adopt(tracer, self)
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


def adopt(tracer: Tracer, module: Module) -> str:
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
