"""A file of expected failures gates a check."""

import json
import os
import tomllib
from pathlib import Path

import pytest

import truestep
from truestep.judge.results import Counterexample, Result
from truestep.suite import plan

VERSION_1 = Path(__file__).with_name("version1.toml").read_text("utf-8")
FILE = Path("known.toml")
CHECK = "check mine.py:step --rule sgd --budget 0 --without layouts,late-states,rate-changes"
GATED = f"{CHECK} --expected {FILE}"
STEP = """
def step(param, grad, state, *, lr):
    if param.dtype.name == "bfloat16":
        raise NotImplementedError("[/bold] \\x1b[2J")
    if param.dtype.name == "float16":
        {}
    return param - lr * grad, state
"""
HEAD = 'version = 1\ntarget = "step"\n[rows]\n'
FIELDS = '{outcome = "skip", reason = "why"}'


@pytest.fixture(autouse=True)
def files(cli):
    in_float16("lr *= 2")
    FILE.write_text(VERSION_1, "utf-8")


def in_float16(line):
    Path("mine.py").write_text(STEP.format(line))


def rows():
    return tomllib.loads(FILE.read_text("utf-8"))["rows"]


@pytest.fixture
def outcomes(monkeypatch):
    """Rows are planned for real, and then given these outcomes, which costs no time."""
    chosen = {}

    def run(row, deadline):
        outcome = chosen.get(row.title, "pass")
        is_failure = outcome not in ("pass", "skip", "undecided")
        found = Counterexample(problem="bad", kind=outcome, shapes=[], elements=0)
        return Result(
            subject=row.subject,
            variant=row.variant,
            dtype=row.format.name,
            verdict="fail" if is_failure else outcome,
            counterexample=found if is_failure else None,
        )

    monkeypatch.setattr(plan.PlannedRow, "run", run)
    return chosen


def test_an_expected_failure_is_still_a_failure_and_stops_nothing(cli):
    status, out, _ = cli(f"{GATED} --dtype fp32,fp16,bf16 --json out.json")
    assert status == 0
    assert [line.split()[2] for line in out.splitlines()[2:5]] == ["pass", "fail*", "skip*"]
    assert "fail: the rate is doubled" in out
    assert "but not run\n  sgd float8_e5m2" in out
    assert out.endswith("1 pass, 1 fail, 1 skip; all as expected\n")
    report = json.loads(Path("out.json").read_text())
    assert report["verdict"] == "fail"
    assert [(each["verdict"], each["expected"]) for each in report["results"]] == [
        ("pass", None),
        ("fail", "the rate is doubled"),
        ("skip", "not written yet"),
    ]
    assert (report["expectations"]["surprises"], len(report["expectations"]["not_run"])) == ([], 5)


@pytest.mark.parametrize(
    ("line", "outcome"),
    [
        ("pass", "pass"),
        ("raise KeyError", "exception"),
        ("param = param.astype(float)", "wrong form"),
        ("raise NotImplementedError", "skip"),
    ],
)
def test_a_listed_row_with_another_outcome_is_status_1(cli, line, outcome):
    in_float16(line)
    status, out, _ = cli(f"{GATED} --dtype float16")
    assert status == 1
    assert f"sgd float16: expected wrong value, got {outcome}\n" in out
    assert "*" not in out.splitlines()[2]


@pytest.mark.parametrize("outcome", ["wrong value", "skip", "undecided"])
def test_a_row_that_is_not_listed_must_pass(cli, outcomes, outcome):
    outcomes["sgd float32"] = outcome
    status, out, _ = cli(f"{GATED} --dtype float64,float32")
    assert status == 1
    assert f"sgd float32: expected pass, got {outcome}\n" in out
    assert ("FAIL sgd float32" in out) == (outcome == "wrong value")


def test_a_run_that_decides_nothing_is_no_success(cli):
    assert cli(f"{GATED} --dtype bfloat16")[0] == 2
    with pytest.raises(AssertionError, match="skip, as expected"):
        truestep.check("mine.py:step", rule="sgd", dtype="bf16", expected=FILE).assert_passed()


