"""Every fault planted in an op is caught, shrunk and reproduced."""

import numpy as np
import planted_ops as planted
import pytest
import torch
from extent import SEEDS
from power.judging import unexplained

import truestep

FAULTS = [pytest.param(*each, id=f"{each[0].__name__}-{each[2]}") for each in planted.FAULTS]


@pytest.mark.filterwarnings("ignore:var")
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("target", "op", "variant", "dtype", "arguments"), FAULTS)
def test_fault_is_caught(target, op, variant, dtype, arguments, seed):
    without = "vjp" if variant == "forward" else None
    with unexplained():
        report = truestep.check(target, op=op, dtype=dtype, seed=seed, without=without, **arguments)
    found = next(each for each in report.results if each.variant == variant).counterexample
    assert found.got is not None  # a wrong value, and not an exception
    assert found.elements <= (4097 if target is planted.only_the_first_block else 200)
    printed = []
    with np.errstate(all="ignore"):
        exec(found.reproduction, {target.__name__: target, "print": printed.append})
    np.testing.assert_equal(printed, [found.got])


def floats(*values):
    return [np.float32(each) for each in values]


@pytest.mark.parametrize(
    ("target", "op", "inputs", "cotangent", "attributes", "right", "wrong"),
    [
        (planted.ties_each_get_all, "max", floats([1, 1]), 1, {}, [[0.25, 0.75]], [[1, 1]]),
        (planted.power_at_zero, "power", floats(0, 2), 1, {}, [0, 0], [0, np.nan]),
        (
            planted.repeated_indices_overwrite,
            "embedding",
            [np.array([0, 0]), np.float32([[5]])],
            [[1], [1]],
            {},
            [None, [[2]]],
            [None, [[1]]],
        ),
        (
            planted.broadcast_ignores_cotangent,
            "multiply",
            floats([1, 1], [1]),
            [2, 3],
            {},
            [[2, 3], [5]],
            [[2, 3], [2]],
        ),
        (
            planted.first_rows_cotangent_for_all,
            "cross_entropy",
            [np.zeros((2, 2), np.float32), np.array([0, 0])],
            [0, 1],
            {"reduction": "none"},
            [[[0, 0], [-0.5, 0.5]], None],
            [[[0, 0], [0, 0]], None],
        ),
        (
            planted.backward_without_the_shift,
            "softmax",
            floats([0, 1024]),
            [1, 1],
            {},
            [[0, 0]],
            [[np.nan, np.nan]],
        ),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_known_case_of_a_vjp(target, op, inputs, cotangent, attributes, right, wrong):
    def verdict(gradients):
        given = [None if each is None else np.float32(each) for each in gradients]
        return truestep.check_vjp(op, inputs, np.float32(cotangent), given, **attributes).verdict

    with np.errstate(all="ignore"):
        got = target.vjp(np.float32(cotangent), *inputs)
    np.testing.assert_equal(list(got) if isinstance(got, tuple) else [got], wrong)
    assert (verdict(right), verdict(wrong)) == ("pass", "fail")


def test_known_case_of_a_one_pass_variance():
    x, eps = np.float32([8192, 8193]), 2.0**-20
    wrong = planted.one_pass_variance(x, eps)
    assert wrong.tolist() == [-512, 512]
    assert truestep.check_op("layer_norm", [x], wrong, eps=eps).verdict == "fail"
    assert truestep.check_op("layer_norm", [x], np.float32([-1, 1]), eps=eps).verdict == "pass"


def test_a_vjp_from_the_rounded_output_conforms_with_a_hazard():
    x = torch.tensor([256.0, 256.0], dtype=torch.bfloat16, requires_grad=True)
    u = torch.ones((), dtype=torch.bfloat16)
    (rounded,) = torch.autograd.grad(x.logsumexp(0), x, u)
    assert rounded.tolist() == [1, 1]
    rows = [
        truestep.check_vjp("logsumexp", [x], u, [each]).results[0]
        for each in (rounded, rounded / 2)
    ]
    assert [each.verdict for each in rows] == [
        "undecided"
    ] * 2  # a bound that holds both is vacuous
    assert [len(each.hazards) for each in rows] == [1, 0]
    assert truestep.check("torch", op="logsumexp", dtype="bfloat16").results[1].hazards


def test_a_norm_whose_vjp_overflows_on_the_weight_fails():
    """As in Llama's, which applies the weight in storage: 32 × −3704 is past float16."""
    x, weight, u = torch.tensor([[-0.0625], [-3704], [32]], dtype=torch.float16)
    y = x.requires_grad_().float()
    output = weight * (y * (y.square().mean() + 1e-6).rsqrt()).half()
    (gradient,) = torch.autograd.grad(output, x, u)
    assert (
        truestep.check_vjp("rms_norm", (x, weight), u, (gradient, None), eps=1e-6).verdict == "fail"
    )
