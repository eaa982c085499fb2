"""The rounded arithmetic against NumPy and ml_dtypes."""

import operator
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from truestep import spec
from truestep.core.errors import UsageError, WorkLimitError
from truestep.core.formats import NAMED_FORMATS, get_format
from truestep.spec.arithmetic.expression import variable
from truestep.spec.arithmetic.primitives import sqrt

SMALL = [each for each in NAMED_FORMATS.values() if each.exponent_bits + each.precision <= 16]


def every_value(form):
    bits = form.exponent_bits + form.precision
    patterns = np.arange(1 << bits).astype(f"u{form.dtype.itemsize}")
    with np.errstate(invalid="ignore"):
        values = patterns.view(form.dtype).astype(np.float64)
    return np.unique(values[np.isfinite(values)])


def assert_same_floats(got, expected):
    got, expected = np.array(got, dtype=np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(got, expected)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(got[numbers]), np.signbit(expected[numbers]))


@pytest.mark.parametrize("form", SMALL, ids=str)
def test_limits_agree_with_ml_dtypes(form):
    info = ml_dtypes.finfo(form.dtype)
    assert form.largest == float(info.max)
    assert form.smallest_normal == float(info.smallest_normal)
    assert form.smallest_subnormal == float(info.smallest_subnormal)


@pytest.mark.parametrize("form", SMALL, ids=str)
def test_every_value_and_midpoint_rounds_as_in_ml_dtypes(form):
    values = every_value(form)
    beyond = 2 * values[-1] - values[-2]
    grid = np.concatenate([[-beyond], values, [beyond]])
    middles = ((grid[1:] + grid[:-1]) / 2).astype(np.float32)
    near = [np.nextafter(middles, np.float32(side)) for side in (-np.inf, np.inf)]
    points = np.concatenate([values.astype(np.float32), middles, *near])
    rounded = spec.Rounded(form)
    with np.errstate(all="ignore"):
        expected = points.astype(form.dtype)
    assert_same_floats([rounded.number(float(each)) for each in points], expected)
    some = (np.arange(points.size) % 7 == 0) & (points != 0)
    assert_same_floats([rounded.number(Fraction(float(x))) for x in points[some]], expected[some])


@pytest.mark.parametrize("name", ["float64", "float32", "float16"])
@pytest.mark.parametrize(
    ("op", "function"),
    [("add", operator.add), ("multiply", operator.mul), ("divide", operator.truediv)],
)
def test_operations_match_the_hardware_on_random_bits(name, op, function):
    dtype = np.dtype(name)
    noise = np.random.default_rng(0).bytes(2 * 4000 * dtype.itemsize)
    a, b = np.frombuffer(noise, dtype).reshape(2, -1)
    with np.errstate(all="ignore"):
        got = spec.forward(op, (a, b), arithmetic=spec.Rounded(name))
        assert_same_floats(got.tolist(), function(a, b))


def test_binary128_keeps_what_float64_loses():
    a = 1 + Fraction(1, 2**100)
    assert spec.forward("multiply", (a, 3), arithmetic=spec.Rounded("binary128")) == 3 * a
    assert spec.forward("multiply", (a, 3), arithmetic=spec.Rounded("float64")) == 3


def test_text_is_rounded_once():
    just_above_a_tie = "1.00390625000000000000000001"
    assert spec.Rounded("bf16").number(just_above_a_tie) == 1 + 2**-7
    assert spec.Rounded("bf16").number(float(just_above_a_tie)) == 1


def test_nearest_narrows_until_decided():
    x = variable("x", ())
    tie = 1 + Fraction(1, 2**24)
    for offset, expected in ((1, 1 + 2**-23), (-1, 1)):
        near = tie**2 + Fraction(offset, 2**900)
        assert spec.Nearest("float32").evaluate([sqrt(x)], {"x": near}) == [expected]
    with pytest.raises(WorkLimitError, match="do not decide"):
        spec.Nearest("float32").evaluate([sqrt(x) * sqrt(x)], {"x": tie})


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ("fp32", "float32"),
        ("BF16", "bfloat16"),
        ("e8m7", "bfloat16"),
        ("e8m10", "tf32"),
        ("e15m112", "binary128"),
        ("e6m9", "e6m9"),
        ("fp4", "float4_e2m1fn"),
        (np.float16, "float16"),
        (np.dtype(ml_dtypes.float8_e4m3fn), "float8_e4m3fn"),
    ],
)
def test_format_names(given, name):
    assert get_format(given).name == name


def test_bad_format_names():
    with pytest.raises(UsageError, match="did you mean 'bfloat16'"):
        get_format("bfloat61")
    with pytest.raises(UsageError, match="out of range"):
        get_format("e99m3")
