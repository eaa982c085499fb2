"""Simpler numbers, shapes, layouts and lists, for a case to shrink to."""

import math
from collections.abc import Iterator
from typing import Any, TypeVar

from truestep.core.shapes import Shape

Item = TypeVar("Item")


def subsets(count: int) -> Iterator[list[int]]:
    """Shorter runs of indices, none empty: halves first, then all but one."""
    every = list(range(count))
    if count > 1:
        yield from (every[: count // 2], every[count // 2 :])
        yield from (every[:index] + every[index + 1 :] for index in reversed(every))


def smaller_numbers(number: int) -> list[int]:
    """0, 1, and then numbers that close in on `number` from below."""
    closing = (number - (number >> shift) for shift in range(1, number.bit_length()))
    return [each for each in dict.fromkeys((0, 1, *closing)) if each < number]


def smaller_shapes(shape: Shape) -> Iterator[Shape]:
    if len(shape) > 1:
        yield (math.prod(shape),)
    for axis, size in enumerate(shape):
        yield from (with_item(shape, axis, smaller) for smaller in smaller_numbers(size)[1:])


def plainer_layouts(layouts: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    yield ("contiguous",) * len(layouts)
    yield from (with_item(layouts, index, "contiguous") for index in range(len(layouts)))


def with_item(items: tuple[Item, ...], index: int, item: Any) -> tuple[Item, ...]:
    return (*items[:index], item, *items[index + 1 :])
