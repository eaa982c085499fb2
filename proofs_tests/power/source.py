"""Reads the functions of `truestep.impl` that a run reaches, and puts other source in for them."""

import ast
import inspect
import re
import sys
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from operator import attrgetter
from types import CodeType, FrameType
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

_PACKAGES = ("truestep.impl.optim.", "truestep.impl.ops.")
# These check a call, hand it on, pick a device or list a rule's buffers. They do no arithmetic.
_PLUMBING = re.compile(r"ops\.calling:|ops\.kernels:(?!unbroadcast)|:(gpu_of|namespace)|buffers$")
_VALUES = (
    ast.Attribute | ast.BinOp | ast.BoolOp | ast.Call | ast.Compare | ast.Constant | ast.IfExp
) | (ast.Name | ast.Subscript | ast.UnaryOp)
_NO_ARITHMETIC = ast.arguments | ast.Assert | ast.Raise | ast.JoinedStr
# What an expression was seen to hold. Of several, the first counts: rank 0 gives scalars.
_SORTS = ("array", "number", "integer", "other")

Place = tuple[int, int, int | None, int | None]


class Function(NamedTuple):
    module: str
    name: str  # of a function or a method, with all that is nested in it

    @property
    def live(self) -> Any:
        return inspect.unwrap(attrgetter(self.name)(sys.modules[self.module]))

    def tree(self) -> ast.FunctionDef:
        (tree,) = ast.parse(_text(self)).body
        assert isinstance(tree, ast.FunctionDef)
        return tree


Patch = tuple[tuple[Function, str], ...]


@dataclass(frozen=True)
class Reading:
    """A function, and the sort of each of its expressions that was evaluated."""

    function: Function
    sorts: Mapping[Place, str]

    def sort(self, node: ast.AST) -> str | None:
        return self.sorts.get(place_of(node)) if isinstance(node, ast.expr) else None

    def is_real(self, node: ast.AST) -> bool:
        return self.sort(node) in ("array", "number")


def place_of(node: ast.expr) -> Place:
    return node.lineno, node.col_offset, node.end_lineno, node.end_col_offset


def read(run: Callable[[], object]) -> list[Reading]:
    """Each function that `run` reaches. It is run twice."""
    functions = _reached(run)
    seen: list[dict[Place, set[str]]] = [defaultdict(set) for _ in functions]

    def note(number: int, place: Place, value: Any) -> Any:
        seen[number][place].add(_sort_of(value))
        return value

    def watched(number: int) -> str:
        return rewritten(functions[number], lambda x: f"noted({number}, {place_of(x)}, {text(x)})")

    with installed(tuple((x, watched(at)) for at, x in enumerate(functions)), {"noted": note}):
        run()
    return [
        Reading(function, {place: min(sorts, key=_SORTS.index) for place, sorts in found.items()})
        for function, found in zip(functions, seen, strict=True)
    ]


def text(node: ast.AST) -> str:
    """Source that is safe to put inside another expression."""
    return f"({ast.unparse(node)})"


def rewritten(function: Function, change: Callable[[ast.expr], str | None]) -> str:
    """Its source, with each value for which `change` gives text replaced, innermost first."""
    tree = function.tree()
    chosen = {id(node) for node, _ in values_in(tree)}

    class Rewriter(ast.NodeTransformer):
        def visit(self, node: Any) -> Any:
            self.generic_visit(node)
            new = change(node) if id(node) in chosen else None
            return node if new is None else ast.parse(new, mode="eval").body

    return ast.unparse(Rewriter().visit(tree))


def values_in(parent: ast.AST) -> Iterator[tuple[ast.expr, ast.AST]]:
    """Each expression that gives a value in a function's body, with its parent."""
    for field, held in ast.iter_fields(parent):
        if field in ("annotation", "returns", "decorator_list"):
            continue
        for node in held if isinstance(held, list) else [held]:
            if not isinstance(node, ast.AST) or isinstance(node, _NO_ARITHMETIC):
                continue
            is_stored = isinstance(getattr(node, "ctx", None), ast.Store)
            if isinstance(node, _VALUES) and field != "func" and not is_stored:
                yield node, parent
            yield from values_in(node)


@contextmanager
def installed(patch: Patch, helpers: Mapping[str, Any]) -> Iterator[None]:
    """Inside, the functions run the patch's source, in which `helpers` are global names."""
    with ExitStack() as stack:
        for function, source in patch:
            live = function.live
            stack.enter_context(mock.patch.dict(live.__globals__, helpers))
            stack.callback(setattr, live, "__code__", live.__code__)
            live.__code__ = _compiled(source, live.__code__.co_name)
        yield


def _compiled(source: str, name: str) -> CodeType:
    constants = compile(source, "<patch>", "exec").co_consts
    return next(x for x in constants if isinstance(x, CodeType) and x.co_name == name)


@cache
def _text(function: Function) -> str:
    return textwrap.dedent(inspect.getsource(function.live))


def _reached(run: Callable[[], object]) -> list[Function]:
    found: set[tuple[str, str]] = set()

    def on_call(frame: FrameType, event: str, argument: object) -> None:
        if frame.f_code.co_filename == frame.f_globals.get("__file__"):  # not a generated method
            found.add((frame.f_globals["__name__"], frame.f_code.co_qualname))

    earlier = sys.gettrace()
    sys.settrace(on_call)
    try:
        run()
    finally:
        sys.settrace(earlier)
    functions = {Function(module, name.partition(".<locals>")[0]) for module, name in found}
    return sorted(filter(_has_arithmetic, functions))


def _has_arithmetic(function: Function) -> bool:
    is_plumbing = _PLUMBING.search(":".join(function))
    return function.module.startswith(_PACKAGES) and "<" not in function.name and not is_plumbing


def _sort_of(value: object) -> str:
    if isinstance(value, np.ndarray):
        return {"f": "array", "i": "integer"}.get(value.dtype.kind, "other")
    if isinstance(value, float | Fraction | np.floating):
        return "number"
    return "integer" if type(value) is int else "other"
