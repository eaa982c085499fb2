"""The tail of the normal distribution, to the relative accuracy of any dtype. NumPy has no erf.

For a ≥ 0, Φ(−a) = exp(−a²/2)·f/(a + 1), where f stays between 0.39 and 0.53. As a function of
t = (a − PIVOT)/(a + PIVOT), f is smooth on [−1, 1], so one polynomial serves the whole range.
"""

from collections.abc import Sequence
from functools import cache, reduce
from typing import Any

import gmpy2
import numpy as np

from truestep.core.options import rational
from truestep.impl.numbers import Array, DType, scalar

PIVOT = 4
_WORKING_BITS = 256
_TERMS = {4: 11, 8: 26, 16: 66}  # by the dtype's size: enough for an error below its roundoff

with gmpy2.context(precision=_WORKING_BITS):
    PEAK = rational(gmpy2.rec_sqrt(2 * gmpy2.const_pi()), "the density at 0")


def _smooth_factor(t: Any) -> Any:
    a = PIVOT * (1 + t) / (1 - t)
    return (a + 1) * gmpy2.exp(a * a / 2) * gmpy2.erfc(a / gmpy2.sqrt(2)) / 2


@cache
def coefficients(dtype: DType) -> tuple[Any, ...]:
    """Of the polynomial that meets f at Chebyshev's nodes, the highest power's first."""
    count = _TERMS[dtype.itemsize]
    with gmpy2.context(precision=_WORKING_BITS):
        nodes = [gmpy2.cos(gmpy2.const_pi() * (at + 0.5) / count) for at in range(count)]
        table = [_smooth_factor(each) for each in nodes]
        for order in range(1, count):  # Newton's divided differences
            for at in reversed(range(order, count)):
                table[at] = (table[at] - table[at - 1]) / (nodes[at] - nodes[at - order])
        powers: list[Any] = []
        for node, difference in zip(reversed(nodes), reversed(table), strict=True):
            shifted = zip([*powers, difference], [0, *powers], strict=True)
            powers = [own - node * higher for own, higher in shifted]
    return tuple(scalar(rational(each, "a coefficient"), dtype) for each in powers)


def bell(a: Array) -> Any:
    """exp(−a²/2), for a ≥ 0. Rounding a² would cost a²/2 roundoffs, so a is split first."""
    head = np.floor(a * 256) / 256
    rest = (head - a) * (head + a) / 2
    if a.dtype != np.float32:
        return np.exp(head * head / -2) * np.exp(rest)
    # Wherever the result is not 0, `rest` is within 0.06, and a few terms give its exponential.
    return np.exp(head * head / -2) * _polynomial(rest, (1 / 24, 1 / 6, 1 / 2, 1, 1))


def tail_over_bell(a: Array) -> Any:
    """Φ(−a)/exp(−a²/2), for finite a ≥ 0."""
    t = (a - PIVOT) / (a + PIVOT)
    return _polynomial(t, coefficients(a.dtype)) / (a + 1)


def _polynomial(x: Any, terms: Sequence[Any]) -> Any:
    """The highest power's coefficient comes first. A kernel's vector fuses each product and sum."""
    if hasattr(x, "polynomial"):
        return x.polynomial(terms)
    return reduce(lambda value, term: value * x + term, terms)
