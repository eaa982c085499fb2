"""−∞ and a format's lowest number are data, and what follows from them is judged."""

import math

import pytest
import torch
from torch.nn import functional

import truestep

DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16]


@pytest.fixture(params=["infinity", "lowest"])
def mask(request):
    return lambda dtype: -math.inf if request.param == "infinity" else torch.finfo(dtype).min


def normal(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def causal(size, dtype, mask):
    hidden = torch.ones(size, size, dtype=torch.bool).triu(1)
    return normal(size, size, dtype=dtype).masked_fill(hidden, mask(dtype))


def assert_decided(report):
    report.assert_passed()
    assert report.results[0].undecided == 0


@pytest.mark.parametrize("size", [64, 200])
def test_a_masked_softmax_with_rows_of_garbage_fails(size, mask):
    x = causal(size, torch.float32, mask)
    output = x.softmax(-1)
    assert_decided(truestep.check_op("softmax", [x], output))
    output[:-1] = normal(size - 1, size, seed=1)
    assert truestep.check_op("softmax", [x], output).verdict == "fail"


def test_nan_losses_of_padded_logits_fail(mask):
    x, labels = normal(64, 32), torch.arange(64) % 20
    x[:63, 20:] = mask(x.dtype)
    losses = functional.cross_entropy(x, labels, reduction="none")
    assert_decided(truestep.check_op("cross_entropy", [x, labels], losses, reduction="none"))
    losses[:63] = math.nan
    assert (
        truestep.check_op("cross_entropy", [x, labels], losses, reduction="none").verdict == "fail"
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("op", ["softmax", "log_softmax", "logsumexp"])
def test_torchs_results_and_gradients_pass(op, dtype, mask):
    x = causal(12, dtype, mask).requires_grad_()
    output = getattr(torch, op)(x, 1)
    assert_decided(truestep.check_op(op, [x], output, dim=1))
    u = normal(*output.shape, dtype=dtype, seed=1)
    (gradient,) = torch.autograd.grad(output, x, u)
    assert_decided(truestep.check_vjp(op, [x], u, [gradient], dim=1))
    gradient[3, 7] += 0.25
    assert truestep.check_vjp(op, [x], u, [gradient], dim=1).verdict == "fail"


@pytest.mark.parametrize("wrong", [0.0, -1e4, math.nan])
def test_a_mask_must_stay_one_through_a_logarithm_and_a_sum(wrong, mask):
    x, scores = causal(8, torch.float32, mask), normal(2, 8, 8, seed=1)
    for op, inputs, output in (
        ("log_softmax", [x], x.log_softmax(-1)),
        ("add", [scores, x], scores + x),
    ):
        assert_decided(truestep.check_op(op, inputs, output))
        output[..., 2, 5] = wrong
        (row,) = truestep.check_op(op, inputs, output).results
        assert row.counterexample.index[-2:] == (2, 5)


def test_masks_pass_through_ops_that_move_or_compare(mask):
    x = causal(8, torch.float32, mask)
    keep = normal(8, 8, seed=1) > 0
    for op, inputs, output, attributes in (
        ("exp", [x], x.exp(), {}),
        ("max", [x], x.amax(1), {"dim": 1}),
        ("where", [keep, x, x.T], torch.where(keep, x, x.T), {}),
    ):
        assert_decided(truestep.check_op(op, inputs, output, **attributes))
        assert truestep.check_op(op, inputs, output.clamp(min=0.5), **attributes).verdict == "fail"


def test_what_has_no_value_stays_undecided():
    x = torch.tensor([[0, -math.inf], [-math.inf, -math.inf]])
    assert truestep.check_op("softmax", [x], x.softmax(-1)).results[0].undecided == 2
    for target, attributes in (
        (torch.tensor([1]), {}),
        (torch.tensor([0]), {"label_smoothing": 0.1}),
    ):
        loss = functional.cross_entropy(x[:1], target, **attributes)
        assert (
            truestep.check_op("cross_entropy", [x[:1], target], loss, **attributes).verdict
            == "undecided"
        )


def one_hot_loss(input, target, reduction="mean"):
    """0 · −∞ is NaN."""
    chosen = functional.one_hot(target, input.shape[-1])
    losses = -(chosen * input.log_softmax(-1)).sum(-1)
    return losses if reduction == "none" else getattr(losses, reduction)()


def online_softmax(x):
    """If a whole first block is −∞, its running maximum is too, and ∞ − ∞ is NaN."""
    top, total = torch.full_like(x[..., :1], -math.inf), 0
    for block in x.split(64, -1):
        new = torch.maximum(top, block.amax(-1, keepdim=True))
        top, total = new, total * (top - new).exp() + (block - new).exp().sum(-1, keepdim=True)
    return (x - top).exp() / total


@pytest.mark.parametrize(
    ("function", "op"), [(one_hot_loss, "cross_entropy"), (online_softmax, "softmax")]
)
def test_the_suite_tries_masks(function, op):
    (row,) = truestep.check(function, op=op, dtype="float32", rank=2, without="vjp").results
    assert math.isnan(row.counterexample.got) and "float('-inf')" in row.counterexample.reproduction
