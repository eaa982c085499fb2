"""A seeded slice of `make power`, and the parts that its figures rest on."""

import json

import numpy as np
import pytest
import typer
from power import jobs, tables
from power.__main__ import main
from power.candidates import Candidate, mutants
from power.helpers import helpers
from power.judging import judge_mutant
from power.mutations import KINDS, mutations
from power.subjects import SUBJECTS
from typer.testing import CliRunner

from truestep.core.errors import UsageError
from truestep.core.formats import FLOAT32

SLICE = ("--seeds=1", "--only=^(mutant|rewriting)", "--subject=sgd", "--subject=softplus")


def power(*arguments):
    app = typer.Typer()
    app.command()(main)
    return CliRunner().invoke(app, [str(each) for each in arguments], catch_exceptions=False)


@pytest.mark.full
def test_a_slice_has_no_survivor_and_no_false_alarm(tmp_path):
    file = tmp_path / "power.json"
    first = power(*SLICE, "--json", file)
    records = list(jobs.load(file).values())
    assert first.exit_code == 0, first.stdout
    assert {each["kind"] for each in tables.differing(records)} == set(KINDS)
    assert len(tables.differing(records)) > 25
    assert {each["verdict"] for each in records if each["role"] == "rewriting"} == {"pass"}

    # A second run resumes, so it reports what the file holds.
    saved = json.loads(file.read_text())
    next(iter(saved["jobs"].values())).update(truth="equivalent", truestep=True)
    file.write_text(json.dumps(saved))
    second = power(*SLICE, "--json", file)
    assert (second.exit_code, second.stdout.count("FALSE ALARM")) == (1, 1)


def test_a_file_of_another_kind_is_left_alone(tmp_path):
    (file := tmp_path / "other.json").write_text("[1]")
    with pytest.raises(UsageError, match="holds no results"):
        power("--json", file)
    assert file.read_text() == "[1]"


@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", SUBJECTS)
def test_each_subject_has_mutants(name):
    with np.errstate(all="ignore"):
        assert SUBJECTS[name].probes and next(mutants(SUBJECTS[name], 0))


def test_samples_are_disjoint():
    first, second = ({each.name for each in mutants(SUBJECTS["adagrad"], x)} for x in (0, 1))
    assert first and second and not first & second


@pytest.mark.parametrize(
    ("subject", "title", "truth", "alarms"),
    [
        ("relu", "input <= 0 → input < 0", "equivalent", (False, True, False)),
        ("maximum", "u / 2 → u", "differs", (True, True, False)),
        ("sqrt", "2 → 2.002", "differs", (True, True, False)),
        ("log", "u / input → input / u", "differs", (True, True, True)),
        ("softmax", "values - self._shift → values", "differs", (True, False, False)),
    ],
)
def test_each_judge_on_a_known_mutant(subject, title, truth, alarms):
    every = (each for reading in SUBJECTS[subject].readings for each in mutations(reading))
    (mutation,) = (each for each in every if each.title == title)
    code = mutation.function.live.__code__
    with np.errstate(all="ignore"):
        record = judge_mutant(Candidate(subject, mutation.kind, title, mutation.patch()), FLOAT32)
    assert record["truth"] == truth
    assert (record["truestep"], record["assert_close"], record["gradcheck"]) == alarms
    assert mutation.function.live.__code__ is code


def test_a_narrowed_value_keeps_half_of_its_bits_and_all_of_its_range():
    values = np.float32([1 + 2**-11, 1 + 2**-13, 2.0**-120])
    assert helpers(FLOAT32)["narrowed"](values).tolist() == [1 + 2**-11, 1, 2.0**-120]
