"""What each ufunc and function of NumPy means in a graph.

A rule takes NumPy's arguments under NumPy's names. A call with one that it lacks is refused.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from truestep.adapters.references import functions as f
from truestep.adapters.references import graph
from truestep.adapters.references.graph import Tensor, Untraceable, lift, reshape
from truestep.adapters.references.recording import Recording
from truestep.core.shapes import axis_of
from truestep.judge.arrays import Array

Rule = Callable[..., Any]

# They only move the elements of their first argument, and fill in zeros.
MOVES = frozenset(
    """reshape ravel transpose matrix_transpose swapaxes moveaxis rollaxis squeeze expand_dims
    broadcast_to atleast_1d atleast_2d atleast_3d flip fliplr flipud rot90 roll tile repeat copy
    concatenate stack hstack vstack dstack column_stack split array_split hsplit vsplit dsplit
    unstack take take_along_axis delete diagonal diag tril triu sliding_window_view
    """.split()  # noqa: SIM905
)
COSTLY = ("matmul", "dot", "tensordot", "inner", "einsum")  # no real value is ever read from these
CHOICES = ("sort", "argsort", "argmax", "argmin")  # their rules take the recording first
FACTORIES = {"zeros": 0, "ones": 1, "empty": math.nan}  # with `_like` or `like=`
OF_THE_FORM = ("shape", "ndim", "size", "result_type", "can_cast", "iscomplexobj", "isrealobj")

_RENAMED = {
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "power": "pow",
    "float_power": "pow",
    "negative": "neg",
    "conjugate": "positive",
    "absolute": "abs",
    "fabs": "abs",
    "rint": "round",
    "arcsinh": "asinh",
    "arccosh": "acosh",
    "arctanh": "atanh",
    "less": "lt",
    "less_equal": "le",
    "equal": "eq",
    "not_equal": "ne",
    "greater_equal": "ge",
    "greater": "gt",
    "expit": "sigmoid",
}
# What these ufuncs are on booleans.
ON_BOOLEANS = {
    "add": "logical_or",
    "invert": "logical_not",
    **{f"bitwise_{name}": f"logical_{name}" for name in ("and", "or", "xor")},
}


UFUNCS: dict[str, Rule] = {
    **f.ELEMENTWISE,
    **{name: f.ELEMENTWISE[ours] for name, ours in _RENAMED.items()},
    "logaddexp": lambda x, y: (
        f.softplus(lift(x) + y, threshold=None)
        if graph.is_number(x, 0) or graph.is_number(y, 0)
        else f.logaddexp(x, y)
    ),
    "log_expit": lambda x: -f.softplus(-x, threshold=None),
    "logit": lambda x: f.log(x / (1 - x)),
    "ndtr": lambda x: (1 + f.erf(x / f.sqrt(2))) / 2,
    "matmul": f.matmul,
    "vecdot": lambda x, y: f.written_einsum("...i,...i", (x, y)),
}


def _reduction(function: Rule) -> Rule:
    def rule(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
        return lift(a) if axis == () else function(a, axis, keepdims)

    return rule


def _var(
    a: Any, axis: Any = None, dtype: Any = None, *, ddof: int = 0, keepdims: bool = False
) -> Tensor:
    if axis == () or ddof % 1:
        raise Untraceable("a variance over no axis, or with a fraction for ddof")
    return f.var(a, axis, keepdims, correction=int(ddof))


def _running(function: Rule) -> Rule:
    def rule(a: Any, axis: int | None = None, dtype: Any = None) -> Any:
        return function(reshape(a, [a.size]), 0) if axis is None else function(a, axis)

    return rule


def _norm(x: Tensor, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Tensor:
    if ord not in (None, "fro") and (x.ndim if axis is None else np.size(axis)) != 1:
        raise Untraceable(f"a matrix norm of order {ord}")
    return f.norm(x, 2 if ord in (None, "fro") else ord, axis, keepdims)


def _einsum(subscripts: Any, *operands: Any, optimize: Any = False, dtype: Any = None) -> Tensor:
    if not isinstance(subscripts, str):
        raise Untraceable("lists of axes; write the subscripts as text")
    return f.written_einsum(subscripts, operands)


def _tensordot(a: Any, b: Any, axes: Any = 2) -> Tensor:
    a, b = lift(a), lift(b)
    is_count = isinstance(axes, int)
    own, its = map(np.atleast_1d, (range(-axes, 0), range(axes)) if is_count else axes)
    shared = {int(y) % b.ndim: int(x) % a.ndim for x, y in zip(own, its, strict=True)}
    labels = range(a.ndim), [shared.get(at, a.ndim + at) for at in range(b.ndim)]
    return f.einsum(
        (a, b), labels, [x for each in labels for x in each if x not in shared.values()]
    )


def _dot(axis: int, a: Any, b: Any) -> Tensor:
    a, b = lift(a), lift(b)
    return _tensordot(a, b, (-1, max(axis, -b.ndim))) if a.shape and b.shape else a * b


def _flat(x: Any) -> Tensor:
    return reshape(x := lift(x), [x.size])


def _clip(
    a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Tensor:
    return f.clamp(a, min if a_min is None else a_min, max if a_max is None else a_max)


def _round(a: Tensor, decimals: int = 0) -> Tensor:
    return f.quantized(a * 10.0**decimals, None) / 10.0**decimals


def _pad(array: Any, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0) -> Tensor:
    if mode in ("edge", "reflect", "symmetric", "wrap"):
        return f.rearranged(lambda x: np.pad(x, pad_width, mode), array)
    if mode != "constant":
        raise Untraceable(f"the mode {mode}")
    return f.rearranged(
        lambda x, y: np.pad(x, pad_width, constant_values=y), array, constant_values
    )


def _diff(a: Tensor, n: int = 1, axis: int = -1) -> Tensor:
    for _ in range(n):
        later, earlier = (f.rearranged(partial(np.delete, obj=x, axis=axis), a) for x in (0, -1))
        a = later - earlier
    return a


def _ranked(recording: Recording, a: Tensor, axis: int | None, count: Any, largest: bool) -> Any:
    a, axis = (_flat(a), 0) if axis is None else (a, axis_of(a.ndim, axis))
    return recording.ranked(a, axis, count or a.shape[axis], largest)


def _sorted(
    at: int,
    recording: Recording,
    a: Tensor,
    axis: Any = -1,
    kind: Any = None,
    *,
    stable: Any = None,
) -> Any:
    return _ranked(recording, a, axis, None, False)[at]


def _place(
    largest: bool, recording: Recording, a: Tensor, axis: Any = None, *, keepdims: bool = False
) -> Array:
    """The tracer gives the indices the shape that `keepdims` asks for."""
    return np.asarray(_ranked(recording, a, axis, 1, largest)[1])


_REDUCTIONS = {
    "sum": f.total,
    "mean": f.mean,
    "prod": f.product,
    "max": f.greatest,
    "amax": f.greatest,
    "min": f.least,
    "amin": f.least,
    "any": lambda x, axis, keepdims: f.greatest(f.truth(x), axis, keepdims),
    "all": lambda x, axis, keepdims: f.least(f.truth(x), axis, keepdims),
    "count_nonzero": lambda x, axis, keepdims: f.total(f.truth(x), axis, keepdims),
    "logaddexp.reduce": f.logsumexp,
}
# The function that a ufunc's method is, but for its default axis.
METHODS = {
    "add.reduce": "sum",
    "multiply.reduce": "prod",
    "maximum.reduce": "max",
    "minimum.reduce": "min",
    "logical_or.reduce": "any",
    "logical_and.reduce": "all",
    "logaddexp.reduce": "logaddexp.reduce",
    "add.accumulate": "cumsum",
    "maximum.accumulate": "cummax",
    "multiply.accumulate": "cumprod",
}

FUNCTIONS: dict[str, Rule] = {
    **{name: _reduction(each) for name, each in _REDUCTIONS.items()},
    "var": _var,
    "std": lambda a, axis=None, dtype=None, *, ddof=0, keepdims=False: f.sqrt(
        _var(a, axis, ddof=ddof, keepdims=keepdims)
    ),
    "cumsum": _running(f.cumsum),
    "cumprod": _running(partial(f.scan, f.ELEMENTWISE["mul"])),
    "cummax": _running(partial(f.scan, f.maximum)),
    "norm": _norm,
    "einsum": _einsum,
    "tensordot": _tensordot,
    "dot": partial(_dot, -2),
    "inner": partial(_dot, -1),
    "vdot": lambda a, b: f.matmul(_flat(a), _flat(b)),
    "outer": lambda a, b: _tensordot(_flat(a), _flat(b), 0),
    "trace": lambda a, offset=0, axis1=0, axis2=1: f.total(
        f.rearranged(lambda x: x.diagonal(offset, axis1, axis2), a), -1
    ),
    "where": lambda condition, x, y: f.where(f.truth(condition), x, y),
    "clip": _clip,
    "round": _round,
    "around": _round,
    "real": lambda val: val,
    "nan_to_num": lambda x, *, nan=0, posinf=None, neginf=None: f.by_sign(x, x, x, x),
    "pad": _pad,
    "append": lambda arr, values, axis=None: f.rearranged(
        partial(np.append, axis=axis), arr, values
    ),
    "diff": _diff,
    "sort": partial(_sorted, 0),
    "argsort": partial(_sorted, 1),
    "argmax": partial(_place, True),
    "argmin": partial(_place, False),
}
