"""Whether the inputs of the sums were narrowed first. Each way to do so predicts every error."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from truestep.core.formats import BFLOAT16, FLOAT32, FLOAT64, TF32, Format
from truestep.judge.arrays import Array
from truestep.judge.long_sums.model import SIGMAS, Model

_NAMES = {FLOAT32: "float32", TF32: "TF32", BFLOAT16: "bfloat16"}
_WAYS = ("to even", "away", "truncated")  # NVIDIA's conversion to TF32 takes ties away from zero
_SLOPES = (0.75, 1.25)  # of the errors against the prediction, for it to be their cause


@dataclass(frozen=True)
class Narrowing:
    format: Format
    ways: tuple[str | None, ...]  # of each factor; None leaves it as it is
    errors: Array  # that it would cause

    def __str__(self) -> str:
        verbs = {"truncated" if way == "truncated" else "rounded" for way in self.ways if way}
        who = "an input was" if None in self.ways else "inputs were"
        bits = f"{self.format.fraction_bits} fraction bits"
        return f"{who} {' or '.join(sorted(verbs))} to {bits}, as in {_NAMES[self.format]}"


def find_narrowing(model: Model, precision: int) -> Narrowing | None:
    """The narrowing to fewer bits than `precision` that the errors show, if any."""
    scale = np.hypot(model.spread, model.fixed)
    formats = [each for each in _NAMES if each.precision < precision]
    guesses = [guess for format in formats for guess in _guesses(model, format)]
    if not guesses:
        return None
    best = min(guesses, key=lambda guess: _norm((model.errors - guess.errors) / scale))
    best = _with_products_of_changes(best, model)
    return best if _is_correlated(model, best, scale) or _explains(model, best, scale) else None


def _guesses(model: Model, format: Format) -> Iterator[Narrowing]:
    """To first order. Of guesses that predict the same, the plainest comes first."""
    factors = model.sample.factors
    effects: list[dict[str | None, Array]] = []
    for at, factor in enumerate(factors):
        others = [*factors[:at], *factors[at + 1 :]]
        effects.append({None: np.zeros(len(factor))})
        for way in _WAYS:
            effects[at][way] = _row_sums(_narrowed(factor, format, way) - factor, *others)
    choices = itertools.product((*_WAYS, None), repeat=len(factors))
    for ways in sorted(filter(any, choices), key=lambda each: len(set(each))):
        errors = sum(effect[way] for effect, way in zip(effects, ways, strict=True))
        yield Narrowing(format, ways, errors / model.grid)


def _with_products_of_changes(guess: Narrowing, model: Model) -> Narrowing:
    if len(guess.ways) == 1 or None in guess.ways:
        return guess
    pairs = zip(model.sample.factors, guess.ways, strict=True)
    second_order = _row_sums(*(_narrowed(x, guess.format, way) - x for x, way in pairs))
    return Narrowing(guess.format, guess.ways, guess.errors + second_order / model.grid)


def _is_correlated(model: Model, guess: Narrowing, scale: Array) -> bool:
    """The test of correlation. The weights depend on the inputs alone, so Azuma's bound holds."""
    patterns, predicted = model.patterns / scale[:, None], guess.errors / scale
    patterns = patterns / np.maximum(abs(patterns).max(0), np.finfo(float).tiny)
    # Only the part of the prediction that correct code cannot mimic is evidence.
    weights = predicted - patterns @ np.linalg.lstsq(patterns, predicted)[0]
    expected, seen = weights @ weights, weights @ (model.errors / scale)
    # Equal terms may round alike. By Cauchy and Schwarz, r of them cost at most a factor of r.
    chance = _norm(weights * np.sqrt(model.repeats))
    # Nor may a larger fault of another kind match it by luck.
    luck = _norm(weights * (model.errors / scale - predicted))
    low, high = _SLOPES
    return bool(max(SIGMAS * chance, SIGMAS * luck, low * expected) < seen < high * expected)


def _explains(model: Model, guess: Narrowing, scale: Array) -> bool:
    """Whether the errors fail the test of size, and the guess leaves little of them."""
    left = model.errors - guess.errors
    is_close = SIGMAS * _norm(left / scale) < _norm(model.errors / scale)
    return is_close and model.is_too_large(model.errors) and not model.is_too_large(left)


def _narrowed(values: Array, format: Format, way: str | None) -> Array:
    """With the format's precision, and the range of float64."""
    dropped = FLOAT64.fraction_bits - format.fraction_bits
    bits, half = values.view(np.int64), 1 << (dropped - 1)
    if way == "to even":
        bits = bits + (half - 1) + ((bits >> dropped) & 1)
    elif way == "away":
        bits = bits + half
    return (bits & -(1 << dropped)).view(np.float64)


def _row_sums(*factors: Array) -> Array:
    return np.asarray(np.einsum(",".join(["ij"] * len(factors)) + "->i", *factors))


def _norm(values: Array) -> float:
    return math.hypot(*values)
