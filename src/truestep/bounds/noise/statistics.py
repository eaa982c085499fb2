"""Holds the errors of a result against those of the runs.

An element's excess is how far it is from the truth beyond the rounding of its store, over the
spread of its runs. The tests are on its root mean square over a group of elements, and on the
errors' lean: the weighted mean of error over true value.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from truestep.bounds.expected import Measures, underflow_of
from truestep.bounds.noise.arithmetic import Array, jitter
from truestep.bounds.noise.runs import Piece
from truestep.bounds.noise.steps import is_narrow
from truestep.bounds.noise.tiles import ALIGNMENT, Box
from truestep.bounds.verdict import Evidence, Violation, row_length
from truestep.core.formats import FLOAT64
from truestep.core.profiles import Assumptions
from truestep.core.shapes import Shape

# The limits, in deviations. The first is for a large group of independent errors. The others are
# for errors of one source: in an output that has one such group, and in one that has a million.
_GROUP_LIMIT, LONE_LIMIT, ELEMENT_LIMIT = 2, 5.5, 10
PARTS = 8  # of the rows, each with a lean of its own
SMOOTH = 16  # squares that are so many times smaller than others are next to none
_GOLDEN = (5**0.5 - 1) / 2  # its multiples spread evenly, however many are taken
_SHORTEST_STEADIED, _STEADYING = 32, 256  # elements of a row


class Finding(NamedTuple):
    """The test that came nearest to its limit. `element` is a typical one of `box`."""

    ratio: float
    test: str  # "element", "row", "column", "tile", "part" or "lean"
    measured: float
    box: Box
    element: Violation
    # Of its piece: the errors over the values in root mean square, and whether most rows have them.
    relative: float = 0.0
    is_widespread: bool = False
    is_everywhere: bool = False  # so many rows and elements have them that no luck explains it


def group_limit(count: Any, size: int, squares: Any = ()) -> Any:
    """For groups of `count` of an output's `size` elements.

    `squares` are each run's sums over the groups, which vary as far as errors have one source.
    """
    shared = 0
    if len(squares) > 1:
        shared = np.nan_to_num(squares.std(0, ddof=1) / squares.mean(0)) / math.sqrt(2)
    most = np.interp(np.log10(size / count), (0, 6), (LONE_LIMIT, ELEMENT_LIMIT))
    return _GROUP_LIMIT + (most - _GROUP_LIMIT) * np.clip(shared, count**-0.5, 1)


class Origin(NamedTuple):
    """A result that is these values plus the truth. Adding them errs by `share` of the larger."""

    values: Array
    share: float


class Errors:
    """One piece, as a matrix. A vector is folded into several rows."""

    def __init__(
        self, piece: Piece, result: Array, assumed: Assumptions, origin: Origin | None = None
    ) -> None:
        self.piece, self._whole, self.size = piece, result.shape, result.size
        self.is_folded = math.prod(result.shape[:-1]) == 1
        self.width = row_length(piece.true.shape) if self.is_folded else piece.true.shape[-1]
        given, self.true = result[(*piece.box, ...)], self._matrix(piece.true)
        self.sizes = None  # what a resolution is relative to, if not to the truth
        if origin:
            old, new = origin.values[(*piece.box, ...)].astype(float), given.astype(float)
            given, old = new - old, self._matrix(old).astype(piece.true.dtype)
            self.sizes = np.maximum(abs(old + self.true), abs(self.true))
        self.got = self._matrix(given.astype(piece.true.dtype))
        self.is_glance, self.is_decided = piece.magnitude is not None, np.True_
        self.runs = self._matrix(piece.runs) - self.true
        if piece.magnitude is not None:
            self.spread = _steadied(abs(self.runs[0]), self._matrix(piece.magnitude))
        else:
            self.spread = _root_mean_square(self.runs)
            largest = float(min(assumed.result_format.largest, FLOAT64.largest))
            reach = abs(self.true) if self.sizes is None else self.sizes
            self.is_decided = reach + ELEMENT_LIMIT * self.spread <= largest
            if not self.is_decided.all():
                self.true, self.got, self.runs, self.spread = (
                    np.where(self.is_decided, each, 0)
                    for each in (self.true, self.got, self.runs, self.spread)
                )
        self.stored: Any = (
            None  # the error of the truth's own store, which many elements average out
        )
        if not self.is_glance or self.size <= _STEADYING:
            kept = self.true.astype(result.dtype).astype(float)
            least = underflow_of(assumed) * assumed.flushes(assumed.result_format)
            self.stored = np.where(abs(self.true) < least, 0, kept) - self.true
        self.spread += np.finfo(self.true.dtype).smallest_normal
        self.store = _half_ulps(self.got, assumed)
        self.leaning = self.runs  # as the test of the lean takes them
        if origin and self.sizes is not None:
            self.sizes = np.where(self.is_decided, self.sizes, 0)
            self._add_stores(np.where(self.is_decided, old, 0), origin.share, result.dtype, assumed)
        self.error = self.got - self.true
        self.excess = abs(self.error)
        self.excess -= self.store
        np.maximum(self.excess, 0, out=self.excess)
        self.excess /= self.spread
        if not np.isfinite(self.excess.max()):
            self.excess[~np.isfinite(self.excess)] = np.inf

    def _add_stores(self, old: Array, share: float, dtype: Any, assumed: Assumptions) -> None:
        """A step may store its parameter once for each term, and rounds a factor such as 1 − ηλ.

        An element is allowed the worst of that. The lean is allowed the factor, and takes the rest
        from the runs. Each stores on the real grid, shifted by some part of an ulp, since a step
        that is taken term by term meets the grid elsewhere. Steps of one size so lean together.
        """
        assert self.sizes is not None
        larger = np.maximum(abs(old), self.sizes)
        self.store, half = 3 * self.store + share * larger, _half_ulps(larger, assumed)
        is_tiny = self.sizes * float(assumed.result_format.roundoff) < underflow_of(assumed)
        self.stored = np.where(is_tiny, np.copysign(self.store, self.true), share * old)
        new = old.astype(float) + self.true
        draws = np.random.default_rng(0).random((2, len(self.runs)))
        earlier = jitter(draws[0], old[None]) + jitter(draws[1], new[None])
        shifts = (2 * np.arange(len(self.runs)) * _GOLDEN % 2 - 1)[:, None, None]
        new = new + np.copysign(half, self.true) * shifts
        last = (new + self.runs).astype(dtype).astype(float) - new
        self.leaning = np.where(is_tiny, self.runs, last + half * earlier).astype(self.runs.dtype)

    def _matrix(self, values: Array) -> Array:
        leading = values.shape[: values.ndim - self.piece.true.ndim]
        if padding := -self.piece.true.size % self.width:
            flat = values.reshape(*leading, -1)
            values = np.pad(flat, [*[(0, 0)] * len(leading), (0, padding)])
        return values.reshape(*leading, -1, self.width)

    def indices(self, flat: Any) -> list[Any]:
        """In the whole output, from positions in the matrix."""
        shape = self.piece.true.shape
        own = np.unravel_index(np.minimum(flat, math.prod(shape) - 1), shape) if shape else ()
        return [x + side.start for x, side in zip(own, self.piece.box, strict=True)]

    def row_starts(self) -> Array:
        """Where each row starts in the flattened output."""
        starts = self.indices(np.arange(len(self.true)) * self.width)
        return np.atleast_1d(np.ravel_multi_index(starts, self._whole) if starts else 0)

    def violation(self, at: tuple[int, int], room: float) -> Violation:
        index, true = (
            tuple(map(int, self.indices(at[0] * self.width + at[1]))),
            float(self.true[at]),
        )
        return Violation(
            self.piece.output, index, true, true - room, true + room, float(self.got[at])
        )

    def finding(self, ratio: float, test: str, limit: float, group: Box) -> Finding:
        inside = self.excess[group]
        row, column = np.unravel_index(inside.argmax(), inside.shape)
        at = group[0].start + int(row), group[1].start + int(column)
        rows, columns = (np.arange(size)[x] for size, x in zip(self.true.shape, group, strict=True))
        edges = rows[:, None] * self.width + (columns if self.is_folded else columns[[0, -1]])
        box = tuple(slice(int(x.min()), int(x.max()) + 1) for x in self.indices(edges))
        room = float(limit * self.spread[at] + np.nan_to_num(self.store[at], posinf=0))
        found = Finding(ratio, test, ratio * limit, box, self.violation(at, room))
        if ratio <= 1:
            return found
        unit, rows = abs(self.true).max(), np.square(self.excess).mean(1)
        error, size = (float(np.linalg.norm(each / unit)) for each in (self.error, self.true))
        relative = error / size if size > 0 else math.inf
        is_widespread = bool(np.median(rows) > 1)
        are_many = len(rows) >= PARTS and not self.is_folded and np.mean(self.excess > 1) > 0.25
        return found._replace(
            relative=relative,
            is_widespread=is_widespread,
            is_everywhere=is_widespread and bool(are_many),
        )


def _root_mean_square(runs: Array) -> Array:
    most = abs(runs).max(0)
    scaled = runs / np.where(most > 0, most, 1)
    return np.asarray(most * np.sqrt(np.einsum("kij,kij->ij", scaled, scaled) / len(runs)))


def _steadied(spread: Array, magnitude: Array) -> Array:
    """One run may be right by chance. So no element's spread is below what is usual in its row."""
    sample = (slice(None), slice(None, None, spread.shape[1] // _STEADYING | 1))
    logs = np.log(spread[sample] / magnitude[sample])
    is_known, axis = np.isfinite(logs), 1 if spread.shape[1] >= _SHORTEST_STEADIED else None
    count = is_known.sum(axis, keepdims=True, dtype=logs.dtype)
    usual = np.exp(np.where(is_known, logs, 0).sum(axis, keepdims=True) / count)
    # The geometric mean of a normal number's size is 0.53 of its root mean square.
    return np.asarray(np.maximum(spread, magnitude * np.nan_to_num(usual / 0.53), out=spread))


def _half_ulps(got: Array, assumed: Assumptions) -> Array:
    """With a little to spare, for a store by way of float32, and for the truth's own rounding."""
    info, format = np.finfo(got.dtype), assumed.result_format
    exponents = got.view(f"i{got.itemsize}") & ((1 << info.nexp) - 1) << info.nmant
    halves = exponents.view(got.dtype)
    halves *= float(format.roundoff) * (1 + 2**-6)
    least = underflow_of(assumed) * (1 if assumed.flushes(format) else 0.51)
    return np.asarray(np.maximum(halves, max(least, info.smallest_normal), out=halves))


@dataclass
class Look:
    """What the tests within one piece show, and its part of the tests on the whole output."""

    worst: Finding
    evidence: Evidence
    faint: int  # rows of which one run cannot tell whether a fault would have shown
    columns: tuple[slice, int, Array] | None = None  # which they are, their length, and their sums
    leans: Any = 0  # for each sum, each kind of weight and each part
    leaning: dict[int, Violation] = field(default_factory=dict)  # an element for each direction
    # The rows that are the truth times a factor, by an index in each: how far that is from 1.
    scaled: dict[Shape, float] = field(default_factory=dict)


def look_at(errors: Errors, assumed: Assumptions) -> Look:
    squares = np.square(errors.excess)[None]
    if not errors.is_glance:
        squares = np.concatenate([squares, np.square(errors.runs / errors.spread)])
    columns = squares.sum(1)
    worst = errors.finding(*max(_tests(errors, squares, columns), key=lambda each: each[0]))
    # The weights are those of least squares, with the store as one more error.
    weights = np.reciprocal(errors.spread + errors.store)
    true = errors.true * weights
    strength = _dot(true, true)
    limits = group_limit(errors.width, errors.size, squares[1:].sum(2))
    look = Look(worst, *_evidence(errors, true, strength, limits))
    look.columns = None if errors.is_folded else (errors.piece.box[-1], len(true), columns)
    if is_narrow(assumed.coarsest):
        sums, parts = (
            _lean_sums(errors, weights, true, strength),
            errors.row_starts() * PARTS // errors.size,
        )
        both = zip(sums, _even_lean_sums(errors), strict=True)
        look.leans = np.array([[np.bincount(parts, x, PARTS) for x in each] for each in both])
        look.scaled = _scaled_rows(errors, sums, float(assumed.coarsest.roundoff))
        for sign in () if errors.is_glance else (1, -1):
            at: Any = np.unravel_index((sign * errors.error * weights * true).argmax(), true.shape)
            look.leaning[sign] = errors.violation(at, 0)
    return look


def _evidence(errors: Errors, true: Array, strength: Array, limits: Any) -> tuple[Evidence, int]:
    """`true` is in units of the errors, and `strength` has its rows' sums of squares."""
    evidence = Evidence(
        errors.piece.true.size,
        int(np.count_nonzero(~errors.is_decided)),
        int(np.count_nonzero(errors.true != 0)),
        int(np.count_nonzero(abs(true) > LONE_LIMIT)),
    )
    if not (is_moving := strength > 0).all():
        # A zero that no run gives may only have cancelled in the truth's own arithmetic.
        is_moving = np.asarray(errors.true.any(1) | np.any(errors.runs.all(0), 1))
    if errors.sizes is not None:
        sizes = errors.sizes / (errors.spread + errors.store)
        strength = _dot(sizes, sizes)
    is_faint = is_moving & ~(strength > errors.width * (LONE_LIMIT * errors.piece.understated) ** 2)
    strength = strength / errors.piece.understated**2
    resolutions = limits * np.sqrt(errors.width / strength)
    evidence.count_rows(Measures(resolutions, resolutions, is_moving.astype(float)))
    return evidence, int(np.count_nonzero(is_faint))


def _tests(
    errors: Errors, squares: Array, columns: Array
) -> Iterator[tuple[float, str, float, Box]]:
    height, width = squares.shape[1:]
    row, column = map(int, np.unravel_index(errors.excess.argmax(), (height, width)))
    limit = float(group_limit(1, errors.size))
    ratio = float(errors.excess[row, column]) / limit
    yield ratio, "element", limit, (slice(row, row + 1), slice(column, column + 1))
    if not ratio:
        return
    # Tiles are aligned within each matrix of a batch.
    shape = (1, 1) if errors.is_folded else errors.piece.true.shape
    groups = _groups(height, width, shape[-2], errors.size)
    bands = np.add.reduceat(squares, groups["tile"].tops[:-1], 1)
    tiles = np.add.reduceat(bands, groups["tile"].lefts[:-1], 2)
    every = columns.sum(1)[:, None, None], squares.sum(2)[:, :, None], columns[:, None], tiles
    for (test, (tops, lefts, counts, limits)), sums in zip(groups.items(), every, strict=True):
        limits = limits if errors.is_glance else group_limit(counts, errors.size, sums[1:])
        ratios = np.sqrt(sums[0] / counts) / limits
        at = down, across = divmod(int(ratios.argmax()), ratios.shape[1])
        box = slice(*tops[down : down + 2].tolist()), slice(*lefts[across : across + 2].tolist())
        yield float(ratios[at]), test, float(limits[at]), box


class _Groups(NamedTuple):
    """Their edges, how many elements each has, and the limits of a glance."""

    tops: Array
    lefts: Array
    counts: Array
    limits: Array


@lru_cache(16)
def _groups(height: int, width: int, rows_in_a_matrix: int, size: int) -> dict[str, _Groups]:
    rows, columns = np.arange(height), np.arange(width)
    tiles = rows[rows % rows_in_a_matrix % ALIGNMENT == 0], columns[::ALIGNMENT]
    starts: Any = {"part": (0, 0), "row": (rows, 0), "column": (0, columns), "tile": tiles}
    found = {}
    for test, (down, across) in starts.items():
        tops, lefts = np.append(down, height), np.append(across, width)
        counts = np.outer(np.diff(tops), np.diff(lefts))
        found[test] = _Groups(tops, lefts, counts, group_limit(counts, size))
    return found


def _lean_sums(errors: Errors, weights: Any, true: Array, strength: Array) -> Array:
    """By row: Σt², Σt·e of the truth's own store, and Σt·e and Σe² of the result and each run."""
    sums = [
        strength,
        0 * strength if errors.stored is None else _dot(true, errors.stored * weights),
    ]
    for each in (errors.error, *errors.leaning):
        own = each * weights
        sums += [_dot(true, own), _dot(own, own)]
    return np.array(sums, float)


def parted(sums: Array) -> tuple[Array, Array]:
    """Σe² of the result and of each run, along the truth and across it."""
    along = np.square(sums[2::2]) / sums[0]
    return along, sums[3::2] - along


def _scaled_rows(errors: Errors, sums: Array, roundoff: float) -> dict[Shape, float]:
    """Those that are several roundoffs off with next to no scatter, though the runs have much."""
    (along, across), leans = parted(sums), abs(sums[2] / sums[0])
    is_smooth = SMOOTH * across[0] < np.minimum(along[0], across[1:].mean(0))
    rows = np.flatnonzero(is_smooth & (across[1:].mean(0) > SMOOTH / 2) & (leans > 3 * roundoff))
    indices = np.transpose(errors.indices(rows * errors.width)).tolist()
    return dict(zip(map(tuple, indices), leans[rows].tolist(), strict=False))


def _even_lean_sums(errors: Errors) -> Array:
    """With equal weights. The greatest values then count most, however few they are."""
    unit = float(max(errors.true.max(), -errors.true.min(), 2.0**-100))
    true = errors.true * (1 / unit)
    return _lean_sums(errors, 1 / unit, true, _dot(true, true)) * unit**2


def _dot(left: Array, right: Array) -> Array:
    return np.asarray(np.vecdot(left, right))
