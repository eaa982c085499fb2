"""The library functions for nodes, and the numbers of a format that are next to a node.

For float32 and narrower the functions are the C library's, which is trusted to 32 ulps of a double.
For float64 results each value comes from MPFR.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product
from typing import Any

import gmpy2
import numpy as np

from truestep.bounds.compiled.leaves import above, arrays_of, from_ends, lifted, settled
from truestep.bounds.compiled.nodes import (
    Node,
    Real,
    greater,
    lesser,
    real,
    square_root,
    unknown,
)
from truestep.bounds.compiled.programs import is_paired
from truestep.bounds.compiled.upper import pair_above
from truestep.bounds.interval import ONE, ZERO, Interval, choose, image, wave
from truestep.bounds.overriding import Unsupported, overrides
from truestep.bounds.rounding import Rounding


def _on_grid(numbers: Any, precision: int, smallest_normal: float) -> Real:
    x = real(numbers)
    reach = 2 * max(-x.floor, x.ceiling, smallest_normal)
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


TRUSTED = 2.0**-47
_UNDERFLOW = 2.0**-1040
_IN_DOUBLES: dict[str, Any] = {
    "exp": np.exp,
    "log": np.log,
    "log1p": np.log1p,
    "tanh": np.tanh,
    "erf": np.frompyfunc(math.erf, 1, 1),
    "erfc": np.frompyfunc(math.erfc, 1, 1),
    "sin": np.sin,
    "cos": np.cos,
    "power": np.power,
}
_WAVES = ("sin", "cos")
_MOST_MULTIPLIED = 16
_POLES = {"log": 0, "log1p": -1}  # each is defined only above this
_NEVER_NEGATIVE = ("exp", "erfc", "power")
_PAIR = gmpy2.context(precision=2200)  # which holds any sum of two doubles
_DIRECTED = {
    1: gmpy2.context(precision=110, round=gmpy2.RoundUp),
    -1: gmpy2.context(precision=110, round=gmpy2.RoundDown),
}

End = Sequence[Any]  # a head, and perhaps a tail


def value_of(name: str, *arguments: Any) -> Any:
    """For a wave, or a function that is monotone in each argument. No base may be negative."""
    if name == "sqrt":
        return square_root(*arguments)
    if name not in _IN_DOUBLES:
        raise Unsupported(f"{name} of a tensor")
    nodes = settled(*map(real, arguments))
    if name in _WAVES:
        return _wave_at(name, *nodes)
    corners = list(product(*map(_ends, nodes)))
    if name == "power":
        ends = [_greatest([_bound(name, each, sign) for each in corners]) for sign in (1, -1)]
    else:
        top, bottom = (corners[-1], corners[0]) if name == "erfc" else (corners[0], corners[-1])
        ends = [_bound(name, top, 1), _bound(name, bottom, -1)]
    shape = np.broadcast_shapes(*(each.shape for each in nodes))
    return from_ends(ends, shape, 0.0 if name in _NEVER_NEGATIVE else -math.inf, math.inf)


def _wave_at(name: str, node: Real) -> Any:
    """From its value at the upper end: no slope is steeper than 1."""
    up, down, up_tail, down_tail = arrays_of(node, 4)
    width = above(above(up, down), above(up_tail, down_tail))
    ends = (_bound(name, [(up, up_tail)], sign) for sign in (1, -1))
    return from_ends([(head, above(tail, width)) for head, tail in ends], node.shape, -1.0, 1.0)


def _ends(node: Real) -> list[End]:
    """The upper one, and the lower one if it differs. Neither passes the node's known range."""
    parts = arrays_of(node)
    if len(parts) == 1:
        return [parts]
    low = [-each for each in parts[1::2]]
    is_short = above(*low) <= node.floor
    return [
        parts[::2],
        [np.where(is_short, x, y) for x, y in zip((node.floor, 0), low, strict=False)],
    ]


