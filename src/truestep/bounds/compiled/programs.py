"""Runs nodes as machine code, over arrays of any size and layout, in pieces and on every core."""

import copy
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import numpy as np

from truestep.bounds.compiled.lowering import Ends, Lowering
from truestep.bounds.compiled.machine import loaded_as, machine_for, rounds_upward
from truestep.bounds.compiled.nodes import Node
from truestep.bounds.compiled.tape import Given, Register
from truestep.bounds.compiled.upper import negated, pair_above
from truestep.bounds.interval import upward
from truestep.bounds.overriding import Unsupported
from truestep.core.cores import usable_cores

Item = TypeVar("Item")
Answer = TypeVar("Answer")

PIECE = 2**17  # elements

_is_paired = ContextVar("is_paired", default=False)


class Named(NamedTuple):
    """Stands in a leaf for an array that each run is given."""

    name: str
    dtype: np.dtype[Any]


@contextmanager
def working_at(precision: int) -> Iterator[None]:
    """For results of so many bits. Each end is a pair of doubles, unless one has bits to spare."""
    token = _is_paired.set(precision > 26)
    try:
        with upward():
            yield
    finally:
        _is_paired.reset(token)


def is_paired() -> bool:
    return _is_paired.get()


class Program:
    """Gives the arrays of each root, as a leaf holds them.

    A `brief` one gives a single array for each: where a test is surely true, or a real's upper end.
    """

    def __init__(self, roots: Sequence[Node], brief: bool = False) -> None:
        if not rounds_upward():
            raise Unsupported("a CPU whose rounding cannot be set")
        lowering = Lowering(is_paired())
        stores = [_stores(lowering, each, brief) for each in lowering.lower(roots)]
        listing, loads, numbers = lowering.tape.listing([x for each in stores for x in each])
        self._counts = list(map(len, stores))
        self._given = {at: x for at, x in enumerate(numbers) if isinstance(x, Given)}
        known = [math.nan if at in self._given else x for at, x in enumerate(numbers)]
        self._machine, self._numbers = machine_for(listing), np.array([*known, 0.0])
        self._parts = [lowering.parts[each] for each in loads]

    def given(self, parameters: Mapping[Any, Any]) -> "Program":
        """With an MPFR number for each parameter."""
        program = copy.copy(self)
        program._numbers = self._numbers.copy()
        for at, (name, sign, part) in self._given.items():
            value = parameters[name]
            program._numbers[at] = pair_above(value if sign > 0 else negated(value))[part]
        return program

    def run(self, vectors: Mapping[str, Any], length: int) -> list[Any]:
        """A brief program, on a vector for each of its names."""
        loaded = [_loadable(vectors[each.name]) for each in self._parts]
        results = self._machine.new_results(length)
        self._machine.run(loaded, self._numbers, results)
        return results

    def evaluate(self, named: Mapping[str, Any] | None = None) -> list[list[Any]]:
        """On the arrays that the leaves hold or name, broadcast together."""
        arrays = [named[x.name] if named and isinstance(x, Named) else x for x in self._parts]
        shape = np.broadcast_shapes(*(each.shape for each in arrays))
        sources, size = [np.broadcast_to(each, shape) for each in arrays], math.prod(shape)
        results = self._machine.new_results(size)

        def run(start: int) -> None:
            stop = min(start + PIECE, size)
            loaded = [_loadable(flat_slice(each, start, stop)) for each in sources]
            self._machine.run(loaded, self._numbers, [x[start:stop] for x in results])

        list(in_threads(run, range(0, size, PIECE)))
        shaped = (each.reshape(shape) for each in results)
        return [[next(shaped) for _ in range(count)] for count in self._counts]


def _stores(lowering: Lowering, root: Any, brief: bool) -> list[tuple[Register, str]]:
    if not isinstance(root, Ends):
        return [(each, "bool") for each in root[: 1 if brief else 2]]
    if brief:
        return [(lowering.upward.double(root.up), "float64")]
    parts = [root.up.head, root.down.head]
    if any(each.tail is not None for each in root):
        parts += [lowering.tape.number(0) if each.tail is None else each.tail for each in root]
    return [(each, "float64") for each in parts]


def _loadable(vector: Any) -> Any:
    return np.ascontiguousarray(
        vector, vector.dtype if loaded_as(vector.dtype) != "float32" else np.float32
    )


def flat_slice(array: Any, start: int, stop: int) -> Any:
    """Elements in C order, with no copy of more than about as many."""
    if array.flags.c_contiguous or array.ndim == 1:
        return array.reshape(-1)[start:stop]
    inner = array.size // len(array)
    first, last = start // inner, (stop - 1) // inner
    if inner <= stop - start:
        return array[first : last + 1].reshape(-1)[start - first * inner : stop - first * inner]
    spans = ((row, start - row * inner, stop - row * inner) for row in range(first, last + 1))
    return np.concatenate([flat_slice(array[x], max(a, 0), min(b, inner)) for x, a, b in spans])


_pools: dict[int, ThreadPoolExecutor] = {}  # by process, since a fork inherits no threads


def in_threads(function: Callable[[Item], Answer], items: Iterable[Item]) -> Iterator[Answer]:
    """The answers in order. It starts on all of the items at once."""
    items = list(items)
    if len(items) < 2 or usable_cores() < 2:
        return map(function, items)
    if (pool := _pools.get(os.getpid())) is None:
        pool = _pools[os.getpid()] = ThreadPoolExecutor(usable_cores(), "truestep-bounds")
    return pool.map(function, items)
