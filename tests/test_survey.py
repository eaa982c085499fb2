"""A slice of the table in docs/findings.md still holds, and its script reads all of it."""

import runpy
from importlib.metadata import version
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SURVEY = runpy.run_path(str(ROOT / "benchmarks" / "survey.py"))
ROWS = list(SURVEY["rows"]())


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("LlamaRMSNorm", "float64"),
        ("GemmaRMSNorm", "bfloat16"),
        ("FastGELUActivation", "float64"),
        ("Conv1D", "float32"),
        ("AdamW8bit", "float32"),
        ("optimi:SGD", "bfloat16"),
        ("ScheduleFreeAdamW", "float32"),
    ],
)
def test_a_published_verdict_holds(name, dtype, monkeypatch, tmp_path):
    monkeypatch.setenv("HYPOTHESIS_STORAGE_DIRECTORY", str(tmp_path))
    (row,) = (each for each in ROWS if each.target.endswith(name))
    assert row.version == version(row.library)
    got = SURVEY["verdicts"](row, "--dtype", dtype, "--budget", "0")
    assert got == {each: row.verdicts[each] for each in (dtype, *got)}  # a row may name more


def test_each_failure_links_to_its_reason():
    assert [each for each in ROWS if not each.is_explained] == []


def test_each_command_is_read_and_would_be_written_back_as_it_is():
    lines = SURVEY["PAGE"].read_text("utf-8").splitlines()
    assert list(map(str, ROWS)) == [x for x in lines if x.startswith("|") and "` | `--" in x]
