"""Kinds of values. Random normal data alone would hide most faults."""

import math

import numpy as np
from numpy.random import Generator

from truestep.core.formats import Format
from truestep.core.shapes import Shape
from truestep.judge.arrays import Array


def random_signs(rng: Generator, length: int) -> Array:
    return np.asarray(rng.integers(0, 2, length) * 2.0 - 1)


def draw(kind: str, rng: Generator, length: int, format: Format) -> Array:
    """`length` float64 values of a kind, not yet rounded to the format."""
    signs = random_signs(rng, length)
    match kind:
        case "ones":
            return np.ones(length)
        case "small":  # readable, and different from one position to the next
            return np.asarray(signs * np.resize(rng.permutation(15) + 1, length) / 4)
        case "integers":  # sums of these are exact in any order
            return np.copysign(rng.integers(1, 3, length), signs)
        case "normal":
            return rng.standard_normal(length)
        case "zeros":
            return np.where(rng.random(length) < 0.5, signs * 0.0, rng.standard_normal(length))
        case "spread":  # twelve decades, or as many as leave room for a square
            top = min(13, format.max_exponent // 2)
            bottom = max(-27, format.min_exponent * 3 // 4)
            return np.copysign(np.exp2(rng.uniform(bottom, top, length)), signs)
        case "whole_range":
            return np.asarray(signs * _whole_range(rng, length, format))
    raise AssertionError(f"no values of the kind {kind}")


def _whole_range(rng: Generator, length: int, format: Format) -> Array:
    """Any exponent, with the ends of the range and the places where a square leaves it favoured."""
    lowest = format.min_exponent - format.fraction_bits
    anywhere = rng.integers(lowest, format.max_exponent + 1, length)
    edges = (lowest, format.min_exponent, format.max_exponent)
    near = rng.choice([*edges, *(each // 2 for each in edges)], length) + rng.integers(
        -4, 5, length
    )
    exponents = np.where(rng.random(length) < 0.5, anywhere, near).clip(lowest, format.max_exponent)
    fractions = rng.choice((0.0, 1.0, 1.0, 1.0), length) * rng.random(length)
    return np.asarray(np.ldexp(1 + fractions, exponents))


def stored(values: Array, format: Format) -> Array:
    """`values` as finite numbers of the format."""
    largest = float(format.largest)
    return np.asarray(np.minimum(np.maximum(values, -largest), largest)).astype(format.dtype)


def tile(pattern: Array, shape: Shape, shift: int = 0) -> Array:
    """`pattern`, from its element `shift` on, repeated to fill `shape`."""
    size = math.prod(shape)
    rolled = np.concatenate((pattern[shift:], pattern[:shift]))
    repeated = rolled[None].repeat(-(-size // len(pattern)), axis=0)
    return repeated.reshape(-1)[:size].reshape(shape)
