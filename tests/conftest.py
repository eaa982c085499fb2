import re
import shlex
import sys

import pytest

from truestep import UsageError
from truestep.cli.main import main
from truestep.impl.devices import get_device


def _device_or_skip(name):
    try:
        return get_device(name)
    except UsageError as error:
        pytest.skip(str(error))


@pytest.fixture(params=["cuda-host", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """The stand-in for a GPU, and then a real one."""
    return get_device("cuda-host") if request.param == "cuda-host" else _device_or_skip("cuda")


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu(request):
    return _device_or_skip(request.param)


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs `truestep LINE` in a temporary folder. It gives the exit status and both outputs.

    A target runs in this process unless the line asks for workers, each of which would load its
    library anew. test_workers.py runs the command as it is.
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("HYPOTHESIS_STORAGE_DIRECTORY", str(tmp_path / "hypothesis"))

    def run(line):
        if not re.search("--timeout|--jobs [^1]", line):
            line = re.sub(r"^(check|identify)(?!\S)", r"\1 --in-process", line)
        monkeypatch.setattr(sys, "argv", ["truestep", *shlex.split(line)])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code or 0, *capsys.readouterr()

    return run
