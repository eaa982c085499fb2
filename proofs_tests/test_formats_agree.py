"""Every rounding of ours agrees with NumPy and ml_dtypes, in each format of up to 16 bits.

The kernels' 16-bit conversions have the same test in tests/impl/test_impl_conversion.py.
"""

import operator
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from forms import Machine
from small_formats import E4M3, E5M2, every_value, midpoints, up_to, with_one_beyond

from truestep import spec
from truestep.core.formats import BFLOAT16, FLOAT16
from truestep.impl.numbers import from_exact, rounded


def by_spec(values, format):
    return np.array([*map(spec.Rounded(format).number, values.tolist())], np.float64)


def by_library(values, format):
    with np.errstate(all="ignore"):
        return values.astype(format.dtype).astype(np.float64)


def beside(values):
    return np.concatenate([np.nextafter(values, -np.inf), np.nextafter(values, np.inf)])


def ties(format):
    return midpoints(with_one_beyond(format))


def hard_points(format, dtype):
    """Every number and midpoint, with the numbers of `dtype` on either side of a midpoint."""
    middles = ties(format).astype(dtype)
    others = np.array([*every_value(format), -0.0, np.inf, -np.inf], dtype)
    return np.concatenate([others, middles, beside(middles)])


def assert_same(got, expected):
    """With the sign of a zero."""
    np.testing.assert_array_equal(got, expected)
    assert (np.signbit(got) == np.signbit(expected))[~np.isnan(expected)].all()


def check_agrees(ours, format):
    """The libraries convert from each dtype by other code. The points of both round alike."""
    singles, doubles = (hard_points(format, each) for each in (np.float32, np.float64))
    got = ours(doubles, format)
    assert_same(got, by_library(doubles, format))
    assert_same(got, by_library(singles, format))


@pytest.mark.parametrize("format", up_to(16), ids=str)
def test_the_limits_agree(format):
    info = ml_dtypes.finfo(format.dtype)
    assert format.largest == float(info.max)
    assert format.smallest_normal == float(info.smallest_normal)
    assert format.smallest_subnormal == float(info.smallest_subnormal)


def test_one_format_contains_another_if_it_has_all_its_numbers():
    numbers = {each: set(every_value(each)) for each in up_to(16)}
    for wide, narrow in ((a, b) for a in numbers for b in numbers):
        assert wide.contains(narrow) == (numbers[narrow] <= numbers[wide]), (wide, narrow)


@pytest.mark.parametrize("format", up_to(16), ids=str)
@pytest.mark.parametrize("ours", [by_spec, rounded], ids=["spec", "impl"])
def test_every_value_and_midpoint_rounds_alike(ours, format):
    check_agrees(ours, format)


@pytest.mark.parametrize("format", [x for x in up_to(16) if x.specials == "ieee"], ids=str)
def test_the_machine_of_the_other_tests_rounds_alike(format):
    with np.errstate(invalid="ignore"):
        check_agrees(lambda values, format: Machine(format)(values), format)


@pytest.mark.parametrize("format", up_to(8), ids=str)
@pytest.mark.parametrize("ours", [by_spec, from_exact], ids=["spec", "impl"])
def test_rationals_round_alike(ours, format):
    """Off a midpoint by far less than a double can hold."""
    middles, nudge = np.array([*map(Fraction, ties(format))]), Fraction(1, 3 * 2**200)
    points = np.concatenate([middles, middles - nudge, middles + nudge])
    near = ties(format).astype(np.float32)
    assert_same(ours(points, format), by_library(np.concatenate([near, beside(near)]), format))


def ties_away(values, format):
    return rounded(np.where(np.isin(values, ties(format)), values * (1 + 2**-50), values), format)


def by_way_of_float32(values, format):
    return rounded(values.astype(np.float32).astype(np.float64), format)


def flushing(values, format):
    return rounded(values * (abs(values) >= float(format.smallest_normal)), format)


def saturating(values, format):
    return rounded(np.clip(values, -float(format.largest), float(format.largest)), format)


def unsigned_zero(values, format):
    return rounded(values, format) + 0.0


@pytest.mark.parametrize("format", [E4M3, E5M2, FLOAT16, BFLOAT16], ids=str)
@pytest.mark.parametrize(
    "twin", [ties_away, by_way_of_float32, flushing, saturating, unsigned_zero]
)
def test_a_wrong_rounding_is_refuted(twin, format):
    with np.errstate(invalid="ignore"), pytest.raises(AssertionError):
        check_agrees(twin, format)


@pytest.mark.parametrize("format", up_to(16), ids=str)
def test_a_nan_stays_one_even_where_ml_dtypes_makes_it_zero(format):
    """The 4- and 6-bit formats have no pattern for it. A zero would hide that a run went wrong."""
    nan = np.array([np.nan])
    assert np.isnan([by_spec(nan, format), rounded(nan, format)]).all()
    assert_same(abs(by_library(nan, format)), np.zeros(1) if format.specials == "finite" else nan)


@pytest.mark.parametrize("format", [E4M3, E5M2], ids=str)
@pytest.mark.parametrize(
    ("op", "function"),
    [("add", operator.add), ("multiply", operator.mul), ("divide", operator.truediv)],
)
def test_the_specs_operations_agree_on_every_pair(op, function, format):
    stored = np.arange(256, dtype=np.uint8).view(format.dtype)
    got = spec.forward(op, (stored[:, None], stored), arithmetic=spec.Rounded(format))
    with np.errstate(all="ignore"):
        assert_same(got.astype(np.float64), function(stored[:, None], stored).astype(np.float64))
