"""What was seen of a run, and a fault that is found in it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from truestep.bounds.verdict import Floats
from truestep.core.options import Options
from truestep.judge.failure import Failure

HISTORY_NAMES = ("old_stps", "old_dirs", "ro")
SCALAR_NAMES = ("ro", "H_diag", "t")
STATE_NAMES = (*HISTORY_NAMES, "H_diag", "d", "t")

# Each name's flat arrays: one for each pair of the history, and otherwise just one.
State = Mapping[str, Sequence[Floats]]


@dataclass(frozen=True, eq=False)
class Evaluation:
    point: Floats
    loss: float
    grad: Floats

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and bool(np.isfinite([self.point, self.grad]).all())

    def is_at(self, point: Floats) -> bool:
        return np.array_equal(self.point, point, equal_nan=True)


@dataclass(frozen=True, eq=False)
class Call:
    """One `step(closure)`."""

    start: Floats
    evaluations: Sequence[Evaluation]
    end: Floats
    returned: float | None
    has_reason: bool  # whether the optimizer says why it stopped
    state: State | None


@dataclass(frozen=True)
class Run:
    name: str  # of the rule, with its dialect
    options: Options  # resolved
    calls: Sequence[Call]


@dataclass(eq=False)
class Fault(Failure):
    shown: str = "point(), evaluations"  # source text for what a reproduction prints
