"""The inputs and the cotangent of an op case."""

import math

import numpy as np

from truestep.conformance.arrays import Array
from truestep.conformance.inputs.cases import OpCase
from truestep.conformance.inputs.values import draw, stored, tile
from truestep.core.formats import Format
from truestep.core.shapes import Shape
from truestep.core.signatures import OpSignature

# Simplest first.
KINDS = (
    "ones",
    "small",
    "integers",
    "normal",
    "zeros",
    "rise_and_fall",  # partial sums far larger than the total, which a narrow accumulator rounds
    "ties",  # operands that are equal or opposite
    "spread",
    "whole_range",
    "not_finite",  # a few NaNs and infinities, which must not reach their neighbours
)
PERIOD = 31
_EXPONENTS = (0.0, 1.0, 2.0, 3.0, -1.0, -2.0, 0.5, -0.5, 1.5, 7.0)


def op_values(op: OpSignature, case: OpCase, format: Format) -> list[Array]:
    """Each input, and then the cotangent."""
    shapes = (*case.shapes, op.output_shape(case.shapes, case.attributes))
    # Where no element affects another, a short pattern repeats, and a large case costs little.
    repeats = op.family == "elementwise" and len(set(shapes)) == 1
    arrays = []
    for position, shape in enumerate(shapes):
        length = PERIOD if repeats else max(math.prod(shape), PERIOD)
        rng = np.random.default_rng((position, case.variation, case.seed))
        is_first = position in (0, len(case.shapes))
        if case.values == "rise_and_fall":
            values = _rise_and_fall(shape if is_first else ())
        else:
            values = _pattern(case, rng, length, format)
        if op.domain == "power" and position < 2 and case.values != "ones":
            values = (_base, _exponent)[position](values, rng)
        pattern = stored(values, format)
        if case.values == "not_finite" and format.specials == "ieee":
            pattern[rng.integers(0, length, 3)] = (np.nan, np.inf, -np.inf)
        arrays.append(tile(pattern, shape, case.shift))
    return arrays


def _pattern(case: OpCase, rng: np.random.Generator, length: int, format: Format) -> Array:
    if case.values == "ties":
        shared = np.random.default_rng((case.variation, case.seed)).standard_normal(length)
        return np.asarray(shared * rng.choice((-1.0, 1.0), length))
    return draw("normal" if case.values == "not_finite" else case.values, rng, length, format)


def _rise_and_fall(shape: Shape) -> Array:
    """Ones along the first half of the longest axis, and minus ones along the second."""
    if not math.prod(shape) or not shape:
        return np.ones(1)
    position = np.indices(shape)[np.argmax(shape)].ravel()
    return np.where(position <= max(shape) // 2, 1.0, -1.0)


def _base(values: Array, rng: np.random.Generator) -> Array:
    """Mostly positive, since a negative base has a real power only at integer exponents."""
    return np.where(rng.random(len(values)) < 0.75, abs(values), values)


def _exponent(values: Array, rng: np.random.Generator) -> Array:
    usual = rng.choice(_EXPONENTS, len(values))
    return np.where(rng.random(len(values)) < 0.6, usual, values)
