"""Shows how far a long call has come, on a terminal."""

import sys
import time
from collections.abc import Iterator
from typing import TypeVar

Item = TypeVar("Item")

_PATIENCE = 2.0  # seconds


def with_progress(tiles: Iterator[Item], count: int, what: str = "tiles") -> Iterator[Item]:
    began = time.monotonic()
    for done, each in enumerate(tiles, 1):
        yield each
        if done < count and time.monotonic() - began > _PATIENCE and sys.stderr.isatty():
            from rich.console import Console
            from rich.progress import track

            shown = {"console": Console(stderr=True), "transient": True, "completed": done}
            yield from track(tiles, f"truestep is judging {what}", count, **shown)  # type: ignore[arg-type]
