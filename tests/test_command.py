"""`truestep check` as a user runs it."""

import io
import json

import pytest
from rich.console import Console

from truestep.core.op_table import OPS
from truestep.judge.results import Report, Result
from truestep.reports.check_terminal import show

TARGETS = """
def right(param, grad, state, *, lr):
    return param - lr * grad, state

def wrong(param, grad, state, *, lr):
    return param * float("nan"), state

def noisy(param, grad, state, *, lr):
    raise RuntimeError("[/bold] \\x1b[2J")

def single(param, grad, state, *, lr):
    return param - lr * grad

number = 3
"""


@pytest.fixture
def run(tmp_path, cli):
    (tmp_path / "mine.py").write_text(TARGETS)
    (tmp_path / "broken.py").write_text("import a_missing_module")
    (tmp_path / "exits.py").write_text("raise SystemExit(0)")
    return cli


def strict_json(path):
    return json.loads(path.read_text(), parse_constant=pytest.fail)


@pytest.mark.parametrize("target", ["mine.py:right", "mine:right"])
def test_a_pass(run, tmp_path, target):
    status, out, _ = run(f"check {target} --rule sgd --dtype fp32,bf16 --seed 7 --json out.json")
    assert status == 0
    assert "seed 7: 2 pass" in out
    assert "not varied: momentum=0.0" in out
    report = strict_json(tmp_path / "out.json")
    assert (report["schema"], report["seed"], report["verdict"]) == (1, 7, "pass")
    assert report["environment"]["device"] == "cpu"
    assert {"truestep", "numpy"} <= set(report["environment"]["versions"])
    rows = [(each["subject"], each["dtype"], each["verdict"]) for each in report["results"]]
    assert rows == [("sgd", "float32", "pass"), ("sgd", "bfloat16", "pass")]
    assert all(
        x["elements"] > x["undecided"] and 0 < x["worst_ratio"] <= 1 for x in report["results"]
    )


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--html mine.py", "is there already, and is not HTML"),
        ("--html r --json r", "the command needs that file itself"),
        ("--html r --expected r --update-expected", "the command needs that file itself"),
    ],
)
def test_the_page_overwrites_no_other_file(run, flags, cause):
    status, out, said = run(f"check mine.py:right --rule sgd {flags}")
    assert (status, out) == (2, "") and cause in said


def test_a_failure(run, tmp_path):
    status, out, _ = run("check mine.py:wrong --rule sgd --dtype float32 --json out.json")
    assert status == 1
    assert "FAIL sgd float32: param[0] is outside its bound" in out
    (row,) = strict_json(tmp_path / "out.json")["results"]
    found = row["counterexample"]
    assert row["worst_ratio"] > 1
    assert (found["elements"], found["got"], found["true"]) == (1, "nan", "0.0")
    printed = []
    exec(found["reproduction"], {"print": printed.append})
    assert str(printed) == "[nan]"


def test_two_jobs_give_the_results_of_one(run, tmp_path):
    line = "check mine.py:wrong --rule sgd --dtype fp32,bf16 --seed 2"
    assert run(f"{line} --json one.json") == run(f"{line} --json two.json --jobs 2")
    one, two = (strict_json(tmp_path / each)["results"] for each in ("one.json", "two.json"))
    assert one == two and two[-1]["counterexample"]


@pytest.mark.full
def test_several_processes_give_the_same_report(run, tmp_path):
    line = "check mine.py:right --rule sgd,adagrad --dtype fp32,bf16 --seed 2 --timeout 600"
    assert run(f"{line} --json one.json") == run(f"{line} --json two.json --jobs 2")
    assert strict_json(tmp_path / "one.json") == strict_json(tmp_path / "two.json")
    assert strict_json(tmp_path / "two.json")["results"][3]["counterexample"]


def test_a_targets_text_stays_text(run):
    status, out, _ = run("check mine.py:noisy --rule sgd --dtype float32")
    assert status == 1
    assert "[/bold] \\x1b[2J" in out
    assert "\x1b" not in out


def test_nothing_checked_is_status_2(run):
    status, out, _ = run("check --rule sgd --dtype binary128")
    assert status == 2
    assert "no array dtype stores binary128" in out


def test_a_setting_picks_the_rules_for_which_it_has_as_many_numbers(run, tmp_path):
    def picked(setting):
        run(f"check --set {setting} --dtype binary128 --json out.json")
        return {each["subject"] for each in strict_json(tmp_path / "out.json")["results"]}

    assert picked("betas=0.5,0.75,0.9") == {"ademamix"}
    assert picked("eps=0.125") & {"adam", "layer_norm", "adafactor"} == {"adam", "layer_norm"}


def test_a_setting_with_no_rule_picks_the_rules_that_have_it(run, tmp_path):
    run("check --set betas=0.5,0.75 --dtype binary128 --json out.json")  # each row is a skip
    picked = {each["subject"] for each in strict_json(tmp_path / "out.json")["results"]}
    assert {"adam", "adamw", "schedule_free_adamw"} <= picked
    assert not picked & {"sgd", "adagrad", "rmsprop", "lbfgs", "schedule_free_sgd", *OPS}


