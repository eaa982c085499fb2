"""The command as a process of its own: targets that die or hang, signals, and closed pipes."""

import json
import os
import select
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import truestep
from truestep.suite import check as suite

pytestmark = pytest.mark.skipif(os.name != "posix", reason="it uses signals and FIFOs")

LONG = 120  # only what is meant to hang gets a short limit, so a busy machine changes no result
CASE = Path(__file__).parent / "auditing" / "case_version1.safetensors"
TARGETS = """
import ctypes, os, subprocess, time
import numpy as np
import resource

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

def right(param, grad, state, *, lr):
    print("a step")
    return param - lr * grad, state

def wrong(param, grad, state, *, lr):
    return param + lr * grad, state

def exits(param, grad, state, *, lr):
    os._exit(0)

def by_format(param, grad, state, *, lr):
    if param.dtype == np.float64 and state["step"] == 1:
        os.abort()
    if param.dtype == np.float32 and not grad.flags.c_contiguous:
        ctypes.string_at(0)
    if param.dtype == np.float16:
        os._exit(0)
    return param - lr * grad, state

def hangs(param, grad, state, *, lr):
    while param.dtype == np.float32:
        pass
    return param - lr * grad, state

def wraps(param, grad, state, *, lr):
    if param.size == 70_001:
        os.abort()
    return param - lr * grad, state

def interrupts(param, grad, state, *, lr):
    raise KeyboardInterrupt

def loses_the_gpu(param, grad, state, *, lr):
    from truestep.adapters import devices

    def wait():
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    if param.dtype == np.float32:
        devices.wait_for_gpu = wait
    devices.wait_for_gpu()
    return param - lr * grad, state

def stays(param, grad, state, *, lr):
    with open("witness", "w") as witness:
        subprocess.Popen(["sleep", "600"], stdout=witness)
        print("up", file=witness, flush=True)
        ctypes.PyDLL(None).sleep(600)  # which keeps the GIL

def relu(x):
    if x.size > 100:
        os.abort()
    return np.maximum(x, 0)

def shy_relu(x):
    if x.shape == (2, 3, 4, 8):
        os.abort()
    return np.maximum(x, 0)

def attention(query, key, value):
    if key.shape[-2] > 100:  # which no probe has
        os.abort()
    scores = query.astype(float) @ key.astype(float).mT / query.shape[-1] ** 0.5
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True) @ value).astype(query.dtype)

def clip(grads, max_norm):
    os.abort()

def adam(param, grad, state, *, lr, betas, eps, weight_decay, amsgrad, maximize):
    os._exit(0)
"""
# A test run in the background inherits an ignored SIGINT.
COMMAND = (
    "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); {}\n"
    "from truestep.cli.main import main; main()"
)
QUICK = "--rule sgd --budget 0"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(TARGETS)
    Path("dies.py").write_text("import os; os._exit(0)")
    Path("sleeps.py").write_text("import time; time.sleep(600)")


def words(line, before=""):
    return [sys.executable, "-c", COMMAND.format(before), *shlex.split(line)]


def run(line, before=""):
    return subprocess.run(words(line, before), capture_output=True, text=True, timeout=LONG)


def rows(line, before=""):
    """Of a check that fails."""
    done = run(f"check {line} --json r.json", before)
    assert (done.returncode, done.stderr) == (1, "")
    return json.loads(Path("r.json").read_text())["results"]


def status_of(counterexample):
    return subprocess.run([sys.executable, "-c", counterexample["reproduction"]]).returncode


def test_each_death_fails_its_row_with_its_case_and_the_run_goes_on():
    *failed, last = rows(f"mine.py:by_format {QUICK}")
    assert [each["verdict"] for each in (*failed, last)] == ["fail", "fail", "fail", "pass"]
    aborts, segfaults, exits = found = [each["counterexample"] for each in failed]
    assert all(x["kind"] == "crash" and x["shapes"] and "lr" in x["options"][0] for x in found)
    assert (aborts["step"], exits["step"]) == (2, 1)
    assert any(each.endswith(" gradient") for each in segfaults["conditions"])
    assert exits["problem"] == "the target exited with status 0"
    assert list(map(status_of, (aborts, segfaults))) == [-signal.SIGABRT, -signal.SIGSEGV]


def test_a_hang_fails_its_row_and_a_slow_judge_does_not():
    slow_judge = (
        "import time; from truestep.suite import hazards; "
        "hazards.Hazards.find = lambda self: time.sleep(2) or set()"
    )
    hung, other = rows(f"mine.py:hangs {QUICK} --dtype fp32,fp16 --timeout 1.5", slow_judge)
    found = hung["counterexample"]
    assert (found["kind"], found["step"], other["verdict"]) == ("timeout", 1, "pass")
    assert found["problem"] == "the target did not return within the timeout of 1.5 s"


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("line", "size"),
    [("relu --op relu", 101), ("clip --rule clip_grad_norm", 1), ("attention --op attention", 1)],
)
def test_the_reproduction_of_other_kinds_of_row_dies_too(line, size):
    (row,) = rows(f"mine.py:{line} --dtype float32 --budget 0")
    assert row["counterexample"]["elements"] >= size
    assert status_of(row["counterexample"]) == -signal.SIGABRT