def test_in_python_the_same_file_serves_the_function_itself(outcomes):
    def step(param, grad, state, *, lr):
        raise NotImplementedError

    outcomes["sgd float16"] = "wrong value"
    report = truestep.check(step, rule="sgd", dtype="float16", expected=FILE)
    assert (report.verdict, report.results[0].expected) == ("fail", "the rate is doubled")
    report.assert_passed()
    outcomes["sgd float32"] = "exception"
    with pytest.raises(AssertionError, match="got exception") as raised:
        truestep.check(step, rule="sgd", dtype=["fp32", "fp16"], expected=FILE).assert_passed()
    assert "sgd float32: fail: bad" in str(raised.value)
    assert "float16" not in str(raised.value)


def test_a_new_file_gates_the_next_run_and_its_text_stays_text(cli):
    FILE.unlink()
    assert cli(f"{GATED} --dtype fp16,bf16 --update-expected")[0] == 0
    assert [each["outcome"] for each in rows().values()] == ["wrong value", "skip"]
    assert "outside its bound" in rows()["sgd float16"]["reason"]
    FILE.write_text(FILE.read_text("utf-8").replace("outside", r"[red]\u001b[2J\n"), "utf-8")
    status, out, _ = cli(f"{GATED} --dtype fp16,bf16")
    assert status == 0
    assert "[red]\\x1b[2J its bound" in out and "[/bold] \\x1b[2J" in out and "\x1b" not in out


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_an_update_changes_only_what_ran_and_keeps_the_users_words(cli, outcomes, newline):
    FILE.write_text(VERSION_1, "utf-8", newline=newline)
    outcomes |= {"sgd float32": "undecided", "sgd bfloat16": "exception"}
    status, out, _ = cli(f"{GATED} --update-expected")
    assert status == 0 and "sgd float16: expected wrong value, got pass" in out
    kept = [x for x in VERSION_1.replace('"skip"', '"exception"').split("\n") if "doubled" not in x]
    kept.insert(-1, '"sgd float32" = {outcome = "undecided", reason = "no reason was given"}')
    assert FILE.read_bytes().decode() == newline.join(kept)
    before = FILE.stat().st_ino
    assert cli(f"{GATED} --update-expected")[0] == cli(GATED)[0] == 0
    assert FILE.stat().st_ino == before


@pytest.mark.parametrize(
    "rest",
    [
        '[rows."sgd fp16"]\noutcome = "skip"\nreason = """why"""\n',
        '[rows]\n"sgd fp16".outcome = "skip"\n"sgd fp16".reason = "why"',
        f'rows."sgd fp16" = {FIELDS}',
        f'rows = {{"sgd  half" = {FIELDS}}}',
    ],
)
@pytest.mark.parametrize("outcome", ["pass", "exception"])
def test_other_ways_to_write_a_row_are_updated_too(cli, outcomes, rest, outcome):
    FILE.write_text(HEAD.replace("[rows]\n", rest), "utf-16")
    outcomes |= {"sgd float16": outcome, "sgd float32": "skip"}
    assert cli(f"{GATED} --update-expected")[0] == cli(GATED)[0] == 0
    reasons = {each["reason"] for each in rows().values()}
    assert reasons == {"no reason was given", *["why"] * (outcome != "pass")}


def test_an_edit_during_the_run_is_kept(outcomes):
    def edit(*progress):
        FILE.write_text(VERSION_1.replace("not written", "not typed"), "utf-8")

    arguments = {"expected": FILE, "update_expected": True, "progress": edit}
    truestep.check("mine.py:step", rule="sgd", dtype="float16", **arguments)
    assert "sgd float16" not in rows() and rows()["sgd bfloat16"]["reason"] == "not typed yet"


