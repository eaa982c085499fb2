"""Every planted fault is caught on five seeds, and is shrunk, explained and reproduced."""

import os
from functools import partial

import numpy as np
import planted
import pytest
import torch
from extent import IS_QUICK, SEEDS
from power.judging import unexplained

import truestep

FAULTS = [pytest.param(*each, id=each[0].__name__) for each in planted.FAULTS]
FURTHER_SEEDS = [pytest.param(x, marks=pytest.mark.full) for x in range(1, max(len(SEEDS), 5))]


@pytest.mark.parametrize(("target", "rule", "dtype", "arguments", "words"), FAULTS)
@pytest.mark.parametrize("seed", [0, *FURTHER_SEEDS])
def test_fault_is_caught(target, rule, dtype, arguments, words, seed):
    check = partial(truestep.check, target, rule=rule, dtype=dtype, seed=seed, **arguments)
    if IS_QUICK and seed:  # shrinking and explaining take far longer than catching
        with unexplained():
            assert check(budget=0).verdict == "fail"
        return
    report = check()
    assert report.verdict == "fail"
    found = report.results[0].counterexample
    assert words in str(found)
    if seed == 0:
        assert_reproduces(found, target)


@pytest.mark.parametrize("seed", range(5))
def test_a_fault_is_told_at_the_default_options_if_it_shows_there(seed):
    with unexplained():
        report = truestep.check(planted.beta_rounded_first, rule="adam", dtype="bf16", seed=seed)
    assert "betas=(0.9, 0.999)" in str(report.results[0].counterexample)


def assert_reproduces(found, target):
    """The script runs, and prints the very value that was judged."""
    printed = []
    with np.errstate(all="ignore"):
        exec(found.reproduction, {target.__name__: target, "print": lambda *x: printed.append(x)})
    assert len(printed) == 1
    if found.got is not None:
        np.testing.assert_equal(printed[0][0], found.got)
        assert not float(found.allowed[0]) <= found.got <= float(found.allowed[1])


@pytest.mark.full
def test_a_late_fault_is_reached_where_the_state_is_hidden():
    target = planted.HiddenCorrectionDroppedLate
    (row,) = truestep.check(target, rule="adam", dtype="float32").results
    assert row.state_mapping is None
    assert row.counterexample.step == 4097
    assert_reproduces(row.counterexample, target)


@pytest.mark.skipif(not os.environ.get("TRUESTEP_HUGE"), reason="needs 16 GB: set TRUESTEP_HUGE=1")
@pytest.mark.parametrize("seed", range(5))
def test_a_length_held_in_32_bits_is_caught(seed):
    arguments = {"rule": "sgd", "dtype": "float8_e4m3fn", "seed": seed, "huge": True}
    (row,) = truestep.check(planted.length_in_32_bits, **arguments).results
    assert row.verdict == "fail"
    assert row.counterexample.elements > 2**31


@pytest.mark.parametrize(
    ("target", "param", "grads", "options", "wrong"),
    [
        (planted.eps_before_correction, 0, [1], {"betas": (0.5, 0.75), "eps": 1}, -1 / 3),
        (planted.no_bias_correction, 0, [1], {"betas": (0.75, 0.75), "eps": 0}, -1 / 2),
        (
            planted.maximum_after_correction,
            0,
            [1, 0],
            {"betas": (0.5, 0.5), "eps": 0, "amsgrad": True},
            -4 / 3,
        ),
        (planted.first_step_damped, 0, [1], {"momentum": 0.5, "dampening": 0.5}, -1 / 2),
        (
            planted.decay_after_step,
            1,
            [1],
            {"lr": 0.5, "betas": (0, 0), "eps": 0, "weight_decay": 0.5},
            3 / 8,
        ),
        (
            planted.decay_not_scaled,
            1,
            [0],
            {"lr": 0.5, "betas": (0, 0), "eps": 1, "weight_decay": 0.5},
            1 / 2,
        ),
        (planted.maximize_negates_decay, 1, [1], {"weight_decay": 0.5, "maximize": True}, 5 / 2),
    ],
)
def test_fault_gives_its_known_wrong_value(target, param, grads, options, wrong):
    state = {"step": 0, "exp_avg": 0, "exp_avg_sq": 0, "max_exp_avg_sq": 0, "momentum_buffer": None}
    for grad in grads:
        param, state = target(np.float64(param), np.float64(grad), state, **{"lr": 1, **options})
    assert param == pytest.approx(wrong)


@pytest.mark.parametrize(
    ("kind", "wanted"), [(torch.optim.AdamW, 1 / 2), (planted.DecaysOncePerDtype, 1 / 4)]
)
def test_a_mixed_group_gives_its_known_value(kind, wanted):
    params = [torch.ones(1, dtype=each) for each in (torch.float32, torch.float64)]
    for each in params:
        each.grad = torch.zeros_like(each)
    kind(params, lr=1, weight_decay=0.5).step()
    assert [each.item() for each in params] == [wanted, wanted]


@pytest.mark.parametrize(
    ("kind", "wanted"), [(planted.Accumulating, 1 / 2), (planted.DecaysOnEachCall, 1 / 4)]
)
def test_a_window_gives_its_known_value_and_only_the_right_one_passes(kind, wanted):
    param = torch.ones(1)
    param.grad, optimizer = torch.zeros(1), kind([param], 1, 0.5, accumulation_steps=2)
    optimizer.step()
    optimizer.step()
    assert param.item() == wanted
    for options in ({}, {"accumulation_steps": 2}):
        with unexplained():
            report = truestep.check(kind, rule="sgd", dtype="float32", options=options, budget=0)
        assert report.verdict == ("pass" if wanted == 1 / 2 else "fail")
