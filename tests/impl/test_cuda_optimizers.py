"""The CUDA kernels round as the CPU's do, so every result is compared bit for bit."""

import copy
import os
from contextlib import nullcontext

import ml_dtypes
import numpy as np
import pytest
from impl_support import BFLOAT16, DTYPES, FULL_RULES, step

from truestep import UsageError
from truestep.impl import optim
from truestep.impl.cuda.updates import CAPACITIES
from truestep.impl.devices import device_of, get_device, to_host

FULLEST = [
    (optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    (optim.Adagrad, {"initial_accumulator_value": 0.1, "lr_decay": 0.1, "weight_decay": 0.1}),
    (optim.Adam, {"amsgrad": True, "maximize": True, "weight_decay": 0.1}),
    (optim.AdamW, {}),
    (optim.RMSprop, {"centered": True, "momentum": 0.5, "weight_decay": 0.1}),
    (optim.ScheduleFreeSGD, {"weight_decay": 0.1, "warmup_steps": 2}),
    (optim.ScheduleFreeAdamW, {"weight_decay": 0.1}),
    (optim.CortexScheduleFreeSGD, {"weight_decay": 0.1}),
]
# Around a vector, a block's chunk in each dtype, and an empty tensor in the middle and at the end.
SHAPES = [(), (7,), (0,), (511,), (1024,), (2049,), (3, 1400), (2, 3, 5), (3, 0)]


def values(rng, shape, dtype):
    """Over the whole range, with subnormals and what is not finite."""
    info = ml_dtypes.finfo(dtype)
    wide = rng.standard_normal(shape) * 2.0 ** rng.integers(-4, 2, shape)
    odd = rng.choice([0.0, info.smallest_subnormal, info.tiny, -info.max, np.inf, np.nan], shape)
    return np.where(rng.random(shape) < 0.02, odd, wide).astype(dtype)


def assert_same(got, expected):
    if isinstance(expected, dict):
        assert got.keys() == expected.keys()
        got, expected = list(got.values()), [expected[key] for key in got]
    if isinstance(expected, list):
        for own, other in zip(got, expected, strict=True):
            assert_same(own, other)
    elif isinstance(expected, np.ndarray):
        got = to_host(got)
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        kind, is_number = f"u{got.itemsize}", expected == expected
        assert np.array_equal(got == got, is_number)
        assert np.array_equal(got.view(kind)[is_number], expected.view(kind)[is_number])
    else:
        assert got == expected


def run_both(device, kind, options, dtype, shapes, view=lambda x: x, grad_view=None, steps=3):
    """`view` picks each parameter out of an array of its shape, whose other cells must stay."""
    rng = np.random.default_rng(0)
    here = [values(rng, shape, dtype) for shape in shapes]
    there = [device.put(each) for each in here]
    on_cpu, on_device = (kind([*map(view, x)], lr=0.05, **options) for x in (here, there))
    for number in range(steps):
        grads = [values(rng, shape, dtype) for shape in shapes]
        is_given = [len(shapes) == 1 or (at + number) % 4 for at in range(len(shapes))]
        for optimizer, put in ((on_cpu, np.asarray), (on_device, device.put)):
            pairs = zip(grads, is_given, strict=True)
            step(optimizer, [(grad_view or view)(put(x)) if given else None for x, given in pairs])
        assert_same(there, here)
    assert_same(on_device.state_dict(), on_cpu.state_dict())
    if hasattr(on_cpu, "eval"):
        on_cpu.eval(), on_device.eval()
        assert_same(there, here)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("kind", "options"), FULLEST)
def test_each_rule_gives_the_bits_of_the_cpu(device, kind, options, dtype):
    run_both(device, kind, options, dtype, SHAPES)


@pytest.mark.parametrize(
    "rule", ["adadelta", "adamax", "nadam", "radam", "asgd", "rprop", "lion", "ademamix"]
)
def test_further_rules_give_the_bits_of_the_cpu(device, rule):
    run_both(device, *FULL_RULES[rule], BFLOAT16, [(1030,)], steps=7)


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16])
@pytest.mark.parametrize("rounding", ["kahan", "stochastic"])
@pytest.mark.parametrize("state_dtype", [None, "float32"])
def test_each_rounding_gives_the_bits_of_the_cpu(device, dtype, rounding, state_dtype):
    options = {"rounding": rounding, "state_dtype": state_dtype, "seed": 5, "amsgrad": True}
    run_both(device, optim.Adam, options, dtype, SHAPES)


