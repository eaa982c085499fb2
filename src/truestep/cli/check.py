"""`truestep check`, `identify` and `vectors`: the commands that run the suite."""

import ast
import os
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import typer
from rich.console import Console

from truestep.adapters.inputs.cases import FEATURES
from truestep.adapters.loading import RULE_NAMES, find_rule
from truestep.cli.arguments import (
    JsonPath,
    Several,
    option,
    pairs,
    require_outputs,
    split,
)
from truestep.core.errors import UsageError
from truestep.core.files import require_replaceable, write_atomically, write_json
from truestep.core.formats import HARDWARE_FORMATS, get_format
from truestep.core.op_table import OPS, get_op
from truestep.core.schemes import SCALED_OPS
from truestep.judge.results import Report, is_decided
from truestep.reports.check_terminal import show
from truestep.reports.terminal import printable, progress_bar
from truestep.suite import check as suite
from truestep.suite import identify as naming
from truestep.suite.catalog import LIBRARIES
from truestep.suite.programs import Program
from truestep.suite.vectors import vector_lines
from truestep.suite.workers import Worker, ask, default_limit, forking, read_limit

_TARGETS = f"{', '.join(LIBRARIES)}, file.py:name, module:name or a saved case. Default: numpy."
_RULES = f"Any of {', '.join(RULE_NAMES)}, with or without @DIALECT; or file.py:name."

Settings = Annotated[
    Several, option("--set", "KEY=VALUE", "Hold an argument fixed, as in eps=1e-7 or dim=-1.")
]
Names = Annotated[
    Several, option("--map", "OURS=THEIRS", "The target's name for an argument or a buffer.")
]
ProfileText = Annotated[
    str | None, option("--profile", "P", "default, strict, loose, cuda, or KEY=VALUE settings.")
]
Command = Annotated[
    str | None, option("--exec", "COMMAND", "A program that speaks the protocol, as the target.")
]
Timeout = Annotated[
    float | None,
    option("--timeout", "S", "Seconds for one call of the target. Default: 120; with --exec, 10."),
]
InProcess = Annotated[
    bool,
    typer.Option("--in-process", help="Run the target with no worker or limit, for a debugger."),
]


