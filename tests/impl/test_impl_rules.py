"""The update rules: values worked out from the equations, and agreement with torch."""

import inspect
import math
from functools import partial

import numpy as np
import pytest
import torch
from impl_support import BFLOAT16, DTYPES, FULL_RULES, PLAIN_RULES, build, normal

from truestep import UsageError
from truestep.backends import get_backend
from truestep.impl import optim
from truestep.impl.tracing import trace


def run(kind, grads, start=0.0, dtype="float64", size=1, **options):
    param = np.full(size, start, dtype)
    opt = kind([param], **{"lr": 1.0, **options})
    for grad in grads:
        opt.step([np.full(size, grad, dtype)])
    return param, opt.state_dict()["state"][0]


KNOWN_VALUES = {
    "eps after the correction": (optim.Adam, 0, [1], {"betas": (0.5, 0.75), "eps": 1}, -1 / 2),
    "bias correction": (optim.Adam, 0, [1], {"betas": (0.75, 0.75), "eps": 0}, -1),
    "maximum of the uncorrected moment": (
        optim.Adam,
        0,
        [1, 0],
        {"betas": (0.5, 0.5), "eps": 0, "amsgrad": True},
        -1 - 1 / math.sqrt(6),
    ),
    "first momentum step undamped": (optim.SGD, 0, [1], {"momentum": 0.5, "dampening": 0.5}, -1),
    "later steps damped": (optim.SGD, 0, [1, 1], {"momentum": 0.5, "dampening": 0.5}, -2),
    "decay before the step": (
        optim.AdamW,
        1,
        [1],
        {"lr": 0.5, "weight_decay": 0.5, "eps": 0},
        1 / 4,
    ),
    "decay scaled by the rate": (optim.AdamW, 1, [0], {"lr": 0.5, "weight_decay": 0.5}, 3 / 4),
    "decay not ignored": (optim.SGD, 1, [0], {"weight_decay": 0.5}, 1 / 2),
    "maximize spares the decay": (optim.SGD, 1, [1], {"weight_decay": 0.5, "maximize": True}, 1.5),
}


@pytest.mark.parametrize("case", KNOWN_VALUES)
def test_known_value(case):
    kind, start, grads, options, expected = KNOWN_VALUES[case]
    param, _ = run(kind, grads, start, **options)
    assert param[0] == pytest.approx(expected, rel=1e-15)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_vector_body_and_tail_agree(dtype):
    param, _ = run(optim.SGD, [1], 1, dtype, size=17, lr=0.5)
    assert param.tolist() == [0.5] * 17


def test_beta_is_not_rounded_to_storage():
    param, _ = run(optim.Adam, [1], 1, BFLOAT16, lr=1 / 8, eps=0)
    assert param[0] == 7 / 8


def test_eps_does_not_underflow_in_float16():
    param, _ = run(optim.Adam, [0], 1, "float16")
    assert param[0] == 1


def test_step_count_is_exact_in_bfloat16():
    _, state = run(optim.Adam, [1] * 257, dtype=BFLOAT16)
    assert type(state["step"]) is int
    assert state["step"] == 257


def test_centered_rmsprop_stays_finite():
    param = np.zeros(1000, "float32")
    grad = np.linspace(0.3, 1.3, 1000, dtype="float32")
    opt = optim.RMSprop([param], lr=1.0, alpha=0.5, centered=True)
    went_below_zero = False
    for _ in range(30):
        opt.step([grad])
        state = opt.state_dict()["state"][0]
        went_below_zero |= (state["square_avg"] < state["grad_avg"] ** 2).any()
    assert went_below_zero
    assert np.isfinite(param).all()


@pytest.mark.parametrize("rule", FULL_RULES)
@pytest.mark.parametrize(("dtype", "huge"), [("float32", 1e38), ("float64", 1e300)])
def test_a_gradient_whose_square_overflows_leaves_the_parameter_finite(rule, dtype, huge):
    kind, options = FULL_RULES[rule]
    param, _ = run(kind, [huge, -huge, 1], 1.0, dtype, 19, **options | {"lr": 1e-3})
    assert np.isfinite(param).all()


@pytest.mark.parametrize(
    ("format", "huge"), [("float32", 1e38), ("bfloat16", 1e38), ("binary128", "1e4000")]
)
def test_centered_rmsprop_stands_still_once_its_mean_square_overflows(format, huge):
    param, grad = (get_backend(format).tensor([each]) for each in (1, huge))
    opt = optim.RMSprop([param], centered=True)
    opt.step([grad])
    assert (param[0], opt.state_dict()["state"][0]["square_avg"][0]) == (1, math.inf)


@pytest.mark.parametrize("rule", FULL_RULES)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_nan_reaches_its_own_element_only(rule, dtype):
    param, grad = np.ones(19, dtype), np.ones(19, dtype)
    grad[[3, 18]] = np.nan
    opt = build(rule, [param])
    opt.step([grad])
    buffers = [each for each in opt.state_dict()["state"][0].values() if np.ndim(each)]
    for array in (param, *buffers):
        assert np.flatnonzero(np.isnan(array)).tolist() == [3, 18]


