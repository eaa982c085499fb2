"""Decides whether a mutant differs from the code that it was made from, with no help from the spec.

The unmutated code in float64 is the truth. The noise in a result is the most that it moves when
the inputs move by float32's roundoff, or when the unmutated code runs in float32.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from power.trials import Outputs, Run, Trial
from truestep.judge.arrays import Array

_ROUNDOFF = 2.0**-24
_TINY = 2.0**-100  # float32 may underflow below it
_SHAKES = 4
_MARGIN = 64  # an error of so many times the noise is no rounding


@dataclass(frozen=True)
class Probe:
    trial: Trial  # in float32
    is_right: Callable[[Outputs], bool]
    shapes: dict[str, tuple[int, ...]]


def classify(run: Run, probes: Sequence[Probe]) -> str:
    """ "differs", "equivalent", or "broken" if no trial gives results of the right shapes."""
    formed = malformed = False
    for probe in probes:
        try:
            outputs = run(probe.trial)
        except Exception:  # a mutant can raise anything
            outputs = {}
        if _shapes(outputs) != probe.shapes:
            malformed = True
        elif not probe.is_right(outputs):
            return "differs"
        else:  # an empty result is made without running the code
            formed |= any(each.size for each in outputs.values())
    return "equivalent" if not malformed else "differs" if formed else "broken"


def near_the_truth(run: Run, trial: Trial) -> Probe:
    single = trial.stored_as(np.float32)
    double, rng = single.stored_as(np.float64), np.random.default_rng(0)

    def shaken(values: Array) -> Array:
        return np.asarray(values * (1 + _ROUNDOFF * rng.uniform(-1, 1, values.shape)))

    truth = run(double)
    others = [run(single), *(run(double.mapped(shaken)) for _ in range(_SHAKES))]
    allowed = {
        name: _MARGIN * (np.max([abs(x[name] - true) for x in others], 0) + _ROUNDOFF * abs(true))
        for name, true in truth.items()
    }

    def is_right(outputs: Outputs) -> bool:
        near = (abs(outputs[name] - true) <= allowed[name] + _TINY for name, true in truth.items())
        return all(np.all(x | ~np.isfinite(y)) for x, y in zip(near, allowed.values(), strict=True))

    return Probe(single, is_right, _shapes(truth))


def a_subgradient(run: Run, trial: Trial) -> Probe:
    """For a convex op on integers: at a kink, any slope is right that stays below the graph."""
    *inputs, cotangent = trial.stored_as(np.float32).arrays
    assert cotangent is not None
    weights = np.asarray(abs(cotangent).round())  # some are 0
    single = replace(trial, arrays=[*inputs, weights])
    truth, arrays = run(single), [each for each in inputs if each is not None]
    point = _flat(arrays)
    # Each element alone, and all together, in both directions.
    moves = np.vstack([np.eye(len(point)), np.ones(len(point))]) / 4
    moves = np.vstack([moves, -moves])

    def rise(move: Array) -> float:
        parts = np.split(point + move, np.cumsum([each.size for each in arrays])[:-1])
        moved = [part.reshape(each.shape) for part, each in zip(parts, arrays, strict=True)]
        output = run(replace(trial, arrays=[*moved, weights]).stored_as(np.float32))["output"]
        return float(np.sum(weights * (output - truth["output"])))

    rises = np.array([rise(each) for each in moves])

    def is_right(outputs: Outputs) -> bool:
        output, *gradients = outputs.values()
        is_below = np.all(moves @ _flat(gradients) <= rises + _MARGIN * _ROUNDOFF)
        return bool(is_below) and np.array_equal(output, truth["output"])

    return Probe(single, is_right, _shapes(truth))


def _flat(arrays: Sequence[Array]) -> Array:
    return np.concatenate([each.ravel() for each in arrays])


def _shapes(outputs: Outputs) -> dict[str, tuple[int, ...]]:
    return {name: each.shape for name, each in outputs.items()}