def test_a_full_disk_leaves_the_old_file(cli, outcomes, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    status, _, error = cli(f"{GATED} --update-expected")
    assert (status, FILE.read_text("utf-8")) == (2, VERSION_1)
    assert "No space left" in error


@pytest.mark.parametrize(
    ("row", "flags", "message"),
    [
        ("sgd fused float32", "--rule sgd --set foreach=true", None),
        ("adam@keras loop float32", "--rule sgd", None),
        ("attention vjp bf16", "--rule sgd", None),
        ("relu vjp float32", "--op relu --without vjp", None),
        ("sgd fuzed float32", "--rule sgd --set foreach=true", "has sgd foreach float32, sgd fu"),
        ("adam float32", "--rule sgd", "torch has no row adam float32, but it has"),
        ("adam@kears loop float32", "--rule sgd", "no row adam@kears loop float32"),
        ("rulu vjp float32", "--rule sgd", "did you mean 'relu'"),
    ],
)
def test_a_row_that_did_not_run_is_told_from_one_that_cannot(cli, outcomes, row, flags, message):
    FILE.write_text(f'{HEAD.replace("step", "torch")}"{row}" = {FIELDS}')
    status, out, error = cli(f"check torch {flags} --jobs 1 --expected {FILE}")
    if message:
        assert (status, out) == (2, "") and "known.toml, line 4: " in error and message in error
    else:
        assert status == 0 and "but not run" in out


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        ("", 1, "this is no file of expected failures"),
        ('[project]\nname = "x"', 1, "this is no file of expected failures"),
        ("version = 1\nepochs = 3", 2, "no 'epochs'"),
        ('{"schema": 1}', 1, "not valid TOML"),
        ("# new\nversion = 2\nfuture = 1", 2, "needs a newer truestep"),
        ("version = true", 1, "must be 1"),
        ("version = 1", 1, "the target is missing"),
        ('version = 1\ntarget = "mine.py:other"', 2, "for the target mine.py:other, not mine"),
        (HEAD.replace("[rows]", "[[rows]]"), 3, "must be a table"),
        (VERSION_1[:-9], 13, "not valid TOML"),
        (f"{HEAD}<<<<<<< HEAD\n", 4, "not valid TOML"),
        (f"{HEAD}# Zoë".encode("cp1252"), 4, "not UTF-8"),
        (f'{HEAD}"sgd fp16" = {FIELDS}\n"sgd fp16" = {FIELDS}\n', 5, "not valid TOML"),
        (f'{HEAD}"sgd fp16" = {FIELDS}\n"sgd float16" = {FIELDS}', 5, "listed twice"),
        (f"{HEAD}sgd = {FIELDS}", 4, "is no row"),
        (f'{HEAD}"mine.py:step float16" = {FIELDS}', 4, "is no row"),
        (f'{HEAD}"sgd flaot16" = {FIELDS}', 4, "did you mean 'float16'"),
        (f'{HEAD}"sgd fused float16" = {FIELDS}', 4, "but it has sgd float16"),
        (f'{HEAD}"relu vjp float16" = {FIELDS}', 4, "nor any other of relu"),
        (f'{HEAD}"sgd fp16" = "why"', 4, "must be written as"),
        (f'{HEAD}"sgd fp16" = {{outcome = "skip"}}', 4, "the reason is missing"),
        (f'{HEAD}"sgd fp16" = {FIELDS.replace("why", " ")}', 4, "the reason must be some text"),
        (f'{HEAD}"sgd fp16" = {FIELDS.replace("reason", "reson")}', 4, "did you mean 'reason'"),
        (f'{HEAD}"sgd fp16" = {FIELDS.replace("skip", "fail")}', 4, "choose from wrong value"),
    ],
    ids=lambda each: str(each)[-24:],
)
def test_a_bad_file_is_refused_before_the_run_and_kept(cli, monkeypatch, text, line, message):
    monkeypatch.delattr(plan.PlannedRow, "run")
    FILE.write_bytes(content := text if isinstance(text, bytes) else text.encode())
    for flag in ("", "--update-expected"):
        status, out, error = cli(f"{GATED} {flag}")
        assert (status, out, error.count("\n"), FILE.read_bytes()) == (2, "", 1, content)
        assert "known.toml" in error and f"line {line}" in error and message in error


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--update-expected", "give --expected FILE"),
        ("--expected absent.toml", "does not exist; add --update-expected"),
        ("--expected absent/known.toml --update-expected", "the folder absent does not exist"),
        ("--expected .", "is not a file"),
        (f"--expected {FILE} --json {FILE}", "needs that file itself"),
        ("--expected new --update-expected --json ./new", "needs that file itself"),
    ],
)
def test_a_wrong_call_gets_one_line(cli, flags, message):
    status, out, error = cli(f"{CHECK} {flags}")
    assert (status, out, error.count("\n")) == (2, "", 1) and message in error


@pytest.mark.parametrize(
    "flags",
    ["torch --rule linear_lr+cosine_annealing_lr", "torch --rule constant_lr*exponential_decay"],
)
def test_a_sequence_of_schedules_can_be_listed(cli, outcomes, flags):
    pytest.importorskip("torch")
    outcomes[title := f"{flags.split()[-1]} float64"] = "wrong value"
    FILE.unlink()
    assert cli(f"check {flags} --expected {FILE} --update-expected")[0] == 0
    assert list(rows()) == [title] and cli(f"check {flags} --expected {FILE}")[0] == 0
