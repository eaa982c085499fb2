"""Runs the steps of an op over its tiles: once as they are true, and again with their roundings."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from truestep.bounds.noise.arithmetic import OPERATIONS, PILOT_RUNS, Array, Place, ranked
from truestep.bounds.noise.steps import ONLY_IF_THOROUGH, Lowering, Step, is_narrow
from truestep.bounds.noise.tiles import Box, Tile, Tiling, steps_of
from truestep.bounds.verdict import MOST_UNDECIDED
from truestep.core.profiles import Assumptions
from truestep.core.subnormals import keeping_subnormals
from truestep.spec.arithmetic.expression import ordered

BATCH, MOST_RUNS = 8, 32
_ONLY_IN_RUNS = ("round", "drift", "running_squares", "noisiest")


class Piece(NamedTuple):
    """A box of one output. `magnitude` comes with a single run, to steady it."""

    output: str
    box: Box
    true: Array
    runs: Array
    magnitude: Array | None
    understated: float


@dataclass(frozen=True, eq=False, slots=True)
class _Task:
    step: Step
    op: str
    arguments: tuple["_Task", ...]
    rank: int  # that its arguments must have


class Simulation:
    """Some outputs of a lowering, in one tiling.

    One run is a glance: it takes one form of each value, in the cheapest arithmetic, and leaves out
    whatever can only add noise. More runs take the noisiest form for each element, in float64.
    """

    def __init__(
        self,
        lowering: Lowering,
        names: Sequence[str],
        tiling: Tiling,
        inputs: Mapping[str, Array],
        assumed: Assumptions,
    ) -> None:
        self.names, self.groups = names, tiling.groups()
        self._lowering, self._tiling, self._inputs = lowering, tiling, inputs
        self._is_narrow = is_narrow(assumed.compute)
        is_short = self._is_narrow or is_narrow(assumed.result_format)
        self._glancing = np.float32 if is_short else np.float64
        steps = steps_of([lowering.values[each] for each in names])
        numbers = np.random.default_rng(0).random((len(steps), MOST_RUNS))
        self.has_chosen = all(each.op != "noisiest" for each in steps)
        self.understated = dict.fromkeys(names, 1.0)  # how many times the noise that a glance shows
        self._batch = cache(lambda runs: dict(zip(steps, numbers[:, runs], strict=True)))
        self.first_run = 0  # of those that glances take
        self._choices: dict[Any, int] = {}
        self._tasks: dict[Any, _Task] = {}
        self._task, self._schedule = cache(self._specialised), cache(_scheduled)

    def is_summed(self, name: str) -> bool:
        return self._tiling.is_summed(self._lowering.values[name])

    def box(self, name: str, group: int, at: int) -> Box:
        return self._tiling.box(self._lowering.values[name], self.groups[group][at])

    def choose_forms(self) -> None:
        """Two thorough runs of one tile find the noisiest forms, and how much a glance leaves out.

        Without this, a glance takes the first forms.
        """
        self.has_chosen, tiles = True, self.groups[len(self.groups) // 2]

        def evaluated(mode: str, runs: int) -> list[Array]:
            roots = [self._task(self._lowering.values[each], mode) for each in self.names]
            return self._evaluate(roots, tiles[len(tiles) // 2], range(runs), {})

        found = evaluated("thorough", PILOT_RUNS), evaluated("glance", 1), evaluated("true", 1)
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

    def _roots(self, names: Collection[str], runs: int) -> list[_Task]:
        values, magnitudes = self._lowering.values, self._lowering.magnitudes
        if runs > 1:
            return [self._task(values[x], mode) for x in names for mode in ("true", "thorough")]
        modes = ((values, "true"), (values, "glance"), (magnitudes, "glance"))
        return [self._task(steps[x], mode) for x in names for steps, mode in modes]

    def _sums(self, names: Collection[str], runs: int) -> list[_Task]:
        roots = self._roots([each for each in names if self.is_summed(each)], runs)
        crossing = self._tiling.sums
        tasks = ordered(roots, lambda x: () if x.step in crossing else x.arguments)
        return [each for each in tasks if each.step in crossing]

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

    def _specialised(self, step: Step, mode: str) -> _Task:
        """What does not depend on a rounding is one task in every mode."""
        op, given = step.op, step.arguments
        is_left_out = op in (*ONLY_IF_THOROUGH, "between") and mode != "thorough"
        if is_left_out or (op in _ONLY_IN_RUNS and mode == "true"):
            return self._task(given[0], mode)
        if op in ("noisiest", "chosen") and mode == "glance":
            return self._task(given[self._choices.get(step.detail, 0) % len(given)], mode)
        # One run's few other codes would pass for the usual error of their rows.
        if (op in ("size", "squares") and mode != "true") or (op, mode) == ("quantized", "glance"):
            return self._task(step, "true")
        if op == "drift" and mode == "glance":
            value = self._task(given[0], mode)
            if self._is_narrow and value is not self._task(given[0], "true"):
                return value  # the errors of its terms are far larger
            given = given[:2]
        arguments = [self._task(each, "true" if op in ("bias", "lag") else mode) for each in given]
        if op == "noisiest":
            arguments.insert(0, self._task(given[0], "true"))
        elif op in ("by_sign", "shares", "doubted", "quantized") and mode == "thorough":
            arguments.append(self._task(given[0], "true"))
        elif op == "number" and (mode == "true" or step.detail[1:] == (step.detail.true, 0)):
            op = "true number"
        rank = 0 if op in ("reshape", "take") else 1 + max(len(x.shape) for x in (step, *given))
        rank = 0 if op == "running_squares" else rank
        task = _Task(step, op, tuple(arguments), rank)
        return self._tasks.setdefault((step, op, task.arguments), task)

    def _in_batches(
        self, roots: Sequence[_Task], tile: Tile, batches: list[range], given: Mapping[_Task, Array]
    ) -> list[Array]:
        found = []
        for runs in batches:
            part = {k: x if len(x) == 1 else x[runs.start : runs.stop] for k, x in given.items()}
            found.append(self._evaluate(roots, tile, runs, part))
        return found[0] if len(found) == 1 else list(map(_joined, zip(*found, strict=True)))

    def _evaluate(
        self, roots: Sequence[_Task], tile: Tile, runs: range, given: Mapping[_Task, Array]
    ) -> list[Array]:
        is_thorough = len(runs) > 1
        draws = self._batch(runs)
        dtype = np.float64 if len(runs) == BATCH else self._glancing
        place = Place(self._inputs, self._tiling, tile, dtype, is_thorough, draws, self._choices)
        values = dict(given)
        with keeping_subnormals(), np.errstate(all="ignore"):
            for task, done in self._schedule(tuple(roots), tuple(given)):
                arrays = [ranked(values[each], task.rank) for each in task.arguments]
                values[task] = OPERATIONS[task.op](place, task.step, *arrays)
                for each in done:
                    del values[each]
        return [values[each] for each in roots]


def _scheduled(roots: Sequence[_Task], given: Sequence[_Task]) -> list[tuple[_Task, list[_Task]]]:
    """Each task, with those that nothing needs after it."""
    tasks = [
        x for x in ordered(roots, lambda x: () if x in given else x.arguments) if x not in given
    ]
    last_users = {each: task for task in tasks for each in task.arguments if each not in roots}
    done: dict[_Task, list[_Task]] = {each: [] for each in tasks}
    for each, user in last_users.items():
        done[user].append(each)
    return list(done.items())


def _joined(batches: Sequence[Array]) -> Array:
    if all(len(each) == 1 for each in batches):
        return batches[0]
    return np.concatenate([np.broadcast_to(x, (BATCH, *x.shape[1:])) for x in batches])
