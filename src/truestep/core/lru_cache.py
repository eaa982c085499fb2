"""A cache whose caller supplies the key, where the arguments themselves cannot be one."""

from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Generic, TypeVar

Answer = TypeVar("Answer")


class LruCache(Generic[Answer]):
    """Holds the answers that were last asked for, up to `most` of them."""

    def __init__(self, most: int) -> None:
        self._holder: Callable[[Hashable], list[Answer]] = lru_cache(most)(lambda key: [])

    def get(self, key: Hashable | None, work_out: Callable[[], Answer]) -> Answer:
        """With no key, nothing is kept."""
        holder = [] if key is None else self._holder(key)
        if not holder:
            holder.append(work_out())
        return holder[0]
