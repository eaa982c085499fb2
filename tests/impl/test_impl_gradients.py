"""Clipping, accumulation and loss scaling."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from impl_support import DTYPES, build, frozen, normal, snapshot

from truestep.core.errors import UsageError
from truestep.impl import optim
from truestep.impl.numbers import QUAD, quads

ONE = np.ones(1)


def test_clipping_takes_one_norm_and_adds_nothing_to_it():
    a, b = np.array([3.0]), np.array(4.0, "float32")
    assert optim.clip_grad_norm([a, None, b, np.zeros(0)], 5) == 5
    assert (a, b) == (3, 4)
    assert optim.clip_grad_norm([a, b], 1) == 5
    assert (a[0], b) == (pytest.approx(0.6, rel=3e-16), np.float32(0.8))
    assert optim.clip_grad_norm([None], 1) == optim.clip_grad_norm([np.zeros(2)], 1) == 0


def test_the_norm_does_not_overflow_in_float16():
    grad = np.array([256], "float16")
    assert (optim.clip_grad_norm([grad], 1), grad) == (256, 1)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("ends", ["top", "bottom", "both"])
def test_clipping_at_the_ends_of_the_range(dtype, ends):
    info = ml_dtypes.finfo(dtype)
    top, bottom = 2.0 ** (info.maxexp - 3), float(info.smallest_subnormal)
    before, after = {"top": (top, 1), "bottom": (4 * bottom, bottom), "both": (top, bottom)}[ends]
    grad = np.array([[3 * before, 7], [-4 * before, 7]]).astype(dtype)
    assert optim.clip_grad_norm([grad[:, 0]], 5 * after) == 5 * before
    assert grad.astype(float).tolist() == [[3 * after, 7], [-4 * after, 7]]


def test_a_norm_beyond_a_double_still_clips():
    grad = np.full(4, 2.0**1023)
    assert (optim.clip_grad_norm([grad], 1), *grad) == (math.inf, 0.5, 0.5, 0.5, 0.5)


def test_a_long_gradient_is_summed_whole():
    assert optim.clip_grad_norm([np.ones((300, 300), DTYPES[3]).T], 1e9) == 300


def test_clipping_and_accumulation_in_binary128():
    grad, narrow = quads([Fraction(3)]), np.array([4], DTYPES[3])
    assert optim.clip_grad_norm([grad, narrow], "1/2") == 5
    assert abs(grad[0] - quads([Fraction(3, 10)])[0]) < 1e-34
    assert narrow == np.array(0.4, DTYPES[3])
    accumulator = optim.Accumulator()
    accumulator.add([np.ones(1, QUAD)], 1)
    accumulator.add([None], 2)
    assert accumulator.take() == [quads([Fraction(1, 3)])]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("special", [math.inf, math.nan])
def test_a_norm_that_is_not_finite_changes_nothing(dtype, special):
    grads = [np.array([9, special], dtype), np.array([9], dtype)]
    before = frozen(grads)
    assert optim.clip_grad_norm(grads, 1) == pytest.approx(special, nan_ok=True)
    assert frozen(grads) == before


def test_bad_clipping_changes_nothing():
    grad = np.full(3, 9.0)
    calls = {
        "max_norm must be above 0": ([grad], 0),
        "max_norm must be a finite number": ([grad], math.nan),
        "bare array": (grad, 1),
        "gradient 1 is read-only": ([grad, np.broadcast_to(ONE, 2)], 1),
        "gradient 1 is a NumPy scalar": ([grad, np.float32(1)], 1),
        "gradients 0 and 2 overlap": ([grad, None, grad], 1),
    }
    for message, arguments in calls.items():
        with pytest.raises(UsageError, match=message):
            optim.clip_grad_norm(*arguments)
    assert grad.tolist() == [9] * 3


def test_accumulation_weights_by_count_and_resets():
    accumulator = optim.Accumulator()
    first = np.array(4.0)
    accumulator.add([first, None, None], 1)
    accumulator.add([np.array(0.0), ONE, None], 3)
    assert (accumulator.take(), first) == ([1, 0.75, None], 4)
    accumulator.add([ONE], 3)  # a short last window
    assert accumulator.take() == [1]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_accumulation_neither_stalls_nor_overflows(dtype):
    grad = np.array([1, 2.0 ** (ml_dtypes.finfo(dtype).maxexp - 1)]).astype(dtype)
    accumulator = optim.Accumulator()
    for _ in range(3000):
        accumulator.add([grad], 3)
    assert frozen(accumulator.take()) == frozen([grad])


def test_bad_accumulation_changes_nothing():
    accumulator = optim.Accumulator()
    with pytest.raises(UsageError, match="nothing to take"):
        accumulator.take()
    accumulator.add([ONE, ONE], 1)
    calls = {
        "count must be an integer from 1": ([ONE, ONE], 0),
        "earlier got 2": ([ONE], 1),
        r"gradient 1 is float64 of shape \(2,\)": ([ONE, np.ones(2)], 1),
        "gradient 1 is float32": ([ONE, ONE.astype("float32")], 1),
    }
    for message, arguments in calls.items():
        with pytest.raises(UsageError, match=message):
            accumulator.add(*arguments)
    assert accumulator.take() == [1, 1]


@pytest.mark.parametrize("special", [math.inf, math.nan])
def test_a_skipped_step_touches_no_state(special):
    w, scaler = np.zeros(1), optim.LossScaler(8)
    opt = optim.SGD([w], lr=1, momentum=0.5, dampening=0.5)
    before, grad = snapshot(opt), 4 * ONE
    assert scaler.step(opt, [special * ONE]) is False
    assert (snapshot(opt), scaler.scale) == (before, 4)
    assert scaler.step(opt, [grad]) is True
    assert (w, grad) == (-1, 4)


def test_the_scale_grows_after_good_steps_in_a_row_and_resumes():
    opt, scaler, scales = optim.SGD([np.zeros(1)]), optim.LossScaler(8, 4, 0.25, 2), []
    for grad in [1, math.inf, 1, 1, 1, 1]:
        scaler.step(opt, [grad * ONE])
        saved, scaler = scaler.state_dict(), optim.LossScaler()
        scaler.load_state_dict(saved)
        scales.append(scaler.scale)
    assert scales == [8, 2, 2, 8, 8, 32]


def test_the_scale_reaches_neither_zero_nor_infinity():
    opt = optim.SGD([np.zeros(1)])
    for scale, grad in [(2.0**-126, math.nan), (2.0**127, 1)]:
        scaler = optim.LossScaler(scale, growth_interval=1)
        scaler.step(opt, [grad * ONE])
        assert scaler.scale == scale


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_unscaled_float16_gradients_do_not_underflow(dtype):
    w = np.zeros(40, dtype)
    opt = optim.SGD([w], lr=2**20)
    for _ in range(2):
        assert optim.LossScaler().step(opt, [np.full(80, 2**-14, "float16")[::2]])
        opt.step([np.zeros_like(w)])
    assert w.tolist() == [-(2**-9)] * 40


def test_clipping_between_unscaling_and_stepping():
    w, scaler = np.zeros(1, "float16"), optim.LossScaler(4)
    grads = scaler.unscale([np.array([8], "float16")])
    assert optim.clip_grad_norm(grads, 1) == 2
    assert scaler.step(optim.SGD([w], lr=1), grads)
    assert w == -1


def test_bad_scaling_changes_nothing():
    scaler, opt = optim.LossScaler(growth_interval=1), build("adam", [normal(0, 1)])
    saved = scaler.state_dict()
    calls = {
        "scale must be above 0": lambda: optim.LossScaler(0),
        "growth_factor must be at least 1": lambda: optim.LossScaler(growth_factor=0.5),
        "backoff_factor must be below 1": lambda: optim.LossScaler(backoff_factor=1),
        "growth_interval must be": lambda: optim.LossScaler(growth_interval=0),
        "newer truestep": lambda: scaler.load_state_dict({**saved, "version": 2}),
        "good_steps must": lambda: scaler.load_state_dict({**saved, "scale": 2, "good_steps": -1}),
        "missing the entry 'scale'": lambda: scaler.load_state_dict({"version": 1}),
        "unscaled already": lambda: scaler.unscale(scaler.unscale([ONE])),
        "not LBFGS": lambda: scaler.step(optim.LBFGS([np.ones(1)]), [ONE]),
        "has dtype float64": lambda: scaler.step(opt, [ONE]),
    }
    for message, call in calls.items():
        with pytest.raises(UsageError, match=message):
            call()
    assert scaler.state_dict() == saved
