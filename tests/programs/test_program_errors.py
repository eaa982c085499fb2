"""A program that misbehaves gets one line, no verdict, and is not left running."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time

import pytest
from program_support import command

import truestep
from truestep.suite.programs.connection import Process
from truestep.suite.programs.protocol import Breach

HELLO = {"id": 1, "protocol": 1, "formats": ["float32"], "rules": {"sgd": ["lr"]}}
# Only a program that is meant to hang gets a short limit, so a busy machine changes no result.
SHORT, LONG = 0.3, 120


def says(reply):
    return f"read x; printf '%s\\n' {shlex.quote(json.dumps(reply))}; "


def hello(**changes):
    return says(HELLO | changes) + "read x"


def step(**reply):
    return says(HELLO) + says({"id": 2, **reply}) + "read x"


def error_of(script, timeout=LONG):
    with pytest.raises(truestep.TruestepError) as raised:
        truestep.check(truestep.Program(["sh", "-c", script], timeout), dtype="float32")
    message = str(raised.value)
    assert message.isprintable()
    assert len(message) < len(script) + 2000
    return message.removeprefix(shlex.join(["sh", "-c", script]))


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("exit 0", "exited with status 0 at the hello"),
        (says(HELLO) + "read x; kill -KILL $$", "died of signal 9"),
        (says(HELLO) + "exit 3", "status 3 at a step of sgd in float32 with shape (1,)"),
        (r"printf 'no\n\033[2Jgood\377' >&2; exit 1", "standard error ends: no \\x1b[2Jgood�"),
        ("exec >&-; sleep 600", "closed its output"),
        ("cat", "printed the request back"),
        ("yes", "printed 'y', which is not a JSON object"),
        ("cat /dev/zero", "flooded its output"),
        ("cat /dev/zero >&2", "flooded its standard error"),
        (r"printf '\377\376\0\n'; read x", "not a JSON object"),
        ("echo '[1]'; read x", "not a JSON object"),
        ("head -c 99999 /dev/zero | tr '\\0' [; echo; read x", "not a JSON object"),
        (r"""printf '{"id":1}\ndone\n'; read x""", "printed 'done' after its reply"),
        (says(HELLO) * 2 + "read x", "replied with the id 1, not 2"),
        (hello(protocol=2), "stated protocol 2, where truestep speaks 1"),
        (hello(rule={}), "did you mean 'rules'"),
        (hello(rules={}), "must offer a format, and a rule or an op"),
        (hello(rules=["sgd"]), '"rules" must be an object'),
        (hello(rules={"sgd": "lr"}), '"sgd" must be a list of names'),
        (hello(rules={"sgd": ["momentun"]}), "did you mean 'momentum'"),
        (hello(rules={"mine.py:rule": []}), "is not the name of a rule"),
        (hello(formats=["float33"]), "unknown format"),
        (hello(ops={"softmax": ["axis"]}), "unknown softmax attribute 'axis'"),
        (hello(vjps=["relu"]), 'relu is in "vjps" but not in "ops"'),
        (step(), 'left "param" out of its reply'),
        (step(refused=None), 'left "param" out of its reply'),
        (step(param=[1.0]), "is not a string of bit patterns"),
        (step(param="00000000 00000000"), "has 2 element(s), not 1"),
        (step(param="0"), "patterns of 8 hexadecimal digits"),
        (step(param="1.000000"), "patterns of 8 hexadecimal digits"),
        (step(param="3ff0000000000000"), "patterns of 8 hexadecimal digits"),
    ],
    ids=lambda each: each[-24:],
)
def test_each_breach_is_named(script, words):
    assert words in error_of(script)


def test_a_program_that_never_answers():
    assert "did not flush a reply within the timeout of 0.3 s" in error_of("sleep 600", SHORT)


def test_a_program_that_never_reads():
    process = Process(truestep.Program("sleep 600", SHORT))
    with pytest.raises(Breach, match="did not read its input"):
        process.exchange(b"x" * 2**22, 100)
    process.close()


def test_a_program_that_never_ends_its_line():
    script = "while printf x; do sleep 0.1; done"
    assert "within the timeout of 0.3 s" in error_of(script, SHORT)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--exec ./absent", "cannot run ./absent: No such file"),
        ("--exec /", "cannot run /: Permission denied"),
        ("--exec 'echo $HOME | true'", "printed '$HOME | true'"),
        ("--exec '\"a'", "cannot split the command"),
        ("--exec ' '", "names no program"),
        ("--exec cat --timeout 0", "the timeout must be"),
        ("--exec cat --timeout nan", "the timeout must be"),
        ("--exec 'sleep 600' --timeout 0.2", "timeout of 0.2 s"),
    ],
)
def test_the_command_gives_one_line_and_status_2(arguments, words, capsys):
    assert command(f"check {arguments}") == 2
    out, error = capsys.readouterr()
    assert (out, error.count("\n")) == ("", 1)
    assert words in error


@pytest.fixture
def witness(tmp_path):
    """A script that leaves a child behind, and a pipe that ends once both are gone."""
    os.mkfifo(path := tmp_path / "pipe")
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", 0) as pipe:
        yield f"exec 3>{path}; sleep 600 & echo up >&3; ", pipe


def wait_to_read(pipe, wanted, checker=None):
    deadline = time.monotonic() + LONG
    while pipe.read(3) != wanted:
        assert time.monotonic() < deadline
        assert checker is None or checker.poll() is None, checker.stderr.read()
        time.sleep(0.02)


@pytest.mark.parametrize("script", [says(HELLO) + "wait", "echo nonsense; wait"])
def test_no_process_outlives_the_check(script, witness):
    start, pipe = witness
    program = truestep.Program(["sh", "-c", start + script], LONG)
    try:
        kept = truestep.check(program, rule="adam").verdict
    except truestep.TruestepError as error:
        kept = error  # whose traceback holds the connection
    assert kept == "skip" or "nonsense" in str(kept)
    wait_to_read(pipe, b"up\n")
    wait_to_read(pipe, b"")


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, -15)])
def test_no_process_outlives_an_interrupted_check(number, status, witness):
    start, pipe = witness
    program = shlex.join(["sh", "-c", f"read x; {start}wait"])
    # A test run in the background inherits an ignored SIGINT.
    source = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
        "from truestep.cli.main import main; main()"
    )
    words = [sys.executable, "-c", source, "check", "--exec", program, "--timeout", "600"]
    with subprocess.Popen(words, stderr=subprocess.PIPE) as checker:
        try:
            wait_to_read(pipe, b"up\n", checker)
        finally:
            checker.send_signal(number)
        assert b"Traceback" not in checker.communicate()[1]
    assert checker.returncode == status
    wait_to_read(pipe, b"")
