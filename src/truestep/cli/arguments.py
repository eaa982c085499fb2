"""Declares and reads the kinds of argument that all commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

from truestep.core.errors import UsageError

Several = list[str] | None


def option(flag: str, metavar: str, text: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=text, show_default=False)


JsonPath = Annotated[Path | None, option("--json", "FILE", "Write the result as JSON.")]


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
