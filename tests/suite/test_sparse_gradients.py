"""SparseAdam in the suite, and sparse gradients in an audit."""

import numpy as np
import pytest
import torch
from reproductions import printed_by

import truestep
from truestep import spec


class Lazy(torch.optim.Optimizer):
    """Right, and written on dense tensors."""

    def __init__(self, params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8):
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (each for each in group["params"] if each.grad is not None):
                state, (b1, b2) = self.state[p], group["betas"]
                if not state:
                    state.update(t=0, m=torch.zeros_like(p), v=torch.zeros_like(p))
                g, is_stored = self.read(p.grad), self.stored(p.grad)
                t = state["t"] = state["t"] + self.counts(is_stored)
                m, v = (
                    b1 * state["m"] + (1 - b1) * g,
                    b2 * state["v"] + (1 - b2) * self.square(p.grad),
                )
                c1, c2 = 1 - b1 ** max(t, 1), 1 - b2 ** max(t, 1)
                new = p - group["lr"] * c2**0.5 / c1 * m / (v.sqrt() + self.eps(group["eps"], c2))
                for old, value in ((p, new), (state["m"], m), (state["v"], v)):
                    old.copy_(torch.where(is_stored, value, old))

    def read(self, grad, change=lambda values: values):
        values = change(grad._values()).contiguous()
        return torch.sparse_coo_tensor(
            grad._indices(), values, grad.shape, check_invariants=True
        ).to_dense()

    def stored(self, grad):
        return self.read(grad, torch.ones_like) > 0

    def square(self, grad):
        return self.read(grad) ** 2

    def counts(self, is_stored):
        return 1

    def eps(self, eps, c2):
        return eps


class StepsAll(Lazy):
    def stored(self, grad):
        return torch.ones(grad.shape, dtype=torch.bool)


class DropsZeros(Lazy):
    def stored(self, grad):
        return self.read(grad) != 0


class SquaresFirst(Lazy):
    def square(self, grad):
        return self.read(grad, torch.square)


class SkipsEmpty(Lazy):
    def counts(self, is_stored):
        return int(is_stored.any())


class AdamsEps(Lazy):
    def eps(self, eps, c2):
        return eps * c2**0.5


def row_of(target, rule="sparse_adam", **arguments):
    return truestep.check(
        target, rule=rule, **{"dtype": "float32", "budget": 0, **arguments}
    ).results[0]


def audited(kind, dtype=torch.float32, tokens=60, **options):
    """An embedding whose tokens repeat. One batch is empty, and one row has a gradient of 0."""
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(200, 6, generator=generator).to(dtype) / 8
    table = torch.nn.Embedding.from_pretrained(weight, freeze=False, sparse=True)
    optimizer = kind(table.parameters())
    with truestep.audit(optimizer, **{"cases": None, **options}) as audit:
        for step, count in enumerate((tokens, tokens, 0, tokens)):
            optimizer.zero_grad()
            ids = (torch.rand(count, generator=generator) ** 4 * 200).long()
            factors = torch.randn(count, 6, generator=generator) * (ids[:, None] >= step)
            (table(ids) * factors.to(dtype)).sum().backward()
            optimizer.step()
    assert not audit.report.errors
    return audit.report


def test_the_rule_has_the_epsilon_of_tf1():
    param, grad = np.array([1.0, -2.0]), np.array([0.5, 0.25])
    ours, theirs = (
        spec.step(x, param, grad, None, eps=0.1)[0] for x in ("sparse_adam", "adam@tf1")
    )
    want = param - 1e-3 * grad / (abs(grad) + 0.1 / 1e-3**0.5)
    assert [float(x) for x in ours] == [float(x) for x in theirs] == pytest.approx(want, rel=1e-14)


def test_torchs_passes_but_for_layouts():
    row = row_of("torch", without="layouts")
    assert row.verdict == "pass" and row.resolution["param"] < 1e-5


@pytest.mark.full
def test_the_findings_in_torch():
    found = row_of("torch", dtype="bfloat16", without="layouts").counterexample
    assert found.looser_profile == "accumulator=bfloat16"
    assert printed_by(found.reproduction) == [found.got]
    assert any("parameter" in each for each in row_of("torch").counterexample.conditions)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("target", "problem"),
    [
        (StepsAll, "the gradient does not store it"),
        (DropsZeros, "outside its bound"),
        (SquaresFirst, "outside its bound"),
        (SkipsEmpty, "the step count is"),
        (AdamsEps, "outside its bound"),
    ],
)
def test_a_fault_fails_the_suite(target, problem):
    found = row_of(target).counterexample
    assert problem in found.problem
    assert found.got is None or printed_by(found.reproduction) == [found.got]


@pytest.mark.full
def test_right_ones_pass_the_suite_in_their_own_dialects():
    assert row_of(Lazy).verdict == row_of(StepsAll, "sparse_adam@unstored=zero").verdict == "pass"


def test_a_step_function_is_given_no_sparse_gradient():
    row = row_of(lambda param, grad, state: (param, state))
    assert row.verdict == "skip" and "needs sparse gradients" in row.reason


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.SparseAdam, {}),
        (torch.optim.SparseAdam, {"sample": 16, "dtype": torch.float64}),
        (torch.optim.Adagrad, {}),
        (lambda x: torch.optim.SGD(x, 0.1), {"tokens": 3000}),
        (lambda x: torch.optim.SGD(x, 0.1, momentum=0.9, nesterov=True, foreach=True), {}),
        (Lazy, {}),
    ],
)
def test_sparse_gradients_pass_an_audit(kind, options):
    report = audited(kind, **options)
    assert report.verdict == "pass" and report.results[0].resolution["param"] < 1e-4


@pytest.mark.parametrize(
    ("kind", "step"), [(StepsAll, 2), (DropsZeros, 2), (SquaresFirst, 1), (SkipsEmpty, 3)]
)
def test_a_fault_fails_an_audit_and_its_case_replays(kind, step, tmp_path):
    names = {"exp_avg": "m", "exp_avg_sq": "v", "step": "t"}
    found = audited(kind, rule="sparse_adam", names=names, cases=tmp_path).failure
    assert found.step == step
    assert (
        truestep.check(found.case).verdict
        == truestep.check(kind, case=found.case).verdict
        == "fail"
    )
    assert truestep.check(Lazy, case=found.case).verdict != "fail"


def test_a_sparse_sgd_that_drops_repeats_fails():
    class Assigns(torch.optim.Optimizer):
        def __init__(self, params, lr=0.1):
            super().__init__(params, {"lr": lr})

        @torch.no_grad()
        def step(self):
            (p,) = self.param_groups[0]["params"]
            p[p.grad._indices()[0]] -= 0.1 * p.grad._values()

    found = audited(Assigns, rule="sgd", names={"step": "step"}).failure
    assert (found.step, found.output) == (1, "param")


def test_16_bit_sums_need_their_profile():
    assert audited(torch.optim.Adagrad, torch.bfloat16).verdict == "fail"
    assert (
        audited(torch.optim.Adagrad, torch.bfloat16, profile="accumulator=bfloat16").verdict
        != "fail"
    )
