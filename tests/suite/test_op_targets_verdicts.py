"""Verdicts on users' ops: what a target does not offer is no failure, and hides none."""

import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.nn import functional

import truestep

EXAMPLE = Path(__file__).parents[2] / "examples" / "my_rms_norm.py"


def check(target, op, dtype="float32", **arguments):
    return truestep.check(target, op=op, dtype=dtype, budget=0, **arguments).results


def verdicts(*arguments, **more):
    return [each.verdict for each in check(*arguments, **more)]


@jax.custom_vjp
def jax_tanh(x):
    return jnp.tanh(x)


jax_tanh.defvjp(lambda x: (jnp.tanh(x), jnp.tanh(x)), lambda y, u: (u * (1 - y),))


def lookup(table, ids):
    return table[ids]


def lookup_vjp(u, table, ids):
    gradient = np.zeros_like(table)
    gradient[ids] = u  # a repeated index overwrites
    return gradient, None


@pytest.mark.parametrize(
    ("target", "op"),
    [(f"{EXAMPLE}:Wrong", "rms_norm"), (jax_tanh, "tanh"), (f"{__file__}:lookup", "embedding")],
    ids=["torch", "jax", "numpy"],
)
def test_a_wrong_backward_fails_and_its_reproduction_prints_the_judged_value(target, op):
    forward, backward = check(target, op)
    assert (forward.verdict, backward.verdict) == ("pass", "fail")
    found, printed = backward.counterexample, []
    assert "truestep" not in found.reproduction.replace(str(EXAMPLE.parents[1]), "")
    exec(found.reproduction, {"print": printed.append})
    np.testing.assert_equal(printed, [found.got])


def test_the_example_fools_allclose_and_its_right_twin_passes():
    example = runpy.run_path(str(EXAMPLE))
    x, w, u = torch.randn(3, 64, generator=torch.Generator().manual_seed(0), requires_grad=True)
    grads = [torch.autograd.grad(example[y].apply(x, w, 1e-6), x, u) for y in ("Right", "Wrong")]
    assert torch.allclose(*grads[0], *grads[1], atol=1e-5)
    assert verdicts(example["Right"], "rms_norm") == ["pass", "pass"]


def test_a_restricted_target_still_meets_the_telling_cases():
    def unshifted(x):
        assert x.ndim == 3
        return np.exp(x) / np.exp(x).sum(-1, keepdims=True)

    def drops_the_tail(x):
        return x[:, :256].sum(1)

    (row,) = check(unshifted, "softmax")
    assert (row.verdict, len(row.counterexample.shapes[0])) == ("fail", 3)
    assert "outside its bound" in row.reason
    (row,) = check(drops_the_tail, "sum", options={"dim": 1}, rank=2, library="numpy")
    assert row.counterexample.shapes[0][1] > 256


def test_a_wrong_shape_on_some_ranks_fails_with_a_hint():
    def flattens(x):
        return torch.relu(x.reshape(-1, x.shape[-1]))

    assert "give rank=2" in check(flattens, "relu")[0].reason
    assert verdicts(flattens, "relu", rank=2) == ["pass", "pass"]


@pytest.mark.parametrize(
    ("target", "op", "options", "note"),
    [
        (lambda x: torch.softmax(x, 1), "softmax", {"dim": -1}, "dim=-1"),
        (lambda x: functional.layer_norm(x, x.shape[-1:], eps=0), "layer_norm", {}, "eps=1e-05"),
        (lambda x, w, b: functional.layer_norm(x, w.shape, b, w), "layer_norm", {}, "weight is w"),
        (
            lambda x: functional.gelu(x, approximate="tanh"),
            "gelu",
            {},
            "options={'approximate': 'tanh'}",
        ),
    ],
)
def test_a_fault_is_not_taken_for_a_mistake_in_binding(target, op, options, note):
    (row,) = check(target, op, options=options, without="vjp")
    assert row.verdict == "fail" and note in "\n".join([*row.notes, *row.counterexample.causes])


def test_a_norm_that_ignores_all_but_the_last_axis_must_say_so():
    def norm(x, normalized_shape):
        return functional.layer_norm(x, x.shape[-1:])

    (row,) = check(norm, "layer_norm", without="vjp")
    assert row.verdict == "fail" and "annotate normalized_shape: int" in "\n".join(row.notes)
    norm.__annotations__["normalized_shape"] = int
    assert verdicts(norm, "layer_norm", without="vjp") == ["pass"]


def test_an_op_in_place_passes_with_a_hazard():
    forward, backward = check(torch.nn.ReLU(inplace=True), "relu")
    assert (forward.verdict, backward.verdict) == ("pass", "pass")
    assert "the call overwrites input" in forward.hazards


def test_a_forward_may_turn_strides_down_but_its_backward_may_not():
    class Negate(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            assert x.is_contiguous()
            return -x

        @staticmethod
        def backward(ctx, u):
            return -u.view(-1).view_as(u)

    forward, backward = check(Negate, "negate")
    assert (forward.verdict, backward.verdict) == ("pass", "fail")
    assert "an input that is not contiguous" in "\n".join(forward.notes)
    assert any("cotangent" in each for each in backward.counterexample.conditions)


def test_a_backward_must_take_what_its_forward_takes():
    class Linear(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(x, w)
            return x @ w.T

        @staticmethod
        def backward(ctx, u):
            x, w = ctx.saved_tensors
            return u @ w, torch.mm(u.t(), x)

    forward, backward = check(Linear, "linear")
    assert (forward.verdict, backward.verdict) == ("pass", "fail")
    assert "raised" in backward.reason and "rank=2" in backward.reason


def test_a_missing_gradient_fails_unless_it_is_left_out():
    def loss(prediction, target):
        return torch.nn.functional.mse_loss(prediction, target.detach())

    _, backward = check(loss, "mse")
    assert backward.verdict == "fail"
    assert "without='target-gradient'" in str(backward)
    assert verdicts(loss, "mse", without="target-gradient") == ["pass", "pass"]
    assert verdicts(loss, "mse", without="vjp") == ["pass"]


def test_a_format_that_is_not_taken_is_skipped():
    def only_single(x):
        assert x.dtype == np.float32
        return np.abs(x)

    skipped, passed = check(only_single, "abs", ["float16", "float32"])
    assert (skipped.verdict, passed.verdict) == ("skip", "pass")
    assert "does not take float16" in skipped.reason


def test_a_loss_with_no_ignore_index_meets_no_ignored_row():
    def loss(logits, labels):
        return -logits.log_softmax(1).gather(1, labels[:, None]).mean()

    assert verdicts(loss, "cross_entropy") == ["pass", "pass"]


@pytest.mark.parametrize("library", ["numpy", "torch", "jax"])
def test_set_and_rank_narrow_a_library_too(library):
    report = truestep.check(
        library, op="max", dtype="float32", options={"dim": 0, "keepdim": True}, rank=1, budget=0
    )
    assert report.verdict == "pass"
    assert "not varied: dim=0, keepdim=True, rank 1" in str(report)
    assert library in report.environment["versions"]
