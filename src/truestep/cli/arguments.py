"""What the commands have in common: how arguments are declared and read."""

import ast
import os
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import typer

from truestep.core.errors import UsageError
from truestep.suite.programs import Program
from truestep.suite.workers import default_limit, read_limit

Several = list[str] | None


def option(flag: str, metavar: str, text: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=text, show_default=False)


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
JsonPath = Annotated[Path | None, option("--json", "FILE", "Write the result as JSON.")]


def chosen_target(target: str | None, command: str | None, timeout: float | None) -> Any:
    if command is None:
        return target
    if target is not None:
        raise UsageError("give either a TARGET or --exec")
    return Program(command) if timeout is None else Program(command, timeout)


def time_limit(
    command: str | None, timeout: float | None, in_process: bool, huge: bool = False
) -> float | None:
    """For the workers, or None if there are none. A program is a process of its own already."""
    if command is None and in_process and timeout is not None:
        raise UsageError("--in-process has no time limit; leave out one of it and --timeout")
    if command is not None or in_process:
        return None
    return default_limit(huge) if timeout is None else read_limit(timeout)


@contextmanager
def no_hypothesis_folder() -> Iterator[None]:
    """Hypothesis would leave a cache folder in the user's working directory."""
    with TemporaryDirectory() as scratch:
        os.environ.setdefault("HYPOTHESIS_STORAGE_DIRECTORY", scratch)
        yield


def read_settings(texts: Several) -> dict[str, Any]:
    return {key: _value(text) for key, text in pairs(texts, "--set").items()}


def split(values: Several) -> list[str]:
    return [part.strip() for each in values or () for part in each.split(",")]


def pairs(texts: Several, flag: str) -> dict[str, str]:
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
