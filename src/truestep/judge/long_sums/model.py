"""How large the errors of correct code can be, unless by a chance of less than one in 10⁹.

In any order, no partial sum exceeds the sum of the terms of one sign. So no addition is off by
more than half of the accumulator's ulp there, which is the sum's *grid*. If each rounding has
mean zero given those before it, Azuma's inequality says that the error passes λ·`spread` with a
chance of at most 2·exp(−λ²/2). Where the data would bias the roundings, the bias is allowed too.
"""

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from truestep.core.formats import FLOAT64, Format
from truestep.core.profiles import Assumptions
from truestep.judge.arrays import Array
from truestep.judge.long_sums.sampling import FEWEST_SUMS, Sample

# λ. Markov's inequality gives 2·32 times exp(−λ²/2) for the test of size, and there are at most 45
# guesses at the inputs: (64 + 45)·exp(−λ²/2) < 10⁻⁹.
SIGMAS = 7.2
_ONE_IN = 32
_FEWEST_OUTSIDE = 4

_PIECES = 16  # of a row, between which the running bias is read
_KEY_BITS = 20


@dataclass(frozen=True)
class Model:
    """One entry for each sum. All but `sample` and `grid` are in units of the grid."""

    sample: Sample
    grid: Array
    true: Array
    errors: Array
    norm: Array  # of the terms
    spread: Array  # the root of the sum of the squares of the roundings' bounds
    fixed: Array  # a bound on what is lost outside the accumulator
    drift: Array  # the most bias that the terms' low bits can cause
    truncation: tuple[Array, Array]  # the least and the greatest error that truncating can cause
    patterns: Array  # as columns: errors that correct code may make in any proportion
    repeats: Array  # how often a term of this sum occurs in the sample, on average

    def is_too_large(self, errors: Array) -> bool:
        """The test of size. It holds however the sums depend on each other."""
        beyond = errors - np.clip(errors, *self.truncation)
        outside = abs(beyond) > self.fixed + self.drift + SIGMAS * self.spread
        return bool(outside.sum() >= max(_FEWEST_OUTSIDE, len(errors) / _ONE_IN))


def narrowest_store(assumptions: Assumptions) -> Format:
    return min(assumptions.storage, assumptions.compute, key=lambda each: each.precision)


def stored_floor(assumptions: Assumptions) -> float:
    """The size whose roundoff covers an underflow outside the accumulator."""
    lost = max(_underflow(x, assumptions) for x in (assumptions.storage, assumptions.compute))
    return float(lost / narrowest_store(assumptions).roundoff)


def model_of(sample: Sample, assumptions: Assumptions) -> Model | None:
    """None if too few of the sums are within the model."""
    sample = sample.only(_are_ordinary(sample, assumptions))
    if len(sample.got) < FEWEST_SUMS:
        return None
    terms, roundoff = _terms(sample), float(assumptions.accumulator.roundoff)
    length, true, magnitude = terms.shape[1], terms.sum(1), abs(terms).sum(1)
    reach = (magnitude + abs(true)) / 2 * np.float64(1 + roundoff) ** length
    if not np.isfinite(reach).all():
        return None
    grid = _ulp(reach, max(roundoff, float(FLOAT64.roundoff)))
    fixed = _fixed(sample, magnitude, length, assumptions) / grid
    counts = np.count_nonzero(terms, axis=1)
    terms /= grid[:, None]
    norm = np.linalg.norm(terms, axis=1)
    drift, drifts = _drifts(terms)
    truncation = _truncation(terms, roundoff, sample.is_mean)
    spread = np.hypot(np.sqrt(counts) / 2, roundoff * norm)  # the additions and the products
    if sample.is_mean:  # it may be scaled first, which moves the grid, or be a running mean
        spread = np.hypot(np.sqrt(counts), 4 * roundoff * norm)
    return Model(
        sample,
        grid,
        true / grid,
        errors=(sample.got - true) / grid,
        norm=norm,
        spread=spread * _growth(assumptions),
        fixed=fixed,
        drift=drift,
        truncation=truncation,
        patterns=np.stack([true / grid, *truncation, *drifts], axis=1),
        repeats=_repeats(terms) / counts,
    )


def _terms(sample: Sample) -> Array:
    return np.column_stack([sample.start, math.prod(sample.factors[1:], start=sample.factors[0])])


