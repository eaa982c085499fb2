"""The kernels' 16-bit conversions, against NumPy's and ml_dtypes'."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from impl_support import DTYPES, GENERIC_CPU

from truestep.impl import optim

HALVES = DTYPES[2:]


def every_value(dtype):
    return np.arange(2**16, dtype="uint16").view(dtype)


def rounding_cases():
    """Every 16-bit number and every tie between two, with the float32 numbers on either side."""
    bits = np.arange(2**20, dtype="uint32") << 12
    return np.concatenate([bits - 1, bits, bits + 1]).view("float32")


def assert_same_bits(got, expected):
    with np.errstate(invalid="ignore"):
        nan = np.isnan(expected)
        assert np.array_equal(np.isnan(got), nan)
    assert got[~nan].tobytes() == expected[~nan].tobytes()


def check_widening(dtype):
    # The first step copies the gradient into the momentum buffer.
    values = every_value(dtype)
    opt = optim.SGD([np.zeros_like(values)], momentum=0.5, state_dtype="float32")
    opt.step([values])
    with np.errstate(invalid="ignore"):
        expected = values.astype("float32")
    assert_same_bits(opt.state_dict()["state"][0]["momentum_buffer"], expected)


def check_narrowing(dtype, reference=np.ndarray.astype):
    # With p = g = -0 and a rate and momentum of 1, the new parameter is minus the buffer, rounded.
    values = rounding_cases()
    param = np.full(values.shape, -0.0, dtype)
    opt = optim.SGD([param], lr=1.0, momentum=1.0)
    saved = opt.state_dict()
    saved["state"][0]["momentum_buffer"] = -values
    opt.load_state_dict(saved)
    opt.step([param.copy()])
    with np.errstate(all="ignore"):
        assert_same_bits(param, reference(values, dtype))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_widening_is_exact(dtype):
    check_widening(dtype)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_narrowing_rounds_to_nearest_even(dtype):
    check_narrowing(dtype)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_the_cases_tell_ties_to_even_from_ties_away(dtype):
    def ties_away(values, dtype):
        bits = values.view("uint32")
        return (bits | np.isfinite(values)).view("float32").astype(dtype)

    with pytest.raises(AssertionError):
        check_narrowing(dtype, ties_away)


def test_conversions_on_a_cpu_without_extensions():
    script = (
        "from test_impl_conversion import *\n"
        "for dtype in HALVES: check_widening(dtype); check_narrowing(dtype)\n"
        "print('checked')"
    )
    result = subprocess.run(
        [sys.executable, "-c", GENERIC_CPU + script],
        cwd=Path(__file__).parent,
        capture_output=True,
        text=True,
    )
    assert result.stdout.strip() == "checked", result.stderr
