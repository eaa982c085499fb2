"""The bound and the true value of expressions, as nodes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from truestep.bounds import row_rules
from truestep.bounds.bounded import given
from truestep.bounds.compiled import functions
from truestep.bounds.compiled import rows as rows  # for what it overrides
from truestep.bounds.compiled.leaves import (
    arrays_of,
    leaf,
    lifted,
    moved,
    settled,
    settled_interval,
    spread,
)
from truestep.bounds.compiled.nodes import (
    Node,
    Real,
    between,
    condition,
    greater,
    real,
    where,
    with_shape,
)
from truestep.bounds.compiled.programs import Named
from truestep.bounds.compiled.sums import dot, greatest_along, summed
from truestep.bounds.expected import Expected, expect, underflow_of
from truestep.bounds.interval import ZERO, Interval, points
from truestep.bounds.overriding import overrides
from truestep.bounds.stages import Stages
from truestep.bounds.truth import true_value
from truestep.bounds.walk import Walk, quantized
from truestep.core.formats import get_format
from truestep.core.profiles import Assumptions
from truestep.spec.arithmetic.arrays import taken
from truestep.spec.arithmetic.expression import PRIMITIVES, Expression, ordered
from truestep.spec.arithmetic.primitives import FUNCTIONS
from truestep.spec.arithmetic.table import ANNOTATIONS


class FusedWalk(Walk):
    """It only records, so that all of an elementwise rule becomes one loop."""

    @staticmethod
    def _moved(node: Expression, arguments: Sequence[Interval]) -> Interval | None:
        if node.primitive == "broadcast":
            return lifted(arguments[0], node.shape)
        if node.primitive == "take":
            sources = [lifted(x, y.shape) for x, y in zip(arguments, node.arguments, strict=True)]
            parts = ([getattr(x, name) for x in sources] for name in ("low", "high", "is_bounded"))
            return Interval(*(_taken(each, node.attribute) for each in parts))
        return Walk._moved(node, [lifted(each) for each in arguments])


class ArrayWalk(FusedWalk):
    """It works out each node in turn, which keeps the loops short and their code reusable."""

    def _kept(self, node: Expression, value: Interval) -> Interval:
        return settled_interval(value, node.shape)


def _taken(sources: Sequence[Node], positions: Any) -> Any:
    done, positions = settled(*sources), np.asarray(positions)
    count = max(len(arrays_of(each)) for each in done)
    nothing = (0.0,) * 4 if isinstance(done[0], Real) else (True, False)
    parts = zip(*(spread(each, count if count > 1 else None) for each in done), strict=True)
    pairs = zip(parts, nothing, strict=False)
    return leaf([taken(each, np.array(zero), positions) for each, zero in pairs], positions.shape)


def entering(values: Real, interval: Interval, assumptions: Assumptions) -> Interval:
    """The `interval` of `raw` values, as an input of a bound."""
    is_held = assumptions.storage.contains(get_format(values.data[0].dtype))
    return interval if is_held else given(interval, assumptions)


@overrides(expect, Node)
def _expect(
    outputs: Mapping[str, Expression],
    inputs: Mapping[str, Real],
    assumptions: Assumptions,
    first_forms: bool = False,
) -> dict[str, Expected]:
    """The inputs are `raw`."""
    is_fused = any(isinstance(each.data[0], Named) for each in inputs.values())
    exact = {
        name: points(x) if is_fused else settled_interval(points(x)) for name, x in inputs.items()
    }
    entered = {name: entering(x, exact[name], assumptions) for name, x in inputs.items()}
    kind = FusedWalk if is_fused else ArrayWalk
    walk = kind(set(outputs.values()), entered, Stages(assumptions), first_forms)
    known = {name: _provided(x.is_bounded, x.low) for name, x in exact.items()}
    truths = true_values(list(outputs.values()), known)
    underflow = underflow_of(assumptions)
    return {
        name: Expected(Interval(true, true), lifted(walk.value(node), node.shape), underflow)
        for (name, node), true in zip(outputs.items(), truths, strict=True)
    }


def _provided(is_defined: Any, value: Any) -> Real:
    """An undefined true value may be anything, and so is not seen to change."""
    return real(where(is_defined, value, np.nan))


def true_values(outputs: Sequence[Expression], inputs: Mapping[str, Real]) -> list[Real]:
    def needed(node: Expression) -> Sequence[Expression]:
        return () if node.is_coefficient else node.arguments[: PRIMITIVES[node.primitive].reads]

    values: dict[Expression, Real] = {}
    for node in ordered(outputs, needed):
        if node.is_coefficient:
            ends = true_value(node)
            values[node] = between(ends.low, ends.high) if ends.is_bounded else real(np.nan)
        elif node.primitive == "variable":
            values[node] = inputs[node.attribute]
        else:
            found = _true(node, *(values[each] for each in needed(node)))
            values[node] = with_shape(real(found), node.shape)
    return [values[each] for each in outputs]


def _true(node: Expression, x: Real, *others: Real) -> Any:
    match node.primitive:
        case name if name in (*ANNOTATIONS, "broadcast"):
            return x
        case "negate":
            return -x
        case "add":
            return x + others[0]
        case "multiply":
            return x * others[0]
        case "divide":
            return x / others[0]
        case "interpolate":
            return x + others[2] * (others[0] - x)
        case "maximum":
            return greater(x, others[0])
        case "by_sign":
            return where(x < 0, others[0], where(x > 0, others[2], others[1]))
        case "quantized":
            codes = quantized(node.attribute, Interval(x, x))
            return between(codes.low, codes.high)
        case "sqrt":
            return _provided(x >= 0, functions.value_of("sqrt", x))
        case name if name in (*FUNCTIONS, "shifted_exp"):
            return functions.value_of(name.removeprefix("shifted_"), x)
        case "power" | "integer_power":
            exponent = others[0] if others else real(node.attribute)
            power = functions.range_of("power", Interval(x, x), Interval(exponent, exponent))
            return _provided(power.is_bounded, power.high)
        case "take":
            return _taken([x, *others], node.attribute)
        case "shares":
            ends = row_rules.shares(Interval(x, x, condition(True, x.shape)), node.attribute[0])
            return between(ends.low, ends.high)
    return _reduced(node, x, *others)


def _reduced(node: Expression, x: Real, *others: Real) -> Any:
    if node.primitive == "total":
        x = summed(x, node.attribute)
    elif node.primitive == "greatest":
        x = greatest_along(x, node.attribute)
    elif node.primitive == "dot":
        x = dot(x, others[0], node.attribute)
    elif node.primitive != "reshape":
        raise AssertionError(f"no true value for {node.primitive}")
    return sum(others[1:], ZERO) + moved(x, lambda array: array.reshape(node.shape))
