"""The trials of the ops: values for each structure."""

from collections.abc import Callable, Sequence
from itertools import product

import numpy as np
from numpy.random import Generator

from power.op_structures import Structure, rare_structures, usual_structures
from power.trials import Trial
from truestep.core.families import class_axis
from truestep.core.shapes import Shape
from truestep.core.signatures import Input, OpSignature
from truestep.judge.arrays import Array

Draw = Callable[[Generator, Shape], Array]


def normal(rng: Generator, shape: Shape) -> Array:
    return rng.standard_normal(shape)


def integers(rng: Generator, shape: Shape) -> Array:
    """With ties and zeros."""
    return rng.integers(-2, 3, shape).astype(np.float64)


def _scaled(scale: float, shift: float = 0.0) -> Draw:
    return lambda rng, shape: normal(rng, shape) * scale + shift


def _spread(rng: Generator, shape: Shape) -> Array:
    return np.asarray(normal(rng, shape) * np.exp2(rng.uniform(-12, 8, shape)))


def grid(op: OpSignature, draws: Sequence[Draw] = (normal, _scaled(10), integers)) -> list[Trial]:
    """What a careful engineer would test."""
    return _trials(op, usual_structures(op), draws)


def probes(op: OpSignature, draws: Sequence[Draw] = ()) -> list[Trial]:
    wide = (normal, _scaled(10), _scaled(2**-10), _scaled(2, 200), _scaled(2, -200), _spread)
    return _trials(op, [*usual_structures(op), *rare_structures(op)], draws or wide)


def _trials(op: OpSignature, structures: Sequence[Structure], draws: Sequence[Draw]) -> list[Trial]:
    rng = np.random.default_rng(0)
    return [_trial(op, structure, draw, rng) for draw, structure in product(draws, structures)]


def _trial(op: OpSignature, structure: Structure, draw: Draw, rng: Generator) -> Trial:
    shapes, attributes = op.complete(structure[0]), structure[1]

    def array(input: Input, role: str | None, shape: Shape) -> Array:
        if input.limit and role == "index":
            return rng.integers(0, input.limit(shapes, op.resolve(attributes)), shape)
        if role == "mask":
            return rng.random(shape) < 0.5
        return _in_domain(input.domain, draw(rng, shape))

    inputs = zip(op.declared(len(shapes)), op.roles(shapes), shapes, strict=True)
    arrays = [None if x is None else np.asarray(array(input, role, x)) for input, role, x in inputs]
    return Trial([*arrays, normal(rng, op.output_shape(shapes, attributes))], attributes)


def _in_domain(domain: str, values: Array) -> Array:
    match domain:
        case "positive" | "variance":
            return abs(values)
        case "probability":
            return np.asarray(np.clip(values / 2 + 0.5, 0, 1))
        case "distribution":
            sizes = abs(values) + 0.125
            return np.asarray(sizes / sizes.sum(class_axis(values.shape), keepdims=True))
    return values
