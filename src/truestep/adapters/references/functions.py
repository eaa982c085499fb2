"""The functions that the libraries share, on a graph. An argument may be a number or an array.

A boolean that real values decide is a tensor of zeros and ones.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from truestep.adapters.references.graph import (
    Tensor,
    Untraceable,
    built_in,
    contract,
    elementwise,
    lift,
    moved,
    node,
    number_in,
    numbered,
    permute,
    reshape,
    select,
    spread,
    unspread,
    values_of,
)
from truestep.core.formats import NAMED_FORMATS, Format
from truestep.core.shapes import axis_of, broadcast, reduced_axes
from truestep.spec.arithmetic import primitives
from truestep.spec.arithmetic.expression import Expression
from truestep.spec.arithmetic.forms import any_of, extra_roundings, saved

Function = Callable[..., Tensor]
_Vjp = Callable[[Expression, Expression], Expression]
_HALF = Fraction(1, 2)

exp, log, log1p, erf, erfc, sin, cos, maximum = (
    partial(elementwise, name)
    for name in ("exp", "log", "log1p", "erf", "erfc", "sin", "cos", "maximum")
)


def _on_each(name: str) -> Function:
    def function(x: Any, **attributes: Any) -> Tensor:
        return spread(built_in(name, unspread(x := lift(x)), **attributes), x.shape)

    return function


tanh, sigmoid, relu, silu, gelu, softplus, absolute = map(
    _on_each, ("tanh", "sigmoid", "relu", "silu", "gelu", "softplus", "abs")
)


def stop_gradient(x: Any) -> Tensor:
    return x if values_of(x := lift(x)) is not None else elementwise("stop_gradient", x)


def sqrt(x: Any) -> Tensor:
    return lift(x) ** _HALF


def minimum(left: Any, right: Any) -> Tensor:
    return -maximum(-lift(left), -lift(right))


def clamp(x: Any, low: Any = None, high: Any = None) -> Tensor:
    x = lift(x) if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def with_vjp(value: Any, source: Any, vjp: _Vjp = lambda u, x: u) -> Tensor:
    """`value`, whose only gradient is `vjp(cotangent, source)` for each element of `source`."""
    shape = (source := lift(source)).shape
    return node("with_vjp", [spread(lift(value), shape), source], vjp, shape)


def _library(value: Function, vjp: _Vjp) -> Function:
    """A library function's `value` in a form where nothing cancels, and its usual derivatives."""
    return lambda x: spread(with_vjp(value(own := unspread(lift(x))), own, vjp), lift(x).shape)


def _asinh(x: Tensor) -> Tensor:
    size = absolute(x)
    return by_sign(x, -1, 0, 1) * log1p(size + size**2 / (1 + sqrt(1 + size**2)))


def _expm1_vjp(u: Expression, x: Expression) -> Expression:
    return any_of(u * primitives.exp(x), u * (saved(primitives.exp(x) - 1) + 1))


def _less_one(x: Expression) -> Expression:
    """x² − 1."""
    return any_of((x - 1) * (x + 1), x * x - 1)


expm1 = _library(lambda x: tanh(x / 2) * (exp(x) + 1), _expm1_vjp)
asinh = _library(_asinh, lambda u, x: u * primitives.rsqrt(x * x + 1))
acosh = _library(
    lambda x: log1p((x - 1) + sqrt((x - 1) * (x + 1))),
    lambda u, x: u * primitives.rsqrt(_less_one(x)),
)
atanh = _library(lambda x: (log1p(x) - log1p(-x)) / 2, lambda u, x: -u / _less_one(x))


def _factor_vjp(u: Expression, x: Expression) -> Expression:
    """The product of the other factors may be taken as that of all, stored, over this one."""
    return extra_roundings(u, 3)


def factors(x: Any) -> Tensor:
    return with_vjp(x, x, _factor_vjp)


def logaddexp(left: Any, right: Any) -> Tensor:
    return logsumexp(stack([left, right]), 0)


