"""Floating-point evaluations, in every arrangement, for the error rules to be held against.

Numbers are float64 arrays that hold values of a format no wider than float32. So each operation
is rounded to float64 and then to the format, a double rounding that the bounds admit.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, product

import numpy as np
from numpy.typing import NDArray

from truestep.core.formats import Format

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Machine:
    """Calling it rounds to nearest even. An overflow gives an infinity, whatever the format."""

    format: Format
    flushes: bool = False

    def __call__(self, exact: Floats | float) -> Floats:
        format = self.format
        exponent = np.maximum(np.frexp(exact)[1] - 1, format.min_exponent)
        spacing = np.ldexp(1.0, exponent - format.fraction_bits)
        rounded = np.rint(exact / spacing) * spacing
        if self.flushes:
            rounded = np.where(np.abs(exact) < float(format.smallest_normal), 0.0, rounded)
        return np.where(np.abs(rounded) > float(format.largest), rounded * np.inf, rounded)


def edge_values(format: Format, rng: np.random.Generator, shape: int | tuple[int, ...]) -> Floats:
    """Numbers of either sign: near 1, around the subnormals, near overflow, anywhere, and zero."""
    least, most = format.min_exponent - format.fraction_bits, format.max_exponent + 1
    spans = np.array([(-2, 2), (least, format.min_exponent + 2), (most - 3, most), (least, most)])
    low, high = np.moveaxis(spans[rng.choice(4, shape, p=(0.55, 0.2, 0.07, 0.18))], -1, 0)
    sizes = np.minimum(2.0 ** rng.uniform(low, high), float(format.largest))
    return Machine(format)(sizes * rng.choice((-1, 0, 1), shape, p=(0.48, 0.04, 0.48)))


def partly_near(values: Floats, target: Floats, format: Format, rng: np.random.Generator) -> Floats:
    """`values`, with about a third of them moved to within a few ulps of `target`."""
    near = Machine(format)(
        target * (1 + rng.integers(-3, 4, values.shape) * 2.0**-format.precision)
    )
    return np.where(np.isfinite(near) & (rng.random(values.shape) < 1 / 3), near, values)


def products(factors: Sequence[Floats], divisors: Sequence[Floats], fl: Machine) -> list[Floats]:
    """Every order and grouping, with its last operation not yet rounded.

    Divisors are divided by or turned into reciprocals, singly or multiplied together first.
    """
    operands = [*factors, *divisors]

    def are_divisors(group: tuple[int, ...]) -> bool:
        return min(group) >= len(factors)

    def rounded(forms: Iterator[Floats]) -> list[Floats]:
        return [fl(each) for each in forms]

    def denominators(group: tuple[int, ...]) -> list[Floats]:
        return rounded(iter(products([operands[each] for each in group], [], fl)))

    def values(group: tuple[int, ...]) -> Iterator[Floats]:
        if are_divisors(group):
            yield from (1 / each for each in denominators(group))
        elif len(group) == 1:
            yield operands[group[0]]
        for left, right in _splits(group):
            for a, b in product(rounded(values(left)), rounded(values(right))):
                yield a * b
            for top, bottom in ((left, right), (right, left)):
                if are_divisors(bottom):
                    for a, b in product(rounded(values(top)), denominators(bottom)):
                        yield a / b

    return list(values(tuple(range(len(operands)))))


def sums(terms: Sequence[Sequence[Floats]], fl: Machine) -> Floats:
    """The least and greatest sum over every tree of additions and every form of each term.

    A term enters rounded, or unrounded as in a fused multiply-add. Rounded addition is monotone,
    so the extremes of a sum come from the extremes of its parts.
    """
    if len(terms) == 1:
        return _extremes([fl(each) for each in terms[0]])

    def part(group: tuple[int, ...]) -> Floats:
        if len(group) == 1:
            return _extremes([*terms[group[0]], *map(fl, terms[group[0]])])
        totals = [fl(part(left) + part(right)) for left, right in _splits(group)]
        return _extremes(np.concatenate(totals))

    return part(tuple(range(len(terms))))


def _extremes(forms: Sequence[Floats] | Floats) -> Floats:
    return np.stack([np.min(forms, axis=0), np.max(forms, axis=0)])


def _splits(group: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """Each way to cut a group in two, once."""
    for size in range(1, len(group)):
        for right in combinations(group[1:], size):
            yield tuple(each for each in group if each not in right), right
