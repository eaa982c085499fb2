"""Faults that show only in how autograd calls a backward, or at a count past 16 or 32 bits."""

import functools
import math

import numpy as np
import pytest
import torch
from reproductions import printed_by
from torch.nn import functional

import truestep
from truestep.adapters.inputs import edge_cases
from truestep.suite import huge_ops


def vjp_row(function, op, dtype="float32", **more):
    forward, vjp = truestep.check(function, op=op, dtype=dtype, **more).results
    assert forward.verdict == "pass"
    return vjp


class Concatenate(torch.autograd.Function):
    """It does not step over a part that needs no gradient."""

    @staticmethod
    def forward(ctx, dim, *parts):
        ctx.dim, ctx.sizes = dim, [each.shape[dim] for each in parts]
        return torch.cat(parts, dim)

    @staticmethod
    def backward(ctx, u):
        start, gradients = 0, []
        for size, is_needed in zip(ctx.sizes, ctx.needs_input_grad[1:], strict=True):
            gradients.append(u.narrow(ctx.dim, start, size) if is_needed else None)
            start += size * is_needed
        return None, *gradients


def concatenate(tensors, dim=0):
    return Concatenate.apply(dim, *tensors)


class NoBiasGradientAlone(torch.autograd.Function):
    @staticmethod
    def forward(ctx, input, weight, bias):
        ctx.save_for_backward(input, weight)
        return functional.linear(input, weight, bias)

    @staticmethod
    def backward(ctx, u):
        input, weight = ctx.saved_tensors
        rows = u.reshape(input.shape[:-1].numel(), len(weight))
        by_bias = rows.sum(0) if ctx.needs_input_grad[1] else None
        return u @ weight, rows.T @ input.reshape(len(rows), input.shape[-1]), by_bias


@pytest.mark.parametrize(
    ("function", "op"), [(concatenate, "concatenate"), (NoBiasGradientAlone, "linear")]
)
def test_a_backward_that_needs_every_input_to_want_a_gradient_fails(function, op):
    found = vjp_row(function, op).counterexample
    assert found.kind == "wrong value" and "no gradient wanted of" in found.conditions[0]
    assert vjp_row(function, op, without="frozen-inputs", budget=0).verdict == "pass"


def misreading_stride_zero(u):
    """As a kernel that takes a tensor for dense if none of its strides leaves a gap."""
    dense = torch.empty(u.shape).stride()
    return u.as_strided(u.shape, dense) if u.numel() > 1 and not any(u.stride()) else u


def reading_densely(function):
    def call(*inputs):
        output = function(*inputs)
        if output.requires_grad:
            output.register_hook(misreading_stride_zero)
        return output

    return call


def linear(input, weight, bias=None):
    return reading_densely(functional.linear)(input, weight, bias)


def tanh(input):
    return reading_densely(torch.tanh)(input)


@pytest.mark.parametrize("function", [linear, tanh])
def test_a_backward_that_misreads_a_cotangent_of_stride_zero_fails(function):
    found = vjp_row(function, function.__name__).counterexample
    assert found.conditions == ["expanded cotangent"]
    assert printed_by(found.reproduction, **{function.__name__: function}) == [found.got]


def keeping_the_gradient_in_the_logits(write):
    class Loss(torch.autograd.Function):
        @staticmethod
        def forward(ctx, input, target):
            with torch.enable_grad():
                loss = functional.cross_entropy(
                    copy := input.detach().clone().requires_grad_(), target
                )
                (ctx.gradient,) = torch.autograd.grad(loss, copy)
            if ctx.needs_input_grad[0]:
                write(input, ctx.gradient)
            return loss.detach()

        @staticmethod
        def backward(ctx, u):
            return u * ctx.gradient, None

    return Loss


@pytest.mark.parametrize(
    "write",
    [lambda x, new: x.data.copy_(new), lambda x, new: np.copyto(x.detach().numpy(), new.numpy())],
    ids=["data", "numpy"],
)
def test_an_input_that_is_overwritten_without_autograds_knowledge_fails(write):
    loss, z = keeping_the_gradient_in_the_logits(write), torch.zeros(1, 2, requires_grad=True)
    loss.apply(z.exp(), torch.tensor([0])).backward()
    assert z.grad.tolist() == [[0.25, 0.25]]  # the harm: it should be −1/2 and 1/2
    found = vjp_row(loss, "cross_entropy", without="target-gradient", budget=0).counterexample
    assert found.problem == "input is overwritten without autograd's knowledge"


