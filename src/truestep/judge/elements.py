"""Judges elementwise results, working out each distinct bound only once."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import numpy as np

from truestep.bounds.expected import Expected, Floats
from truestep.bounds.verdict import Tally, Violation
from truestep.core.profiles import Assumptions
from truestep.core.shapes import Shape
from truestep.judge.arrays import Array, bits, floats
from truestep.judge.failure import Failure
from truestep.spec.arithmetic.expression import Expression

_CHUNK = 2048  # elements at a time, which bounds the exact arithmetic's work on a failure
_FEW = 128  # past so many, it takes only the elements that need it

Expectation = Callable[[Mapping[str, Floats]], Mapping[str, Expected]]


# From the inputs and the outputs as named leaves, and what gives a sample of the inputs if they are
# many: programs of `bounds.compiled.accepting`, the quickest first, and the outputs that they test.
FastAccept = Callable[
    [Mapping[str, Any], Mapping[str, Any], Callable[[], Mapping[str, Array] | None]],
    tuple[list[Any], list[str]],
]


@dataclass(frozen=True)
class Claim:
    """What the outputs of a step or of an op should be.

    Where an element depends on others, `traced` has the expressions, of so many `terms`. Otherwise
    `expectation` takes vectors of any elements. `initial` has the old value of an output of a step
    that is no input, and an op has none.
    """

    expectation: Expectation
    assumptions: Assumptions
    traced: Mapping[str, Expression] | None = None
    terms: int = 0
    is_step: bool = False
    initial: Mapping[str, Any] = field(default_factory=dict)
    fast_accept: FastAccept | None = None
    # Without it, what `fast_accept` accepts is only counted, and adds nothing toward a pass.
    measures: bool = True


@dataclass(frozen=True)
class Sample:
    """One tensor's inputs and results, all of one shape. An output is named as its old value."""

    tensor: int
    shape: Shape
    inputs: Mapping[str, Array]
    outputs: Mapping[str, Array]
    row_length: int = 1  # at 1, each element must tell for itself

    def rows_at(self, positions: Array) -> Array | None:
        return positions // self.row_length if self.row_length > 1 else None


def judge_elements(
    samples: Sequence[Sample],
    expectation: Expectation,
    tally: Tally,
    period: int,
    initial: Mapping[str, Any],
    stands_for: Array | None = None,
) -> None:
    """Raises at the first element outside its bound.

    Every sample has the same names. `initial` holds the old value of an output that is no input.
    `stands_for` says how many elements of a larger tensor each one of a single sample counts as.
    """
    inputs, outputs = list(samples[0].inputs), list(samples[0].outputs)
    table, weights, owners, positions = _gather(samples, period, stands_for)

    def narrowed(name: str, rows: Array, chosen: Array) -> Expected:
        first, inverse = _distinct(rows[chosen, : len(inputs)])
        return expectation(dict(zip(inputs, rows[chosen][first].T, strict=False)))[name].take(
            inverse
        )

    for start in range(0, len(table), _CHUNK):
        rows, counts = table[start : start + _CHUNK], weights[start : start + _CHUNK]
        first, inverse = _distinct(rows[:, : len(inputs)])
        expected = expectation(dict(zip(inputs, rows[first].T, strict=False)))
        violations, numbers = [], samples[0].rows_at(positions[start : start + _CHUNK])
        for name, got in zip(outputs, rows.T[len(inputs) :], strict=True):
            if name in expected:
                before = rows[:, inputs.index(name)] if name in inputs else initial.get(name, 0.0)
                own = expected[name].take(inverse)
                few = partial(narrowed, name, rows) if len(first) > _FEW else None
                violations.append(tally.judge(name, own, got, before, counts, numbers, few))
        for violation in filter(None, violations):
            row = start + violation.index[0]
            values = dict(zip(inputs, table[row].tolist(), strict=False))
            raise _failure(violation, samples[owners[row]], positions[row], values)


@dataclass(frozen=True)
class EquivalenceClasses:
    """Sorts a tensor's elements into kinds, each of which has had the same inputs throughout."""

    firsts: Array  # where each kind first is
    kinds: Array  # of each element

    @staticmethod
    def repeating(size: int, period: int) -> "EquivalenceClasses":
        firsts = np.arange(min(size, period))
        return EquivalenceClasses(
            firsts, np.resize(firsts.astype(np.min_scalar_type(period)), size)
        )

    def split_by(self, inputs: Iterable[Array]) -> "EquivalenceClasses":
        columns, count = [self.kinds, *(each.reshape(-1) for each in inputs)], len(self.firsts)
        if len(_representatives(columns, count)[0]) == count:
            return self
        return EquivalenceClasses(*_distinct(np.stack(list(map(floats, columns)), axis=1)))


