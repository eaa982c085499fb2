"""A user's rule can declare all that a built-in one does, and both sides declare the same."""

import subprocess
import sys
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
import torch

import truestep
from truestep import spec
from truestep.impl import optim
from truestep.spec.equations import (
    Buffer,
    Dialect,
    RunningNumber,
    Values,
    Variant,
    define_rule,
    equation,
    mean,
    scalar,
)
from truestep.spec.optim import RULES, get_rule
from truestep.spec.optim.lbfgs import LBFGS
from truestep.spec.optim.option_values import corners, zeroed


@equation
def descend(p, rate, g):
    return p - rate * g


@descend.form
def through_a_large_number(p, rate, g):
    return (p + 1024) - (rate * g + 1024)


@define_rule(
    scale=RunningNumber(1),
    elementwise=True,
    options={"fade": Values((0.5, 0.9)), "hold": Values((1,), whole=True)},
    conflict=lambda options: "fade must be at most 1" if options["fade"] > 1 else None,
    switches={
        "length": {
            "whole": "it takes the whole step",
            "half": Variant("it takes half a step", {descend: lambda f, p, r, g: f(p, r / 2, g)}),
        }
    },
    dialects={"timid": Dialect({"length": "half"}, {"lr": 0.25})},
)
def fading(p, g, state, *, lr=1.0, fade=0.75, hold=0):
    scale = state.scale * fade if state.step > hold else state.scale
    return descend(p, lr * scale, g), {"scale": scale}


def fading_step(length=1.0, slip=1.0):
    def step(p, g, state, *, lr, fade, hold):
        scale = state["scale"] * (fade if state["step"] >= hold else 1)
        return p - length * lr * scale * g, {"scale": scale * slip}

    return step


def row(target, rule):
    (result,) = truestep.check(target, rule=rule, dtype="float32", budget=0).results
    return result


def test_a_switch_and_a_dialect_change_the_exact_step():
    rules = fading, fading.in_dialect("length=half"), fading.in_dialect("timid")
    assert [spec.step(x, [0], [32], None)[0][0] for x in rules] == [-24, -12, -3]
    assert spec.step(fading, [0], [1], {"step": 3, "scale": 2})[1]["scale"] == Fraction(3, 2)


def test_a_failure_is_explained_by_the_users_own_dialect():
    assert row(fading_step(), fading).verdict == "pass"
    assert row(fading_step(0.5), f"{__file__}:fading@timid").verdict == "pass"
    causes = row(fading_step(0.5), fading).counterexample.causes
    assert causes == ["it fails fading, conforms to fading@timid: it takes half a step"]


def test_the_suite_tries_the_declared_values_and_keeps_to_the_valid_ones():
    seen = set()

    def step(p, g, state, *, lr, fade, hold):
        seen.add((fade, hold))
        return fading_step()(p, g, state, lr=lr, fade=fade, hold=hold)

    row(step, fading)
    assert [set(each) for each in zip(*seen, strict=True)] == [{0, 0.5, 0.75, 0.9}, {0, 1}]
    with pytest.raises(truestep.UsageError, match="fade must be at most 1"):
        spec.step(fading, [0], [1], None, fade=2)


def test_an_admitted_form_widens_the_bound_and_leaves_the_true_value():
    p, g = np.float32([[0.1], [0.2]])
    lossy = (p + 1024) - (np.float32(0.75) * g + 1024)
    assert truestep.check_step(fading, p, g, None, lossy, None).verdict == "pass"
    assert truestep.check_step("sgd", p, g, None, lossy, None, lr=0.75).verdict == "fail"


def test_a_running_number_that_shows_is_judged_in_the_step_that_makes_it():
    found = row(fading_step(slip=1.001), fading).counterexample
    assert (found.step, found.problem[:9]) == (1, "scale is ")


class Fading(torch.optim.Optimizer):
    slip = 1.0

    def __init__(self, params, lr=1.0, fade=0.75):
        super().__init__(params, {"lr": lr, "fade": fade})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (each for each in group["params"] if each.grad is not None):
                state = self.state[p]
                scale = state.get("kept", 1.0) * group["fade"]
                p -= group["lr"] * scale * p.grad
                state.update(kept=scale * self.slip, step=state.get("step", 0) + 1)