def test_one_that_autograd_knows_of_is_a_hazard():
    loss = keeping_the_gradient_in_the_logits(lambda x, new: x.detach().copy_(new))
    row = vjp_row(loss, "cross_entropy", without="target-gradient", budget=0)
    assert row.verdict == "pass" and "the call overwrites input" in row.hazards


def counting_in(dtype, op):
    def forward(input, dim=None, keepdim=False):
        if op == "max":
            return input.max(dim, keepdims=keepdim)
        return input.mean(dim, np.float64, keepdims=keepdim).astype(input.dtype)

    def vjp(u, input, dim=None, keepdim=False):
        top = forward(input, dim, True)
        chosen = input == top if op == "max" else np.ones(input.shape, bool)
        count = chosen.sum(dim, keepdims=True).astype(dtype)
        return np.asarray(u.reshape(top.shape) / count * chosen).astype(input.dtype)

    forward.vjp = vjp
    return forward


@pytest.mark.sampled(2)
@pytest.mark.parametrize("op", ["max", "mean"])
def test_a_count_that_is_held_in_16_bits_fails(op):
    ones, u = np.ones(2**16, np.float16), np.float16(1)
    assert truestep.check_vjp(op, [ones], u, [ones * np.float16(2**-16)]).verdict == "pass"
    assert truestep.check_vjp(op, [ones], u, [ones * 0]).verdict == "fail"
    found = vjp_row(wrong := counting_in(np.float16, op), op, "float16", budget=0).counterexample
    with np.errstate(over="ignore"):
        assert printed_by(found.reproduction, forward=wrong) == [found.got] == [0]
    assert vjp_row(counting_in(np.float32, op), op, "float16", budget=0).verdict == "pass"


WRAP = 2**19  # in place of 2³², and past every other case


def wrapped(array):
    return np.resize(array.ravel()[:WRAP], array.shape)


def multiply(input, other):
    return input * other


def multiply_vjp(u, input, other):
    def summed(terms, like):
        padded = (1,) * (terms.ndim - like.ndim) + like.shape
        axes = tuple(at for at, size in enumerate(padded) if size == 1)
        return np.asarray(terms.sum(axes, keepdims=True)).reshape(like.shape)

    return summed(u * other, input), summed(np.asarray(wrapped(u) * input), other)


def softmax(input, dim=-1):
    shifted = np.exp(wrapped(input) - wrapped(input).max(dim, keepdims=True))
    return shifted / shifted.sum(dim, keepdims=True)


@pytest.mark.parametrize("function", [multiply, softmax])
def test_an_index_that_wraps_fails_with_huge(function, monkeypatch):
    monkeypatch.setattr(huge_ops, "LIMITS", (WRAP,))
    settings = {"op": function.__name__, "dtype": "float32", "budget": 0}
    assert truestep.check(function, **settings).verdict == "pass"
    found = truestep.check(function, huge=True, **settings).results[-1].counterexample
    assert WRAP <= np.ravel_multi_index(found.index, found.shapes[0]) < WRAP + 8


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_correct_ops_pass_with_huge(library, monkeypatch):
    monkeypatch.setattr(huge_ops, "LIMITS", (WRAP,))
    report = truestep.check(
        library, op=["linear", "gather", "reshape"], dtype="float32", huge=True, budget=0
    )
    report.assert_passed()
    assert str(report).count("the huge case has shape") == 4
    assert str(report).count("no huge case was run") == 2


def test_a_huge_case_that_no_memory_holds_is_skipped(monkeypatch):
    monkeypatch.setattr(huge_ops, "LIMITS", (2**50,))
    (row,) = truestep.check("numpy", op="relu", dtype="float32", huge=True, without="vjp").results
    assert row.verdict == "skip" and "GiB of memory" in row.reason


def relu_that_cannot_allocate(x):
    return np.maximum(np.empty(2**60, np.int8) if x.size > WRAP else x, 0)


def relu_that_torch_cannot_allocate(x):
    if x.size > WRAP:
        torch.empty(2**58)
    return np.maximum(x, 0)


