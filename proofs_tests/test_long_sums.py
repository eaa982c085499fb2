"""The noise of long sums: any order conforms on any data, and a narrow format is named."""

from functools import partial

import numpy as np
import pytest
import torch
from extent import SEEDS
from long_sums import (
    BF16,
    CORRECT,
    DTYPES,
    KINDS,
    NARROWED,
    blas,
    from_narrowed,
    narrowed,
    operands,
    split_k,
    tensor_core,
)

import truestep

TF32 = "inputs were rounded to 10 fraction bits, as in TF32"
tf32_product = partial(from_narrowed, fraction_bits=10)


def judged(kernel, a, b, profile=None):
    with np.errstate(all="ignore"):
        got = kernel(a, b)
    (row,) = truestep.check_op("matmul", (a, b), got, profile=profile).results
    return row


@pytest.mark.sampled(2)
@pytest.mark.parametrize("kind", KINDS)
def test_no_order_of_a_sum_fails(kind):
    for seed in SEEDS:
        for dtype in DTYPES:
            a, b = operands(kind, dtype, 2048 if dtype == np.float32 else 512, seed, size=8)
            profiles = {x: "tensor_cores=true" if x is tensor_core else None for x in CORRECT}
            if dtype == np.float32:  # tensor cores take no such operands
                del profiles[tensor_core]
            rows = {x.__name__: judged(x, a, b, each) for x, each in profiles.items()}
            assert [
                (name, x.dtype, x.reason) for name, x in rows.items() if x.verdict == "fail"
            ] == []


@pytest.mark.parametrize("kind", ["rise and fall", "on a pedestal", "positive"])
def test_a_truncating_accumulator_conforms_on_a_gpu(kind):
    a, b = operands(kind, np.float16, 16384, 3, size=8)
    assert judged(tensor_core, a, b, "cuda").verdict != "fail"


def running_mean(x):
    mean = np.zeros(len(x), x.dtype)
    for count, column in enumerate(x.T, 1):
        mean += (column - mean) / count
    return mean


@pytest.mark.sampled(2)
@pytest.mark.parametrize("kind", KINDS)
def test_no_form_of_a_mean_fails(kind):
    for seed in SEEDS:
        x = np.resize(operands(kind, np.float32, 6000, seed, size=8)[0], (64, 6000))
        with np.errstate(all="ignore"):
            means = x.mean(1), (x / 6000).cumsum(1)[:, -1], running_mean(x)
        reports = [truestep.check_op("mean", (x,), each, dim=1) for each in means]
        assert [str(each) for each in reports if each.verdict == "fail"] == []


@pytest.mark.parametrize("name", NARROWED)
def test_narrowed_code_fails_and_is_named(name):
    dtype, kernel, words = NARROWED[name]
    length = 1024 if name in ("float16, split-K", "float16, 8 blocks") else 4096
    for seed in SEEDS:
        row = judged(kernel, *operands("normal", dtype, length, seed))
        assert row.verdict == "fail" and words in row.counterexample.causes[0]


@pytest.mark.parametrize(
    ("name", "profile"),
    [
        ("TF32, rounded", "accumulator=tf32"),
        ("TF32, truncated", "compute=tf32,tensor_cores=true"),
        ("bfloat16 inputs", "compute=bfloat16"),
        ("float32 inputs", "compute=float32"),
        ("float32 accumulator", "accumulator=float32"),
        ("float16, sequential", "loose"),
        ("bfloat16, blocks of 16", "accumulator=bfloat16"),
        ("bfloat16, split-K", "partial_sums=bfloat16"),
    ],
)
def test_a_declared_format_conforms(name, profile):
    dtype, kernel, _ = NARROWED[name]
    for kind in ("normal", "positive", "constant rows"):
        assert judged(kernel, *operands(kind, dtype, 256, 0), profile).verdict != "fail"


@pytest.mark.parametrize(
    "profile", ["accumulator=e20m4000", "compute=binary128", "strict", "accumulator=float32"]
)
def test_another_profile_still_tells_right_from_narrowed(profile):
    a, b = operands("normal", np.float64, 256, 0)
    assert judged(blas, a, b, profile).verdict == "pass"
    assert judged(tf32_product, a, b, profile).counterexample.causes[0] == TF32