def check(
    target: Annotated[str | None, typer.Argument(metavar="[TARGET]", help=_TARGETS)] = None,
    rule: Annotated[Several, option("--rule", "R", _RULES)] = None,
    op: Annotated[
        Several, option("--op", "O", f"Any of {', '.join([*OPS, *SCALED_OPS])}; or file.py:name.")
    ] = None,
    dtype: Annotated[
        Several, option("--dtype", "D", "Default: float64, float32, float16 and bfloat16.")
    ] = None,
    settings: Settings = None,
    names: Names = None,
    example: Annotated[
        str | None, option("--example", "E", "file.py:name, with the arguments of a reference.")
    ] = None,
    rank: Annotated[int | None, option("--rank", "N", "The one rank that an op takes.")] = None,
    sizes: Annotated[
        Several, option("--sizes", "AXIS=SIZES", "What an op takes: head_dim=64,128, k=16n, 2^n.")
    ] = None,
    library: Annotated[
        str | None, option("--library", "L", "torch, jax or numpy, if your op's is in doubt.")
    ] = None,
    without: Annotated[
        Several,
        option("--without", "KIND", f"Leave out {', '.join(FEATURES)}, vjp or INPUT-gradient."),
    ] = None,
    profile: ProfileText = None,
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
    command: Command = None,
    timeout: Timeout = None,
    in_process: InProcess = False,
    expected: Annotated[
        Path | None, option("--expected", "FILE", "The rows that are known not to pass.")
    ] = None,
    update_expected: Annotated[
        bool, typer.Option("--update-expected", help="Write this run's outcomes into that file.")
    ] = False,
    json: JsonPath = None,
    html: Annotated[
        Path | None, option("--html", "FILE", "Write a page, with maps of the errors.")
    ] = None,
) -> None:
    """Judge optimizers and ops against the exact spec.

    The exit status is 0 if something passed and nothing failed, 1 on a failure, and 2 if nothing
    could be checked or the call is wrong. With --expected, 1 is for a row whose outcome is not the
    expected one.
    """
    chosen = _chosen_target(target, command, timeout)
    if case and chosen == "numpy":  # which would pass for no target, and replay the saved results
        raise UsageError("name one optimizer, as in torch.optim:AdamW or optax:adam")
    limit = _time_limit(command, timeout, in_process, huge)
    if in_process and (jobs or 1) > 1:
        raise UsageError("--in-process is one job; leave out one of it and --jobs")
    require_outputs(json, html, expected)
    with _no_hypothesis_folder(), forking(), progress_bar() as progress:
        report = suite.check(
            "numpy" if chosen is None else chosen,
            rule=split(rule),
            op=split(op),
            example=example,
            dtype=split(dtype),
            options=_read_settings(settings),
            names=pairs(names, "--map"),
            rank=rank,
            sizes=pairs(sizes, "--sizes"),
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
        if html:
            report.write_html(html)
    finally:  # a full disk must not cost the report too
        show(report, Console())
    raise typer.Exit(_status(report))


def _status(report: Report) -> int:
    is_bad = report.expectations.surprises if report.expectations else report.verdict == "fail"
    return 1 if is_bad else 0 if is_decided(report) else 2


def identify(
    target: Annotated[
        str | None, typer.Argument(metavar="[TARGET]", help="file.py:name or module:name.")
    ] = None,
    dtype: Annotated[str, option("--dtype", "D", "float32 or float64.")] = "float32",
    settings: Settings = None,
    names: Names = None,
    profile: ProfileText = None,
    command: Command = None,
    timeout: Timeout = None,
    in_process: InProcess = False,
    json: JsonPath = None,
) -> None:
    """Say which rule and dialect an optimizer follows, or which scale rule a quantiser does.

    The exit status is 0 if a rule fits, 1 if none does, and 2 if the call is wrong or the
    target dies.
    """
    chosen = _chosen_target(target, command, timeout)
    if chosen is None:
        raise UsageError("identify needs a TARGET, such as torch.optim:AdamW, or --exec")
    if json:
        require_replaceable(json, "JSON")
    job = partial(
        naming.identify,
        chosen,
        dtype=dtype,
        options=_read_settings(settings),
        names=pairs(names, "--map"),
        profile=profile,
    )
    if limit := _time_limit(command, timeout, in_process):
        with forking(), Worker(limit) as worker:
            identity = ask(worker, job, chosen, "identified")
    else:
        identity = job()
    try:
        if json:
            write_json(identity.as_dict(), json)
    finally:  # a full disk must not cost the answer too
        print(printable(str(identity)))
    raise typer.Exit(0 if identity.rule else 1)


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
    options = _read_settings(settings)
    require_replaceable(out, "JSON")
    if out.exists() and not out.is_file():
        raise UsageError(f"cannot write {out}: it is not a regular file")
    with _no_hypothesis_folder(), progress_bar() as progress:
        lines = vector_lines(rules, ops, formats, options, profile, seed, progress)
    data = "".join(f"{each}\n" for each in lines).encode("ascii")
    write_atomically(out, data)
    print(printable(f"{out}: {len(lines) - 1:,} cases, {len(data):,} bytes"))


def _chosen_target(target: str | None, command: str | None, timeout: float | None) -> Any:
    if command is None:
        return target
    if target is not None:
        raise UsageError("give either a TARGET or --exec")
    return Program(command) if timeout is None else Program(command, timeout)


def _time_limit(
    command: str | None, timeout: float | None, in_process: bool, huge: bool = False
) -> float | None:
    """The workers' limit in seconds, or None for no workers. A program is its own process."""
    if command is None and in_process and timeout is not None:
        raise UsageError("--in-process has no time limit; leave out one of it and --timeout")
    if command is not None or in_process:
        return None
    return default_limit(huge) if timeout is None else read_limit(timeout)


@contextmanager
def _no_hypothesis_folder() -> Iterator[None]:
    """Hypothesis would leave a cache folder in the user's working directory."""
    with TemporaryDirectory() as scratch:
        os.environ.setdefault("HYPOTHESIS_STORAGE_DIRECTORY", scratch)
        yield


def _read_settings(texts: Several) -> dict[str, Any]:
    return {key: _value(text) for key, text in pairs(texts, "--set").items()}


def _value(text: str) -> Any:
    """A Python literal, true, false or none in any case, a ratio such as 1/10, or else the text."""
    words = {"true": True, "false": False, "none": None}
    if text.lower() in words:
        return words[text.lower()]
    try:
        return float(Fraction(text)) if "/" in text else ast.literal_eval(text)
    except (ArithmeticError, RecursionError, SyntaxError, TypeError, ValueError):
        return text
