"""Drives a target by lines of source and keeps them, so that a reproduction is what was run.

A line names a value as `$grads` or `**$options`. It is compiled once, with a variable in that
place. The values are written out only in a reproduction, which needs no more than their library.
"""

import itertools
import math
import re
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, lru_cache, partial
from types import CodeType
from typing import TYPE_CHECKING, Any

import numpy as np

from truestep.adapters.inputs.layouts import GuardedArray, place
from truestep.adapters.inputs.values import tile
from truestep.adapters.loading import Origin
from truestep.adapters.watching import target_code
from truestep.core.formats import Format
from truestep.judge.arrays import Array, bits, floats, is_discrete
from truestep.judge.failure import Failure
from truestep.judge.results import expectation_comment

if TYPE_CHECKING:
    from truestep.adapters.libraries import Library

_PLACEHOLDER = re.compile(r"((?:, )?\*\*)?\$(\w+)")
_LONGEST_PERIOD = 4096  # of the values in an array
_LONGEST_LOOP = 256  # in lines
_MOST_COPIED = 2**20  # elements; of a larger array that repeats, one period is kept

_Line = tuple[str, Mapping[str, Any]]


class Scope:
    """The names that lines may use, and the header by which a reproduction gets them."""

    def __init__(self, parent: "Scope | None" = None) -> None:
        self.names: dict[str, Any] = dict(parent.names) if parent else {}
        self.header: list[str] = list(parent.header) if parent else []

    def include(self, *lines: str) -> None:
        """Imports and helpers. They are run once in a process, so they see only each other."""
        self.names |= _defined_by(lines)
        self.header += lines

    def hold(self, name: str, value: Any, lines: Sequence[str]) -> None:
        """Adds an object that exists already. The lines are not run."""
        self.names[name] = value
        self.header += [each for each in lines if each not in self.header]

    def function(self, arguments: Sequence[str], expression: str) -> Callable[..., Any]:
        code = _compiled(f"lambda {', '.join(arguments)}: {expression}", "eval")
        function: Callable[..., Any] = eval(code, self.names)
        return function


class Transcript(Scope):
    """The lines of one case. A value may be an array, an `Origin`, a literal, a list or a dict."""

    def __init__(self, library: "Library", parent: Scope | None = None) -> None:
        super().__init__(parent)
        self.library = library
        self.names |= _defined_by(library.imports())
        self.lines: list[_Line] = []

    def write(self, line: str, /, **values: Any) -> None:
        """Keeps a line without running it, where its effect is at hand already."""
        self.lines.append((line, _mapped(_kept, values)))

    def prepare(self, line: str, /, **values: Any) -> None:
        """Runs a line of our own, whose exception is no fault of the target."""
        self.write(line, **values)
        exec(self._code(line, "exec", values), self.names)

    def run(self, line: str, /, **values: Any) -> None:
        """Runs a line that calls the target. Raises Failure if that raises."""
        self.write(line, **values)
        self._call(self._code(line, "exec", values), None)

    def evaluate(self, expression: str, /, **values: Any) -> Any:
        """Asks the target for something. A reproduction shows that only if it raised."""
        return self._call(self._code(expression, "eval", values), (expression, values))

    def source(self, *more: _Line) -> list[str]:
        """A script of the lines so far, with a loop in place of lines that repeat."""
        dtypes: set[np.dtype[Any]] = set()
        header = list(self.header)

        def text_of(value: Any) -> str:
            if isinstance(value, _Snapshot):
                dtypes.add(value.values.dtype)
                return self.library.source(value.placed())
            if isinstance(value, Origin):
                header.extend(value.imports)
                return value.name
            if type(value) is dict:
                return dict_source({key: text_of(each) for key, each in value.items()})
            return f"[{', '.join(map(text_of, value))}]" if type(value) is list else literal(value)

        def filled(values: Mapping[str, Any], found: re.Match[str]) -> str:
            stars, value = found[1], values[found[2]]
            if not stars:
                return text_of(value)
            listed = ", ".join(f"{name}={text_of(x)}" for name, x in value.items())
            return listed and stars.removesuffix("**") + listed

        lines = [
            _PLACEHOLDER.sub(partial(filled, _mapped(_kept, values)), line) if values else line
            for line, values in (*self.lines, *more)
        ]
        return [*dict.fromkeys([*self.library.preamble(dtypes), *header]), *_folded(lines)]

    def reproduction(self, failure: Failure, shown: str, format: Format) -> str:
        """The script, which ends by printing `shown` unless the failure is an exception."""
        if failure.kind == "raised":
            return self._script()
        return self._script((f"print({shown})  # {expectation_comment(failure, format)}", {}))

    def _script(self, *more: _Line) -> str:
        return "\n".join(self.source(*more))

    def _code(self, line: str, mode: str, values: Mapping[str, Any]) -> CodeType:
        for name, value in values.items():
            self.names[f"_{name}"] = _mapped(self._live, value)
        return _compiled(line, mode, bool(values))

    def _live(self, value: Any) -> Any:
        if isinstance(value, GuardedArray):
            return self.library.array(value)
        return value.value if isinstance(value, Origin) else value

    def _call(self, code: CodeType, unwritten: _Line | None) -> Any:
        try:
            with target_code():
                return eval(code, self.names)
        except Failure as failure:
            failure.reproduce = partial(self._script, *filter(None, [unwritten]))
            raise