def test_a_crash_on_the_huge_tensor_fails_its_row():
    small = "from truestep.adapters.inputs import edge_cases; edge_cases.HUGE = 70_001"
    (row,) = rows(f"mine.py:wraps {QUICK} --dtype float32 --huge", small)
    assert (row["counterexample"]["kind"], row["counterexample"]["shapes"]) == ("crash", [[70_001]])


def test_a_lost_gpu_fails_one_row():
    lost, other = rows(f"mine.py:loses_the_gpu {QUICK} --dtype fp32,fp16")
    assert "left the GPU unusable, with RuntimeError: CUDA error: an illegal" in lost["reason"]
    assert (bool(lost["counterexample"]["reproduction"]), other["verdict"]) == (True, "pass")


def test_a_crash_is_shrunk_and_can_be_expected_among_several_jobs():
    line = "check mine.py:interrupts --rule sgd --dtype fp32,fp16 --jobs 2 --expected known.toml"
    done = run(f"{line} --update-expected --json r.json")
    assert (done.returncode, done.stderr) == (0, "")
    assert Path("known.toml").read_text().count('outcome = "crash"') == 2
    results = json.loads(Path("r.json").read_text())["results"]
    assert [each["counterexample"]["elements"] for each in results] == [1, 1]


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("check dies.py:f --rule sgd", "dies.py:f exited with status 0 while it was imported"),
        ("check sleeps.py:f --op relu --timeout 0.05", "of 0.5 s while it was imported; --timeout"),
        ("check mine.py:exits", "exited with status 0 while it was identified"),
        ("identify mine.py:exits", "exited with status 0 while it was identified"),
        ("check mine.py:shy_relu --op relu --dtype fp32 --budget 0", "while it was probed"),
        (f"check mine.py:adam --case '{CASE}'", "given the step"),
    ],
)
def test_a_death_that_belongs_to_no_row_is_one_line_and_status_2(line, message):
    done = run(line)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert message in done.stderr


def test_a_timeout_in_a_script_with_no_main_guard():
    Path("script.py").write_text(
        "import truestep\n"
        "report = truestep.check('mine.py:exits', rule='sgd', dtype='fp32', budget=0, timeout=99)\n"
        "print(report.results[0].counterexample.kind)"
    )
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("crash\n", "")


def test_a_timeout_needs_text():
    with pytest.raises(truestep.UsageError, match="as text"):
        truestep.check(lambda x: x, op="relu", timeout=5)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, -15), (signal.SIGKILL, -9)]
)
@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a target may hold the GIL for ever")
def test_no_worker_outlives_the_command(number, status):
    """The FIFO ends once both workers, and the processes that they started, are gone."""
    os.mkfifo("witness")
    line = "check mine.py:stays --rule sgd --jobs 2"
    with (
        open(os.open("witness", os.O_RDONLY | os.O_NONBLOCK), "rb", 0) as witness,
        subprocess.Popen(words(line), stderr=subprocess.PIPE) as command,
    ):

        def read():
            assert select.select([witness], [], [], LONG)[0]
            return witness.read(3)

        try:
            assert [read(), read()] == [b"up\n"] * 2
        finally:
            command.send_signal(number)
        assert read() == b""
        assert (command.wait(), command.stderr.read()) == (status, b"")


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("line", "status", "key", "value"),
    [
        (f"check mine.py:right {QUICK} --dtype float32", 0, "verdict", "pass"),
        (f"check mine.py:wrong {QUICK} --dtype float32", 1, "verdict", "fail"),
        ("identify mine.py:right", 0, "rule", "sgd"),
    ],
)
def test_a_closed_pipe_costs_neither_the_file_nor_the_status(line, status, key, value):
    reader, writer = os.pipe()
    os.close(reader)
    page = "--html r.html" * line.startswith("check")
    with open(writer, "wb") as closed:
        done = subprocess.run(words(f"{line} --json r.json {page}"), stdout=closed, stderr=closed)
    assert (done.returncode, json.loads(Path("r.json").read_text())[key]) == (status, value)
    assert not page or f"<h2>{value.capitalize()}</h2>" in Path("r.html").read_text("utf-8")


@pytest.mark.parametrize("error", [EOFError("Ran out of input"), KeyError("lost")])
def test_an_internal_error_is_neither_silent_nor_a_verdict(cli, monkeypatch, error):
    def broken(*arguments, **keywords):
        raise error

    monkeypatch.setattr(suite, "check", broken)
    status, _, said = cli("check")
    assert status == 2
    assert "Traceback" in said
    assert said.endswith(f"truestep: internal error: {type(error).__name__}: {error}\n")
