"""Reads the signatures of users' functions and classes."""

import inspect
from collections.abc import Callable, Iterable
from functools import partial
from inspect import Parameter
from typing import Any


def signature_of(function: Callable[..., Any]) -> list[Parameter] | None:
    """None if it publishes none. A class's own may be hidden by a metaclass or a `__new__`."""
    given = function if isinstance(function, partial) else partial(function)
    kind: Any = given.func
    if isinstance(kind, type) and inspect.isfunction(kind.__init__):  # type: ignore[misc]
        function = partial(kind.__init__, None, *given.args, **given.keywords)  # type: ignore[misc]
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return None


def named(parameters: Iterable[Parameter]) -> dict[str, Parameter]:
    """All but `*args` and `**kwargs`."""
    return {x.name: x for x in parameters if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)}


def annotation_of(parameter: Parameter) -> str:
    return str(getattr(parameter.annotation, "__name__", parameter.annotation))
