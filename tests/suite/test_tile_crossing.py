"""The suite crosses tiles on every axis at once, and shrinks to the least size that fails."""

import pytest
import torch
from torch.nn import functional

import truestep
from truestep.core.op_table import OPS
from truestep.suite.inputs.large_cases import tiled_cases


def failure_of(function, op, dtype="bfloat16", **more):
    (row,) = truestep.check(function, op=op, dtype=dtype, without="vjp", **more).results
    assert row.verdict == "fail"
    return row.counterexample


@pytest.mark.parametrize("op", OPS)
def test_each_op_has_a_case_with_two_long_axes(op):
    shapes = [x for case in tiled_cases(OPS[op]) for x in case.shapes if x]
    least = 32 if op == "conv2d" else 128
    assert any(sum(size > least and size % 16 > 0 for size in each) > 1 for each in shapes)


def test_a_third_tile_of_256_on_both_axes_is_reached():
    def softmax(x):
        y = x.float().softmax(-1)
        if x.ndim == 2:
            y[512:, 512:] *= 1.5
        return y.to(x.dtype)

    found = failure_of(softmax, "softmax")
    assert found.shapes == [(513, 513)] and found.index == (512, 512)
    assert found.maps[0].shape == (515, 521)
    assert len(found.reproduction) < 2000
    exec(
        found.reproduction.replace("import", "#"),
        {"torch": torch, "softmax": softmax, "target": softmax},
    )


def test_a_product_shrinks_on_each_of_its_axes():
    def product(a, b):
        is_long = a.ndim == b.ndim == 2 and len(a) > 64 and len(b) > 128 and b.shape[1] > 32
        stop = -1 if is_long else None
        return (a[..., :stop].float() @ b[:stop].float()).to(a.dtype) if is_long else a @ b

    assert failure_of(product, "matmul").shapes == [(65, 129), (129, 33)]


def test_a_row_as_long_as_a_vocabulary_is_tried():
    def cross_entropy(x, target, reduction="mean"):
        x = x.float()
        if x.ndim == 2 and x.shape[1] > 2**15 and not target.is_floating_point():
            losses = x[:, : 2**15].logsumexp(1) - x.gather(1, target[:, None])[:, 0]
            return losses if reduction == "none" else getattr(losses, reduction)()
        return functional.cross_entropy(x, target, reduction=reduction)

    assert 2**15 < failure_of(cross_entropy, "cross_entropy", "float32").shapes[0][1] < 2**15 + 64


@pytest.mark.full
def test_attention_whose_scale_is_two_percent_off_fails_in_bfloat16():
    def attention(q, k, v):
        scale = 1.02 / q.shape[-1] ** 0.5
        return ((q.float() @ k.float().mT * scale).softmax(-1) @ v.float()).to(q.dtype)

    assert failure_of(attention, "attention", budget=0).basis == "noise"
