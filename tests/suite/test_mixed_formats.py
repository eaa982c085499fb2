"""Each input and each output has its own format."""

import jax.numpy as jnp
import pytest
import torch
from torch.nn import functional

import truestep

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


def normal(*shape, dtype=F32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def verdicts(op, inputs, output, factor=1.25, **more):
    """On the output, and on one that is so many times as large."""
    wrong = (output.float() * factor).to(output.dtype)
    return [truestep.check_op(op, inputs, each, **more).verdict for each in (output, wrong)]


def test_a_float32_loss_from_bfloat16_logits():
    x, labels = normal(32, 1000, dtype=BF16), torch.arange(32)
    loss = functional.cross_entropy(x.float(), labels)
    assert verdicts("cross_entropy", [x, labels], loss) == ["pass", "fail"]
    sharp = verdicts("cross_entropy", [x, labels], loss, 1.001, profile="compute=float32")
    assert sharp == ["pass", "fail"]


@pytest.mark.sampled(3)
@pytest.mark.parametrize("weights", [BF16, F32], ids=str)
@pytest.mark.parametrize("shape", [(16, 32), (256, 512)])
def test_a_float32_weight_gradient_is_held_to_float32(shape, weights):
    x, u = (normal(*shape, dtype=BF16, seed=seed) for seed in range(2))
    weight = normal(shape[1], seed=2).to(weights)
    leaves = [each.float().requires_grad_() for each in (x, weight)]
    output = functional.rms_norm(leaves[0], shape[1:], leaves[1], 1e-5)
    by_x, by_weight = torch.autograd.grad(output, leaves, u.float())

    def verdict(gradient, profile):
        given = [by_x.to(BF16), gradient]
        return truestep.check_vjp(
            "rms_norm", [x, weight], u, given, eps=1e-5, profile=profile
        ).verdict

    assert [verdict(by_weight, each) for each in (None, "compute=float32")] == ["pass", "pass"]
    assert verdict(by_weight.to(BF16).float(), "compute=float32") == "fail"


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_linear_under_autocast(dtype):
    inputs = [
        normal(*x, seed=at).requires_grad_() for at, x in enumerate([(32, 64), (48, 64), (48,)])
    ]
    with torch.autocast("cpu", dtype):
        output = functional.linear(*inputs)
    assert verdicts("linear", inputs, output.detach()) == ["pass", "fail"]
    u = normal(32, 48, dtype=dtype, seed=3)
    truestep.check_vjp("linear", inputs, u, torch.autograd.grad(output, inputs, u)).assert_passed()


@pytest.mark.parametrize("other", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
@pytest.mark.parametrize("result", [BF16, F32], ids=str)
def test_fp8_in_and_a_wider_format_out(other, result):
    a, b = normal(32, 256, dtype=torch.float8_e4m3fn), normal(256, 16, dtype=other, seed=1)
    product = (a.float() @ b.float()).to(result)
    assert verdicts("matmul", [a, b], product, 1.02) == ["pass", "fail"]
    assert "input in float8_e4m3fn" in str(truestep.check_op("matmul", [a, b], product))


def test_formats_of_which_neither_holds_the_other():
    a, b = normal(64, dtype=F16), normal(64, dtype=BF16, seed=1)
    for product in (a * b, a * b.to(F16), a.to(BF16) * b):
        assert verdicts("multiply", [a, b], product) == ["pass", "fail"]


def test_a_result_of_integers_fails():
    x = torch.tensor([1.0, 2.0])
    (row,) = truestep.check_op("relu", [x], x.long()).results
    assert row.counterexample.kind == "wrong form"


def test_the_suite_takes_a_wider_result_and_gives_it_a_cotangent_in_that_format():
    def total(x):
        return jnp.sum(x.astype(jnp.float32), -1)

    settings = {"options": {"dim": -1}, "rank": 2, "library": "jax", "budget": 0}
    report = truestep.check(total, op="sum", dtype="bfloat16", **settings)
    assert [each.verdict for each in report.results] == ["pass", "pass"]
    assert "output is in float32" in report.results[0].notes


def test_the_suite_takes_autocast_and_says_what_precision_was_checked():
    def linear(input, weight, bias=None):
        with torch.autocast("cpu", BF16):
            return functional.linear(input, weight, bias)

    report = truestep.check(linear, op="linear", dtype="float32", budget=0)
    assert [each.verdict for each in report.results] == ["pass", "pass"]
    assert "output is in bfloat16, and so was held only to that precision" in str(report)


def test_the_suite_fails_a_gradient_that_is_narrower_than_its_input():
    def negate(input):
        return -input

    negate.vjp = lambda u, input: (-u).astype("float16")
    forward, vjp = truestep.check(negate, op="negate", dtype="float32", budget=0).results
    assert (forward.verdict, vjp.reason) == ("pass", "grad_input has dtype float16, not float32")


def test_attention_in_float32_may_store_the_operands_of_its_products():
    inputs = [normal(1, 2, 256, 64, dtype=BF16, seed=seed) for seed in range(3)]
    output = functional.scaled_dot_product_attention(*inputs, is_causal=True)
    settings = {"is_causal": True, "profile": "compute=float32"}
    truestep.check_op("attention", inputs, output, **settings).assert_passed()
    first = [each[..., :24, :] for each in (*inputs, output)]
    assert truestep.check_op("attention", first[:3], first[3] * 1.1, **settings).verdict == "fail"


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_so_may_one_that_scales_its_query_first_and_its_backward(dtype):
    q, k, v, u = (normal(12, 3, dtype=dtype, seed=seed).float() for seed in range(4))

    def stored(x):
        return x.to(dtype).float()

    shares = (stored(q / 3**0.5) @ k.T).softmax(-1)
    output, inputs = (stored(shares) @ v).to(dtype), [each.to(dtype) for each in (q, k, v)]
    truestep.check_op("attention", inputs, output, profile="compute=float32").assert_passed()
    by_scores = stored(shares * (u @ v.T - (u * output).sum(-1, keepdim=True)))
    gradients = [by_scores @ k / 3**0.5, by_scores.T @ q / 3**0.5, stored(shares).T @ u]
    given = (inputs, u.to(dtype), [each.to(dtype) for each in gradients])
    (row,) = truestep.check_vjp("attention", *given, profile="compute=float32").results
    assert row.verdict != "fail" and row.undecided == 0 and row.resolution["grad_value"] < 0.25
