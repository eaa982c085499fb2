"""Puts a run's data on its device, cuts the batches of each step, and evaluates a state on them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from truestep.core.backend import Tensor
from truestep.core.formats import Format
from truestep.graph.graphs import Graph
from truestep.graph.state import State
from truestep.training.arrays import converted, doubles
from truestep.training.problem import PreparedData, RandomStream

_HELD = 2**20  # outputs that wait on the device, to come to the host in one piece


@dataclass(frozen=True, slots=True)
class MicroBatch:
    """One run of a graph whose first output is the mean loss of `count` examples."""

    graph: Graph
    inputs: tuple[Any, ...]
    count: int
    seed: int  # of its dropout masks


class _Epoch(NamedTuple):
    number: int
    order: Tensor  # on the device, as `partners` is
    partners: Tensor | None
    shares: list[float]
    seeds: list[int]


class BatchLoader:
    """A problem's batches in one format. The data go to the device once, and each epoch's order."""

    def __init__(self, prepared: PreparedData, format: Format, device: str = "cpu") -> None:
        from truestep.impl.devices import get_device

        self.prepared, self.problem, self.device = prepared, prepared.problem, get_device(device)
        self._inputs, self._targets = (
            self.device.put(x if x.dtype == np.int64 else converted(x, format))
            for x in (prepared.inputs, prepared.targets)
        )
        self._spans = self.problem.batch_spans()
        self._epoch: _Epoch | None = None
        self.steps_per_epoch = -(-len(self._spans) // self.problem.config.accumulation_steps)

    def batches(self, step: int) -> list[MicroBatch]:
        """The micro-batches of an optimizer step. Steps count from 0, across the epochs."""
        number, place = divmod(step, self.steps_per_epoch)
        if self._epoch is None or self._epoch.number != number:
            self._epoch = self._drawn(number)
        size = self.problem.config.accumulation_steps
        indices = range(place * size, min((place + 1) * size, len(self._spans)))
        return [self._batch(self._epoch, at) for at in indices]

    def in_order(self, split: str) -> Iterator[MicroBatch]:
        """The rows of "train" or "val", on the graph that gives (loss, prediction)."""
        rows, size = self._splits[split], self.problem.config.batch_size
        for start in range(0, len(rows), size):
            part = rows[start : start + size]
            yield MicroBatch(
                self.problem.objective.evaluation(len(part)), self._pair(part), len(part), 0
            )

    @cached_property
    def _splits(self) -> dict[str, Tensor]:
        rows = {"train": self.problem.train_rows, "val": self.problem.val_rows}
        return {split: self.device.put(each) for split, each in rows.items()}

    def _drawn(self, number: int) -> _Epoch:
        problem, spans = self.problem, self._spans
        order = problem.draws(RandomStream.ORDER, number).permutation(problem.train_rows)
        seeds = problem.draws(RandomStream.DROPOUT, number).integers(1 << 63, size=len(spans))
        partners, shares = None, []
        if alpha := problem.config.regularization.mixup_alpha:
            draws = problem.draws(RandomStream.MIXUP, number)
            shares = draws.beta(float(alpha), float(alpha), len(spans)).tolist()
            others = [draws.permutation(order[x.start : x.stop]) for x in spans]
            partners = self.device.put(np.concatenate(others))
        return _Epoch(number, self.device.put(order), partners, shares, seeds.tolist())

    def _batch(self, epoch: _Epoch, at: int) -> MicroBatch:
        span = self._spans[at]
        inputs: tuple[Any, ...] = self._pair(epoch.order[span.start : span.stop])
        if epoch.partners is not None:
            inputs += (*self._pair(epoch.partners[span.start : span.stop]), epoch.shares[at])
        return MicroBatch(
            self.problem.objective.training(len(span)), inputs, len(span), epoch.seeds[at]
        )

    def _pair(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        return self._inputs[rows], self._targets[rows]


def metric_names(loader: BatchLoader) -> tuple[str, ...]:
    problem = loader.problem
    if problem.data.task == "regression":
        return ("loss",) if problem.has_own_loss else ("loss", "rmse")
    has_scores = problem.output.shape[2:] == loader.prepared.targets.shape[1:]
    return ("loss", "accuracy") if has_scores and len(problem.output.shape) > 1 else ("loss",)


def evaluate(loader: BatchLoader, state: State, split: str) -> dict[str, float]:
    """The metrics of a state in the loader's format. `rmse` is in the targets' own units.

    `split` is "train" or "val", and one with no rows has no metrics.
    """
    rows = loader.problem.train_rows if split == "train" else loader.problem.val_rows
    if not len(rows):
        return {}
    names, scaling = metric_names(loader), loader.prepared.target_scaling
    unit = doubles(scaling.scale) if scaling else np.ones(1)
    sums, done = dict.fromkeys(names, 0.0), 0
    with np.errstate(all="ignore"):
        for loss, outputs in _pieces(loader, state, split):
            targets = loader.prepared.targets[rows[done : done + len(outputs)]]
            done += len(outputs)
            sums["loss"] += loss
            if "accuracy" in sums:
                is_right = (outputs.argmax(axis=1) == targets) & ~np.isnan(outputs).any(axis=1)
                sums["accuracy"] += is_right.sum() * len(targets) / targets.size
            if "rmse" in sums:
                errors = (outputs.reshape(targets.shape) - doubles(targets)) * (unit / unit.max())
                sums["rmse"] += np.mean(errors**2) * len(targets)
        means = {name: float(total / done) for name, total in sums.items()}
    if "rmse" in means:
        means["rmse"] = float(means["rmse"] ** 0.5 * unit.max())
    return means


def _pieces(loader: BatchLoader, state: State, split: str) -> Iterator[tuple[float, Tensor]]:
    """The summed loss and the outputs of some rows at a time, on the host."""
    held: list[tuple[Tensor, Tensor]] = []
    for batch in loader.in_order(split):
        held.append(batch.graph.forward(state, *batch.inputs, training=False, seed=0).output)
        if len(held) * held[0][1].size >= _HELD:
            yield _fetched(loader, held)
            held = []
    if held:
        yield _fetched(loader, held)


def _fetched(loader: BatchLoader, held: list[tuple[Tensor, Tensor]]) -> tuple[float, Tensor]:
    losses, outputs = zip(*held, strict=True)
    counts, xp = [len(each) for each in outputs], loader.device.xp
    return float((doubles(xp.stack(losses)) * counts).sum()), doubles(xp.concatenate(outputs))
