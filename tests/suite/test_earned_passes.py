"""A pass is a promise that a fault would have shown, and each output earns it alone."""

import tracemalloc

import numpy as np
import pytest
import torch

import truestep

BF16 = torch.bfloat16


def normal(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


@pytest.mark.parametrize(("undecided", "verdict"), [(10, "pass"), (11, "undecided")])
def test_99_of_100_elements_must_be_decided(undecided, verdict):
    x = np.ones(1000, np.float32)
    x[:undecided] = np.nan
    assert truestep.check_op("negate", [x], -x).verdict == verdict
    assert truestep.check_step("sgd", x, x, None, x / 2, None, lr=0.5).verdict == verdict


@pytest.mark.parametrize(("blind", "verdict"), [(1, "pass"), (2, "undecided")])
def test_zeros_must_fail_in_any_eighth_of_the_rows(blind, verdict):
    """Where tanh has levelled off, its VJP from the stored output may well be 0."""
    x = np.full((16, 4), 0.5, np.float32)
    x[5 : 5 + blind] = 12
    slope = (1 / np.cosh(np.float64(x)) ** 2).astype(np.float32)
    assert truestep.check_vjp("tanh", [x], np.ones_like(x), [slope]).verdict == verdict


@pytest.mark.parametrize("shape", [(8, 16), (256, 256)])
@pytest.mark.parametrize("op", ["softmax", "exp"])
def test_an_error_of_the_resolution_fails_in_each_eighth_and_a_far_smaller_one_does_not(op, shape):
    x = normal(*shape)
    true = x.double().softmax(-1) if op == "softmax" else x.double().exp()
    resolution = truestep.check_op(op, [x], true.float()).results[0].resolution["output"]
    for rows in torch.arange(shape[0]).chunk(8):
        wrong = true.clone()
        wrong[rows] *= 1 + 1.1 * resolution
        assert truestep.check_op(op, [x], wrong.float()).verdict == "fail"
    assert truestep.check_op(op, [x], (true * (1 + resolution / 4)).float()).verdict != "fail"


def test_an_update_below_half_an_ulp_is_still_decided():
    p, g = torch.ones(1000, dtype=BF16), torch.full((1000,), 2.0**-12, dtype=BF16)
    g[0] = 1
    truestep.check_step("sgd", p, g, None, p - g / 2, None, lr=0.5).assert_passed()


def test_the_suite_gives_no_pass_for_bounds_that_are_vacuous_past_one_element():
    report = truestep.check("numpy", op="var", dtype="float32", profile="compute=e8m1,noise=false")
    assert {each.verdict for each in report.results} == {"undecided"}


def test_a_printed_report_shows_the_hazards_the_resolution_and_what_was_left_out():
    x = np.float32([[0.5, 0.25, 1, 2, 1.5, 0.1, 0.7, 7]] * 2)
    report = truestep.check_vjp("tanh", [x], np.ones_like(x), [1 - np.tanh(x) ** 2])
    assert "hazard: grad_input is far less accurate" in str(report)
    assert "resolution: grad_input " in str(report)
    report = truestep.check_vjp("multiply", [x, x], x, [x * x, None])
    assert "not judged: grad_other, which was left out" in str(report)


def test_a_step_says_that_its_state_was_not_judged():
    p = np.float32([1, 2])
    report = truestep.check_step("adagrad", p, p, None, p - 0.5, None, lr=0.5)
    assert report.verdict == "pass" and "not judged: the new state" in str(report)


@pytest.mark.parametrize("operand", [0, 1])
def test_one_zero_in_a_product_takes_no_more_memory(operand):
    def peak(inputs):
        product = inputs[0] @ inputs[1]
        tracemalloc.start()
        truestep.check_op("matmul", inputs, product).assert_passed()
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    inputs = list(np.random.default_rng(0).standard_normal((2, 320, 320), np.float32))
    usual = peak(inputs)
    inputs[operand][3, 5] = 0
    assert peak(inputs) < 1.5 * usual


@pytest.mark.parametrize("shape", [(4, 5), (200, 100)])
def test_a_true_zero_that_is_only_enclosed_needs_no_resolution(shape):
    x = normal(*shape, dtype=torch.float64)
    truestep.check_vjp("softmax", [x], torch.ones_like(x), [torch.zeros_like(x)]).assert_passed()
