"""A rule of the user's sees its parameter's own shape, however the judge holds the elements."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from reproductions import printed_by

import truestep
from truestep import strategies
from truestep.spec.equations import define_rule, mean, norm


@define_rule()
def by_rank(p, g, state, *, lr=0.5):
    return (p - lr * g if len(p.shape) == 2 else p - 2 * lr * g), {}


@define_rule()
def by_fan_in(p, g, state, *, lr=0.5):
    _, columns = g.shape
    return p - lr / columns * g, {}


@define_rule()
def centred_kernels(p, g, state, *, lr=0.5):
    return p - lr * ((g - mean(g)) / (1 + norm(g)) if p.ndim == 4 else g), {}


def stepper(factor):
    def step(p, g, state, *, lr):
        return p - lr * factor(p.shape) * g, {}

    return step


def right_factor(shape):
    return 1 if len(shape) == 2 else 2


def optimizer_class(factor):
    class Scaled(torch.optim.Optimizer):
        def __init__(self, params, lr=0.5):
            super().__init__(params, {"lr": lr})

        @torch.no_grad()
        def step(self):
            for group in self.param_groups:
                for p in (each for each in group["params"] if each.grad is not None):
                    p -= group["lr"] * factor(p.shape) * p.grad

    return Scaled


def row(target, rule, **arguments):
    (result,) = truestep.check(target, rule=rule, dtype="float32", **arguments).results
    return result


@pytest.mark.parametrize("shape", [(2, 3), (400, 400), (), (6,), (1, 2, 3), (1, 1, 2, 3, 1)])
def test_check_step_takes_the_branch_of_the_rank(shape):
    p, g = np.random.default_rng(0).standard_normal((2, *shape), np.float32)
    verdicts = {
        factor: truestep.check_step(by_rank, p, g, None, p - factor * g / 2, None).verdict
        for factor in (1, 2)
    }
    assert verdicts == {right_factor(shape): "pass", 3 - right_factor(shape): "fail"}


@pytest.mark.parametrize("shape", [(2, 1, 3, 2), (8, 8, 5, 5)])
def test_a_reduction_in_one_branch_is_over_the_whole_tensor(shape):
    p, g = np.random.default_rng(0).standard_normal((2, *shape), np.float32)
    news = p - (g - g.mean()) / (1 + np.linalg.norm(g)) / 2, p - g / 2
    verdicts = [truestep.check_step(centred_kernels, p, g, None, x, None).verdict for x in news]
    assert verdicts == ["pass", "fail"]


@pytest.mark.parametrize("kind", [stepper, optimizer_class])
def test_the_suite_passes_a_target_that_branches_as_its_rule(kind):
    assert row(kind(right_factor), by_rank, budget=0).verdict == "pass"


@pytest.mark.parametrize("rank", range(5))
def test_the_suite_reaches_the_branch_of_each_rank(rank):
    step = stepper(lambda shape: 3 if len(shape) == rank else right_factor(shape))
    found = row(step, by_rank).counterexample
    assert [len(each) for each in found.shapes] == [rank]
    assert printed_by(found.reproduction, step=step) == [found.got]


def test_a_flag_is_tried_on_each_rank():
    @define_rule()
    def rule(p, g, state, *, lr=0.5, doubled=False):
        return p - lr * g * (2 if doubled and p.ndim == 4 else 1), {}

    found = row(lambda p, g, state, lr, doubled: (p - lr * g, {}), rule, budget=0).counterexample
    assert found.options[0]["doubled"] and len(found.shapes[found.tensor]) == 4


def test_a_rule_for_matrices_alone_is_checked_on_matrices():
    result = row(stepper(lambda shape: 1 / max(shape[1], 1)), by_fan_in, budget=0)
    assert result.verdict == "pass"
    assert "the rule is not defined for a rank of 0, 1, 3, 4" in result.notes
    assert row(stepper(lambda shape: 1 / max(shape[0], 1)), by_fan_in, budget=0).verdict == "fail"
    with pytest.raises(truestep.UsageError, match=r"for the shape \(2,\)"):
        truestep.check_step(by_fan_in, np.ones(2), np.ones(2), None, np.ones(2), None)


def audited(rule, factor, shapes, **arguments):
    generator = torch.Generator().manual_seed(0)
    params = [torch.randn(each, generator=generator) for each in shapes]
    for each in params:
        each.grad = torch.randn(each.shape, generator=generator)
    optimizer = optimizer_class(factor)(params)
    with truestep.audit(optimizer, rule=rule, names={"step": "step"}, **arguments) as audit:
        optimizer.step()
    return audit.report


@pytest.mark.parametrize("sample", [None, 4])
def test_an_audit_and_its_saved_case_keep_the_shape(sample, tmp_path):
    shapes = [(6,), (30, 50), (2, 3), ()]
    audited(by_rank, right_factor, shapes, sample=sample, cases=None).assert_passed()
    bad = audited(by_rank, lambda shape: 2, shapes, sample=sample, cases=tmp_path).failure
    assert (bad.tensor, len(bad.index)) == ("param 1", 2)
    assert truestep.check(bad.case, rule=by_rank).verdict == "fail"
    for factor, verdict in ((right_factor, "pass"), (lambda shape: 2, "fail")):
        assert truestep.check(stepper(factor), case=bad.case, rule=by_rank).verdict == verdict


def test_an_audit_tells_matrices_of_other_sizes_apart_and_skips_what_is_no_matrix():
    report = audited(by_fan_in, lambda x: 1 / x[-1], [(2, 4), (4, 2), (3,)], sample=4, cases=None)
    assert [each.verdict for each in report.results] == ["pass"]
    assert [each.reason for each in report.skipped] == ["by_fan_in is not defined for a rank of 1"]


def test_a_fault_on_matrices_alone_fails_its_saved_case_again(tmp_path):
    case = audited("sgd", lambda shape: len(shape), [(3, 70)], cases=tmp_path).failure.case
    assert truestep.check(stepper(len), case=case).verdict == "fail"


@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(strategies.steps(by_fan_in, dtype="float64", values="small", lr=0.5))
def test_drawn_steps_have_a_rank_that_the_rule_takes(step):
    p, g, state, options = step
    new = p - 0.5 / p.shape[1] * g
    assert truestep.check_step(by_fan_in, p, g, state, new, None, **options).verdict != "fail"


def test_vectors_hold_each_branch(cli, tmp_path):
    assert cli(f"vectors --rule {__file__}:by_rank --dtype float32 --out v.jsonl")[0] == 0
    ranks = set()
    for line in map(json.loads, (tmp_path / "v.jsonl").read_text().splitlines()[1:]):
        p, g, true = (
            np.frombuffer(bytes.fromhex(line[x]), ">f4") for x in ("param", "grad", "true.param")
        )
        if line["option.lr"] == "3fe0000000000000" and len(line["shape"]) != 1:  # a rate of 1/2
            np.testing.assert_allclose(true, p - right_factor(line["shape"]) * g / 2, 1e-6)
            ranks.add(len(line["shape"]))
    assert ranks == {0, 2, 3, 4}


def test_identify_tries_more_than_vectors():
    def decays_matrices(p, g, state, *, lr, weight_decay=0.0):
        return p - lr * (g + weight_decay * p if p.ndim > 1 else g), state

    found = truestep.identify(decays_matrices, dtype="float64")
    assert (found.rule, found.ignored) == (None, [])
