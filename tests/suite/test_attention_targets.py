"""`check` of a user's attention: how its arguments bind, and that each is held to its meaning."""

import math

import numpy as np
import pytest
import torch
from attention_kernels import attention
from reproductions import printed_by
from torch.nn import functional

import truestep

ARGUMENTS = ("attn_mask", "dropout_p", "enable_gqa", "alignment", "window", "softcap")


def rows(kernel, dtype="float32", without="vjp", **more):
    report = truestep.check(kernel, op="attention", dtype=dtype, without=without, budget=0, **more)
    return report.results


def planted(fault):
    def kernel(
        query,
        key,
        value,
        attn_mask=None,
        dropout_p=0.0,
        is_causal=False,
        scale=None,
        enable_gqa=False,
        alignment="top_left",
        window=None,
        softcap=None,
    ):
        more = dict(zip(ARGUMENTS[2:], (enable_gqa, alignment, window, softcap), strict=True))
        given = query, key, value, attn_mask, dropout_p, is_causal
        return attention(*given, scale=scale, fault=fault, **more)

    return kernel


def test_a_kernel_with_every_argument_passes():
    forward, vjp = rows(planted(None), "bfloat16", None)
    assert (forward.verdict, vjp.verdict) == ("pass", "pass")
    assert "grad_attn_mask" in vjp.resolution
    assert not any("refused" in x or x.startswith("not ") for x in vjp.notes)


FAULTS = {
    "no boolean mask": None,
    "no additive mask": None,
    "only the mask's infinities": None,
    "an empty row averages": None,
    "tiled heads": "enable_gqa",
    "no alignment": "alignment",
    "no window": "window",
    "one more in the window": "window",
    "no softcap": "softcap",
    "cap after the mask": "softcap",
    "no dropout": "dropout_p",
    "p is what is kept": "dropout_p",
    "no rescaling": "dropout_p",
}


@pytest.mark.sampled(5)
@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_caught_in_bfloat16(fault):
    (row,) = rows(planted(fault), "bfloat16")
    assert row.verdict == "fail"
    found = row.counterexample
    assert FAULTS[fault] in found.options[0] if FAULTS[fault] else len(found.shapes) == 4
    assert any("empty-rows" in x for x in row.notes) == ("empty" in fault)
    assert any("window - 1" in x for x in found.causes) == ("one more" in fault)


@pytest.mark.full
def test_a_gradient_that_skips_the_cap_fails():
    forward, vjp = rows(planted("straight through the cap"), "bfloat16", None)
    assert (forward.verdict, vjp.verdict) == ("pass", "fail")


def test_a_reproduction_of_dropout_draws_the_same_mask():
    state, kernel = torch.get_rng_state(), planted("no rescaling")
    found = rows(kernel)[0].counterexample
    assert torch.equal(state, torch.get_rng_state())
    assert printed_by(found.reproduction, kernel=kernel) == [found.got]


def ignores_mask(q, k, v, attn_mask=None):
    return attention(q, k, v)


def ignores_groups(q, k, v, enable_gqa=False):
    return attention(q, k, v)


@pytest.mark.parametrize("kernel", [ignores_mask, ignores_groups])
def test_an_argument_that_is_named_and_ignored_fails(kernel):
    assert rows(kernel)[0].verdict == "fail"


def hides_by_true(q, k, v, attn_mask=None):
    return attention(q, k, v, None if attn_mask is None else ~attn_mask)


def compares_with_zero(q, k, v, mask=None):
    return attention(q, k, v, None if mask is None else mask != 0)


def only_adds(q, k, v, bias):
    return attention(q, k, v, bias.to(q.dtype))


@pytest.mark.parametrize(
    ("kernel", "note"),
    [
        (hides_by_true, "a True in attn_mask hides a key"),
        (compares_with_zero, "not taken: mask as reals that are added"),
        (only_adds, "not taken: bias as booleans"),
    ],
)
def test_a_mask_with_one_usual_meaning_is_judged_in_that(kernel, note):
    (row,) = rows(kernel)
    assert row.verdict == "pass" and note in row.notes


def test_empty_rows_can_be_left_out():
    def kernel(q, k, v, mask=None):
        scores = q @ k.mT / math.sqrt(q.shape[-1])
        return (scores if mask is None else scores.masked_fill(~mask, -math.inf)).softmax(-1) @ v

    assert rows(kernel)[0].verdict == "fail"
    assert rows(kernel, without=("vjp", "empty-rows"))[0].verdict == "pass"


def flash(q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, base=1.0):
    """FlashAttention's arguments, order of axes and alignment."""
    left, right = window_size
    assert right == (-1 if left < 0 else 0 if causal else left) and softcap >= 0
    output, lse = attention(
        *(x.transpose(1, 2) for x in (q, k, v)),
        is_causal=causal,
        scale=softmax_scale,
        alignment="bottom_right",
        window=left + 1,
        softcap=softcap,
        return_lse=True,
    )
    return output.transpose(1, 2), lse * base


def test_a_kernel_in_the_style_of_flash_attention():
    (row,) = rows(flash, rank=4)
    assert row.verdict == "fail"
    assert any("bottom_right" in x for x in row.counterexample.causes)
    forward, vjp = rows(flash, rank=4, without=None, options={"alignment": "bottom_right"})
    assert (forward.verdict, vjp.verdict) == ("pass", "pass")
    assert {*forward.resolution} == {"output", "lse"}
    assert "not judged: a gradient through lse" in vjp.notes
    (row,) = rows(flash, rank=4, options={"alignment": "bottom_right", "base": 1 / math.log(2)})
    assert row.counterexample.output == "lse"


def test_a_dropout_whose_mask_cannot_be_read_is_not_judged():
    def kernel(q, k, v, dropout_p=0.0):
        scores = q @ k.swapaxes(-1, -2) / math.sqrt(q.shape[-1])
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        weights /= weights.sum(-1, keepdims=True)
        return weights * (np.random.random(weights.shape) >= dropout_p) / (1 - dropout_p) @ v

    (row,) = rows(kernel, library="numpy")
    assert any(x.startswith("not judged: dropout, since its mask differs") for x in row.notes)
    with pytest.raises(truestep.UsageError, match="cannot be judged"):
        rows(kernel, library="numpy", options={"dropout_p": 0.5})


class Causal(torch.nn.Module):
    def __init__(self, dropout=0.125):
        super().__init__()
        self.dropout = dropout
        self.register_buffer("bias", torch.ones(4, 4).tril())

    def forward(self, q, k, v):
        return attention(q, k, v, None, self.dropout * self.training, True)


@pytest.mark.parametrize("module", [Causal, Causal().eval()], ids=["class", "instance"])
def test_a_modules_own_mask_and_dropout_are_not_mistaken(module):
    assert rows(module, options={"is_causal": True})[0].verdict == "pass"


def test_torchs_own_function_binds_with_what_it_has():
    (row,) = rows(functional.scaled_dot_product_attention)
    assert row.verdict == "pass"
    assert "not varied: alignment=top_left, window=None, softcap=None" in row.notes


def test_an_argument_that_a_library_lacks_cannot_be_set():
    with pytest.raises(truestep.UsageError, match="has no window"):
        rows("torch", options={"window": 2})