def test_a_few_wrong_elements_are_no_accumulator():
    def product(a, b):
        got = blas(a, b)
        got[0, :3] += 1
        return got

    found = judged(product, *operands("normal", np.float32, 1024, 0)).counterexample
    assert (found.region, found.causes, found.looser_profile) == ("output[0, 0:3]", [], None)


def test_sums_that_are_not_finite_do_not_hide_the_rest():
    assert judged(tf32_product, *operands("not finite", np.float32, 1024, 0)).verdict == "fail"


# The shapes and the attributes.
CALLS = {
    "matmul": ([(3, 96, 80), (80, 72)], {}),
    "linear": ([(2, 48, 128), (80, 128), (80,)], {}),
    "conv2d": ([(2, 32, 15, 15), (48, 16, 3, 3), (48,)], {"padding": 1, "stride": 2, "groups": 2}),
    "sum": ([(20, 64, 30)], {"dim": (0, 2)}),
    "mean": ([(300, 64)], {"dim": 0}),
}


def verdicts_of_torch(op, dtype, change):
    shapes, attributes = CALLS[op]
    function = getattr(torch.nn.functional, op, None) or getattr(torch, op)
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(each, generator=generator).to(dtype) for each in shapes]
    seen = [change(each).requires_grad_() for each in inputs]
    output = function(*seen, **attributes)
    cotangent = torch.randn(output.shape, generator=generator).to(dtype)
    gradients = torch.autograd.grad(output, seen, change(cotangent))
    forward = truestep.check_op(op, inputs, output, **attributes)
    return forward.verdict, truestep.check_vjp(
        op, inputs, cotangent, gradients, **attributes
    ).verdict


def to_tf32(tensor):
    return torch.from_numpy(narrowed(tensor.detach().numpy(), 10))


@pytest.mark.parametrize("op", CALLS)
def test_each_op_and_its_gradients_are_covered(op):
    assert verdicts_of_torch(op, torch.float32, to_tf32) == ("fail", "fail")
    assert verdicts_of_torch(op, torch.float32, torch.clone) == ("pass", "pass")


def test_parts_that_the_spec_lets_be_stored_conform():
    """A broadcast operand's gradient may be stored for each batch; a plain product's may not."""
    a, b = operands("normal", BF16, 1024, 0)
    got = split_k(a, b, BF16)
    inputs, cotangent = (a.T.reshape(8, 128, 16), np.ones((16, 16), BF16)), b.reshape(8, 128, 16)
    assert truestep.check_vjp("matmul", inputs, cotangent, [None, got]).verdict == "pass"
    assert truestep.check_op("matmul", (a, b), got).verdict == "fail"


def tf32_when_large(input, other):
    """As libraries do, which keep their tensor cores for large calls."""
    if min(input.ndim, other.ndim) < 2 or min(*input.shape, *other.shape) < 64:
        return input @ other
    return (input + (to_tf32(input) - input).detach()) @ (other + (to_tf32(other) - other).detach())


@pytest.mark.full
def test_the_suite_names_the_flag_that_narrows_large_calls():
    forward, vjp = truestep.check(tf32_when_large, op="matmul", dtype="float32").results
    assert (forward.verdict, vjp.verdict) == ("fail", "fail")
    assert any("allow_tf32" in each for each in forward.counterexample.causes)


def test_what_only_aligned_sizes_meet_is_judged_too():
    def product(input, other):
        is_aligned = other.shape == (1024, 128)
        return (tf32_when_large if is_aligned else torch.matmul)(input, other)

    (row,) = truestep.check(product, op="matmul", dtype="float32", without="vjp").results
    assert (row.verdict, row.counterexample.causes[0]) == ("fail", TF32)


def test_a_target_may_refuse_the_longest_sums():
    def product(input, other):
        if input.shape[-1:] == (1024,):
            raise MemoryError("too large")
        return input @ other

    (row,) = truestep.check(product, op="matmul", dtype="float32", without="vjp").results
    assert row.verdict == "pass" and "it raises on an input of shape (128, 1024)" in str(row)


@pytest.mark.parametrize("period", [7, 31, 61])
def test_a_float64_sum_of_repeating_rows_may_be_taken_in_any_order(period):
    x = np.tile(np.random.default_rng(period).standard_normal((period, 8)), (50_000 // period, 1))
    for total in (x.cumsum(0)[-1], x.T.copy().sum(1)):
        assert truestep.check_op("sum", [x], total, dim=0).verdict == "pass"