def test_float16_subnormals_are_rounded_at_random_as_on_the_cpu(device):
    here = np.linspace(-1e-4, 1e-4, 5000).astype(np.float16)
    there = device.put(here)
    for each, put in ((here, np.asarray), (there, device.put)):
        optim.SGD([each], lr=3e-8, rounding="stochastic").step([put(np.ones_like(here))])
    assert_same(there, here)
    assert np.any(here != np.linspace(-1e-4, 1e-4, 5000).astype(np.float16))


VIEWS = {
    "dense": lambda x: x[:48],
    "offset": lambda x: x.reshape(-1)[1 : 1 + 48 * 48].reshape(48, 48),
    "transposed": lambda x: x[:48].T,
    "strided": lambda x: x[::2],
    "reversed": lambda x: x[:48][::-1, ::-1],
}


@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
@pytest.mark.parametrize("of_grad", VIEWS)
@pytest.mark.parametrize("of_param", VIEWS)
def test_layouts_are_chosen_apart(device, of_param, of_grad, rounding):
    options = {"rounding": rounding, "amsgrad": True}
    run_both(device, optim.Adam, options, BFLOAT16, [(96, 48)], VIEWS[of_param], VIEWS[of_grad])


@pytest.mark.parametrize("count", [CAPACITIES[0] + 1, 2 * CAPACITIES[-1] + 1])
def test_a_list_may_be_longer_than_a_launch(device, count):
    shapes = [(1100 if at % 50 == 0 else 1 + at % 5,) for at in range(count)]
    run_both(device, optim.AdamW, {}, np.float32, shapes)


def test_a_list_is_one_launch_and_no_step_waits(monkeypatch):
    device, launches = get_device("cuda-host"), []
    kernel = device.kernel

    def counted(*source):
        return lambda *arguments: launches.append(kernel(*source)(*arguments))

    monkeypatch.setattr(device, "kernel", counted)
    params = [device.put(np.ones((3, 4), np.float32))[:, :: 1 + at % 2] for at in range(200)]
    grads = [each.copy() for each in params]
    before = device.xp.synchronizations()
    optimizer = optim.SGD(params, momentum=0.5)
    optimizer.step(grads), optimizer.step(grads)
    assert (len(launches), device.xp.synchronizations()) == (2, before)


def test_centered_rmsprop_stands_still_once_its_mean_square_overflows(device):
    param, grad = (device.put(np.full(9, each, np.float32)) for each in (1, 1e38))
    optim.RMSprop([param], centered=True).step([grad])
    assert set(to_host(param)) == {1}


def test_a_step_is_captured_from_the_current_stream(gpu):
    """Capture refuses any wait for the GPU, and misses work on any other stream."""
    param, grad = gpu.put(np.zeros(5000, np.float32)), gpu.put(np.ones(5000, np.float32))
    optimizer = optim.SGD([param], lr=1, momentum=1)
    optimizer.step([grad]), optimizer.step([grad])
    gpu.xp.cuda.Device().synchronize()
    with gpu.xp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        optimizer.step([grad])
        captured = stream.end_capture()
        assert set(param.get()) == {-3}
        captured.launch(stream)
        assert set(param.get()) == {-6}


@pytest.mark.parametrize(
    ("kind", "options", "is_refused"),
    [
        (optim.RMSprop, {}, False),
        (optim.AdamW, {}, True),
        (optim.Adagrad, {"lr_decay": 0.5}, True),
        (optim.ScheduleFreeAdamW, {}, True),
    ],
)
def test_a_step_that_a_replay_would_get_wrong_is_not_captured(
    device, monkeypatch, kind, options, is_refused
):
    param, grad = device.put(np.zeros(8, np.float32)), device.put(np.ones(8, np.float32))
    optimizer = kind([param], **options)
    getattr(optimizer, "train", bool)()
    optimizer.step([grad])
    before = to_host(param).copy()
    monkeypatch.setattr(device, "is_capturing", lambda: True)
    with pytest.raises(UsageError, match="CUDA graph") if is_refused else nullcontext():
        optimizer.step([grad])
    assert np.array_equal(to_host(param), before) == is_refused


def test_more_than_2_to_the_32_elements(device):
    if device.name == "cuda-host" and not os.environ.get("TRUESTEP_HUGE"):
        pytest.skip("it needs 9 GB of memory; set TRUESTEP_HUGE=1")
    param = device.xp.empty(2**32 + 2051, np.float16)
    param.fill(1)
    optim.SGD([param], lr=0.25).step([param])
    marks = param.view(np.uint16)
    assert int(marks.min()) == int(marks.max()) == np.float16(0.75).view(np.uint16)


