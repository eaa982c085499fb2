"""Correct code passes. TRUESTEP_SEEDS=20 runs this on twenty seeds."""

import copy
import inspect
import os

import numpy as np
import op_rewritings
import pytest
from rewritings import REWRITINGS

import truestep
from truestep.conformance.inputs.option_values import corners
from truestep.core.op_table import OPS
from truestep.spec.optim import RULES

SEEDS = range(int(os.environ.get("TRUESTEP_SEEDS", "1")))


def assert_every_row_passed(report, count):
    report.assert_passed()
    assert [each.verdict for each in report.results] == ["pass"] * count
    assert all(
        each.worst_ratio <= 1 and each.undecided < each.elements / 5 for each in report.results
    )


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("target", "rule"), REWRITINGS, ids=lambda x: getattr(x, "__name__", x))
def test_rewriting_passes(target, rule, seed):
    assert_every_row_passed(truestep.check(target, rule=rule, seed=seed), 4)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("target", "op", "arguments"),
    [pytest.param(*each, id=each[0].__name__) for each in op_rewritings.REWRITINGS],
)
def test_op_rewriting_passes(target, op, arguments, seed):
    formats = ["float32", "float16"] if len(SEEDS) == 1 else None
    report = truestep.check(target, op=op, dtype=formats, seed=seed, **arguments)
    assert_every_row_passed(report, 4 if formats else 8)


@pytest.mark.parametrize("seed", SEEDS)
def test_our_implementation_passes(seed):
    assert_every_row_passed(truestep.check(seed=seed, jobs=None), 4 * (len(RULES) + 2 * len(OPS)))


@pytest.mark.parametrize("seed", SEEDS)
def test_torchs_loop_path_passes(seed):
    loop = {"foreach": False, "fused": False}
    report = truestep.check("torch", options=loop, dtype=["float32", "float64"], seed=seed)
    assert_every_row_passed(report, 2 * 5)


FUNCTIONS = [each for each in REWRITINGS if not isinstance(each[0], type)]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("step", "rule"), FUNCTIONS, ids=lambda x: getattr(x, "__name__", x))
def test_each_rounding_of_a_large_parameter_is_counted(step, rule, seed):
    """The suite favours small parameters. Here the parameter's own roundings fill the bound."""
    rng, chosen = np.random.default_rng(seed), RULES[rule]
    named = inspect.signature(step).parameters
    every = ({k: x for k, x in each.items() if k in named} for each in corners(chosen))
    for options in {repr(each): each | {"lr": 1e-3} for each in every}.values():
        param = rng.uniform(1, 1.05, 100).astype(np.float32)
        state = {k: None if x.initial is None else 0 * param for k, x in chosen.buffers.items()}
        state["step"] = 0
        for _ in range(2):
            grad = rng.standard_normal(100, np.float32)
            new, returned = step(param.copy(), grad, copy.deepcopy(state), **options)
            truestep.check_step(rule, param, grad, state, new, returned, **options).assert_passed()
            param, state = new, {**returned, "step": state["step"] + 1}
