"""Attention's masks, groups, window, cap, dropout and logsumexp: the spec, and `check_op`."""

import math
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch
from attention_kernels import attention
from hypothesis import given, settings
from torch.nn import functional

import truestep
from truestep import spec, strategies
from truestep.core.op_table import OPS
from truestep.judge.masks import find_masks
from truestep.judge.ops import OpCall
from truestep.spec.arithmetic.arrays import objects
from truestep.spec.arithmetic.exact import Exact
from truestep.spec.arithmetic.expression import nodes_of, variable
from truestep.spec.equations import attention as stated
from truestep.spec.equations import define_op
from truestep.suite.programs.protocol import op_message

RIGHT = {"alignment": "bottom_right"}
CALLS = {
    "boolean": ("boolean", {}),
    "additive": ("additive", {}),
    "grouped": ("additive", {"enable_gqa": True, "scale": 0.75}),
    "bottom right": (None, {"is_causal": True, **RIGHT}),
    "window": ("boolean", {"window": 2}),
    "cap": ("additive", {"softcap": 1.5, "window": 3, "is_causal": True, **RIGHT}),
    "dropout": ("boolean", {"dropout_p": 0.25, "enable_gqa": True}),
}


def tensors(mask, attributes, dtype=torch.float64, keys=4, width=2):
    """The mask broadcasts over the batch, and hides all keys from one query."""
    torch.manual_seed(0)
    heads = 2 if attributes.get("enable_gqa") else 4
    shapes = (2, 4, 3, 2), (2, heads, keys, 2), (2, heads, keys, width)
    inputs = [torch.randn(x).to(dtype).requires_grad_() for x in shapes]
    seen = torch.rand(4, 3, keys) < 0.7
    seen[0, 0] = False
    added = torch.randn(seen.shape).masked_fill(~seen, -math.inf).to(dtype).requires_grad_()
    kept = torch.rand(2, 4, 3, keys) >= 0.25 if "dropout_p" in attributes else None
    return [*inputs, {"boolean": seen, "additive": added, None: None}[mask], kept]


def run(inputs, attributes, **more):
    return attention(*inputs[:4], dropout_mask=inputs[4], **attributes, **more)


def gradients(outputs, inputs, cotangents):
    wanted = [x for x in inputs if x is not None and x.requires_grad]
    found = torch.autograd.grad(outputs, wanted, cotangents)
    return [*found, *[None] * (len(inputs) - len(found))]


def arrays(inputs):
    return [x if x is None else x.detach().numpy() for x in inputs]


def as_floats(values):
    return np.reshape([float(getattr(x, "low", x)) for x in values.flat], values.shape)


def verdict(report):
    return report.results[0].verdict


@pytest.mark.parametrize("name", ["boolean", "additive", "grouped"])
def test_the_plain_kernel_of_these_tests_is_torchs(name):
    inputs, attributes = tensors(*CALLS[name]), CALLS[name][1]
    theirs = functional.scaled_dot_product_attention(*inputs[:4], **attributes)
    torch.testing.assert_close(run(inputs, attributes), theirs)


@pytest.mark.parametrize("name", CALLS)
def test_the_spec_and_its_vjp_are_torchs_in_float64(name):
    inputs, attributes = tensors(*CALLS[name]), CALLS[name][1]
    outputs = run(inputs, attributes, return_lse=True)
    seeds = [torch.randn_like(x) for x in outputs]
    found = spec.forward("attention", arrays(inputs), return_lse=True, **attributes)
    found += spec.vjp("attention", arrays(inputs), arrays(seeds), return_lse=True, **attributes)
    wanted = arrays([*outputs, *gradients(outputs, inputs, seeds)])
    for ours, theirs in zip(found, wanted, strict=True):
        assert (ours is None) == (theirs is None)
        if ours is not None:
            theirs = np.where(theirs == -np.inf, np.nan, theirs)  # log 0 has no exact value
            np.testing.assert_allclose(as_floats(ours), theirs, rtol=0, atol=1e-13)


@pytest.mark.parametrize("name", ["boolean", "bottom right", "window", "dropout"])
def test_the_definition_is_what_the_forms_state(name):
    inputs, attributes = tensors(*CALLS[name]), CALLS[name][1]
    traced = spec.ops.trace(OPS[stated.name], arrays(inputs), attributes)
    values = {name: objects(x) for name, x in traced.reals.items()}
    (found,) = Exact().evaluate([traced._call(stated.equations.definition)], values)
    np.testing.assert_allclose(as_floats(found), run(inputs, attributes).detach(), atol=1e-13)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("name", CALLS)
def test_a_right_result_passes_with_its_logsumexp(name, dtype):
    inputs, attributes = tensors(*CALLS[name], dtype), CALLS[name][1]
    outputs = run(inputs, attributes, return_lse=True)
    seeds = [torch.randn_like(x) for x in outputs]
    given = {"return_lse": True, "profile": "compute=float32", **attributes}
    truestep.check_op("attention", inputs, outputs, **given).assert_passed()
    found = gradients(outputs, inputs, seeds)
    truestep.check_vjp("attention", inputs, seeds, found, **given).assert_passed()


