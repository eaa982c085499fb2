"""Correct code passes. TRUESTEP_SEEDS=20 runs this on twenty seeds."""

import os

import pytest
from rewritings import REWRITINGS

import truestep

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
def test_our_implementation_passes(seed):
    assert_every_row_passed(truestep.check(seed=seed, jobs=None), 4 * (5 + 2 * 9))


@pytest.mark.parametrize("seed", SEEDS)
def test_torchs_loop_path_passes(seed):
    loop = {"foreach": False, "fused": False}
    report = truestep.check("torch", options=loop, dtype=["float32", "float64"], seed=seed)
    assert_every_row_passed(report, 2 * 5)
