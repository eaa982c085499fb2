"""Kahan-compensated and stochastic rounding of 16-bit parameters."""

import ml_dtypes
import numpy as np
import pytest
from impl_support import BFLOAT16, DTYPES, FIRST_ORDER, build, frozen, normal, snapshot, step

from truestep.core.errors import UsageError
from truestep.impl import optim
from truestep.impl.cpu import threads
from truestep.impl.cpu.batch import THREADING_THRESHOLD

HALVES = DTYPES[2:]
MODES = ["kahan", "stochastic"]


def neighbours(values, dtype):
    near = values.astype(dtype)
    other = np.nextafter(near, np.where(near < values, np.inf, -np.inf).astype(dtype))
    return near, np.where(near == values, near, other)


def randomly_rounded(values, dtype, seed=0):
    # With p = g = -0 and a rate and momentum of 1, the result is minus the buffer.
    param = np.full(values.shape, -0.0, dtype)
    opt = optim.SGD([param], lr=1.0, momentum=1.0, rounding="stochastic", seed=seed)
    saved = opt.state_dict()
    saved["state"][0]["momentum_buffer"] = -values
    opt.load_state_dict(saved)
    opt.step([param.copy()])
    return param


@pytest.mark.parametrize("rule", FIRST_ORDER)
@pytest.mark.parametrize("mode", MODES)
def test_only_the_parameters_store_differs_from_a_float32_step(rule, mode):
    start, grad = normal(0, (2, 35), BFLOAT16), normal(1, (2, 35), BFLOAT16)
    param, wide = start.copy(), start.astype("float32")
    opt, twin = build(rule, [param], rounding=mode, state_dtype="float32"), build(rule, [wide])
    step(opt, [grad])
    step(twin, [grad.astype("float32")])
    state = opt.state_dict()["state"][0]
    if mode == "kahan":
        total = param.astype(float) + state.pop("compensation")
        np.testing.assert_allclose(total, wide, rtol=0, atol=5e-7)
    else:
        near, other = neighbours(wide, BFLOAT16)
        assert ((param == near) | (param == other)).all()
        assert (param != near).any()
    assert frozen(state) == frozen(twin.state_dict()["state"][0])


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_kahan_follows_its_equations_bit_for_bit(dtype):
    param, grad = normal(0, 35, dtype), normal(1, 35, dtype)
    opt, owed = optim.SGD([param], lr=1e-3, rounding="kahan"), np.zeros(35, dtype)
    for _ in range(20):
        before = param.astype("float32")
        total = owed.astype("float32") - 1e-3 * grad.astype("float32")
        after = (before + total).astype(dtype)
        owed = (total - (after.astype("float32") - before)).astype(dtype)
        opt.step([grad])
        assert frozen([param, opt.state_dict()["state"][0]["compensation"]]) == frozen(
            [after, owed]
        )


def test_kahan_keeps_a_decay_that_even_float32_would_lose():
    param = np.ones(1, BFLOAT16)
    opt = optim.AdamW([param], lr=2**-15, weight_decay=2**-15, rounding="kahan")
    for _ in range(8):
        opt.step([np.zeros_like(param)])
    assert (param, opt.state_dict()["state"][0]["compensation"]) == (1, -(2**-27))


@pytest.mark.parametrize("mode", ["nearest", *MODES])
def test_updates_below_the_spacing_add_up(mode):
    param = np.ones(4099, BFLOAT16)
    opt = optim.SGD([param], lr=2**-10, rounding=mode)
    for _ in range(256):
        opt.step([np.ones_like(param)])
    # Each step moves one place with probability 1/4, independently: a binomial's spread.
    spread = 2**-8 * (256 * 3 / 16) ** 0.5 if mode == "stochastic" else 0
    mean = 1 if mode == "nearest" else 0.75
    assert param.astype(float).mean() == pytest.approx(mean, abs=spread / 16)
    assert param.astype(float).std() == pytest.approx(spread, rel=0.05)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_each_neighbour_is_as_likely_as_it_is_near(dtype):
    info, count = ml_dtypes.finfo(dtype), 2**14
    eps, least = float(info.eps), float(info.smallest_subnormal)
    edge = float(info.smallest_normal)
    gaps = [(1, eps), (-2 + eps, -eps), (0, least), (-3 * least, -least), (edge - least, least)]
    for seed, (low, gap) in enumerate(gaps):
        for share in (1 / 256, 1 / 4, 7 / 8):
            values = np.full(count, low + share * gap, "float32")
            up = (randomly_rounded(values, dtype, seed).astype(float) - low) / gap
            assert set(up.tolist()) == {0, 1}
            assert abs(up.mean() - share) < 4.5 * (share * (1 - share) / count) ** 0.5


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_what_the_format_holds_is_not_moved(dtype):
    values = np.arange(2**16, dtype="uint16").view(dtype)
    with np.errstate(invalid="ignore"):
        got, nan = randomly_rounded(values.astype("float32"), dtype), np.isnan(values)
        assert np.array_equal(np.isnan(got), nan)
        full_nans = np.array([2**31 - 1, 2**32 - 1] * 9, "uint32").view("float32")
        assert np.isnan(randomly_rounded(full_nans, dtype)).all()
    assert frozen(got[~nan]) == frozen(values[~nan])


