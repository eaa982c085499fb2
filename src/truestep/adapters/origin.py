"""Where a target comes from."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any


@dataclass(frozen=True)
class Origin:
    """A callable, and the source text by which a reproduction reaches it."""

    value: Callable[..., Any]
    name: str
    imports: tuple[str, ...]
    file: str | None = None  # if it was loaded from one

    @property
    def unwrapped(self) -> Any:
        return self.value.func if isinstance(self.value, partial) else self.value

    @property
    def is_class(self) -> bool:
        return isinstance(self.unwrapped, type)
