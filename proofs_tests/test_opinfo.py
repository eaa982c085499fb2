"""A slice of `python -m opinfo`."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")
pytest.importorskip("expecttest")

JUDGED = [
    "addmm",
    "atanh",
    "index_add",
    "nn.functional.pad.replicate",
    "renorm",
    "topk",
]


def test_a_slice_of_the_survey():
    """In a process of its own, since importing torch's table freezes the flags of its backends."""
    command = [sys.executable, "-m", "opinfo", "--samples", "1", *JUDGED, "lgamma", "bernoulli"]
    done = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert f"{len(JUDGED)} judged forward and backward in both dtypes" in done.stdout
    assert re.search(r"times as large: \d+ fail \(100.0%\)", done.stdout)
    assert "Findings: pad.replicate." in done.stdout
    assert "| random numbers | 1 | bernoulli |" in done.stdout
