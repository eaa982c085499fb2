"""The inputs and the cotangent of an op case."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.random import Generator

from truestep.adapters.attention import band_of
from truestep.adapters.inputs.cases import OpCase
from truestep.adapters.inputs.values import draw, random_signs, stored, tile
from truestep.core.families import ATTENTION, class_axis, rotated_width
from truestep.core.formats import Format
from truestep.core.shapes import Shape
from truestep.core.signatures import Input, OpSignature
from truestep.judge.arrays import Array

# Simplest first.
KINDS = (
    "ones",
    "small",
    "integers",
    "normal",
    "zeros",
    "rise_and_fall",  # partial sums far larger than the total, which a narrow accumulator rounds
    "ends",  # zero but for the first and the last few, so that a dropped term is a large one
    "ties",  # operands that are equal or opposite
    "last_wins",  # all but the last few are far below them
    "faint",  # a variance no larger than a usual ε
    "tails",  # where an activation levels off
    "large",  # past where an exponential overflows, or a square does in float16
    "low",  # all so far below zero that an exponential underflows, unless it is shifted
    "offset",  # a mean far larger than the spread, which a one-pass variance loses
    "spread",
    "scaled",  # each tensor has one scale, from anywhere in the range
    "whole_range",
    "not_finite",  # a few NaNs and infinities, which must not reach their neighbours
)
# −∞, or the format's lowest number, over the first half of each row and at random after it.
MASKS = ("masked", "masked_lowest")
# These shape the first real input alone. The others stay small, which keeps the bound sharp.
_OF_THE_FIRST = ("tails", "large", "low", "offset", "faint", *MASKS)
# The kinds at which the forms of an op differ most in accuracy.
PROBES = ("tails", "large")
PERIOD = 31
# That of a large case. It is longer than several rows, and short enough to write in a reproduction.
LONG_PERIOD = 2053
_EXPONENTS = (0.0, 1.0, 2.0, 3.0, -1.0, -2.0, 0.5, -0.5, 1.5, 7.0)


def op_values(op: OpSignature, case: OpCase, format: Format) -> tuple[list[Array | None], Any]:
    """Each input, and the cotangent, which is a tuple for an op with several outputs."""
    outputs = op.output_shapes(case.shapes, case.attributes)
    declared = (*op.declared(len(case.shapes)), *map(Input, op.cotangents))
    roles = (*op.roles(case.shapes, case.booleans), *["real"] * len(outputs))
    # Where no element affects another, a short pattern repeats, and a large case costs little.
    repeats = op.is_elementwise(case.shapes, case.attributes) and not case.is_large
    repeats |= case.values == "pattern"
    longest = LONG_PERIOD if case.is_large and case.values in ("normal", "positive") else math.inf

    def array(position: int, shape: Shape) -> Array:
        length = PERIOD if repeats else int(min(max(math.prod(shape), PERIOD), longest))
        rng = np.random.default_rng((position, case.variation, case.seed))
        if roles[position] == "index":
            return tile(_indices(op, case, declared[position], rng, length), shape, case.shift)
        if declared[position].may_be_boolean:
            return _attention_mask(case, shape, rng, format)
        if roles[position] == "mask":
            return tile((rng.random(length) < 0.6) | (case.values == "ones"), shape, case.shift)
        is_first = position == roles.index("real")
        kind = case.values if is_first or case.values not in _OF_THE_FIRST else "small"
        if kind in MASKS and op.family is ATTENTION:
            kind = "small"  # its mask holds them
        if kind == "last_wins" and position >= len(case.shapes):
            kind = "small"  # a sum of such cotangents would overflow
        if kind == "rise_and_fall":
            values = _rise_and_fall(shape if is_first or position >= len(case.shapes) else ())
        elif kind == "ramp":
            values = _ramp(shape if position <= (op.family is ATTENTION) else (), rng, length)
        elif kind == "edges":  # the elements on either side of a tile's end outweigh all the others
            at = (np.arange(length) % max((*shape[-1:], 1)) + 1) // 2 * 2
            is_edge = (at > 0) & ((at % 1024 == 0) | ((at & (at - 1)) == 0))
            values = rng.standard_normal(length) + 8 * is_edge * is_first
        elif kind == "opposed":  # neighbours are far apart, and the first input is small
            values = (
                rng.uniform(0.5, 1, length) * np.resize((1, -1), length) / (16 if is_first else 1)
            )
            values[0] *= 4  # ties for the greatest score would add to the noise
        elif kind == "logits":  # a weight as it is initialised, so that a product is about 1
            values = rng.standard_normal(length) / math.sqrt(shape[-1] if position == 1 else 1)
        elif kind == "converged":  # a student near its teacher, where the terms of a KL cancel
            logs = -np.random.default_rng(case.seed).uniform(4, 9, length)
            teacher = logs if case.attributes.get("log_target") else np.exp(logs)
            values = logs + rng.standard_normal(length) / 8 if is_first else teacher
        elif kind in MASKS:
            return _masked(kind, shape, rng, format)
        elif kind == "large_factors":  # cotangent·weight overflows float16, and then cancels
            signs = (1.0, -1.0) if is_first or position >= len(case.shapes) else (1.0,)
            values = np.resize(signs, length) * (1 if is_first else 256)
        else:
            values = _pattern(kind, case, rng, (length, math.prod(shape)), format)
        if declared[position].domain == "share" and case.attributes.get("log_target"):
            values = -abs(values)
        elif kind != "ones" and (domain := _DOMAINS.get(declared[position].domain)):
            values = domain(values, rng)
        if declared[position].domain == "distribution":
            values = _distributions(tile(values, shape, case.shift)).ravel()
            return stored(values, format).reshape(shape)
        pattern = stored(values, format)
        if kind == "not_finite" and format.specials == "ieee":
            pattern[rng.integers(0, length, 3)] = (np.nan, np.inf, -np.inf)
        if declared[position].domain == "table":
            return _as_table(
                tile(pattern, shape, case.shift), case.shapes, op.resolve(case.attributes)
            )
        return tile(pattern, shape, case.shift)

    shapes = enumerate(op.complete(case.shapes))
    inputs = [None if shape is None else array(at, shape) for at, shape in shapes]
    return inputs, op.packed([array(at, x) for at, x in enumerate(outputs, len(inputs))])


def _pattern(
    kind: str, case: OpCase, rng: Generator, lengths: tuple[int, int], format: Format
) -> Array:
    """`lengths` holds that of the pattern and that of the tensor."""
    length, size = lengths
    signs = random_signs(rng, length)
    match kind:
        case "ties":
            shared = np.random.default_rng((case.variation, case.seed)).standard_normal(length)
            return np.asarray(shared * signs)
        case "ends":
            at = np.arange(length)
            return np.where((at < 1) | (at >= size - 3), draw("small", rng, length, format), 0.0)
        case "last_wins":  # low past the end too, where a case that has shrunk can shift to
            at, small = np.arange(length), draw("small", rng, length, format)
            return np.where((size - 3 <= at) & (at < size), abs(small), -1024.0)
        case "near_one":  # 1, and then numbers on either side of it, down to its neighbours
            gaps = np.exp2(-np.linspace(2, format.fraction_bits, PERIOD // 2).round())
            return np.resize(np.concatenate(([1], 1 + gaps, 1 - gaps)), length)
        case "faint":
            return np.asarray(draw("small", rng, length, format) / 2048)
        case "tails":
            return np.asarray(signs * np.exp2(rng.uniform(1, 5.5, length)))
        case "large":  # some are equal, so that more than one counts in a softmax
            sizes = rng.choice((100.0, 256.0, 256.0, 256.0, 1024.0), length)
            return np.asarray(np.where(sizes == 1024, -1.0, signs) * np.roll(sizes, 1))
        case "alike":  # rows nearly repeat in pairs, so that a long sum over them does not cancel
            return (
                np.resize(rng.uniform(-1, 1, 6), length) + np.resize(rng.random(PERIOD), length) / 8
            )
        case "positive":  # no sum of these cancels
            return rng.uniform(0.5, 1, length)
        case "rising":  # so slowly that no tile's greatest value is far above the last one's
            return np.linspace(0.5, 4, length)
        case "low":
            return np.asarray(draw("small", rng, length, format) - 1024)
        case "offset":
            return 2.0 ** (format.precision // 2 + 1) + rng.integers(0, 4, length)
        case "scaled":
            exponent = rng.integers(format.min_exponent, format.max_exponent) // rng.integers(1, 4)
            return np.asarray(np.ldexp(rng.uniform(-1, 1, length), exponent))
    return draw("normal" if kind in ("not_finite", "pattern") else kind, rng, length, format)


def _masked(kind: str, shape: Shape, rng: Generator, format: Format) -> Array:
    """The last of each row stays, and is the class that a label names."""
    length = shape[-1] if shape else 1
    column = np.arange(math.prod(shape)).reshape(shape) % max(length, 1)
    hidden = ((column < length // 2) | (rng.random(shape) < 0.25)) & (column < length - 1)
    mask = -math.inf if kind == "masked" and format.specials == "ieee" else -float(format.largest)
    return np.asarray(np.where(hidden, mask, rng.standard_normal(shape)).astype(format.dtype))


def _attention_mask(case: OpCase, shape: Shape, rng: Generator, format: Format) -> Array:
    """It leaves each query one of the keys that it would see anyway, except in an empty row.

    The kinds of `MASKS` hide the first half of the keys, which are whole blocks of a long row.
    """
    band = band_of(case.shapes, case.attributes)
    seen = np.atleast_2d(rng.random(shape) < 0.6)
    if case.values in MASKS:
        seen[..., : seen.shape[-1] // 2] = False
    queries, keys = band.shape
    last = keys - 1 - band[:, ::-1].argmax(-1)
    seen[..., np.arange(queries) % seen.shape[-2], last % seen.shape[-1]] = True
    if case.has_empty_row and seen.size:
        seen[np.unravel_index(0, seen.shape[:-1])] = False
    if case.booleans:
        return seen.reshape(shape)
    is_lowest = case.values == "masked_lowest" and not case.has_empty_row
    low = -float(format.largest) if is_lowest or format.specials != "ieee" else -math.inf
    return np.asarray(
        np.where(seen.reshape(shape), rng.uniform(-2, 2, shape), low).astype(format.dtype)
    )


def _ramp(shape: Shape, rng: Generator, length: int) -> Array:
    """Values that rise along the last two axes, with rows of three sizes in turn. So no two tiles,
    and no neighbouring rows, have the same statistics."""
    slopes = sum(np.linspace(-1, 2, x).reshape(-1, *[1] * at) for at, x in enumerate(shape[:-3:-1]))
    sizes = np.resize((1, 0.25, 2), shape[-2:-1])[..., None]
    slopes, sizes = (np.resize(np.broadcast_to(x, shape or (1,)), length) for x in (slopes, sizes))
    return np.asarray((slopes + rng.standard_normal(length)) * sizes)


def _rise_and_fall(shape: Shape) -> Array:
    """Ones along the first half of the longest axis, and minus ones along the second."""
    if not math.prod(shape) or not shape:
        return np.ones(1)
    position = np.indices(shape)[np.argmax(shape)].ravel()
    return np.where(position <= max(shape) // 2, 1.0, -1.0)


def _indices(op: OpSignature, case: OpCase, input: Input, rng: Generator, length: int) -> Array:
    """They repeat, and reach both ends. Some are ignored only if the case names `ignore_index`."""
    assert input.limit is not None
    limit = input.limit(case.shapes, op.resolve(case.attributes))
    if case.values in ("ones", "rise_and_fall") or not limit:
        return np.zeros(length, np.int64)
    if case.values in ("last_wins", *MASKS):
        return np.full(length, limit - 1, np.int64)
    indices = np.where(rng.random(length) < 0.25, limit - 1, rng.integers(0, limit, length))
    if "ignore_index" in case.attributes:
        indices[1::3] = case.attributes["ignore_index"]
    return indices.astype(np.int64)


def _distributions(values: Array) -> Array:
    axis = class_axis(values.shape)
    sizes = np.minimum(abs(values), 2.0**512)
    sizes = sizes + (sizes.sum(axis, keepdims=True) == 0)
    return np.asarray(sizes / sizes.sum(axis, keepdims=True))


def _as_table(values: Array, shapes: Any, given: Mapping[str, Any]) -> Array:
    """One of full width holds each number twice, and a kernel may read either."""
    if (width := rotated_width(shapes, given)) != values.shape[-1]:
        return values
    columns = np.arange(width)
    return values.take(columns // 2 if given["interleaved"] else columns % (width // 2), -1)


def _mostly_positive(values: Array, rng: Generator) -> Array:
    """A negative base has a real power only at integer exponents, and no root or logarithm."""
    return np.where(rng.random(len(values)) < 0.75, abs(values), values)


def _exponents(values: Array, rng: Generator) -> Array:
    usual = rng.choice(_EXPONENTS, len(values))
    return np.where(rng.random(len(values)) < 0.6, usual, values)


def _probabilities(values: Array, rng: Generator) -> Array:
    return np.where(rng.random(len(values)) < 0.5, values > 0, abs(values) % 1)


_DOMAINS: dict[str, Callable[[Array, Generator], Array]] = {
    "positive": _mostly_positive,
    "exponent": _exponents,
    "variance": lambda values, rng: abs(values),
    "probability": _probabilities,
    "share": lambda values, rng: abs(values) / (1 + abs(values)),
    "table": lambda values, rng: np.where(abs(values) > 4, np.sin(values), values),
}
