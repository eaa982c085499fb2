"""Optimizers, clipping, accumulation and loss scaling in every format."""

import copy
from fractions import Fraction

import numpy as np
import pytest
from impl_support import BFLOAT16, FIRST_ORDER, build, frozen, normal, snapshot, step

import truestep
from truestep import UsageError, get_format, nn, spec
from truestep.backends import get_backend
from truestep.impl import interpreter, optim
from truestep.impl.holding import converted
from truestep.spec.arithmetic.rounded import Rounded
from truestep.spec.backend import fractions

FORMATS = ["fp8", "e5m7", "bf16", "fp32", "fp64", "binary128", "e11m30", "e16m200"]
LR = {"lr": "1/10"}
THIRDS = {  # no double holds these
    "sgd": {"momentum": "1/3", "weight_decay": "1/7"},
    "adagrad": {"lr_decay": "1/3", "initial_accumulator_value": "1/7", "eps": "1/9"},
    "adam": {"betas": ("1/3", "999/1000"), "eps": "1/9"},
    "adamw": {"betas": ("1/3", "999/1000"), "weight_decay": "1/7"},
    "nadam": {"betas": ("1/3", "999/1000"), "eps": "1/9", "momentum_decay": "1/7"},
    "rmsprop": {"alpha": "1/3", "momentum": "1/7", "eps": "1/9"},
    "adadelta": {"rho": "1/3", "eps": "1/9"},
    "adamax": {"betas": ("1/3", "6/7"), "eps": "1/9"},
    "radam": {"betas": ("1/3", "999/1000"), "eps": "1/9"},
    "asgd": {"lambd": "1/7", "alpha": "1/3", "t0": "1/3"},
    "rprop": {"etas": ("1/3", "8/7"), "step_sizes": ("1/90", "1/9")},
    "lion": {"betas": ("1/3", "6/7"), "weight_decay": "1/7"},
    "ademamix": {"betas": ("1/3", "6/7", "8/9"), "alpha": "1/3", "eps": "1/9"},
    "lamb": {"betas": ("1/3", "6/7"), "eps": "1/9", "weight_decay": "1/7"},
    "adafactor": {"beta2_decay": "-1/3", "eps": ("1/90", "1/9"), "d": "8/7"},
    "muon": {"momentum": "1/3", "ns_steps": 2, "adjust_lr_fn": "match_rms_adamw"},
    "schedule_free_sgd": {"momentum": "1/3", "warmup_steps": 7, "r": "1/3"},
    "schedule_free_adamw": {"betas": ("1/3", "6/7"), "weight_lr_power": "1/3", "warmup_steps": 3},
    "schedule_free_sgd@cortex": {"momentum": "1/3", "warmup_steps": 7},
}


def held(format, values):
    return np.array(get_backend(format).tensor(values))


def exact(array):
    return fractions(array if array.dtype.kind != "f" else array.astype(float))


@pytest.mark.parametrize("source", [*FORMATS, "fp4", "fp16", "e5m60"])
def test_conversion_rounds_once(source):
    near_ties = [1 + Fraction(1, 2**bits) + Fraction(1, 2**110) for bits in (4, 8, 11, 24, 53)]
    edges = [-16490, -1074, -1030, -149, -130, -73, -24, -9, 0, 8, 15, 127, 1023, 16383]
    numbers = [Fraction(-5, 3) * Fraction(2) ** each for each in edges]
    numbers += [*near_ties, 2**1024 - 2**970 - 2**915, 0.0, -0.0, np.inf, -np.inf, np.nan]
    values = held(source, numbers)
    for target in map(get_format, FORMATS):
        wanted = [Rounded(target).number(each) for each in exact(values)]
        got = converted(values, target)
        assert got.dtype == held(target, 0).dtype and str(float(got[-4])) == "-0.0"
        assert all(x == y or (x != x and y != y) for x, y in zip(exact(got), wanted, strict=True))


@pytest.mark.parametrize("rule", FIRST_ORDER)
@pytest.mark.parametrize(
    ("dtype", "rounding", "state_dtype"),
    [(BFLOAT16, "kahan", None), ("float16", "stochastic", "float32")],
)
def test_the_interpreter_gives_the_compiled_kernels_bits(rule, dtype, rounding, state_dtype):
    def run(is_compiled):
        scales = 2.0 ** np.arange(-20, 15)
        params = [
            (normal(0, (3, 35)) * scales).astype(dtype).T,
            normal(1, (1, 1) if rule == "muon" else (), dtype),
        ]
        opt = build(rule, params, lr=2**-18, rounding=rounding, state_dtype=state_dtype, seed=3)
        opt._is_compiled = is_compiled
        for seed in range(3):
            step(opt, [normal(seed, each.shape, dtype) for each in params])
        return snapshot(opt)

    assert run(False) == run(True)


