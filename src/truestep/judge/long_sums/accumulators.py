"""Puts a number of bits, and the name of a format, to errors that are too large."""

import math

import numpy as np

from truestep.core.formats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Format
from truestep.core.profiles import Assumptions
from truestep.judge.arrays import Array
from truestep.judge.long_sums.model import Model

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
