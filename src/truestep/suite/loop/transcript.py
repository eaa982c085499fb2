"""Drives a target by lines of source and keeps them, so a reproduction is just what was run."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from types import CodeType
from typing import Any

from truestep.adapters.inputs.layouts import GuardedArray
from truestep.adapters.numpy import array_kinds, as_array
from truestep.adapters.transcript import (
    call_source,
    literal,
    numpy_imports,
    numpy_source,
    torch_source,
)
from truestep.adapters.watching import target_code
from truestep.core.options import Options
from truestep.judge.arrays import Array
from truestep.judge.failure import Failure, Refusal, require_array
from truestep.suite.loop.callee import Callee


class Transcript:
    """`library` is "numpy" or "torch": whose arrays the target takes."""

    def __init__(self, callee: Callee, library: str) -> None:
        self._callee, self._is_torch = callee, library == "torch"
        self._names: dict[str, Any] = {}
        self._given: dict[str, Sequence[GuardedArray]] = {}
        self._imports: dict[str, None] = {}
        # Arrays are written out only if a reproduction is wanted.
        self._lines: list[str | Callable[[], str]] = []
        if self._is_torch:
            self.imports("import torch")

    def imports(self, line: str) -> None:
        exec(_compiled(line, "exec"), self._names)
        self._imports[line] = None

    def define(
        self, name: str, placed: Sequence[GuardedArray], copies: Sequence[GuardedArray]
    ) -> None:
        """A list of arrays. The target gets the `copies`, which it may change."""
        if self._is_torch:
            from truestep.adapters.torch import as_tensor

            self._names[name] = list(map(as_tensor, copies))
        else:
            self._names[name] = list(map(as_array, copies))
            self._imports |= dict.fromkeys(numpy_imports(*placed))
        self._given[name] = copies
        source = torch_source if self._is_torch else numpy_source
        self._lines.append(lambda: f"{name} = [{', '.join(map(source, placed))}]")

    def run(self, line: str) -> None:
        self._lines.append(line)
        code = _compiled(line, "exec")
        with target_code():
            exec(code, self._names)
        self._refresh()

    def call(self, result: str, leading: Sequence[str], options: Options) -> None:
        """Calls the target itself."""
        origin, keywords = self._callee.origin, self._callee.keywords(options)
        texts = {name: literal(value) for name, value in keywords.items()}
        self._lines.append(f"{result} = {call_source(origin.name, leading, texts)}")
        arguments = [self.value(each) for each in leading]
        with target_code():
            self._names[result] = origin.value(*arguments, **keywords)
        self._refresh()

    def _refresh(self) -> None:
        """The rows read what a call changed in place from the arrays on the CPU."""
        for copies in self._given.values():
            for each in copies:
                each.refresh()

    def construct(self, result: str, options: Options) -> None:
        """A constructor may turn a value down."""
        try:
            self.call(result, (), options)
        except Failure as failure:
            if isinstance(failure.__cause__, ValueError | AssertionError):
                raise Refusal(failure.problem) from None
            raise

    def value(self, expression: str) -> Any:
        code = _compiled(expression, "eval")
        with target_code():
            return eval(code, self._names)

    def number(self, expression: str, what: str) -> float:
        """A real number of any library."""
        value = self.value(expression)
        if isinstance(value, int | float) or getattr(value, "shape", None) == ():
            with target_code():
                return float(value)
        raise Failure("type", f"{what} is of type {type(value).__name__}, not a number")

    def arrays(self, expression: str, count: int) -> list[Array]:
        """A list of `count` arrays of the target's library."""
        value = self.value(expression)
        if not isinstance(value, list | tuple) or len(value) != count:
            raise Failure("type", f"{expression} is not a list of {count} array(s)")
        kinds = (self._names["torch"].Tensor,) if self._is_torch else array_kinds()
        if odd := [type(each).__name__ for each in value if not isinstance(each, kinds)]:
            raise Failure("type", f"{expression} holds a {odd[0]}, not a {kinds[0].__name__}")
        return [require_array(expression, each) for each in value]

    def source(self) -> list[str]:
        imports = dict.fromkeys([*self._imports, *self._callee.origin.imports])
        return [*imports, *(each if isinstance(each, str) else each() for each in self._lines)]


@lru_cache(maxsize=256)
def _compiled(source: str, mode: str) -> CodeType:
    code: CodeType = compile(source, "<truestep>", mode)
    return code
