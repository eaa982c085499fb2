"""Values worked out by hand, which the exact arithmetic must give."""

from fractions import Fraction as F

import numpy as np
import pytest
from gmpy2 import mpq

from truestep import spec
from truestep.core.errors import UsageError
from truestep.spec.arithmetic.exact import ends
from truestep.spec.optim import RULES

HALF = F(1, 2)


def run(rule, param, grads, **options):
    options = {"lr": 1, **({} if rule == "sgd" else {"eps": 0}), **options}
    state = None
    for grad in grads:
        param, state = spec.step(rule, param, grad, state, **options)
    return param.item()


@pytest.mark.parametrize(
    ("rule", "param", "grads", "options", "expected"),
    [
        ("adam", 0, [1], {"betas": (HALF, "3/4"), "eps": 1}, -HALF),
        ("adam", 0, [1], {"betas": (0.75, 0.75)}, -1),
        ("adam", 0, [1, 1], {}, -2),
        ("adam", 1, [1], {"lr": "1/8"}, F(7, 8)),
        ("adamw", 1, [1], {"lr": HALF, "weight_decay": HALF}, F(1, 4)),
        ("adamw", 1, [0], {"lr": HALF, "weight_decay": HALF, "eps": 1e-8}, F(3, 4)),
        ("sgd", 0, [1], {"momentum": HALF, "dampening": HALF}, -1),
        ("sgd", 0, [1, 4], {"momentum": HALF, "dampening": HALF}, F(-7, 2)),
        ("sgd", 0, [1, 1], {"momentum": HALF, "nesterov": True}, F(-13, 4)),
        ("sgd", 1, [0], {"weight_decay": HALF}, HALF),
        ("sgd", 1, [1], {"weight_decay": HALF, "maximize": True}, F(3, 2)),
        ("sgd", 0, ["1/10"], {"lr": "0.1"}, F(-1, 100)),
        ("sgd", 0, [1], {"lr": 0.1}, -F(0.1)),
        ("adagrad", 0, [3, 4], {"lr_decay": 1}, F(-7, 5)),
        ("adagrad", 0, [3], {"initial_accumulator_value": 16, "eps": 1}, -HALF),
        ("rmsprop", 0, [2], {"alpha": 0.75}, -2),
        ("rmsprop", 0, [2], {"alpha": HALF, "centered": True, "eps": 1}, -1),
        ("rmsprop", 0, [2, 0], {"alpha": 0.75, "momentum": HALF}, -3),
    ],
)
def test_steps(rule, param, grads, options, expected):
    low, high = ends(run(rule, param, grads, **options))
    assert low <= mpq(expected) <= high
    assert high - low < 2.0**-180


def test_amsgrad_takes_its_maximum_before_the_correction():
    low, high = map(mpq, ends(run("adam", 0, [1, 0], betas=(HALF, HALF), amsgrad=True)))
    assert (-1 - high) ** 2 < mpq(1, 6) < (-1 - low) ** 2  # −1 − 1/√6
    assert high - low < mpq(1, 2**180)


def test_a_rational_result_stays_rational():
    assert type(run("adam", 0, [1], betas=(HALF, "3/4"), eps=1)) is mpq


def test_late_steps_and_long_runs_cost_bounded_work():
    state = {"step": 2**24 - 2, "exp_avg": 1, "exp_avg_sq": 1}
    param, _ = spec.step("adam", 0, 1, state, lr=1, eps=0)
    assert float(param.item()) == pytest.approx(-1, rel=1e-15)
    assert float(run("rmsprop", 1, [1] * 300, weight_decay=0.1, lr=0.01)) < 1


