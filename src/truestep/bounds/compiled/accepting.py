"""A quick test of a step's results, whose program serves step after step.

Steps differ in their coefficients. The program takes those as parameters, and is built again only
when one leaves the range that it was built for.
"""

import math
from collections.abc import Collection, Mapping
from functools import reduce
from typing import Any, NamedTuple

from truestep.bounds.compiled.boxes import Box
from truestep.bounds.compiled.leaves import restricted, within
from truestep.bounds.compiled.nodes import Real, Test, both, condition, parameter
from truestep.bounds.compiled.outcomes import is_inside
from truestep.bounds.compiled.programs import Program, is_paired
from truestep.bounds.compiled.walks import FusedWalk, entering
from truestep.bounds.expansion import structure_of
from truestep.bounds.interval import Interval
from truestep.bounds.stages import Stages
from truestep.bounds.walk import coefficient_bound
from truestep.core.formats import Format
from truestep.core.lru_cache import LruCache
from truestep.core.profiles import Assumptions
from truestep.spec.arithmetic.expression import Expression

_BINADES = 4  # in one range of a parameter


class _Use(NamedTuple):
    """A coefficient by its position, and the stages that cast it where it meets a tensor."""

    position: int
    cast_by: Stages | None
    is_exponent: bool = False  # whose value picks the code of its power


# For each structure, the coefficients that it uses; and with their ranges too, its program.
_uses: LruCache[list[_Use]] = LruCache(256)
_programs: LruCache[Program] = LruCache(256)


def fast_accept(
    traced: Mapping[str, Expression],
    inputs: Mapping[str, Real],
    outputs: Mapping[str, Real],
    assumptions: Assumptions,
    never_negative: Collection[str],
    box: Box | None = None,
) -> Program:
    """A program whose one flag is set only where every output surely passes. The leaves are named.

    It takes the bound of the most accurate forms with no underflow, which lies within the whole
    bound. And it takes only inputs so moderate that the whole bound is mostly known to exist. A
    format of short range has no such inputs, and underflows often, so it gets the whole bound,
    unless the program is only for a `box` in which that is known to exist.
    """
    structure, positions = structure_of(list(traced.values()))
    nodes, values = list(positions), dict[_Use, Interval]()

    def value(use: _Use) -> Interval:
        if use not in values:
            values[use] = coefficient_bound(nodes[use.position], assumptions)
            if use.cast_by:
                formats = assumptions.coefficient, assumptions.compute
                values[use] = use.cast_by.convert(values[use], *formats)
        return values[use]

    class Walk(FusedWalk):
        def value(self, node: Expression) -> Interval:
            return as_parameters(node, None) if node.is_coefficient else super().value(node)

        def _operand(self, operand: Expression, user: Expression) -> Interval:
            if not operand.is_coefficient:
                return self.value(operand)
            return as_parameters(operand, self._stages, user.primitive == "power")

    def as_parameters(
        node: Expression, cast_by: Stages | None, is_exponent: bool = False
    ) -> Interval:
        use = _Use(positions[node], cast_by, is_exponent)
        if len(spans := _ranges(use, value(use))) > 2:
            return value(use)
        ends = [parameter((use, at), span) for at, span in enumerate(spans)]
        return Interval(ends[0], ends[-1])

    def test() -> Test:
        return _test(Walk, traced, inputs, outputs, assumptions, never_negative, box)

    def every_use() -> list[_Use]:
        test()
        return list(values)

    leaves = (tuple((name, x.data) for name, x in each.items()) for each in (inputs, outputs))
    key = (structure, *traced, *leaves, assumptions, frozenset(never_negative), is_paired(), box)
    ranges = tuple(_ranges(each, value(each)) for each in _uses.get(key, every_use))
    program = _programs.get((key, ranges), lambda: Program([test()], brief=True))
    return program.given(
        {
            (use, at): _number(end)
            for use, x in values.items()
            for at, end in enumerate((x.low, x.high))
        }
    )


def has_short_range(assumptions: Assumptions) -> bool:
    return _narrowest(assumptions).max_exponent < 64


def _narrowest(assumptions: Assumptions) -> Format:
    return min(assumptions.storage, assumptions.compute, key=lambda each: each.max_exponent)


def _ranges(use: _Use, value: Interval) -> tuple[Any, ...]:
    """One range for each distinct end. What has no range stays a constant, and is told in full."""
    ends = dict.fromkeys(map(_number, (value.low, value.high)))
    is_moderate = value.is_bounded and all(2.0**-200 < abs(each) < 2.0**200 for each in ends)
    if is_moderate and not use.is_exponent:
        return tuple(map(_range, ends))
    return _number(value.low), _number(value.high), bool(value.is_bounded)


def _number(end: Any) -> Any:
    return end[()] if hasattr(end, "shape") else end


def _range(number: Any) -> tuple[float, float]:
    """It tells on which side of 0 and of 1 the number lies, on which much is settled in advance."""
    size = abs(number)
    is_near_one = 2.0**-_BINADES <= size <= 1 - 2.0**-50
    step = math.floor(math.log2(1 - size if is_near_one else size) / _BINADES) * _BINADES
    # One binade to spare, since the logarithm is rounded.
    low, high = 2.0 ** (step - 1), 2.0 ** (step + _BINADES + 1)
    if is_near_one and step < -2 * _BINADES:  # a bias correction, which passes through them all
        low, high = 1 - 2.0 ** (1 - 2 * _BINADES), 1 - 2.0**-51
    elif is_near_one:
        low, high = max(1 - high, 2.0**-_BINADES), 1 - low
    else:
        low, high = max(low, 1.0) if size >= 1 else low, min(high, 1.0) if size <= 1 else high
    return (low, high) if number > 0 else (-high, -low)


def _test(
    walk: type[FusedWalk],
    traced: Mapping[str, Expression],
    inputs: Mapping[str, Real],
    outputs: Mapping[str, Real],
    assumptions: Assumptions,
    never_negative: Collection[str],
    box: Box | None,
) -> Test:
    narrowest, is_short = _narrowest(assumptions), has_short_range(assumptions)
    most = float(narrowest.largest) if is_short else 2.0 ** min(narrowest.max_exponent // 4, 100)
    intervals = {
        name: entering(x, restricted(x, 0 if name in never_negative else -most, most), assumptions)
        for name, x in inputs.items()
    }
    stored = set(traced.values())
    whole = walk(stored, intervals, Stages(assumptions))
    quick = Stages(assumptions, underflows=False)
    inner = whole if is_short and not box else walk(stored, intervals, quick, first_forms=True)
    tests = [each.is_bounded for each in intervals.values()]
    for name, got in outputs.items():
        tests += [] if box else [whole.value(traced[name]).is_bounded]
        tests.append(is_inside(got, inner.value(traced[name])))
    tests += [within(inputs[name], low, high) for name, low, high in box or ()]
    return condition(reduce(both, tests))
