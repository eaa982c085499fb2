"""Schedules, clipping, accumulation and loss scaling: faults are caught, and correct code passes.

TRUESTEP_SEEDS=20 runs this on twenty seeds.
"""

import loop_rewritings as right
import planted_loop as wrong
import pytest
from extent import SEEDS

import truestep


def assert_every_row_passed(report):
    assert {each.verdict for each in report.results} == {"pass"}, str(report)
    for each in report.results:
        assert each.undecided < each.elements / 5
        assert not each.notes  # no case was refused


@pytest.mark.sampled(2)
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("target", "rule"), right.REWRITINGS, ids=lambda x: getattr(x, "__name__", x)
)
def test_rewriting_passes(target, rule, seed):
    assert_every_row_passed(truestep.check(target, rule=rule, seed=seed))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("rule", "arguments"),
    [
        ("clip_grad_norm", {"dtype": ["float64", "float32", "bfloat16"]}),
        ("loss_scaling", {"dtype": ["float32", "bfloat16"], "options": {"fused": False}}),
    ],
)
def test_torch_passes_but_for_its_findings(rule, arguments, seed):
    assert_every_row_passed(truestep.check("torch", rule=rule, seed=seed, **arguments))


def assert_reproduces(found, capsys):
    exec(found.reproduction, {})
    printed = capsys.readouterr().out.strip()
    assert printed == repr(found.got) if found.allowed else printed
    assert "conformance" not in found.reproduction


@pytest.mark.sampled(2)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("target", "rule", "format", "words"),
    [pytest.param(*each, id=each[0].__name__) for each in wrong.PLANTED],
)
def test_a_planted_fault_is_caught_and_reproduced(target, rule, format, words, capsys):
    (result,) = truestep.check(target, rule=rule, dtype=format).results
    assert result.verdict == "fail"
    assert words in str(result)
    assert_reproduces(result.counterexample, capsys)


@pytest.mark.parametrize(
    ("rule", "format", "options", "words"),
    [
        ("clip_grad_norm", "float16", {"foreach": True}, "grad=32768.0"),
        ("loss_scaling", "float32", {"fused": True}, "skipped created 'momentum_buffer'"),
        ("loss_scaling", "float64", {"fused": False}, "profile='coefficient=float32'"),
    ],
)
def test_torchs_findings_are_found(rule, format, options, words, capsys):
    (result,) = truestep.check("torch", rule=rule, dtype=format, options=options).results
    assert result.verdict == "fail"
    assert words in str(result)
    assert_reproduces(result.counterexample, capsys)
