"""`truestep check-model`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

import truestep
from truestep.adapters.loading import load_value, require_installed
from truestep.cli.arguments import JsonPath, option, require_outputs
from truestep.core.errors import TruestepError, UsageError, summarize
from truestep.core.files import write_json

_KEYS = ("model", "batch", "loss", "reference")
_STATUS = {"pass": 0, "fail": 1}


def check_model(
    target: Annotated[str, typer.Argument(metavar="FILE.py:NAME", show_default=False)],
    profile: Annotated[str | None, option("--profile", "P", "What rounding is admitted.")] = None,
    autocast: Annotated[
        str | None, option("--autocast", "DTYPE", "Run under autocast: bfloat16 or float16.")
    ] = None,
    html: Annotated[Path | None, option("--html", "FILE", "Write the report as a page.")] = None,
    json: JsonPath = None,
) -> None:
    """Run one forward and backward of a torch model, and name the module that is wrong.

    NAME is a function that returns (model, batch), with a loss and a reference after them if you
    have those, or a dict with these keys. The exit status is 0 for a pass, 1 for a failure, and 2
    if something was undecided or not judged, or if the call is wrong.
    """
    torch = require_installed("torch", "check-model")
    if autocast not in (None, "bfloat16", "float16"):
        raise UsageError(f"--autocast takes bfloat16 or float16, not {autocast!r}")
    require_outputs(json, html)
    try:
        arguments = _arguments(load_value(target, "model")(), target)
        weights: Any = getattr(arguments["model"], "parameters", list)()
        device = next((each.device.type for each in weights), "cpu")
        with torch.autocast(device, autocast and getattr(torch, autocast), bool(autocast)):
            report = truestep.check_model(**arguments, profile=profile)
    except TruestepError:
        raise
    except Exception as error:
        raise UsageError(f"{target} cannot be run: {summarize(error)}") from error
    try:  # the files come first, since the reader of the output may close it at any line
        if json:
            write_json(report.as_dict(), json)
        if html:
            report.write_html(html)
    finally:
        print(report)
    raise typer.Exit(_STATUS.get(report.verdict, 2))


def _arguments(made: Any, target: str) -> dict[str, Any]:
    if isinstance(made, tuple | list) and 2 <= len(made) <= len(_KEYS):
        return dict(zip(_KEYS, made, strict=False))
    if isinstance(made, Mapping) and {*_KEYS[:2]} <= made.keys() <= {*_KEYS}:
        return dict(made)
    raise UsageError(f"{target} must return (model, batch), or a dict of {', '.join(_KEYS)}")