@pytest.mark.parametrize(
    ("marker", "wanted"), [(-math.inf, "pass"), (math.inf, "pass"), (0, "fail"), (math.nan, "fail")]
)
def test_the_logsumexp_of_a_row_with_no_key_is_infinite(marker, wanted):
    inputs = tensors("boolean", {}, torch.float32)
    output, lse = run(inputs, {}, return_lse=True)
    lse = lse.masked_fill(lse.isinf(), marker)
    assert verdict(truestep.check_op("attention", inputs, (output, lse), return_lse=True)) == wanted


def test_a_gradient_that_leaves_out_the_logsumexp_fails():
    inputs = tensors(None, {}, torch.float32)
    outputs = run(inputs, {}, return_lse=True)
    seeds = [torch.randn_like(x) for x in outputs]
    found = gradients(outputs[0], inputs, seeds[0])
    assert verdict(truestep.check_vjp("attention", inputs, seeds, found, return_lse=True)) == "fail"


def test_masks_of_one_shape_do_not_share_a_trace():
    inputs = tensors("additive", {}, torch.float32)
    for mask in (inputs[3], inputs[3].flip(-1), inputs[3].nan_to_num(neginf=0)):
        inputs[3] = mask
        truestep.check_op("attention", inputs, run(inputs, {})).assert_passed()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_lowest_number_hides_a_key(dtype):
    inputs = tensors(None, {}, dtype)
    inputs[3] = torch.tensor([torch.finfo(dtype).min, 0, 0, 1], dtype=dtype)
    (result,) = truestep.check_op("attention", inputs, run(inputs, {})).results
    assert (result.verdict, result.undecided) == ("pass", 0)
    wrong = run(inputs, {}, fault="no additive mask")
    assert verdict(truestep.check_op("attention", inputs, wrong)) == "fail"
    # The first query then sees only that key, and must not be taken for an empty row.
    causal = {"is_causal": True}
    assert verdict(truestep.check_op("attention", inputs, run(inputs, causal), **causal)) != "fail"


def dropped(fault=None, dtype=torch.float32, is_one_hot=True, keys=48, width=48):
    torch.manual_seed(0)
    query, key, value = (torch.randn(1, 2, keys, x) for x in (2, 2, width))
    value = torch.eye(keys).expand(1, 2, -1, -1) if is_one_hot else value
    inputs = [x.to(dtype).requires_grad_() for x in (query / 4, key, value.clone())]
    return inputs, attention(*inputs, dropout_p=0.25, is_causal=True, fault=fault)


@pytest.mark.parametrize(
    ("fault", "problem"),
    [(None, ""), ("no rescaling", "outside"), ("no dropout", "drops 0 of 1,176 weights")],
)
def test_the_mask_of_dropout_is_read_from_one_hot_values(fault, problem):
    inputs, output = dropped(fault)
    report = truestep.check_op("attention", inputs, output, dropout_p=0.25, is_causal=True)
    assert verdict(report) == ("fail" if fault else "pass")
    assert problem in report.results[0].reason


def test_the_mask_is_read_from_any_independent_rows():
    inputs, output = dropped(is_one_hot=False, keys=4, width=8)
    given = {"dropout_p": 0.25, "is_causal": True}
    truestep.check_op("attention", inputs, output, **given).assert_passed()
    assert verdict(truestep.check_op("attention", inputs, output * 1.01, **given)) == "fail"
    seed = torch.randn_like(output)
    first, *others = gradients(output, inputs, seed)
    truestep.check_vjp("attention", inputs, seed, [first, *others], **given).assert_passed()
    wrong = [first * 0.75, *others]
    assert verdict(truestep.check_vjp("attention", inputs, seed, wrong, **given)) == "fail"


@pytest.mark.parametrize(
    ("more", "why"),
    [({"width": 3}, "not independent"), ({"width": 8, "dtype": torch.bfloat16}, "rounding")],
)
def test_a_mask_that_cannot_be_read_gets_no_verdict(more, why):
    inputs, output = dropped(is_one_hot=False, keys=8, **more)
    with pytest.raises(truestep.UsageError, match=f"cannot be read.*{why}.*give dropout_mask"):
        truestep.check_op("attention", inputs, output, dropout_p=0.25, is_causal=True)


@pytest.mark.parametrize(
    ("heads", "mask", "attributes", "problem"),
    [
        (2, None, {}, "give enable_gqa=True"),
        (3, None, {"enable_gqa": True}, "4 heads are no multiple of 3"),
        (4, np.ones((2, 5), bool), {}, r"does not broadcast to \(4, 3, 5\)"),
        (4, np.ones((3, 5), int), {}, "attn_mask"),
        (4, None, {"window": 0}, "window must be at least 1"),
        (4, None, {"alignment": "left"}, "alignment must be"),
    ],
)
def test_a_bad_call_is_explained(heads, mask, attributes, problem):
    query, key = np.ones((4, 3, 2)), np.ones((heads, 5, 2))
    with pytest.raises(truestep.UsageError, match=problem):
        truestep.check_op("attention", (query, key, key, mask), query, **attributes)


