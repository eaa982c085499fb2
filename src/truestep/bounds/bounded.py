"""The bounded arithmetic: every value that a conforming implementation can give."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from truestep.bounds.interval import Interval, choose, enclosing, upward
from truestep.bounds.rounding import rounding_to
from truestep.bounds.stages import Stages
from truestep.bounds.walk import Walk
from truestep.core.formats import get_format
from truestep.core.profiles import Assumptions, Profile, resolve_profile
from truestep.spec.arithmetic.arrays import Objects, each_element, objects
from truestep.spec.arithmetic.enclosure import UNKNOWN, Enclosure
from truestep.spec.arithmetic.exact import Exact
from truestep.spec.arithmetic.expression import Expression


class Bounded:
    """For `truestep.spec`'s functions: each result is the enclosure of what conforms in `format`.

    It is [-inf, inf] where the element is undecided.
    """

    def __init__(self, format: object, profile: Profile | str | None = None) -> None:
        self._assumptions = resolve_profile(profile, get_format(format))

    def evaluate(self, outputs: Sequence[Expression], inputs: Mapping[str, Any]) -> list[Objects]:
        def enclosure(low: Any, high: Any, is_bounded: bool) -> Enclosure:
            return Enclosure(low, high) if is_bounded else UNKNOWN

        with upward():
            exact = {name: each_element(Exact().number, objects(x)) for name, x in inputs.items()}
            intervals = {name: given(enclosing(x), self._assumptions) for name, x in exact.items()}
            results = bound(outputs, intervals, self._assumptions)
            return [
                each_element(enclosure, each.low, each.high, each.is_bounded) for each in results
            ]


def given(value: Interval, assumptions: Assumptions) -> Interval:
    """An input. One that storage cannot hold, such as wider state, may be rounded to it first."""
    rounding = rounding_to(assumptions.storage, assumptions.flushes(assumptions.storage))
    fits = (value.low == value.high) & rounding.has(value.low)
    return (
        choose(fits, value, rounding.apply(value)) if np.count_nonzero(np.invert(fits)) else value
    )


def bound(
    outputs: Sequence[Expression],
    inputs: Mapping[str, Interval],
    assumptions: Assumptions,
    first_forms: bool = False,
) -> list[Interval]:
    """The interval of each output. An output used by another may be stored before or after."""
    walk = Walk(set(outputs), inputs, Stages(assumptions), first_forms)
    with upward():
        return [walk.value(each).rearranged() for each in outputs]
