"""Names the narrow format that would explain a failure by noise."""

import math
from dataclasses import replace

import numpy as np

from truestep.bounds.noise.statistics import Finding
from truestep.core.formats import BFLOAT16, FLOAT16, FLOAT32, TF32, Format, get_format
from truestep.judge.arrays import Array, bits, floats
from truestep.judge.large_tensors import plain_sum
from truestep.judge.noise import Question, judge_noise

_FEWEST_TERMS = 64
# How operands are narrowed, and what is added to the bits that go, in units of the last kept one.
# NVIDIA's conversion to TF32 takes ties away from zero.
_WAYS = (("rounded", None), ("rounded", 0.5), ("truncated", 0.0))


def lost_bits(question: Question, found: Finding) -> list[str]:
    name = found.element.output
    question = replace(question, outputs={name: question.outputs[name]})
    return _narrowed_inputs(question, found.relative) or _short_accumulator(question, found)


def _narrowed_inputs(question: Question, error: float) -> list[str]:
    """The result must conform, once the inputs are narrowed in that very way."""
    for format in (FLOAT32, TF32, BFLOAT16):
        is_narrower = format.precision < question.assumed.storage.precision
        for verb, added in _WAYS if is_narrower and 1 / 8 < error / format.roundoff < 8 else ():
            inputs = {k: _narrowed(x, format, added) for k, x in question.inputs.items()}
            if not judge_noise(replace(question, inputs=inputs)).failure:
                shown = "TF32" if format == TF32 else format
                return [
                    f"inputs were {verb} to {format.fraction_bits} fraction bits, as in {shown}"
                ]
    return []


def _narrowed(values: Array, format: Format, added: float | None) -> Array:
    """With the format's precision, and their own range. None rounds ties to even."""
    dropped = get_format(values.dtype).precision - format.precision
    if dropped <= 0:
        return values
    own, unit = bits(values), 1 << dropped
    extra = unit // 2 - 1 + (own >> dropped & 1) if added is None else int(unit * added)
    return np.asarray(np.add(own, extra) >> dropped << dropped).view(values.dtype)


def _short_accumulator(question: Question, found: Finding) -> list[str]:
    """A format does best if it rounds each term once, and worst if it rounds each partial sum.

    A size of error does not tell that from a few terms that are missing.
    """
    ((name, got),) = question.outputs.items()
    length, assumed = plain_sum(question.traced[name]), question.assumed
    if length < _FEWEST_TERMS or not found.is_widespread:
        return []
    suspects = [
        each.name
        for each in (FLOAT32, FLOAT16, BFLOAT16)
        if each.precision < assumed.accumulator.precision
        and 1 / 4 < found.relative / each.roundoff < math.sqrt(length)
        and np.array_equal(_narrowed(floats(got), each, 0), floats(got))
        and (each.precision < assumed.storage.precision or each == assumed.storage)
    ]
    if not suspects:
        return []
    kept = f"sums kept about {max(round(-math.log2(found.relative) - 2), 0)} fraction bits"
    return [f"{kept}, as with terms left out or a {suspects[-1]} accumulator"]
