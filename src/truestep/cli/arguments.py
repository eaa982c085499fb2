"""Declares and reads the kinds of argument that all commands share."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from truestep.core.errors import UsageError
from truestep.core.files import require_replaceable

Several = list[str] | None


def option(flag: str, metavar: str, text: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=text, show_default=False)


JsonPath = Annotated[Path | None, option("--json", "FILE", "Write the result as JSON.")]


def require_apart(path: Path | None, *others: Path | None) -> None:
    """An output must be none of the files that the command reads, or writes besides."""
    if path and os.path.realpath(path) in map(os.path.realpath, filter(None, others)):
        raise UsageError(f"cannot write {path}: the command needs that file itself")


def require_outputs(json: Path | None, html: Path | None, *inputs: Path | None) -> None:
    require_apart(html, json, *inputs)
    require_apart(json, *inputs)
    if html:
        require_replaceable(html, "HTML")
    if json:
        require_replaceable(json, "JSON")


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
