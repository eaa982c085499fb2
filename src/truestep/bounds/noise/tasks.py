"""What each kind of run does of a lowering's steps, and in what order. No input changes that."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from truestep.bounds.noise.arithmetic import Array
from truestep.bounds.noise.steps import ONLY_IF_THOROUGH, Lowering, Step
from truestep.bounds.noise.tiles import Tiling, steps_of
from truestep.spec.arithmetic.expression import ordered

MOST_RUNS = 32
_ONLY_IN_RUNS = ("round", "drift", "running_squares", "noisiest")


class Mode(NamedTuple):
    """A glance takes the `chosen` form of each set of forms, or else the first."""

    name: str
    chosen: frozenset[tuple[Any, int]] = frozenset()


TRUE, THOROUGH = Mode("true"), Mode("thorough")


@dataclass(frozen=True, eq=False, repr=False, slots=True)  # a shared step would print many times
class Task:
    step: Step
    op: str
    arguments: tuple["Task", ...]
    rank: int  # that its arguments must have


class Plan:
    """Of some outputs that share a tiling. `is_narrow` is that of the arithmetic."""

    def __init__(
        self, lowering: Lowering, names: Sequence[str], tiling: Tiling, is_narrow: bool
    ) -> None:
        self.lowering, self.names, self.tiling = lowering, names, tiling
        self._is_narrow, self._tasks = is_narrow, dict[Any, Task]()
        self._steps = steps_of([lowering.values[each] for each in names])
        self._numbers = np.random.default_rng(0).random((len(self._steps), MOST_RUNS))
        self.has_forms = any(each.op == "noisiest" for each in self._steps)
        self.task, self.schedule = cache(self._specialised), cache(_scheduled)
        self.draws, self.sums = cache(self._draws), cache(self._sums)

    def _draws(self, runs: range) -> dict[Step, Array]:
        return dict(zip(self._steps, self._numbers[:, runs], strict=True))

    def _sums(self, roots: tuple[Task, ...]) -> list[Task]:
        """Those that are added up over the tiles of a group."""
        crossing = self.tiling.sums
        tasks = ordered(roots, lambda x: () if x.step in crossing else x.arguments)
        return [each for each in tasks if each.step in crossing]

    def _specialised(self, step: Step, mode: Mode) -> Task:
        """What does not depend on a rounding is one task in every mode."""
        op, given, is_glance = step.op, step.arguments, mode.name == "glance"
        is_left_out = op in (*ONLY_IF_THOROUGH, "between") and mode != THOROUGH
        if is_left_out or (op in _ONLY_IN_RUNS and mode == TRUE):
            return self.task(given[0], mode)
        if op in ("noisiest", "chosen") and is_glance:
            return self.task(given[dict(mode.chosen).get(step.detail, 0) % len(given)], mode)
        # One run's few other codes would pass for the usual error of their rows.
        if (op in ("size", "squares") and mode != TRUE) or (op == "quantized" and is_glance):
            return self.task(step, TRUE)
        if op == "drift" and is_glance:
            value = self.task(given[0], mode)
            if self._is_narrow and value is not self.task(given[0], TRUE):
                return value  # the errors of its terms are far larger
            given = given[:2]
        arguments = [self.task(each, TRUE if op in ("bias", "lag") else mode) for each in given]
        if op == "noisiest":
            arguments.insert(0, self.task(given[0], TRUE))
        elif op in ("by_sign", "shares", "doubted", "quantized") and mode == THOROUGH:
            arguments.append(self.task(given[0], TRUE))
        elif op == "number" and (mode == TRUE or step.detail[1:] == (step.detail.true, 0)):
            op = "true number"
        rank = 0 if op in ("reshape", "take") else 1 + max(len(x.shape) for x in (step, *given))
        rank = 0 if op == "running_squares" else rank
        task = Task(step, op, tuple(arguments), rank)
        return self._tasks.setdefault((step, op, task.arguments), task)


def _scheduled(roots: Sequence[Task], given: Sequence[Task]) -> list[tuple[Task, list[Task]]]:
    """Each task, with those that nothing needs after it."""
    tasks = [
        x for x in ordered(roots, lambda x: () if x in given else x.arguments) if x not in given
    ]
    last_users = {each: task for task in tasks for each in task.arguments if each not in roots}
    done: dict[Task, list[Task]] = {each: [] for each in tasks}
    for each, user in last_users.items():
        done[user].append(each)
    return list(done.items())
