"""The spec of L-BFGS against values worked out by hand, and torch."""

import math
from fractions import Fraction

import numpy as np
import pytest
from gmpy2 import mpq

import truestep
from truestep.core.errors import UsageError, WorkLimitError
from truestep.spec import Exact, Rounded, lbfgs_step
from truestep.spec.optim import lbfgs, lbfgs_machine
from truestep.spec.optim.lbfgs_machine import Machine
from truestep.suite.lbfgs import cases as objectives

WOLFE = {"line_search_fn": "strong_wolfe"}


def parabola(x):
    return 8 * x @ x, 16 * x


def quartic(x):
    return sum(x**4) + x[0] * x[1], 4 * x**3 + x[::-1]


def in_floats(objective):
    return lambda x: objective([float(each) for each in x])


def test_the_cubic_step_finds_the_minimum_of_a_cubic():
    # φ = τ³ − 3τ has its minimum at 1.
    machine = Machine(Exact())
    ends = [
        [machine.variable(machine.numbers(x)) for x in end] for end in ((0, 0, -3), (3, 18, 24))
    ]
    assert machine.evaluate(lbfgs.cubic_minimiser(*ends))[0][0] == 1


def test_two_fixed_steps_by_hand():
    # From 3/2: g = 24, τ = 1/48, x = 1; then H = 1/16 and x = ½.
    x, state, loss = lbfgs_step(parabola, ["3/2"], lr="1/2", max_iter=2, max_eval=3)
    assert (list(x), loss, state["stop_reason"]) == ([Fraction(1, 2)], 18, "max_iter")
    assert (state["old_stps"][0][0], state["old_dirs"][0][0]) == (Fraction(-1, 2), -8)
    assert (state["ro"], state["H_diag"]) == ([Fraction(1, 4)], Fraction(1, 16))
    assert (state["n_iter"], state["func_evals"]) == (2, 2)


def test_calls_in_a_row_equal_one_long_call():
    options = {"lr": "1/2", "history_size": 2, "max_eval": 9}
    x, state = [1, "1/2"], None
    for _ in range(4):
        x, state, _ = lbfgs_step(quartic, x, state, max_iter=1, **options)
    at_once, other, _ = lbfgs_step(quartic, [1, "1/2"], max_iter=4, **options)
    assert list(x) == list(at_once)
    assert state["ro"] == other["ro"]
    assert len(state["ro"]) == 2


def test_the_dialects_differ_in_the_budget_of_the_search():
    x, state, _ = lbfgs_step(parabola, ["1/8"], max_iter=1, **WOLFE)
    assert (x[0], state["func_evals"]) == (0, 3)
    x, state, _ = lbfgs_step(parabola, ["1/8"], max_iter=1, rule="lbfgs@torch", **WOLFE)
    assert (x[0], state["func_evals"], state["stop_reason"]) == (Fraction(1, 8), 2, "line_search")


def test_an_irrational_trial_length_becomes_a_rational():
    x, state, first = lbfgs_step(quartic, [1, "1/2"], lr=16, max_iter=2, max_eval=50, **WOLFE)
    assert state["func_evals"] > 3
    assert all(type(each) is mpq for each in x)
    assert quartic(x)[0] < first


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"tolerance_grad": 24}, "tolerance_grad"),
        ({"tolerance_grad": 16}, "tolerance_grad"),
        ({"tolerance_change": 577}, "no_descent"),
        ({"tolerance_change": "1/2"}, "tolerance_change"),
        ({"max_eval": 2}, "max_eval"),
    ],
)
def test_each_stopping_test(options, reason):
    x, state, _ = lbfgs_step(parabola, ["3/2"], lr="1/2", **options)
    assert state["stop_reason"] == reason
    assert x[0] >= 1


@pytest.mark.parametrize("arithmetic", [Exact(), Rounded("float32")], ids=["exact", "float32"])
@pytest.mark.parametrize("objective", objectives.NOT_FINITE)
@pytest.mark.parametrize("search", [None, "strong_wolfe"])
def test_a_trial_that_is_not_finite_is_never_taken(arithmetic, objective, search):
    options = {"lr": 8, "max_iter": 2, "line_search_fn": search}
    x, state, first = lbfgs_step(in_floats(objective), [1.5], arithmetic=arithmetic, **options)
    loss, grad = in_floats(objective)(x)
    assert math.isfinite(grad[0])
    assert loss < first if search else (loss, state["stop_reason"]) == (first, "not_finite")


@pytest.mark.parametrize("name", ["rosenbrock", "wells", "ledge", "kinks", "plane"])
@pytest.mark.parametrize("options", [{"lr": 0.125}, WOLFE, {**WOLFE, "lr": 40.0}], ids=str)
def test_the_torch_dialect_evaluates_the_points_that_torch_does(name, options):
    torch = pytest.importorskip("torch")
    objective, theirs, ours = objectives.OBJECTIVES[name], [], []
    options = {**options, "max_iter": 8, "max_eval": 14, "history_size": 3}
    param = torch.tensor([-1.2, 1.1], dtype=torch.float64)

    def their_closure():
        theirs.append(param.tolist())
        loss, grad = objective(theirs[-1])
        param.grad = param.new_tensor(grad)
        return loss

    def our_closure(x):
        ours.append([float(each) for each in x])
        return objective(ours[-1])

    torch.optim.LBFGS([param], **options).step(their_closure)
    x, *_ = lbfgs_step(
        our_closure, [-1.2, 1.1], rule="lbfgs@torch", arithmetic=Rounded("float64"), **options
    )
    np.testing.assert_allclose([*ours, x.astype(float)], [*theirs, param.tolist()], 1e-7, 1e-9)


def test_a_long_exact_run_is_refused():
    with pytest.raises(WorkLimitError, match="bits"):
        lbfgs_step(quartic, [1, "1/2"], lr="1/2", tolerance_change=0)


def test_a_large_call_is_refused(monkeypatch):
    monkeypatch.setattr(lbfgs_machine, "MAX_RUN_WORK", 100)
    with pytest.raises(WorkLimitError, match="terms"):
        lbfgs_step(parabola, [1] * 60, arithmetic=Rounded("float32"))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"closure": 3}, "must be a function"),
        ({"closure": lambda x: 1}, "loss, gradient"),
        ({"closure": lambda x: (1, [1, 2])}, "gradient of shape"),
        ({"rule": "lbfgs@jax"}, "unknown rule"),
        ({"max_iter": 0}, "at least 1"),
        ({"arithmetic": truestep.Bounded("float32")}, "branches on values"),
        ({"state": []}, "must be a dict"),
        ({"state": {"exp_avg": 1}}, "unknown lbfgs state"),
        ({"state": {"n_iter": 1}}, "has no 'd'"),
        ({"state": {"n_iter": 1, "d": [1, 2]}}, "2 element"),
    ],
)
def test_bad_input_is_named(arguments, words):
    with pytest.raises(UsageError, match=words):
        lbfgs_step(**{"closure": parabola, "param": [1], **arguments})
