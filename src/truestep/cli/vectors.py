"""`truestep vectors`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, TextIO

from truestep.cli.check import Several, _option, _pairs, _split, _value
from truestep.conformance.vectors.lines import vector_lines
from truestep.core.errors import UsageError
from truestep.core.formats import HARDWARE_FORMATS, get_format
from truestep.core.op_table import get_op
from truestep.reports.json_file import require_writable
from truestep.reports.terminal import printable, progress_bar
from truestep.spec.optim import get_rule


def vectors(
    out: Annotated[Path, _option("--out", "FILE", "The JSON Lines file to write.")],
    rule: Annotated[Several, _option("--rule", "R", "A rule, such as adamw or adam@keras.")] = None,
    op: Annotated[Several, _option("--op", "O", "An op, which comes with its VJP.")] = None,
    dtype: Annotated[
        Several, _option("--dtype", "D", "Default: float64, float32, float16 and bfloat16.")
    ] = None,
    settings: Annotated[
        Several, _option("--set", "KEY=VALUE", "Hold an option fixed, as in amsgrad=false.")
    ] = None,
    profile: Annotated[
        str | None, _option("--profile", "P", "default, strict, loose, or KEY=VALUE settings.")
    ] = None,
    seed: Annotated[int, _option("--seed", "N", "One seed gives one file. Default: 0.")] = 0,
) -> None:
    """Write cases with their allowed intervals, for use with no Python."""
    rules = list(dict.fromkeys(map(get_rule, dict.fromkeys(_split(rule)))))
    ops = list(dict.fromkeys(map(get_op, _split(op))))
    formats = list(dict.fromkeys(map(get_format, _split(dtype))) or HARDWARE_FORMATS)
    options = {key: _value(text) for key, text in _pairs(settings, "--set").items()}
    # Hypothesis would leave a cache folder in the user's working directory.
    with _replacing(out) as file, TemporaryDirectory() as scratch, progress_bar() as progress:
        os.environ.setdefault("HYPOTHESIS_STORAGE_DIRECTORY", scratch)
        lines = vector_lines(rules, ops, formats, options, profile, seed, progress)
        file.writelines(f"{each}\n" for each in lines)
    print(printable(f"{out}: {len(lines) - 1:,} cases, {sum(len(x) + 1 for x in lines):,} bytes"))


@contextmanager
def _replacing(path: Path) -> Iterator[TextIO]:
    """A new file that takes the place of `path` only once it is whole."""
    try:
        require_writable(path)
        if path.exists() and not path.is_file():
            raise UsageError(f"cannot write {path}: it is not a regular file")
        real = Path(os.path.realpath(path))  # a link keeps pointing at it
        with TemporaryDirectory(prefix=".truestep-", dir=real.parent) as folder:
            with (draft := Path(folder, "draft")).open("w", encoding="ascii", newline="") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(real)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
