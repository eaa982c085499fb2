"""Finds overflow, underflow and NaN on the way from a run's gradients to the new weights."""

from collections.abc import Iterator, Mapping, Sequence, Set
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from truestep.comparison.events import Finding
from truestep.comparison.graphs.accidents import Stored
from truestep.comparison.graphs.exact_steps import exact_step, rule_state
from truestep.comparison.graphs.op_events import wider_format
from truestep.comparison.numbers import Array
from truestep.comparison.results import Kind
from truestep.comparison.trials import Arrays, layer_of
from truestep.core.formats import FLOAT32, FLOAT64, Format
from truestep.core.recipes import Recipe
from truestep.impl.holding import converted
from truestep.training.learner import Gradients

# Of one parameter, so many suspect elements of each array are stepped exactly.
_SUSPECTS = 64


class Snapshot(NamedTuple):
    """The stored weights, and the optimizer's `state_dict`."""

    weights: Arrays
    optimizer: Mapping[str, Any]


def mean_findings(
    gradients: Gradients, scale: float, compute: Format, format: Format, watch: Set[Kind]
) -> Iterator[Finding]:
    """In averaging the micro-batches' gradients and taking off the loss scale, to `format`."""
    wider = FLOAT64 if FLOAT32.contains(compute) else wider_format(compute)

    def true(name: str) -> Array:
        pairs = zip(gradients.runs, gradients.counts, strict=True)
        with np.errstate(all="ignore"):
            total = sum(converted(run.grads[name], wider) * n for run, n in pairs)
            return np.asarray(total / (sum(gradients.counts) * scale))

    if len(gradients.runs) > 1 or scale != 1:
        op = "accumulation" if len(gradients.runs) > 1 else "unscaling"
        for name, mean in gradients.arrays.items():
            kinds = Stored(mean, format).accidents(watch, partial(true, name))
            yield from (Finding(kind, "update", op, layer_of(name)) for kind in kinds)


def clipping_findings(before: Arrays, after: Arrays) -> Iterator[Finding]:
    """Clipping only shrinks, and by a factor that is not zero."""
    for name, gradient in before.items():
        if np.count_nonzero(after[name]) < np.count_nonzero(gradient):
            yield Finding("underflow", "update", "clipping", layer_of(name))


def optimizer_findings(
    before: Snapshot, gradients: Arrays, after: Snapshot, recipe: Recipe, watch: Set[Kind]
) -> Iterator[Finding]:
    """The op is the rule and the buffer, as in "adamw.exp_avg_sq", or the rule for the weight."""
    rule = after.optimizer["rule"]
    for at, name in enumerate(before.weights):
        old, new = (rule_state(each.optimizer, at) for each in (before, after))
        stored = {x: (y, recipe.state) for x, y in new.items() if isinstance(y, np.ndarray)}
        stored[""] = after.weights[name], recipe.storage
        results = {key: Stored(*each) for key, each in stored.items()}
        buffers = [each for each in old.values() if isinstance(each, np.ndarray)]
        chosen = _suspects(results, [before.weights[name], gradients[name], *buffers], watch)
        if not chosen.size:
            continue

        def pick(values: Any, chosen: Array = chosen) -> Any:
            return values.ravel()[chosen] if isinstance(values, np.ndarray) else values

        operands = pick(before.weights[name]), pick(gradients[name])
        state = {key: pick(each) for key, each in old.items()}
        true = cache(partial(exact_step, after.optimizer, *operands, state))
        for key, (values, format) in stored.items():
            kinds = Stored(pick(values), format).accidents(watch, partial(_part, true, key))
            op = f"{rule}.{key}" if key else rule
            yield from (Finding(kind, "update", op, layer_of(name)) for kind in kinds)


def _suspects(results: Mapping[str, Stored], inputs: Sequence[Array], watch: Set[Kind]) -> Array:
    """Positions of results that are extreme, or zero though the gradient or a buffer was not."""
    masks = [each.is_extreme for each in results.values() if watch - {"underflow"}]
    if "underflow" in watch and any(each.is_zero.any() for each in results.values()):
        weight, *others = (np.asarray(each != 0) for each in inputs)
        is_live = np.any(others, axis=0)
        masks += [x.is_zero & (is_live if key else is_live | weight) for key, x in results.items()]
    found = [np.flatnonzero(each)[:_SUSPECTS] for each in masks]
    return np.unique(np.concatenate([np.zeros(0, int), *found]))


def _part(true: Any, key: str) -> Any:
    weight, state = true()
    return state[key] if key else weight
