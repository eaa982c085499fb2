"""The inputs of `quantize` and `scaled_matmul`. Blocks differ in size, so a wrong scale shows."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from truestep.core.formats import Format
from truestep.core.schemes import E4M3, POWER_RULES, Scheme
from truestep.core.shapes import Shape
from truestep.judge.arrays import Array, floats
from truestep.judge.scaled import block_maxima, spread

_LONG = 48  # stands for the length of a block that is a whole axis


@dataclass(frozen=True)
class Case:
    """The shape of a product is (m, k, n)."""

    shape: Shape
    values: str = "normal"
    draw: int = 0
    layout: str = "contiguous"
    options: Mapping[str, Any] = field(default_factory=dict)  # beside those that the user set

    def smaller(self) -> Iterator["Case"]:
        yield replace(self, layout="contiguous")
        for at, size in enumerate(self.shape):
            for less in sorted({1, size // 2, size // 32 * 16, min(size - 1, 2)} - {0, size}):
                yield replace(self, shape=(*self.shape[:at], less, *self.shape[at + 1 :]))


def plain_shape(op: str, scheme: Scheme) -> Shape:
    """It has several blocks along each axis that has any."""

    def lengths(block: tuple[int, ...]) -> list[int]:
        return [_LONG if x < 0 else max(2 * x, 4) for x in (1, *(block or (-1,)))[-2:]]

    if op == "quantize":
        return tuple(lengths(scheme.block))
    (m, k), (inner, n) = lengths(scheme.block), lengths(scheme.other_block or (-1, 1))
    return m, math.lcm(k, inner), n


def quantize_cases(plain: Shape, scheme: Scheme) -> Iterator[Case]:
    rows, columns = plain
    blocks = math.prod(scheme.scale_shape(plain))
    yield from (Case(plain, each) for each in ("normal", "ties", "spread", "some zeros", "zeros"))
    yield from (Case(plain, "edges", at) for at in range(0, _EDGES, blocks))
    yield from (Case(shape) for shape in ((rows + 1, columns + 5), (1, 1), (2, rows, columns)))
    yield from (Case(plain, layout=each) for each in ("transposed", "strided"))
    yield from (Case(plain, each) for each in ("huge", "small", "tiny", "least"))


def product_cases(plain: Shape) -> Iterator[Case]:
    m, k, n = plain
    yield from (Case(plain, each) for each in ("normal", "one term", "largest", "some zeros"))
    yield from (Case(shape) for shape in ((m + 1, k + 6, n + 3), (1, 2, 1)))
    yield Case((m, 16 * k, n), "positive")
    yield Case(plain, "tiny")


def large_case(op: str, plain: Shape) -> Case:
    """It crosses two tiles of 128 along each axis."""
    least = (260, 520) if op == "quantize" else (260, 520, 260)
    return Case(tuple(-(-x // unit) * unit for x, unit in zip(least, plain, strict=True)))


def drawn_cases(op: str, plain: Shape, seed: int) -> Iterator[Case]:
    rng = np.random.default_rng(seed)
    kinds = ("ties", "edges", "spread") if op == "quantize" else ("normal", "one term")
    for draw, kind in enumerate(2 * kinds, 1):
        yield Case(tuple(each * int(rng.integers(1, 4)) for each in plain), kind, draw)


_EDGES = 8


def _edges(element: Format, storage: Format) -> Array:
    """Significands of a block's largest value, on each side of where some scale rule turns."""
    step, top = 2.0 ** -min(storage.fraction_bits, 12), 2.0**element.max_exponent
    largest, tie = float(element.largest) / top, 2 - 2.0**-element.precision
    return np.array(
        [2 - step, 1, largest + step, 1 + step, tie, largest - step, tie - step, largest]
    )


