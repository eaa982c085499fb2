"""Compares recipes on a model or a graph, against the best reference that is affordable."""

from collections.abc import Sequence
from contextlib import suppress

from truestep.comparison.graphs.exact_steps import ExactTrial
from truestep.comparison.graphs.references import Cost, data_format
from truestep.comparison.graphs.trials import GraphTrial
from truestep.comparison.graphs.workloads import Workload
from truestep.comparison.measuring import compare_trials
from truestep.comparison.requests import DEFAULT_STEPS, Request
from truestep.comparison.results import Comparison
from truestep.comparison.trials import Trial
from truestep.core.binary128 import HOW_TO_GET, has_binary128
from truestep.core.errors import UsageError, WorkLimitError
from truestep.core.formats import FLOAT32, Format
from truestep.core.recipes import Recipe
from truestep.spec.backend import MAX_RUN_WORK

DEFAULT_RECIPES = (
    *("fp8", "fp8+mixed"),
    *("bfloat16", "bfloat16+kahan", "bfloat16+stochastic", "bfloat16+mixed"),
    *("float16", "float16+mixed"),
    "float32",
    *("float64", "binary128") * has_binary128(),  # float64 needs a reference that is wider
)


def compare_workload(
    workload: Workload, request: Request, subject: str, remarks: Sequence[str]
) -> Comparison:
    if not workload.init(FLOAT32).trainable:
        raise UsageError("there is no trainable parameter, and so no step to compare")
    cost = Cost(workload, request)
    steps, notes = cost.steps(), list(remarks)
    if not has_binary128():
        notes.append(f"To have float64 and binary128 among the default formats, {HOW_TO_GET}.")
    if request.steps is None and steps < DEFAULT_STEPS:
        notes.append(f"The run has only {steps} steps, because a format runs one number at a time.")

    def against(reference: Trial, witness: Format | None, truth: Format | None) -> Comparison:
        trials = (GraphTrial(workload, each, truth) for each in request.begin())
        return compare_trials(
            reference,
            GraphTrial(workload, Recipe(witness), truth) if witness else None,
            trials,
            steps=steps,
            tolerance=request.tolerance,
            subject=subject,
            notes=notes,
        )

    kind = workload.config.optimizer.kind
    if cost.affords_the_spec(steps) and not kind.startswith("schedule_free"):
        with suppress(WorkLimitError):
            return against(ExactTrial(workload, cost.exact_bits, data_format(request)), None, None)
    format, witness = cost.formats(steps)
    # Cortex takes its gradient at a point that the state does not hold.
    has_twin = cost.on_the_spec <= MAX_RUN_WORK and "cortex" not in kind
    return against(GraphTrial(workload, Recipe(format), None, has_twin), witness, format)
