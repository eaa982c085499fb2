"""Gates, rope, group norm and the losses, as models and kernels hold their arguments."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import truestep
from truestep.spec.equations import define_op, sigmoid


def forward(target, op, without=(), **more):
    given = {"dtype": "float32", "budget": 0, "without": ["vjp", *without], **more}
    (row,) = truestep.check(target, op=op, **given).results
    return row


def packed(x):
    a, b = x.chunk(2, -1)
    return functional.silu(a) * b


def gate_last(x):
    a, b = x.chunk(2, -1)
    return a * functional.silu(b)


def llama(q, cos, sin):
    a, b = q.chunk(2, -1)
    return q * cos + torch.cat([-b, a], -1) * sin


def neox(q, cos, sin):
    turned, rest = q.tensor_split([cos.shape[-1]], -1)
    return torch.cat([llama(turned, cos, sin), rest], -1)


def complex_pairs(x, cos, sin):
    pairs = torch.complex(x[..., ::2], x[..., 1::2])
    turns = torch.complex(cos, sin).expand_as(pairs)
    assert 2 * cos.shape[-1] == x.shape[-1]
    return torch.view_as_real(pairs * turns).flatten(-2)


def positions_first(x, cos, sin):
    assert x.ndim == 4 and cos.shape == (x.shape[1], x.shape[3] // 2)
    return llama(x, cos.tile(2)[:, None], sin.tile(2)[:, None])


def first_batchs_tables(x, cos, sin):
    """As a kernel that takes a pointer to (positions, columns), and checks no shape."""
    shape = (*x.shape[-2:-1], cos.shape[-1])
    return llama(
        x,
        *(
            each.flatten()[torch.arange(np.prod(shape)) % each.numel()].view(shape)
            for each in (cos, sin)
        ),
    )


def fused_loss(_input, weight, target, bias=None, lse_square_scale=0.0, softcap=None):
    logits = functional.linear(_input, weight, bias)
    logits = softcap * (logits / softcap).tanh() if softcap else logits
    z = lse_square_scale * logits[target != -100].logsumexp(-1).square().mean()
    return functional.cross_entropy(logits.view(-1, len(weight)), target.flatten()) + z


@pytest.mark.parametrize(
    ("target", "op", "given", "note"),
    [
        (packed, "swiglu", {}, "no up"),
        (lambda a, b: functional.silu(a) * b, "swiglu", {}, "gate is a, up is b"),
        (gate_last, "swiglu", {"options": {"gate_half": "second"}}, "gate_half=second"),
        (packed, "swiglu", {"sizes": {"features": "8n"}}, "features is a multiple of 8"),
        (llama, "rope", {}, "not taken: tables of half width"),
        (llama, "rope", {"sizes": {"head_dim": 16}}, "head_dim is 16"),
        (neox, "rope", {"options": {"repeated": True}}, "repeated=True"),
        (complex_pairs, "rope", {"options": {"interleaved": True}}, "tables of full width"),
        (positions_first, "rope", {}, "the positions before the heads"),
        (first_batchs_tables, "rope", {"without": ["batched-tables"]}, "by batch or head"),
        (nn.GroupNorm(2, 6), "group_norm", {}, "num_groups=2"),
        (nn.KLDivLoss(reduction="batchmean"), "kl_div", {}, "reduction=batchmean"),
        (fused_loss, "linear_cross_entropy", {}, "z_loss is lse_square_scale"),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_a_target_is_bound_and_passes(target, op, given, note):
    row = forward(target, op, **given)
    assert row.verdict == "pass", row
    assert note in "; ".join(row.notes)


def test_tables_that_are_misread_fail_unless_they_are_left_out():
    assert forward(first_batchs_tables, "rope").verdict == "fail"
    with pytest.raises(truestep.UsageError, match="leaves rope no tables"):
        forward(llama, "rope", ["half-tables", "full-tables"])


@pytest.mark.parametrize(
    ("target", "op", "hint"),
    [
        (gate_last, "swiglu", "gate_half=second"),
        (lambda a, b: a * functional.silu(b), "swiglu", "gate and up the other way round"),
        (neox, "rope", "repeated=True"),
        (complex_pairs, "rope", "interleaved=True"),
        (lambda x, t: functional.kl_div(x, t, reduction="batchmean"), "kl_div", "batchmean"),
    ],
)
def test_another_reading_is_named(target, op, hint):
    with pytest.raises(truestep.UsageError, match=hint):
        forward(target, op)


def test_an_op_of_ones_own_may_have_a_built_in_ones_name():
    @define_op
    def swiglu(gate, up):
        return gate * sigmoid(1.702 * gate) * (up + 1)

    def kernel(gate, up):
        return gate * torch.sigmoid(1.702 * gate) * (up + 1)

    assert [forward(kernel, op).verdict for op in (swiglu, "swiglu", swiglu)] == [
        "pass",
        "fail",
        "pass",
    ]
