"""A run of the trainer's learner under one recipe, watched and measured."""

import math
from collections.abc import Sequence, Set
from fractions import Fraction
from typing import Any

import numpy as np

from truestep.backends import get_backend
from truestep.comparison.errors import Array, is_finite
from truestep.comparison.graphs.events import (
    GraphWatcher,
    Snapshot,
    averaging_events,
    clipping_events,
    optimizer_events,
)
from truestep.comparison.graphs.exact_steps import ExactShadow, rule_state
from truestep.comparison.graphs.workloads import Workload, loss_at
from truestep.comparison.results import EventKind, EventLog, Memory
from truestep.comparison.trials import NamedArrays, Shadow, TrialStep, products_described
from truestep.core.formats import FLOAT32, FLOAT64, Format
from truestep.core.recipes import Recipe
from truestep.graph.graphs import Graph
from truestep.graph.nodes import REARRANGING_OPS
from truestep.graph.plan import linear_layer, order_nodes
from truestep.graph.state import State
from truestep.impl.holding import computing_in, converted
from truestep.impl.optim.combined import saved_alone
from truestep.impl.optim.stepping import COMPENSATION
from truestep.impl.scaled_linear import Tallies, saved_bytes, tallying
from truestep.training.arrays import in_compute_format
from truestep.training.config import memory_parts
from truestep.training.learner import Learner, StepGradients


class GraphTrial:
    """One recipe's run. `truth` is the format of its shadows, and None makes them exact."""

    def __init__(
        self, workload: Workload, recipe: Recipe, truth: Format | None, has_shadow: bool = True
    ) -> None:
        self.name, self.description, self.storage = str(recipe), _described(recipe), recipe.storage
        self._workload, self.recipe = workload, recipe
        self._truth, self._has_shadow = truth, has_shadow
        state = workload.init(recipe.storage)
        self._learner = Learner(state, workload.config, recipe, workload.seed)
        self._watcher = GraphWatcher(recipe.compute, recipe.accumulator)
        self._now = self._snapshot()

    def weights(self) -> NamedArrays:
        weights, saved = self._now
        remainders = (
            saved_alone(saved, at)["state"][0].get(COMPENSATION) for at in range(len(weights))
        )
        pairs = zip(weights.items(), remainders, strict=True)
        return {name: x if c is None else _sum(x, c, self._truth) for (name, x), c in pairs}

    def is_finite(self) -> bool:
        return all(map(is_finite, self.weights().values()))

    def step(self, step: int, watch: Set[EventKind], keep: bool) -> TrialStep:
        learner, recipe, log = self._learner, self.recipe, EventLog(step, watch)
        scale = learner.scaler.scale if learner.scaler else 1.0
        products: Tallies = {}
        with tallying(products if keep else None):
            gradients = learner.gradients(self._workload.batches(step, recipe.compute), keep=True)
        is_first = step == 1 and self._has_shadow  # the initial numbers were rounded too
        state = self._workload.init(self._truth) if is_first else learner.state
        for run, batch in zip(gradients.runs, self._workload.batches(step, None), strict=True):
            log.add(self._watcher.forward(run._kept, batch.inputs, state, log.watch))
            log.add(self._watcher.backward(run._kept, scale, log.watch))
        log.add(
            averaging_events(gradients, scale, recipe.compute, learner.gradient_format, log.watch)
        )
        loss = self._loss(step, gradients)
        unclipped = {name: np.array(each) for name, each in gradients.arrays.items()}
        has_stepped = learner.apply(gradients, self._workload.epoch(step)).stepped
        before, self._now = self._now, self._snapshot()
        if "underflow" in log.watch:
            log.add(clipping_events(unclipped, gradients.arrays))
        if has_stepped:
            log.add(optimizer_events(before, gradients.arrays, self._now, recipe, log.watch))
        return TrialStep(loss, unclipped, log.events, not has_stepped, products)

    def losses(self, steps: Sequence[int]) -> list[Any]:
        state = self._learner.state.to(FLOAT64 if FLOAT64.contains(self.storage) else self.storage)
        if self.recipe.rounding == "kahan":
            state = state.replace(self.weights())
        return [loss_at(self._workload, state, each) for each in steps]

    def shadow(self) -> Shadow | None:
        if not self._has_shadow:
            return None
        weights = self.weights()
        if self._truth is not None:
            return _GraphShadow(self._workload, self._learner, weights, self._truth)
        states = {name: rule_state(self._now.optimizer, at) for at, name in enumerate(weights)}
        return ExactShadow(self._workload, self._learner.state.to("exact").replace(weights), states)

    def metrics(self) -> dict[str, float]:
        return self._workload.metrics(in_compute_format(self._learner.result(), self.recipe))

    def memory(self) -> Memory:
        return _memory(self._workload, self._learner.state, self.recipe)

    def _loss(self, step: int, gradients: StepGradients) -> Any:
        """A narrow format's rounding of the loss would hide how well its weights are doing."""
        own = gradients.exact_loss
        if self.recipe.compute.precision >= FLOAT32.precision or not is_finite(own):
            return own
        return loss_at(self._workload, self._learner.state.to(FLOAT64), step)

    def _snapshot(self) -> Snapshot:
        weights = {name: np.array(each) for name, each in self._learner.state.trainable.items()}
        return Snapshot(weights, self._learner.optimizer.state_dict())


