"""Verdicts by noise on one large call: what fails, where, and what it takes."""

import io
import json
import tracemalloc

import numpy as np
import pytest
import torch
from torch.nn import functional

import truestep
from truestep.bounds.noise import tiles
from truestep.judge import large_tensors, progress
from truestep.spec.equations import define_op, gelu, relu, silu

BF16 = torch.bfloat16
sdpa = functional.scaled_dot_product_attention


def normal(*shape, dtype=BF16, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def several(count, *shape, dtype=BF16):
    return [normal(*shape, dtype=dtype, seed=seed) for seed in range(count)]


def gradients(function, inputs, cotangent):
    leaves = [each.clone().requires_grad_() for each in inputs]
    return list(torch.autograd.grad(function(*leaves), leaves, cotangent))


def wide(function):
    return lambda *inputs: function(*(each.float() for each in inputs)).to(inputs[0].dtype)


def row_of(report):
    (row,) = report.results
    return row


def test_attention_with_half_of_its_rows_zero_fails_there():
    inputs = several(3, 256, 128)
    output = sdpa(*inputs, is_causal=True)
    output[128:] = 0
    found = row_of(truestep.check_op("attention", inputs, output, is_causal=True)).counterexample
    assert (found.basis, found.region) == ("noise", "output[128:256, :]")
    assert found.problem.startswith("output[128:256, :] has errors of")


@pytest.mark.parametrize(
    ("factor", "scale"), [(1.1, 1), (1, 1.05), (1.02, 1), (0.98, 1), (1, 1.02), (1, 0.98)]
)
def test_attention_that_is_two_percent_off_fails(factor, scale):
    inputs = several(3, 2, 256, 64)
    output = (sdpa(*(x.float() for x in inputs), is_causal=True, scale=scale / 8) * factor).to(BF16)
    row = row_of(truestep.check_op("attention", inputs, output, is_causal=True))
    assert (row.verdict, row.counterexample.looser_profile) == ("fail", None)


@pytest.mark.parametrize("profile", [None, "compute=float32"])
def test_torchs_attention_passes_both_ways_and_is_sharp(profile):
    *inputs, u = several(4, 1, 2, 256, 64)
    given = {"is_causal": True, "profile": profile}
    found = gradients(lambda *x: sdpa(*x, is_causal=True), inputs, u)
    forward = truestep.check_op("attention", inputs, sdpa(*inputs, is_causal=True), **given)
    for row in map(row_of, (forward, truestep.check_vjp("attention", inputs, u, found, **given))):
        assert row.verdict == "pass" and max(row.resolution.values()) < 0.03
    found[0] *= 0.01
    wrong = row_of(truestep.check_vjp("attention", inputs, u, found, **given))
    assert wrong.counterexample.output == "grad_query"


def test_attention_with_every_argument_at_once():
    query, (key, value) = normal(1, 4, 200, 32, seed=5), several(2, 1, 2, 300, 32)
    mask = normal(1, 1, 200, 300, seed=6).masked_fill(normal(200, 300, seed=7) > 1, -torch.inf)
    given = {"enable_gqa": True, "is_causal": True, "alignment": "bottom_right", "softcap": 2.0}

    def attention(query, key, value, mask, window=150):
        key, value = (each.repeat_interleave(2, 1) for each in (key, value))
        ahead = torch.arange(300) - torch.arange(100, 300)[:, None]
        scores = 2 * torch.tanh(query @ key.mT / 32**0.5 / 2) + mask
        return scores.masked_fill((ahead > 0) | (ahead <= -window), -torch.inf).softmax(-1) @ value

    inputs, u = [query, key, value, mask], normal(1, 4, 200, 32, seed=8)
    truestep.check_op("attention", inputs, attention(*inputs), window=150, **given).assert_passed()
    found = gradients(wide(attention), inputs, u)
    truestep.check_vjp("attention", inputs, u, found, window=150, **given).assert_passed()
    assert truestep.check_vjp("attention", inputs, u, found, window=149, **given).verdict == "fail"


@pytest.mark.parametrize("width", [16, 128])
def test_a_weight_gradient_that_lacks_an_eighth_of_the_rows_fails(width):
    x, u = several(2, 16384, width)
    inputs = [x, normal(width, seed=2)]
    norm = wide(lambda x, weight: functional.rms_norm(x, (width,), weight, 1e-5))
    by_x, whole = gradients(norm, inputs, u)
    _, partial = gradients(norm, [x[2048:], inputs[1]], u[2048:])
    assert truestep.check_vjp("rms_norm", inputs, u, [by_x, whole], eps=1e-5).verdict == "pass"
    row = row_of(truestep.check_vjp("rms_norm", inputs, u, [by_x, partial], eps=1e-5))
    assert row.counterexample.output == "grad_weight"


def long_softmax(is_wrong):
    x = normal(128256)
    return "softmax", [x], (x.float().softmax(-1) * (1.05 if is_wrong else 1)).to(BF16), {}


def long_cross_entropy(is_wrong):
    x, labels = normal(16, 50257, dtype=torch.float32), torch.arange(16) * 3000
    loss = functional.cross_entropy(x[:, : -81 if is_wrong else None], labels)
    return "cross_entropy", [x, labels], loss, {}


def long_product(is_wrong):
    a, b = normal(8, 65536, dtype=torch.float32), normal(65536, 8, dtype=torch.float32, seed=1)
    stop = -64 if is_wrong else None
    return "matmul", [a, b], a[:, :stop] @ b[:stop], {}


def long_mean(is_wrong):
    x = normal(4, 10**5, dtype=torch.float32).abs()
    return "mean", [x], x[:, : -16 if is_wrong else None].sum(1) / 10**5, {"dim": 1}


@pytest.mark.parametrize("make", [long_softmax, long_cross_entropy, long_product, long_mean])
def test_a_fault_that_a_wide_bound_hides_fails_and_the_right_result_passes(make):
    op, inputs, wrong, attributes = make(True)
    found = row_of(truestep.check_op(op, inputs, wrong, **attributes)).counterexample
    assert (found.basis, found.causes, found.looser_profile) == ("noise", [], None)
    truestep.check_op(op, inputs, make(False)[2], **attributes).assert_passed()


def test_one_row_of_a_softmax_that_has_the_wrong_sum_fails():
    x = normal(300, 1000)
    y = x.float().softmax(-1)
    y[200] *= 1.04
    found = row_of(truestep.check_op("softmax", [x], y.to(BF16))).counterexample
    assert found.region == "output[200, :]"


def test_a_softmax_from_a_16_bit_logsumexp_conforms_however_it_leans():
    for seed in range(6):
        x = normal(128256, seed=seed) + seed / 7
        assert truestep.check_op("softmax", [x], (x - x.logsumexp(0)).exp()).verdict == "pass"


@define_op
def swiglu(gate, up):
    return silu(gate) * up


@define_op
def geglu(gate, up):
    return gelu(gate, approximate="tanh") * up


def test_gradients_of_a_users_op_that_are_slightly_off_fail():
    *inputs, u = several(3, 16, 1024)
    right = gradients(lambda gate, up: functional.silu(gate) * up, inputs, u)
    truestep.check_vjp(swiglu, inputs, u, right).assert_passed()
    assert truestep.check_vjp(swiglu, inputs, u, [right[0] * 1.02, right[1]]).verdict == "fail"

    def slope(gate, up, u, power):
        inner = torch.tanh(0.7978846 * (gate + 0.044715 * gate**3))
        through = 0.7978846 * (1 + power * 0.044715 * gate**2)
        return u * up * (1 + inner + gate * (1 - inner**2) * through) / 2

    for power, verdict in ((3, "pass"), (1, "fail")):
        by_gate = slope(*(x.float() for x in (*inputs, u)), power).to(BF16)
        assert truestep.check_vjp(geglu, inputs, u, [by_gate, None]).verdict == verdict


@define_op(x="... k", weight="n k")
def layer(x, weight):
    return relu(x @ weight.T)


def test_a_choice_that_rounding_can_flip_is_no_fault():
    """Operands that are rounded first put some sums on the other side of 0."""
    inputs, u = [normal(300, 64, dtype=torch.float32), normal(200, 64, seed=1)], normal(300, 200)
    found = gradients(lambda x, weight: (x.to(BF16) @ weight.T).relu(), inputs, u)
    assert truestep.check_vjp(layer, inputs, u, found).verdict != "fail"
    found[0][64:128] = 0
    assert truestep.check_vjp(layer, inputs, u, found).verdict == "fail"


def product_with_a_bad_tile():
    a, b = normal(3, 200, 96), normal(3, 96, 300, seed=1)
    got = wide(torch.matmul)(a, b)
    got[1, 64:128, 128:256] = got[1, :64, 128:256]
    return truestep.check_op("matmul", [a, b], got)


def test_a_failure_gives_its_tile_and_a_map_of_it(tmp_path):
    report = product_with_a_bad_tile()
    found = row_of(report).counterexample
    assert (found.basis, found.region) == ("bound", "output[1, 64:128, 128:256]")
    assert "errors in     output[1, 64:128, 128:256]" in str(report)
    (shown,) = found.maps
    rows, columns = np.nonzero(shown.ratios > 1)
    assert (shown.shape, shown.cell) == ((3, 200, 300), (8, 4))
    assert (rows.min(), rows.max(), columns.min(), columns.max()) == (33, 40, 32, 63)
    data = json.loads(json.dumps(report.as_dict()))["results"][0]["counterexample"]
    assert data["region"] == found.region and "maps" not in data
    report.write_html(tmp_path / "report.html")
    assert "output[1, 64:128, 128:256]" in (tmp_path / "report.html").read_text()


def test_one_element_that_is_an_ulp_off_fails_in_a_large_product():
    a, b = several(2, 300, 300)
    got = wide(torch.matmul)(a, b)
    at = divmod(int(got.abs().argmax()), 300)
    got.view(torch.int16)[at] += 1 if got[at].abs() > (a.double() @ b.double())[at].abs() else -1
    found = row_of(truestep.check_op("matmul", [a, b], got)).counterexample
    assert (found.basis, found.index) == ("bound", at)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_one_result_that_is_not_finite_fails(value):
    x = normal(300, 500)
    y = x.softmax(-1)
    y[200, 3] = value
    assert row_of(truestep.check_op("softmax", [x], y)).counterexample.index == (200, 3)


def test_rows_that_are_not_finite_are_undecided_and_hide_no_other():
    x = normal(600, 500)
    x[:3, 0] = torch.nan
    y = x.softmax(-1)
    row = row_of(truestep.check_op("softmax", [x], y))
    assert (row.verdict, row.undecided) == ("pass", 1500)
    y[4] *= 2
    assert row_of(truestep.check_op("softmax", [x], y)).counterexample.region == "output[4, :]"
    x[:60, 0] = torch.nan
    assert truestep.check_op("softmax", [x], x.softmax(-1)).verdict == "undecided"


@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float32], ids=str)
def test_an_error_of_the_resolution_fails_in_an_eighth_of_the_rows(dtype):
    inputs = several(3, 2, 256, 64, dtype=dtype)
    true = sdpa(*(each.double() for each in inputs))
    resolution = row_of(truestep.check_op("attention", inputs, true.to(dtype))).resolution["output"]
    wrong = true.clone()
    wrong[1, 64:128] *= 1 + 1.25 * resolution
    assert truestep.check_op("attention", inputs, wrong.to(dtype)).verdict == "fail"
    slight = (true * (1 + resolution / 5)).to(dtype)
    assert truestep.check_op("attention", inputs, slight).verdict == "pass"


