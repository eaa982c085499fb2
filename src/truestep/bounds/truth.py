"""The true values of expressions, from the exact arithmetic, as intervals."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from truestep.bounds.interval import PRECISION, Interval, enclosing, once_each, upward
from truestep.spec.arithmetic.exact import Exact
from truestep.spec.arithmetic.expression import Expression

_TRUTH = Exact(PRECISION, rational_bits=4 * PRECISION)


def exact_truth(nodes: Sequence[Expression], values: Mapping[str, Any]) -> list[Interval]:
    results = _TRUTH.evaluate(nodes, values)
    with upward():
        return [once_each(lambda x: enclosing(x.low), [Interval(x, x)]) for x in results]


@lru_cache(maxsize=1 << 12)
def true_value(coefficient: Expression) -> Interval:
    return exact_truth([coefficient], {})[0]
