"""`truestep check`."""

import ast
import os
from fractions import Fraction
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import typer
from rich.console import Console

from truestep.conformance import suite
from truestep.conformance.inputs.cases import FEATURES
from truestep.core.errors import UsageError
from truestep.core.op_table import OPS
from truestep.reports.json_file import require_writable, write_json
from truestep.reports.terminal import progress_bar, show
from truestep.spec.optim import RULES

Several = list[str] | None


def _option(flag: str, metavar: str, text: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=text, show_default=False)


def check(
    target: Annotated[
        str,
        typer.Argument(metavar="[TARGET]", help="numpy, torch, jax, file.py:name or module:name."),
    ] = "numpy",
    rule: Annotated[Several, _option("--rule", "R", f"Any of {', '.join(RULES)}.")] = None,
    op: Annotated[Several, _option("--op", "O", f"Any of {', '.join(OPS)}.")] = None,
    dtype: Annotated[
        Several, _option("--dtype", "D", "Default: float64, float32, float16 and bfloat16.")
    ] = None,
    settings: Annotated[
        Several,
        _option("--set", "KEY=VALUE", "Hold an argument fixed, as in fused=true or dim=-1."),
    ] = None,
    names: Annotated[
        Several, _option("--map", "OURS=THEIRS", "The target's name for an argument or a buffer.")
    ] = None,
    rank: Annotated[int | None, _option("--rank", "N", "The one rank that an op takes.")] = None,
    library: Annotated[
        str | None, _option("--library", "L", "torch, jax or numpy, if your op's is in doubt.")
    ] = None,
    without: Annotated[
        Several,
        _option("--without", "KIND", f"Leave out {', '.join(FEATURES)}, vjp or INPUT-gradient."),
    ] = None,
    profile: Annotated[
        str | None, _option("--profile", "P", "default, strict, loose, or KEY=VALUE settings.")
    ] = None,
    device: Annotated[str, _option("--device", "D", "Only cpu.")] = "cpu",
    budget: Annotated[
        float | None, _option("--budget", "S", "Seconds until generation and shrinking stop.")
    ] = None,
    seed: Annotated[int, _option("--seed", "N", "One seed gives one report. Default: 0.")] = 0,
    huge: Annotated[
        bool, typer.Option("--huge", help="Add a tensor of 2³¹ elements, which needs much memory.")
    ] = False,
    jobs: Annotated[
        int | None, _option("--jobs", "N", "Processes. Default: all cores for a library.")
    ] = None,
    json: Annotated[Path | None, _option("--json", "FILE", "Write the report as JSON.")] = None,
) -> None:
    """Judge optimizers and ops against the exact spec.

    The exit status is 0 if something passed and nothing failed, 1 on a failure, and 2 if nothing
    could be checked or the call is wrong.
    """
    options = {key: _value(text) for key, text in _pairs(settings, "--set").items()}
    if json:
        require_writable(json)
    # Hypothesis would leave a cache folder in the user's working directory.
    with TemporaryDirectory() as scratch, progress_bar() as progress:
        os.environ.setdefault("HYPOTHESIS_STORAGE_DIRECTORY", scratch)
        report = suite.check(
            target,
            rule=_split(rule),
            op=_split(op),
            dtype=_split(dtype),
            options=options,
            names=_pairs(names, "--map"),
            rank=rank,
            library=library,
            without=_split(without),
            profile=profile,
            device=device,
            budget=budget,
            seed=seed,
            huge=huge,
            jobs=jobs,
            progress=progress,
        )
    show(report, Console())
    if json:
        write_json(report, json)
    verdicts = {each.verdict for each in report.results}
    raise typer.Exit(1 if "fail" in verdicts else 0 if "pass" in verdicts else 2)


def _split(values: Several) -> list[str]:
    return [part.strip() for each in values or () for part in each.split(",")]


def _pairs(texts: Several, flag: str) -> dict[str, str]:
    pairs = {}
    for text in texts or ():
        key, _, value = (each.strip() for each in text.partition("="))
        if not key or not value:
            raise UsageError(f"{flag} takes KEY=VALUE, not {text!r}")
        pairs[key] = value
    return pairs


def _value(text: str) -> Any:
    """A Python literal, true, false or none in any case, a ratio such as 1/10, or else the text."""
    words = {"true": True, "false": False, "none": None}
    if text.lower() in words:
        return words[text.lower()]
    try:
        return float(Fraction(text)) if "/" in text else ast.literal_eval(text)
    except (ArithmeticError, RecursionError, SyntaxError, TypeError, ValueError):
        return text
