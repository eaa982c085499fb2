"""The case that a failure leaves, and its replay."""

import json
from pathlib import Path

import pytest
import torch
from audit_support import MY_NAMES, NAMED, EarlyEps, MyAdam, audited, meddling, move, parameters
from lion_pytorch import Lion

import truestep
from truestep.impl import files

VERSION_1 = Path(__file__).parent / "case_version1.safetensors"


def test_a_failure_leaves_a_small_case_that_replays_and_replaces_nothing(tmp_path):
    (taken := tmp_path / "truestep-case-step2.safetensors").write_text("mine")
    (p,) = parameters((3, 70))
    optimizer = meddling([p], lambda step: move(p, (2, 1), 10**4 * (step == 2)))
    report = audited(optimizer, rule="adamw", names=NAMED, cases=tmp_path)
    path, found = Path(report.failure.case), report.results[0].counterexample
    assert taken.read_text() == "mine" and path.stat().st_size < 5000
    assert f"truestep check {path}" in str(report)
    (row,) = truestep.check(path).results
    again = row.counterexample
    assert (again.got, again.allowed, again.inputs) == (found.got, found.allowed, found.inputs)
    assert "step 2, param 0: param[2, 1]" in row.notes[0]
    assert truestep.check(torch.optim.AdamW, case=path, names=NAMED).verdict == "pass"


def test_a_version_1_case_opens(cli, tmp_path):
    """EarlyEps wrote it, in its third step."""
    status, out, _ = cli(f"check '{VERSION_1}' --json out.json")
    assert status == 1
    assert "ε is added before the bias correction" in out
    assert json.loads((tmp_path / "out.json").read_text())["verdict"] == "fail"
    assert cli(f"check '{VERSION_1}' --rule adam@keras")[0] == 0


@pytest.mark.parametrize(("target", "status"), [(EarlyEps, 1), (MyAdam, 0)])
def test_a_named_target_takes_the_saved_step(cli, target, status):
    assert cli(f"check audit_support:{target.__name__} --case '{VERSION_1}'")[0] == status


def test_a_case_of_version_2_keeps_its_shape_and_its_profile():
    (row,) = truestep.check(VERSION_1.with_name("case_version2.safetensors")).results
    assert row.verdict == "fail" and "param[2, 1]" in row.notes[0]
    assert (row.profile["tensor_cores"], row.profile["ulps"]["divide"]) == (True, 2.5)


def test_a_target_that_keeps_no_buffer_does_not_pass_a_case(tmp_path):
    def forgetful(param, grad, state, *, lr, momentum):
        return param - lr * grad, state

    class Overshooting(torch.optim.SGD):
        def step(self):
            super().step()
            self.param_groups[0]["params"][0].data.add_(1)

    optimizer = Overshooting(parameters(4), lr=0.5, momentum=0.5)
    case = audited(optimizer, 1, rule="sgd", names=NAMED, cases=tmp_path).failure.case
    with pytest.raises(truestep.UsageError, match="its state has no momentum_buffer"):
        truestep.check(forgetful, case=case)


def test_a_rule_of_your_own(tmp_path):
    rule = f"{Path(__file__).parents[2]}/examples/lion.py:lion"
    audited(Lion(parameters(4), lr=0.1), rule=rule).assert_passed()
    optimizer = Lion(parameters(4), lr=0.1)
    optimizer.update_fn = lambda p, *rest: p.data.mul_(2)
    case = audited(optimizer, rule=rule, cases=tmp_path).failure.case
    assert truestep.check(case, rule=rule).verdict == "fail"
    with pytest.raises(truestep.UsageError, match="is your own"):
        truestep.check(case)


def test_a_rule_in_a_case_is_never_loaded_as_code(tmp_path):
    (tmp_path / "rule.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    for is_own in (False, True):
        changes = {"rule": f"{tmp_path}/rule.py:rule", "is_own_rule": is_own}
        files.save(
            tmp_path / "c.safetensors", files.load(VERSION_1, "case", 1) | changes, "case", 1
        )
        with pytest.raises(truestep.UsageError, match="cannot load"):
            truestep.check(tmp_path / "c.safetensors")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.write_bytes(VERSION_1.read_bytes()[:-1]), "damaged"),
        (lambda path: files.save(path, {}, "case", 4), "newer truestep"),
        (lambda path: files.save(path, {}, "case", 1), "do not fit"),
        (lambda path: files.save(path, {}, "optimizer", 1), "of the kind 'optimizer'"),
    ],
)
def test_a_bad_file_gets_one_line(cli, tmp_path, write, message):
    write(tmp_path / "c.safetensors")
    status, _, err = cli("check c.safetensors")
    (line,) = err.splitlines()
    assert status == 2
    assert message in line


def test_arguments_that_a_case_does_not_take():
    with pytest.raises(truestep.UsageError, match="takes only"):
        truestep.check(VERSION_1, dtype="float16")
    with pytest.raises(truestep.UsageError, match="need a target"):
        truestep.check(VERSION_1, options={"lr": 1})


def test_a_case_that_cannot_be_saved_keeps_the_verdict(tmp_path, caplog):
    (folder := tmp_path / "gone").mkdir()
    optimizer = EarlyEps(parameters(2))
    report = audited(
        optimizer, 1, lambda _: folder.rmdir(), rule="adam", names=MY_NAMES, cases=folder
    )
    assert (report.verdict, report.failure.case) == ("fail", None) and "not saved" in caplog.text