def test_a_definition_may_call_it_with_a_bias():
    @define_op(x="n d", bias="n n")
    def biased(x, bias):
        return stated(x, x, x, bias, softcap=2.0)

    inputs = [torch.randn(3, 2, requires_grad=True), torch.randn(3, 3, requires_grad=True)]
    output = attention(*[inputs[0]] * 3, inputs[1], softcap=2.0)
    seed = torch.randn_like(output)
    truestep.check_vjp(biased, inputs, seed, gradients(output, inputs, seed)).assert_passed()


def test_a_trace_lists_no_positions_of_scores():
    shapes = (1, 4, 512, 8), (1, 2, 512, 8), (1, 2, 512, 8), (512, 512)
    inputs = [*map(variable, "qkvm", shapes), np.broadcast_to(True, (1, 4, 512, 512))]
    given = {"enable_gqa": True, "window": 9, "softcap": 5, "dropout_p": 0.5}
    found = spec.ops.trace(OPS[stated.name], inputs, given).vjp(shapes[0])
    listed = [x.attribute for x in nodes_of([*found.values()]) if x.primitive == "take"]
    assert max(x.size for x in listed if isinstance(x, np.ndarray)) == 4 * 512


def test_a_program_hears_only_of_the_arguments_in_use():
    def keys(*inputs, **attributes):
        x = np.ones((2, 2), np.float32)
        call = OpCall(OPS[stated.name], [x, x, x, *inputs], attributes)
        return " ".join(op_message(call, ["output"]).fields)

    assert not any(x in keys(None, None) for x in ("mask", "dropout", "gqa", "window", "align"))
    assert "option.window" in (used := keys(np.ones((2, 2), bool), None, window=1))
    assert "shape.attn_mask" in used and "dropout" not in used


@settings(max_examples=10)
@given(strategies.calls("attention"), strategies.calls("attention", only=("attn_mask", "window")))
def test_a_drawn_call_has_only_the_extra_arguments_that_are_named(usual, more):
    assert len(usual.inputs) == 3 and {*usual.attributes} == {"is_causal", "scale"}
    assert len(more.inputs) in (3, 4) and {*more.attributes} == {"window"}


@pytest.mark.parametrize("op", ["log_softmax", "cross_entropy", "add"])
def test_masks_of_a_large_input_take_little_memory(op):
    logits = np.ones((256, 2**15), ml_dtypes.bfloat16)
    logits[:, 1::2] = -np.inf
    other = {"log_softmax": [], "cross_entropy": [np.zeros(256, int)], "add": [logits[0]]}[op]
    tracemalloc.start()
    found = find_masks(OPS[op], [logits, *other], {}, False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.apart or np.isfinite(found.inputs[0][0].astype(float)).all()
    assert peak < 3 * logits.nbytes


def in_tensor_cores(query, key, value, mask, kept, seed, p, cap):
    """As a flash kernel rounds: P, the dropped-out P and dS go into products in bfloat16."""

    def stored(x):
        return x.bfloat16().float()

    q, k, v, u = (x.detach().float() for x in (query, key, value, seed))
    k, v, scale = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1), q.shape[-1] ** -0.5
    capped = torch.tanh(q @ k.mT * (scale / cap))
    scores = capped * cap + mask.detach().float()
    top = scores.amax(-1, keepdim=True)
    sums = (scores - top).exp().sum(-1, keepdim=True)
    output = stored(stored((scores - top).exp() * kept) @ v * (1 / (1 - p) / sums))
    shares = (scores - (top + sums.log())).exp()
    by_scores = shares * (u @ v.mT * kept / (1 - p) - (u * output).sum(-1, keepdim=True))
    uncapped = stored(by_scores * (1 - capped * capped))
    by_head = stored(uncapped.mT @ q * scale), stored(stored(shares * kept).mT @ u / (1 - p))
    shared = [x.unflatten(1, (-1, 2)).sum(2) for x in by_head]
    found = output, uncapped @ k * scale, *shared, stored(by_scores).sum(0)
    return [x.bfloat16() for x in found]


@pytest.mark.sampled(4)
@pytest.mark.parametrize("draw", range(4))
def test_operands_of_products_may_be_rounded_to_storage(draw):
    given = {"dropout_p": 0.25, "enable_gqa": True, "softcap": 3.0}
    inputs = tensors(None, given, torch.bfloat16)
    torch.manual_seed(draw)
    inputs[:4] = *map(torch.randn_like, inputs[:3]), torch.randn(4, 3, 4).bfloat16()
    seed = torch.randn(2, 4, 3, 2).bfloat16()
    output, *found = in_tensor_cores(*inputs, seed, 0.25, 3.0)
    given["profile"] = "compute=float32"
    truestep.check_op("attention", inputs, output, **given).assert_passed()
    assert verdict(truestep.check_vjp("attention", inputs, seed, [*found, None], **given)) != "fail"
