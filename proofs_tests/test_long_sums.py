"""The statistical tier names narrowed sums, and says nothing of right ones."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from extent import SEEDS
from long_sum_trials import (
    BF16,
    CORRECT,
    DTYPES,
    KINDS,
    NARROWED,
    blas,
    blocked,
    from_narrowed,
    hazards,
    narrowed,
    operands,
    split_k,
    tensor_core,
    trial,
)

import truestep
from truestep.core.formats import FLOAT64
from truestep.core.op_table import get_op
from truestep.judge.arrays import to_numpy
from truestep.judge.long_sums import sampling
from truestep.judge.long_sums.model import SIGMAS
from truestep.judge.ops import OpCall
from truestep.spec.arithmetic.rounded import Rounded
from truestep.suite.inputs.op_cases import op_cases
from truestep.suite.inputs.op_values import op_values
from truestep.suite.op_row import OpRow

TF32 = "inputs were rounded to 10 fraction bits, as in TF32"
tf32_product = partial(from_narrowed, fraction_bits=10)


def test_the_threshold_gives_the_stated_rate():
    guesses = 3 * (4 * 4 - 1)  # formats, and a way for each factor
    assert (2 * 32 + guesses) * math.exp(-(SIGMAS**2) / 2) < 1e-9


@pytest.mark.parametrize("name", ["matmul", "linear", "conv2d", "sum", "mean", "embedding"])
def test_the_sampled_terms_add_up_to_the_specs_values(name, monkeypatch):
    monkeypatch.setattr(sampling, "FEWEST_TERMS", 1)
    monkeypatch.setattr(sampling, "FEWEST_SUMS", 1)
    op, compared = get_op(name), 0
    for is_vjp in (False, True):
        for case in op_cases(op, is_vjp):
            if (
                case.values != "small"
                or case.layouts
                or op.work(case.shapes, case.attributes) > 999
            ):
                continue
            inputs, cotangent = op_values(op, case, FLOAT64)
            call = OpCall(op, inputs, case.attributes, cotangent if is_vjp else None)
            for found in filter(None, map(sampling.find_long_sum, call.outputs.values())):
                (true,) = Rounded(FLOAT64).evaluate([found.output], call.reals)
                sample = sampling.draw_sample(found, call.reals, true.astype(float), 0)
                sums = np.prod(sample.factors, axis=0).sum(1) + sample.start
                np.testing.assert_allclose(sums, sample.got, rtol=1e-15)
                assert (sample.stored >= abs(sums) * (1 - 1e-15)).all()
                compared += 1
    assert compared


@pytest.mark.sampled(2)
@pytest.mark.parametrize("kind", KINDS)
def test_correct_code_gets_no_hazard(kind):
    for seed in SEEDS:
        for dtype in DTYPES:
            a, b = operands(kind, dtype, 2048 if dtype == np.float32 else 256, seed, size=8)
            assert [(x.__name__, found) for x in CORRECT if (found := trial(x, a, b))] == []


@pytest.mark.parametrize("kind", ["rise and fall", "on a pedestal", "positive"])
def test_a_truncating_float32_accumulator_gets_no_hazard(kind):
    assert trial(tensor_core, *operands(kind, np.float16, 16384, 3, size=8)) == []


def running_mean(x):
    mean = np.zeros(len(x), x.dtype)
    for count, column in enumerate(x.T, 1):
        mean += (column - mean) / count
    return mean


@pytest.mark.parametrize("kind", KINDS)
def test_each_form_of_a_mean_gets_no_hazard(kind):
    for seed in SEEDS:
        x, _ = operands(kind, np.float32, 6000, seed, size=8)
        x = np.resize(x, (64, 6000))
        with np.errstate(all="ignore"):
            means = x.mean(1), (x / 6000).cumsum(1)[:, -1], running_mean(x)
        assert [hazards("mean", (x,), [each], dim=1) for each in means] == [[]] * 3


@pytest.mark.parametrize("name", NARROWED)
def test_narrowed_code_is_named(name):
    dtype, kernel, words = NARROWED[name]
    length = 1024 if name in ("float16, split-K", "float16, 8 blocks") else 4096
    for seed in SEEDS:
        (hazard,) = trial(kernel, *operands("normal", dtype, length, seed))
        assert words in hazard


def test_what_the_inputs_leave_measures_the_accumulator():
    kernel = partial(
        from_narrowed, fraction_bits=7, kernel=partial(blocked, accumulator=np.float16)
    )
    assert trial(kernel, *operands("normal", np.float32, 256, 0)) == [
        "in output, inputs were rounded to 7 fraction bits, as in bfloat16",
        "in output, sums kept about 9 fraction bits, "
        "as with terms left out or a float16 accumulator",
    ]


def test_one_narrowed_input_is_told_from_two():
    found = trial(lambda a, b: blas(a, narrowed(b, 7)), *operands("normal", np.float32, 1024, 0))
    assert found == ["in output, an input was rounded to 7 fraction bits, as in bfloat16"]


def test_a_width_with_no_name_is_still_measured():
    found = trial(lambda a, b: blas(a, narrowed(b, 14)), *operands("normal", np.float32, 128, 0))
    assert found == ["in output, sums kept about 14 fraction bits, as with terms left out"]


@pytest.mark.parametrize(
    ("name", "profile"),
    [
        ("TF32, rounded", "accumulator=tf32"),
        ("TF32, truncated", "compute=tf32"),
        ("bfloat16 inputs", "compute=bfloat16"),
        ("float32 inputs", "compute=float32"),
        ("float32 accumulator", "accumulator=float32"),
        ("float16, sequential", "loose"),
        ("bfloat16, blocks of 16", "accumulator=bfloat16"),
    ],
)
def test_a_declared_format_gets_no_hazard(name, profile):
    dtype, kernel, _ = NARROWED[name]
    for kind in ("normal", "positive", "constant rows"):
        assert trial(kernel, *operands(kind, dtype, 256, 0), profile) == []


@pytest.mark.parametrize("profile", ["accumulator=e20m4000", "compute=binary128", "strict"])
def test_a_wider_profile_still_tells_right_from_narrowed(profile):
    a, b = operands("normal", np.float64, 256, 0)
    assert [trial(x, a, b, profile) for x in (blas, tf32_product)] == [[], [f"in output, {TF32}"]]


def test_declaring_one_format_does_not_excuse_a_far_narrower_one():
    a, b = operands("normal", np.float64, 256, 0)
    assert trial(tf32_product, a, b, "accumulator=float32") == [f"in output, {TF32}"]


@pytest.mark.parametrize(("size", "length"), [(5, 1024), (16, 32), (0, 1024), (16, 0)])
def test_too_few_sums_or_terms_get_no_hazard(size, length):
    assert trial(tf32_product, *operands("normal", np.float32, length, 0, size)) == []


def test_a_few_wrong_elements_are_no_accumulator():
    a, b = operands("normal", np.float32, 1024, 0)
    got = blas(a, b)
    got[0, :3] += 1
    assert hazards("matmul", (a, b), [got]) == []


def test_sums_that_are_not_finite_do_not_hide_the_rest():
    assert trial(tf32_product, *operands("not finite", np.float32, 1024, 0)) == [
        f"in output, {TF32}"
    ]


def test_a_result_of_the_wrong_form_gets_no_hazard():
    a, b = operands("normal", np.float32, 1024, 0)
    got = tf32_product(a, b)
    for results in ([got.ravel()], [got.astype(np.float64)], [None], []):
        assert hazards("matmul", (a, b), results) == []


_CONVOLUTION = {"padding": 1, "stride": 2, "groups": 2}
# The shapes, the attributes, and the gradients that are long sums.
CALLS = {
    "matmul": ([(3, 96, 80), (80, 72)], {}, ["input", "other"]),
    "linear": ([(2, 48, 128), (80, 128), (80,)], {}, ["input", "weight", "bias"]),
    "conv2d": ([(2, 32, 15, 15), (48, 16, 3, 3), (48,)], _CONVOLUTION, ["input", "weight", "bias"]),
    "sum": ([(20, 64, 30)], {"dim": (0, 2)}, []),
    "mean": ([(300, 64)], {"dim": 0}, []),
}


def hazards_of_torch(op, dtype, change):
    shapes, attributes, _ = CALLS[op]
    function = getattr(torch.nn.functional, op, None) or getattr(torch, op)
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(each, generator=generator).to(dtype) for each in shapes]
    seen = [change(each).requires_grad_() for each in inputs[:2]]
    seen += [each.clone().requires_grad_() for each in inputs[2:]]
    output = function(*seen, **attributes)
    cotangent = torch.randn(output.shape, generator=generator).to(dtype)
    gradients = torch.autograd.grad(output, seen, change(cotangent))
    inputs, gradients = ([to_numpy(x, "x") for x in each] for each in (inputs, gradients))
    forward = hazards(op, inputs, [to_numpy(output, "x")], **attributes)
    return forward, hazards(op, inputs, gradients, to_numpy(cotangent, "x"), **attributes)


def to_tf32(tensor):
    return torch.from_numpy(narrowed(tensor.detach().numpy(), 10))


@pytest.mark.parametrize("op", CALLS)
def test_each_op_and_each_gradient_is_covered(op):
    forward, backward = hazards_of_torch(op, torch.float32, to_tf32)
    assert forward == [f"in output, {TF32}"]
    assert backward == [f"in grad_{name}, {TF32}" for name in CALLS[op][2]]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("op", CALLS)
def test_torchs_own_ops_get_no_hazard(op, dtype):
    assert hazards_of_torch(op, dtype, torch.clone) == ([], [])


def test_parts_that_the_spec_lets_be_stored_get_no_hazard():
    """A broadcast operand's gradient may be stored for each batch; a plain product's may not."""
    a, b = operands("normal", BF16, 1024, 0)
    got = split_k(a, b, BF16)
    left, cotangent = a.T.reshape(8, 128, 16), b.reshape(8, 128, 16)
    assert hazards("matmul", (left, np.ones((16, 16), BF16)), [None, got], cotangent) == []
    assert hazards("matmul", (a, b), [got]) != []


def tf32_when_large(input, other):
    """As libraries do, which keep their tensor cores for large calls."""
    if min(input.ndim, other.ndim) < 2 or min(*input.shape, *other.shape) < 64:
        return input @ other
    return (input + (to_tf32(input) - input).detach()) @ (other + (to_tf32(other) - other).detach())


def small_only(input, other):
    if input.numel() * other.numel() >= 2**30:
        raise MemoryError("too large")
    return input @ other


def test_the_suite_probes_with_a_large_call():
    forward, vjp = truestep.check(tf32_when_large, op="matmul", dtype="float32").results
    assert (forward.verdict, vjp.verdict) == ("fail", "fail")
    assert "allow_tf32" in forward.counterexample.causes[0]


def test_what_only_the_probe_meets_is_judged_too():
    def product(input, other):
        return (tf32_when_large if other.numel() >= 2**17 else torch.matmul)(input, other)

    (row,) = truestep.check(product, op="matmul", dtype="float32", without="vjp").results
    assert (row.verdict, row.hazards) == ("undecided", [f"in output, {TF32}"])


def test_a_target_that_fails_on_the_probe_is_not_probed():
    rows = truestep.check(small_only, op="matmul", dtype="float32").results
    assert [(each.verdict, each.hazards) for each in rows] == [("pass", [])] * 2


def test_our_own_kernels_get_no_hazard(monkeypatch):
    monkeypatch.setattr(OpRow, "_cases", lambda row: row._probes)  # other tests play the rest
    rows = truestep.check(op=list(CALLS)).results
    assert [each.hazards for each in rows] == [[]] * 2 * len(CALLS) * len(DTYPES)
    assert "skip" not in {each.verdict for each in rows}
