"""Settings as TOML or JSON text. No number passes through a double on its way in."""

import json
import tomllib
from collections.abc import Mapping
from typing import Any

import tomlkit

from truestep.core.errors import UsageError
from truestep.core.files import PathLike, read_path, read_text, write_atomically
from truestep.training.settings import Digits


def read_file(path: PathLike) -> Any:
    language, text = _language(path), read_text(path, "config")
    try:
        if not text.strip():
            raise ValueError("it is empty")
        if language == "TOML":
            return tomllib.loads(text, parse_float=Digits)
        return json.loads(text, parse_float=Digits, object_pairs_hook=_without_repeats)
    except (RecursionError, ValueError) as error:
        raise UsageError(f"{path} is not valid {language}: {error}") from None


def write_file(path: PathLike, data: Mapping[str, Any]) -> None:
    is_json = _language(path) == "JSON"
    text = json.dumps(data, indent=2) + "\n" if is_json else tomlkit.dumps(_no_null(data))
    write_atomically(path, text.encode())


def _language(path: PathLike) -> str:
    if (suffix := read_path(path).suffix.lower()) not in (".toml", ".json"):
        raise UsageError(f"{path} is no name for a config, which ends in .toml or .json")
    return suffix[1:].upper()


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for name, value in pairs:
        if name in table:
            raise ValueError(f"the key {name!r} is given twice")
        table[name] = value
    return table


def _no_null(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _no_null(each) for name, each in value.items()}
    return "none" if value is None else value
