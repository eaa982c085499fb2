"""The cuda profile admits what NVIDIA's hardware gives. mmasim's models are the oracle."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tensor_cores import UNITS, product

import truestep
from truestep.judge.causes import flag_for
from truestep.suite import op_row

F16, BF16 = torch.float16, torch.bfloat16


def test_the_subnormal_factor_that_an_h100_aligns_the_others_to():
    a = torch.tensor([[2**-24, -(2**-9), *[2**-12] * 14]], dtype=F16)
    b = torch.tensor([[2**15, 1, *[2**-12 * (1 - 2**-10)] * 14]], dtype=F16).T
    got = product("H100 f16", a, b).to(F16)
    assert got.item() == 0  # the truth is 8.3e-7
    assert (
        truestep.check_op("matmul", [a, b], got).results[0].counterexample.looser_profile
        == "tensor_cores=true"
    )
    assert truestep.check_op("matmul", [a, b], got, profile="cuda").verdict != "fail"
    assert truestep.check_op("matmul", [a, b], got + 2**-12, profile="cuda").verdict == "fail"


def operand(kind, shape, dtype, rng):
    values = rng.standard_normal(shape)
    if kind == "positive":
        values = rng.uniform(0.5, 1, shape)
    elif kind == "sparse":
        values *= rng.random(shape) < 0.3
    elif kind == "wide":
        least = np.log2(max(torch.finfo(dtype).smallest_normal, 2.0**-20)) - 6
        values *= np.exp2(rng.uniform(least, 5, shape))
    return torch.tensor(values).float().to(dtype)


@pytest.mark.parametrize("kind", ["normal", "positive", "sparse", "wide"])
@pytest.mark.parametrize("unit", UNITS)
def test_each_tensor_core_is_within_the_bound(unit, kind, rng):
    dtype = UNITS[unit].dtype
    # In float32 throughout, so that no later rounding covers the unit's own errors.
    profile = f"cuda,compute={'tf32' if dtype == torch.float32 else 'float32'}"
    for length in (3, 96):
        a, b = (operand(kind, shape, dtype, rng) for shape in ((6, length), (length, 6)))
        (row,) = truestep.check_op("matmul", [a, b], product(unit, a, b), profile=profile).results
        assert row.verdict != "fail" and row.undecided == 0


@pytest.mark.parametrize(("unit", "compute"), [("H100 e4m3", "float32"), ("A100 tf32", "tf32")])
def test_truncation_is_outside_the_bound_of_rounding_to_nearest(unit, compute):
    """In fp8 the small terms are cut off the large one, and in TF32 the last bits of a factor."""
    values = [128.0, *[1.0] * 31] if compute == "float32" else [1 + 0.99 * 2**-10]
    a = torch.tensor([values]).to(UNITS[unit].dtype)
    given = ("matmul", [a, a.T], product(unit, a, a.T))
    profiles = (f"{name},compute={compute}" for name in ("default", "cuda"))
    assert [truestep.check_op(*given, profile=x).verdict for x in profiles] == ["fail", "pass"]


@pytest.mark.parametrize("ulps", [1, -1, 2])
def test_division_by_an_approximate_reciprocal(ulps):
    a, b = np.random.default_rng(0).uniform(1, 2, (2, 2000)).astype(np.float32)
    got = a * ((1 / b).view(np.int32) + ulps).view(np.float32)
    (row,) = truestep.check_op("divide", [a, b], got).results
    assert row.counterexample.looser_profile == "divide=2.5"
    truestep.check_op("divide", [a, b], got, profile="cuda").assert_passed()
    assert (
        truestep.check_op("divide", [a, b], got * np.float32(1 + 2**-20), profile="cuda").verdict
        == "fail"
    )


def test_float64_still_divides_exactly_under_cuda():
    a, b = np.random.default_rng(0).uniform(1, 2, (2, 200))
    got = a * ((1 / b).view(np.int64) + 2).view(np.float64)
    assert truestep.check_op("divide", [a, b], got, profile="cuda").verdict == "fail"


def split(a, b, parts):
    pieces = zip(a.chunk(parts, -1), b.chunk(parts, 0), strict=True)
    return sum((x.float() @ y.float()).to(a.dtype) for x, y in pieces)


@pytest.mark.parametrize(("dtype", "short"), [(F16, "fp16"), (BF16, "bf16")], ids=str)
@pytest.mark.parametrize(("length", "parts"), [(128, 4), (512, 8)])
def test_a_product_in_16_bit_parts_names_torchs_flag(dtype, short, length, parts):
    rng = np.random.default_rng(0)
    a, b = (operand("normal", shape, dtype, rng) for shape in ((32, length), (length, 32)))
    found = truestep.check_op("matmul", [a, b], split(a, b, parts)).results[0].counterexample
    assert f"allow_{short}_reduced_precision_reduction" in found.causes[-1]
    truestep.check_op(
        "matmul", [a, b], split(a, b, parts), profile=found.looser_profile
    ).assert_passed()


class OnCuda(torch.Tensor):
    """Says that it is on a GPU."""

    is_cuda = True


@pytest.mark.parametrize("is_allowed", [True, False])
def test_cuda_tensors_are_held_to_torchs_flag(is_allowed, monkeypatch):
    flags = SimpleNamespace(allow_bf16_reduced_precision_reduction=is_allowed)
    monkeypatch.setattr(torch.backends.cuda, "matmul", flags)
    rng = np.random.default_rng(0)
    a, b = (operand("normal", shape, BF16, rng) for shape in ((32, 128), (128, 32)))
    inputs = [each.as_subclass(OnCuda) for each in (a, b)]
    report = truestep.check_op("matmul", inputs, split(a, b, 4))
    assert report.verdict == ("pass" if is_allowed else "fail")
    assert "allow_bf16_reduced_precision_reduction" in str(report)
    assert truestep.check_op("matmul", inputs, split(a, b, 4) * 1.5).verdict == "fail"


def test_a_row_on_cuda_takes_what_the_flag_allows_and_says_so(monkeypatch):
    def matmul(input, other):
        is_long = input.ndim == other.ndim == 2 and len(other) >= 64
        return split(input, other, 2) if is_long else input @ other

    def row():
        return truestep.check(
            matmul, op="matmul", dtype="bfloat16", without="vjp", budget=0
        ).results[0]

    assert "allow_bf16_reduced_precision_reduction" in row().counterexample.causes[0]
    begin = op_row.OpRow.__init__

    def on_cuda(self, target, is_vjp, setup):
        begin(self, target, is_vjp, setup)
        self._flag = flag_for(target.op, setup.assumptions.storage)

    monkeypatch.setattr(op_row.OpRow, "__init__", on_cuda)
    found = row()
    assert found.verdict == "pass" and "allow_bf16" in " ".join(found.hazards)
