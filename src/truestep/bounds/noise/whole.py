"""The tests of the noise that run across the pieces of an output: its columns, and its lean."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from truestep.bounds.noise.arithmetic import Array
from truestep.bounds.noise.statistics import (
    LONE_LIMIT,
    PARTS,
    SMOOTH,
    Finding,
    Look,
    group_limit,
    parted,
)
from truestep.bounds.noise.tiles import Box
from truestep.bounds.verdict import Violation
from truestep.core.profiles import Assumptions
from truestep.core.shapes import Shape

_LEAN_ROUNDOFFS = 0.75  # for coefficients that are rounded in some other way than in the runs


@dataclass
class Whole:
    """The tests that run across the pieces of an output. `slack` is the lean of its sums."""

    name: str
    shape: Shape
    assumed: Assumptions
    slack: float
    _columns: Any = None  # their lengths, and then their sums
    _leans: Any = 0
    _leaning: dict[int, Violation] = field(default_factory=dict)

    def add(self, look: Look) -> None:
        self._leans = self._leans + look.leans
        self._leaning = look.leaning | self._leaning
        if look.columns:
            which, length, sums = look.columns
            if self._columns is None:
                self._columns = np.zeros((1 + len(sums), self.shape[-1]))
            self._columns[0, which] += length
            self._columns[1:, which] += sums

    def column(self) -> tuple[float, float, int]:
        """The worst one's ratio, its limit and its place."""
        if self._columns is None:
            return 0.0, 0.0, 0
        lengths, size = np.maximum(self._columns[0], 1), math.prod(self.shape)
        limits = group_limit(lengths, size, self._columns[2:])
        ratios = np.sqrt(self._columns[1] / lengths) / limits
        at = int(ratios.argmax())
        return float(ratios[at]), float(limits[at]), at

    def leans(self, kind: int = 0) -> tuple[Array, Array, float]:
        """For each part and last for the whole, the lean and its limit; and what that leaves out.

        A glance's limit is no more than the true one. It goes by how its parts' runs differ.
        """
        if not np.ndim(self._leans) or not self._leans[0, kind].any():
            return np.zeros(1), np.full(1, np.inf), 0.0
        sums = np.column_stack([self._leans[:, kind], self._leans[:, kind].sum(1)])
        is_known = sums[0] != 0
        strength = np.where(is_known, sums[0], np.nan)
        lean, *runs = sums[2::2] / strength
        if runs[1:]:
            usual, spread, unseen = np.mean(runs, 0), np.std(runs, 0, ddof=1), 0.0
        else:
            variance = np.mean(((runs[0] - runs[0][-1]) ** 2 * strength)[is_known][:-1])
            # A lone part has none to differ from. Its one run is seldom 2.5 deviations out.
            is_lone = np.count_nonzero(is_known) == 2
            usual, spread = 0, abs(runs[0]) / 2 if is_lone else np.sqrt(variance / strength)
            unseen = LONE_LIMIT * (abs(runs[0][-1]) + spread[is_known].mean())
        roundoff = float(self.assumed.coarsest.roundoff)
        limit = abs(sums[1]) / strength + _LEAN_ROUNDOFFS * roundoff + self.slack + 2 * abs(usual)
        limit += LONE_LIMIT * np.maximum(spread, 0 if kind else 0.5 * strength**-0.5)
        return np.where(is_known, lean, 0), np.where(is_known, limit, np.inf), unseen

    def lean_resolution(self, understated: float) -> float:
        """The factor that would fail in any one part."""
        leans, limits, unseen = self.leans()
        is_known = np.isfinite(limits)
        return (
            float((limits + abs(leans))[is_known].max() + unseen * understated)
            if is_known.any()
            else math.inf
        )

    def is_all_lean(self) -> bool:
        """Whether the result is about the truth times one factor."""
        if not np.ndim(self._leans):
            return False
        along, across = parted(self._leans[:, 0].sum(1))
        return bool(SMOOTH * across[0] < along[0])

    def _worse_leans(self) -> tuple[Array, Array, float]:
        return max(map(self.leans, (0, 1)), key=lambda each: abs(each[0] / each[1]).max())

    def ratio(self) -> float:
        leans, limits, _ = self._worse_leans()
        return float(np.nan_to_num(max(abs(leans / limits).max(), self.column()[0]), nan=np.inf))

    def leaning_box(self, lean: float) -> Box:
        """Around the parts that lean at least half as far, or the whole if that is most of them."""
        parts = np.flatnonzero(self._worse_leans()[0][:PARTS] / lean > 0.5).tolist()
        box, size = [slice(0, each) for each in self.shape], math.prod(self.shape)
        if 0 < len(parts) <= PARTS // 2 and size >= PARTS:
            first, stop = (-(-each * size // PARTS) for each in (parts[0], parts[-1] + 1))
            for axis, ends in enumerate(np.unravel_index([first, stop - 1], self.shape)):
                box[axis] = slice(int(ends[0]), int(ends[1]) + 1)
                if ends[0] != ends[1]:
                    break
        return tuple(box)

    def finding(self, worst: Finding, only_lean: bool = False) -> Finding:
        """That of `ratio`. `worst` is from the same pieces, and lends a column its element."""
        (leans, limits, _), (ratio, limit, at) = self._worse_leans(), self.column()
        ratios, whole = abs(leans / limits), [slice(0, each) for each in self.shape]
        if ratio >= ratios.max() and not only_lean:
            box = (*whole[:-1], slice(at, at + 1))
            return worst._replace(ratio=ratio, test="column", measured=ratio * limit, box=box)
        part = PARTS if ratios[-1] > 1 else int(ratios.argmax())
        shown = self._leaning.get(1 if leans[part] > 0 else -1, worst.element)
        room = abs(shown.true) * float(limits[part])
        element = Violation(
            self.name, shown.index, shown.true, shown.true - room, shown.true + room, shown.got
        )
        lean = float(leans[part])
        return Finding(
            float(ratios[part]), "lean", lean, self.leaning_box(lean), element, abs(lean)
        )