class _GraphShadow:
    def __init__(
        self, workload: Workload, learner: Learner, weights: NamedArrays, format: Format
    ) -> None:
        self._workload, self._recipe = workload, Recipe(format)
        self._learner = learner.copy(self._recipe)
        if learner.recipe.rounding == "kahan":
            for name, each in self._learner.state.trainable.items():
                each[...] = weights[name]

    def gradients(self, step: int) -> NamedArrays:
        batches = self._workload.batches(step, self._recipe.compute)
        return self._learner.copy(self._recipe).gradients(batches).arrays

    def stepped(self, step: int, gradients: NamedArrays) -> NamedArrays:
        learner, format = self._learner.copy(self._recipe), self._recipe.storage
        arrays = {name: np.array(converted(x, format)) for name, x in gradients.items()}
        learner.apply(StepGradients(arrays, [], []), self._workload.epoch(step))
        return learner.state.trainable


def _sum(weight: Array, remainder: Array, format: Format | None) -> Array:
    if format is None:
        exact = get_backend(None)
        return np.asarray(exact.tensor(weight) + exact.tensor(remainder))
    with computing_in(format), np.errstate(all="ignore"):
        return np.asarray(converted(weight, format) + converted(remainder, format))


def _memory(workload: Workload, state: State, recipe: Recipe) -> Memory:
    """Counts each number at its format's own width, and not that of the array that emulates it."""
    shapes = [each.shape for each in state.trainable.values()]
    parts = memory_parts(workload.config.optimizer, recipe, shapes, 0, _bytes)
    entries = Fraction(sum(each.size for each in state.values()), sum(map(math.prod, shapes)))
    activations = _activations(workload.graph) * _bytes(recipe.compute)
    less_input, less_weight = _spared(workload.graph, recipe)
    weights = parts["parameters"] * entries - less_weight * (recipe.compute != recipe.storage)
    sizes = weights, parts["gradients"], parts["optimizer"], activations - less_input
    return Memory(*map(math.ceil, sizes))


def _spared(graph: Graph, recipe: Recipe) -> list[Fraction]:
    """The bytes that codes save on the linear layers' inputs, and on their weights."""
    nodes, spared = graph._program.nodes, [dict[Any, Fraction](), dict[Any, Fraction]()]
    for node in (each for each in nodes if each.name == "linear"):
        if scheme := recipe.products_in(linear_layer(nodes, node)):
            for found, at, operand in zip(spared, node.inputs, ("input", "weight"), strict=False):
                *leading, width = nodes[at or 0].type.shape
                shape = math.prod(leading), width
                plain = math.prod(shape) * _bytes(recipe.compute)
                found[at] = plain - saved_bytes(scheme, operand, shape)
    return [sum(each.values(), Fraction(0)) for each in spared]


def _bytes(format: Format) -> Fraction:
    return Fraction(1 + format.exponent_bits + format.fraction_bits, 8)


def _activations(graph: Graph) -> int:
    program = graph._program
    nodes = (program.nodes[index] for index in order_nodes(program, True, (), ()).order)
    held = (
        x
        for x in nodes
        if x.name == "input" or (x.op is not None and x.name not in REARRANGING_OPS)
    )
    return sum(math.prod(each.type.shape) for each in held if each.type.kind == "real")


def _described(recipe: Recipe) -> str:
    sums = "exact" if recipe.accumulator is None else recipe.accumulator
    parts = [
        f"{recipe.storage} weights",
        f"{recipe.compute} ops",
        *products_described(recipe),
        f"{sums} sums",
        f"{recipe.state} buffers",
        *([f"{recipe.rounding} rounding"] if recipe.rounding != "nearest" else []),
        *(["loss scaling"] if recipe.loss_scaling else []),
    ]
    return ", ".join(parts)
