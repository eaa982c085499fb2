"""A cause is named only once it is confirmed."""

import itertools

import numpy as np
import pytest
import torch

import truestep
from truestep.spec.equations import average, define_rule, sign


@define_rule("exp_avg")
def lion(p, g, state, *, lr=1e-4, betas=(0.9, 0.99), weight_decay=0.0):
    new = p * (1 - lr * weight_decay) - lr * sign(average(state.exp_avg, g, betas[0]))
    return new, {"exp_avg": average(state.exp_avg, g, betas[1])}


def lion_with(share):
    """`share` of the decay goes inside the sign, and none outside."""

    def step(p, g, state, *, lr, betas, weight_decay):
        m = state["exp_avg"]
        direction = np.sign(betas[0] * m + (1 - betas[0]) * g + share * weight_decay * p)
        return p - lr * direction, {"exp_avg": betas[1] * m + (1 - betas[1]) * g}

    return step


def row(target, rule, dtype="float32", **arguments):
    (result,) = truestep.check(target, rule=rule, dtype=dtype, **arguments).results
    return result


@pytest.mark.parametrize(("share", "causes"), [(1, []), (0, ["weight_decay is ignored"])])
def test_a_decay_inside_the_sign_is_not_called_ignored(share, causes):
    assert row(lion_with(share), lion).counterexample.causes == causes


def test_a_decay_of_matrices_alone_is_not_called_ignored():
    def step(p, g, state, *, lr, weight_decay):
        return p - lr * (g + weight_decay * p if p.ndim > 1 else g), state

    assert row(step, "sgd").counterexample.causes == []


def test_one_step_does_not_show_that_an_option_is_ignored():
    p, g = np.random.default_rng(0).uniform(1, 2, (2, 1000)).astype(np.float32)
    options = {"lr": 0.5, "betas": (0.5, 0.5), "weight_decay": 0.125}

    def causes():
        new = lion_with(1)(p, g, {"exp_avg": 0}, **options)[0]
        (result,) = truestep.check_step(lion, p, g, None, new, None, **options).results
        return result.counterexample.causes

    assert causes() == ["it steps as if weight_decay were 0"]
    g[2] = -0.01  # the decay turns this one sign, which is not among the elements tried first
    assert causes() == []


class Counting(torch.optim.Optimizer):
    def __init__(self, params, lr=0.5):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["calls"] = group.get("calls", 0) + 1
            for p in (each for each in group["params"] if each.grad is not None):
                self.state[p]["step"] = self.state[p].get("step", 0) + 1
                p -= group["lr"] * p.grad / self.divisor(self.state[p]["step"], group["calls"])


@pytest.mark.parametrize(
    ("divisor", "is_named"),
    [(lambda own, calls: own if own == calls else 7, False), (lambda own, calls: calls, True)],
)
def test_a_shared_count_is_named_only_if_it_explains_the_failure(divisor, is_named):
    @define_rule()
    def harmonic(p, g, state, *, lr=0.5):
        return p - lr * g / state.step, {}

    class Target(Counting):
        def divisor(self, own, calls):
            return divisor(own, calls)

        def step(self):
            super().step()
            for p in (p for group in self.param_groups for p in group["params"]):
                if is_named and self.state[p]:
                    self.state[p].clear()

    found = row(Target, harmonic, budget=0).counterexample
    assert "an absent gradient" in found.conditions
    assert any("one step count" in each for each in found.causes) == is_named


def glitches(period, first):
    """Whether each call goes wrong."""
    return (call % period == first for call in itertools.count())


def assert_no_cause(result):
    assert result.verdict == "fail"
    assert all("do not repeat" in each for each in result.counterexample.causes)
    assert result.counterexample.looser_profile is None


def test_a_random_step_gets_no_cause():
    wrong = glitches(60, 20)

    def step(p, g, state, *, lr, weight_decay):
        return p - lr * (g + weight_decay * p) + next(wrong), state

    assert_no_cause(row(step, "sgd"))


@pytest.mark.parametrize("rule", ["constant", "clip_grad_norm"])
def test_a_random_schedule_or_clipping_gets_no_cause(rule):
    wrong = glitches(60, 4)

    def constant(lr):
        return lr * (1 + next(wrong))

    def clip_grad_norm(grads, max_norm):
        norm = np.linalg.norm([np.linalg.norm(each.ravel().astype(float)) for each in grads])
        factor = max_norm / max(norm, max_norm) * (1 + next(wrong))
        return [np.asarray(each * factor, each.dtype) for each in grads]

    assert_no_cause(row(locals()[rule], rule))


def test_probing_a_random_class_blames_no_state():
    wrong = glitches(60, 5)

    class Random(torch.optim.RMSprop):
        def step(self):
            super().step()
            for state in self.state.values() if next(wrong) else ():
                state["square_avg"].add_(1)

    result = row(Random, "rmsprop", budget=0)
    assert_no_cause(result)
    assert "no state mapping (its results do not repeat)" in "".join(result.notes)


def test_identify_says_that_results_do_not_repeat():
    noise = np.random.default_rng(0)
    found = truestep.identify(
        lambda p, g, state, lr: (p - lr * g + noise.random(), state), dtype="float64"
    )
    assert (found.rule, found.nearest, found.repeats) == (None, None, False)
    assert "its results do not repeat" in str(found)
