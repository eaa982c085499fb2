"""Kernels that take only some sizes, with those stated or probed."""

import json
import subprocess
import sys

import numpy as np
import pytest

import truestep
from truestep.adapters.axes import axis_names, lengths_of
from truestep.adapters.limits import Limits
from truestep.adapters.loading import origin_of
from truestep.adapters.op_calls import OpRequest, plain_case
from truestep.adapters.sizes import read_sizes
from truestep.adapters.users.catalog import users_op
from truestep.core.op_table import OPS, get_op
from truestep.judge.phrasing import as_python
from truestep.spec.equations import define_op
from truestep.suite.inputs.op_cases import op_cases

QUICK = {"dtype": "float32", "budget": 0}
STATED_OR_PROBED = pytest.mark.parametrize("is_stated", [True, False], ids=["stated", "probed"])


def attention_with(fault=False, seen=None):
    torch = pytest.importorskip("torch")

    def attention(q, k, v):
        width = q.shape[-1]
        assert width in (64, 128) and v.shape[-1] == width and q.ndim == 4
        if seen is not None:
            seen.add((width, k.shape[-2]))
        scale = 64**-0.5 if fault else width**-0.5
        return torch.softmax(q @ k.mT * scale, -1) @ v

    return attention


def matmul_with(fault=False):
    def matmul(a, b):
        (m, k), (_, n) = a.shape, b.shape
        if m % 16 or k % 16 or n % 16:
            raise ValueError("needs whole tiles")
        return a[:, :32] @ b[:32] if fault else a @ b

    return matmul


def rms_norm_with(fault=False):
    def rms_norm(x, weight, eps):
        n = x.shape[-1]
        assert n & (n - 1) == 0
        wide = x.astype(np.float64)
        square = (wide * wide)[..., : 8 if fault else n].sum(-1, keepdims=True) / n
        return (wide / np.sqrt(square + eps) * weight).astype(x.dtype)

    return rms_norm


def forward(kernel, op, sizes, is_stated, **more):
    given = {"dtype": "float32", "without": "vjp", "sizes": sizes if is_stated else None}
    (result,) = truestep.check(kernel, op=op, **given | more).results
    return result


@STATED_OR_PROBED
def test_attention_with_two_widths_passes(is_stated):
    seen = set()
    sizes = {"head_dim": [64, 128]}
    result = forward(attention_with(seen=seen), "attention", sizes, is_stated, budget=0)
    assert result.verdict == "pass"
    assert {(64, 133), (128, 133), (128, 3)} <= seen
    assert any("never tried" in x and "head_dim is 64 or 128" in x for x in result.notes)
    assert any("sizes={'head_dim': (64, 128)" in x for x in result.notes) != is_stated


@STATED_OR_PROBED
def test_a_fault_at_one_listed_width_is_found(is_stated):
    result = forward(attention_with(fault=True), "attention", {"head_dim": [64, 128]}, is_stated)
    assert result.verdict == "fail"
    assert tuple(result.counterexample.shapes[1]) == (1, 1, 2, 128)


@STATED_OR_PROBED
def test_matmul_of_whole_tiles(is_stated):
    sizes = dict.fromkeys("mnk", "16n")
    result = forward(matmul_with(), "matmul", sizes, is_stated, budget=0)
    assert result.verdict == "pass"
    assert any("{'m': '16n', 'k': '16n', 'n': '16n'}" in x for x in result.notes) != is_stated
    found = forward(matmul_with(fault=True), "matmul", sizes, is_stated).counterexample
    assert list(map(tuple, found.shapes)) == [(16, 48), (48, 16)]


@STATED_OR_PROBED
def test_rms_norm_of_a_power_of_two(is_stated):
    sizes = {"features": "2^n"}
    result = forward(rms_norm_with(), "rms_norm", sizes, is_stated, budget=0)
    assert result.verdict == "pass"
    assert any("features is a power of two" in x for x in result.notes)
    found = forward(rms_norm_with(fault=True), "rms_norm", sizes, is_stated).counterexample
    assert found.shapes[0][-1] == 16


def test_a_backward_is_judged_at_the_sizes():
    kernel = attention_with()
    report = truestep.check(kernel, op="attention", sizes={"head_dim": 64}, **QUICK)
    assert [(x.variant, x.verdict) for x in report.results] == [
        ("forward", "pass"),
        ("vjp", "pass"),
    ]


def test_wrong_values_rule_out_no_size():
    def matmul(a, b):
        whole = a.shape[-1] // 16 * 16
        return a[..., :whole] @ b[..., :whole, :]

    assert forward(matmul, "matmul", None, False, rank=2).verdict == "fail"
    assert forward(matmul, "matmul", {"k": "16n"}, True, rank=2, budget=0).verdict == "pass"


