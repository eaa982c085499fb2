"""A function together with its gradient."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from truestep.core import attributes as read
from truestep.core.errors import UsageError
from truestep.core.formats import BINARY128, format_of
from truestep.graph.graphs import Graph
from truestep.graph.layouts import Backends
from truestep.graph.places import on_host
from truestep.graph.reading import Seed, dtype_of
from truestep.graph.state import State
from truestep.graph.tensor_types import TensorType, type_of
from truestep.graph.tracing import record
from truestep.graph.values import Value

# Gives the one device of some named values.
FindDevice = Callable[[Iterable[tuple[str, object]]], object]


class Differentiated:
    def __init__(
        self,
        function: Callable[..., Any],
        argnums: Any,
        format: object,
        backends: Backends,
        find_device: FindDevice,
    ) -> None:
        if not callable(function):
            raise UsageError(f"only a function or a module has a gradient, not {function!r}")
        self._function, self._positions = function, read.integers("argnums", argnums)
        self._gives_tuple = isinstance(argnums, tuple | list)
        self._format, self._backends, self._find_device = format, backends, find_device
        if format is not None:
            backends(format)

    def __call__(
        self, *arguments: Any, training: bool | None = None, seed: Seed | None = None
    ) -> tuple[Any, Any]:
        if any(isinstance(each, Value) for each in arguments):
            raise UsageError(
                "a gradient cannot be taken inside a trace, so none is of second order"
            )
        if not all(0 <= at < len(arguments) for at in self._positions):
            raise UsageError(f"argnums {self._positions} do not fit {len(arguments)} argument(s)")
        first = int(bool(arguments) and isinstance(arguments[0], State))
        inputs = arguments[first:]
        varied = tuple(at - first for at in self._positions if at >= first)
        # Each call traces again, because what the function closes over may have changed.
        graph = Graph(record(self._function, _types(inputs, varied)), self._backends)
        state = self._fitting(arguments[0]) if first else self._empty_state(graph, inputs)
        if training and graph._program.updates:
            raise UsageError("the new running statistics would be lost; use trace and Graph.grad")
        run = graph._grad(state, inputs, varied, training, seed)
        found = [run.grads] * first + list(run.input_grads or ())
        grads = tuple(found[at] for at in self._positions)
        return run.output, grads if self._gives_tuple else grads[0]

    def _fitting(self, state: State) -> State:
        if self._format is None or self._backends(self._format).format == state.format:
            return state
        raise UsageError(f"the state is in {state.format or 'exact numbers'}, not {self._format}")

    def _empty_state(self, graph: Graph, inputs: Sequence[Any]) -> State:
        if graph._program.initializers:
            raise UsageError("the function has parameters, so its first argument must be a State")
        device = self._find_device((f"input {at}", each) for at, each in enumerate(inputs))
        format = _format_of(inputs, self._backends) if self._format is None else self._format
        return graph.init(format, device=device)


def _types(inputs: Sequence[Any], varied: Sequence[int]) -> list[TensorType]:
    """An input whose gradient is wanted is real, even if it is an array of integers."""
    types = [type_of(each, f"input {at}") for at, each in enumerate(inputs)]
    return [TensorType(each.shape) if at in varied else each for at, each in enumerate(types)]


def _format_of(inputs: Sequence[Any], backends: Backends) -> object:
    """That of the floating-point arrays. Failing those, float64 for a Python float, else exact."""
    dtypes = dict.fromkeys(dtype_of(x) for x in inputs if hasattr(x, "dtype"))
    floats = [each for each in dtypes if each.kind not in "Obiu"]
    if len(floats) > 1:
        raise UsageError(f"the inputs are in {floats[0]} and {floats[1]}; choose one with format=")
    if floats and floats[0].itemsize == 16 and floats[0] == backends(BINARY128).tensor(0).dtype:
        return BINARY128
    if floats:
        return format_of(np.empty(0, floats[0]), "with no format=, an input")
    plain = (np.array(on_host(each), dtype=object).flat for each in inputs)
    return "float64" if any(isinstance(x, float) for each in plain for x in each) else "exact"
