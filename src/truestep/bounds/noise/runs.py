"""Runs the steps of an op over its tiles: once as they are true, and again with their roundings."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from truestep.bounds.noise.arithmetic import OPERATIONS, PILOT_RUNS, Array, Place, ranked
from truestep.bounds.noise.steps import is_narrow
from truestep.bounds.noise.tasks import THOROUGH, TRUE, Mode, Plan, Task
from truestep.bounds.noise.tiles import Box, Tile
from truestep.bounds.verdict import MOST_UNDECIDED
from truestep.core.profiles import Assumptions
from truestep.core.subnormals import keeping_subnormals

BATCH = 8


class Piece(NamedTuple):
    """A box of one output. `magnitude` comes with a single run, to steady it."""

    output: str
    box: Box
    true: Array
    runs: Array
    magnitude: Array | None
    understated: float


class Simulation:
    """The runs of a plan on some inputs.

    One run is a glance: it takes one form of each value, in the cheapest arithmetic, and leaves out
    whatever can only add noise. More runs take the noisiest form for each element, in float64.
    """

    def __init__(self, plan: Plan, inputs: Mapping[str, Array], assumed: Assumptions) -> None:
        self.names, self.groups = plan.names, plan.tiling.groups()
        self.has_chosen = not plan.has_forms
        self._plan, self._lowering, self._tiling = plan, plan.lowering, plan.tiling
        self._inputs, self._choices = inputs, dict[Any, int]()
        is_short = is_narrow(assumed.compute) or is_narrow(assumed.result_format)
        self._glancing, self._glance = np.float32 if is_short else np.float64, Mode("glance")
        self.understated = dict.fromkeys(self.names, 1.0)  # times the noise that a glance shows
        self.first_run = 0  # of those that glances take

    def is_summed(self, name: str) -> bool:
        return self._tiling.is_summed(self._lowering.values[name])

    def box(self, name: str, group: int, at: int) -> Box:
        return self._tiling.box(self._lowering.values[name], self.groups[group][at])

    def choose_forms(self) -> None:
        """Two thorough runs of one tile find the noisiest forms, and how much a glance leaves out.

        Without this, a glance takes the first forms.
        """
        self.has_chosen, tile = True, self._tiling.sample()

        def evaluated(mode: Mode, runs: int) -> list[Array]:
            roots = [self._plan.task(self._lowering.values[each], mode) for each in self.names]
            return self._evaluate(roots, tile, range(runs), {})

        pilot = evaluated(THOROUGH, PILOT_RUNS)
        self._glance = Mode("glance", frozenset(self._choices.items()))
        found = pilot, evaluated(self._glance, 1), evaluated(TRUE, 1)
        for name, thorough, glance, true in zip(self.names, *found, strict=True):
            logs = np.log(abs(thorough[:1] - true) / abs(glance - true))  # on the same grids
            factor = float(np.exp(logs[np.isfinite(logs)].sum() / (np.isfinite(logs).sum() + 2)))
            is_undecided = np.mean(np.isfinite(true) & ~np.isfinite(thorough)) > MOST_UNDECIDED
            self.understated[name] = math.inf if is_undecided else max(factor, 1.0)

    def tile(
        self, names: Collection[str], group: int, at: int, runs: int
    ) -> tuple[list[Piece], list[Array]]:
        """The pieces of the outputs that lie along it, and its part of the others' sums."""
        along, tile = [each for each in names if not self.is_summed(each)], self.groups[group][at]
        roots = self._roots(along, runs)
        batches = self._batches((group + at / len(self.groups[0])) / len(self.groups), runs)
        values = self._in_batches([*roots, *self._sums(names, runs)], tile, batches, {})
        return self._pieces(along, tile, values[: len(roots)], runs), values[len(roots) :]

    def finish(
        self, names: Collection[str], group: int, runs: int, sums: Sequence[Array]
    ) -> list[Piece]:
        """The pieces of the other outputs, from their `sums` over the group."""
        summed, tile = [each for each in names if self.is_summed(each)], self.groups[group][0]
        given = dict(zip(self._sums(names, runs), sums, strict=True))
        batches = self._batches(group / len(self.groups), runs)
        values = self._in_batches(self._roots(summed, runs), tile, batches, given)
        return self._pieces(summed, tile, values, runs)

    def _batches(self, position: float, runs: int) -> list[range]:
        """A glance takes another run in each eighth, which shows how far whole eighths can lean."""
        if runs == 1:
            return [range(first := int(8 * position) + self.first_run, first + 1)]
        return [range(start, start + BATCH) for start in range(0, runs, BATCH)]

    def _roots(self, names: Collection[str], runs: int) -> list[Task]:
        values, magnitudes = self._lowering.values, self._lowering.magnitudes
        if runs > 1:
            return [self._plan.task(values[x], mode) for x in names for mode in (TRUE, THOROUGH)]
        modes = ((values, TRUE), (values, self._glance), (magnitudes, self._glance))
        return [self._plan.task(steps[x], mode) for x in names for steps, mode in modes]

    def _sums(self, names: Collection[str], runs: int) -> list[Task]:
        roots = self._roots([each for each in names if self.is_summed(each)], runs)
        return self._plan.sums(tuple(roots))

    def _pieces(
        self, names: Sequence[str], tile: Tile, values: Sequence[Array], runs: int
    ) -> list[Piece]:
        pieces, given = [], iter(values)
        for name in names:
            box = self._tiling.box(self._lowering.values[name], tile)
            shape = tuple(each.stop - each.start for each in box)
            true, noisy, *magnitude = (
                np.broadcast_to(ranked(next(given), len(shape) + 1), (count, *shape))
                for count in (1, runs, 1)[: 2 + (runs == 1)]
            )
            unsure = 1 + (2 * runs) ** -0.5  # one deviation of a spread that so many runs measure
            steadying = (magnitude[0][0], self.understated[name]) if magnitude else (None, unsure)
            pieces.append(Piece(name, box, true[0], noisy, *steadying))
        return pieces

    def _in_batches(
        self, roots: Sequence[Task], tile: Tile, batches: list[range], given: Mapping[Task, Array]
    ) -> list[Array]:
        found = []
        for runs in batches:
            part = {k: x if len(x) == 1 else x[runs.start : runs.stop] for k, x in given.items()}
            found.append(self._evaluate(roots, tile, runs, part))
        return found[0] if len(found) == 1 else list(map(_joined, zip(*found, strict=True)))

    def _evaluate(
        self, roots: Sequence[Task], tile: Tile, runs: range, given: Mapping[Task, Array]
    ) -> list[Array]:
        is_thorough = len(runs) > 1
        draws = self._plan.draws(runs)
        dtype = np.float64 if len(runs) == BATCH else self._glancing
        place = Place(self._inputs, self._tiling, tile, dtype, is_thorough, draws, self._choices)
        values = dict(given)
        with keeping_subnormals(), np.errstate(all="ignore"):
            for task, done in self._plan.schedule(tuple(roots), tuple(given)):
                arrays = [ranked(values[each], task.rank) for each in task.arguments]
                values[task] = OPERATIONS[task.op](place, task.step, *arrays)
                for each in done:
                    del values[each]
        return [values[each] for each in roots]


def _joined(batches: Sequence[Array]) -> Array:
    if all(len(each) == 1 for each in batches):
        return batches[0]
    return np.concatenate([np.broadcast_to(x, (BATCH, *x.shape[1:])) for x in batches])
