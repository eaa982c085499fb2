"""What a call asks of a target."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from truestep.adapters.base import OpTarget, OptimizerTarget
from truestep.adapters.op_calls import OpRequest
from truestep.adapters.sizes import read_sizes
from truestep.core.signatures import OpSignature
from truestep.judge.failure import Refusal
from truestep.judge.results import Result
from truestep.spec.optim.rule import Rule
from truestep.suite.row import RowTarget, Setup

Target = OptimizerTarget | OpTarget | RowTarget


@dataclass(frozen=True)
class Request:
    rules: Sequence[str | Rule]
    ops: Sequence[Any]  # names, ops and references
    settings: Mapping[str, Any]
    renames: Mapping[str, str]
    rank: int | None = None
    without: frozenset[str] = frozenset()
    library: str | None = None
    sizes: Mapping[str, Any] = field(default_factory=dict)  # as the user wrote them
    example: Any = None  # of a reference's arguments

    def of(self, op: OpSignature) -> OpRequest:
        asked = self.settings, self.renames, self.rank, self.without, self.library
        return OpRequest(op, *asked, read_sizes(op, self.sizes))


@dataclass
class NotOffered(RowTarget):
    """Its rows are skipped."""

    reason: str
    subject: str
    variant: str = ""

    def run(self, setup: Setup) -> Result:
        raise Refusal(self.reason)
