"""`truestep check`."""

import os
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from truestep.adapters.inputs.cases import FEATURES
from truestep.adapters.loading import RULE_NAMES
from truestep.cli import arguments
from truestep.cli.arguments import Several, option, split
from truestep.core.errors import UsageError
from truestep.core.files import require_replaceable, write_json
from truestep.core.op_table import OPS
from truestep.judge.results import Report, is_decided
from truestep.reports.check_terminal import show
from truestep.reports.terminal import progress_bar
from truestep.suite import check as suite
from truestep.suite.catalog import LIBRARIES
from truestep.suite.workers import forking

_TARGETS = f"{', '.join(LIBRARIES)}, file.py:name, module:name or a saved case. Default: numpy."
_RULES = f"Any of {', '.join(RULE_NAMES)}, with or without @DIALECT; or file.py:name."


def check(
    target: Annotated[str | None, typer.Argument(metavar="[TARGET]", help=_TARGETS)] = None,
    rule: Annotated[Several, option("--rule", "R", _RULES)] = None,
    op: Annotated[
        Several, option("--op", "O", f"Any of {', '.join(OPS)}; or file.py:name.")
    ] = None,
    dtype: Annotated[
        Several, option("--dtype", "D", "Default: float64, float32, float16 and bfloat16.")
    ] = None,
    settings: arguments.Settings = None,
    names: arguments.Names = None,
    rank: Annotated[int | None, option("--rank", "N", "The one rank that an op takes.")] = None,
    library: Annotated[
        str | None, option("--library", "L", "torch, jax or numpy, if your op's is in doubt.")
    ] = None,
    without: Annotated[
        Several,
        option("--without", "KIND", f"Leave out {', '.join(FEATURES)}, vjp or INPUT-gradient."),
    ] = None,
    profile: arguments.ProfileText = None,
    device: Annotated[
        str | None, option("--device", "D", "cpu or cuda, for torch and your own code.")
    ] = None,
    budget: Annotated[
        float | None, option("--budget", "S", "Seconds until generation and shrinking stop.")
    ] = None,
    seed: Annotated[int, option("--seed", "N", "One seed gives one report. Default: 0.")] = 0,
    huge: Annotated[
        bool, typer.Option("--huge", help="Add a tensor of 2³¹ elements, which needs much memory.")
    ] = False,
    jobs: Annotated[
        int | None, option("--jobs", "N", "Processes. Default: all cores for a library.")
    ] = None,
    case: Annotated[
        str | None, option("--case", "FILE", "Have the target take the step that an audit saved.")
    ] = None,
    command: arguments.Command = None,
    timeout: arguments.Timeout = None,
    in_process: arguments.InProcess = False,
    expected: Annotated[
        Path | None, option("--expected", "FILE", "The rows that are known not to pass.")
    ] = None,
    update_expected: Annotated[
        bool, typer.Option("--update-expected", help="Write this run's outcomes into that file.")
    ] = False,
    json: arguments.JsonPath = None,
) -> None:
    """Judge optimizers and ops against the exact spec.

    The exit status is 0 if something passed and nothing failed, 1 on a failure, and 2 if nothing
    could be checked or the call is wrong. With --expected, 1 is for a row whose outcome is not the
    expected one.
    """
    chosen = arguments.chosen_target(target, command, timeout)
    limit = arguments.time_limit(command, timeout, in_process, huge)
    if in_process and (jobs or 1) > 1:
        raise UsageError("--in-process is one job; leave out one of it and --jobs")
    if json:
        require_replaceable(json, "JSON")
        if expected and os.path.realpath(json) == os.path.realpath(expected):
            raise UsageError(f"--json would overwrite {expected}, the file of expected failures")
    with arguments.no_hypothesis_folder(), forking(), progress_bar() as progress:
        report = suite.check(
            "numpy" if chosen is None else chosen,
            rule=split(rule),
            op=split(op),
            dtype=split(dtype),
            options=arguments.read_settings(settings),
            names=arguments.pairs(names, "--map"),
            rank=rank,
            library=library,
            without=split(without),
            profile=profile,
            device=device,
            budget=budget,
            seed=seed,
            huge=huge,
            jobs=1 if in_process and jobs is None else jobs,
            timeout=limit,
            case=case,
            expected=expected,
            update_expected=update_expected,
            progress=progress,
        )
    try:
        if json:
            write_json(report.as_dict(), json)
    finally:  # a full disk must not cost the report too
        show(report, Console())
    raise typer.Exit(_status(report))


def _status(report: Report) -> int:
    is_bad = report.expectations.surprises if report.expectations else report.verdict == "fail"
    return 1 if is_bad else 0 if is_decided(report) else 2
