"""Verdicts on ops that hold their tensors otherwise than torch does."""

import numpy as np
import pytest
import torch
from flax import nnx

import truestep


def one_plus(x, w, eps=1e-6):
    wide = x.float()
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    return (normed * (1 + w.float())).to(x.dtype)


def dense(x, w):
    return np.matmul(x, w)


def dense_vjp(u, x, w):
    rows, cotangents = x.reshape(-1, len(w)), u.reshape(-1, w.shape[1])
    gradient = rows.T @ cotangents
    gradient[0, -1] *= 2
    return u @ w.T, gradient


def overrunning(x, w):
    np.lib.stride_tricks.as_strided(w, (w.size + 1,), (w.itemsize,))[-1] = 0
    return np.matmul(x, w)


def check(target, op, dtype="float32", **arguments):
    return truestep.check(target, op=op, dtype=dtype, **{"budget": 0, **arguments}).results


@pytest.mark.parametrize(("named", "verdict"), [("one-plus-weight", "pass"), ("torch", "fail")])
def test_a_convention_that_is_named_is_held_to(named, verdict):
    (row,) = check(one_plus, "rms_norm", "bfloat16", options={"convention": named}, without="vjp")
    assert row.verdict == verdict


def test_a_fault_under_another_convention_fails_and_is_reproduced():
    forward, vjp = check(dense, "linear")
    assert (forward.verdict, vjp.verdict) == ("pass", "fail")
    found, printed = vjp.counterexample, []
    assert found.output == "grad_weight" and found.index[1] == 0 < found.index[0]
    exec(found.reproduction, {"print": printed.append})
    assert printed == [found.got]


def test_a_stray_write_beside_a_rearranged_input_is_seen():
    with pytest.raises(truestep.UsageError, match="wrote outside weight"):
        check(overrunning, "linear", options={"convention": "in-out"}, without="layouts")


def test_an_instance_is_skipped_in_a_format_that_it_was_not_built_for():
    (row,) = check(nnx.Embed(4, 2, rngs=nnx.Rngs(0)), "embedding", "bfloat16", without="vjp")
    assert row.verdict == "skip" and "built for float32" in row.reason