def input_of(case: Case, scheme: Scheme, storage: Format, seed: int) -> Array:
    rng, shape, kind = np.random.default_rng([seed, case.draw]), case.shape, case.values
    counts, element = scheme.scale_shape(shape), scheme.format
    numbers = np.arange(math.prod(counts)).reshape(counts)
    sizes = 2.0 ** (rng.permutation(7)[numbers % 7] - 3)
    values = rng.uniform(-1, 1, shape)
    tops = rng.uniform(1, 2, counts)
    if kind == "spread":  # down to the codes that are subnormal, and below them
        values *= float(element.smallest_subnormal / element.largest) ** rng.random(shape)
    elif kind == "edges":
        tops = _edges(element, storage)[(numbers + case.draw) % _EDGES]
    elif kind == "ties":
        grid, top = _grid(element), 2.0**element.max_exponent
        tops = np.full(counts, grid[-1] / top)
        values = np.sign(values) * rng.choice((grid[1:] + grid[:-1]) / 2, shape) / grid[-1]
        if scheme.scale_rule == "nvfp4":  # so that the tensor's scale is a power of two too
            tops.flat[0], sizes.flat[0] = tops.flat[0] * float(E4M3.largest), 1
    elif kind in ("some zeros", "zeros"):
        sizes *= numbers % 2 == 0 if kind == "some zeros" else 0
    elif kind != "normal":
        lowest, highest = max(storage.min_exponent, -126), min(storage.max_exponent, 127)
        exponents = {"huge": highest - 5, "small": lowest // 2, "tiny": lowest + 2, "least": lowest}
        if kind in ("tiny", "least"):  # with no subnormal, which may be read as 0
            values, tops, sizes = np.rint(values), np.ones(counts), np.ones(counts)
        sizes *= 2.0 ** exponents[kind]
    # Each block's largest value has either sign and any place, and is the last in the last block.
    scores = rng.random(shape) + (np.arange(values.size).reshape(shape) == values.size - 1)
    is_top = scores == spread(block_maxima(scores, scheme), shape, scheme)
    values = np.where(is_top, np.where(values < 0, -1, 1), values)
    return np.asarray(values * spread(tops * sizes, shape, scheme)).astype(storage.dtype)


def _grid(element: Format) -> Array:
    """Its numbers from 0 up."""
    count = 2 ** (element.exponent_bits + element.fraction_bits)
    numbers = floats(np.arange(count, dtype=np.uint8).view(element.dtype))
    return np.asarray(numbers[np.isfinite(numbers)])


def factors_of(case: Case, scheme: Scheme, storage: Format, seed: int) -> dict[str, Array]:
    """By the names of `FACTORS`. Codes and scales are in float32, and results are of about 1."""
    rng, (m, k, n), kind = np.random.default_rng([seed, case.draw]), case.shape, case.values
    largest, is_nvfp4 = float(scheme.format.largest), scheme.scale_rule == "nvfp4"
    found = {"bias": rng.standard_normal(n).astype(storage.dtype)}
    for name, side, shape, own in (
        ("input", "a", (m, k), scheme),
        ("other", "b", (k, n), scheme.other),
    ):
        counts = own.scale_shape(shape)
        codes = np.clip(rng.standard_normal(shape) / 3, -1, 1) * largest
        scale = 2.0 ** rng.uniform(-2, 1, counts) / largest
        if kind in ("positive", "largest"):
            codes = abs(codes) if kind == "positive" else np.full(shape, largest)
        elif kind == "one term" and side == "a":
            codes *= np.arange(k) == rng.integers(0, k, (m, 1)) % k
        elif kind == "some zeros":
            is_kept = rng.random(counts) < 0.6
            codes *= spread(is_kept, shape, own)
            scale = np.where(is_kept, scale, 2.0**-126)
        elif kind == "tiny":  # [2⁻¹²⁴, 0, …]·[1, 1, …]
            codes = np.broadcast_to(4.0 * (np.arange(k) == 0) if side == "a" else 1.0, shape)
            scale = np.full(counts, 2.0**-126 if side == "a" else 1.0)
            found["bias"] *= 0
        if scheme.scale_rule in POWER_RULES:
            scale = 2.0 ** np.rint(np.log2(scale))
        elif is_nvfp4:
            outer = scale.max() / 320
            scale = np.maximum(scale / outer, 2.0**-6).astype(E4M3.dtype)
            found[f"tensor_scale_{side}"] = np.array(max(outer, 2.0**-126), np.float32)
        found[name] = codes.astype(scheme.format.dtype).astype(np.float32)
        found[f"scale_{side}"] = scale.astype(np.float32).reshape(counts if own.block else ())
    return found
