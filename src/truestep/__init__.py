"""Is my training step right? Judges optimizers, ops and gradients against an exact spec.

Each name is imported when it is first used, so a program pays only for what it calls.
"""

import importlib as _importlib
import pkgutil as _pkgutil
import typing as _typing

# Imported now, since it saves the floating-point mode before the program can change it.
from truestep.core.subnormals import keeping_subnormals as _keeping_subnormals

# The module that defines each public name. The imports below tell type checkers the same.
_MODULE_OF = {
    "Audit": "truestep.auditing.audits",
    "AuditReport": "truestep.auditing.report",
    "Bounded": "truestep.bounds.bounded",
    "ComparisonReport": "truestep.reports.comparison_report",
    "Counterexample": "truestep.judge.results",
    "Format": "truestep.core.formats",
    "Graph": "truestep.graph.graphs",
    "Identity": "truestep.adapters.identification.search",
    "ModelReport": "truestep.models.report",
    "Profile": "truestep.core.profiles",
    "Program": "truestep.suite.programs",
    "Recipe": "truestep.core.recipes",
    "Record": "truestep.graph.runs",
    "Report": "truestep.judge.results",
    "Result": "truestep.judge.results",
    "Run": "truestep.graph.runs",
    "State": "truestep.graph.state",
    "TensorType": "truestep.graph.nodes",
    "TrainingConfig": "truestep.training",
    "TruestepError": "truestep.core.errors",
    "UsageError": "truestep.core.errors",
    "Value": "truestep.graph.values",
    "WorkLimitError": "truestep.core.errors",
    "audit": "truestep.auditing.attaching",
    "audit_optax": "truestep.auditing.attaching",
    "check": "truestep.suite.check",
    "check_call": "truestep.suite.check_call",
    "check_model": "truestep.models.check_model",
    "check_gradients": "truestep.models.gradients",
    "check_op": "truestep.suite.check_op",
    "check_step": "truestep.suite.check_step",
    "check_vjp": "truestep.suite.check_op",
    "compare": "truestep.comparing",
    "get_format": "truestep.core.formats",
    "get_recipe": "truestep.core.recipes",
    "grad": "truestep.autodiff",
    "identify": "truestep.suite.identify",
    "load_model": "truestep.training",
    "rationals": "truestep.autodiff",
    "sgd_step": "truestep.graph.state",
    "trace": "truestep.autodiff",
    "train": "truestep.training",
    "value_and_grad": "truestep.autodiff",
}

if _typing.TYPE_CHECKING:
    from truestep import nn as nn
    from truestep import ops as ops
    from truestep import spec as spec
    from truestep import strategies as strategies
    from truestep import training as training
    from truestep.adapters.identification.search import Identity as Identity
    from truestep.auditing.attaching import audit as audit
    from truestep.auditing.attaching import audit_optax as audit_optax
    from truestep.auditing.audits import Audit as Audit
    from truestep.auditing.report import AuditReport as AuditReport
    from truestep.autodiff import grad as grad
    from truestep.autodiff import rationals as rationals
    from truestep.autodiff import trace as trace
    from truestep.autodiff import value_and_grad as value_and_grad
    from truestep.bounds.bounded import Bounded as Bounded
    from truestep.comparing import compare as compare
    from truestep.core.errors import TruestepError as TruestepError
    from truestep.core.errors import UsageError as UsageError
    from truestep.core.errors import WorkLimitError as WorkLimitError
    from truestep.core.formats import Format as Format
    from truestep.core.formats import get_format as get_format
    from truestep.core.profiles import Profile as Profile
    from truestep.core.recipes import Recipe as Recipe
    from truestep.core.recipes import get_recipe as get_recipe
    from truestep.graph.graphs import Graph as Graph
    from truestep.graph.nodes import TensorType as TensorType
    from truestep.graph.runs import Record as Record
    from truestep.graph.runs import Run as Run
    from truestep.graph.state import State as State
    from truestep.graph.state import sgd_step as sgd_step
    from truestep.graph.values import Value as Value
    from truestep.judge.results import Counterexample as Counterexample
    from truestep.judge.results import Report as Report
    from truestep.judge.results import Result as Result
    from truestep.models.check_model import check_model as check_model
    from truestep.models.gradients import check_gradients as check_gradients
    from truestep.models.report import ModelReport as ModelReport
    from truestep.reports.comparison_report import ComparisonReport as ComparisonReport
    from truestep.suite.check import check as check
    from truestep.suite.check_call import check_call as check_call
    from truestep.suite.check_op import check_op as check_op
    from truestep.suite.check_op import check_vjp as check_vjp
    from truestep.suite.check_step import check_step as check_step
    from truestep.suite.identify import identify as identify
    from truestep.suite.programs import Program as Program
    from truestep.training import TrainingConfig as TrainingConfig
    from truestep.training import load_model as load_model
    from truestep.training import train as train
else:
    __all__ = sorted([*_MODULE_OF, "nn", "ops", "strategies"])

    def __getattr__(name: str) -> object:
        if name in _MODULE_OF:
            value = getattr(_load(_MODULE_OF[name]), name)
        elif name in _submodules():
            value = _load(f"truestep.{name}")
        else:
            raise AttributeError(f"module 'truestep' has no attribute {name!r}")
        if name in ("check", "identify"):  # the command shares them, and their advice names flags
            from truestep.judge.phrasing import for_python

            value = for_python(value)
        return globals().setdefault(name, value)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__, *_submodules()})


def _load(module: str) -> object:
    """A constant that a module computes under flush-to-zero would stay wrong."""
    with _keeping_subnormals(required=False):
        return _importlib.import_module(module)


def _submodules() -> set[str]:
    """An editable install keeps `spec` and `impl` outside this package's folder."""
    found = {each.name for each in _pkgutil.iter_modules(__path__)}
    return (found | {"spec", "impl"}) - {"__main__"}
