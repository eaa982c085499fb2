"""What the parts of a config share: checked fields, setters, and TOML and JSON files.

No number passes through a double on its way in.
"""

import json
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from fractions import Fraction
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import tomlkit

from truestep.core import attributes as read
from truestep.core.attributes import Reader
from truestep.core.errors import UsageError, unknown
from truestep.core.files import PathLike, read_path, read_text, write_atomically
from truestep.core.options import rational

MAX_COUNT = 2**63 - 1
_SHORT_NAMES = {"lr": "learning_rate", "eps": "epsilon", "betas": "beta1", "name": "kind"}


class DecimalText(str):
    """The text of a number, which no double has rounded. It shows without quotes."""

    def __repr__(self) -> str:
        return str(self)


def decimal(value: Any) -> Any:
    """A float as its shortest digits, so that 0.1 means 1/10 in Python as it does in a file."""
    return DecimalText(value) if isinstance(value, float | np.floating) else value


def real(reader: Reader) -> Reader:
    return lambda name, value: reader(name, decimal(value))


def whole(least: int = 1, most: int = MAX_COUNT) -> Reader:
    def read_whole(name: str, value: Any) -> int:
        number = rational(value, name)
        if number.denominator != 1 or number < least:
            raise UsageError(f"{name} must be a whole number, at least {least}, not {value!r}")
        if number > most:
            raise UsageError(f"{name} must be at most {most}, not {value!r}")
        return int(number)

    return read_whole


def is_none(value: Any) -> bool:
    """TOML has no null, so the word stands for it."""
    return value is None or (isinstance(value, str) and value.strip().lower() == "none")


def optional(reader: Reader) -> Reader:
    return lambda name, value: None if is_none(value) else reader(name, value)


def choice(what: str, *choices: str) -> Reader:
    def read_choice(name: str, value: Any) -> str:
        if (word := str(value).strip().lower()) not in choices:
            raise unknown(what, value, choices)
        return word

    return read_choice


def flag(name: str, value: Any) -> bool:
    words = {"true": True, "false": False}
    return read.flag(name, words.get(value.lower(), value) if isinstance(value, str) else value)


def setting(default: Any, reader: Reader) -> Any:
    """A field, with the function that checks its values and gives their normal form."""
    return field(default=default, metadata={"read": reader})


@dataclass(frozen=True)
class Settings:
    """Immutable, and valid once made. Each field has a setter, `with_<field>`, that copies."""

    # The fields that lose their meaning when another one changes.
    _DEPENDENT: ClassVar[Mapping[str, tuple[str, ...]]] = {}

    def __post_init__(self) -> None:
        for each in fields(self):
            self._settle(each.name, each.metadata["read"](each.name, getattr(self, each.name)))

    def __getattr__(self, name: str) -> Callable[[Any], Self]:
        if name not in self._setters():
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        return partial(self._with, name.removeprefix("with_"))

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._setters()]

    def updated(self, changes: Mapping[str, Any]) -> Self:
        """With some fields changed. A dict for a part changes only the fields that it names."""
        defaults = {each.name: each.default for each in fields(self)}
        new = {name: self._merged(name, value, defaults) for name, value in changes.items()}
        for name, others in self._DEPENDENT.items():
            if name in new and str(new[name]).strip().lower() != getattr(self, name):
                new = {other: defaults[other] for other in others} | new
        return replace(self, **new)

    def as_dict(self) -> dict[str, Any]:
        """Plain data. A number that no float's digits give exactly is text, such as "1/3"."""
        return {each.name: plain(getattr(self, each.name)) for each in fields(self)}

    def _merged(self, name: str, value: Any, defaults: Mapping[str, Any]) -> Any:
        if name not in defaults:
            raise self._unknown(name, defaults)
        part = getattr(self, name) or defaults[name]
        if not (isinstance(part, Settings) and isinstance(value, Mapping)):
            return value
        try:
            return part.updated(value)
        except UsageError as error:
            raise UsageError(f"in {name}: {error}") from None

    def _unknown(self, name: str, defaults: Mapping[str, Any]) -> UsageError:
        meant = _SHORT_NAMES.get(name, name)
        if meant in defaults:
            return UsageError(f"unknown key {name!r}; did you mean {meant!r}?")
        for title, part in defaults.items():
            if isinstance(part, Settings) and meant in vars(part):
                return UsageError(f"unknown key {name!r}; did you mean {meant!r} in {title}?")
        return unknown("key", name, defaults)

    def _with(self, name: str, value: Any) -> Self:
        return self.updated({name: value})

    def _setters(self) -> list[str]:
        return [f"with_{each.name}" for each in fields(self)]

    def _settle(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)


def part(kind: type[Settings]) -> Reader:
    """For a field that holds settings of its own. A dict gives those that are not the default."""

    def read_part(name: str, value: Any) -> Settings:
        if isinstance(value, Mapping):
            return kind().updated(value)
        if not isinstance(value, kind):
            raise UsageError(f"{name} must be a table or a {kind.__name__}, not {value!r}")
        return value

    return read_part


def plain(value: Any) -> Any:
    if isinstance(value, Settings):
        return value.as_dict()
    if isinstance(value, Mapping):
        return {name: plain(each) for name, each in value.items()}
    if isinstance(value, tuple):
        return list(map(plain, value))
    if not isinstance(value, Fraction):
        return value
    is_float = abs(value) < 10**308 and Fraction(repr(float(value))) == value
    return float(value) if is_float else str(value)


def flattened(data: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested dicts as one, with keys such as "optimizer.beta1"."""
    flat: dict[str, Any] = {}
    for name, value in data.items():
        is_table = isinstance(value, Mapping)
        flat |= flattened(value, f"{prefix}{name}.") if is_table else {f"{prefix}{name}": value}
    return flat


def read_file(path: PathLike) -> Any:
    language, text = _language(path), read_text(path, "config")
    try:
        if not text.strip():
            raise ValueError("it is empty")
        if language == "TOML":
            return tomllib.loads(text, parse_float=DecimalText)
        return json.loads(text, parse_float=DecimalText, object_pairs_hook=_without_repeats)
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
    if isinstance(value, list):
        return list(map(_no_null, value))
    return "none" if value is None else value