def test_a_running_number_under_another_name_is_found_by_its_values():
    assert row(Fading, fading).state_mapping == {"step": "state['step']"}
    assert not any("long run" in each for each in row(Fading, fading).notes)
    p = torch.ones(3)
    p.grad, optimizer = torch.ones(3), Fading([p])
    with truestep.audit(optimizer, rule=fading, cases=None) as audit:
        optimizer.step()
        optimizer.slip = 1.001
        optimizer.step()
    assert (audit.report.failure.step, audit.report.failure.problem[:9]) == (2, "scale is ")


@pytest.mark.parametrize(
    ("declared", "equations", "message"),
    [
        ({"elementwise": True}, lambda p, g, state, lr=1: (p - mean(g), {}), "shape matters"),
        ({"elementwise": True}, lambda p, g, state, lr=1: (p - p.ndim * g, {}), "shape matters"),
        ({"n": RunningNumber()}, lambda p, g, state, lr=1: (p, {"n": g}), "depends on a tensor"),
        ({"m": Buffer(shape=scalar)}, lambda p, g, state, lr=1: (p, {"m": g[0]}), "has the shape"),
        ({"m": Buffer(shape=())}, lambda p, g, state, lr=1: (p, {"m": g}), "must be a function"),
        ({"m": Buffer(needs="lr_")}, lambda p, g, state, lr=1: (p, {"m": g}), "option 'lr_'"),
        ({"options": {"rate": Values()}}, lambda p, g, state, lr=1: (p, {}), "option 'rate'"),
        ({"options": {"lr": Values((-1,))}}, lambda p, g, state, lr=1: (p, {}), "at least 0"),
        ({"switches": {"x": ["a", "b"]}}, lambda p, g, state, lr=1: (p, {}), "must map"),
        ({"dialects": {"d": Dialect({"x": "y"})}}, lambda p, g, state, lr=1: (p, {}), "switch 'x'"),
    ],
)
def test_a_mistake_in_a_declaration_is_one_clear_line(declared, equations, message):
    with pytest.raises(truestep.UsageError, match=message):
        spec.step(define_rule(**declared)(equations), [[1, 2]], [[1, 2]], None)


def test_a_step_is_traced_once_for_all_that_ask():
    counts = []

    @define_rule()
    def counted(p, g, state, *, lr=0.5):
        counts.append(p.shape)
        return p - lr * g, {}

    p = torch.ones(7)
    p.grad, optimizer = torch.ones(7), torch.optim.SGD([p], lr=0.5)
    with truestep.audit(optimizer, rule=counted, cases=None) as audit:
        for _ in range(5):
            optimizer.step()
    audit.report.assert_passed()
    assert counts.count((7,)) == 1


@pytest.mark.parametrize("name", optim.OPTIMIZERS)
def test_our_optimizer_declares_the_options_that_the_spec_does(name):
    ours = optim.OPTIMIZERS[name].declared_options()
    theirs = LBFGS if name == "lbfgs" else get_rule(name).options
    unread = {"r", "weight_lr_power"} if name.endswith("@cortex") else set()
    wanted = [(k, replace(x, tries=())) for k, x in theirs.options.items() if k not in unread]
    assert list(ours.options.items()) == wanted
    if name == "lbfgs":
        trials = [theirs.defaults | {each: 0} for each in theirs.options]
    else:
        usual = [*corners(get_rule(name)), *zeroed(get_rule(name))]
        trials = usual + [each | {"nesterov": True} for each in usual]
    assert list(map(ours.conflict, trials)) == list(map(theirs.conflict, trials))


def test_each_rule_of_dense_gradients_has_its_optimizer():
    assert set(RULES) - set(optim.OPTIMIZERS) == {"sparse_adam"}


def test_to_look_up_a_rule_imports_no_other():
    code = (
        "import sys; from truestep.spec.optim import get_rule; get_rule('rmsprop@tf1');"
        "print([f'truestep.spec.optim.{x}' in sys.modules for x in ('rmsprop', 'sgd')])"
    )
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert printed == "[True, False]\n"
