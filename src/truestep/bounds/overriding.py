"""Lets the error rules run on recorded numbers, for `compiled/`, as well as on MPFR's.

Most of a rule is operators, which serve both. A step that looks inside its numbers is
`overridable`, and `compiled/` registers what it is for its own.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np
from gmpy2 import mpfr

Function = TypeVar("Function", bound=Callable[..., Any])

_overrides: dict[Any, Callable[..., Any]] = {}
_NEVER_LAZY = frozenset({np.ndarray, np.bool_, bool, mpfr})  # a quick answer for most calls


class Lazy:
    """A tensor of numbers or of conditions that is not worked out yet, but has a known range."""

    __slots__ = ()
    floor: float
    ceiling: float


def is_lazy(value: Any) -> bool:
    """Also for an interval, a list or a dict that holds such a tensor."""
    if (kind := type(value)) in _NEVER_LAZY:
        return False
    if kind is dict or kind is list:
        return any(map(is_lazy, value.values() if kind is dict else value))
    if hasattr(value, "is_bounded"):
        return is_lazy(value.low) or is_lazy(value.high) or is_lazy(value.is_bounded)
    return isinstance(value, Lazy)


def overridable(function: Function) -> Function:
    @wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        chosen = _overrides[call] if _overrides and any(map(is_lazy, arguments)) else function
        return chosen(*arguments, **options)

    return cast(Function, call)


def overrides(function: Callable[..., Any]) -> Callable[[Function], Function]:
    def register(override: Function) -> Function:
        _overrides[function] = override
        return override

    return register