def _bound(name: str, arguments: Sequence[End], sign: int) -> tuple[Any, Any]:
    """The head and the tail of a number that is at least sign·f(arguments)."""
    if is_paired():
        wide = [_exactly(each) for each in arguments]
        function = getattr(_DIRECTED[sign], "pow" if name == "power" else name)
        signed = np.frompyfunc(lambda *x: pair_above(_PAIR.mul(sign, function(*x))), len(wide), 2)
        head, tail = signed(*wide)
        return np.asarray(head, float), np.asarray(tail, float)
    first, *others = (each[0] for each in arguments)
    value = np.asarray(_IN_DOUBLES[name](first, *others), float)
    value = sign * np.minimum(value, np.finfo(float).max if sign < 0 else math.inf)
    may_underflow = (np.abs(value) < 2.0**-1000) & (first != 0) & (name != "log")
    return value, np.abs(value) * TRUSTED + may_underflow * _UNDERFLOW


def _exactly(end: End) -> Any:
    return np.frompyfunc(_PAIR.add, 2, 1)(end[0], end[1] if len(end) > 1 else 0)


def _greatest(bounds: Sequence[tuple[Any, Any]]) -> tuple[Any, Any]:
    head = reduce(np.maximum, (each for each, _ in bounds))
    return head, reduce(np.maximum, (above(above(own, -head), tail) for own, tail in bounds))


@overrides(image, Node)
def _image(function: Callable[..., Any], *arguments: Interval) -> Interval:
    return range_of(function.__name__, *arguments)


def range_of(name: str, *arguments: Interval) -> Interval:
    """As the function of that name in `Outward`."""
    x = lifted(arguments[0])
    if name == "power":
        exponent = lifted(arguments[1])
        result = _by_arithmetic(x, exponent) or _power(x, exponent)
    elif name in _WAVES:
        result = wave(name, x, lambda own, end: Interval(*[value_of(own, end)] * 2))
    else:
        low = value_of(name, x.low)
        high = low if x.is_point else value_of(name, x.high)
        result = (
            Interval(high, low, x.is_bounded)
            if name == "erfc"
            else Interval(low, high, x.is_bounded)
        )
    if name == "sqrt":
        return result.undecided_unless(x.low >= 0)
    # Past a double's range, it is left open whether MPFR's would hold it.
    is_finite = (real(result.magnitude()) <= np.finfo(float).max) | unknown()
    return result.undecided_unless(
        is_finite & (x.low > _POLES[name]) if name in _POLES else is_finite
    )


def _by_arithmetic(base: Interval, exponent: Interval) -> Interval | None:
    """The usual powers need no library, and so can be a part of one loop."""
    degree = exponent.low.floor
    if degree != exponent.high.ceiling or not exponent.is_bounded.floor:
        return None
    if degree == -0.5:
        ends = (1 / square_root(each) for each in (base.high, base.low))
        return Interval(*ends).undecided_unless(base.is_bounded & (base.low > 0))
    if degree not in range(1, _MOST_MULTIPLIED):
        return None
    low, high = (base.low, base.high) if degree % 2 else (base.least(), base.magnitude())
    low, high = (x * math.prod([abs(x)] * int(degree - 1)) for x in (low, high))
    return Interval(low, high, base.is_bounded)


def _power(base: Interval, exponent: Interval) -> Interval:
    """A negative base needs one integer exponent, and a base that may be 0 no negative one."""

    def corners(*bases: Any) -> Interval:
        ends = {each.serial: each for each in (exponent.low, exponent.high)}.values()
        powers = [value_of("power", x, y) for x in bases for y in ends]
        return Interval(reduce(lesser, powers), reduce(greater, powers))

    least = real(base.least())
    result = corners(*([least] if base.is_point else [least, base.magnitude()]))
    is_whole = (exponent.low == exponent.high) & is_integer(exponent.low)
    is_odd = (base.low < 0) & ~is_integer(exponent.low * (ONE / 2))
    if settled(is_odd & is_whole)[0].ceiling:
        across = Interval(-corners(abs(base.low)).high, corners(greater(base.high, ZERO)).high)
        result = choose(is_odd, choose(base.high < 0, -result, across), result)
    is_defined = ((base.low >= 0) | is_whole) & ((least > 0) | (exponent.low >= 0))
    return Interval(result.low, result.high, base.is_bounded & exponent.is_bounded & is_defined)
