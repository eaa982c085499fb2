"""How `truestep.check` binds, probes and reports on a target."""

import functools

import numpy as np
import pytest
import torch
from hypothesis import strategies as st

import truestep
from truestep.suite.inputs import strategies
from truestep.suite.inputs.strategies import generated_step_cases


def check(target, rule="sgd", dtype="float32", **arguments):
    """The fixed cases alone, which is all that these tests need."""
    (row,) = truestep.check(target, rule=rule, dtype=dtype, budget=0, **arguments).results
    return row


def plain_sgd(param, grad, state, *, lr):
    return param - lr * grad, state


def test_only_named_options_of_the_right_type_are_varied():
    seen = []

    def step(param, grad, state, *, lr, momentum=True, **rest):
        seen.append((type(lr), momentum, rest["weight_decay"], type(state["step"])))
        return param - lr * grad, state

    row = check(step)
    assert (row.verdict, row.options["varied"]) == ("pass", ["lr"])
    assert "another type" in row.options["not_varied"]["momentum"]["reason"]
    assert set(seen) == {(float, True, 0.0, int)}


def test_a_set_option_tells_the_spec_what_the_target_has_built_in():
    def step(param, grad, state, *, lr):
        return param - lr * (grad + 0.5 * param), state

    assert check(step).verdict == "fail"
    assert check(step, options={"weight_decay": 0.5}).verdict == "pass"


def test_options_and_state_under_other_names():
    def step(p, g, state, rate, b1, b2):
        t = state["t"] + 1
        m, v = b1 * state["m"] + (1 - b1) * g, b2 * state["v"] + (1 - b2) * g * g
        p = p - rate * m / (1 - b1**t) / (np.sqrt(v / (1 - b2**t)) + 1e-8)
        return p, {"t": t, "m": m, "v": v}

    names = {"lr": "rate", "betas": "b1,b2", "step": "t", "exp_avg": "m", "exp_avg_sq": "v"}
    assert check(step, "adam", names=names).verdict == "pass"
    with pytest.raises(truestep.UsageError, match="needs the argument 'rate'"):
        check(step, "adam")


class Picky(torch.optim.SGD):
    def __init__(self, params, lr=0.1, momentum=0.9):
        if not 0 < momentum < 1:
            raise ValueError("momentum must be between 0 and 1")
        super().__init__(params, lr, momentum, weight_decay=0.125)


def test_refused_values_narrow_the_range_and_are_listed():
    row = check(Picky)
    assert row.verdict == "pass"
    assert row.options["refused"] == {"momentum": [1.0, 0.0]}
    assert row.options["not_varied"]["weight_decay"]["value"] == 0.125
    assert row.state_mapping == {"momentum_buffer": "state['momentum_buffer']"}


class Velocity(torch.optim.Optimizer):
    """Its momentum is no setting of a group, and it keeps the buffer with the other sign."""

    def __init__(self, params, lr=0.1, momentum=0.9):
        super().__init__(params, {"lr": lr})
        self.momentum = momentum

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (each for each in group["params"] if each.grad is not None):
                state = self.state[p]
                state["momentum_buffer"] = self.momentum * state.get("momentum_buffer", 0) - p.grad
                p += group["lr"] * state["momentum_buffer"]


def test_a_buffer_is_found_though_its_sharp_option_is_refused():
    class Picky(torch.optim.SGD):
        def __init__(self, params, lr=1e-3, momentum=0.0):
            if 0 < momentum < 0.8:
                raise ValueError("too little momentum")
            super().__init__(params, lr=lr, momentum=momentum)

    (result,) = truestep.check(Picky, rule="sgd", dtype="float64").results
    assert (result.verdict, list(result.state_mapping)) == ("pass", ["momentum_buffer"])


def test_state_with_another_meaning_is_judged_on_parameters_and_says_so():
    row = check(Velocity, dtype="bfloat16")
    assert (row.verdict, row.state_mapping) == ("pass", None)
    assert any("on parameters alone" in each for each in row.notes)
    assert any("late steps were not exercised" in each for each in row.notes)
    told = check(Velocity, names={"momentum_buffer": "momentum_buffer"})
    assert told.counterexample.output == "momentum_buffer"


