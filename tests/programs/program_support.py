import functools
import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

import truestep
from truestep.cli.main import main

HERE = Path(__file__).parent
FAULTS = ("-DEPS_INSIDE_ROOT", "-DUNSHIFTED")
_BUILT = TemporaryDirectory()


@functools.cache
def compiled(*flags):
    """The path of examples/adamw.c, built with these flags."""
    if shutil.which("cc") is None:
        pytest.skip("there is no C compiler")
    path = Path(_BUILT.name, f"adamw {len(flags)}")  # the space must survive quoting
    strict = ["-std=c99", "-O1", "-Wall", "-Wextra", "-pedantic", "-Werror"]
    source = HERE.parent.parent / "examples" / "adamw.c"
    subprocess.run(["cc", *strict, *flags, "-o", path, source, "-lm"], check=True)
    return path


def offering(*own_rule, format="float32", **offer):
    """A program that answers from the spec."""
    hello = json.dumps({"protocol": 1, "formats": [format], **offer})
    words = [sys.executable, HERE / "protocol_reader.py", hello, *own_rule]
    return truestep.Program(words, timeout=300)


def command(line):
    """The exit status of `truestep LINE`."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as exit:
        patch.setattr(sys, "argv", ["truestep", *shlex.split(line)])
        patch.setenv("HYPOTHESIS_STORAGE_DIRECTORY", _BUILT.name)
        main()
    return exit.value.code or 0