@pytest.mark.parametrize(
    ("op", "inputs", "cotangent", "output", "gradients"),
    [
        ("add", ([1, 2], 5), [2, 3], [6, 7], ([2, 3], 5)),
        (
            "subtract",
            ([[1], [2]], [1, 3]),
            [[1, 2], [3, 4]],
            [[0, -2], [1, -1]],
            ([[3], [7]], [-4, -6]),
        ),
        ("multiply", ([1, 1], [1]), [2, 3], [1, 1], ([2, 3], [5])),
        ("divide", ([1, 3], 2), [1, 1], [HALF, F(3, 2)], ([HALF, HALF], -1)),
        ("negate", ([1],), [3], [-1], ([-3],)),
        ("power", (0, 2), 1, 0, (0, 0)),
        ("power", (1, 0), 1, 1, (0, 0)),
        ("relu", ([-1, 0, 2],), [5, 6, 7], [0, 0, 2], ([0, 0, 7],)),
        ("sum", ([[1, 2], [3, 4]],), 2, 10, ([[2, 2], [2, 2]],)),
        ("sum", ([],), 2, 0, ([],)),
        ("matmul", ([1, 2], [3, 4]), 2, 11, ([6, 8], [2, 4])),
        (
            "matmul",
            ([[[1, 2]], [[3, 4]]], [5, 6]),
            [[1], [2]],
            [[17], [39]],
            ([[[5, 6]], [[10, 12]]], [7, 10]),
        ),
    ],
)
def test_ops(op, inputs, cotangent, output, gradients):
    assert spec.forward(op, inputs).tolist() == output
    assert tuple(each.tolist() for each in spec.vjp(op, inputs, cotangent)) == gradients


def test_power_of_a_negative_base():
    by_base, by_exponent = spec.vjp("power", (-2, 3), 1)
    assert by_base == 12
    assert not by_exponent.item().is_defined
    assert not spec.forward("power", (-2, HALF)).item().is_defined


def test_undefined_values():
    results = spec.forward("divide", ([1, 0, np.nan, 1], [0, 0, 1, np.inf]))
    assert [repr(each) for each in results] == ["undefined"] * 4


def test_defaults_are_those_of_the_real_libraries():
    import schedulefree
    import torch

    classes = {x.lower(): getattr(torch.optim, x) for x in dir(torch.optim) if not x.islower()}
    classes["schedule_free_sgd"] = schedulefree.SGDScheduleFree
    classes["schedule_free_adamw"] = schedulefree.AdamWScheduleFree
    classes["sparse_adam"] = torch.optim.SparseAdam
    # The others' defaults are those of their papers.
    assert RULES.keys() - classes.keys() == {"lion", "lamb", "ademamix"}
    for name in RULES.keys() & classes.keys():
        ours, defaults = RULES[name].options.defaults, classes[name]([torch.zeros(1, 1)]).defaults
        lacking = {"beta1", "scale_parameter", "relative_step", "warmup_init"}
        assert ours.keys() - defaults.keys() == (lacking if name == "adafactor" else set())
        assert all(x == defaults[key] for key, x in ours.items() if key in defaults), name


@pytest.mark.parametrize(
    ("rule", "state", "options", "message"),
    [
        ("adm", None, {}, "did you mean 'adam'"),
        ("adam", None, {"beta": (0, 0)}, "did you mean 'betas'"),
        ("adam", None, {"betas": (0.9, 1)}, "below 1"),
        ("adam", None, {"betas": 0.9}, "a pair"),
        ("adam", None, {"amsgrad": 1}, "true or false"),
        ("sgd", None, {"lr": -1}, "lr must be at least 0"),
        ("sgd", None, {"lr": np.nan}, "lr must be a finite number"),
        ("sgd", None, {"lr": "1e999999999"}, "exponent"),
        ("sgd", None, {"arithmetic": "float32"}, "arithmetic must be"),
        ("sgd", None, {"nesterov": True}, "nesterov needs"),
        ("adam", {"step": 1}, {}, "no 'exp_avg'"),
        ("adam", {"exp_avg": 0, "exp_avg_sq": 0}, {}, "no 'step'"),
        ("adam", {"expavg": 0}, {}, "did you mean 'exp_avg'"),
        ("adagrad", {"step": 1, "sum": [1, 2]}, {}, r"sum has shape \(2,\)"),
    ],
)
def test_bad_input(rule, state, options, message):
    with pytest.raises(UsageError, match=message):
        spec.step(rule, 0, 1, state, **options)
