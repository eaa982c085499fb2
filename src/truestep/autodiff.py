"""`trace` and `grad`: turn a function into a graph that runs on any backend."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from truestep.backends import get_backend
from truestep.core import attributes as read
from truestep.core.errors import UsageError
from truestep.core.formats import BINARY128, format_of
from truestep.graph.graphs import Graph
from truestep.graph.layouts import on_host
from truestep.graph.nodes import TensorType
from truestep.graph.reading import Seed, dtype_of, shape_of, type_of
from truestep.graph.state import State
from truestep.graph.tracing import record
from truestep.graph.values import Value
from truestep.impl.devices import common_device, to_host
from truestep.spec.backend import fractions


def trace(function: Callable[..., Any], *examples: Any) -> Graph:
    """Calls a function or a module once on traced values, and returns its graph.

    Each input is described by a shape (a tuple), a `TensorType`, or an example of it.
    """
    return Graph(record(function, examples), get_backend)


def value_and_grad(
    function: Callable[..., Any], argnums: int | tuple[int, ...] = 0, *, format: object = None
) -> Callable[..., tuple[Any, Any]]:
    """A function that returns the value of a scalar `function`, and its gradient at `argnums`.

    If `function` has parameters, a `State` goes before its arguments, and counts as argument 0.
    """
    return _Differentiated(function, argnums, format)


def grad(
    function: Callable[..., Any], argnums: int | tuple[int, ...] = 0, *, format: object = None
) -> Callable[..., Any]:
    """As `value_and_grad`, for the gradient alone."""
    both = value_and_grad(function, argnums, format=format)
    return lambda *arguments, **options: both(*arguments, **options)[1]


def rationals(values: Any) -> Any:
    """The exact values of an array in any format: a Fraction, or nested lists of them.

    A state, a dict or a tuple is converted item by item. NaN and infinities come as floats, and an
    exact result that is not rational as its `Enclosure`.
    """
    if values is None:
        return None
    if isinstance(values, Mapping):
        return {name: rationals(each) for name, each in values.items()}
    if isinstance(values, tuple):
        return tuple(map(rationals, values))
    shape_of(values := to_host(values), "the argument of rationals")
    return fractions(np.asarray(values, None if hasattr(values, "dtype") else object)).tolist()


class _Differentiated:
    """A function that gives the value of another and its gradient."""

    def __init__(self, function: Callable[..., Any], argnums: Any, format: object) -> None:
        if not callable(function):
            raise UsageError(f"only a function or a module has a gradient, not {function!r}")
        self._function, self._positions = function, read.integers("argnums", argnums)
        self._gives_tuple = isinstance(argnums, tuple | list)
        self._format = format
        if format is not None:
            get_backend(format)  # an unknown one is refused now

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
        graph = trace(self._function, *_types(inputs, varied))
        state = self._in_the_format(arguments[0]) if first else self._empty_state(graph, inputs)
        if training and graph._program.updates:
            raise UsageError("the new running statistics would be lost; use trace and Graph.grad")
        run = graph._grad(state, inputs, varied, training, seed)
        found = [run.grads] * first + list(run.input_grads or ())
        grads = tuple(found[at] for at in self._positions)
        return run.output, grads if self._gives_tuple else grads[0]

    def _in_the_format(self, state: State) -> State:
        if self._format is None or get_backend(self._format).format == state.format:
            return state
        raise UsageError(f"the state is in {state.format or 'exact numbers'}, not {self._format}")

    def _empty_state(self, graph: Graph, inputs: Sequence[Any]) -> State:
        if graph._program.initializers:
            raise UsageError("the function has parameters, so its first argument must be a State")
        device = common_device((f"input {at}", each) for at, each in enumerate(inputs))
        format = _format_of(inputs) if self._format is None else self._format
        return graph.init(format, device=device)


def _types(inputs: Sequence[Any], varied: Sequence[int]) -> list[TensorType]:
    """An input whose gradient is wanted is real, even if it is an array of integers."""
    types = [type_of(each, f"input {at}") for at, each in enumerate(inputs)]
    return [TensorType(each.shape) if at in varied else each for at, each in enumerate(types)]


def _format_of(inputs: Sequence[Any]) -> object:
    """The arrays' format. With no such array it is float64 for a Python float, and else exact."""
    dtypes = dict.fromkeys(dtype_of(x) for x in inputs if hasattr(x, "dtype"))
    floats = [each for each in dtypes if each.kind not in "Obiu"]
    if len(floats) > 1:
        raise UsageError(f"the inputs are in {floats[0]} and {floats[1]}; choose one with format=")
    if floats and floats[0].itemsize == 16 and floats[0] == get_backend(BINARY128).tensor(0).dtype:
        return BINARY128
    if floats:
        return format_of(np.empty(0, floats[0]), "with no format=, an input")
    plain = (np.array(on_host(each), dtype=object).flat for each in inputs)
    return "float64" if any(isinstance(x, float) for each in plain for x in each) else "exact"
