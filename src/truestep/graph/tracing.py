"""Runs a function once on traced values, and keeps what it did."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from truestep.core.errors import UsageError
from truestep.graph.modules import Module, Parameter, register_module
from truestep.graph.nodes import Entry, Node, TensorType, TracedProgram
from truestep.graph.reading import type_of
from truestep.graph.values import ACTIVE, TracedValue, Tracer, Value, common_format, node_of


def record(function: Callable[..., Any], examples: Sequence[Any]) -> TracedProgram:
    tracer = Tracer()
    inputs = []
    for name, example in zip(_input_names(function, len(examples)), examples, strict=True):
        inputs.append(tracer.add(Node("input", _declared(example, f"the input {name}"))))
        tracer.label(inputs[-1], name)
    if isinstance(owner := getattr(function, "__self__", None), Module):
        register_module(tracer, owner)
    token = ACTIVE.set(tracer)
    try:
        result = function(*(TracedValue(tracer, each) for each in inputs))
    finally:
        ACTIVE.reset(token)
    return _program(tracer, inputs, result)


def _input_names(function: Callable[..., Any], count: int) -> list[str]:
    if isinstance(function, type) or not callable(function):
        raise UsageError(f"only a function or a module can be traced, not {function!r}")
    try:
        signature = inspect.signature(
            function.forward if isinstance(function, Module) else function
        )
    except ValueError:
        return [f"input{at}" for at in range(count)]
    try:
        bound = signature.bind(*range(count)).arguments
    except TypeError as error:
        raise UsageError(f"the function cannot take {count} input(s): {error}") from None
    names: list[str] = []
    for name, taken in bound.items():
        names += [f"{name}{at}" for at in range(len(taken))] if type(taken) is tuple else [name]
    return names


def _declared(example: Any, what: str) -> TensorType:
    if isinstance(example, TensorType):
        return example
    return TensorType(example) if isinstance(example, tuple) else type_of(example, what)


def _program(tracer: Tracer, inputs: Sequence[int], result: Any) -> TracedProgram:
    gives_tuple = isinstance(result, tuple | list)
    results = result if gives_tuple else [result]
    if not results or any(
        each is None or isinstance(each, dict | tuple | list) for each in results
    ):
        raise UsageError(f"the function must return a value or a tuple of values, not {result!r}")
    outputs = [node_of(tracer, each, "the function's result") for each in results]
    parameters = _named_parameters(tracer)
    reads = {
        name: tracer.reads[id(x)][1] for name, x in parameters.items() if id(x) in tracer.reads
    }
    for name, index in reads.items():
        tracer.nodes[index].label = name
    return TracedProgram(
        nodes=tracer.nodes,
        inputs=inputs,
        outputs=outputs,
        gives_tuple=gives_tuple,
        names={**reads, **tracer.names},
        initializers={Entry(name, x.shape, x.role): x.init for name, x in parameters.items()},
        reads=reads,
        updates={n: tracer.latest[id(x)] for n, x in parameters.items() if id(x) in tracer.latest},
        format=common_format([node.type for node in tracer.nodes]),
        has_modes=any(node.name == "by_mode" for node in tracer.nodes),
        cannot_train=tracer.cannot_train,
    )


def _named_parameters(tracer: Tracer) -> dict[str, Parameter]:
    """The modules' parameters, used or not, and then those that are in no module."""
    held = [pair for pair in tracer.paths.values() if isinstance(pair[0], Value)]
    alone = [(x, x.name) for x, _ in tracer.reads.values() if id(x) not in tracer.paths]
    parameters: dict[str, Parameter] = {}
    for parameter, name in (*held, *alone):
        if name is None:
            raise UsageError(f"{parameter!r} is in no module that was called, so it needs a name=")
        if parameters.setdefault(name, parameter) is not parameter:
            raise UsageError(
                f"two parameters are named {name!r}; hold their layers in one Module or Sequential"
            )
    return parameters
