"""Cuts steps into tiles, so that memory does not grow with the tensors.

Axes that must be cut alike form a dimension. A dimension is cut only if nothing works along it but
sums whose results are not spread along it again. Those are added up over its tiles.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from truestep.bounds.noise.steps import ADDITIVE, Step
from truestep.spec.arithmetic.expression import ordered

Axis = tuple[Step, int]
Tile = Mapping[Axis, range]  # for each dimension that is cut
Box = tuple[Any, ...]  # of slices

# In elements. A step of the usual size stays in the cache. Larger ones spare work on products.
_USUAL, _MOST_IN_A_STEP, _MOST_IN_A_RESULT = 2**18, 2**21, 2**19
_USUAL_IF_ELEMENTWISE = 2**16
_MOST_IN_ALL_STEPS = 2**28  # since the VJP of a loop keeps a value of each turn
ALIGNMENT = 16


def steps_of(roots: Sequence[Step]) -> list[Step]:
    return ordered(roots, lambda each: each.arguments)


@dataclass
class Tiling:
    """`summed` is the dimension, if any, over whose tiles the `sums` are added up."""

    dimensions: dict[Step, list[Axis | None]] = field(default_factory=dict)
    lengths: dict[Axis, int] = field(default_factory=dict)
    chunks: dict[Axis, int] = field(default_factory=dict)
    summed: Axis | None = None
    sums: frozenset[Step] = frozenset()
    peak: int = 0
    has_sums: bool = True

    def groups(self) -> list[list[Tile]]:
        """The tiles, together where they differ only along `summed`."""
        order = sorted(self.chunks, key=lambda each: each == self.summed)
        whole = [range(self.lengths[each]) for each in order]
        parts = [
            [each[at : at + self.chunks[name]] for at in each[:: self.chunks[name]]]
            for name, each in zip(order, whole, strict=True)
        ]
        tiles: list[Tile] = [dict(zip(order, x, strict=True)) for x in itertools.product(*parts)]
        count = len(parts[-1]) if self.summed else 1
        return [tiles[at : at + count] for at in range(0, len(tiles), count)]

    def sample(self) -> Tile:
        """The middle tile. With no sums, an eighth of it tells as much."""
        groups = self.groups()
        tile = dict((tiles := groups[len(groups) // 2])[len(tiles) // 2])
        for name in [] if self.has_sums else sorted(tile, key=lambda x: len(tile[x]))[-1:]:
            tile[name] = tile[name][: -(-len(tile[name]) // 8)]
        return tile

    def box(self, step: Step, tile: Tile) -> Box:
        if not tile:
            return tuple(slice(0, each) for each in step.shape)
        return tuple(
            slice(*(x * size // self.lengths[name] for x in (tile[name].start, tile[name].stop)))
            if name is not None and name in tile
            else slice(0, size)
            for name, size in zip(self.dimensions[step], step.shape, strict=True)
        )

    def is_summed(self, step: Step) -> bool:
        """Whether a result is known only after all the tiles of a group."""
        return self.summed is not None and self.summed not in self.dimensions[step]


def tilings(roots: Mapping[str, Sequence[Step]]) -> list[tuple[list[str], Tiling]]:
    """Results share their tiles and so their work, unless each alone takes far less memory."""
    joint = _Planner(list(roots.values())).tiling()
    if len(roots) > 1 and joint.peak > _MOST_IN_A_STEP:
        apart = [([name], _Planner([each]).tiling()) for name, each in roots.items()]
        if 2 * max(each.peak for _, each in apart) <= joint.peak:
            return apart
    return [(list(roots), joint)]


class _Planner:
    """Each result is the first of a list of roots, which are cut alike."""

    def __init__(self, roots: Sequence[Sequence[Step]]) -> None:
        self._results = [each[0] for each in roots]
        self._steps = steps_of([x for each in roots for x in each])
        self._held = [x for x in self._steps if x.op != "broadcast" or x in self._results]
        self._has_sums = any(each.op in ADDITIVE for each in self._steps)
        usual = _USUAL if self._has_sums else _USUAL_IF_ELEMENTWISE
        self._usual = min(usual, _MOST_IN_ALL_STEPS // len(self._steps))
        self._parent: dict[Axis, Axis] = {}
        self._whole: list[Axis] = []
        self._crossed: list[tuple[Axis, Step]] = []
        for result, *others in roots:
            for each, at in itertools.product(others, range(-len(result.shape), 0)):
                self._join((each, at), (result, at))

    def _find(self, axis: Axis) -> Axis:
        while (above := self._parent.get(axis, axis)) != axis:
            self._parent[axis] = axis = self._parent.get(above, above)
        return axis

    def _join(self, first: Axis, second: Axis) -> None:
        self._parent[self._find(first)] = self._find(second)

    def _link(self, step: Step) -> None:
        if step.op == "reshape":
            return self._link_reshape(step, step.arguments[0])
        if step.op == "take":
            return self._link_take(step)
        is_guard = step.op == "guard"
        for each in step.arguments:
            for at in (x for x in range(-len(each.shape), 0) if each.shape[x] > 1):
                if -at <= len(step.shape) and step.shape[at] == each.shape[at]:
                    self._join((each, at), (step, at))
                elif step.op in ADDITIVE:
                    self._join((each, at), (step.arguments[0], at))
                    self._crossed.append(((each, at), step))
                else:
                    assert step.axes or is_guard
                    self._whole.append((each, at))
        self._whole += [(step, -1)] * (step.op == "shares")
        return None

    def _link_reshape(self, *both: Step) -> None:
        """Axes that are merged or split can be cut along the first of them."""
        starts = [
            {math.prod(x.shape[:at]): (x, at) for at in range(-len(x.shape), 0) if x.shape[at] > 1}
            for x in both
        ]
        for mine, its in (starts, starts[::-1]):
            for before, axis in mine.items():
                self._join(axis, its[before]) if before in its else self._whole.append(axis)

    def _link_take(self, step: Step) -> None:
        """A source is cut only along the axes that the positions keep as they are."""
        positions, own, start = np.asarray(step.detail), np.indices(step.shape, sparse=True), 0
        for each in step.arguments:
            is_elsewhere = (positions < start) | (positions >= start + each.size)
            for at in (x for x in range(-len(each.shape), 0) if each.shape[x] > 1):
                alike = [x for x in range(-positions.ndim, 0) if step.shape[x] == each.shape[at]]
                if alike:
                    along = (positions - start) // math.prod(each.shape[at:][1:]) % each.shape[at]
                    alike = [x for x in alike if ((along == own[x]) | is_elsewhere).all()]
                if alike:
                    self._join((each, at), (step, alike[0]))
                else:
                    self._whole.append((each, at))
            start += each.size

    def tiling(self) -> Tiling:
        plan = Tiling(peak=max(each.size for each in self._held), has_sums=self._has_sums)
        if plan.peak <= self._usual:
            return plan
        for each in self._steps:
            self._link(each)
        for each in self._steps:
            axes = range(-len(each.shape), 0)
            own = [self._find((each, at)) if each.shape[at] > 1 else None for at in axes]
            plan.dimensions[each] = own
            for name, size in zip(own, each.shape, strict=True):
                if name:
                    plan.lengths[name] = math.gcd(plan.lengths.get(name, 0), size)
        sums = self._cuttable(plan)
        self._halve(plan, sums)
        plan.sums = frozenset(sums[plan.summed] if plan.summed else ())
        return plan

    def _cuttable(self, plan: Tiling) -> dict[Axis, set[Step]]:
        """The dimensions that may be cut, outermost first, each with the sums along it."""
        barred, sums = set(map(self._find, self._whole)), defaultdict[Axis, set[Step]](set)
        for axis, step in self._crossed:
            sums[self._find(axis)].add(step)
        for own in plan.dimensions.values():  # a square's two axes cannot be cut as one
            barred.update(x for x in own if x and own.count(x) > 1)
        found = {}
        for name in (x for each in (*self._results, *self._steps) for x in plan.dimensions[each]):
            if name is None or name in barred or name in found:
                continue
            later = set(sums[name])
            for each in self._steps:
                if later.intersection(each.arguments):
                    later.add(each)
            is_spread = any(name in plan.dimensions[each] for each in later)
            is_everywhere = all(name in plan.dimensions[each] for each in self._results)
            if not is_spread and (sums[name] or is_everywhere):
                found[name] = sums[name]
            barred.add(name)
        return found

    def _halve(self, plan: Tiling, sums: Mapping[Axis, set[Step]]) -> None:
        """Again and again, whichever dimension that adds least work."""
        kinds = Counter((x.size, tuple(filter(None, plan.dimensions[x]))) for x in self._held)

        def part(size: int, names: Sequence[Axis | None], chunks: Mapping[Axis, int]) -> float:
            return size * math.prod(
                [chunks[x] / plan.lengths[x] for x in names if x and x in chunks]
            )

        def memory(chunks: Mapping[Axis, int]) -> float:
            return sum(count * part(*kind, chunks) for kind, count in kinds.items())

        def work(chunks: Mapping[Axis, int]) -> float:
            return memory(chunks) * math.prod(plan.lengths[x] / y for x, y in chunks.items())

        while (peak := max(part(*kind, plan.chunks) for kind in kinds)) > self._usual:
            halved = {}
            for name in (x for x in sums if not sums[x] or plan.summed in (None, x)):
                half = -(-plan.chunks.get(name, plan.lengths[name]) // 2)
                chunks = plan.chunks | {name: half + -half % ALIGNMENT * (half > 2 * ALIGNMENT)}
                if memory(chunks) < 0.85 * memory(plan.chunks):
                    halved[name] = chunks
            if not halved:
                break
            least = min(map(work, halved.values()))
            name = next(x for x, chunks in halved.items() if work(chunks) < 1.05 * least)
            result = max(part(x.size, plan.dimensions[x], plan.chunks) for x in self._results)
            if peak <= _MOST_IN_A_STEP and result <= _MOST_IN_A_RESULT and least > 1.5 * work({}):
                break
            plan.chunks, plan.summed = halved[name], name if sums[name] else plan.summed
        plan.peak = round(peak)