@pytest.mark.parametrize("relu", [relu_that_cannot_allocate, relu_that_torch_cannot_allocate])
def test_running_out_of_memory_is_a_fault_only_outside_the_huge_case(relu, monkeypatch):
    monkeypatch.setattr(huge_ops, "LIMITS", (WRAP,))
    settings = {"op": "relu", "dtype": "float32", "without": "vjp", "huge": True, "budget": 0}
    (row,) = truestep.check(relu, library="numpy", seed=3, **settings).results
    assert row.verdict == "skip" and "ran out of memory here" in row.reason

    def wasteful(x):
        return relu(np.zeros(WRAP + 1)) if 1000 < x.size < WRAP else np.maximum(x, 0)

    assert truestep.check(wasteful, library="numpy", **settings).verdict == "fail"


def test_an_optimizer_that_runs_out_of_memory_with_huge_is_skipped(monkeypatch):
    class Hungry(torch.optim.SGD):
        def step(self):
            if self.param_groups[0]["params"][0].numel() == 2 * WRAP + 1:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return super().step()

    monkeypatch.setattr(edge_cases, "HUGE", 2 * WRAP + 1)
    report = truestep.check(Hungry, rule="sgd", dtype="float32", huge=True, budget=0, seed=3)
    assert [(x.verdict, "ran out of memory" in x.reason) for x in report.results] == [
        ("skip", True)
    ]


KILLED = f"""
import os
import numpy as np
from truestep.suite import huge_ops

huge_ops.LIMITS = ({WRAP},)

def relu(x):
    if x.size > {WRAP}:
        os.kill(os.getpid(), NUMBER)
    return np.maximum(x, 0)
"""


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("number", "verdict"), [(9, "skip"), (11, "fail")])
def test_the_systems_kill_in_the_huge_case_is_no_crash(number, verdict, tmp_path):
    (file := tmp_path / "killed.py").write_text(KILLED.replace("NUMBER", str(number)))
    settings = {"op": "relu", "dtype": "float32", "without": "vjp", "huge": True, "budget": 0}
    (row,) = truestep.check(f"{file}:relu", library="numpy", timeout=60, **settings).results
    assert row.verdict == verdict and f"died of signal {number}" in row.reason


def spoiled(function, is_large):
    """Right, until its tensors are large."""

    @functools.wraps(function)
    def call(*inputs, **attributes):
        output = function(*inputs, **attributes)
        return output * math.nan if is_large(*(x.shape for x in inputs)) else output

    return call


def attention(query, key, value):
    return functional.scaled_dot_product_attention(query, key, value)


def matmul(input, other):
    return input @ other


def layer_norm(input, eps=1e-5):
    return functional.layer_norm(input, input.shape[-1:], eps=eps)


def log_softmax(input):
    return input.log_softmax(-1)


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    ("function", "is_large", "shapes"),
    [
        (attention, lambda q, k, v: min(q[-2], k[-2]) >= 36, [(36, 1)] * 3),
        (
            matmul,
            lambda a, b: min(len(a), len(b)) > 1 and min(a[-2], b[-1]) >= 65,
            [(65, 1), (1, 65)],
        ),
        (layer_norm, lambda x: len(x) > 1 and x[-2] >= 4 and x[-1] >= 32, [(4, 32)]),
        (log_softmax, lambda x: len(x) > 1 and min(x[-2:]) > 128, [(129, 129)]),
    ],
)
def test_a_fault_that_needs_two_long_axes_fails(function, is_large, shapes):
    settings = {"op": function.__name__, "dtype": "float32", "without": "vjp", "library": "torch"}
    (row,) = truestep.check(spoiled(function, is_large), **settings).results
    assert [each[-2:] for each in row.counterexample.shapes] == shapes


def test_a_wrong_tile_that_the_bound_hides_fails():
    def kernel(query, key, value, is_causal=False):
        output = functional.scaled_dot_product_attention(query, key, value, is_causal=is_causal)
        if key.shape[-2] > 128:
            output[..., 128:, :] *= 1.5
        return output

    (row,) = truestep.check(
        kernel, op="attention", dtype="bfloat16", without="vjp", budget=0
    ).results
    assert (row.counterexample.basis, row.counterexample.region) == (
        "noise",
        "output[:, :, 128:515, :]",
    )
