"""`compare`: one model in several precisions, against a reference."""

from collections.abc import Callable, Sequence
from typing import Any

from truestep.comparison.trials import (
    DEFAULT_TOLERANCE,
    CompareOptions,
    check_options,
    read_recipes,
)
from truestep.core import attributes as read
from truestep.core.errors import UsageError
from truestep.graph.graphs import Graph
from truestep.graph.state import State
from truestep.reports.comparison_report import ComparisonReport
from truestep.training.arrays import read_state
from truestep.training.problem import Problem, is_torch_module, read_function


def compare(
    model: Any,
    inputs: Any,
    targets: Any = None,
    config: Any = None,
    *,
    formats: Any = None,
    steps: int | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
    seed: int | None = None,
    loss: Any = None,
    task: str | None = None,
    standardize: bool | None = None,
    state: State | None = None,
    optimizer: Any = None,
    metric: Any = None,
    scheduler: Any = None,
    accumulation: int | None = None,
    max_norm: float | None = None,
    reference: Any = None,
    progress: Callable[[int, int, str], None] | None = None,
) -> ComparisonReport:
    """Trains copies of a model under each recipe, on the same data, order and random draws.

    A model takes `inputs`, `targets`, `config`, `loss`, `task`, `standardize` and `state` as
    `train` does. A `Graph` gives its own loss, and takes its batches as `inputs`. So does a torch
    module, with `loss`, `optimizer`, `metric`, `scheduler`, `accumulation`, `max_norm` and a plain
    `reference` model. Nothing that is given is changed.

    formats    recipes or their names, as in ["bfloat16", "bfloat16+kahan"]
    tolerance  how far, relatively, a recipe's loss may be from the reference's
    progress   called before each run with the runs done, their total and the next one's name
    """
    check_options(steps, tolerance)
    report = read_function("progress", progress) or _no_progress

    def request(defaults: Sequence[str]) -> CompareOptions:
        recipes = read_recipes(defaults if formats is None else formats)
        return CompareOptions(recipes, steps and int(steps), tolerance, report)

    batches = inputs if targets is None else [(inputs, targets)]
    of_torch = {"optimizer": optimizer, "metric": metric, "scheduler": scheduler}
    of_torch |= {"accumulation": accumulation, "max_norm": max_norm, "reference": reference}
    if is_torch_module(model):
        from truestep.comparison.pytorch.copies import DEFAULT_RECIPES
        from truestep.comparison.pytorch.runs import compare_module

        _refuse("a torch module", config=config, task=task, standardize=standardize, state=state)
        own = {"loss": loss, "seed": seed, **of_torch}
        found = compare_module(model, batches, request(DEFAULT_RECIPES), **own)
        return ComparisonReport(**vars(found))
    from truestep.comparison.graphs import runs  # it loads LLVM

    _refuse("a truestep model or graph", **of_torch)
    asked, start = request(runs.DEFAULT_RECIPES), read_state(state)
    settings, notes = runs.read_settings(config, seed)
    if isinstance(model, Graph):
        _refuse("a graph", loss=loss, task=task, standardize=standardize)
        found = runs.compare_graph(model, batches, settings, start, asked, notes)
    else:
        scales = standardize is None or read.flag("standardize", standardize)
        data = Problem(model, inputs, targets, settings, loss=loss, task=task, standardize=scales)
        found = runs.compare_problem(data, start, asked, notes)
    return ComparisonReport(**vars(found))


def _no_progress(done: int, total: int, name: str) -> None:
    pass


def _refuse(subject: str, **options: Any) -> None:
    for name, value in options.items():
        if value is not None:
            raise UsageError(f"{name} does not apply to {subject}")
