"""What the user said about one op."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from truestep.adapters.limits import Limits
from truestep.adapters.written_op import plain_value
from truestep.core.errors import UsageError
from truestep.core.signatures import OpSignature

# NumPy is last, since code for any library may take a constant from it.
LIBRARY_NAMES = ("torch", "jax", "numpy")
_MOST_RANK = 8


@dataclass(frozen=True)
class OpRequest:
    op: OpSignature
    settings: Mapping[str, Any] = field(default_factory=dict)
    renames: Mapping[str, str] = field(default_factory=dict)
    rank: int | None = None
    without: frozenset[str] = frozenset()
    library: str | None = None

    @property
    def held(self) -> dict[str, Any]:
        """The settings that are attributes of the op, checked."""
        declared = self.op.attributes
        return {x: plain_value(self.op, x, y) for x, y in self.settings.items() if x in declared}

    @property
    def extra(self) -> dict[str, Any]:
        return {name: x for name, x in self.settings.items() if name not in self.op.attributes}

    @property
    def limits(self) -> Limits:
        ranks = () if self.rank is None else (self.rank,)
        return Limits(self.held, ranks=ranks, without=self.without)


def read_rank(rank: Any) -> int | None:
    if rank is not None and not (type(rank) is int and 0 <= rank <= _MOST_RANK):
        raise UsageError(f"the rank must be an integer from 0 to {_MOST_RANK}, not {rank!r}")
    return rank


def omissions(op: OpSignature) -> list[str]:
    """What `--without` can leave out of this op."""
    graded = (x for x in op.inputs if x.role == "real" or x.may_be_soft)
    return ["vjp", *(f"{each.name}-gradient" for each in graded if not op.takes_list)]
