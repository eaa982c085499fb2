"""Other correct ways to evaluate an expression. A rewriting uses one of them wherever it fits."""

import ast
from collections.abc import Callable, Sequence
from functools import partial

from power.source import Patch, Reading, rewritten, text

Transform = Callable[[ast.expr], str | None]

_SIGNS = {ast.Add: "+", ast.Sub: "-"}


def _regrouped(node: ast.expr) -> str | None:
    match node:
        case ast.BinOp(ast.BinOp(a, ast.Mult(), b), ast.Mult(), c):
            return f"{text(a)} * ({text(b)} * {text(c)})"
        case ast.BinOp(a, ast.Mult(), ast.BinOp(b, ast.Mult() | ast.Div() as op, c)):
            return ast.unparse(ast.BinOp(ast.BinOp(a, ast.Mult(), b), op, c))
        case ast.BinOp(ast.BinOp(a, ast.Add(), b), op, c) if type(op) in _SIGNS:
            return f"{text(a)} + ({text(b)} {_SIGNS[type(op)]} {text(c)})"
    return None


def _multiplied_out(node: ast.expr) -> str | None:
    match node:
        case ast.BinOp(a, ast.Mult(), ast.BinOp(b, op, c)) if type(op) in _SIGNS:
            return f"{text(a)} * {text(b)} {_SIGNS[type(op)]} {text(a)} * {text(c)}"
    return None


def _reciprocals(node: ast.expr) -> str | None:
    match node:
        case ast.BinOp(a, ast.Div(), b):
            return f"times_reciprocal({text(a)}, {text(b)})"
    return None


def _fused(node: ast.expr) -> str | None:
    match node:
        case ast.BinOp(ast.BinOp(a, ast.Mult(), b), op, c) if type(op) in _SIGNS:
            return f"multiply_add({text(a)}, {text(b)}, {_SIGNS[type(op)]}{text(c)})"
        case ast.BinOp(c, op, ast.BinOp(a, ast.Mult(), b)) if type(op) in _SIGNS:
            return f"multiply_add({_SIGNS[type(op)]}{text(a)}, {text(b)}, {text(c)})"
    return None


def _summed_backwards(node: ast.expr) -> str | None:
    match node:
        case ast.Call(ast.Attribute(ast.Name("np"), "sum"), [values, axes]):
            return f"sum_backwards({text(values)}, {text(axes)})"
        case ast.BinOp(a, ast.MatMult(), b):
            terms = f"{text(a)}[..., None] * {text(b)}[..., None, :, :]"
            return f"sum_backwards({terms}, (-2,))[..., 0, :]"
    return None


def _wider(node: ast.expr) -> str | None:
    match node:
        case ast.BinOp(a, ast.Add() | ast.Sub() | ast.Mult() | ast.Div() as op, b):
            return ast.unparse(ast.BinOp(ast.Call(ast.Name("in_double"), [a], []), op, b))
    return None


def _never_widened(node: ast.expr) -> str | None:
    match node:
        case ast.Call(ast.Name("widened"), [values]):
            return text(values)
    return None


def _stored(node: ast.expr) -> str | None:
    """The squares under a norm lose their bits, and keep their range.

    In float16 they would overflow from a norm of 256, and the step would be 0 or infinite. That is
    a fault, which test_whole_tensor_steps.py plants.
    """
    match node:
        case ast.Call(ast.Name("total"), [ast.Call(ast.Name("in_storage"), [squares])]):
            return f"to_stored_bits(total(to_stored_bits({text(squares)})))"
    return f"in_storage{text(node)}" if isinstance(node, ast.BinOp | ast.Call) else None


_SHARED: dict[str, Transform] = {
    "regrouped": _regrouped,
    "multiplied out": _multiplied_out,
    "reciprocals": _reciprocals,
    "fused": _fused,
    "wider": _wider,
}
OF_RULES = {**_SHARED, "each result stored": _stored}  # an op's sums may not be rounded so
OF_OPS = {**_SHARED, "summed backwards": _summed_backwards, "never widened": _never_widened}


def transformed(readings: Sequence[Reading], transform: Transform) -> Patch:
    """Empty if the transform fits nowhere."""

    def of_arrays(reading: Reading, node: ast.expr) -> str | None:
        return transform(node) if reading.sort(node) == "array" else None

    sources = ((x.function, rewritten(x.function, partial(of_arrays, x))) for x in readings)
    return tuple((x, source) for x, source in sources if source != ast.unparse(x.tree()))
