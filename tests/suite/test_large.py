"""The public checks on tensors that take the compiled arithmetic."""

import math
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from truestep import WorkLimitError, check_op, check_step, check_vjp
from truestep.judge import engines, large_elements, large_tensors
from truestep.spec.equations import average, define_rule, exp, norm
from truestep.spec.ops import shaping

DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
KINDS = {
    "normal": lambda x: x,
    "integers": lambda x: (3 * x).round(),
    "relu": torch.relu,
    "not finite": lambda x: x.masked_fill(x > 2.3, math.nan).masked_fill(x < -2.3, -math.inf),
    "zero but for NaN": lambda x: (0 * x).masked_fill(x == x.max(), math.nan),
}


@define_rule("m")
def normalised(p, g, state, *, lr=0.25):
    m = average(state.m, g, 0.5)
    return p - lr * m / norm(g), {"m": m}


@define_rule()
def multiplicative(p, g, state, *, lr=0.25):
    return p * exp(-lr * g), {}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def draw(shape, dtype, kind="normal"):
    return KINDS[kind](torch.randn(shape, dtype=torch.float64)).to(dtype)


def summary(report):
    (row,) = report.results
    if found := row.counterexample:
        return row.verdict, found.output, found.index, found.got
    return row.verdict, row.elements, row.undecided


def on_both_paths(check):
    """Asserts that a small case gets one answer from each arithmetic, and gives it."""
    answers = []
    for most_exact in (0, math.inf):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(engines, "most_interpreted", lambda assumptions, most=most_exact: most)
            patch.setattr(engines, "MOST_WHOLE", most_exact)
            patch.setattr(large_elements, "_SAMPLED", 8)
            answers.append(summary(check()))
    assert answers[0] == answers[1]
    return answers[0]


def torch_step(optimizer, param, grad):
    """Takes a step, and gives the arrays that `check_step` takes."""
    param.grad = grad
    old, state = param.clone(), {name: x.clone() for name, x in optimizer.state[param].items()}
    optimizer.step()
    return old, grad, state, param, optimizer.state[param]


@pytest.mark.sampled(5)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("name", "options"), [("SGD", {"momentum": 0.5}), ("Adam", {"eps": 0.0}), ("Adagrad", {})]
)
def test_steps_get_the_exact_answers(name, options, dtype):
    for kind in KINDS:
        param = draw((12, 10), dtype).T
        optimizer = getattr(torch.optim, name)([param], lr=0.25, **options)
        for _ in range(2):
            arrays = torch_step(optimizer, param, draw((10, 24), dtype, kind)[:, ::2])
            check = partial(check_step, name.lower(), *arrays, lr=0.25, **options)
            assert on_both_paths(check)[0] != "fail"


@pytest.mark.sampled(3)
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("op", "function", "shapes", "attributes"),
    [
        ("relu", torch.relu, [(9, 8)], {}),
        ("maximum", torch.maximum, [(9, 8), (8,)], {}),
        ("softmax", torch.softmax, [(9, 8)], {"dim": 0}),
        ("linear", F.linear, [(9, 8), (7, 8), (7,)], {}),
        ("max_pool2d", F.max_pool2d, [(1, 1, 8, 8)], {"kernel_size": 2}),
    ],
)
def test_ops_get_the_exact_answers(op, function, shapes, attributes, dtype):
    for kind in KINDS:
        inputs = [draw(shape, dtype, kind).requires_grad_() for shape in shapes]
        output = function(*inputs, **attributes)
        cotangent = draw(output.shape, dtype)
        gradients = torch.autograd.grad(output, inputs, cotangent)
        on_both_paths(partial(check_op, op, inputs, output, **attributes))
        on_both_paths(partial(check_vjp, op, inputs, cotangent, gradients, **attributes))


def test_an_element_that_is_nan_is_not_one_that_should_change():
    param, grad = draw(5000, torch.float32), draw(5000, torch.float32, "zero but for NaN")
    assert summary(check_step("sgd", param, grad, None, param - grad, None)) == ("pass", 5000, 1)


def test_nor_is_one_whose_true_value_is_undefined():
    base, exponent = torch.zeros(100), torch.full((100,), 1.5)
    base[7] = -2
    check = partial(check_op, "power", (base, exponent), base**exponent)
    assert on_both_paths(check) == ("pass", 100, 1)
    param, grad, squares = torch.ones(100), torch.zeros(100), base
    check = partial(check_step, "adagrad", param, grad, {"step": 1, "sum": squares}, param, None)
    assert on_both_paths(check) == ("pass", 100, 1)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_one_moved_element_is_found_in_a_transposed_tensor(dtype):
    param, options = draw((500, 300), dtype).T, {"lr": 0.25, "betas": (0.5, 0.75), "eps": 1e-3}
    arrays = torch_step(torch.optim.AdamW([param], **options), param, draw((300, 500), dtype))
    assert summary(check_step("adamw", *arrays, **options)) == ("pass", 450_000, 0)
    param[299, 7] += 100 * torch.finfo(dtype).eps
    found = summary(check_step("adamw", *arrays, **options))
    assert found == ("fail", "param", (299, 7), param[299, 7].item())


def test_the_cause_of_a_fault_is_named():
    param, grad = draw((2, 400, 400), torch.float32)
    report = check_step("sgd", param, grad, None, param - grad, None, lr=1, weight_decay=0.5)
    assert "it steps as if weight_decay were 0" in report.results[0].counterexample.causes


def test_one_moved_element_of_a_product_is_found():
    a, b = draw((3, 40, 50), torch.float32), draw((30, 50), torch.float32).T
    product = a @ b
    assert summary(check_op("matmul", (a, b), product)) == ("pass", 3600, 0)
    product[2, 5, 29] += 0.01
    assert summary(check_op("matmul", (a, b), product))[:3] == ("fail", "output", (2, 5, 29))


