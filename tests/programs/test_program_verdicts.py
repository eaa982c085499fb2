"""Programs that keep to the protocol get the verdicts of any other target."""

import json
import re
import shlex
import subprocess

import numpy as np
import pytest
from program_support import FAULTS, HERE, command, compiled, offering

import truestep
from truestep.judge.failure import Failure
from truestep.suite.programs.protocol import Message
from truestep.suite.programs.targets import piped

ALL = ["lr", "momentum", "dampening", "weight_decay", "nesterov", "maximize"]
OWN = """
from truestep.spec.equations import define_rule

@define_rule("speed")
def heavy(param, grad, state, *, lr=0.1, speed=0.5):
    new = speed * state.speed + grad
    return param - lr * new, {"speed": new}
"""


def check(program, dtype="float32", **arguments):
    return truestep.check(program, dtype=dtype, budget=0, **arguments).results


def test_the_c_example_passes_all_that_it_offers(tmp_path):
    out = tmp_path / "report.json"
    quoted = shlex.quote(shlex.quote(str(compiled())))
    assert command(f"check --exec {quoted} --dtype float32,float16 --json {out}") == 0
    rows = json.loads(out.read_text())["results"]
    assert [(x["subject"], x["variant"], x["verdict"]) for x in rows] == [
        (*row, verdict)
        for row in (("adamw", ""), ("softmax", "forward"), ("softmax", "vjp"))
        for verdict in ("pass", "skip")
    ]
    assert rows[1]["reason"] == "the program offers only float32"
    assert len(rows[0]["options"]["varied"]) == 6


def test_planted_faults_fail_with_a_request_that_shows_them():
    rows = truestep.check(truestep.Program(compiled(*FAULTS)), dtype="float32").results
    assert [each.verdict for each in rows] == ["fail"] * 3
    page = (HERE.parent.parent / "docs" / "formats.md").read_text("utf-8")
    shown = re.search(r"echo .*?(?=```)", page, re.S)[0]
    shown = shown.replace("./adamw", f"'{compiled(*FAULTS)}'")
    for reproduction in (shown, *(each.counterexample.reproduction for each in rows)):
        pattern = r'element (\d+) of "(.*)" is .*\n.* it is (\w+) and should be from \w{8} to \w{8}'
        at, key, bits = re.search(pattern, reproduction).groups()
        printed = subprocess.check_output(["sh", "-c", reproduction])
        assert json.loads(printed)[key].split()[int(at)] == bits
    (row,) = truestep.check_op("softmax", [np.float32([256])], np.float32([np.nan]), dim=-1).results
    assert "not in [{}, {}]".format(*row.counterexample.allowed) in shown
    ends = np.uint32([int(each, 16) for each in shown.split()[-3::2]]).view(np.float32)
    assert np.allclose(ends, np.float64(row.counterexample.allowed), rtol=2**-23, atol=0)


def test_the_request_for_a_large_tensor_is_short_to_read_and_whole_when_run():
    values = np.resize(np.float32([1, -2, 0.3]), 40_000)
    message = Message("", {"param": values, "grad": 0 * abs(values)}, {})
    text = piped(truestep.Program("cat"), message, Failure("form", "it is wrong"))
    assert len(text) < 300
    assert subprocess.check_output(["sh", "-c", text], text=True) == message.line(1) + "\n"


def test_what_is_not_offered_is_skipped():
    rows = check(truestep.Program(compiled()), rule="sgd", op="relu", without="vjp")
    assert [(x.verdict, x.reason) for x in rows] == [
        ("skip", "the program does not offer sgd"),
        ("skip", "the program does not offer relu"),
    ]


def test_a_program_is_judged_by_any_dialect_that_is_asked_for():
    (row,) = check(truestep.Program(compiled()), rule="adamw@keras")
    assert row.verdict == "fail"
    assert "the program offers this as adamw" in row.notes
    assert "conforms to adamw" in row.counterexample.causes[0]


def test_identify_names_the_dialect_of_a_program():
    right, wrong = (truestep.identify(truestep.Program(compiled(*x))) for x in ((), FAULTS))
    assert right.rule == "adamw"
    assert "ε is added inside the root" in wrong.differences


def test_a_rule_of_the_users_own(tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    rule, out = f"{tmp_path / 'own.py'}:heavy", tmp_path / "cases.jsonl"
    (row,) = check(offering(rule, rules={"heavy": ["lr", "speed"]}), rule=rule)
    assert (row.subject, row.verdict, row.options["varied"]) == ("heavy", "pass", ["lr", "speed"])
    assert command(f"vectors --rule {rule} --dtype float32 --out {out}") == 0
    case = json.loads(out.read_text().splitlines()[1])
    assert {"option.speed", "state.speed", "low.state.speed"} <= set(case)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"options": {"lrate": 1}}, "unknown option 'lrate'"),
        ({"options": {"lr": -1}}, "lr must be at least 0"),
        ({"names": {"lr": "rate"}}, "names= and library= do not apply"),
    ],
)
def test_wrong_arguments(arguments, words):
    with pytest.raises(truestep.UsageError, match=words):
        check(truestep.Program(compiled()), **arguments)


def test_dialects_running_numbers_refusals_and_unknown_rules():
    free = ["lr", "warmup_steps", "r"]
    rules = {"sgd@keras": ALL, "schedule_free_sgd": free, "sophia": ["lr"]}
    sophia, sgd, schedule_free = check(offering(format="bfloat16", rules=rules), "bfloat16")
    assert (sophia.verdict, sgd.verdict, schedule_free.verdict) == ("skip", "pass", "pass")
    assert "rule='file.py:name'" in sophia.reason
    assert sgd.dialect == "keras"
    assert sgd.options["refused"] == {"maximize": [True]}
    assert any("the program refused: too long" in each for each in sgd.notes)
    assert schedule_free.options["varied"] == free
    assert schedule_free.options["not_varied"]["momentum"]["value"] == 0.9


def test_ops_with_indices_lists_and_unread_attributes():
    ops = {"embedding": ["padding_idx"], "cat": ["dim"], "mse": []}
    rows = check(offering(format="float16", ops=ops, vjps=["embedding"]), "float16")
    assert [each.verdict for each in rows] == ["pass", "pass", "pass", "skip", "pass", "skip"]
    assert rows[3].reason == "the program does not offer the VJP of concatenate"
    assert "not varied: reduction=mean" in rows[4].notes
