"""Sparse tensors as dense arrays: at each index, the sum of its terms, their count and their size.

The terms may be added in any order, in the profile's accumulator.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from truestep.bounds.expected import underflow_of
from truestep.bounds.verdict import Violation
from truestep.core.formats import FLOAT64, Format
from truestep.core.profiles import Assumptions
from truestep.core.shapes import Shape
from truestep.judge.arrays import Array, floats
from truestep.judge.elements import Sample, outside_bound
from truestep.judge.failure import Failure
from truestep.judge.steps import StepQuery
from truestep.spec.optim.rule import Rule

# After the name of an input: how many terms it has at each index, and the sum of their sizes.
TERMS, SIZE = ".terms", ".size"


def is_sparse(rule: Rule) -> bool:
    """Whether it is meant for sparse gradients. Any other rule reads one as a dense tensor."""
    return "unstored" in rule.switches


@dataclass(frozen=True, eq=False)
class Sparse:
    """As torch's COO: `indices` has a row for each leading axis, and a column for each value."""

    indices: Array
    values: Array
    shape: Shape

    @property
    def _width(self) -> int:
        return math.prod(self.shape[len(self.indices) :])

    @property
    def _rows(self) -> Array:
        if not (len(self.indices) and len(self.values)):
            return np.zeros(len(self.values), int)
        return np.asarray(
            np.ravel_multi_index(tuple(self.indices), self.shape[: len(self.indices)])
        )

    def stored(self) -> Array:
        """The positions in the flattened tensor that have a term."""
        starts = np.unique(self._rows) * self._width
        return np.ravel(np.add.outer(starts, np.arange(self._width)))

    def dense(self, name: str, positions: Array | None = None) -> dict[str, Array]:
        """Flat arrays, of all elements or of those at `positions`. Only a sum needs its size."""
        rows, inverse, counts = np.unique(self._rows, return_inverse=True, return_counts=True)
        width, terms = self._width, self.values.reshape(len(self.values), self._width)
        parts = {name + TERMS: np.repeat(counts.astype(np.float32)[:, None], width, 1)}
        if len(rows) == len(inverse):
            parts[name] = terms[np.argsort(inverse)]
        else:
            ordered, starts = floats(terms[np.argsort(inverse)]), np.cumsum(counts) - counts
            with np.errstate(all="ignore"):
                parts[name] = np.add.reduceat(ordered, starts)
                parts[name + SIZE] = np.add.reduceat(abs(ordered), starts)
        stored, found = self.stored(), {}
        is_held = slice(None) if positions is None else np.isin(stored, positions)
        places = stored if positions is None else positions.searchsorted(stored[is_held])
        for key, each in parts.items():
            length = math.prod(self.shape) if positions is None else len(positions)
            found[key] = np.zeros(length, each.dtype)
            found[key][places] = each.reshape(-1)[is_held]
        return found


def radii(query: StepQuery, inputs: Mapping[str, Array], assumed: Assumptions) -> dict[str, Array]:
    """How far each input may be from its value here, once its terms have been added up.

    A rule with no squares need not add them first. Each term may be scaled by itself, and join the
    parameter by itself, which is then part of the sum. Nesterov's momentum adds each one twice.
    """
    names = [name for name in inputs if name + TERMS in inputs]
    is_linear = not query.rule.squares
    if not any(name + SIZE in inputs for name in names) and not (is_linear and names):
        return {}
    terms = floats(np.sum([inputs[name + TERMS] for name in names], 0))
    terms *= 2 if query.options.get("nesterov") else 1
    if not (is_sum := terms > 1).any():
        return {}

    def of_additions(format: Format) -> Array:
        return np.asarray(np.expm1(terms * float(format.roundoff)) * is_sum)

    with np.errstate(all="ignore"):
        # The sums here, of the inputs and of a sparse result, are rounded too.
        share = (own := of_additions(assumed.accumulator)) + 2 * of_additions(FLOAT64)
        if is_linear:
            share += own + 4 * float(assumed.compute.roundoff) * is_sum
        lost = terms * is_sum * underflow_of(assumed)
        sizes = {name: floats(inputs.get(name + SIZE, inputs[name])) for name in names}
        found = {name: share * abs(each) + lost for name, each in sizes.items()}
        return found | ({"param": own * abs(floats(inputs["param"])) + lost} if is_linear else {})


def judge_stored(query: StepQuery, sample: Sample, judge: Callable[[Sample], None]) -> None:
    """`judge` takes the elements that the gradient stores. The others must not have changed."""
    is_stored = sample.inputs["grad" + TERMS] > 0
    for name, new in sample.outputs.items():
        if (old := sample.inputs.get(name)) is None:
            old = np.full_like(new, float(query.rule.buffers[name].start(query.options) or 0))
        is_kept = (new == old) | is_stored
        for at in () if is_kept.all() else np.argwhere(~is_kept & ((new == new) | (old == old))):
            was, index = float(old[tuple(at)]), tuple(at.tolist())
            found = Violation(name, index, was, was, was, float(new[index]))
            problem = f"{name}{list(index) or ''} changed, though the gradient does not store it"
            raise Failure("absent", problem, sample.tensor, found)
    if not (count := int(np.count_nonzero(is_stored))):
        return
    inputs, outputs = (
        {k: x[is_stored] for k, x in y.items()} for y in (sample.inputs, sample.outputs)
    )
    try:
        judge(Sample(sample.tensor, (count,), inputs, outputs))
    except Failure as failure:
        if not (within := failure.violation):
            raise
        index = tuple(np.argwhere(is_stored)[within.index[0]].tolist())
        raise outside_bound(replace(within, index=index), sample.tensor, failure.inputs) from None
