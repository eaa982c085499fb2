"""Lets the error rules run on the recorded numbers of the fast engines, as well as on MPFR's.

Most of a rule is operators, which serve all of them. A step that looks inside its numbers is
`overridable`, and each engine registers what that step is for its own.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np
from gmpy2 import mpfr

Function = TypeVar("Function", bound=Callable[..., Any])

_overrides: dict[tuple[Any, type | None], Callable[..., Any]] = {}
_NEVER_LAZY = frozenset({np.ndarray, np.bool_, bool, mpfr})  # a quick answer for most calls


class Unsupported(Exception):
    """A fast engine does not offer this, and leaves it to the exact one."""


class Lazy:
    """A tensor of numbers or of conditions that is not worked out yet, but has a known range.

    Each engine has one direct subclass.
    """

    __slots__ = ()
    floor: float
    ceiling: float


def lazy_kind(value: Any) -> type | None:
    """That subclass, also for an interval, a list, a tuple or a dict that holds such a tensor."""
    if (kind := type(value)) in _NEVER_LAZY:
        return None
    if kind is dict or kind is list or kind is tuple:
        return next(filter(None, map(lazy_kind, value.values() if kind is dict else value)), None)
    if hasattr(kind, "is_point"):
        return lazy_kind(value.low) or lazy_kind(value.high) or lazy_kind(value.is_bounded)
    return kind.__mro__[-3] if isinstance(value, Lazy) else None


def overridable(function: Function) -> Function:
    @wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        return _overrides.get((call, lazy_kind(arguments)), function)(*arguments, **options)

    return cast(Function, call)


def overrides(function: Callable[..., Any], kind: type[Lazy]) -> Callable[[Function], Function]:
    def register(override: Function) -> Function:
        _overrides[function, kind] = override
        return override

    return register