def test_noise_that_is_as_large_as_the_values_earns_no_pass():
    query, key, value = several(3, 128, 64)
    inputs = [query * 30, key * 30, value]
    row = row_of(truestep.check_vjp("attention", inputs, value, gradients(sdpa, inputs, value)))
    assert row.verdict == "undecided"


CALLS = {
    "attention": ([(2, 40, 4), (2, 60, 4), (2, 60, 4)], {"is_causal": True}),
    "linear": ([(3, 70, 90), (110, 90), (110,)], {}),
    "layer_norm": ([(200, 130), (130,), (130,)], {"normalized_shape": (130,)}),
    "conv2d": ([(6, 5, 12, 12), (7, 5, 3, 3), (7,)], {"padding": 1}),
    "mse_loss": ([(200, 130), (200, 130)], {}),
    "softmax": ([(130, 200)], {"dim": 0}),
}


@pytest.mark.parametrize("profile", [None, pytest.param("noise=false", marks=pytest.mark.full)])
@pytest.mark.parametrize("op", CALLS)
def test_small_tiles_pass_what_is_right_and_find_the_last_element(op, profile, monkeypatch):
    for name in ("_USUAL", "_MOST_IN_A_STEP", "_MOST_IN_A_RESULT"):
        monkeypatch.setattr(tiles, name, 2000)
    monkeypatch.setattr(large_tensors, "_HELD_IN_A_TILE", 2**18)
    (shapes, attributes), names = CALLS[op], ("input", "weight", "bias")
    inputs = [normal(*x, dtype=torch.float32, seed=at) for at, x in enumerate(shapes)]

    def function(*given):
        if op == "layer_norm":
            return functional.layer_norm(**dict(zip(names, given, strict=True)), **attributes)
        return (sdpa if op == "attention" else getattr(functional, op))(*given, **attributes)

    output, given = function(*inputs), {"profile": profile, **attributes}
    u = normal(*output.shape, dtype=torch.float32, seed=9)
    found = gradients(function, inputs, u)
    truestep.check_op(op, inputs, output, **given).assert_passed()
    truestep.check_vjp(op, inputs, u, found, **given).assert_passed()
    last = tuple(each - 1 for each in found[-1].shape)
    found[-1][last] += 0.1 * found[-1].abs().max()
    assert row_of(truestep.check_vjp(op, inputs, u, found, **given)).counterexample.index == last


