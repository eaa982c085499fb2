"""`check_gradients` and `check_model` under DDP and FSDP2, in one pair of processes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it forks")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder, script = (
        tmp_path_factory.mktemp("ranks"),
        Path(__file__).with_name("gradient_two_ranks.py"),
    )
    loopback = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    subprocess.run([sys.executable, script, folder], env=loopback, check=True, timeout=400)
    return [json.loads((folder / f"{x}.json").read_text()) for x in "01"]


def test_two_gloo_ranks(ranks):
    first, second = ranks
    expected = {
        "ddp": ("pass", "gradients rank 1 float32: pass"),
        "ddp_inside": ("pass", "0.module.0.weight"),
        "fsdp": ("pass", "0.weight"),
        "fsdp_clipped": ("pass", "is clipped"),
        "fsdp_bfloat16": ("pass", "rank 1 bfloat16"),
        "unsynced": ("fail", "that of rank 1 (rows 4:8) alone"),
        "unsynced_in_turns": ("fail", "that of rank 1 (rows 1:8:2) alone"),
        "mean_of_means": ("fail", "a mean of the means of 2 ranks"),
        "shard_norm": ("fail", "clipped by the norm of its own shard"),
        "divided_twice": ("fail", "divided by the world size of 2 twice"),
        "one_bad_shard": ("fail", "rank 0 float32: pass"),
        "own_batches": ("refused", "each must give that of all ranks"),
        "one_rank_raises": ("refused", "ZeroDivisionError"),
    }
    for name, (verdict, words) in expected.items():
        for each in (first[name], second[name]):
            assert each["verdict"] == verdict and words in each["text"], (name, each["text"])
            assert "does not run in float64" not in each["text"]
        assert verdict == "refused" or first[name] == second[name]
    assert [row["elements"] for row in first["fsdp"]["results"]] == [88, 65]
    found = [row["counterexample"] for row in first["shard_norm"]["results"]]
    assert [(round(float(x["true"]), 5), x["got"]) for x in found] == [(0.6, 1), (0.8, 1)]
    found = first["divided_twice"]["results"][0]["counterexample"]
    assert (found["true"], found["got"]) == ("1", 0.5)


@pytest.mark.parametrize("name", ["modules_ddp", "modules_fsdp"])
def test_each_rank_judges_the_modules_on_its_own_batch(ranks, name):
    right, wrong = (each[name] for each in ranks)
    assert right["verdict"] == "pass", right["text"]
    assert [(x["module"], x["phase"]) for x in wrong["failures"]] == [("1", "backward")]