def by_sign(test: Any, negative: Any, zero: Any, positive: Any) -> Tensor:
    if test is negative is zero is positive and _is_greatest(lift(test)):
        return lift(test)  # `where(isfinite(top), top, 0)`, which guards the shift of a softmax
    return elementwise("by_sign", test, negative, zero, positive)


def _is_greatest(x: Tensor) -> bool:
    is_passed_on = x.op in ("reshape", "broadcast", "stop_gradient")
    return _is_greatest(x.arguments[0]) if is_passed_on else x.op == "max"


def quantized(x: Any, grid: Format | None, direction: str = "nearest") -> Tensor:
    """To a format, or to the integers."""
    return elementwise("quantized", x, detail=(grid, direction))


def cast(x: Any, source: np.dtype[Any], target: np.dtype[Any]) -> Any:
    """One between floating dtypes means nothing, unless it quantises."""
    if source == target:
        return x
    if target.kind == "b":
        return truth(x)
    if target.name in NAMED_FORMATS:
        return quantized(x, NAMED_FORMATS[target.name]) if target.itemsize == 1 else x
    if "int" not in target.name:
        raise Untraceable(f"a value of dtype {target}")
    if source.name not in NAMED_FORMATS:
        return x
    values = values_of(lift(x))
    return quantized(x, None, "zero") if values is None else lift(np.trunc(values))


def known_index(index: Any) -> Any:
    if isinstance(index, Tensor):
        raise Untraceable("an index or a mask that real values decide")
    return np.asarray(index)


def _compared(truths: tuple[int, int, int], left: Any, right: Any) -> Tensor:
    """`truths` are those for a difference that is negative, zero and positive."""
    a, b = (values_of(lift(each)) for each in (left, right))
    if a is not None and b is not None:
        return lift(np.select([a < b, a == b, a > b], truths, truths == (1, 0, 1)))
    if (limit := number_in(right)) in (math.inf, -math.inf):  # which no bound could hold
        found = by_sign(left, *[truths[0 if limit > 0 else 2]] * 3)
        return spread(found, broadcast(found.shape, lift(right).shape))
    return by_sign(elementwise("difference", left, right), *truths)


def where(condition: Any, chosen: Any, other: Any) -> Tensor:
    if (mask := values_of(condition) if isinstance(condition, Tensor) else condition) is not None:
        return select(np.asarray(mask, bool), chosen, other)
    own = unspread(condition)
    test, *truths = own.arguments if own.op == "by_sign" else [own]
    if not truths or not {*map(number_in, truths)} <= {0, 1}:
        test, truths = own - _HALF, [0, 0, 1]
    result = by_sign(test, *(chosen if number_in(each) else other for each in truths))
    return spread(result, broadcast(result.shape, condition.shape))


def truth(x: Any) -> Tensor:
    own = unspread(lift(x))
    is_one = own.op == "by_sign" and {*map(number_in, own.arguments[1:])} <= {0, 1}
    return lift(x) if is_one else _compared((1, 0, 1), x, 0)


def _on_tensors(function: Function) -> Function:
    return lambda *operands: function(*map(lift, operands))