@pytest.mark.parametrize(("kind", "options"), [FULLEST[0], FULLEST[6]])
def test_a_run_moves_between_devices_and_goes_on_alike(device, kind, options):
    rng = np.random.default_rng(1)
    param = values(rng, (1500,), BFLOAT16)
    moving = param.copy()
    stays, moves = (kind([x], 0.05, state_dtype="float32", **options) for x in (param, moving))
    for place in (device, get_device("cpu"), device):
        moving, saved = place.put(moving), moves.state_dict()
        moves = kind([moving])
        moves.load_state_dict(saved)
        grad = values(rng, (1500,), BFLOAT16)
        step(stays, [grad]), step(moves, [place.put(grad)])
        assert_same([moving, moves.state_dict()], [param, stays.state_dict()])


def test_a_copy_of_an_optimizer_steps_its_own_arrays(device):
    param, grad = device.put(np.zeros(3)), device.put(np.ones(3))
    optimizer = optim.SGD([param], lr=1)
    optimizer.step([grad])
    other = copy.deepcopy(optimizer)
    other.step([grad])
    assert (param.get()[0], other.param_groups[0]["params"][0].get()[0]) == (-1, -2)


def test_lbfgs_solves_rosenbrock_and_moves_to_the_cpu(device):
    def closure():
        a, b = to_host(x)
        grad = np.array([-2 * (1 - a) - 400 * a * (b - a * a), 200 * (b - a * a)])
        place = device_of(x)
        return place.put(np.array((1 - a) ** 2 + 100 * (b - a * a) ** 2)), [place.put(grad)]

    x = device.put(np.array([-1.2, 1]))
    first = optim.LBFGS([x], max_iter=10, line_search_fn="strong_wolfe")
    first.step(closure)
    saved = first.state_dict()
    assert device_of(saved["state"]["d"]) is device
    for x in (x.get(), x):  # noqa: B020
        optimizer = optim.LBFGS([x])
        optimizer.load_state_dict(saved)
        for _ in range(5):
            optimizer.step(closure)
        assert np.abs(to_host(x) - 1).max() < 1e-4


@pytest.mark.parametrize("dtype", DTYPES)
def test_clipping_accumulation_and_scaling(device, dtype):
    def put(*numbers):
        return [device.put(np.array([each], dtype)) for each in numbers]

    accumulator, scaler = optim.Accumulator(), optim.LossScaler(4)
    accumulator.add(put(48, 64), 1), accumulator.add(put(0, 0), 3)
    grads = scaler.unscale(accumulator.take())
    assert optim.clip_grad_norm(grads, 2.5) == 5
    params = put(0, 0)
    optimizer = optim.SGD(params, lr=1)
    assert scaler.step(optimizer, grads) and not scaler.step(optimizer, put(1, np.inf))
    assert [float(each.get()[0]) for each in params] == [-1.5, -2] and scaler.scale == 2


def test_devices_are_not_mixed(device):
    here, there = np.zeros(3), device.put(np.zeros(3))
    accumulator = optim.Accumulator()
    accumulator.add([here], 1)
    calls = {
        f"parameter 0 is on cpu, but parameter 1 is on {device}": lambda: optim.SGD([here, there]),
        f"gradient 0 is on cpu, but its parameter is on {device}": (
            lambda: optim.SGD([there]).step([here + 1])
        ),
        f"gradient 0 is on {device}, but its parameter is on cpu": (
            lambda: optim.SGD([here]).step([there + 1])
        ),
        "but gradient 1 is on": lambda: optim.clip_grad_norm([here, there], 1),
        "gradient 0 is on cpu, but": lambda: optim.LossScaler().unscale([here, there]),
        "but an earlier one is on cpu": lambda: accumulator.add([there], 1),
        "not a bare array": lambda: optim.SGD(there),
    }
    for message, call in calls.items():
        with pytest.raises(UsageError, match=message):
            call()
    assert not here.any() and not there.get().any()


def test_shared_memory_is_refused_exactly(device):
    whole = device.put(np.ones(8))
    with pytest.raises(UsageError, match="parameters 0 and 1 overlap"):
        optim.SGD([whole[:5], whole[4:]])
    with pytest.raises(UsageError, match="gradient 0 shares memory with parameter 0"):
        optim.SGD([whole[:4]]).step([whole[3:7]])
    with pytest.raises(UsageError, match="gradient 0 shares memory with parameter 0"):
        optim.SGD([whole[:4]]).step([whole[::-2]])
    optim.SGD([whole[::2]], lr=0.5).step([whole[1::2]])
    assert whole.get().tolist() == [0.5, 1] * 4
