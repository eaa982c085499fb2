"""Judges results by their noise, with more runs only where fewer leave a doubt.

Every piece gets a glance of one run, which can only accept. What it does not accept gets 8 runs,
and a failure must show again with 32, unless it is gross.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial
from operator import add
from typing import Any, NamedTuple, TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

from truestep.bounds.compiled.narrowing import Narrowing, slices_of
from truestep.bounds.compiled.programs import in_threads
from truestep.bounds.noise.runs import BATCH, Piece, Simulation
from truestep.bounds.noise.statistics import ELEMENT_LIMIT, Errors, Finding, Look, Origin, look_at
from truestep.bounds.noise.steps import Lowering, is_narrow
from truestep.bounds.noise.tasks import MOST_RUNS, Plan
from truestep.bounds.noise.tiles import Box, tilings
from truestep.bounds.noise.whole import Whole
from truestep.bounds.verdict import Evidence
from truestep.core.errors import WorkLimitError
from truestep.core.formats import FLOAT32, FLOAT64, get_format
from truestep.core.lru_cache import LruCache
from truestep.core.profiles import Assumptions
from truestep.core.shapes import Shape
from truestep.core.subnormals import keeping_subnormals
from truestep.judge.arrays import Array
from truestep.judge.failure import Failure
from truestep.judge.progress import with_progress
from truestep.spec.arithmetic.expression import Expression

Answer = TypeVar("Answer")

_ACCEPTED = 0.75  # of a limit, in a glance
_GROSS = 5  # times a limit: if the errors are everywhere, that needs no second look
_FEWEST_GLANCED = 2048  # elements of the largest step
_MOST_UNHURRIED = 2**16  # and the same, for a hasty examination to choose its forms
_MOST_IN_A_TILE = 2**26
_MOST_RERUN = 2**23  # elements of a piece, which 32 runs hold several times in float64
_MOST_IN_A_PART = 2**17  # and of the part of a larger piece that is run instead
_MOST_PLANNED = 2**20  # elements of an input, since a plan that is kept may list as many positions

_plans: LruCache[list[Plan]] = LruCache(8)


@dataclass(frozen=True)
class Question:
    """Whether `outputs` are what `traced` gives for `inputs`."""

    traced: Mapping[str, Expression]
    inputs: Mapping[str, Array]
    outputs: Mapping[str, Array]
    assumed: Assumptions
    first_forms: bool = False
    origin: Origin | None = None  # of a step's one output, of which `traced` has the change

    @property
    def suits_noise(self) -> bool:
        """The runs are in float64, which must hold every tensor."""
        arrays = (*self.inputs.values(), *self.outputs.values())
        are_held = all(FLOAT64.contains(get_format(each.dtype)) for each in arrays)
        return self.assumed.noise and are_held and all(each.size for each in arrays)


@dataclass
class Outcome:
    evidence: dict[str, Evidence] = field(default_factory=dict)
    worst: dict[str, Finding] = field(default_factory=dict)  # of the tests within a piece
    ratio: float = 0.0  # how near any test came to its limit
    failure: Finding | None = None
    is_overstated: bool = False  # the evidence is that of the first forms, and not of the noisiest


class _TooLarge(WorkLimitError):
    def __init__(self, name: str, size: int) -> None:
        super().__init__(
            f"one run of the noise does not explain the errors of {name}, and more runs of "
            f"{size:,} elements are past the limit of {_MOST_RERUN:,}; check a slice"
        )
        self.name = name


class _Unit(NamedTuple):
    """One piece. That of an output which is summed over its group has no tile."""

    name: str
    group: int
    tile: int | None


class Examination:
    """Of the outputs that share a tiling."""

    def __init__(self, question: Question, simulation: Simulation, slack: float) -> None:
        self._question, self._simulation, self.names = question, simulation, simulation.names
        self.units = [
            _Unit(name, at, tile)
            for at, group in enumerate(simulation.groups)
            for name in simulation.names
            for tile in ([None] if simulation.is_summed(name) else range(len(group)))
        ]
        self._looks: dict[_Unit, Look] = {}
        self._runs: dict[_Unit, int] = {}
        self.whole = cache(
            lambda name, runs: Whole(name, question.outputs[name].shape, question.assumed, slack)
        )

    def each(
        self, units: Sequence[_Unit], runs: int, read: Callable[[Errors], Answer]
    ) -> Iterator[tuple[_Unit, Answer]]:
        """Tiles run on all cores. Their sums are added in order, so that a verdict repeats."""
        simulation, question = self._simulation, self._question
        jobs = defaultdict[tuple[int, int], list[str]](list)
        for name, at, tile in sorted(units, key=lambda each: self.names.index(each.name)):
            for each in range(len(simulation.groups[at])) if tile is None else [tile]:
                jobs[at, each].append(name)

        def answers(pieces: Sequence[Piece]) -> list[tuple[str, Answer]]:
            with keeping_subnormals(), np.errstate(all="ignore"):
                errors = (
                    Errors(x, question.outputs[x.output], question.assumed, question.origin)
                    for x in pieces
                )
                return [(each.piece.output, read(each)) for each in errors]

        def work(job: tuple[int, int]) -> tuple[list[tuple[str, Answer]], list[Array]]:
            pieces, sums = simulation.tile(jobs[job], *job, runs)
            return answers(pieces), sums

        sums: list[Array] = []
        done = with_progress(in_threads(work, sorted(jobs)), len(jobs))
        for (at, tile), (found, parts) in zip(sorted(jobs), done, strict=True):
            yield from ((_Unit(name, at, tile), answer) for name, answer in found)
            sums = list(map(np.add, sums, parts)) if tile and sums else parts
            if tile == len(simulation.groups[at]) - 1:
                pieces, sums = simulation.finish(jobs[at, tile], at, runs, sums), []
                yield from ((_Unit(name, at, None), answer) for name, answer in answers(pieces))

    def look(self, units: Sequence[_Unit], runs: int) -> None:
        for name, group, tile in units if runs > 1 else ():
            size = math.prod(x.stop - x.start for x in self._simulation.box(name, group, tile or 0))
            if size > _MOST_RERUN:
                raise _TooLarge(name, size)
        for unit, look in self.each(units, runs, partial(look_at, assumed=self._question.assumed)):
            self.whole(unit.name, runs).add(look)
            self._looks[unit], self._runs[unit] = replace(look, columns=None), runs

    def failure(self, glances: bool) -> Finding | None:
        suspects, seen = self.units, list[_Unit]()
        if glances:
            self.look(self.units, 1)
            doubted = [x for x in self.names if self._is_doubted(x)]
            self._glance_again([x for x in self.units if x.name not in doubted])
            suspects = [x for x in self.units if x.name in doubted or self._ratio(x) > _ACCEPTED]
            suspects.sort(key=lambda each: (each.tile is None, -self._ratio(each)))
        for batch in _doubling(suspects):
            self.look(batch, BATCH)
            seen += batch
            everywhere = [each for each in batch if self._looks[each].worst.is_everywhere]
            if gross := self._failure(everywhere, BATCH, _GROSS):
                return gross
            leaning = [x for x in self.names if self.whole(x, BATCH).ratio() > 1]
            again = [x for x in seen if self._ratio(x) > 1 or x.name in leaning]
            again = [each for each in again if self._runs[each] < MOST_RUNS]
            for few in _doubling(sorted(again, key=self._ratio, reverse=True)):
                self.look(few, MOST_RUNS)
                if found := self._failure(few, MOST_RUNS, 1):
                    return found
        return None

    def _failure(self, units: Sequence[_Unit], runs: int, least: float) -> Finding | None:
        for unit in sorted(units, key=self._ratio, reverse=True):
            whole, worst = self.whole(unit.name, runs), self._looks[unit].worst
            if max(worst.ratio, whole.ratio()) > least:
                is_local = worst.ratio > 1 and not whole.is_all_lean()
                found = worst if is_local or whole.ratio() <= 1 else whole.finding(worst)
                if found.test != "lean":
                    return found
                return found._replace(box=self.best_whole(unit.name).leaning_box(found.measured))
        return None

    def _glance_again(self, units: Sequence[_Unit]) -> None:
        """In one run, a row whose errors have one source may by chance have next to none."""
        self._simulation.first_run = BATCH
        unlucky = [each for each in units if self._ratio(each) > _ACCEPTED]
        for unit, look in self.each(unlucky, 1, partial(look_at, assumed=self._question.assumed)):
            if look.worst.ratio <= _ACCEPTED:
                self._looks[unit].worst = look.worst

    def _is_doubted(self, name: str) -> bool:
        """Whether a glance leaves a doubt of the whole output."""
        looks = [look for unit, look in self._looks.items() if unit.name == name]
        faint, rows = sum(x.faint for x in looks), sum(x.evidence.rows.sum() for x in looks)
        return self.whole(name, 1).ratio() > _ACCEPTED or 8 * faint >= max(rows, 1)

    def _ratio(self, unit: _Unit) -> float:
        return self._looks[unit].worst.ratio

    def worst(self, name: str) -> Finding:
        return self._looks[max((x for x in self._looks if x.name == name), key=self._ratio)].worst

    def scaled_rows(self, name: str) -> dict[Shape, float]:
        looks = (look for unit, look in self._looks.items() if unit.name == name)
        return {index: lean for each in looks for index, lean in each.scaled.items()}

    def unit_at(self, name: str, index: Shape) -> _Unit:
        def holds(unit: _Unit) -> bool:
            box = self._simulation.box(name, unit.group, unit.tile or 0)
            return all(x.start <= at < x.stop for x, at in zip(box, index, strict=True))

        return next(each for each in self.units if each.name == name and holds(each))

    def best_whole(self, name: str) -> Whole:
        """With the most runs that all of its pieces have had."""
        return self.whole(name, min(runs for x, runs in self._runs.items() if x.name == name))

    def add_to(self, outcome: Outcome) -> None:
        for name in self.names:
            looks = [look for unit, look in self._looks.items() if unit.name == name]
            evidence = outcome.evidence[name] = Evidence()
            for each in looks:
                evidence.add(each.evidence)
            evidence.sharpen(
                self.best_whole(name).lean_resolution(
                    min(self._simulation.understated[name], ELEMENT_LIMIT)
                )
            )
            if not self._simulation.has_chosen and min(self._runs.values()) == 1:
                outcome.is_overstated = True
            outcome.worst[name] = self.worst(name)
            lean = np.nan_to_num(self.best_whole(name).ratio(), posinf=0)
            outcome.ratio = max(outcome.ratio, outcome.worst[name].ratio, min(lean, 1.0))


def examinations(question: Question, is_hasty: bool = False) -> Iterator[tuple[Examination, bool]]:
    """Each with whether it is large enough for a glance. A hasty one glances at the first forms."""
    formats = {name: get_format(each.dtype) for name, each in question.inputs.items()}
    traced = {name: question.traced[name] for name in question.outputs}

    def planned() -> list[Plan]:
        lowering = Lowering(traced, formats, question.assumed, question.first_forms)
        parts = tilings({x: [lowering.values[x], lowering.magnitudes[x]] for x in traced})
        return [Plan(lowering, *each, is_narrow(question.assumed.compute)) for each in parts]

    key = *traced.items(), *formats.items(), question.assumed, question.first_forms
    is_small = all(each.size <= _MOST_PLANNED for each in question.inputs.values())
    for plan in _plans.get(key if is_small else None, planned):
        tiling = plan.tiling
        if tiling.peak > _MOST_IN_A_TILE:
            raise WorkLimitError(
                f"{tiling.peak:,} elements that cannot be cut into tiles are past the limit of "
                f"{_MOST_IN_A_TILE:,}; check a slice"
            )
        simulation = Simulation(plan, question.inputs, question.assumed)
        if _FEWEST_GLANCED <= tiling.peak <= (_MOST_UNHURRIED if is_hasty else math.inf):
            simulation.choose_forms()
        yield Examination(question, simulation, plan.lowering.lean), tiling.peak >= _FEWEST_GLANCED


def judge_noise(question: Question, is_hasty: bool = False) -> Outcome:
    outcome = Outcome()
    with running_tiles():
        for each, glances in examinations(question, is_hasty):
            try:
                found = each.failure(glances)
            except _TooLarge as refusal:
                if not (found := _failure_around(question, each, refusal.name)):
                    raise WorkLimitError(str(refusal)) from None
            for name in each.names:
                if not found and (scaled := each.scaled_rows(name)):
                    found = _unexplained_factor(question, name, scaled)
            if found:
                return Outcome(ratio=found.ratio, failure=found)
            each.add_to(outcome)
    return outcome


def _failure_around(question: Question, glanced: Examination, name: str) -> Finding | None:
    """In the part of an output where a glance found its worst errors."""
    index = glanced.worst(name).element.index
    shape, room, box = question.outputs[name].shape, _MOST_IN_A_PART, list[range]()
    for at, length in zip(index[::-1], shape[::-1], strict=True):
        width = min(length, room)
        start = min(at - at % width, length - width)
        box, room = [range(start, start + width), *box], room // width
    part = Narrowing({question.traced[x] for x in question.outputs}, question.inputs, math.inf)
    part.to_box(question.traced[name], tuple(box))
    if any(each is not part.outputs[""] for each in part.outputs.values()):
        return None  # it reads another output, whose store the part would lack
    got, origin = question.outputs[name][slices_of(tuple(box))], question.origin
    origin = origin and origin._replace(values=origin.values[slices_of(tuple(box))])
    small = replace(question, traced={name: part.outputs[""]}, inputs=part.inputs, origin=origin)
    if not (found := judge_noise(replace(small, outputs={name: got})).failure):
        return None
    starts = [each.start for each in box]
    element = replace(found.element, index=tuple(map(add, starts, found.element.index)))
    sides = (slice(x + y.start, x + y.stop) for x, y in zip(starts, found.box, strict=True))
    leaning = glanced.best_whole(name).leaning_box(found.measured)
    return found._replace(box=leaning if found.test == "lean" else tuple(sides), element=element)


def truth_and_noise(
    value: Expression, inputs: Mapping[str, Array], assumed: Assumptions, runs: int = BATCH
) -> tuple[Array, Array]:
    """Of each element, in float64. The noise is the root mean square of the runs' errors.

    With one run, both have only the precision of a glance.
    """
    true, noise = np.zeros(value.shape), np.zeros(value.shape)
    with running_tiles():
        for each, _ in examinations(Question({"": value}, inputs, {"": true}, assumed), runs == 1):
            for _, piece in each.each(each.units, runs, lambda errors: errors.piece):
                true[piece.box] = piece.true
                noise[piece.box] = np.sqrt(np.square(piece.runs - piece.true).mean(0))
    return true, noise


def _unexplained_factor(
    question: Question, name: str, scaled: Mapping[Shape, float]
) -> Finding | None:
    """Some forms can put a whole row far off in narrow arithmetic, but they then scatter it too.

    Rows that do not scatter must conform to the first forms, or to any form in float32. That does
    not hold of a step, whose store alone may scale a row.
    """
    if question.origin or not is_narrow(question.assumed.compute):
        return None
    alone, rows = (
        replace(question, outputs={name: question.outputs[name]}),
        {x[:-1] for x in scaled},
    )
    wide = replace(alone, assumed=replace(question.assumed, compute=FLOAT32))
    for other in (wide, replace(alone, first_forms=True)):
        ((each, _),) = examinations(other)
        for runs in (BATCH, MOST_RUNS):
            each.look([each.unit_at(name, max(scaled, key=scaled.__getitem__))], runs)
            whole, found = each.whole(name, runs), each.worst(name)
            if whole.is_all_lean():
                found = whole.finding(found, only_lean=True)
            if found.ratio <= 1 or found.element.index[:-1] not in rows:
                return None
    return found


def noise_failure(found: Finding, shape: Sequence[int], box: Box | None = None) -> Failure:
    """`box` holds all that is at fault, if that is known to be more than the finding's."""
    element = found.element
    place = region_of(element.output, box or found.box, shape)
    if found.test == "lean":
        problem = f"{place} is {1 + found.measured:.4g} times its true value, on average"
    elif not math.isfinite(found.measured):
        problem = f"{place} has values that are {element.got} for no reason of rounding"
    elif found.measured > 1e6:
        problem = f"{place} has errors where rounding makes next to none"
    else:
        problem = f"{place} has errors of {found.measured:.3g} times the noise of rounding"
    return Failure("value", problem, None, element, finding=found)


def region_of(name: str, box: Box, shape: Sequence[int]) -> str:
    sides = []
    for side, size in zip(box, shape, strict=True):
        span = ":" if side.stop - side.start == size else f"{side.start}:{side.stop}"
        sides.append(str(side.start) if side.stop - side.start == 1 < size else span)
    return name if set(sides) <= {":"} else f"{name}[{', '.join(sides)}]"


def _doubling(items: Sequence[_Unit]) -> Iterator[Sequence[_Unit]]:
    """In batches of 1, 2, 4 and so on, so that a failure ends the work early."""
    return (items[2**at - 1 : 2 ** (at + 1) - 1] for at in range(len(items).bit_length()))


_blas: Callable[[], Any] = cache(lambda: ThreadpoolController().select(user_api="blas"))


@contextmanager
def running_tiles() -> Iterator[None]:
    """BLAS keeps to one thread, since its own would compete with those of the tiles."""
    with _blas().limit(limits=1), np.errstate(all="ignore"):
        yield
