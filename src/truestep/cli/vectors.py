"""`truestep vectors`."""

from pathlib import Path
from typing import Annotated

from truestep.adapters.loading import find_rule
from truestep.cli.arguments import (
    ProfileText,
    Several,
    no_hypothesis_folder,
    option,
    read_settings,
    split,
)
from truestep.core.errors import UsageError
from truestep.core.files import require_replaceable, write_atomically
from truestep.core.formats import HARDWARE_FORMATS, get_format
from truestep.core.op_table import get_op
from truestep.reports.terminal import printable, progress_bar
from truestep.suite.vectors import vector_lines


def vectors(
    out: Annotated[Path, option("--out", "FILE", "The JSON Lines file to write.")],
    rule: Annotated[Several, option("--rule", "R", "A rule, such as adamw or adam@keras.")] = None,
    op: Annotated[Several, option("--op", "O", "An op, which comes with its VJP.")] = None,
    dtype: Annotated[
        Several, option("--dtype", "D", "Default: float64, float32, float16 and bfloat16.")
    ] = None,
    settings: Annotated[
        Several, option("--set", "KEY=VALUE", "Hold an option fixed, as in amsgrad=false.")
    ] = None,
    profile: ProfileText = None,
    seed: Annotated[int, option("--seed", "N", "One seed gives one file. Default: 0.")] = 0,
) -> None:
    """Write cases with their allowed intervals, for use with no Python."""
    rules = list(dict.fromkeys(map(find_rule, dict.fromkeys(split(rule)))))
    ops = list(dict.fromkeys(map(get_op, split(op))))
    formats = list(dict.fromkeys(map(get_format, split(dtype))) or HARDWARE_FORMATS)
    options = read_settings(settings)
    require_replaceable(out, "JSON")
    if out.exists() and not out.is_file():
        raise UsageError(f"cannot write {out}: it is not a regular file")
    with no_hypothesis_folder(), progress_bar() as progress:
        lines = vector_lines(rules, ops, formats, options, profile, seed, progress)
    data = "".join(f"{each}\n" for each in lines).encode("ascii")
    write_atomically(out, data)
    print(printable(f"{out}: {len(lines) - 1:,} cases, {len(data):,} bytes"))
