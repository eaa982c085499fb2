"""Judges elementwise results on large tensors, with the compiled arithmetic first.

A narrower bound accepts most elements, the whole bound decides nearly all others, and the exact
arithmetic has the last word on what is left, and on every failure.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import gmpy2
import numpy as np

from truestep.bounds.compiled.leaves import raw
from truestep.bounds.compiled.nodes import Node
from truestep.bounds.compiled.outcomes import DISAGREEMENT, Outcomes, outcome_nodes
from truestep.bounds.compiled.programs import (
    PIECE,
    Named,
    Program,
    flat_slice,
    in_threads,
    is_paired,
    working_at,
)
from truestep.bounds.interpreted.engine import engines_for
from truestep.bounds.interval import points
from truestep.bounds.overriding import Unsupported
from truestep.bounds.verdict import Evidence, Tally
from truestep.core.errors import TruestepError, WorkLimitError
from truestep.core.formats import FLOAT64
from truestep.core.profiles import Assumptions
from truestep.judge.arrays import Array, floats
from truestep.judge.elements import Claim, Sample, judge_elements, outside_bound
from truestep.judge.failure import Failure

MOST_LEFT_OPEN = 2**20
_SAMPLED = 2**13  # of those that pass the screen, about so many get the whole bound too
_SURVEYED = 2**12  # the inputs from which a screen may be chosen
_FEW = 256  # more open elements than this are tried again in pairs of doubles
_WAVE = 32  # pieces that are screened at a time
_NEW = "new "  # before the name of an output


class _Picked(NamedTuple):
    """Some elements, each with its sample, its position there, and how many it stands for."""

    vectors: dict[str, Array]
    owners: Array
    positions: Array
    weights: Array

    def take(self, chosen: Array) -> "_Picked":
        vectors = {name: each[chosen] for name, each in self.vectors.items()}
        return _Picked(vectors, self.owners[chosen], self.positions[chosen], self.weights[chosen])


def most_interpreted(assumptions: Assumptions) -> int:
    """The compiled arithmetic takes as long to start as so many elements take without it."""
    engine = next(engines_for(assumptions), None)
    if engine is None or assumptions.parameter_rounding != "nearest":
        return 2**10
    return 2**14 if engine.dtype == np.float64 else 2**13


def judge_large(claim: Claim, samples: Sequence[Sample], tally: Tally) -> None:
    """As `judge_elements`, in memory that does not grow with the tensors."""
    alike = defaultdict(list)
    for sample in (each for each in samples if 0 not in each.shape):
        alike[tuple(x.dtype for x in (*sample.inputs.values(), *sample.outputs.values()))].append(
            sample
        )
    with working_at(claim.assumptions.result_format.precision):
        for each in alike.values():
            _Judge(claim, each).judge(tally)


class _Judge:
    """For samples with the same names and dtypes."""

    def __init__(self, claim: Claim, samples: Sequence[Sample]) -> None:
        self._claim, self._samples = claim, samples
        self._arrays = [
            {**x.inputs, **{_NEW + k: y for k, y in x.outputs.items()}} for x in samples
        ]
        self._sizes = [math.prod(each.shape) for each in samples]
        self._size = sum(self._sizes)
        self._named = {name: Named(name, each.dtype) for name, each in self._arrays[0].items()}
        self._left_open = 0
        self._quick, self._names = self._screen()

    def _screen(self) -> tuple[list[Program], list[str]]:
        """The programs that can only accept, if any, and the outputs that have a bound."""
        if self._claim.fast_accept:
            with suppress(Unsupported):
                return self._claim.fast_accept(*self._leaves(self._named), self._sample)
        first = self._samples[0]
        one = self._claim.expectation({k: floats(x.flat[:1]) for k, x in first.inputs.items()})
        return [], [name for name in first.outputs if name in one]

    def _sample(self) -> dict[str, Array] | None:
        """Inputs from all over the tensors, if these are so large that a look at them pays."""
        if self._size < 2 * PIECE:
            return None
        stride = int(gmpy2.next_prime(self._size // _SURVEYED))
        return {
            name: np.concatenate([each.inputs[name].flat[::stride] for each in self._samples])
            for name in self._samples[0].inputs
        }

    @cached_property
    def _fused(self) -> Program | None:
        try:
            return self._program(self._named)
        except Unsupported:
            return None

    def judge(self, tally: Tally) -> None:
        """Raises at the first element outside its bound."""
        quick = self._quick
        counted = {x: tally.outputs.setdefault(x, Evidence()).elements for x in self._names}
        for picked in self._batches(quick):
            if quick and len(picked.positions) <= most_interpreted(self._claim.assumptions):
                self._judge_few(picked, tally, picked.weights)
            else:
                self._decide(picked, tally, self._fused)
        if quick:
            for name, before in counted.items():
                tally.outputs[name].elements = before + self._size
            if self._claim.measures:
                self._seek_telling(tally)

    def _seek_telling(self, tally: Tally) -> None:
        """A pass needs one telling element in each output, which the sample may have missed."""
        lacking, found = [x for x in self._names if not tally.outputs[x].telling], Tally()
        for picked in self._batches([]) if lacking else ():
            self._decide(picked, found, self._fused)
            if all(found.outputs[name].telling for name in lacking):
                break
        for name in lacking:
            evidence, more = tally.outputs[name], found.outputs[name]
            evidence.changing, evidence.telling = (
                max(evidence.changing, more.changing),
                more.telling,
            )

    def _leaves(self, vectors: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """A mask stays an array, since the trace depends on it."""
        if any(isinstance(each, Named) and each.dtype == bool for each in vectors.values()):
            raise Unsupported("a mask")
        leaves = {name: x if x.dtype == bool else raw(x) for name, x in vectors.items()}
        first = self._samples[0]
        return {x: leaves[x] for x in first.inputs}, {x: leaves[_NEW + x] for x in first.outputs}

    def _program(self, vectors: Mapping[str, Any]) -> Program:
        inputs, outputs = self._leaves(vectors)
        expected = self._claim.expectation(inputs)
        roots: list[Node] = []
        for name in self._names:
            before = (
                points(inputs[name]).low if name in inputs else self._claim.initial.get(name, 0)
            )
            roots += outcome_nodes(expected[name], outputs[name], before)
        return Program(roots, brief=True)

    def _batches(self, quick: Sequence[Program]) -> Iterator[_Picked]:
        """The elements that need the whole bound, in order and a bounded number at a time."""
        stride = int(gmpy2.next_prime(self._size // _SAMPLED))
        pieces = (
            (owner, start, min(start + PIECE, size))
            for owner, size in enumerate(self._sizes)
            for start in range(0, size, PIECE)
        )
        waiting: list[_Picked] = []
        while wave := list(islice(pieces, _WAVE if quick else 1)):
            for picked in in_threads(lambda x: self._pick(x[0], x[1], x[2], quick, stride), wave):
                if picked is None:
                    continue
                waiting.append(picked)
                if sum(len(each.positions) for each in waiting) >= 2 * PIECE:
                    yield _joined(waiting)
                    waiting = []
        if waiting:
            yield _joined(waiting)

    def _pick(
        self, owner: int, start: int, stop: int, quick: Sequence[Program], stride: int
    ) -> _Picked | None:
        vectors = {
            name: flat_slice(each, start, stop) for name, each in self._arrays[owner].items()
        }
        if not quick:
            count = stop - start
            return _Picked(
                vectors, np.full(count, owner), np.arange(start, stop), np.ones(count, int)
            )
        passed = _accepted(quick, vectors, stop - start)
        chosen = np.arange(-start % stride, stop - start if self._claim.measures else 0, stride)
        if not passed.all():
            is_picked = ~passed
            is_picked[chosen] = True
            chosen = np.flatnonzero(is_picked)
        if not len(chosen):
            return None
        picked = {name: each[chosen] for name, each in vectors.items()}
        weights = np.where(passed[chosen], stride, 1)
        return _Picked(picked, np.full(len(chosen), owner), start + chosen, weights)

    def _decide(self, picked: _Picked, tally: Tally, fused: Program | None) -> None:
        try:
            program = fused or self._program(picked.vectors)
        except Unsupported:
            return self._judge_exactly(picked, tally)
        arrays = iter([each for (each,) in program.evaluate(picked.vectors)])
        found = {name: Outcomes(*islice(arrays, len(Outcomes._fields))) for name in self._names}
        is_open = np.zeros(len(picked.positions), bool)
        for name, each in found.items():
            is_open |= each.open(tally.outputs.get(name, Evidence()))
        rows = self._samples[0].rows_at(picked.positions)
        for name, each in found.items():
            each.add_to(tally, name, ~is_open, not each.changing.any(), picked.weights, rows)
        failed = np.flatnonzero(np.logical_or.reduce([each.failed for each in found.values()]))
        rest = picked.take(np.flatnonzero(is_open[: failed[0] + 1 if len(failed) else None]))
        if len(rest.positions) > _FEW and not is_paired():
            with working_at(FLOAT64.precision):
                self._decide(rest, tally, None)
        elif len(rest.positions):
            self._judge_exactly(rest, tally)
        if len(failed):
            raise TruestepError(DISAGREEMENT)

    def _judge_exactly(self, picked: _Picked, tally: Tally) -> None:
        self._left_open += len(picked.positions)
        done = sum(self._sizes[: picked.owners[-1]]) + picked.positions[-1] + 1
        # Where there are many already, the rest of the tensors is taken to have as many.
        expected = self._left_open * (self._size / done if self._left_open > PIECE // 4 else 1)
        if expected > MOST_LEFT_OPEN:
            raise WorkLimitError(
                f"over {MOST_LEFT_OPEN:,} elements need the exact arithmetic; check a slice"
            )
        self._judge_few(picked, tally)

    def _judge_few(self, picked: _Picked, tally: Tally, weights: Array | None = None) -> None:
        first = self._samples[0]
        inputs = {name: picked.vectors[name] for name in first.inputs}
        outputs = {name: picked.vectors[_NEW + name] for name in first.outputs}
        try:
            # These lie all over the tensor, and their rows were counted without them.
            length = 1 if first.row_length == 1 else max(first.row_length, len(picked.positions))
            sample = Sample(0, picked.positions.shape, inputs, outputs, length)
            claim = self._claim
            judge_elements([sample], claim.expectation, tally, 1, claim.initial, weights)
        except Failure as failure:
            assert failure.violation
            (at,) = failure.violation.index
            owner = self._samples[picked.owners[at]]
            index = tuple(map(int, np.unravel_index(picked.positions[at], owner.shape)))
            violation = replace(failure.violation, index=index)
            raise outside_bound(violation, owner.tensor, failure.inputs) from None


def _accepted(programs: Sequence[Program], vectors: Mapping[str, Array], length: int) -> Array:
    """Each program takes what those before it have left."""
    passed: Array = programs[0].run(vectors, length)[0]
    for program in programs[1:]:
        if len(left := np.flatnonzero(~passed)):
            passed[left] = program.run({k: x[left] for k, x in vectors.items()}, len(left))[0]
    return passed


def _joined(parts: Sequence[_Picked]) -> _Picked:
    vectors = {name: np.concatenate([x.vectors[name] for x in parts]) for name in parts[0].vectors}
    return _Picked(vectors, *(np.concatenate(each) for each in list(zip(*parts, strict=True))[1:]))
