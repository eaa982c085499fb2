"""`truestep compare`, as its users call it."""

import json
import shlex
import sys

import pytest


@pytest.fixture
def command(cli, tmp_path):
    rows = "".join(f"{at},{at * at % 7},{at / 4 + 0.1}\n" for at in range(40))
    (tmp_path / "data.csv").write_text(f"a,b,[bold]y\n{rows}")
    return lambda *arguments: cli(shlex.join(["compare", *arguments]))


@pytest.mark.parametrize(
    ("options", "count"),
    [
        (("--formats", "bfloat16,bfloat16+kahan", "--set", "batch_size=32"), 2),
        pytest.param(("--set", "batch_size=512"), 11, marks=pytest.mark.full),
    ],
)
def test_the_digits_show_what_bfloat16_loses_and_kahan_recovers(command, tmp_path, options, count):
    short = "--steps", "10", "--hidden", "none", *options
    status, out, _ = command(*short, "--json", "out.json", "--html", "out.html")
    assert status == 0
    assert "10 steps" in out
    assert "bfloat16+kahan" in (tmp_path / "out.html").read_text()
    recipes = {x["name"]: x for x in json.loads((tmp_path / "out.json").read_text())["recipes"]}
    assert len(recipes) == count
    pure, kahan = (recipes[name]["error"]["lost"] for name in ("bfloat16", "bfloat16+kahan"))
    assert pure["lost"] > 0.5
    assert pure["recovered"] < 0.01 < 0.95 < kahan["recovered"]


def test_every_default_recipe_runs(command, tmp_path):
    short = "--steps", "1", "--hidden", "none", "--set", "batch_size=4", "--json", "out.json"
    assert command("data.csv", "--label", "[bold]y", *short)[0] == 0
    recipes = json.loads((tmp_path / "out.json").read_text())["recipes"]
    assert [(len(each["losses"]), each["failure"]) for each in recipes] == [(1, None)] * 11


def test_a_regression_from_a_file_replaces_earlier_reports(command, tmp_path):
    options = "--hidden", "2", "--steps", "2", "--formats", "bf16,e5m2", "--tolerance", "0.5"
    (tmp_path / "old.html").write_text("<!DOCTYPE html>")
    (tmp_path / "old.json").write_text("{}")
    reports = "--html", "old.html", "--json", "old.json"
    status, out, _ = command("data.csv", "--label", "[bold]y", *options, *reports)
    assert all("float8_e5m2" in (tmp_path / each).read_text() for each in reports[1::2])
    assert status == 0
    assert "'[bold]y'" in out
    assert "float8_e5m2" in out


@pytest.mark.parametrize("flag", ["--html", "--json"])
def test_a_file_is_whole_before_the_report_is_printed(command, tmp_path, monkeypatch, flag):
    """The reader of a pipe may close it after any line."""
    write, sizes = sys.stdout.write, []

    def watched(text):
        sizes.extend([(tmp_path / "out").stat().st_size] if "verdict" in text else [])
        return write(text)

    monkeypatch.setattr(sys.stdout, "write", watched)
    options = "--hidden", "2", "--steps", "2", "--formats", "float32"
    assert command("data.csv", "--label", "a", *options, flag, "out")[0] == 0
    assert set(sizes) == {(tmp_path / "out").stat().st_size}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["data.csv"], "--label COLUMN"),
        (["--label", "y"], "need DATA"),
        (["--formats", "bf16+kahn"], "did you mean 'kahan'"),
        (["--tolerance", "-1"], "above 0"),
        (["--steps", "0"], "steps must be"),
        (["--html", "missing/out.html"], "cannot write"),
        (["--html", "out", "--json", "out"], "cannot write"),
        (["data.csv", "--label", "a", "--json", "data.csv"], "cannot write"),
        (["--json", "data.csv"], "is there already, and is not JSON"),
        (["--html", "data.csv"], "is there already, and is not HTML"),
    ],
)
def test_a_wrong_call_gets_one_line(command, arguments, message):
    status, out, error = command(*arguments)
    assert (status, out) == (2, "")
    assert message in error
    assert len(error.splitlines()) == 1