def coin_tosses(params, steps=1, **options):
    opt = optim.SGD(params, lr=2**-9, rounding="stochastic", **options)
    for _ in range(steps):
        for each in params:
            each[...] = 1
        opt.step([np.ones(each.shape, BFLOAT16) for each in params])
    return [np.where(each == 1, 1, -1) for each in params]


def test_seeds_steps_tensors_and_elements_are_uncorrelated():
    size = 2**14
    tosses = [
        each
        for seed in (0, 1, 2**64 - 1)
        for steps in (1, 2)
        for each in coin_tosses(list(np.ones((2, size), BFLOAT16)), steps, seed=seed)
    ]
    tosses += [np.roll(tosses[0], shift) for shift in (1, 2, 16, 512)]
    assert np.abs(np.corrcoef(tosses) - np.eye(len(tosses))).max() < 4.5 / size**0.5


def test_the_random_bits_depend_on_neither_threads_nor_layout(monkeypatch):
    shape, results = (2 * THREADING_THRESHOLD // 99, 99), []
    layouts = [np.ones(shape, BFLOAT16), np.ones(shape, BFLOAT16, "F")]
    for limit, lead in [(1, 3), (3, 77)]:
        monkeypatch.setattr(threads, "LIMIT", limit)
        for param in [*layouts, layouts[0][::-1, ::-1]]:
            results.append(coin_tosses([np.ones(lead, BFLOAT16), param])[1])
    assert all(np.array_equal(each, results[0]) for each in results)
    (short,) = coin_tosses([np.ones(31, BFLOAT16)])  # 15 of these are past the last whole vector
    assert np.array_equal(short, coin_tosses([np.ones(64, BFLOAT16)])[0][:31])


@pytest.mark.parametrize("mode", MODES)
def test_a_resumed_run_continues_exactly_and_wider_formats_are_unaffected(mode):
    params, grads = ([normal(seed, (3, 7), dtype) for dtype in DTYPES] for seed in range(2))
    wide = [each.copy() for each in params[:2]]
    first, plain = build("adamw", params, rounding=mode, seed=5), build("adamw", wide)
    first.step(grads)
    second = optim.AdamW([each.copy("F") for each in params])
    second.load_state_dict(first.state_dict())
    first.step(grads)
    second.step(grads)
    assert snapshot(second) == snapshot(first)
    for _ in range(2):
        plain.step(grads[:2])
    assert frozen(wide) == frozen(params[:2])
    assert frozen(plain.state_dict()["state"][1]) == frozen(first.state_dict()["state"][1])


def test_a_state_that_names_no_rounding_keeps_the_optimizers_own():
    opt = optim.SGD([np.ones(1, BFLOAT16)], rounding="kahan")
    saved = opt.state_dict()
    del saved["state"][0]["compensation"]
    with pytest.raises(UsageError, match="missing the buffer 'compensation'"):
        opt.load_state_dict(saved)
    del saved["rounding"], saved["seed"]
    opt.load_state_dict(saved)
    opt.step([np.ones(1, BFLOAT16)])
    assert opt.state_dict()["state"][0]["compensation"] < 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rounding": "Kahan"}, "did you mean 'kahan'"),
        ({"seed": -1}, "seed must be an integer"),
        ({"seed": 0.5}, "seed must be an integer"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(UsageError, match=message):
        optim.SGD([np.ones(1)], **options)