def judge_in_place(
    sample: Sample,
    expected: Mapping[str, Expected],
    tally: Tally,
    alike: EquivalenceClasses,
) -> None:
    """With a bound for each kind of element."""
    period = next(iter(expected.values())).shape[0]
    placed = replace(sample, inputs={**sample.inputs, "": alike.kinds.reshape(sample.shape)})

    def expectation(inputs: Mapping[str, Floats]) -> Mapping[str, Expected]:
        return {name: each.take(inputs[""].astype(int)) for name, each in expected.items()}

    judge_elements([placed], expectation, tally, period, {})


def _gather(samples: Sequence[Sample], period: int, stands_for: Array | None) -> tuple[Array, ...]:
    """One row of values for each element that needs judging, its weight, and where it came from."""
    parts = []
    for owner, sample in enumerate(samples):
        columns = [each.reshape(-1) for each in (*sample.inputs.values(), *sample.outputs.values())]
        # Where rows are counted, equal neighbours count too.
        is_whole = period == 1 and (sample.row_length > 1 or stands_for is not None)
        positions, weights = _representatives(columns, len(columns[0]) if is_whole else period)
        rows = np.empty((len(positions), len(columns)))
        with np.errstate(invalid="ignore"):
            for at, each in enumerate(columns):
                rows[:, at] = each[positions]
        weights = weights if stands_for is None else stands_for
        parts.append((rows, weights, np.full(len(positions), owner), positions))
    table, weights, owners, positions = (np.concatenate(each) for each in zip(*parts, strict=True))
    if len(table) <= _CHUNK or samples[0].row_length > 1:
        return table, weights, owners, positions
    # Results that are drawn at random repeat too, but with no period.
    first, inverse = _distinct(table)
    order = np.argsort(first)
    kept, added = first[order], np.bincount(inverse, weights).astype(np.int64)[order]
    return table[kept], added, owners[kept], positions[kept]


def _representatives(columns: Sequence[Array], period: int) -> tuple[Array, Array]:
    """The elements that differ from the one a period before, and how many each stands for."""
    size = len(columns[0])
    if size <= period:
        return np.arange(size), np.ones(size, np.int64)
    is_new = np.zeros(size, bool)
    is_new[:period] = True
    for column in map(bits, columns):
        is_new[period:] |= column[period:] != column[:-period]
    positions = np.flatnonzero(is_new)
    # Each stands for itself and its repeats, up to the next new element in its residue class.
    order = np.argsort(positions % period, kind="stable")
    remaining = (size - 1 - positions[order]) // period + 1
    same_class = np.diff(positions[order] % period) == 0
    remaining[:-1] -= np.where(same_class, remaining[1:], 0)
    weights = np.empty_like(remaining)
    weights[order] = remaining
    return positions, weights


def _distinct(rows: Array) -> tuple[Array, Array]:
    """Where each distinct row first is, and which of them each row equals."""
    patterns = np.ascontiguousarray(rows).view(np.uint64)
    digests = (patterns ^ patterns >> 32) @ _odd_numbers(rows.shape[1])
    _, first, inverse = np.unique(digests, return_index=True, return_inverse=True)
    if len(first) < len(rows) and not np.array_equal(patterns[first][inverse], patterns):
        return np.arange(len(rows)), np.arange(len(rows))  # two digests collided
    return first, inverse


@cache
def _odd_numbers(count: int) -> Array:
    return np.asarray(np.random.default_rng(0).integers(0, 2**64, count, np.uint64) | 1)


def _failure(found: Violation, sample: Sample, position: int, inputs: dict[str, float]) -> Failure:
    index = tuple(map(int, np.unravel_index(position, sample.shape)))
    return outside_bound(replace(found, index=index), sample.tensor, inputs)


def outside_bound(found: Violation, tensor: int | None, inputs: Mapping[str, float]) -> Failure:
    element = f"{found.output}{list(found.index) or ''}"
    return Failure("value", f"{element} is outside its bound", tensor, found, inputs)