# By the names that torch gives them, which NumPy and jax mostly share.
_ELEMENTWISE: dict[str, Function] = {
    "add": lambda x, y: x + y,
    "sub": lambda x, y: x - y,
    "mul": lambda x, y: x * y,
    "div": lambda x, y: x / y,
    "pow": lambda x, y: x**y,
    "neg": lambda x: -x,
    "positive": lambda x: x,
    "reciprocal": lambda x: 1 / x,
    "square": lambda x: x**2,
    "sqrt": sqrt,
    "rsqrt": lambda x: x**-_HALF,
    "abs": absolute,
    "sign": lambda x: by_sign(x, -1, 0, 1),
    "maximum": maximum,
    "minimum": minimum,
    "fmax": maximum,
    "fmin": minimum,
    "floor_divide": lambda x, y: quantized(x / y, None, "down"),
    "remainder": lambda x, y: x - quantized(x / y, None, "down") * y,
    "fmod": lambda x, y: x - quantized(x / y, None, "zero") * y,
    "exp": exp,
    "exp2": lambda x: 2**x,
    "expm1": expm1,
    "log": log,
    "log2": lambda x: log(x) / log(2),
    "log10": lambda x: log(x) / log(10),
    "log1p": log1p,
    "logaddexp": logaddexp,
    "sin": sin,
    "cos": cos,
    "tan": lambda x: sin(x) / cos(x),
    "tanh": tanh,
    "sinh": lambda x: (expm1(x) - expm1(-x)) / 2,
    "cosh": lambda x: (exp(x) + exp(-x)) / 2,
    "asinh": asinh,
    "acosh": acosh,
    "atanh": atanh,
    "hypot": lambda x, y: sqrt(x**2 + y**2),
    "erf": erf,
    "erfc": erfc,
    "sigmoid": sigmoid,
    "round": lambda x: quantized(x, None),
    "floor": lambda x: quantized(x, None, "down"),
    "ceil": lambda x: quantized(x, None, "up"),
    "trunc": lambda x: quantized(x, None, "zero"),
    "lt": partial(_compared, (1, 0, 0)),
    "le": partial(_compared, (1, 1, 0)),
    "eq": partial(_compared, (0, 1, 0)),
    "ne": partial(_compared, (1, 0, 1)),
    "ge": partial(_compared, (0, 1, 1)),
    "gt": partial(_compared, (0, 0, 1)),
    "logical_not": lambda x: where(truth(x), 0, 1),
    "logical_and": lambda x, y: where(truth(x), truth(y), 0),
    "logical_or": lambda x, y: where(truth(x), 1, truth(y)),
    "logical_xor": lambda x, y: where(truth(x), where(truth(y), 0, 1), truth(y)),
    # Where a value is not finite, nothing that is computed from it is decided.
    "isnan": lambda x: by_sign(x, 0, 0, 0),
    "isinf": lambda x: by_sign(x, 0, 0, 0),
    "isfinite": lambda x: by_sign(x, 1, 1, 1),
}
ELEMENTWISE = {name: _on_tensors(each) for name, each in _ELEMENTWISE.items()}


# Along axes


def _reduction(name: str) -> Function:
    """The built-in op always keeps its axes, so that `idioms` has one form to look for."""

    def reduce(x: Any, dim: Any = None, keepdim: bool = False, **attributes: Any) -> Tensor:
        axes = reduced_axes((x := lift(x)).ndim, dim)
        kept = built_in(name, x, dim=axes, keepdim=True, **attributes)
        return reshape(kept, kept.shape if keepdim else np.delete(x.shape, axes).tolist())

    return reduce


total, mean, var, greatest, logsumexp = map(_reduction, ("sum", "mean", "var", "max", "logsumexp"))


def least(x: Any, dim: Any = None, keepdim: bool = False) -> Tensor:
    return -greatest(-lift(x), dim, keepdim)


def softmax(x: Any, dim: int, name: str = "softmax") -> Tensor:
    return built_in(name, x := lift(x), dim=axis_of(x.ndim, dim))


def norm(x: Any, order: Any = 2, dim: Any = None, keepdim: bool = False) -> Tensor:
    if abs(order) == math.inf:
        return (greatest if order > 0 else least)(absolute(x), dim, keepdim)
    if not order:
        return total(truth(x), dim, keepdim)
    terms = lift(x) ** 2 if order == 2 else absolute(x) ** order
    return lift(total(terms, dim, keepdim) ** (1 / Fraction(order)))


def rearranged(function: Callable[..., Any], *sources: Any) -> Tensor:
    """By a function of NumPy arrays that only moves elements, or fills in zeros."""
    tensors = list(map(lift, sources))
    return moved(tensors, function(*numbered(tensors)))


def stack(parts: Sequence[Any]) -> Tensor:
    return rearranged(lambda *arrays: np.stack(np.broadcast_arrays(*arrays)), *parts)


def cumsum(x: Any, dim: int) -> Tensor:
    """A product with a triangle of ones, whose sums may be taken in any order."""
    if not (x := lift(x)).shape or x.shape[dim] < 2:
        return lift(x)
    labels, length = list[Hashable](range(x.ndim)), x.shape[dim]
    triangle = node("triangle", (), None, (length, length))
    result = [*labels]
    result[dim] = "after"
    return contract(x, triangle, (labels, ("after", labels[dim]), result))


