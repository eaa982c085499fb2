"""Is my training step right? Judges optimizers, ops and gradients against an exact spec."""

from truestep import nn, ops, strategies
from truestep.adapters.identification.identity import Identity
from truestep.auditing.attaching import audit, audit_optax
from truestep.auditing.audits import Audit
from truestep.auditing.report import AuditReport
from truestep.autodiff import grad, rationals, trace, value_and_grad
from truestep.bounds.bounded import Bounded
from truestep.comparing import compare
from truestep.core.errors import TruestepError, UsageError, WorkLimitError
from truestep.core.formats import Format, get_format
from truestep.core.profiles import Profile
from truestep.core.recipes import Recipe, get_recipe
from truestep.graph.descent import sgd_step
from truestep.graph.graphs import Graph
from truestep.graph.runs import Record, Run
from truestep.graph.state import State
from truestep.graph.tensor_types import TensorType
from truestep.graph.values import Value
from truestep.judge.phrasing import for_python as _for_python
from truestep.judge.results import Counterexample, Report, Result
from truestep.reports.comparison_report import ComparisonReport
from truestep.suite import check as _suite
from truestep.suite import identify as _naming
from truestep.suite.check_op import check_op, check_vjp
from truestep.suite.check_step import check_step
from truestep.suite.programs import Program
from truestep.training import TrainingConfig, load_model, train

check = _for_python(_suite.check)
identify = _for_python(_naming.identify)

__all__ = [
    "Audit",
    "AuditReport",
    "Bounded",
    "ComparisonReport",
    "Counterexample",
    "Format",
    "Graph",
    "Identity",
    "Profile",
    "Program",
    "Recipe",
    "Record",
    "Report",
    "Result",
    "Run",
    "State",
    "TensorType",
    "TrainingConfig",
    "TruestepError",
    "UsageError",
    "Value",
    "WorkLimitError",
    "audit",
    "audit_optax",
    "check",
    "check_op",
    "check_step",
    "check_vjp",
    "compare",
    "get_format",
    "get_recipe",
    "grad",
    "identify",
    "load_model",
    "nn",
    "ops",
    "rationals",
    "sgd_step",
    "strategies",
    "trace",
    "train",
    "value_and_grad",
]
