"""A pass is a promise that a fault would have shown, and each output earns it alone."""

import tracemalloc

import numpy as np
import pytest
import torch
from torch.nn import functional

import truestep

BF16 = torch.bfloat16


def normal(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def attention_inputs(*shape):
    return [normal(*shape, dtype=BF16, seed=seed) for seed in range(3)]


def gradients(function, inputs, cotangent):
    leaves = [each.clone().requires_grad_() for each in inputs]
    return list(torch.autograd.grad(function(*leaves), leaves, cotangent))


def test_attention_with_half_of_its_rows_zero_is_no_pass():
    inputs = attention_inputs(256, 128)
    output = functional.scaled_dot_product_attention(*inputs, is_causal=True)
    output[128:] = 0
    (row,) = truestep.check_op("attention", inputs, output, is_causal=True).results
    assert row.verdict == "undecided" and "wider than its values" in row.reason


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("factor", "scale"), [(1.1, None), (1, 1.05 / 8)])
def test_attention_that_is_some_percent_off_is_no_pass(factor, scale):
    inputs = attention_inputs(2, 256, 64)
    output = functional.scaled_dot_product_attention(*inputs, is_causal=True, scale=scale) * factor
    assert truestep.check_op("attention", inputs, output, is_causal=True).verdict != "pass"


@pytest.mark.parametrize("width", [16, 128])
def test_a_sharp_input_gradient_earns_nothing_for_the_weights(width):
    x, u = (normal(16384, width, dtype=BF16, seed=seed) for seed in range(2))
    inputs = [x, normal(width, dtype=BF16, seed=2)]

    def norm(x, weight):
        return functional.rms_norm(x.float(), (width,), weight.float(), 1e-5).to(BF16)

    by_x, _ = gradients(norm, inputs, u)
    _, partial = gradients(norm, [x[2048:], inputs[1]], u[2048:])
    (row,) = truestep.check_vjp("rms_norm", inputs, u, [by_x, partial], eps=1e-5).results
    assert row.verdict == "undecided" and "grad_weight" in row.reason


def long_softmax(is_wrong):
    x = normal(128256, dtype=BF16)
    return "softmax", [x], (x.float().softmax(-1) * (1.05 if is_wrong else 1)).to(BF16), {}


def long_cross_entropy(is_wrong):
    x, labels = normal(16, 50257), torch.arange(16) * 3000
    loss = functional.cross_entropy(x[:, : -81 if is_wrong else None], labels)
    return "cross_entropy", [x, labels], loss, {}


def long_product(is_wrong, dtype=torch.float32):
    a, b = normal(8, 65536, dtype=dtype), normal(65536, 8, dtype=dtype, seed=1)
    stop = -64 if is_wrong else None
    return "matmul", [a, b], (a[:, :stop].float() @ b[:stop].float()).to(dtype), {}


def long_mean(is_wrong):
    x = normal(4, 10**5).abs()
    return "mean", [x], x[:, : -16 if is_wrong else None].sum(1) / 10**5, {"dim": 1}


@pytest.mark.parametrize("make", [long_softmax, long_cross_entropy, long_product, long_mean])
def test_a_fault_that_a_wide_bound_hides_is_undecided_and_the_right_result_passes(make):
    op, inputs, wrong, attributes = make(True)
    (row,) = truestep.check_op(op, inputs, wrong, **attributes).results
    assert row.verdict == "undecided" and "what an accurate evaluation can have" in row.reason
    truestep.check_op(op, inputs, make(False)[2], **attributes).assert_passed()


def test_dropped_terms_are_not_blamed_on_the_accumulator_alone():
    op, inputs, wrong, _ = long_product(True)
    (hazard,) = truestep.check_op(op, inputs, wrong).results[0].hazards
    assert "terms left out" in hazard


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
    report = truestep.check("numpy", op="var", dtype="float32", profile="compute=e8m1")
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
