"""Compares recipes on a graph or a model, against the best reference that is affordable."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from truestep.comparison.graphs.exact_steps import ExactTrial
from truestep.comparison.graphs.trials import GraphTrial
from truestep.comparison.graphs.workloads import GraphWorkload, ModelWorkload, Workload
from truestep.comparison.measuring import MEASURED_STEPS, compare_trials
from truestep.comparison.results import Comparison
from truestep.comparison.trials import DEFAULT_STEPS, CompareOptions, RecipeTrial
from truestep.core.errors import UsageError, WorkLimitError
from truestep.core.formats import (
    BINARY128,
    BINARY128_ADVICE,
    FLOAT32,
    FLOAT64,
    MAX_FRACTION_BITS,
    Format,
    get_format,
    has_binary128,
    wider_than_a_double,
)
from truestep.core.recipes import Recipe, working_format
from truestep.graph.graphs import Graph
from truestep.graph.plan import order_nodes
from truestep.graph.state import State
from truestep.spec.backend import MAX_RUN_WORK
from truestep.training.config import TrainingConfig, read_config
from truestep.training.objective import MLP, weight_count
from truestep.training.problem import Problem, seed_of, unused_settings

_EXTRA_BITS = 64  # of a reference on the spec, beyond its witness and every recipe
_EXACT_MARGIN = 16  # bits that enclosures must keep beyond every recipe

# Work is in the graph's terms. On the spec, a node and a weight's update cost so many more.
_NODE_TERMS, _WEIGHT_TERMS = 400, 40
_BINARY128_TERMS = 1 << 31  # for a reference that no recipe needs
_SPEC_TERMS = 1 << 20  # the same on the spec
_DEFAULT_SPEC_TERMS, _MAX_SPEC_TERMS = 1 << 26, 1 << 30  # for all runs that must be on the spec

DEFAULT_RECIPES = (
    *("fp8", "fp8+mixed"),
    *("bfloat16", "bfloat16+kahan", "bfloat16+stochastic", "bfloat16+mixed"),
    *("float16", "float16+mixed"),
    "float32",
    *("float64", "binary128") * has_binary128(),  # float64 needs a reference that is wider
)

# A wide format reads decimal text one cell at a time.
_WIDE_CELLS = 1 << 18


class _CostModel:
    """Chooses the reference and the length of the run by what they would cost.

    It goes by the shapes and never by the clock, so that a call has one result.
    """

    def __init__(self, workload: Workload, options: CompareOptions) -> None:
        self._options, self._formats = options, _formats(options)
        work, nodes, weights = _sizes(workload.graph)
        runs = len(workload.batches(1, None))
        products = _iteration_terms(workload)
        self._work = runs * work + weights + products
        self.on_the_spec = runs * (work + _NODE_TERMS * nodes) + _WEIGHT_TERMS * weights + products
        self._is_narrow = all(FLOAT64.contains(x) and x != FLOAT64 for x in self._formats)
        fits_binary128 = has_binary128() and all(map(BINARY128.contains, self._formats))
        self._needs_the_spec = not (self._is_narrow or fits_binary128)

    @property
    def exact_bits(self) -> int:
        """The correct bits that the enclosures of an exact run must keep."""
        return max(each.precision for each in self._formats) + _EXACT_MARGIN

    def affords_the_spec(self, steps: int) -> bool:
        return self.on_the_spec * self._reference_steps(steps) <= _SPEC_TERMS

    def formats(self, steps: int) -> tuple[Format, Format]:
        """The formats of the reference, and of the witness run that checks it."""
        if self._needs_the_spec or self.affords_the_spec(steps):
            return _wide(self._options)
        is_costly = self._work * self._reference_steps(steps) > _BINARY128_TERMS
        if self._is_narrow and (is_costly or not has_binary128()):
            return FLOAT64, FLOAT32
        return BINARY128, FLOAT64

    def steps(self) -> int:
        """The steps asked for, within the limit; by default as many as are affordable."""
        if (steps := self._options.steps) is None:
            counts = range(DEFAULT_STEPS, 0, -1)
            steps = next((x for x in counts if self._slow_work(x) <= _DEFAULT_SPEC_TERMS), 1)
        if (work := self._slow_work(steps)) > _MAX_SPEC_TERMS:
            raise WorkLimitError(
                f"the formats that run one number at a time need {work:,} terms of work, past the "
                f"limit of {_MAX_SPEC_TERMS:,}; take fewer steps or a smaller model"
            )
        return steps

    def _slow_work(self, steps: int) -> int:
        count = steps * sum(working_format(x.compute) is None for x in self._options.recipes)
        if self._needs_the_spec:
            count += self._reference_steps(steps)
        return count * self.on_the_spec

    def _reference_steps(self, steps: int) -> int:
        """The reference's own steps, and those that it takes from each recipe's state."""
        return steps + min(steps, MEASURED_STEPS) * len(self._options.recipes)


def _sizes(graph: Graph) -> tuple[int, int, int]:
    """The terms of a gradient, the nodes, and the weights."""
    program = graph._program
    chosen = order_nodes(program, True, program.reads.values(), program.outputs[:1])
    return chosen.work, len(chosen.order), weight_count(program)


def _iteration_terms(workload: Workload) -> int:
    """Those of the matrix products in a step of Muon."""
    iterations = workload.config.optimizer.arguments().get("ns_steps", 0)
    shapes = (sorted(x.shape) for x in workload.graph._program.initializers if len(x.shape) == 2)
    return int(iterations * sum(short * short * (short + 2 * long) for short, long in shapes))


def _data_format(options: CompareOptions) -> Format:
    """The format in which to standardise. The result counts as the data, for every run."""
    if not has_binary128() and all(map(FLOAT64.contains, _formats(options))):
        return FLOAT64
    return _wide(options)[1]


def _wide(options: CompareOptions) -> tuple[Format, Format]:
    """A format that is wider than binary128 and every recipe's, and its witness."""
    formats = [wider_than_a_double(), *_formats(options)]
    exponent = max(each.exponent_bits for each in formats)
    fraction = min(max(x.fraction_bits for x in formats) + _EXTRA_BITS, MAX_FRACTION_BITS)
    wide, witness = (get_format(f"e{exponent}m{fraction - x}") for x in (0, _EXTRA_BITS))
    return wide, witness


