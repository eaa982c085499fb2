"""Exact tests for arrays that share memory. They read no element, so they serve any device."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd
from types import SimpleNamespace
from typing import Any

import numpy as np

from truestep.impl.numbers import Array


def _address(view: Any) -> int:
    is_numpy = isinstance(view, np.ndarray)
    return int(view.__array_interface__["data"][0] if is_numpy else view.data.ptr)


def _axes(view: Array) -> list[tuple[int, int]]:
    """The (stride, length) of each axis that is longer than 1."""
    return [axis for axis in zip(view.strides, view.shape, strict=True) if axis[1] > 1]


def byte_bounds(view: Array) -> tuple[int, int]:
    """The first byte of an array that is not empty, and the one after its last."""
    reaches = [stride * (length - 1) for stride, length in _axes(view)]
    low = _address(view) + sum(each for each in reaches if each < 0)
    return low, low + sum(map(abs, reaches)) + view.itemsize


def reaches_into(edges: Sequence[int], low: int, high: int) -> bool:
    """Whether some bytes meet a range. `edges` has the start and the end of each range, rising."""
    passed = bisect_right(edges, low)
    return bool(passed % 2 or (passed < len(edges) and edges[passed] < high))


def _shadow(view: Array) -> Any:
    """A NumPy array at the same addresses. They may be a GPU's, so it must never be read."""
    layout = {"data": (_address(view), True), "shape": view.shape, "strides": view.strides}
    interface = {"version": 3, "typestr": f"|V{view.itemsize}", **layout}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _share(left: Array, right: Array) -> bool:
    return bool(left.size) and np.shares_memory(_shadow(left), _shadow(right))


class _Map:
    """A mark for each cell of the memory under some arrays.

    Marking takes time in proportion to their elements, where comparing pairs of interleaved views
    would take time in proportion to the square of their number.
    """

    def __init__(self, views: Sequence[Array], low: int, high: int) -> None:
        self._low = low
        self._unit = gcd(
            *(_address(view) - low for view in views),
            *(view.itemsize for view in views),
            *(stride for view in views for stride, _ in _axes(view)),
        )
        self.marks = np.zeros((high - low) // self._unit, bool)

    def under(self, view: Array) -> Array:
        axes = [*_axes(view), (self._unit, view.itemsize // self._unit)]
        return np.ndarray(
            [length for _, length in axes],
            bool,
            self.marks,
            (_address(view) - self._low) // self._unit,
            [stride // self._unit for stride, _ in axes],
        )


def overlaps_itself(view: Array) -> bool:
    if view.flags.c_contiguous or view.flags.f_contiguous:
        return False
    reach, nested = view.itemsize, True
    for stride, length in sorted((abs(stride), length) for stride, length in _axes(view)):
        nested &= stride >= reach
        reach += stride * (length - 1)
    if nested or view.nbytes > reach:
        return not nested
    memory = _Map([view], *byte_bounds(view))
    cells = memory.under(view)
    cells[...] = True
    return bool(np.count_nonzero(memory.marks) < cells.size)


def same_elements(left: Array, right: Array) -> bool:
    """Whether two arrays of one shape and dtype have each element at the same address."""
    return _address(left) == _address(right) and _axes(left) == _axes(right)


@dataclass
class _Cluster:
    """Arrays whose ranges of addresses run into each other."""

    low: int
    high: int
    members: list[int]


class Footprint:
    """Where a list of arrays lies in memory."""

    def __init__(self, views: Sequence[Array]) -> None:
        self._views = views
        self._clusters: list[_Cluster] = []
        bounds = [(*byte_bounds(view), index) for index, view in enumerate(views) if view.size]
        for low, high, index in sorted(bounds):
            if not self._clusters or low >= self._clusters[-1].high:
                self._clusters.append(_Cluster(low, high, []))
            cluster = self._clusters[-1]
            cluster.high = max(cluster.high, high)
            cluster.members.append(index)
        # The start and the end of each cluster, rising.
        self.edges = array("q", [edge for each in self._clusters for edge in (each.low, each.high)])

    def __reduce__(self) -> tuple[Any, ...]:
        return Footprint, (self._views,)  # copies of the arrays lie elsewhere

    def overlapping_pair(self) -> tuple[int, int] | None:
        """The indices of two of the arrays that share memory, if any do."""
        for cluster in self._clusters:
            if len(cluster.members) == 1:
                continue
            views = [self._views[index] for index in cluster.members]
            memory = _Map(views, cluster.low, cluster.high)
            for index, view in zip(cluster.members, views, strict=True):
                cells = memory.under(view)
                if cells.any():
                    other = next(each for each in self.sharing_with(view) if each != index)
                    return min(index, other), max(index, other)
                cells[...] = True
        return None

    def sharing_with(self, view: Array) -> list[int]:
        """The indices of the arrays that share memory with `view`."""
        low, high = byte_bounds(view)
        first = bisect_right(self.edges, low) // 2
        last = (bisect_left(self.edges, high) + 1) // 2
        near = (index for cluster in self._clusters[first:last] for index in cluster.members)
        return [index for index in near if _share(view, self._views[index])]
