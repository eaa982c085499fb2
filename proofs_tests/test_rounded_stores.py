"""Kahan's compensation and stochastic rounding: right ones pass, and each fault is caught."""

from contextlib import nullcontext

import ml_dtypes
import numpy as np
import pytest
import torch
from extent import IS_QUICK, SEEDS

import truestep
from truestep.bounds.verdict import Tally
from truestep.core.formats import BFLOAT16
from truestep.core.profiles import resolve_profile
from truestep.judge.elements import Sample
from truestep.judge.failure import Failure
from truestep.judge.rounded_stores import NEW_PARAM
from truestep.judge.steps import CarriedJudge, Oracle, StepQuery
from truestep.spec.optim import RULES
from truestep.spec.optim.compensation import compensated


def row_of(target, rounding, **arguments):
    arguments = {"rule": "sgd", "dtype": "bfloat16", "budget": 0, **arguments}
    (row,) = truestep.check(target, profile=f"rounding={rounding}", **arguments).results
    return row


@pytest.mark.sampled(3)
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("rounding", ["kahan", "stochastic"])
@pytest.mark.parametrize(("rule", "dtype"), [("adamw", "bfloat16"), ("sgd", "float16")])
def test_ours_pass_in_float32_arithmetic(rule, dtype, rounding, seed):
    arguments = {"options": {"rounding": rounding}, "profile": "compute=float32", "seed": seed}
    (row,) = truestep.check(
        rule=rule, dtype=dtype, budget=0 if IS_QUICK else None, **arguments
    ).results
    assert (row.verdict, row.profile["rounding"]) == ("pass", rounding)


def kahan(p, g, state, *, lr):
    owed = state["compensation"] - p.dtype.type(lr) * g
    new = p + owed
    return new, {"compensation": owed + (p - new)}


def compensation_dropped(p, g, state, *, lr):
    return kahan(p, g, {"compensation": np.zeros_like(p)}, lr=lr)


def compensation_negated(p, g, state, *, lr):
    new, state = kahan(p, g, state, lr=lr)
    return new, {"compensation": -state["compensation"]}


class HiddenKahan(torch.optim.Optimizer):
    keeps = True

    def __init__(self, params, lr=1e-3):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (each for each in group["params"] if each.grad is not None):
                owed = self.state[p].get("owed", 0) - group["lr"] * p.grad
                old = p.clone()
                self.state[p]["owed"] = (owed + (old - p.add_(owed))) * self.keeps


class HiddenAndLost(HiddenKahan):
    keeps = False


@pytest.mark.parametrize(
    ("target", "verdict"),
    [
        (kahan, "pass"),
        (HiddenKahan, "pass"),
        (compensation_dropped, "fail"),
        (compensation_negated, "fail"),
        (HiddenAndLost, "fail"),
    ],
)
def test_kahan(target, verdict):
    assert row_of(target, "kahan").verdict == verdict


def with_noise(low, high):
    """Adds a number from `low` to `high` to the low half of a float32, and cuts that half off."""
    rng = np.random.default_rng(0)

    def step(p, g, state, *, lr):
        wide = np.asarray(p.astype(np.float32) - np.float32(lr) * g.astype(np.float32))
        bits = (wide.view(np.uint32) + rng.integers(low, high, p.shape, np.uint32)) & 0xFFFF0000
        return np.asarray(bits).view(np.float32).astype(ml_dtypes.bfloat16), state

    return step


@pytest.mark.parametrize(
    ("low", "high", "problem"),
    [
        (0, 1 << 16, None),
        (0, 1, "biased"),  # it truncates
        (1 << 15, (1 << 15) + 1, "biased"),  # it rounds to nearest
        (0, 15 << 12, "biased"),
        (0, 3 << 16, "outside its bound"),
    ],
)
def test_stochastic(low, high, problem):
    row = row_of(with_noise(low, high), "stochastic")
    assert row.verdict == ("fail" if problem else "pass")
    assert (problem or "") in row.reason


def test_only_the_two_neighbours_are_permitted():
    p, g = np.ones(4, ml_dtypes.bfloat16), np.full(4, -1, ml_dtypes.bfloat16)
    verdicts = [
        truestep.check_step(
            "sgd", p, g, None, p * p.dtype.type(new), None, lr=2**-9, profile="rounding=stochastic"
        ).verdict
        for new in (1 - 2**-8, 1, 1 + 2**-7, 1 + 2**-6)
    ]
    assert [each == "fail" for each in verdicts] == [True, False, False, True]


@pytest.mark.parametrize(("last", "conforms"), [(1 - 2**-3 + 2**-8, True), (1, False)])
def test_equal_elements_may_part_behind_a_hidden_compensation(last, conforms):
    """A near tie goes down in one element and up in the other. A decay then magnifies the gap."""
    assumed = resolve_profile("rounding=kahan,compute=float32", BFLOAT16)
    rule, judge = compensated(RULES["sgd"]), CarriedJudge(Oracle(assumed), Tally(), period=1)

    def step(count, param, grad, new, **options):
        param, grad, new = (np.array(each, ml_dtypes.bfloat16) for each in (param, grad, new))
        sample = Sample(0, (2,), {"param": param, "grad": grad, NEW_PARAM: new}, {"param": new})
        judge.judge([(StepQuery(rule, rule.options.resolve(options), count), sample)])

    step(0, [1, 1], [-(2**-8)] * 2, [1, 1 + 2**-7], lr=1)
    with nullcontext() if conforms else pytest.raises(Failure, match=r"param\[1\]"):
        step(1, [1, 1 + 2**-7], [-16, -16], [1, last], lr=1, weight_decay=16)