def test_without_noise_only_proofs_are_left():
    op, inputs, wrong, _ = long_product(True)
    row = row_of(truestep.check_op(op, inputs, wrong, profile=truestep.Profile(noise=False)))
    assert row.verdict != "fail" and (row.profile["noise"], row.noise_ratio) == (False, 0)


def test_memory_does_not_grow_with_the_scores():
    def peak(length):
        *inputs, u = several(4, 1, 1, length, 16)
        found = gradients(lambda *x: sdpa(*x, is_causal=True), inputs, u)
        tracemalloc.start()
        truestep.check_vjp("attention", inputs, u, found, is_causal=True).assert_passed()
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(2048) < 2 * peak(512)


def test_a_verdict_repeats_on_any_number_of_cores(monkeypatch):
    x, u = several(2, 1100, 256)
    inputs = [x, normal(256, seed=2)]
    found = gradients(wide(lambda x, w: functional.rms_norm(x, (256,), w, 1e-5)), inputs, u)
    first = truestep.check_vjp("rms_norm", inputs, u, found, eps=1e-5).results
    monkeypatch.setattr("truestep.bounds.compiled.programs.usable_cores", lambda: 1)
    assert truestep.check_vjp("rms_norm", inputs, u, found, eps=1e-5).results == first


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_long_call_shows_progress_on_a_terminal(is_terminal, monkeypatch):
    class Stream(io.StringIO):
        def isatty(self):
            return is_terminal

    monkeypatch.setattr(progress, "_PATIENCE", 0)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stderr", stream := Stream())
    x = normal(1024, 1024)
    truestep.check_op("softmax", [x], x.softmax(-1)).assert_passed()
    assert ("judging tiles" in stream.getvalue()) == is_terminal