@pytest.mark.parametrize(("rule", "name"), [("adam", "max_exp_avg_sq"), ("rmsprop", "grad_avg")])
def test_maximum_and_clamp_keep_nan_in_the_state(rule, name):
    param = np.ones(17, "float32")
    opt = build(rule, [param])
    saved = opt.state_dict()
    saved["state"][0][name][:] = np.nan
    opt.load_state_dict(saved)
    opt.step([np.ones(17, "float32")])
    assert np.isnan(param).all()


def test_no_decay_leaves_an_infinite_parameter_infinite():
    param, _ = run(optim.SGD, [1], np.inf)
    assert param[0] == np.inf


def test_float32_state_lets_the_second_moment_decay():
    _, state = run(optim.Adam, [1] + [0] * 100, dtype=BFLOAT16, state_dtype="float32")
    assert state["exp_avg_sq"].dtype == "float32"
    assert state["exp_avg_sq"][0] == pytest.approx(0.001 * 0.999**100, rel=1e-5)


IN_TORCH = [name for name, (kind, _) in PLAIN_RULES.items() if hasattr(torch.optim, kind.__name__)]


@pytest.mark.parametrize("rule", [each for each in IN_TORCH if each in FULL_RULES])
@pytest.mark.parametrize("options", ["default", "full", "maximize"])
def test_agrees_with_torch(rule, options, request):
    # torch keeps its scalars of state, such as NAdam's product, in the default dtype.
    request.addfinalizer(partial(torch.set_default_dtype, torch.get_default_dtype()))
    torch.set_default_dtype(torch.float64)
    kind, full = FULL_RULES[rule]
    chosen = {"default": {}, "full": full, "maximize": {**full, "maximize": True}}[options]
    param = normal(0, 37, "float64")
    tensor = torch.tensor(param)
    ours, theirs = kind([param], **chosen), getattr(torch.optim, kind.__name__)([tensor], **chosen)
    for seed in range(1, 9):
        grad = normal(seed, 37, "float64") / seed**2
        tensor.grad = torch.tensor(grad)
        ours.step([grad])
        theirs.step()
    np.testing.assert_allclose(param, tensor.numpy(), rtol=1e-13)
    state = ours.state_dict()["state"][0]
    assert state.keys() == {"step", *theirs.state[tensor]}
    for name, expected in theirs.state[tensor].items():
        np.testing.assert_allclose(state[name], expected.numpy(), rtol=1e-12)


@pytest.mark.parametrize("rule", IN_TORCH)
def test_constructor_names_every_option_with_torchs_default(rule):
    kind, _ = PLAIN_RULES[rule]
    ours = inspect.signature(kind).parameters
    theirs = inspect.signature(getattr(torch.optim, kind.__name__)).parameters
    assert kind.rule == rule
    for name, value in kind([np.ones((1, 1))]).defaults.items():
        assert value == ours[name].default
        if name not in (
            "beta1",
            "scale_parameter",
            "relative_step",
            "warmup_init",
        ):  # transformers'
            assert value == theirs[name].default


@pytest.mark.parametrize("kind", [optim.Rprop, optim.ASGD])
def test_a_rate_that_is_kept_starts_as_that_of_the_first_step(kind):
    saved = kind([param := np.zeros(1)], lr=1.0).state_dict()
    opt = kind([param])
    opt.load_state_dict(saved)
    opt.lr = 0.25
    opt.step([np.ones(1)])
    assert param[0] == -0.25


def test_rprop_sees_a_change_of_sign_whose_product_underflows():
    _, state = run(optim.Rprop, [1e-30, -1e-30], dtype="float32")
    assert (state["step_size"][0], state["prev"][0]) == (0.5, 0)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (optim.Adadelta, {"rho": 1.5}, "rho must be at most 1"),
        (optim.Rprop, {"etas": (0.5, 1)}, "etas must have"),
        (optim.Rprop, {"etas": (0, 2)}, "etas must have"),
        (optim.Rprop, {"step_sizes": (2, 1)}, "step_sizes must be at most"),
        (optim.AdEMAMix, {"betas": (0.5, 0.5)}, "betas must be 3 numbers"),
        (optim.Adafactor, {"beta2_decay": 0.5}, "beta2_decay must be at most 0"),
        (optim.Adafactor, {"d": 0}, "d must be above 0"),
        (optim.Muon, {"momentum": 2}, "momentum must be at most 1"),
        (optim.Muon, {"ns_steps": 1.5}, "ns_steps must be a whole number"),
        (optim.Muon, {"adjust_lr_fn": "rms"}, "adjust_lr_fn must be None or"),
    ],
)
def test_options_outside_a_rules_range_are_refused(kind, options, message):
    with pytest.raises(UsageError, match=message):
        kind([np.ones((1, 1))], **options)


def test_an_update_cannot_branch_on_a_value():
    with pytest.raises(TypeError, match="never on values"):
        trace(lambda param, grad, state: param if grad else grad, {}, (), ())
