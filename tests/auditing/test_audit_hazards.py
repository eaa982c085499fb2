"""What conforms in each step, and hurts over a run."""

import pytest
import torch
from audit_support import audited, parameters

optim = torch.optim


def kinds(report):
    assert report.verdict != "fail"
    return sorted((each.tensor, each.kind) for each in report.hazards)


def ones(dtype, size=1):
    return torch.nn.Parameter(torch.ones(size, dtype=dtype))


def test_a_healthy_run_has_none():
    assert kinds(audited(optim.AdamW(parameters(20)), 5)) == []


def test_updates_lost_in_one_tensor_only():
    small = torch.nn.Parameter(parameters(8, dtype=torch.bfloat16)[0].detach() / 1000)
    report = audited(optim.SGD([ones(torch.bfloat16, 8), small], lr=1e-4), 4)
    assert kinds(report) == [("param 0", "updates lost")]
    assert report.hazards[0].effect.startswith("100%") and "Kahan" in str(report)


def test_decay_lost():
    p = ones(torch.float32)
    report = audited(optim.AdamW([p], lr=2**-13, weight_decay=2**-13), 4, lambda _: p.grad.zero_())
    assert kinds(report) == [("param 0", "decay lost")] and p == 1


@pytest.mark.parametrize(("fused", "lost"), [(False, True), (True, False)])
def test_decay_lost_under_large_updates_only_where_it_is_rounded_alone(fused, lost):
    optimizer = optim.AdamW(
        parameters(8, dtype=torch.bfloat16), 0.25, weight_decay=1e-3, fused=fused
    )
    assert (("param 0", "decay lost") in kinds(audited(optimizer, 4))) == lost


@pytest.mark.parametrize(("beta", "stuck"), [(0.999, True), (0.9, False)])
def test_a_second_moment_that_never_decays(beta, stuck):
    p = ones(torch.bfloat16)
    optimizer = optim.Adam([p], lr=0.25, betas=(0.9, beta))
    report = audited(optimizer, 5, lambda step: p.grad.fill_(step == 0))
    assert kinds(report) == [("param 0", "second moment never decays")] * stuck


def test_eps_underflows():
    p = ones(torch.float16, 2)
    report = audited(optim.Adam([p]), 1, lambda _: p.grad.copy_(torch.tensor([1, 0])))
    assert kinds(report) == [("param 0", "not finite")]
    assert report.hazards[0].effect == "element [1] became nan in step 1"


def test_the_variance_rounds_below_zero():
    p = ones(torch.float32)
    report = audited(optim.RMSprop([p], alpha=0.5, centered=True), 24, lambda _: p.grad.fill_(0.3))
    assert kinds(report) == [("param 0", "not finite")]


def test_the_gradient_is_overwritten():
    optimizer = optim.SGD(parameters(2), momentum=0.5, nesterov=True, foreach=True)
    assert kinds(audited(optimizer, 1)) == [("param 0", "gradient overwritten")]


def test_the_count_sticks():
    (p,) = parameters(2)
    optimizer = optim.Adam([p])
    report = audited(optimizer, 2, lambda step: step and optimizer.state[p]["step"].fill_(2**24))
    assert kinds(report) == [("param 0", "step count sticks")]


def test_a_rounded_factor_of_decay_is_no_bias():
    """1 − ηλ rounds to 1, so each step leans away from zero by 0.4 ulp, and is right."""
    p = torch.nn.Parameter(torch.linspace(1.8, 1.95, 512))
    optimizer = optim.AdamW([p], 2**-10, betas=(0.0, 0.5), weight_decay=0.99 * 2**-15)
    assert kinds(audited(optimizer, 8)) == [("param 0", "decay lost")]


def test_a_second_moment_that_overflows_and_freezes_its_weight():
    p = ones(torch.float16, 2)
    report = audited(optim.Adam([p], lr=0.25), 1, lambda _: p.grad.copy_(torch.tensor([1, 2e4])))
    assert p.tolist() == [0.75, 1] and kinds(report) == [("param 0", "not finite")]
    assert report.hazards[0].effect == "exp_avg_sq[1] became inf in step 1"
