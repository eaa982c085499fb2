"""Floating-point values at which a rule once claimed more than its lemma could show."""

import numpy as np
import pytest

import truestep
from truestep.bounds.bounded import bound
from truestep.bounds.interval import points
from truestep.core.formats import get_format
from truestep.core.profiles import resolve_profile
from truestep.spec.arithmetic.expression import variable


def tie_verdict(count, share):
    x, cotangent = np.zeros(count, np.float16), np.array(1153, np.float16)
    return truestep.check_vjp("max", (x,), cotangent, (np.full(count, share),)).verdict


def test_a_tie_may_be_split_by_a_subnormal_reciprocal():
    count = 65_424
    share = np.float16(1153) * (1 / np.float16(count))
    assert abs(float(share) * count / 1153 - 1) > 5 * 2.0**-11  # more than four roundings
    assert tie_verdict(count, share) == "pass"
    assert tie_verdict(count, share * np.float16(1.02)) == "fail"


def test_a_tie_whose_count_overflows_fails():
    assert tie_verdict(70_000, np.float16(1153) / np.float16(np.inf)) == "fail"
    assert tie_verdict(70_000, np.float16(1153 / 70_000)) == "pass"


@pytest.mark.parametrize(("z", "is_decided"), [(0.01, False), (0.1, True)])
def test_a_quotient_that_divides_may_overflow(z, is_decided):
    numbers = dict(zip("xyz", np.float16([[100], [1000], [z]]), strict=True))
    x, y, z = (variable(name, (1,)) for name in numbers)
    inputs = {name: points(each.astype(float)) for name, each in numbers.items()}
    (allowed,) = bound([x / (y / z)], inputs, resolve_profile(None, get_format("float16")))
    with np.errstate(over="ignore"):
        got = float((numbers["x"] / (numbers["y"] / numbers["z"]))[0])
    assert allowed.is_bounded[0] == is_decided
    assert not is_decided or allowed.low[0] <= got <= allowed.high[0]
