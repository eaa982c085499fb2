"""A user's clipping or accumulation on two gloo ranks."""

import os

import pytest
import torch
import torch.distributed as dist

import truestep

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")


def clip(grads, max_norm, is_reduced=True):
    square = sum(g.double().square().sum() for g in grads)
    if is_reduced:
        dist.all_reduce(square)
    norm = square.sqrt().item()
    return [g * (max_norm / max(norm, max_norm)) for g in grads], norm


def clip_parameters(parameters, max_norm):
    for p, grad in zip(parameters, clip([p.grad for p in parameters], max_norm)[0], strict=True):
        p.grad = grad


def mean(batches, counts, extra=1):
    total = torch.tensor(sum(counts))
    dist.all_reduce(total)
    sums = [
        sum(n * g.double() for n, g in zip(counts, x, strict=True))
        for x in zip(*batches, strict=True)
    ]
    for each in (sums := [x.contiguous() for x in sums]):
        dist.all_reduce(each)
    return [each / total / extra for each in sums]


def row(target, rule, **options):
    options |= {"ranks": 2}
    (result,) = truestep.check(target, rule=rule, dtype="float32", options=options).results
    return result


@pytest.mark.parametrize(
    ("target", "rule"),
    [
        pytest.param(clip, "clip_grad_norm", marks=pytest.mark.full),
        pytest.param(clip_parameters, "clip_grad_norm", marks=pytest.mark.full),
        (mean, "accumulation"),
    ],
)
def test_a_correct_function_passes(target, rule):
    found = row(target, rule)
    assert (found.verdict, found.variant) == ("pass", "2 ranks"), str(found)


def test_clipping_by_the_norm_of_a_shard_fails():
    found = row(clip, "clip_grad_norm", is_reduced=False).counterexample
    assert found.shapes[1:] and found.got == 1
    assert found.causes == ["each rank clips by the norm of its own shard"]
    assert "clip_on_ranks(" in found.reproduction


def test_dividing_by_the_world_size_twice_fails():
    found = row(mean, "accumulation", extra=2).counterexample
    assert (float(found.true), found.got, found.options[0]["counts"]) == (1, 0.5, [1, 1])
    assert found.causes == ["it is divided by the world size twice"]


def test_a_rank_that_raises_does_not_leave_the_other_waiting():
    def raises_on_one(grads, max_norm):
        return 1 / 0 if dist.get_rank() else clip(grads, max_norm)

    with pytest.raises(truestep.UsageError, match="on rank 1, ZeroDivisionError"):
        row(raises_on_one, "clip_grad_norm")
