"""Each named dialect: a function that follows it passes, and `identify` names it."""

from fractions import Fraction

import dialect_steps
import numpy as np
import pytest
from dialect_steps import STEPS

import truestep
from truestep import spec
from truestep.spec.optim import RULES, get_rule


def test_every_row_has_a_function():
    rows = {f"{name}@{row}" for name, rule in RULES.items() for row in rule.family.dialects}
    # These are held to their libraries alone, by docs/findings.md's survey.
    others = {"muon@optax", "adafactor@optax", "adafactor@keras", "adafactor@transformers"}
    assert rows - set(STEPS) == others


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", STEPS)
def test_its_function_passes(name):
    truestep.check(STEPS[name], rule=name, dtype="float32", budget=0).assert_passed()


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", STEPS)
def test_identify_names_it_or_lists_it(name):
    found = truestep.identify(STEPS[name])
    assert name in (found.rule, *found.coinciding)
    assert not found.ignored


@pytest.mark.parametrize(
    ("name", "coinciding"),
    [
        ("sgd@keras", []),
        ("sgd@mlx", []),
        ("adagrad@tf1", []),
        ("adagrad@mlx", []),
        ("adam@keras", ["adamw@keras"]),
        ("adam@onnx", []),
        ("adamw@optax", []),
        ("rmsprop@tf1", []),
    ],
)
def test_identify_lists_nothing_that_differs(name, coinciding):
    found = truestep.identify(STEPS[name])
    assert (found.rule, found.coinciding) == (name, coinciding)


def test_a_step_that_ignores_its_options_is_reported():
    found = truestep.identify(dialect_steps.cortex_as_shipped)
    assert found.rule == "schedule_free_sgd@cortex"
    assert found.ignored == ["weight_decay", "warmup_steps"]
    (row,) = truestep.check(dialect_steps.cortex_as_shipped, dtype="float32").results
    assert (row.name, row.verdict) == ("schedule_free_sgd@cortex", "fail")
    assert row.counterexample.causes == ["weight_decay is ignored; warmup_steps is ignored"]


def test_a_failure_is_explained_by_the_dialect_that_conforms():
    (row,) = truestep.check(dialect_steps.tf1_adam, rule="adam", dtype="bfloat16").results
    assert row.counterexample.causes == [
        "it fails adam, conforms to adam@tf1: ε is added before the bias correction"
    ]


def some_steps(dialect):
    rule, state, param = get_rule(dialect), None, np.array([[1.5, -0.5, 1], [0.25, 2, -1]])
    sharp = _SHARP | _SHARP_FOR.get(rule.name, {})
    options = {name: x for name, x in sharp.items() if name in rule.options.options}
    for step, grad in enumerate((1, 1 / 8, 2, -1, 3, 1, 1, 1)):
        given = grad * np.array([[1, 2, -0.5], [step, 1, 3]])
        asked = {"lr": Fraction(1, 2 + step), "arithmetic": spec.Rounded("float64"), **options}
        param, state = spec.step(rule, param, given, state, **asked)
    # These two have switches that change only what the state holds.
    held = state.get({"rprop": "prev", "muon": "momentum_buffer"}.get(rule.name), ())
    return tuple(round(float(each), 9) for each in (*param.flat, *np.ravel(held)))


_SHARP = {"momentum": "5/8", "dampening": "1/8", "betas": ("1/2", "3/4"), "eps": "1/8"}
_SHARP |= {"weight_decay": "1/4", "amsgrad": True, "alpha": "3/4", "r": 1}
_SHARP_FOR = {
    "ademamix": {"betas": ("1/2", "3/4", "7/8")},
    "adafactor": {"eps": ("1/8", "1/4")},
    "radam": {"betas": ("1/2", "15/16")},
    "rprop": {"step_sizes": ("1/100", "1/4")},
}


@pytest.mark.parametrize(
    ("rule", "switch"),
    [
        (rule, x)
        for rule, each in RULES.items()
        for x in each.switches
        if x not in ("count", "zero_sum", "factors", "iteration", "unstored")  # of form, not value
    ],
)
def test_each_value_of_a_switch_gives_another_result(rule, switch):
    values = [each for each in RULES[rule].family.switches[switch] if each != "inside_negated"]
    assert len({some_steps(f"{rule}@{switch}={x}") for x in values}) == len(values)


def test_adamw_is_adam_with_one_switch():
    assert some_steps("adamw") == some_steps("adam@decay=decoupled")


def descend_a_parabola(rule):
    """f = p²/2 from p = 1. Gives x and z after each of three steps."""
    beta, param, state, found = Fraction(9, 10), np.array([Fraction(1)]), None, []
    for _ in range(3):
        z = param if state is None else state["z"]
        y = (1 - beta) * z + beta * param if "cortex" in rule else param
        param, state = spec.step(rule, param, y, state, lr="1/2", momentum=beta)
        x = param if "cortex" in rule else (param - (1 - beta) * state["z"]) / beta
        found.append(f"{x[0]}, {state['z'][0]}")
    return found


def test_the_vectors_of_schedule_free_come_out_exactly():
    assert descend_a_parabola("schedule_free_sgd") == ["1/2, 1/2", "3/8, 1/4", "131/480, 11/160"]
    cortex = ["3/4, 1/2", "131/240, 11/80", "609/1600, -23/200"]
    assert descend_a_parabola("schedule_free_sgd@cortex") == cortex