def test_a_vjp_with_every_gradient_left_out_is_undecided():
    x = draw((200, 200), torch.float32)
    assert summary(check_vjp("add", (x, x), x, (None, None))) == ("undecided", 0, 0)


@pytest.mark.parametrize("dtype", [torch.float8_e5m2, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("op", ["softmax", "logsumexp"])
def test_an_exponential_that_may_be_off_by_its_whole_size(op, dtype):
    """Eight ulps of an 8-bit accumulator are that much."""
    x = draw((12, 6), dtype, "integers")
    output = getattr(torch, op)(x.double(), 1).to(dtype)
    assert on_both_paths(partial(check_op, op, (x,), output, dim=1, profile="loose"))[0] != "fail"


def test_a_rule_with_an_exponential():
    param, grad = draw((2, 10, 12), torch.float32)
    new = param * torch.exp(-grad / 4)
    check = partial(check_step, multiplicative, param, grad, None, new, None)
    assert on_both_paths(check) == ("pass", 120, 0)
    new[3, 4] *= 1.001
    assert on_both_paths(check)[:3] == ("fail", "param", (3, 4))


@pytest.mark.parametrize("rounding", ["nearest", "stochastic", "kahan"])
def test_a_rule_that_reduces(rounding, monkeypatch):
    def check(shape):
        param, grad = draw((2, *shape), torch.bfloat16)
        new = (param.double() - grad.double() / 8 / grad.double().norm()).bfloat16()
        profile = f"rounding={rounding}"
        return new, partial(check_step, normalised, param, grad, None, new, None, profile=profile)

    assert on_both_paths(check((10, 12))[1]) == ("pass", 120, 0)
    monkeypatch.setattr(large_tensors, "_MOST_EXACT", 0)
    monkeypatch.setattr(engines, "MOST_WHOLE", 0)
    new, large = check((100, 120))
    assert summary(large()) == ("pass", 12_000, 0)
    new[3, 4] += 1
    assert summary(large())[:3] == ("fail", "param", (3, 4))


def test_an_additive_mask_needs_no_exact_arithmetic(monkeypatch):
    monkeypatch.setattr(large_tensors, "_MOST_EXACT", 0)
    scores, mask = draw((200, 200), torch.float32), torch.zeros(200)
    mask[100:] = torch.finfo(torch.float32).min
    assert summary(check_op("add", (scores, mask), scores + mask)) == ("pass", 40_000, 0)


def test_too_much_for_the_exact_arithmetic_is_refused_before_it_starts(monkeypatch):
    logits, targets = 1000 * draw((30, 30), torch.float32), torch.rand(30, 30)
    loss = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    monkeypatch.setattr(engines, "MOST_WHOLE", 0)
    monkeypatch.setattr(large_tensors, "_MOST_EXACT", 2000)
    monkeypatch.setattr(large_tensors, "expect", None)
    with pytest.raises(WorkLimitError, match="check a slice"):
        check_op("bce_with_logits", (logits, targets), loss, reduction="none")


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
def test_a_caller_that_flushes_subnormals_gets_no_false_alarm(dtype):
    small, large = draw((10, 12), dtype) * torch.finfo(dtype).tiny, draw((10, 12), dtype) * 1024
    checks = [
        partial(check_op, "matmul", (small, large.T), small @ large.T),
        partial(check_step, "sgd", 0 * small, small, None, -1024 * small, None, lr=1024),
    ]
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU cannot flush")
    try:
        # Most of those gradients may be read as 0, so the step can earn no pass.
        assert [on_both_paths(each)[0] for each in checks] == ["pass", "undecided"]
        assert sys.float_info.min / 2 == 0
    finally:
        torch.set_flush_denormal(False)


def test_checks_in_several_threads():
    def check(dtype):
        param, grad = np.random.default_rng(0).standard_normal((2, 300_000)).astype(dtype)
        return summary(check_step("sgd", param, grad, None, param - grad / 2, None, lr=0.5))

    with ThreadPoolExecutor(2) as pool:
        assert set(pool.map(check, [np.float32, np.float64] * 2)) == {("pass", 300_000, 0)}


def test_memory_does_not_grow_with_a_step():
    def peak(rows):
        row = np.random.default_rng(0).standard_normal((2, 1024), np.float32)
        param, grad, new = (np.broadcast_to(x, (rows, 1024)) for x in (*row, row[0] - row[1]))
        tracemalloc.start()
        try:
            assert check_step("sgd", param, grad, None, new, None, lr=1).verdict == "pass"
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(2**15) < peak(2**12) + 2**24  # which is half a byte for each further element


@pytest.mark.parametrize("padding", [None, 3, -1])
def test_the_gradient_of_an_embedding_of_a_vocabulary_is_judged(padding):
    rng = np.random.default_rng(0)
    index, weight = np.minimum(rng.zipf(1.2, (4, 64)), 8191), np.zeros((8192, 48), np.float32)
    u, gradient = rng.standard_normal((4, 64, 48), np.float32), np.zeros_like(weight)
    np.add.at(gradient, index, u)
    gradient[[] if padding is None else padding] = 0
    assert weight.size * np.bincount(index.ravel()).max() > shaping._MOST_SENT_BACK

    def verdict(got):
        report = check_vjp("embedding", (index, weight), u, (None, got), padding_idx=padding)
        return report.verdict

    assert verdict(gradient) == "pass"
    for row in (0, 1, 3, -1):
        wrong = gradient.copy()
        wrong[row, 5] += 1e-3
        assert verdict(wrong) == "fail"
