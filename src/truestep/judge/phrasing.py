"""Advice is written in the command's flags. A Python caller gets it as keyword arguments."""

import ast
import re
from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from truestep.core.errors import UsageError

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")

_PAIRS = {"set": "options", "map": "names", "sizes": "sizes"}
_SWITCHES = ("huge", "update-expected")
_VALUED = (
    "rule|op|example|dtype|rank|library|without|profile|device|jobs|budget|seed|case|expected"
    "|timeout"
)
# A flag may be only named, as in "--rank applies to ops". What follows is its value if it is no
# ordinary word: it has a capital, a digit or a sign, or is one of these.
_WORDS = "vjp|layouts|groups|reloads|modes|accumulation|torch|jax|numpy|cuda|strict|loose"
_IS_VALUE = rf"(?=(?:{_WORDS})\b|[a-z_]*(?:[A-Z0-9=@]|[-.:][a-z]))"
_VALUE = rf"(?: {_IS_VALUE}((?:\([^()]*\)|[^\s;()])*(?:\([^()]*\)|[^\s;,.:()])))?"
_FLAG = re.compile(rf"(?<![\w-])--({'|'.join([*_PAIRS, _VALUED])})\b(?!-){_VALUE}")
_SWITCH = re.compile(rf"(?<![\w-])--({'|'.join(_SWITCHES)})\b")
_REPEATED = re.compile(r"(options|names|sizes)=\{([^{}]*)\} \1=\{")


def as_python(text: str) -> str:
    """`--set dim=-1` becomes `options={'dim': -1}`. A whole command stays one."""
    if "truestep check" in text:
        return text
    text = _SWITCH.sub(lambda found: f"{found[1].replace('-', '_')}=True", text)
    text, merged = _FLAG.sub(_keyword, text), 1
    while merged:
        text, merged = _REPEATED.subn(r"\1={\2, ", text)
    return text


def _keyword(found: re.Match[str]) -> str:
    flag, value = found.groups()
    name, _, setting = (value or "").partition("=")
    if flag in _PAIRS and setting:
        shown = repr(setting) if flag == "map" else _literal(setting)
        return f"{_PAIRS[flag]}={{{name!r}: {shown}}}"
    return f"{_PAIRS.get(flag, flag)}={_literal(value) if value else ''}"


def _literal(text: str) -> str:
    """A word in capitals stands for the user's own value."""
    try:
        return repr(ast.literal_eval(text.title() if text in ("true", "false") else text))
    except (SyntaxError, ValueError):
        return (f"({text})" if "," in text else text) if text.isupper() else repr(text)


def for_python(function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    """The public form of a function that the command calls too. It returns a report, or not."""

    @wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Returned:
        try:
            found: Any = function(*arguments, **keywords)
        except UsageError as error:
            error.args = (as_python(str(error)),)
            raise
        if hasattr(found, "results"):
            found = replace(found, results=[each.reworded(as_python) for each in found.results])
        return found  # type: ignore[no-any-return]

    return call