@pytest.mark.full
def test_the_rules_that_a_setting_picks_are_judged_with_it(run):
    status, out, _ = run("check --set betas=0.5,0.75 --dtype float32 --budget 0 --jobs 1")
    assert status == 0
    judged = {line.split()[0] for line in out.splitlines() if " pass " in line}
    assert judged == {
        "adam",
        "adamax",
        "adamw",
        "lamb",
        "lion",
        "nadam",
        "radam",
        "schedule_free_adamw",
    }
    assert "8 pass" in out


@pytest.mark.parametrize("count", [2, len(OPS)], ids=["short", "long"])
def test_a_report_fits_80_columns(count):
    names = sorted(OPS, key=len)[-count:]
    figures = {"elements": 12_345_678, "undecided": 123_456, "worst_ratio": 0.000123}
    rows = [
        Result(subject=name, variant=path, dtype=dtype, verdict=verdict, reason="why", **figures)
        for name in names
        for path, verdict in (("forward", "undecided"), ("vjp", "pass"))
        for dtype in ("float64", "float32", "float16", "bfloat16")
    ]
    console = Console(file=io.StringIO(), width=80)
    show(Report(results=rows, target="mine", seed=0), console)
    lines = console.file.getvalue().splitlines()
    assert max(map(len, lines)) <= 80
    assert not any("…" in line for line in lines)
    assert sum(line.startswith("bce_with_logits") for line in lines) == (8 if count == 2 else 2)


@pytest.mark.parametrize("count", [1, 40], ids=["short", "long"])
def test_a_table_shows_a_rules_name_as_plain_text(count):
    row = Result(subject="lion[beta][/x]\x1b", variant="", dtype="float32", verdict="pass")
    console = Console(file=io.StringIO(), width=80)
    show(Report(results=[row] * count, target="mine", seed=0), console)
    assert "lion[beta][/x]\\x1b " in console.file.getvalue()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--rule adamv", "unknown rule 'adamv'; did you mean 'adam"),
        ("--op rulu", "did you mean 'relu'"),
        ("--dtype float23", "did you mean 'float32'"),
        ("--rule adam --set weight_decy=1", "did you mean 'weight_decay'"),
        ("torch --set fussed=true", "did you mean 'fused'"),
        ("torch --set fused=true --set foreach=true", "not both true"),
        ("--set lr", "KEY=VALUE"),
        ("--set lr=-1", "lr must be at least 0"),
        ("--set lr=nan", "lr must be a finite number"),
        ("--set state_dtype=int", "unknown format 'int'"),
        ("--set nesterov=true --set momentum=0", "nesterov needs"),
        ("--op add --set lr=1", "unknown attribute 'lr'"),
        ("--op softmax --set dim=x", "dim must be an integer"),
        ("--op softmax --map dim=axis", "for your own target"),
        ("--op conv2d --rank 2", "conv2d has no case with rank 2"),
        ("--rank -1", "from 0 to 8"),
        ("--rule sgd --rank 2", "apply to ops"),
        ("jax --rule sgd", "ops only"),
        ("jax --op softplus --set beta=2", "jax's softplus has no beta"),
        ("mine.py:right --op add --library jacks", "did you mean 'jax'"),
        ("mine.py:right --op add --rule sgd", "either --rule"),
        ("--rule sgd --map rate=lr", "unknown sgd option or state 'rate'"),
        ("--without layout", "did you mean 'layouts'"),
        ("--profile strikt", "did you mean 'strict'"),
        ("--device cuda", "for cuda, check cupy"),
        ("cupy --device cuda-host", "check cuda-host"),
        ("torch --device cuda:1", "CUDA_VISIBLE_DEVICES"),
        ("torch --device cuda-host", "no torch tensors"),
        ("torch --device gpu", "unknown device"),
        ("jax --device cuda", "only on the cpu"),
        ("optax:adam --rule adam --device cuda", "only on the cpu"),
        ("--seed -1", "at least 0"),
        ("--seed x", "--seed"),
        ("--budget nan", "seconds"),
        ("--jobs 0", "at least 1"),
        ("--jobs 2 --budget 5", "no budget"),
        ("mine.py:single --rule sgd --jobs 2", "must return (new_param, new_state)"),
        ("--timeout 0", "seconds above 0"),
        ("--timeout nan", "seconds above 0"),
        ("--in-process --timeout 5", "no time limit"),
        ("--in-process --jobs 2", "one job"),
        ("--json missing/out.json", "does not exist"),
        ("--bogus", "--bogus"),
        ("tourch", "did you mean 'torch'"),
        ("mine.py --rule sgd", "file.py:name"),
        ("mine.py:wrong", "--rule"),
        ("mine.py:rihgt --rule sgd", "did you mean 'right'"),
        ("mine.py:number --rule sgd", "a class or a function"),
        ("mine.py:single --rule sgd", "must return (new_param, new_state)"),
        ("mine.py:right --op add", "needs the argument 'state'"),
        ("absent.py:step --rule sgd", "absent.py does not exist"),
        ("broken.py:step --rule sgd", "broken.py failed to import: ModuleNotFoundError"),
        ("exits.py:step --rule sgd", "failed to import: SystemExit"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(run, line, message):
    status, out, err = run(f"check {line}")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
