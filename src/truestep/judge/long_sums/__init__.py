"""The statistical tier: what the errors of long sums show that a worst-case bound cannot.

Errors that are too large are put down to a short accumulator, or to narrowed inputs.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from truestep.core.formats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, TF32, Format, get_format
from truestep.core.profiles import Assumptions
from truestep.judge.arrays import Array, is_real
from truestep.judge.long_sums.model import SIGMAS, Model, model_of, narrowest_store, stored_floor
from truestep.judge.long_sums.sampling import draw_sample, find_long_sum
from truestep.judge.ops import OpCall, Results


def long_sum_hazards(call: OpCall, results: Results, assumptions: Assumptions) -> list[str]:
    """Where the sums kept fewer bits than the profile states. A wrong form gets no hazard."""
    hazards = []
    for name, got in zip(call.result_names, results, strict=False):
        if got is None or (output := call.outputs.get(name)) is None:
            continue
        if got.shape != output.shape or not is_real(got) or not (found := find_long_sum(output)):
            continue
        formats = [get_format(got.dtype), *call.formats.values()]
        assumed = assumptions.for_tensors(formats, formats[0])
        # The model has inputs and a result that storage holds, and sums that keep float32's bits.
        if (
            not all(map(assumed.storage.contains, formats))
            or min(x.dtype.itemsize for x in formats) < 2
        ):
            continue
        with np.errstate(all="ignore"):  # sums that are not finite are left out
            sample = draw_sample(found, call.reals, got, stored_floor(assumed))
            if model := model_of(sample, assumed):
                hazards += [f"in {name}, {each}" for each in _losses(model, assumed)]
    return hazards


def _losses(model: Model, assumptions: Assumptions) -> Iterator[str]:
    errors = model.errors
    precision = min(narrowest_store(assumptions).precision, assumptions.accumulator.precision)
    if narrowing := find_narrowing(model, precision):
        yield str(narrowing)
        errors = errors - narrowing.errors
    if model.is_too_large(errors):
        yield describe_accumulator(model, errors, assumptions)


# The root mean square of one rounding's relative error, in roundoffs, over log-uniform values.
_ONE_ROUNDING = math.sqrt(1 / (8 * math.log(2)))
_SLACK = 1.5  # bits by which an estimate may be off. It bears on the name alone.


def describe_accumulator(model: Model, errors: Array, assumptions: Assumptions) -> str:
    # A late partial sum is about as large as the total or, where the terms cancel, their norm.
    bits = _bits_kept(model, errors, np.maximum(model.norm, abs(model.true)))
    suspects = _suspects(model, _bits_kept(model, errors, model.norm), bits, assumptions)
    kept = f"sums kept about {max(round(bits), 0)} fraction bits"
    names = " or ".join(each.name for each in suspects)
    # A size of error does not tell a narrow accumulator from a few terms that are missing.
    return f"{kept}, as with terms left out{f' or a {names} accumulator' * bool(names)}"


def _bits_kept(model: Model, errors: Array, sizes: Array) -> float:
    """The fraction bits at which one rounding of a value of these sizes is off by this much."""
    relative = np.maximum(abs(errors) - model.fixed, 0) / sizes
    # The result's own rounding hides least where the terms cancel most.
    clearest = np.argsort(model.fixed / sizes)[: len(errors) // 4]
    size = max(math.hypot(*x) / math.sqrt(len(x)) for x in (relative, relative[clearest]))
    return -math.log2(min(size, 1) / _ONE_ROUNDING) - 1


def _suspects(model: Model, least: float, most: float, assumptions: Assumptions) -> list[Format]:
    """Size alone cannot tell a few roundings to bfloat16 from many to float16."""
    storage, length = assumptions.storage, model.sample.factors[0].shape[1]
    # A format does best if it rounds each term once, and worst if it rounds every partial sum.
    possible = [
        each
        for each in (FLOAT32, FLOAT16, BFLOAT16)
        if each.precision < assumptions.accumulator.precision
        and least < each.fraction_bits + _SLACK
    ]
    shown = [x for x in possible if x.precision < storage.precision and _fit(model.sample.got, x)]
    likely = [x for x in possible if most > x.fraction_bits - math.log2(length) / 2 - _SLACK]
    return shown[-1:] or ([storage] if storage in possible else likely)


def _fit(values: Array, format: Format) -> bool:
    """Whether no value has more bits than the format."""
    unused = (1 << (FLOAT64.fraction_bits - format.fraction_bits)) - 1
    return bool(values.any() and not (values.view(np.int64) & unused).any())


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
