"""Judges large results whose elements depend on whole rows, with the compiled arithmetic first."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from truestep.bounds.compiled.leaves import ends_at, raw
from truestep.bounds.compiled.narrowing import Box, Narrowing, slices_of
from truestep.bounds.compiled.outcomes import DISAGREEMENT, Outcomes, outcome_nodes
from truestep.bounds.compiled.programs import Program, is_paired, working_at
from truestep.bounds.expected import Expected, expect, underflow_of
from truestep.bounds.interval import Interval, points
from truestep.bounds.overriding import Unsupported
from truestep.bounds.verdict import Evidence, Tally, row_numbers
from truestep.core.errors import TruestepError, WorkLimitError
from truestep.core.formats import FLOAT64
from truestep.core.profiles import Assumptions
from truestep.core.shapes import Shape
from truestep.judge.arrays import Array, floats
from truestep.judge.elements import Claim, Sample, outside_bound
from truestep.judge.progress import with_progress
from truestep.spec.arithmetic.expression import Expression, nodes_of

# Both count the elements of every node of the expression. A compiled one takes some 30 bytes.
MOST_HELD = 2**28
_HELD_IN_A_TILE = _MOST_EXACT = 2**24
_MOST_FOR_ONE = 2**16
_FAINT_TRIED = 4
_PER_CALL = 1000  # a call of the exact arithmetic takes as long as so many elements


def judge_tensors(claim: Claim, sample: Sample, tally: Tally, exactly: Callable[[], None]) -> None:
    """`exactly` judges it all without compiling.

    A few open elements go to the exact arithmetic one by one. With many, it tries pairs of doubles,
    and then the exact arithmetic on the whole.
    """
    traced, assumptions = claim.traced or {}, claim.assumptions
    if (held := held_by(traced.values())) > MOST_HELD:
        raise WorkLimitError(
            f"{held:,} intermediates are past the limit of {MOST_HELD:,}; check a slice"
        )
    judge = _Judge(traced, sample, assumptions, claim.initial)
    leaves: dict[str, Any] = {name: raw(each) for name, each in sample.inputs.items()}
    why = "so much of this result"
    for precision in (assumptions.result_format.precision, FLOAT64.precision):
        with working_at(precision):
            is_last = is_paired()
            try:
                expected = claim.expectation(leaves)
            except Unsupported as unsupported:
                why = str(unsupported)
                break
            if judge.settle(expected, tally, min(held if is_last else held // 16, _MOST_EXACT)):
                return
            del expected
        if is_last:
            break
    if held > _MOST_EXACT:
        raise WorkLimitError(f"{why} needs the exact arithmetic; check a slice")
    exactly()


def in_tiles(claim: Claim, sample: Sample) -> Iterator[tuple[Claim, Sample, Shape]]:
    """The same claim in parts that hold few intermediates, each with the index where it starts.

    A tile of a sum over all rows, such as a weight's gradient, may still need each row whole.
    """
    traced = claim.traced or {}
    if claim.is_step or held_by(traced.values()) <= _HELD_IN_A_TILE:
        yield claim, sample, ()
        return

    def cut(name: str, box: Box) -> tuple[Narrowing, int]:
        small = Narrowing(set(traced.values()), sample.inputs, math.inf)
        small.to_box(traced[name], box)
        return small, held_by(small.outputs.values())

    def tiles(name: str, box: Box) -> Iterator[tuple[Box, Narrowing]]:
        small, held = cut(name, box)
        for at, side in enumerate(box if held > _HELD_IN_A_TILE else ()):
            middle = (len(side) + 1) // 2
            halves = [(*box[:at], x, *box[at + 1 :]) for x in (side[:middle], side[middle:])]
            if len(side) > 1 and 4 * cut(name, halves[0])[1] < 3 * held:
                yield from (tile for each in halves for tile in tiles(name, each))
                return
        yield box, small

    for name, got in sample.outputs.items():
        every = list(tiles(name, tuple(map(range, got.shape))))
        for box, small in with_progress(iter(every), len(every)):
            own = {name if key == "" else key: x for key, x in small.outputs.items()}
            expectation = partial(expect, own, assumptions=claim.assumptions)
            part = {name: got[slices_of(box)]}
            start = tuple(each.start for each in box)
            tile = replace(claim, expectation=expectation, traced=own)
            yield tile, replace(sample, inputs=small.inputs, outputs=part), start


def judge_element(claim: Claim, sample: Sample, name: str, index: Shape) -> None:
    """Raises if that one element is outside its bound, where this takes little work to tell."""
    judge = _Judge(claim.traced or {}, sample, claim.assumptions, claim.initial)
    # A plain sum is worth more work, since one of integers has no error at all.
    if small := judge.narrowed(
        name, index, _MOST_FOR_ONE * (16 if plain_sum(judge.traced[name]) else 1)
    ):
        judge.judge_one(name, index, sample.outputs[name].shape, judge.exact(small), Tally())


def plain_sum(output: Expression) -> int:
    """The length of the longest sum, if the output is made of sums and products alone."""
    nodes = [each for each in nodes_of([output]) if not each.is_coefficient]
    if any(each.primitive in ("exp", "shifted_exp", "sqrt", "power") for each in nodes):
        return 0
    sums = (each for each in nodes if each.primitive in ("total", "dot"))
    return max((math.prod(x.arguments[0].shape[at] for at in x.attribute) for x in sums), default=0)


def held_by(outputs: Iterable[Expression]) -> int:
    return sum(math.prod(x.shape) for x in nodes_of(outputs) if x.primitive != "broadcast")


def _outer(expected: Expected, index: Shape) -> Expected:
    def ends(value: Interval) -> Interval:
        return Interval(ends_at(value.low, index)[0], ends_at(value.high, index)[1])

    true, allowed = (ends(x).rearranged(np.ravel) for x in (expected.true, expected.allowed))
    return Expected(true, allowed)


@dataclass
class _Judge:
    traced: Mapping[str, Expression]
    sample: Sample
    assumed: Assumptions
    initial: Mapping[str, Any]

    def settle(self, expected: Mapping[str, Expected], tally: Tally, most_work: int) -> bool:
        """False, with nothing counted, if the open elements would take more work than that."""
        found = {name: self._outcomes(name, expected[name]) for name in self.sample.outputs}
        left = {name: x.open(tally.outputs.get(name, Evidence())) for name, x in found.items()}
        failing = [name for name, each in found.items() if each.failed.any()]
        if not failing and sum(self._work(*each, most_work) for each in left.items()) > most_work:
            return False
        for name, each in found.items():
            are_zeros = not failing and self._are_zeros(name, each.faint)
            each.add_to(tally, name, ~left[name], are_zeros, rows=row_numbers(left[name].shape))
        for name in failing:
            index = _first(found[name].failed)
            # A failure is sure already, so its own figures will do where the exact ones cost much.
            small = self.narrowed(name, index, 2**18)
            own = self.exact(small) if small else _outer(expected[name], index)
            self.judge_one(name, index, found[name].failed.shape, own, tally)
            raise TruestepError(DISAGREEMENT)
        for name, is_open in left.items():
            for index in map(tuple, np.argwhere(is_open).tolist()):
                if (small := self.narrowed(name, index, _MOST_EXACT)) is None:
                    raise WorkLimitError(f"{name} needs the exact arithmetic; check a slice")
                self.judge_one(name, index, is_open.shape, self.exact(small), tally)
        return True

    def _are_zeros(self, name: str, faint: Array) -> bool:
        """Going by a few of them, where there are enough to matter."""
        places = np.flatnonzero(faint)
        if 16 * len(places) <= faint.size:
            return False
        for place in places[:: len(places) // _FAINT_TRIED + 1]:
            index = tuple(map(int, np.unravel_index(place, faint.shape)))
            small = self.narrowed(name, index, _MOST_EXACT)
            if small is None or abs(self.exact(small).least_true()) > underflow_of(self.assumed):
                return False
        return True

    def _outcomes(self, name: str, expected: Expected) -> Outcomes:
        got = self.sample.outputs[name].reshape(expected.allowed.low.shape)
        old = self.sample.inputs.get(name)
        before = self.initial.get(name, 0) if old is None else points(raw(old)).low
        program = Program(outcome_nodes(expected, raw(got), before), brief=True)
        return Outcomes(*(each for (each,) in program.evaluate()))

    def _work(self, name: str, is_open: Array, limit: int) -> float:
        """For all of the open elements, going by the first."""
        if not (count := np.count_nonzero(is_open)):
            return 0
        small = self.narrowed(name, _first(is_open), limit)
        return float(count * (small.work + _PER_CALL)) if small else math.inf

    def narrowed(self, name: str, index: Shape, limit: int) -> Narrowing | None:
        if "param" in self.traced and self.assumed.parameter_rounding != "nearest":
            return None  # the bound of such a store is not that of `traced` alone
        small = Narrowing(set(self.traced.values()), self.sample.inputs, limit)
        try:
            small.to_element(self.traced[name], index)
        except WorkLimitError:
            return None
        return small

    def exact(self, small: Narrowing) -> Expected:
        values = {name: floats(each) for name, each in small.inputs.items()}
        whole = expect(small.outputs, values, self.assumed)[""]
        return whole.take(np.ones(small.outputs[""].shape, bool))

    def judge_one(self, name: str, index: Shape, shape: Shape, own: Expected, tally: Tally) -> None:
        got, old = self.sample.outputs[name], self.sample.inputs.get(name)
        before = self.initial.get(name, 0) if old is None else floats(old[index]).reshape(1)
        if got.shape != shape:  # a step's bounds are flat
            index = tuple(map(int, np.unravel_index(index[0], got.shape)))
        violation = (alone := Tally()).judge(name, own, floats(got[index]).reshape(1), before)
        alone.outputs[name].rows[:] = 0  # its row is counted already
        tally.add(alone)
        if violation:
            raise outside_bound(replace(violation, index=index), self.sample.tensor, {})


def _first(flags: Array) -> Shape:
    return tuple(map(int, np.unravel_index(flags.argmax(), flags.shape)))
