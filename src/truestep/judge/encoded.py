"""State that is stored as codes with a scale for each block, and whether it encodes the rule's.

A step decodes the old state, updates the parameter from the new moments, and only then encodes
them. Those moments are not seen, but they have bounds. An encoding conforms if some values within
the bounds give it: each scale fits the extremes of its block, and each code is the nearest.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from truestep.bounds.expected import Floats, Measures, Outcomes, underflow_of
from truestep.bounds.stages import Stages
from truestep.bounds.verdict import Evidence, Tally, Violation
from truestep.core.formats import FLOAT32, Format, format_of
from truestep.core.profiles import Assumptions
from truestep.core.shapes import Shape
from truestep.judge.arrays import Array, floats
from truestep.judge.elements import Sample
from truestep.judge.failure import Failure

# What may be added to a block's largest size, or be its least value, lest a scale be 0.
FLOOR = 1e-12
BOOK_SIZE = 256
# After a buffer's name, for its two outputs.
CODES, SCALE = ".codes", ".scale"
UNJUDGED_CODES = "quantised state was read, but its new codes and scales were not judged"


@dataclass(frozen=True, eq=False)
class Encoded:
    """Element i of the flattened tensor is book[codes[i]]·scales[i // block] + offsets[i // block].

    `codes` may hold only the elements at `positions`, which rise. The scales are those of all.
    """

    codes: Array
    book: Floats  # NaN for a code that means nothing
    scales: Array
    block: int
    size: int
    offsets: Array | None = None
    positions: Array | None = None
    floor: float = FLOOR
    nearest: bool = True  # or else either neighbour in the book will do

    def take(self, indices: Any) -> "Encoded":
        if self.positions is not None:
            positions = self.positions[indices]
        elif isinstance(indices, slice):
            positions = np.arange(*indices.indices(self.size))
        else:
            positions = indices if indices.dtype != bool else np.flatnonzero(indices)
        return replace(self, codes=self.codes[indices], positions=positions)

    def spread(self, of_blocks: Array) -> Array:
        """The value of each element's block."""
        if self.positions is None:
            return np.repeat(of_blocks, min(self.block, self.size))[: self.size]
        return np.asarray(of_blocks[self.positions // self.block])

    def products(self) -> Floats:
        """Exact for a book and scales in float32."""
        with np.errstate(all="ignore"):
            return np.asarray(self.book.take(self.codes) * self.spread(floats(self.scales)))

    def values(self) -> Floats:
        products = self.products()
        return products if self.offsets is None else products + self.spread(floats(self.offsets))

    def radius(self, assumed: Assumptions) -> Floats | None:
        """How far a decoding may err, if it takes more than the one rounding of any input.

        It may divide by a constant, through a reciprocal too, and take a range from its two ends.
        """
        is_listed = np.array_equal(self.book, self.book.astype(np.float32), equal_nan=True)
        if is_listed and self.offsets is None:
            return None
        sizes, roundings = abs(self.products()), Stages(assumed).division(assumed.compute) + 2
        may_underflow = self.book.take(self.codes) != 0  # a product with 0 is exact
        lost = may_underflow * _underflow(assumed, assumed.compute) * self.top
        return np.asarray(roundings * _roundoff(assumed) * sizes + lost)

    @cached_property
    def entries(self) -> Floats:
        return np.unique(self.book[np.isfinite(self.book)])

    @property
    def top(self) -> float:
        return float(self.entries[-1])


def _roundoff(assumed: Assumptions) -> float:
    """A book is in float32, whatever the parameter is in."""
    return float(max(assumed.compute.roundoff, FLOAT32.roundoff))


def _underflow(assumed: Assumptions, format: Format) -> float:
    return float(format.smallest_normal * (1 if assumed.flushes(format) else format.roundoff))


class Enclosure(NamedTuple):
    """Of a new moment: about its true value, and the ends of its bound. NaN where it has none."""

    true: Floats
    low: Floats
    high: Floats


class EncodingJudge:
    """For one buffer of one sample. `add` takes its elements in pieces, and `finish` the scales."""

    def __init__(
        self,
        name: str,
        new: Encoded,
        sample: Sample,
        assumed: Assumptions,
        is_square: bool,
        tally: Tally,
        measures: bool,
    ) -> None:
        self._name, self._new, self._sample, self._is_square = name, new, sample, is_square
        self._tally, self._measures = tally, measures
        own = format_of(new.scales, f"the scale of {name}")
        # The scale's own rounding, a quotient, and those of finding a midpoint and comparing to it.
        roundings = Stages(assumed).division(assumed.compute) + 4
        self._error = float(own.roundoff) + roundings * _roundoff(assumed)
        tiny = max(_underflow(assumed, each) for each in (own, assumed.compute))
        self._scales = floats(new.scales)
        self._offsets = np.zeros_like(self._scales) if new.offsets is None else floats(new.offsets)
        self._slack = tiny * (1 + new.top + abs(self._scales)) + self._error * abs(self._offsets)
        self._faintest = max(underflow_of(assumed), min(new.floor, FLOOR))
        # Past this the reciprocal of a scale underflows.
        self._most = 1 / float(assumed.compute.smallest_normal)
        self._edges = _edges(new, self._error)
        # For each block: the greatest of the three parts of an enclosure, and of their negations.
        self._peaks = np.full((2, 3, len(self._scales)), -np.inf)
        self._counts = np.zeros(len(self._scales), int)
        self._wrong_code: Failure | None = None

    def add(self, piece: slice, moment: Enclosure, inputs: Mapping[str, Array]) -> None:
        new = self._new.take(piece)
        assert new.positions is not None
        blocks = new.positions // new.block
        starts = np.flatnonzero(np.diff(blocks, prepend=-1))
        present, lengths = blocks[starts], np.diff(starts, append=len(blocks))
        self._counts[present] += lengths
        for at, each in enumerate(moment):
            found = np.maximum.reduceat(each, starts), -np.minimum.reduceat(each, starts)
            self._peaks[:, at, present] = np.maximum(self._peaks[:, at, present], found)
        scale, offset, slack = (
            np.repeat(each[present], lengths) for each in (self._scales, self._offsets, self._slack)
        )
        # The values that have each element's code. Under a scale of 0, all do.
        least = np.where(scale == 0, -np.inf, self._edges[0].take(new.codes) * scale + offset)
        most = np.where(scale == 0, np.inf, self._edges[1].take(new.codes) * scale + offset)
        least, most = least - slack, most + slack
        is_bounded = np.isfinite(moment.high + offset) & (scale >= 0) & (scale <= self._most)
        is_wrong = is_bounded & ~((least <= moment.high) & (most >= moment.low))
        got, old = self._sample.outputs[self._name].reshape(-1)[piece], inputs.get(self._name, 0.0)
        if self._is_square:
            is_lost = got < -slack
        else:
            is_at_rest = (moment.true == 0) & (inputs["grad"] == 0) & (old == 0)
            is_lost = is_at_rest & ((got < moment.low) | (got > moment.high))
        is_lost &= is_bounded
        for flags in (is_lost, is_wrong):
            if not self._wrong_code and flags.any():
                at = int(flags.argmax())
                one = Enclosure(*(each[at] for each in moment))
                self._wrong_code = self._code_failure(piece.start + at, one, flags is is_lost)
        self._count(CODES, is_bounded, moment, (least, most), old, blocks)

    def finish(self) -> None:
        """Raises Failure. A wrong scale is told before a wrong code, which it may have caused."""
        new, seen = self._new, np.flatnonzero(self._counts)
        is_whole = self._counts[seen] == np.minimum(new.block, new.size - seen * new.block)
        (true, low, high), (less_true, less_high, less_low) = self._peaks[:, :, seen]
        upper, lower = Enclosure(true, low, high), Enclosure(less_true, less_low, less_high)
        scales, offsets = self._scales[seen], self._offsets[seen]
        if new.offsets is None:
            ends = [(Enclosure(*np.maximum(upper, lower)), new.top * scales, 0.0)]
        else:
            # A range may be stretched to hold 0, and be moved by a step so that 0 has a code.
            step = abs(scales) * np.diff(new.entries).max()
            ends = [
                (peak._replace(high=np.maximum(peak.high, 0)), end, step)
                for peak, end in (
                    (upper, offsets + new.top * scales),
                    (lower, -offsets - new.entries[0] * scales),
                )
            ]
        for side, (peak, got, room) in enumerate(ends):
            slack = room + self._slack[seen] + self._error * abs(peak.high)
            slack = np.nan_to_num(slack, posinf=0)
            least, most = peak.low - slack, peak.high + slack + new.floor * (1 + self._error)
            # The peak of a block may lie outside a sample, and so may a NaN.
            is_bounded = np.isfinite(peak.high) & (is_whole | np.isfinite(got))
            is_wrong = is_bounded & ~((got >= least) & ((got <= most) | ~is_whole))
            for at in np.flatnonzero(is_wrong)[:1]:
                sign, allowed = -1 if side else 1, (peak.true[at], least[at], most[at])
                raise self._scale_failure(seen[at], *(sign * each for each in allowed))
            if new.floor < np.inf and not side:
                whole = Enclosure(*(each[is_whole] for each in (peak.true, least, most)))
                size = np.where(abs(whole.true) > 2 * new.floor, whole.true, 0)
                found = (got[is_whole],) * 2
                self._count(SCALE, is_bounded[is_whole], whole._replace(true=size), found, 0.0)
        if self._wrong_code:
            raise self._wrong_code

    def _count(
        self,
        output: str,
        is_bounded: Array,
        moment: Enclosure,
        cell: tuple[Floats, Floats],
        old: Any,
        rows: Array | None = None,
    ) -> None:
        """A moment that was scaled until its bound left the `cell` would have failed."""
        evidence = self._tally.outputs.setdefault(self._name + output, Evidence())
        if not self._measures:
            evidence.elements += is_bounded.size
            evidence.undecided += is_bounded.size - int(np.count_nonzero(is_bounded))
            return
        (true, low, high), (least, most) = moment, cell
        size = np.where(is_bounded & (abs(true) > self._faintest), abs(true), 0)
        room = np.where(size > 0, np.minimum(most - low, high - least), 0)
        room = np.maximum(room, np.maximum(high - true, true - low))
        changing = (size > 0) & (true != old)
        telling = changing & ((old < least - (high - low)) | (old > most + (high - low)))
        measures = Measures(np.zeros_like(room), room, size)
        evidence.add(
            Evidence.of(Outcomes(is_bounded, False, changing, telling, measures), None, rows)
        )

    def _code_failure(self, at: int, moment: Enclosure, is_lost: bool) -> Failure:
        one, got = self._new.take(np.array([at])), self._sample.outputs[self._name].flat[at]
        scale, offset, slack = (
            one.spread(x)[0] for x in (self._scales, self._offsets, self._slack)
        )
        values = one.book * scale + offset
        least, most = (each * scale + offset for each in self._edges)
        fitting = values[(least - slack <= moment.high) & (most + slack >= moment.low)]
        problem, ends = "does not have the nearest code", (fitting if fitting.size else moment)
        if is_lost and self._is_square:
            problem, ends = "is stored as a negative number", (0.0, max(ends))
        elif is_lost:
            problem = "should stay 0 but is stored as another number, which moves the parameter"
            ends = (moment.low, moment.high)
        found = Violation(
            self._name, self._index(at), moment.true, min(ends), max(ends), float(got)
        )
        inputs = {name: float(x.flat[at]) for name, x in self._sample.inputs.items()}
        return self._failure(f"{{}} {problem}", found, inputs | {"scale": float(scale)})

    def _scale_failure(self, block: int, true: float, *ends: float) -> Failure:
        """The ends are those of the range, which is told as the scale that would give it."""
        new, first = self._new, block * self._new.block
        at = first if new.positions is None else int(new.positions.searchsorted(first))
        got, name = self._scales[block], self._name + SCALE
        if new.offsets is not None:
            span = self._offsets[block] + new.entries[[0, -1]] * got
            problem = f"the block from {{}} spans [{span[0]:.7g}, {span[1]:.7g}]"
            problem += f", though one end of its values is {true:.7g}"
            width = self._peaks[:, 0, block].sum() / (new.top - new.entries[0])
            found = Violation(name, self._index(at), width, width, width, float(got))
            return self._failure(problem, found, {})
        low, high = (each / new.top for each in ends)
        found = Violation(name, self._index(at), true / new.top, low, high, float(got))
        fault = "too large for" if got > found.high else "not large enough for"
        return self._failure(f"the scale of the block from {{}} is {fault} its values", found, {})

    def _index(self, at: int) -> Shape:
        return tuple(map(int, np.unravel_index(at, self._sample.shape)))

    def _failure(self, problem: str, found: Violation, inputs: Mapping[str, float]) -> Failure:
        element = f"{self._name}{list(found.index) or ''}"
        self._tally.worst_ratio = np.inf
        return Failure("encoding", problem.format(element), self._sample.tensor, found, inputs)


def _edges(encoded: Encoded, error: float) -> tuple[Floats, Floats]:
    """For each code, the least and the greatest quotient by the scale that may be given it."""
    below, above = encoded.entries[:-1], encoded.entries[1:]
    slack, middle = error * np.maximum(abs(below), abs(above)), (below + above) / 2
    lows, highs = (middle, middle) if encoded.nearest else (below, above)
    # A value may keep its sign, or stay apart from 0, as on bitsandbytes' CUDA path.
    lows, highs = np.where(below == 0, 0, lows), np.where(above == 0, 0, highs)
    places = np.minimum(encoded.entries.searchsorted(encoded.book), len(below))
    edges = np.append(-np.inf, lows - slack), np.append(highs + slack, np.inf)
    least, most = (np.where(np.isfinite(encoded.book), x[places], np.nan) for x in edges)
    return least, most