@pytest.mark.parametrize("rule", FIRST_ORDER)
@pytest.mark.parametrize("format", ["binary128", "e16m200"])
def test_a_wide_run_has_all_its_bits(rule, format):
    param, options = held(format, [["1/3", "-5/7", 2], [1, 0, "1/9"]]), LR | THIRDS[rule]
    opt = FIRST_ORDER[rule][0]([param], format=format, **options)
    true, state, finer = exact(param), None, spec.Rounded("e20m400")
    for seed in range(7 if rule == "radam" else 4):  # it rectifies from the sixth
        grad = held(format, normal(seed, (2, 3)))
        step(opt, [grad])
        true, state = spec.step(rule, true, exact(grad), state, arithmetic=finer, **options)
    assert abs(exact(param) - fractions(true)).max() < 64 * get_format(format).roundoff


@pytest.mark.parametrize("rule", ["sgd", "adagrad", "adam", "adamw", "rmsprop"])
@pytest.mark.parametrize(("format", "state_format"), [("fp8", "e8m10"), ("e6m9", "e6m9")])
def test_a_narrow_step_is_the_true_one_rounded(rule, format, state_format):
    param, options = held(format, normal(0, 40)), LR | THIRDS[rule]
    opt = FIRST_ORDER[rule][0]([param], format=format, state_dtype=state_format, **options)
    for seed in range(1, 4):
        grad, before = held("bf16", normal(seed, 40)), opt.state_dict()["state"][0]
        finer = spec.Rounded("binary128")
        true, state = spec.step(rule, param, exact(grad), before, arithmetic=finer, **options)
        opt.step([grad])
        after = opt.state_dict()["state"][0] | {"param": param}
        for name in after.keys() - {"step"}:
            stored = format if name == "param" else state_format
            # Only a tie, which options of 1/3 can make exactly, may go either way.
            ends = (fractions(state.get(name, true)) * (1 + Fraction(x, 2**45)) for x in (-1, 1))
            assert np.any([after[name] == held(stored, each) for each in ends], 0).all()


@pytest.mark.parametrize("format", FORMATS)
def test_kahan_and_stochastic_rounding_keep_what_nearest_loses(format):
    spacing = get_format(format).roundoff  # just below 1
    ones = held(format, np.ones(400))
    moved = {}
    for rounding in ("nearest", "kahan", "stochastic"):
        opt = optim.SGD([param := ones.copy()], lr=spacing / 8, format=format, rounding=rounding)
        for _ in range(16):
            opt.step([ones])
        moved[rounding] = (1 - exact(param)) / spacing
    assert set(moved["nearest"]) == {0} and set(moved["kahan"]) == {2}
    assert all(each.denominator == 1 for each in moved["stochastic"])
    assert abs(moved["stochastic"].mean() - 2) < 0.27 < max(moved["stochastic"]) - 2  # 4σ


@pytest.mark.parametrize("format", ["fp8", "binary128", "e11m30"])
def test_a_graphs_state_trains_in_place(format):
    model = nn.Linear(2, 1)
    graph = truestep.trace(lambda x: truestep.ops.mse_loss(model(x), [[2]]), (1, 2))
    state = graph.init(format, fill=0)
    opt = optim.SGD(list(state.trainable.values()), lr=0.125, format=format)
    twin_state, twin = state.copy(), copy.deepcopy(opt)
    opt.step(list(graph.grad(state, [[1, 2]]).grads.values()))
    assert truestep.rationals(state) == {"weight": [[0.5, 1]], "bias": [0.5]}
    assert not any(twin.param_groups[0]["params"][1]) and twin_state != state


@pytest.mark.parametrize("format", ["fp8", "bf16", "binary128", "e11m30"])
@pytest.mark.parametrize("wider", ["binary128", "e16m200"])
def test_a_state_is_widened_for_wider_parameters(format, wider):
    first = build("adam", [held(format, [1, 2])], format=format)
    first.step([held(format, ["1/3", "5/7"])])
    second = build("adam", [held(wider, [1, 2])], format=wider)
    second.load_state_dict(saved := first.state_dict())
    loaded, before = second.state_dict(), saved["state"][0]["exp_avg"]
    after = loaded["state"][0]["exp_avg"]
    assert loaded["formats"] == [(wider, wider)] and after.dtype == held(wider, 0).dtype
    assert exact(after).tolist() == exact(before).tolist()


def test_arrays_of_ml_dtypes_need_no_format():
    dtype = get_format("fp8").dtype
    own, emulated = normal(0, 9).astype(dtype), held("fp8", normal(0, 9))
    for param, format in ((own, None), (emulated, "fp8")):
        build("adam", [param], format=format, rounding="kahan").step([param.copy()])
    assert own.astype(float).tolist() == emulated.tolist() != held("fp8", normal(0, 9)).tolist()


