"""Bounds for a 16-bit parameter that is stored with Kahan's compensation, or stochastically."""

import math
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from truestep.bounds.error_rules import extra_roundings
from truestep.bounds.expected import Expected, expect
from truestep.bounds.interval import ZERO, Interval, points, upward
from truestep.bounds.stages import Stages
from truestep.core.profiles import Assumptions, at_least
from truestep.judge.arrays import Array, floats
from truestep.judge.failure import Failure
from truestep.spec.arithmetic.expression import Expression, variable
from truestep.spec.optim.compensation import COMPENSATION, change, compensated
from truestep.spec.optim.rule import Rule

# The input that holds the target's own new parameter, which its compensation must make up.
NEW_PARAM = "new_param"
# Of one mean, or of one tensor in an audit. No row tests a thousand means, so its rate of false
# alarms is below 10⁻⁹.
FALSE_ALARM_RATE = 1e-12
LEAST_FOR_BIAS = 2**15

Traced = Mapping[str, Expression]


def rule_under(rule: Rule, assumptions: Assumptions) -> Rule:
    is_kahan = assumptions.parameter_rounding == "kahan"
    return compensated(rule) if is_kahan and COMPENSATION not in rule.buffers else rule


def expect_stored(
    traced: Traced, inputs: Mapping[str, Any], assumed: Assumptions
) -> dict[str, Expected]:
    expected, step = expect_unstored(traced, inputs, assumed)
    stages = Stages(assumed)
    with upward():
        if assumed.rounding == "kahan":
            return expected | _compensated(expected["param"], step, inputs, stages)
        neighbours = stages.rounding(assumed.storage).neighbours
        return {
            name: Expected(x.true, neighbours(x.allowed), x.underflow)
            for name, x in expected.items()
        }


def expect_unstored(
    traced: Traced, inputs: Mapping[str, Any], assumed: Assumptions
) -> tuple[dict[str, Expected], Interval]:
    """The outputs, with the parameter as it is before its store, and the step's change.

    The change has the profile's errors. The parameter's own terms have those of float32.
    """
    new = traced["param"]
    param = variable("param", new.shape)
    buffers = {name: each for name, each in traced.items() if name not in ("param", COMPENSATION)}
    expected = expect({**buffers, "": change(new, param), "old": param}, inputs, assumed)
    step, old = expected.pop("").allowed, expected.pop("old").allowed
    wide = at_least(assumed.storage)
    widened = replace(assumed, storage=wide, compute=at_least(assumed.compute), rounding="nearest")
    own = expect({"param": new}, inputs, widened)["param"]
    with upward():
        unstored = old + step + (own.allowed - own.true)
    return {**expected, "param": Expected(own.true, unstored, own.underflow)}, step


def _compensated(
    unstored: Expected, step: Interval, inputs: Mapping[str, Any], stages: Stages
) -> dict[str, Expected]:
    """s = c + Δ, p′ = p + s and c′ = s − (p′ − p), with each of the four rounded to storage."""
    rounding = stages.rounding(stages.assumed.storage)
    nothing = Interval(ZERO, ZERO)
    old = (
        _as_expected(inputs[COMPENSATION]) if COMPENSATION in inputs else Expected(nothing, nothing)
    )
    owed = rounding.read(old.allowed)
    whole = Expected(
        unstored.true + old.true, unstored.allowed + owed + _error(owed + step, stages)
    )
    result = {"param": Expected(whole.true, rounding.apply(whole.allowed))}
    if NEW_PARAM in inputs:
        new, before = points(inputs[NEW_PARAM]), _as_expected(inputs["param"]).allowed
        left = whole.allowed - rounding.read(new) + _error(new - before, stages)
        result[COMPENSATION] = Expected(whole.true - new, rounding.apply(left))
    # The compensation is the parameter's low bits, so it has no resolution of its own.
    sizes = {"param": unstored.underflow, COMPENSATION: sys.float_info.max}
    return {
        name: Expected(x.true.rearranged(), x.allowed.rearranged(), sizes[name])
        for name, x in result.items()
    }


def _error(value: Interval, stages: Stages) -> Interval:
    """What rounding `value` to storage can add to it."""
    rounding, size = stages.rounding(stages.assumed.storage), value.magnitude()
    most = extra_roundings(Interval(size, size), [(rounding, 1)]).high - size
    return Interval(ZERO - most, most, value.is_bounded & (size + most <= rounding.largest))


def _as_expected(value: Any) -> Expected:
    return value if isinstance(value, Expected) else Expected(points(value), points(value))


def judge_bias(traced: Traced, inputs: Mapping[str, Any], got: Array, assumed: Assumptions) -> None:
    """`got` repeats the step of `inputs` many times, and each mean must be near its true value.

    By Hoeffding's inequality, the mean of n independent draws from a span w is within
    w·√(ln(2/α)/2n) of their expectation, but for a chance of α.
    """
    unstored = expect_unstored(traced, inputs, assumed)[0]["param"]
    period = len(inputs["param"])
    draws = floats(got).ravel()[: got.size // period * period].reshape(-1, period)
    share = math.sqrt(math.log(2 / FALSE_ALARM_RATE) / (2 * len(draws)))
    with upward():
        span = Stages(assumed).rounding(assumed.storage).neighbours(unstored.allowed)
        allowed = unstored.allowed.widened((span.high - span.low) * share)
        means = np.array([math.fsum(each) for each in draws.T]) / len(draws)
        outside = np.flatnonzero(span.is_bounded & ((means < allowed.low) | (means > allowed.high)))
    for at in outside:
        ends = f"[{allowed.low[at]:.7g}, {allowed.high[at]:.7g}]"
        mean = f"{len(draws):,} equal steps give a mean of {means[at]:.7g}"
        raise Failure("bias", f"the rounding is biased: {mean}, not in {ends}")
