"""Whether nodes are numbers of a format, and the numbers of it that are next to them."""

import math
from typing import Any

from truestep.bounds.compiled.nodes import Node, Real, real
from truestep.bounds.overriding import Unsupported, overrides
from truestep.bounds.rounding import Rounding


def _on_grid(numbers: Any, precision: int, smallest_normal: float) -> Real:
    x = real(numbers)
    reach = max(2 * max(-x.floor, x.ceiling), smallest_normal)
    span = (0.0 if x.floor >= 0 else -reach), (0.0 if x.ceiling <= 0 else reach)
    return Real("on_grid", [x], span, (precision, smallest_normal))


@overrides(Rounding.above, Node)
def _above(rounding: Rounding, numbers: Any) -> Real:
    smallest_normal = float(rounding.smallest_normal)
    if rounding.precision > 53 or math.ldexp(smallest_normal, 1 - rounding.precision) == 0:
        raise Unsupported("the format has numbers that no double holds")
    return _on_grid(numbers, rounding.precision, smallest_normal)


@overrides(Rounding.has, Node)
def _has(rounding: Rounding, numbers: Any) -> Any:
    return (rounding.above(numbers) <= numbers) & (abs(numbers) <= rounding.largest)


def is_integer(numbers: Any) -> Any:
    """Up to 2⁵³."""
    return _on_grid(numbers, 53, 2.0**52) <= numbers