def test_an_interrupt_arrives_after_a_whole_step(monkeypatch):
    run, calls = interpreter.Kernel.run, []

    def interrupted(*arguments):
        calls.append(None)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return run(*arguments)

    monkeypatch.setattr(interpreter.Kernel, "run", interrupted)
    params = [np.ones(1), np.ones(1)]
    with pytest.raises(KeyboardInterrupt):
        optim.SGD(params, lr=0.5, format="fp8").step([np.ones(1)] * 2)
    assert params == [0.5, 0.5]


@pytest.mark.parametrize("format", FORMATS)
def test_clipping_accumulation_and_scaling(format):
    grads = [held(format, 3), held(format, [-4, 0]), None]
    assert optim.clip_grad_norm(grads, "1/3", format=format) == 5
    wanted = [held(format, "1/5"), held(format, ["-4/15", 0])]
    slack = 2 * get_format(format).roundoff if format in ("fp64", "binary128") else 0
    assert all(np.all(abs(exact(grads[at]) - exact(wanted[at])) <= slack) for at in (0, 1))

    accumulator = optim.Accumulator(format=format)
    accumulator.add([held(format, [1]), held(format, 2)], 1)
    accumulator.add([held(format, [0]), None], 2)
    means = accumulator.take()
    assert means[0].dtype == grads[0].dtype and means[1].shape == ()
    assert [means[0], means[1]] == [held(format, ["1/3"]), held(format, "2/3")]

    opt = optim.SGD([param := held(format, [0])], lr=1, format=format)
    scaler = optim.LossScaler(8)
    assert not scaler.step(opt, [held(format, [np.inf])]) and scaler.scale == 4
    assert scaler.step(opt, [held(format, ["4/3"])]) and param == held(format, ["-1/3"])


@pytest.mark.parametrize(
    "schedule",
    [
        ("StepDecay", "step_decay", {"step_size": 2, "gamma": "1/3"}),
        ("CosineAnnealing", "cosine_annealing", {"min_lr": "1/30", "t_max": 7}),
        ("OneCycle", "one_cycle", {"max_lr": "1/3", "pct_start": "1/7", "total_steps": 9}),
    ],
)
def test_a_fraction_gives_a_rate_that_no_double_touched(schedule):
    kind, name, arguments = schedule
    rate = getattr(optim.schedules, kind)(**arguments).rate(Fraction(1, 10), 5, 5)
    finer = spec.Rounded("e15m4096")
    true = spec.learning_rate(name, "1/10", 5, 5, arithmetic=finer, **arguments)
    assert abs(rate - fractions(true)[()]) < Fraction(1, 2**4090)


def test_lbfgs_keeps_to_a_narrow_format():
    x, target, seen = held("e6m9", [0, 0]), np.array([1 / 3, 5]), []

    def closure():
        seen.append(x.tolist() == held("e6m9", x).tolist())
        return ((x - target) ** 2).sum(), [(2 * (x - target)).astype("float32")]

    optim.LBFGS([x], format="e6m9", line_search_fn="strong_wolfe").step(closure)
    assert all(seen) and x.tolist() == held("e6m9", target).tolist()


def test_what_does_not_fit_its_format_is_refused():
    locked, wide = np.ones(1), held("e11m30", [1])
    locked.flags.writeable = False
    for cause, call in [
        ("numbers that e5m7 lacks", lambda: optim.SGD([np.full(1, 0.1)], format="e5m7")),
        ("has dtype float32", lambda: optim.SGD([np.ones(1, "f4")], format="e5m7")),
        ("read-only", lambda: optim.SGD([locked], format="e5m7")),
        ("name their format", lambda: optim.SGD([wide])),
        ("name their format", lambda: optim.clip_grad_norm([wide], 1)),
        ("name their format", lambda: optim.Accumulator().add([wide], 1)),
        (
            "dtype object",
            lambda: optim.SGD([wide], format="e11m30").step([np.array(["1"], object)]),
        ),
        ("cannot be mixed", lambda: optim.SGD([np.ones(1), held("binary128", [1])])),
        ("lbfgs does not run in e11m30", lambda: optim.LBFGS([wide], format="e11m30")),
    ]:
        with pytest.raises(UsageError, match=cause):
            call()


def test_a_gpu_takes_only_what_is_compiled(device):
    for options in ({"format": "fp8"}, {"state_dtype": "fp8"}):
        with pytest.raises(UsageError, match="only on the CPU"):
            optim.Adam([device.put(np.ones(1))], **options)
    here, grad = normal(0, 50), normal(1, 50, "float16")
    there = device.put(here)
    for param, given in ((here, grad), (there, device.put(grad))):
        opt = optim.SGD([param], lr=1e-8, format="float32", rounding="kahan")
        for _ in range(30):
            opt.step([given])
    assert frozen(there.get()) == frozen(here) != frozen(normal(0, 50))