def scan(combine: Function, x: Any, dim: int) -> Tensor:
    """For a product or a maximum, whose count of roundings does not depend on the order."""

    def part(start: int, end: int) -> Tensor:
        return rearranged(lambda each: each.take(range(start, end), dim), x)

    length = ((x := lift(x)).shape or (1,))[dim]
    for step in (2**at for at in range(max(length - 1, 0).bit_length())):
        later = combine(part(step, length), part(0, length - step))
        x = rearranged(lambda *both: np.concatenate(both, dim), part(0, step), later)
    return lift(x)


def product(x: Any, dim: Any = None, keepdim: bool = False) -> Tensor:
    axes, shape = reduced_axes((x := factors(x)).ndim, dim), x.shape
    for axis in axes:
        while (length := x.shape[axis]) != 1:
            halves = [np.arange(at, max(length + length % 2, 2), 2) for at in (0, 1)]
            x = math.prod(rearranged(partial(_or_last, at, axis), x, 1) for at in halves)
    return x if keepdim else reshape(x, np.delete(shape, axes).tolist())


def _or_last(places: Any, axis: int, values: Any, other: Any) -> Any:
    padding = [(0, 2 * (at == axis)) for at in range(values.ndim)]
    return np.pad(values, padding, constant_values=other).take(places, axis)


# Products


def einsum(
    operands: Sequence[Any], labels: Sequence[Sequence[Hashable]], result: Sequence[Hashable]
) -> Tensor:
    """From left to right."""
    terms = [_diagonal(lift(x), list(names)) for x, names in zip(operands, labels, strict=True)]

    def needed(others: Sequence[tuple[Tensor, list[Hashable]]]) -> set[Hashable]:
        long = (
            name
            for x, names in others
            for name, size in zip(names, x.shape, strict=True)
            if size != 1
        )
        return {*result, *long}

    def summed(x: Tensor, names: list[Hashable], kept: set[Hashable]) -> Tensor:
        alone = [at for at, name in enumerate(names) if name not in kept and x.shape[at] != 1]
        return total(x, alone, True) if alone else x

    (left, names), *rest = terms
    while rest:
        (right, its), *rest = rest
        kept = needed(rest)
        left = summed(left, names, kept | needed([(right, its)]))
        right = summed(right, its, kept | needed([(left, names)]))
        both = [x for x in dict.fromkeys([*names, *its]) if x in kept] if rest else [*result]
        left, names = contract(left, right, (names, its, both)), both
    left = summed(left, names, {*result})
    order = [names.index(each) for each in (*result, *(x for x in names if x not in result))]
    return reshape(permute(left, order), [left.shape[at] for at in order[: len(result)]])


def _diagonal(x: Tensor, names: list[Hashable]) -> tuple[Tensor, list[Hashable]]:
    if len(distinct := list(dict.fromkeys(names))) < len(names):
        places = list(map(distinct.index, names))
        x = rearranged(lambda array: np.einsum(array, places, range(len(distinct))), x)
    return x, distinct


def written_einsum(equation: str, operands: Sequence[Any]) -> Tensor:
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    labels = []
    for text, each in zip(given.split(","), map(lift, operands), strict=True):
        before, dots, after = text.partition("...")
        labels.append(
            [*before, *range(len(before + after) - each.ndim, 0 if dots else -each.ndim), *after]
        )
    batch = sorted({x for each in labels for x in each if isinstance(x, int)})
    once = "".join(sorted(x for x in given if x.isalpha() and given.count(x) == 1))
    before, dots, after = (wanted if arrow else "..." + once).partition("...")
    return einsum(operands, labels, [*before, *(batch if dots else ()), *after])


def matmul(left: Any, right: Any) -> Tensor:
    ranks = lift(left).ndim, lift(right).ndim
    rows, columns = "i" * (ranks[0] > 1), "j" * (ranks[1] > 1)
    return written_einsum(f"...{rows}k,...k{columns}->...{rows}{columns}", (left, right))
