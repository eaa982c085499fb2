"""Ranges of a step's inputs, within which every element is known to have a bound.

In a format of short range, nearly all of the work on an element goes into showing that no admitted
form overflows or divides by zero. The error rules hold for intervals too, and wider operands never
give a narrower result. So one walk over a box of inputs shows it for every element in the box.
"""

import itertools
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from truestep.bounds.bounded import bound, given
from truestep.bounds.interval import Interval, points, upward
from truestep.core.formats import get_format
from truestep.core.profiles import Assumptions
from truestep.spec.arithmetic.expression import Expression

# Each input's name, with its least and its greatest value.
Box = tuple[tuple[str, float, float], ...]

# The boxes that are tried: their reach beside the sample's, and the share of it that lies below.
_REACHES = (2, 1, 0.5)
_LEFT_OUT = (None, 0.0005, 0.01, 0.1)


def bounded_box(
    traced: Mapping[str, Expression],
    sample: Mapping[str, Any],
    assumptions: Assumptions,
    never_negative: Collection[str],
) -> Box | None:
    """The one that holds most of a `sample` of the inputs, if that is at least half of it.

    Its ends are powers of two, so that it seldom changes from step to step.
    """
    values = {name: each.astype(np.float64) for name, each in sample.items()}
    ordered = {
        name: np.sort(np.abs(np.nan_to_num(x, posinf=0, neginf=0))) for name, x in values.items()
    }
    ends = {}
    for name, sizes in ordered.items():
        format, rows = get_format(sample[name].dtype), []
        for reach, share in itertools.product(_REACHES, _LEFT_OUT):
            high = min(2 * reach * _binade(sizes[-1]), float(format.largest))
            least = 0 if share is None else _binade(sizes[int(share * len(sizes))])
            rows.append((min(least, high) if name in never_negative else -high, high))
        ends[name] = np.array(rows).T
    with upward():
        boxes = {name: Interval(points(x[0]).low, points(x[1]).low) for name, x in ends.items()}
        for name, each in sample.items():
            if not assumptions.storage.contains(get_format(each.dtype)):
                boxes[name] = given(boxes[name], assumptions)
    is_held = np.ones((len(_REACHES) * len(_LEFT_OUT), 1), bool)
    for each in bound(list(traced.values()), boxes, assumptions):
        is_held = is_held & np.reshape(each.is_bounded, (-1, 1))
    for name, (low, high) in ends.items():
        is_held = is_held & (low[:, None] <= values[name]) & (values[name] <= high[:, None])
    shares = is_held.mean(1)
    if shares[best := shares.argmax()] < 0.5:
        return None
    return tuple((name, float(x[0, best]), float(x[1, best])) for name, x in ends.items())


def _binade(size: float) -> float:
    """The power of two at or below it, or 0."""
    return float(size and np.ldexp(0.5, np.frexp(size)[1]))
