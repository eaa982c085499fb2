"""Failures of torch and jax that the docs list: the suite finds each, and its script shows it."""

import numpy as np
import pytest
import torch
from reproductions import printed_by

import truestep


def failure(**arguments):
    rows = truestep.check("torch", **arguments).results
    return next(each.counterexample for each in rows if each.verdict == "fail")


def test_fused_sgd_skips_whole_vectors_in_bfloat16():
    found = failure(rule="sgd", dtype="bfloat16", options={"fused": True})
    assert found.elements <= 17
    assert printed_by(found.reproduction) == [found.got] == [found.inputs["param"]]


def test_fused_sgd_raises_on_a_late_first_gradient():
    found = failure(rule="sgd", dtype="float32", options={"fused": True})
    with pytest.raises(TypeError, match="NoneType"):
        printed_by(found.reproduction)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("rule", ["adagrad", "adam", "adamw"])
def test_fused_steps_ignore_strides(rule):
    found = failure(rule=rule, dtype="float32", options={"fused": True})
    assert found.conditions in (["strided gradient"], ["strided parameter"])
    assert printed_by(found.reproduction) == [found.got]


def test_a_threaded_sum_rounds_its_partial_sums():
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        assert truestep.check("torch", op="sum", dtype="bfloat16").verdict == "pass"
        torch.set_num_threads(2)
        found = failure(op="sum", dtype="bfloat16")
        assert printed_by(found.reproduction) == [found.got]
    finally:
        torch.set_num_threads(threads)


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    ("library", "op", "dtype", "variant"),
    [
        ("torch", "batch_norm", "float32", "vjp"),
        ("torch", "embedding", "bfloat16", "vjp"),
        ("torch", "layer_norm", "bfloat16", "vjp"),
        ("torch", "max_pool2d", "bfloat16", "vjp"),
        ("torch", "mse_loss", "float16", "vjp"),
        ("jax", "power", "float32", "vjp"),
        ("jax", "layer_norm", "float32", "forward"),
        ("jax", "embedding", "bfloat16", "vjp"),
    ],
)
def test_a_finding_in_an_op(library, op, dtype, variant):
    without = "vjp" if variant == "forward" else None
    rows = truestep.check(library, op=op, dtype=dtype, without=without).results
    assert [each.variant for each in rows if each.verdict == "fail"] == [variant]
    found = rows[-1].counterexample
    np.testing.assert_equal(printed_by(found.reproduction), [found.got])