def _formats(options: CompareOptions) -> set[Format]:
    """The formats that the reference must hold. A weight with Kahan's remainder is a longer one."""
    plain = {x for each in options.recipes for x in (each.storage, each.compute, each.state)}
    return plain | {_joined(x.storage, x.state) for x in options.recipes if x.rounding == "kahan"}


def _joined(weight: Format, remainder: Format) -> Format:
    fraction = min(weight.fraction_bits + remainder.precision, MAX_FRACTION_BITS)
    return get_format(f"e{weight.exponent_bits}m{fraction}")


def _compare_workload(
    workload: Workload, options: CompareOptions, subject: str, remarks: Sequence[str]
) -> Comparison:
    if not workload.init(FLOAT32).trainable:
        raise UsageError("there is no trainable parameter, and so no step to compare")
    cost = _CostModel(workload, options)
    steps, notes = cost.steps(), list(remarks)
    if not has_binary128():
        notes.append(
            f"To have float64 and binary128 among the default formats, {BINARY128_ADVICE}."
        )
    if options.steps is None and steps < DEFAULT_STEPS:
        notes.append(f"The run has only {steps} steps, because a format runs one number at a time.")

    def against(reference: RecipeTrial, witness: Format | None, truth: Format | None) -> Comparison:
        return compare_trials(
            reference,
            GraphTrial(workload, Recipe(witness), truth) if witness else None,
            lambda recipe: GraphTrial(workload, recipe, truth),
            options,
            steps=steps,
            subject=subject,
            notes=notes,
        )

    kind = workload.config.optimizer.kind
    if cost.affords_the_spec(steps) and not kind.startswith("schedule_free"):
        with suppress(WorkLimitError):
            return against(ExactTrial(workload, cost.exact_bits, _data_format(options)), None, None)
    format, witness = cost.formats(steps)
    # Cortex takes its gradient at a point that the state does not hold.
    has_shadow = cost.on_the_spec <= MAX_RUN_WORK and "cortex" not in kind
    return against(GraphTrial(workload, Recipe(format), None, has_shadow), witness, format)


def read_settings(config: Any, seed: Any) -> tuple[TrainingConfig, list[str]]:
    """The config with a seed, and a note if that was drawn. Recipes replace `mixed_precision`."""
    settings = read_config(config)
    if settings.optimizer.kind == "lbfgs":
        raise UsageError(
            "compare measures steps that take one gradient each, and lbfgs takes many; "
            "choose another optimizer"
        )
    chosen = seed_of(settings) if seed is None else seed
    is_drawn = seed is None and settings.seed is None
    notes = [f"The config has no seed, so {chosen} was drawn."] * is_drawn
    return settings.updated({"seed": chosen, "mixed_precision": False}), notes


def compare_graph(
    graph: Graph,
    batches: Any,
    config: TrainingConfig,
    state: State | None,
    options: CompareOptions,
    notes: list[str],
) -> Comparison:
    workload = GraphWorkload(graph, batches, config, options.steps or DEFAULT_STEPS, state)
    weights = weight_count(graph._program)
    subject = (
        f"A graph with {weights:,} weight(s), on {len(workload.inputs):,} batch(es), "
        f"by {config.optimizer.kind}"
    )
    return _compare_workload(workload, options, subject, notes)


def compare_problem(
    problem: Problem, state: State | None, options: CompareOptions, notes: list[str]
) -> Comparison:
    config, model, label = problem.config, problem.model, problem.data.label_name
    problem.check_memory(Recipe(format := _data_format(options)))
    notes = [*notes, *(f"{each.capitalize()}." for each in unused_settings(problem))]
    if len(problem.data) * math.prod(problem.input.shape) > _WIDE_CELLS:
        format = FLOAT64
        notes.append("The data are large, so they were read and scaled in float64.")
    name = f"MLP {'-'.join(map(str, model.sizes))}" if isinstance(model, MLP) else "A model"
    aim = "" if label is None else f" to predict {label!r}"
    batch = min(config.effective_batch_size, len(problem.train_rows))
    subject = (
        f"{name} with {problem.parameters:,} weights, on {len(problem.train_rows):,} rows{aim}, "
        f"in batches of {batch:,}, by {config.optimizer.kind}"
    )
    return _compare_workload(ModelWorkload(problem, format, state), options, subject, notes)
