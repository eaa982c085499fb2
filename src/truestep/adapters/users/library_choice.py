"""Which library's arrays a user's function probably takes. A probe has the last word."""

import inspect
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from types import CodeType, ModuleType
from typing import Any

from truestep.adapters.op_request import LIBRARY_NAMES
from truestep.adapters.origin import Origin
from truestep.adapters.users.numpy_vjp import has_backward

_PACKAGES = {"torch": "torch", "jax": "jax", "jaxlib": "jax", "optax": "jax", "numpy": "numpy"}
_DEPTH = 3  # of helpers that call helpers


def likely_libraries(origin: Origin) -> list[str]:
    """Those that its type, its annotations, its code and its module point to; then the others."""
    function = origin.value
    annotations = str(getattr(_plain(function), "__annotations__", ""))
    signs: list[set[str | None]] = [
        {_library_of(function), _library_of(_plain(function))},
        {name for name in LIBRARY_NAMES if f"{name}." in annotations},
        set(_used(function, _DEPTH)),
        {"numpy" if has_backward(origin) else None},
        {_library_of(x) for x in getattr(_plain(function), "__globals__", {}).values()},
    ]
    pointed = [name for found in signs for name in LIBRARY_NAMES if name in found]
    return list(dict.fromkeys([*pointed, *(x for x in reversed(LIBRARY_NAMES) if find_spec(x))]))


def _library_of(value: Any) -> str | None:
    is_module = isinstance(value, ModuleType)
    homes = [value.__name__] if is_module else [type(value).__module__]
    if inspect.isroutine(value) or isinstance(value, type):
        homes.append(getattr(value, "__module__", ""))
    packages = (str(each).partition(".")[0] for each in homes)
    return next((_PACKAGES[each] for each in packages if each in _PACKAGES), None)


def _plain(function: Any) -> Any:
    """The Python function inside a partial, a decorator or a callable object."""
    if isinstance(function, partial):
        return _plain(function.func)
    function = inspect.unwrap(function)
    return function if inspect.isroutine(function) else type(function).__call__


def _used(function: Any, depth: int) -> Iterator[str | None]:
    """The libraries of the globals that its code names, and of those of the helpers it calls."""
    function = _plain(function)
    if not isinstance(code := getattr(function, "__code__", None), CodeType):
        return
    names = set(_names(code))
    yield from (_PACKAGES.get(name) for name in names)  # an import inside the function
    for value in (function.__globals__[name] for name in names & set(function.__globals__)):
        yield _library_of(value)
        if depth and inspect.isfunction(value):
            yield from _used(value, depth - 1)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)