class _Snapshot:
    """An array as it was handed over, since the target may write to it."""

    def __init__(self, placed: GuardedArray) -> None:
        array = placed.array
        self._shape, self._layout = array.shape, placed.layout
        period = _period(np.ravel(array)) if array.size > _MOST_COPIED else None
        self.values = array.flat[:period] if period else array.copy()

    def placed(self) -> GuardedArray:
        is_whole = self.values.shape == self._shape
        return place(self.values if is_whole else tile(self.values, self._shape), self._layout)


def _kept(value: Any) -> Any:
    return _Snapshot(value) if isinstance(value, GuardedArray) else value


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) is list:
        return [_mapped(function, each) for each in value]
    if type(value) is dict:
        return {key: _mapped(function, each) for key, each in value.items()}
    return function(value)


@lru_cache(maxsize=4096)
def _compiled(source: str, mode: str, has_values: bool = False) -> CodeType:
    source = _PLACEHOLDER.sub(r"\1_\2", source) if has_values else source
    code: CodeType = compile(source, "<truestep>", mode)
    return code


@cache
def _defined_by(lines: tuple[str, ...]) -> dict[str, Any]:
    names: dict[str, Any] = {}
    exec("\n".join(lines), names)
    return names


def _folded(lines: Sequence[str]) -> Iterator[str]:
    """At each place, the loop that saves the most lines, if it saves more than two."""
    at = 0
    while at < len(lines):
        length, count = 1, 1
        for size in range(1, min(_LONGEST_LOOP, (len(lines) - at) // 2) + 1):
            end = at + size
            while end < len(lines) and lines[end] == lines[end - size]:
                end += 1
            if size * ((times := (end - at) // size) - 1) > max(length * (count - 1), 2):
                length, count = size, times
        if count > 1:
            yield f"for _ in range({count}):"
        yield from (textwrap.indent(x, "    " * (count > 1)) for x in lines[at : at + length])
        at += length * count


def literal(value: Any) -> str:
    is_special = isinstance(value, float) and not math.isfinite(value)
    return f"float('{value}')" if is_special else repr(value)


def comment(name: str) -> str:
    """A name that the target chose, in a form that cannot end a comment or name a value."""
    return re.sub(r"[^\w.#\[\]']", " ", name)


def call_source(function: str, positional: Sequence[str], named: Mapping[str, str]) -> str:
    """The arguments are source text already."""
    return f"{function}({', '.join([*positional, *map('='.join, named.items())])})"


def dict_source(texts: Mapping[Any, str]) -> str:
    return f"{{{', '.join(f'{name!r}: {text}' for name, text in texts.items())}}}"


def array_source(constructor: str, array: Array, dtype: str) -> str:
    """A call such as `np.array([...], np.float32)`, with the array's values and shape."""
    reshaped = "" if array.ndim == 1 else f".reshape({array.shape})"
    return f"{constructor}({_values_source(np.ravel(array))}, {dtype}){reshaped}"


def _period(flat: Array) -> int | None:
    keys, start = bits(flat), bits(flat[: 2 * _LONGEST_PERIOD])
    for period in map(
        int, np.flatnonzero(keys[1 : min(flat.size // 2, _LONGEST_PERIOD) + 1] == keys[0]) + 1
    ):
        if all(np.array_equal(each[period:], each[:-period]) for each in (start, keys)):
            return period
    return None


def _values_source(flat: Array) -> str:
    """With a repeating pattern, or long runs of one value, written once."""
    keys, size = bits(flat), flat.size
    if size > 4 and (period := _period(flat)):
        whole = f"{_listed(flat[:period])} * {size // period}"
        return f"{whole} + {_listed(flat[: size % period])}" if size % period else whole
    starts = [0, *(np.flatnonzero(keys[1:] != keys[:-1]) + 1).tolist(), size]
    if size > 4 * len(starts):
        runs = itertools.pairwise(starts)
        return " + ".join(f"{_listed(flat[a : a + 1])} * {b - a}" for a, b in runs)
    return _listed(flat)


def _listed(values: Array) -> str:
    if is_discrete(values):
        return repr(values.tolist())
    return f"[{', '.join(map(literal, floats(values).tolist()))}]"