def test_raising_on_a_long_axis_still_fails():
    def relu(x):
        assert x.size <= 512
        return np.maximum(x, 0)

    assert "AssertionError" in forward(relu, "relu", None, False).reason


def test_an_attribute_that_limits_an_axis_is_no_limit_of_the_kernel():
    conv2d = pytest.importorskip("torch").nn.functional.conv2d

    def kernel(input, weight, bias=None):
        return conv2d(input, weight, bias, groups=2)

    found = users_op(origin_of(kernel), OpRequest(get_op("conv2d"), {"groups": 2}))
    assert not found.sizes


def test_axes_that_must_be_equal_are_not_taken_for_sizes():
    def matmul(a, b):
        return a @ b.T

    with pytest.raises(truestep.UsageError, match="It must act as matmul"):
        truestep.check(matmul, op="matmul", rank=2, library="numpy", **QUICK)


@pytest.mark.parametrize("op", [name for name, each in OPS.items() if axis_names(each)])
def test_every_axis_of_every_op_can_be_fitted(op):
    op = get_op(op)
    cases = [plain_case(op), *list(op_cases(op, True))[::7]]
    for name in axis_names(op):
        limits = Limits(lengths=read_sizes(op, {name: "6n"}))
        fitted = [each for case in cases if (each := limits.fit(op, case))]
        assert fitted, name
        for case in fitted:
            assert lengths_of(op, case)[name] % 6 == 0 and limits.fit(op, case) == case


def test_the_axes_of_an_op_of_ones_own():
    @define_op(x="... 2*d")
    def halves(x):
        return x * x

    def kernel(x):
        assert x.shape[-1] % 16 == 0
        return x * x

    result = forward(kernel, halves, None, False, budget=0)
    assert result.verdict == "pass" and any("{'d': '8n'}" in x for x in result.notes)


def test_sizes_that_an_instance_lacks_are_refused():
    module = pytest.importorskip("torch").nn.LayerNorm(12)
    with pytest.raises(truestep.UsageError, match="in which features is a multiple of 8"):
        truestep.check(module, op="layer_norm", sizes={"features": "8n"})


def test_a_library_takes_sizes():
    result = forward("numpy", "softmax", {"columns": 24}, True, budget=0)
    assert result.verdict == "pass" and any("features is 24" in x for x in result.notes)


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (np.int64(64), "64"),
        ({128, 64}, "64,128"),
        ("128, 64", "64,128"),
        (range(8, 257, 8), "8n:8..256"),
        (range(3, 12, 4), "3,7,11"),
        (range(1, 2**40), "1..16777216"),
        ("2^n:16..128", "16,32,64,128"),
        ("16n:20+", "16n:32+"),
    ],
)
def test_each_way_to_write_sizes_reads_back(value, text):
    op = get_op("matmul")
    sizes = read_sizes(op, {"K": value})
    assert sizes["k"].text == text and sizes == read_sizes(op, {"k": text})


@pytest.mark.parametrize(
    "value", [0, -16, 1.5, True, None, [], [64, "x"], "", "n", "0n", "9..3", range(9), 2**40]
)
def test_a_bad_size_is_refused(value):
    with pytest.raises(truestep.UsageError, match="the sizes of k must be"):
        truestep.check(matmul_with(), op="matmul", sizes={"k": value})


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"op": "matmul", "sizes": {"width": 8}}, "no axis 'width'; choose from batch, m, k, n"),
        ({"op": "matmul", "sizes": {"k": 8, "inner": 8}}, "given twice"),
        ({"op": "matmul", "sizes": [64]}, "sizes must be a dict"),
        ({"op": "matmul", "sizes": {"m": 2**13, "k": 2**13}}, "no case in which m is 8192"),
        ({"op": "reshape", "sizes": {"rows": 8}}, "none of its axes has a name"),
        ({"rule": "sgd", "sizes": {"rows": 8}}, "needs op="),
    ],
)
def test_a_bad_request_is_refused(asked, message):
    with pytest.raises(truestep.UsageError, match=message):
        truestep.check("numpy", **asked)


def test_the_flags_become_one_keyword():
    text = as_python("give --sizes m=64 --sizes k=8n:8..256 --sizes n=2^n:4+ --sizes batch=1,2")
    assert text == "give sizes={'m': 64, 'k': '8n:8..256', 'n': '2^n:4+', 'batch': (1, 2)}"


def test_the_command_passes_sizes_to_its_workers(tmp_path):
    source = "def relu(x):\n    return x.clip(0) * (x.shape[-1] % 4 == 0)\n"
    (tmp_path / "mine.py").write_text(source)
    flags = "--op relu --dtype float32 --library numpy --budget 0 --sizes last=4n --json out.json"
    command = [sys.executable, "-m", "truestep", "check", "mine.py:relu", *flags.split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "multiple of 4" in str(json.loads((tmp_path / "out.json").read_text())["results"])
