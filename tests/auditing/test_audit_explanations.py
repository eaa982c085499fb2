"""What a failure shows: which element, its inputs, and only causes that the evidence supports."""

import pytest
import torch

import truestep
from truestep.spec.equations import Buffer, average, define_rule, scalar, sqrt, total


@define_rule(v=Buffer(None, shape=scalar))
def by_norm(p, g, state, *, lr=0.01, alpha=0.5):
    v = total(g * g) if state.v is None else average(state.v, total(g * g), alpha)
    return p - lr * g / (sqrt(v) + 1), {"v": v}


class ByNorm(torch.optim.Optimizer):
    """It keeps its one number as a Python float."""

    def __init__(self, params, lr=0.01, alpha=0.5):
        super().__init__(params, {"lr": lr, "alpha": alpha})

    def averaged(self, old, new, alpha):
        return alpha * old + (1 - alpha) * new

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (each for each in group["params"] if each.grad is not None):
                state, new = self.state[p], p.grad.square().sum().item()
                state["ema"] = self.averaged(state["ema"], new, group["alpha"]) if state else new
                p.sub_(group["lr"] * p.grad / (state["ema"] ** 0.5 + 1))


class Summing(ByNorm):
    def averaged(self, old, new, alpha):
        return old + new


def audited(kind, **arguments):
    p = torch.nn.Parameter(torch.ones(4))
    optimizer = kind([p])
    with truestep.audit(optimizer, rule=by_norm, **arguments) as audit:
        for scale in (1, 2):
            p.grad = scale * torch.tensor([0.0, 1e-4, 3.0, 4.0])
            optimizer.step()
    return audit.report


@pytest.fixture(autouse=True)
def cases_go_to(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_buffer_that_is_a_python_float_is_found():
    audited(ByNorm).assert_passed()


def test_a_fault_that_hides_the_state_says_how_to_name_it():
    assert "names={'v': KEY}" in str(audited(Summing))


def test_a_clear_failure_is_shown_with_the_state_that_broadcasts_to_it():
    found = audited(Summing, names={"v": "ema"}).results[0].counterexample
    assert (found.output, found.index, found.inputs["v"]) == ("param", (2,), 25.0)


@pytest.mark.parametrize(("ulps", "is_named"), [(2, False), (600, True)])
def test_a_stray_write_is_named_only_far_outside_the_bound(ulps, is_named):
    class Moving(torch.optim.SGD):
        def step(self):
            super().step()
            p.data[5] += ulps * 2.0**-24

    p = torch.nn.Parameter(torch.full((64,), 0.75))
    optimizer, p.grad = Moving([p], lr=0.01), torch.ones(64)
    with truestep.audit(optimizer, rule="sgd", names={"step": "step"}) as audit:
        optimizer.step()
    assert any("stray write" in each for each in audit.report.failure.causes) == is_named


def test_a_replay_that_passes_calls_the_saved_failure_an_earlier_one():
    case = audited(Summing, names={"v": "ema"}).failure.case
    report = truestep.check(ByNorm, rule=by_norm, case=case)
    report.assert_passed()
    assert "saved from an earlier failure (step 2" in report.results[0].notes[0]
