"""Correct L-BFGS passes, and each planted fault fails. TRUESTEP_SEEDS=20 tries twenty seeds."""

from fractions import Fraction

import lbfgs_classes as classes
import numpy as np
import pytest
from extent import IS_QUICK, SEEDS

import truestep
from truestep.core.errors import UsageError
from truestep.core.formats import FLOAT32
from truestep.core.profiles import resolve_profile
from truestep.spec.optim import lbfgs
from truestep.suite.lbfgs.estimates import Branches, Estimator

FIXED, WOLFE = {"line_search_fn": None}, {"line_search_fn": "strong_wolfe"}
TORCHS_FAULTS = ["non-finite", "small-budgets", "layouts"]


def formats(*few):
    return few if IS_QUICK else None


def one_row(target, options, rule="lbfgs", dtype="float32", **arguments):
    """With no budget, only the fixed cases run, and a failure is not shrunk."""
    arguments = {"budget": 0, **arguments}
    (result,) = truestep.check(target, rule=rule, dtype=dtype, options=options, **arguments).results
    return result


def hides_state(result):
    return any("only the evaluations" in each for each in result.notes)


def assert_passes(report):
    assert {each.verdict for each in report.results} == {"pass"}, str(report)
    assert {each.variant for each in report.results} == {"fixed", "wolfe"}
    assert all(each.undecided < each.elements / 3 for each in report.results)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("target", "dtype"), [(classes.Plain, "float16"), (classes.Textbook, "float32")]
)
def test_a_rewriting_passes(target, dtype, seed):
    report = truestep.check(target, rule="lbfgs", dtype=formats(dtype), seed=seed)
    assert_passes(report)
    assert all(hides_state(each) == (target is classes.Plain) for each in report.results)


def test_trials_that_overflow_need_not_be_evaluated():
    assert one_row("numpy", {**WOLFE, "lr": 1e30}).verdict in ("pass", "undecided")


def test_the_rounded_spec_passes():
    assert_passes(truestep.check(classes.OnTheSpec, rule="lbfgs", dtype="float32", budget=0))


def test_state_with_other_meanings_is_left_out_unless_it_is_mapped():
    result = one_row(classes.OtherNames, FIXED)
    assert (result.verdict, hides_state(result)) == ("pass", True)
    names = {"old_dirs": "old_stps", "old_stps": "old_dirs"}
    result = one_row(classes.OtherNames, FIXED, names=names)
    assert (result.verdict, hides_state(result)) == ("pass", False)


def test_the_dialects_are_told_apart():
    assert one_row(classes.ShortSearch, WOLFE, "lbfgs@torch").verdict == "pass"
    failure = one_row(classes.ShortSearch, WOLFE).counterexample
    assert "its search has the budget of lbfgs@torch" in failure.causes


PLANTED = [
    pytest.param(*fault, options, rule, id=f"{name} ({options['line_search_fn']})")
    for faults, options, rule in (
        (classes.FIXED_FAULTS, FIXED, "lbfgs"),
        (classes.SEARCH_FAULTS, WOLFE, "lbfgs"),
        (classes.SHORT_SEARCH_FAULTS, WOLFE, "lbfgs@torch"),
    )
    for name, fault in faults.items()
]


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("methods", "words", "options", "rule"), PLANTED)
def test_a_planted_fault_fails_on_its_evaluations_alone(methods, words, options, rule):
    result = one_row(type("Planted", (classes.Plain,), methods), options, rule)
    assert result.verdict == "fail"
    assert words in result.reason


@pytest.mark.parametrize("name", ["H not rescaled", "oldest pair never dropped"])
def test_shown_state_catches_a_fault_in_bfloat16(name):
    planted = type("Planted", (classes.Showing,), classes.FIXED_FAULTS[name][0])
    assert one_row(planted, FIXED, dtype="bfloat16").verdict == "fail"


def test_a_fault_in_the_state_alone_fails():
    class Stale(classes.Showing):
        def state_dict(self):
            state = super().state_dict()["state"]
            return {"state": {**state, "H_diag": self.scale if self.max_iter == 1 else 1.0}}

    assert "H_diag is outside" in one_row(Stale, FIXED).reason


def test_a_reproduction_prints_the_value_at_fault(capsys):
    planted = type("Planted", (classes.Plain,), classes.FIXED_FAULTS["H not rescaled"][0])
    failure = one_row(planted, FIXED, budget=None).counterexample
    lines = [x for x in failure.reproduction.splitlines() if not x.endswith("import Planted")]
    exec("\n".join(lines), {"Planted": planted})
    assert float(capsys.readouterr().out) == failure.got
    assert failure.elements == 2  # in one dimension, H drops out
    assert "truestep" not in failure.reproduction


def test_a_run_that_never_moves_gives_no_pass():
    result = one_row(classes.Plain, {**FIXED, "tolerance_grad": 1e30})
    assert result.verdict == "undecided"


@pytest.mark.parametrize(
    ("value", "outcome"),
    [(0.0999, Branches(True, False)), (0.1, Branches(True, True)), (0.1001, Branches(False, True))],
)
def test_both_branches_are_open_only_where_rounding_can_flip_the_test(value, outcome):
    estimator, grad = Estimator(resolve_profile(None, FLOAT32)), np.float32([value]).astype(float)
    test = lbfgs.is_small(estimator.variable(grad), Fraction(1, 10))
    assert estimator.outcomes(test) == [outcome]


def test_torch_passes_but_for_its_findings():
    pytest.importorskip("torch")
    report = truestep.check("torch", rule="lbfgs", dtype="float32", without=TORCHS_FAULTS, budget=0)
    assert_passes(report)
    assert {each.name for each in report.results} == {"lbfgs@torch"}


def test_a_subclass_of_torchs_is_bound_by_name_and_stalls(capsys):
    torch = pytest.importorskip("torch")

    class Mine(torch.optim.LBFGS):
        def __init__(self, params, rate=1.0, max_iter=20, line_search_fn="strong_wolfe"):
            super().__init__(params, rate, max_iter, history_size=2, line_search_fn=line_search_fn)

    result = one_row(Mine, WOLFE, "lbfgs@torch", names={"lr": "rate"})
    assert "gave no reason" in result.reason
    assert result.options["not_varied"]["history_size"]["value"] == 2
    exec(result.counterexample.reproduction, {"Mine": Mine})
    assert capsys.readouterr().out


@pytest.mark.parametrize(
    ("target", "options", "words"),
    [
        (lambda param, grad, state: None, {}, "step\\(closure\\)"),
        ("numpy", {"max_iter": 0}, "at least 1"),
        ("numpy", {"line_search_fn": "armijo"}, "strong_wolfe"),
    ],
)
def test_a_wrong_call_is_named(target, options, words):
    with pytest.raises(UsageError, match=words):
        truestep.check(target, rule="lbfgs", options=options)