def _are_ordinary(sample: Sample, assumptions: Assumptions) -> Array:
    """Whether each sum is finite, and too far from both ends of the range for them to matter."""
    magnitude, accumulator = abs(_terms(sample)).sum(1), assumptions.accumulator
    least = float(max(_underflow(x, assumptions) / x.roundoff for x in (accumulator, FLOAT64)))
    ordinary = np.isfinite(sample.got) & (magnitude > least * sample.factors[0].shape[1])
    ordinary &= magnitude < float(min(accumulator.largest, FLOAT64.largest)) / 2
    for format in {assumptions.storage, assumptions.compute}:
        ordinary &= sample.stored < float(min(format.largest, FLOAT64.largest))
        if assumptions.flushes(format) or not format.contains(assumptions.storage):
            for each in map(abs, sample.factors):
                ordinary &= ~((each < float(format.smallest_normal)) & (each > 0)).any(1)
    return np.asarray(ordinary)


def _underflow(format: Format, assumptions: Assumptions) -> Fraction:
    return format.smallest_normal if assumptions.flushes(format) else format.smallest_subnormal


def _ulp(values: Array, roundoff: float) -> Array:
    return np.asarray(np.ldexp(roundoff, np.frexp(values)[1]))


def _growth(assumptions: Assumptions) -> float:
    """An error is itself rounded, at most four times, on its way to the result."""
    return (1 + float(narrowest_store(assumptions).roundoff)) ** 4


def _fixed(sample: Sample, magnitude: Array, length: int, assumptions: Assumptions) -> Array:
    """Stored values, underflow, inputs that the profile lets be narrowed, and our own float64."""
    store = narrowest_store(assumptions)
    share = (length + 2) * float(FLOAT64.roundoff)
    narrowest = min(store, assumptions.accumulator, key=lambda each: each.precision)
    if narrowest.precision < assumptions.storage.precision:
        share += 2 * len(sample.factors) * float(narrowest.roundoff)
    underflow = 2 * length * float(_underflow(assumptions.accumulator, assumptions))
    lost = float(store.roundoff) * sample.stored + share * magnitude + underflow
    return np.asarray(lost * _growth(assumptions))


def _by_piece(values: Array) -> Array:
    """The running sum of each row, from 0, at the ends of its pieces."""
    starts = np.arange(_PIECES) * values.shape[1] // _PIECES
    return np.pad(np.add.reduceat(values, starts, axis=1).cumsum(1), ((0, 0), (1, 0)))


def _drifts(terms: Array) -> tuple[Array, list[Array]]:
    """Adding a term to a larger sum rounds the term to that sum's ulp, which may be any finer grid.

    Repeated terms, and those too small to move the sum, are then all off the same way. Returns the
    most that builds up over a run of the row, with the signs or without, and each grid's total.
    """
    low = (terms - 2 * np.rint(terms / 2)).astype(np.float32)
    signs = np.sign(terms).astype(np.float32)
    most, totals = np.zeros(len(terms)), []
    for level in range(terms.shape[1].bit_length() // 2 + 1):  # a finer one stays within the spread
        low -= np.rint(low)
        signed, unsigned = (_by_piece(each) / 2**level for each in (low, low * signs))
        most = np.max([most, np.ptp(signed, axis=1), np.ptp(unsigned, axis=1)], axis=0)
        totals.append(signed[:, -1])
        low *= 2
    return most, totals


def _truncation(terms: Array, roundoff: float, is_mean: bool) -> tuple[Array, Array]:
    """In index order, each addition may cut an ulp off its term or its sum, as tensor cores do.

    A mean may add other values than its terms, whose bias we cannot see. It gets both directions.
    """
    partial = terms.cumsum(1)
    ulps = 2 * roundoff * abs(partial)
    may_fall, may_rise = np.maximum(terms, partial) > 0, np.minimum(terms, partial) < 0
    return -(ulps * (may_fall | is_mean)).sum(1), (ulps * (may_rise | is_mean)).sum(1)


def _repeats(terms: Array) -> Array:
    """Summed along each row. Terms with the same leading bits may round alike, at any scale."""
    keys = (terms.view(np.int64) >> (FLOAT64.fraction_bits - _KEY_BITS)) & (2**_KEY_BITS - 1)
    present = terms != 0
    return np.asarray(np.sum(np.bincount(keys[present], minlength=1)[keys] * present, axis=1))
