"""Accumulation weighted by example count: Σnᵢgᵢ/Σnᵢ, which is the gradient of the large batch."""

from collections.abc import Sequence

import numpy as np

from truestep.spec.arithmetic.expression import Expression
from truestep.spec.arithmetic.forms import any_of, in_accumulator_range
from truestep.spec.arithmetic.tensors import mean, positions_of, reshape, take, total


def accumulated(grads: Sequence[Expression], counts: Sequence[int]) -> Expression:
    """One tensor's gradient, where `grads[i]` is the mean gradient of `counts[i]` examples.

    It may be worked out as any mean over those examples, or with the weights nᵢ/Σn found first.
    """
    examples, shape = sum(counts), (1, *grads[0].shape)
    sums = [grad * count for grad, count in zip(grads, counts, strict=True)]
    shares = [each / examples for each in sums]
    forms = mean(_stacked(sums), shape, examples), total(_stacked(shares), shape)
    return in_accumulator_range(reshape(any_of(*forms), grads[0].shape))


def _stacked(parts: Sequence[Expression]) -> Expression:
    return take(parts, np.stack(positions_of(*parts)))
