"""Caches that are large for a check, which repeats its questions, and small for a training run."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache, wraps
from typing import Any, Generic, TypeVar, cast

Answer = TypeVar("Answer")
Function = TypeVar("Function", bound=Callable[..., Any])

_is_fleeting = ContextVar("is_fleeting", default=False)


@contextmanager
def fleeting() -> Iterator[None]:
    """For questions that soon stop recurring, as a step's do. Their answers go to small caches."""
    token = _is_fleeting.set(True)
    try:
        yield
    finally:
        _is_fleeting.reset(token)


def cached(most: int) -> Callable[[Function], Function]:
    """As `functools.lru_cache`, but it heeds `fleeting`."""

    def decorate(function: Function) -> Function:
        caches = [lru_cache(each)(function) for each in (most, max(most // 32, min(most, 64)))]

        @wraps(function)
        def call(*arguments: Any) -> Any:
            return caches[_is_fleeting.get()](*arguments)

        return cast(Function, call)

    return decorate


class LruCache(Generic[Answer]):
    """Its caller supplies the key, where the arguments themselves cannot be one."""

    def __init__(self, most: int) -> None:
        self._holder: Callable[[Hashable], list[Answer]] = cached(most)(lambda key: [])

    def get(self, key: Hashable | None, work_out: Callable[[], Answer]) -> Answer:
        """With no key, nothing is kept."""
        holder = [] if key is None else self._holder(key)
        if not holder:
            holder.append(work_out())
        return holder[0]
