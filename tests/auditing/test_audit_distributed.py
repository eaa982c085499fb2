"""Each rank audits what it holds, and the reports merge."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from truestep import AuditReport, Result, UsageError
from truestep.auditing.replicas import Copy, compared


@pytest.mark.skipif(sys.platform == "win32", reason="it forks")
def test_two_gloo_ranks(tmp_path):
    script = Path(__file__).with_name("audit_ranks.py")
    loopback = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    subprocess.run([sys.executable, script, tmp_path], env=loopback, check=True, timeout=400)
    first, second = (json.loads((tmp_path / f"{x}.json").read_text()) for x in "01")
    # Each element has three values, in two steps.
    for name, elements in (("ddp", [8, 8]), ("zero", [6, 2]), ("dtensor", [6, 4])):
        assert first[name]["verdict"] == "pass", first[name]["text"]
        assert [row["elements"] for row in first[name]["results"]] == [6 * x for x in elements]
        assert first[name]["text"] == second[name]["text"] and "all 2 ranks" in first[name]["text"]
    (bad,) = first["faulty"]["failures"]
    assert (bad["step"], bad["tensor"], bad["index"], bad["rank"]) == (2, "bias", [1], 1)
    assert Path(bad["case"]).name == "truestep-case-step2-rank1.safetensors"
    assert first["faulty"]["verdict"] == "fail" and "only rank 0 of 2" in first["faulty"]["own"]
    for name in ("bucket views", "by hand", "meant to differ", "fsdp", "replicated dtensor"):
        assert (first[name]["verdict"], first[name]["notes"]) == ("pass", []), first[name]["text"]
    for name, tensor in (
        ("unsynchronised", "0.weight"),
        ("never broadcast", "0.weight"),
        ("drifting dtensor", "param 0"),
    ):
        assert first[name]["verdict"] == second[name]["verdict"] == "fail"
        assert f"{tensor}: its replicas differ between rank 0 and rank 1" in first[name]["text"]
    assert first["unrelated"]["verdict"] == first["by hand, uncleared"]["verdict"] == "undecided"
    assert "may be a shard" in first["unrelated"]["skipped"][0]["reason"]
    for name in ("ddp uncleared", "fsdp uncleared"):
        found = [
            (x["rank"], x["step"], "not cleared" in x["problem"]) for x in first[name]["failures"]
        ]
        assert found == [(0, 2, True), (1, 2, True)], first[name]["text"]


def test_replicas_are_compared_within_their_own_groups():
    def held(*digests):
        pairs = zip("aabb", digests, strict=True)
        return [{"w": Copy((), digest, frozenset(tie))} for tie, digest in pairs]

    failures, (doubt,) = compared(held(b"1", b"1", b"2", b"2"), 5)
    assert not failures and "between ranks 0, 1 and ranks 2, 3" in doubt.reason
    (bad,), _ = compared(held(b"1", b"1", b"2", b"3"), 5)
    assert str(bad) == "step 5, w: its replicas differ between rank 2 and rank 3"


@pytest.mark.parametrize("ranks", [[], [0, 0]])
def test_a_rank_cannot_be_merged_twice(ranks):
    with pytest.raises(UsageError, match="one report from each"):
        AuditReport.merge(AuditReport(results=[], ranks=[x], world_size=2) for x in ranks)


def test_a_rank_that_saw_no_step_is_no_pass():
    passed = Result(subject="sgd", variant="rank 0", dtype="float32", verdict="pass")
    first = AuditReport(results=[passed], steps=1, audited_steps=1, ranks=[0], world_size=2)
    merged = AuditReport.merge([first, AuditReport(results=[], ranks=[1], world_size=2)])
    assert (first.verdict, merged.verdict) == ("pass", "undecided")
    assert merged.errors == ["it saw no step on rank 1"]
