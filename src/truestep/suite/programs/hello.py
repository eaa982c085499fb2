"""What a program says that it offers."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from truestep.core.errors import UsageError, unknown
from truestep.core.formats import Format, get_format
from truestep.core.op_table import get_op
from truestep.judge.failure import Refusal
from truestep.suite.programs.process import Breach
from truestep.suite.programs.wire import PROTOCOL

_KEYS = ("id", "protocol", "formats", "rules", "ops", "vjps")
# With no colon, a name can never send truestep to load a file.
_RULE_NAME = re.compile(r"[\w-]+(@[\w=,+-]+)?", re.ASCII)


@dataclass(frozen=True)
class Hello:
    """Each rule and op comes with the options that the program reads."""

    formats: Sequence[Format]
    rules: Mapping[str, Sequence[str]]
    ops: Mapping[str, Sequence[str]]
    vjps: Sequence[str]

    def require(self, format: Format) -> None:
        if format not in self.formats:
            raise Refusal(f"the program offers only {', '.join(map(str, self.formats))}")


def read_hello(reply: Mapping[str, Any]) -> Hello:
    """A misspelt name is an error, since it would silently leave something unchecked."""
    if (version := reply.get("protocol")) != PROTOCOL or type(version) is not int:
        raise Breach(f"stated protocol {version!r:.20}, where truestep speaks {PROTOCOL},")
    try:
        for key in (each for each in reply if each not in _KEYS):
            raise unknown("key", key, _KEYS)
        hello = Hello(
            [get_format(each) for each in _names(reply.get("formats"), "formats")],
            _subjects(reply, "rules"),
            {get_op(name).name: each for name, each in _subjects(reply, "ops").items()},
            [get_op(each).name for each in _names(reply.get("vjps", []), "vjps")],
        )
        _check(hello)
    except UsageError as error:
        raise Breach(f"made a mistake ({error!s:.200})") from None
    return hello


def _check(hello: Hello) -> None:
    if not hello.formats or not (hello.rules or hello.ops):
        raise UsageError("it must offer a format, and a rule or an op")
    for name in (each for each in hello.rules if not _RULE_NAME.fullmatch(each)):
        raise UsageError(f"{name!r} is not the name of a rule")
    for name in (each for each in hello.vjps if each not in hello.ops):
        raise UsageError(f'{name} is in "vjps" but not in "ops"')
    for name, listed in hello.ops.items():
        for each in (x for x in listed if x not in get_op(name).attributes):
            raise unknown(f"{name} attribute", each, get_op(name).attributes)


def _subjects(reply: Mapping[str, Any], key: str) -> dict[str, list[str]]:
    if not isinstance(subjects := reply.get(key, {}), dict):
        raise UsageError(f'"{key}" must be an object that gives each name a list of options')
    return {name: _names(each, name) for name, each in subjects.items()}


def _names(value: Any, key: str) -> list[str]:
    if not isinstance(value, list) or not all(isinstance(each, str) for each in value):
        raise UsageError(f'"{key}" must be a list of names')
    return value