class CountInGroup(torch.optim.Optimizer):
    def __init__(self, params, lr=0.1, lr_decay=0.0):
        super().__init__(params, {"lr": lr, "lr_decay": lr_decay, "k": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            rate = group["lr"] / (1 + group["k"] * group["lr_decay"])
            group["k"] += 1
            for p in (each for each in group["params"] if each.grad is not None):
                total = self.state[p].setdefault("total", torch.zeros_like(p)).add_(p.grad**2)
                p -= rate * p.grad / (total.sqrt() + 1e-10)


def test_a_count_in_the_group_is_mapped_and_differs_only_with_absent_gradients():
    assert check(CountInGroup, "adagrad").counterexample.conditions == ["an absent gradient"]
    row = check(CountInGroup, "adagrad", without="absent-gradients")
    assert (row.verdict, row.state_mapping) == (
        "pass",
        {"sum": "state['total']", "step": "group['k']"},
    )
    assert "without absent-gradients" in row.notes


def test_a_partial_of_a_class_is_a_class():
    assert check(functools.partial(torch.optim.SGD, foreach=True)).verdict == "pass"


def test_a_target_that_raises_fails_its_row_and_the_run_goes_on():
    def step(param, grad, state, *, lr):
        if param.dtype == np.float16 and param.size > 3:
            raise RuntimeError("no kernel")
        return param - lr * grad, state

    first, second = truestep.check(step, rule="sgd", dtype=["fp16", "fp32"]).results
    assert (first.verdict, second.verdict) == ("fail", "pass")
    assert first.reason == "the target raised RuntimeError: no kernel"
    assert first.counterexample.elements == 4


@pytest.mark.parametrize(
    ("target", "arguments", "reason"),
    [
        ("torch", {"rule": "rmsprop", "options": {"fused": True}}, "no fused path"),
        ("numpy", {"rule": "sgd", "dtype": "binary128"}, "no array dtype"),
        ("numpy", {"op": "add", "dtype": "fp8"}, "no arithmetic in float8_e4m3fn"),
    ],
)
def test_a_skip_has_a_reason_and_is_no_pass(target, arguments, reason):
    report = truestep.check(target, **arguments)
    assert report.verdict == "skip"
    with pytest.raises(AssertionError, match=reason):
        report.assert_passed()


@pytest.mark.parametrize("error", [ValueError, NotImplementedError])
def test_a_targets_message_cannot_steer_the_terminal(error):
    def step(param, grad, state, *, lr):
        raise error("\x1b[2J")

    text = str(truestep.check(step, rule="sgd", dtype="float32", budget=0))
    assert "\x1b" not in text
    assert "\\x1b[2J" in text


def test_one_seed_gives_one_report():
    def run(seed):
        return truestep.check(plain_sgd, rule="sgd", dtype="float32", seed=seed).as_dict()

    first = run(3)
    generated_step_cases.cache_clear()
    assert run(3) == first
    assert run(4)["results"] != first["results"]


def test_a_spent_budget_leaves_the_fixed_cases_and_says_so():
    (full,) = truestep.check(plain_sgd, rule="sgd", dtype="float32").results
    short = check(plain_sgd)
    assert short.verdict == "pass"
    assert 0 < short.cases < full.cases
    assert any("budget ran out" in each for each in short.notes)


def test_a_users_op():
    def narrow_sum(x, dim=None, keepdim=False):
        return np.sum(x, dim if x.ndim else None, keepdims=keepdim)

    def short_matmul(a, b):
        return a[..., :1024] @ (b[..., :1024, :] if b.ndim > 1 else b[:1024])

    assert truestep.check(np.maximum, op="add", dtype="float32").verdict == "fail"
    assert truestep.check(np.add, op="add").verdict == "pass"
    assert truestep.check(narrow_sum, op="sum", dtype="float32").verdict == "pass"
    assert truestep.check(narrow_sum, op="sum", dtype="bfloat16").verdict == "fail"
    found = truestep.check(short_matmul, op="matmul", dtype="float32").results[0].counterexample
    assert found.shapes[0][-1] == 1025


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("rule", "dtype", "options", "torch_only", "hazard"),
    [
        ("adam", "float16", {}, True, "ε underflows"),
        ("adam", "float16", {}, False, "g² underflows"),
        ("adam", "bfloat16", {}, False, "exp_avg_sq never decays"),
        ("adamw", "float32", {"lr": 2**-13, "weight_decay": 2**-13}, False, "weight decay is lost"),
        ("rmsprop", "float32", {}, True, "a steady gradient gives NaN"),
        ("sgd", "float32", {}, True, "the step overwrites the gradient"),
        ("sgd", "float32", {}, True, "loaded state shares memory"),
        ("adagrad", "float32", {}, True, "a group's own initial_accumulator_value is ignored"),
        ("adagrad", "float32", {}, True, "the step count sticks"),
    ],
)
def test_hazards_stand_beside_a_pass(rule, dtype, options, torch_only, hazard):
    theirs = check("torch", rule, dtype, options={**options, "foreach": True})
    ours = check("numpy", rule, dtype, options=options)
    assert theirs.verdict == ours.verdict == "pass"
    assert any(hazard in each for each in theirs.hazards)
    assert any(hazard in each for each in ours.hazards) != torch_only


def test_float32_state_removes_the_hazards_of_16_bit_state():
    row = check("numpy", "adam", "bfloat16", options={"state_dtype": "float32"})
    assert row.verdict == "pass"
    assert not any("decays" in each for each in row.hazards)


def test_arguments_that_may_be_options_are_pointed_out():
    def step(param, grad, state, pace=0.1):
        return param - pace * grad, state

    row = check(step)
    assert row.verdict == "fail"
    assert "also takes pace" in str(row)
    assert row.counterexample.looser_profile is None


def test_kwargs_name_no_option_unless_mapped():
    class IgnoresRate(torch.optim.SGD):
        def __init__(self, params, **options):
            super().__init__(params, **options)

        def step(self, closure):
            for group in self.param_groups:
                group["lr"] = 1e-3
            super().step(closure)

    row = check(IgnoresRate)
    assert row.verdict == "pass"
    assert "not varied: lr=0.001" in str(row)
    assert "names={'NAME': 'NAME'}" in str(row)
    assert check(IgnoresRate, names={"lr": "lr"}).verdict == "fail"


def test_the_count_is_judged_only_where_the_result_depends_on_it():
    def step(param, grad, state, *, lr, lr_decay):
        state["sum"] += grad * grad
        rate = lr / (1 + state["step"] * lr_decay)
        return param - rate * grad / (np.sqrt(state["sum"]) + 1e-10), state

    assert check(step, "adagrad").reason == "the step count is 0, not 1"
    assert check(step, "adagrad", options={"lr_decay": 0}).verdict == "pass"


def test_cases_that_were_kept_are_those_that_would_be_drawn(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def kept(name, low):
        return strategies.kept_examples(name, st.integers(low, low + 9), 5, 0)

    drawn = kept("mine", 0)
    assert drawn == kept(None, 0) == kept("mine", 20) != kept("other", 20)
    monkeypatch.setattr(strategies, "source_digest", lambda: b"edited")
    assert min(kept("mine", 20)) >= 20


def test_an_earlier_pass_hides_no_later_fault(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def row(factor):
        def softmax(input: np.ndarray, dim):
            weights = np.exp(np.float64(input) - input.max(dim, keepdims=True, initial=-np.inf))
            return (factor * weights / weights.sum(dim, keepdims=True)).astype(input.dtype)

        return truestep.check(softmax, op="softmax", dtype="float32", budget=0).results[0]

    first = row(1)
    assert first.verdict == "pass" and row(1) == first
    assert row(1.001).verdict == "fail"
    assert row(1) == first
