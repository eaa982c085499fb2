"""Is my training step right? Judges optimizers, ops and gradients against an exact spec."""

from truestep.bounds.bounded import Bounded
from truestep.conformance.direct import check_op, check_step, check_vjp
from truestep.conformance.results import Counterexample, Report, Result
from truestep.conformance.suite import check
from truestep.core.errors import TruestepError, UsageError, WorkLimitError
from truestep.core.formats import Format, get_format
from truestep.core.profiles import Profile

__all__ = [
    "Bounded",
    "Counterexample",
    "Format",
    "Profile",
    "Report",
    "Result",
    "TruestepError",
    "UsageError",
    "WorkLimitError",
    "check",
    "check_op",
    "check_step",
    "check_vjp",
    "get_format",
]
