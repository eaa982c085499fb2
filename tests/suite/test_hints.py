"""A hint appears only if it was confirmed, and in the caller's own language."""

import itertools

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.nn import functional

import truestep
from truestep.judge.phrasing import as_python


def only_failure(report):
    return next(each.counterexample for each in report.results if each.counterexample)


@pytest.mark.parametrize(("kind", "period"), [("rule", 60), ("op", 25)])
def test_a_target_that_errs_now_and_then_is_said_not_to_repeat(kind, period):
    calls = itertools.count(1)

    def exp(input):
        return np.exp(input) * np.float32(1.001 if next(calls) % period == 0 else 1)

    def step(param, grad, state, *, lr, weight_decay):
        lr = lr * (1.5 if next(calls) % period == 0 else 1)
        return param - lr * (grad + weight_decay * param), state

    target, subject = (exp, "exp") if kind == "op" else (step, "sgd")
    found = only_failure(truestep.check(target, dtype="float32", **{kind: subject}))
    (cause,) = found.causes
    assert cause.startswith("its results do not repeat") and found.looser_profile is None


@pytest.mark.parametrize("factor", [1.11, 1.01, 1.001])
def test_a_wrong_formula_is_not_taken_for_a_narrow_format(factor):
    rng = np.random.default_rng(0)
    x, weight = rng.standard_normal((2, 16, 16), np.float32)
    wrong = functional.layer_norm(torch.tensor(x), (16,)).numpy() * np.float32(factor)
    reports = [
        truestep.check_op("layer_norm", [x], wrong),
        truestep.check_step(
            "sgd", x, weight, None, x - weight * np.float32(factor / 64), None, lr=1 / 64
        ),
    ]
    assert [only_failure(each).looser_profile for each in reports] == [None, None]


def test_a_format_that_the_results_show_is_named():
    x = np.random.default_rng(0).standard_normal((16, 16), np.float32)
    narrow = np.tanh(x.astype(ml_dtypes.bfloat16)).astype(np.float32)
    report = truestep.check_op("tanh", [x], narrow)
    assert only_failure(report).looser_profile == "compute=bfloat16"
    assert "conforms with profile='compute=bfloat16'" in str(report)


def test_dropped_terms_are_not_taken_for_a_narrow_accumulator():
    a, b = np.random.default_rng(0).standard_normal((2, 32, 256)).astype(ml_dtypes.bfloat16)
    product = (np.float32(a[:, :-8]) @ np.float32(b[:, :-8]).T).astype(a.dtype)
    assert only_failure(truestep.check_op("matmul", [a, b.T], product)).looser_profile is None


class ForwardOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx, input):
        return input.softmax(-1)

    @staticmethod
    def backward(ctx, u):
        raise RuntimeError("no backward yet")


def detached(input, dim=-1):
    return input.detach().softmax(dim)


@pytest.mark.parametrize("kernel", [ForwardOnly, detached])
def test_a_kernel_with_no_backward_is_not_told_to_give_a_rank(kernel):
    text = str(truestep.check(kernel, op="softmax", dtype="float32", budget=0))
    assert "rank" not in text and "give without='vjp'" in text and "--" not in text


def test_an_error_speaks_python_to_python():
    with pytest.raises(truestep.UsageError, match=r"give options=\{'dim': 0\} if that is meant"):
        truestep.check(lambda x: torch.softmax(x, 0), op="softmax")


@pytest.mark.parametrize(
    ("flags", "keywords"),
    [
        (
            "give --set dim=-1, or else --set eps=1e-05",
            "give options={'dim': -1}, or else options={'eps': 1e-05}",
        ),
        ("give --map weight=s --map bias=o", "give names={'weight': 's', 'bias': 'o'}"),
        ("(give --rank 2; or --set fused=true)", "(give rank=2; or options={'fused': True})"),
        ("--set betas=FIRST,SECOND", "options={'betas': (FIRST,SECOND)}"),
        ("--set dim=(0, 2).", "options={'dim': (0, 2)}."),
        ("--rank and --library apply to ops", "rank= and library= apply to ops"),
        ("--map and --library do not apply", "names= and library= do not apply"),
        ("give --rule file.py:name", "give rule='file.py:name'"),
        ("with --rule or --op", "with rule= or op="),
        ("--without absent-gradients checks", "without='absent-gradients' checks"),
        ("add --update-expected, and no --huge", "add update_expected=True, and no huge=True"),
        ("run truestep check FILE --case x", "run truestep check FILE --case x"),
    ],
)
def test_flags_become_keywords(flags, keywords):
    assert as_python(flags) == keywords


def test_an_argument_that_the_op_lacks_is_named_as_not_judged():
    def attention(query, key, value, sinks=None, slopes=None):
        return functional.scaled_dot_product_attention(query, key, value)

    report = truestep.check(attention, op="attention", dtype="float32", without="vjp", budget=0)
    assert "not judged: any value of sinks, slopes but the default" in str(report)
