"""What each primitive of jax means in a graph.

A rule takes the operands, and the parameters that it needs by name. A floating operand is a tensor.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax

from truestep.adapters.references import functions as f
from truestep.adapters.references import graph
from truestep.adapters.references.graph import Tensor, Untraceable, built_in, lift, reshape
from truestep.adapters.references.recording import Recording
from truestep.core.shapes import Shape
from truestep.judge.arrays import Array

# They only move elements. Each has the places of the operands that hold those, or None for all.
MOVES = {
    **dict.fromkeys(("concatenate", "stack", "pad", "rev", "tile")),
    "gather": (0,),
    "scatter": (0, 2),
    "dynamic_update_slice": (0, 1),
}
CHOICES = ("top_k", "sort", "argmax", "argmin")  # their rules take the recording first
# On integers these mean what no rule here says.
NOT_ON_INTEGERS = ("div", "and", "or", "xor", "not", "reduce_and", "reduce_or")


def part(x: Any, starts: Sequence[int], shape: Shape, steps: Sequence[int] | None = None) -> Tensor:
    whole = (x := lift(x)).shape
    strides = [math.prod(whole[at + 1 :]) for at in range(len(whole))]
    offset = sum(int(at) * stride for at, stride in zip(starts, strides, strict=True))
    strides = [stride * step for stride, step in zip(strides, steps or [1] * x.ndim, strict=True)]
    return graph.strided(x, shape, strides, offset)


def _slice(x: Any, *, start_indices: Any, limit_indices: Any, strides: Any) -> Tensor:
    ranges = map(range, start_indices, limit_indices, strides or [1] * x.ndim)
    return part(x, start_indices, tuple(map(len, ranges)), strides)


def _dynamic_slice(x: Any, *starts: Any, slice_sizes: Shape) -> Tensor:
    last = np.subtract(x.shape, slice_sizes)
    return part(
        x, np.clip([int(f.known_index(at)) for at in starts], 0, last).tolist(), slice_sizes
    )


def _split(x: Any, *, sizes: Any, axis: int) -> list[Tensor]:
    is_along = np.arange(x.ndim) == axis
    return [
        part(x, is_along * (end - size), tuple(np.where(is_along, size, x.shape).tolist()))
        for end, size in zip(np.cumsum(sizes), sizes, strict=True)
    ]


def _unstack(x: Any, *, axis: int) -> list[Tensor]:
    return [_squeeze(y, dimensions=[axis]) for y in _split(x, sizes=[1] * x.shape[axis], axis=axis)]


def _squeeze(x: Any, *, dimensions: Any) -> Tensor:
    return reshape(lift(x), [size for at, size in enumerate(x.shape) if at not in dimensions])


def _reshape(x: Any, *, new_sizes: Shape, dimensions: Any) -> Tensor:
    return reshape(graph.permute(lift(x), dimensions) if dimensions else lift(x), new_sizes)


def _broadcast(x: Any, *, shape: Shape, broadcast_dimensions: Any) -> Any:
    """It repeats no element, so that a mask stays as small as it was written."""
    own = graph.unspread(x) if isinstance(x, Tensor) else x
    sizes = dict(zip(broadcast_dimensions[::-1], own.shape[::-1], strict=False))
    padded = [sizes.get(at, 1) for at in range(len(shape))]
    if isinstance(own, Tensor):
        fits = math.prod(shape) > own.size and tuple(padded[len(shape) - own.ndim :]) == own.shape
        return graph.spread(own if fits else reshape(own, padded), shape)
    return np.broadcast_to(own.reshape(padded), shape)


def _iota(*, shape: Shape, dimension: int) -> Any:
    return _broadcast(
        lift(np.arange(shape[dimension])), shape=shape, broadcast_dimensions=(dimension,)
    )


def _select(which: Any, *cases: Any) -> Tensor:
    if len(cases) == 2:
        return f.where(which, cases[1], cases[0])
    found = lift(cases[0])
    for at, each in enumerate(cases[1:], 1):
        found = f.where(f.known_index(which) >= at, each, found)
    return found


def _equality(name: str, x: Any, y: Any) -> Tensor:
    """`isnan` compares a value with itself, which rounding cannot make unequal."""
    if x is y and graph.values_of(lift(x)) is None:
        return f.ELEMENTWISE["isfinite" if name == "eq" else "isnan"](x)
    return f.ELEMENTWISE[name](x, y)


def _small(x: Any) -> Tensor:
    """So that a tensor of zeros, as flax takes from the input of an RMS norm, adds nothing."""
    return graph.unspread(lift(x))


def _absolute(x: Any) -> Tensor:
    """`logsumexp` takes that of its sum, which would hide the idiom."""
    own = x.arguments[0] if x.op == "reshape" else x
    return lift(x) if own.op == "sum" and own.arguments[0].op == "exp" else f.absolute(x)


def _round(x: Tensor, *, rounding_method: Any) -> Tensor:
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        return f.quantized(x, None)
    return f.by_sign(x, -1, 0, 1) * f.quantized(f.absolute(x) + 0.5, None, "down")


def _converted(x: Any, *, new_dtype: Any, operand_dtype: Any) -> Any:
    """XLA saturates an integer."""
    result = f.cast(x, operand_dtype, new_dtype)
    if result is not x and new_dtype.kind != "b" and jax.numpy.issubdtype(new_dtype, np.integer):
        limits = jax.numpy.iinfo(new_dtype)
        return f.clamp(result, limits.min, limits.max) if limits.bits < 32 else result
    return result


def _reduce_precision(x: Tensor, *, exponent_bits: int, mantissa_bits: int) -> Tensor:
    if exponent_bits + mantissa_bits < 8:
        raise Untraceable("it quantises; cast to a dtype instead")
    return x


def _reduction(function: f.Function) -> f.Function:
    return lambda x, *, axes: function(x, tuple(map(int, axes))) if axes else lift(x)


def _running(function: f.Function) -> f.Function:
    def rule(x: Any, *, axis: int, reverse: bool) -> Tensor:
        flip = partial(f.rearranged, partial(np.flip, axis=axis))
        return flip(function(flip(x), axis)) if reverse else function(x, axis)

    return rule


def _dot(left: Any, right: Any, *, dimension_numbers: Any) -> Tensor:
    (summed, its_summed), (batch, its_batch) = dimension_numbers
    shared = dict(zip((*its_summed, *its_batch), (*summed, *batch), strict=True))
    own, its = range(left.ndim), [shared.get(at, left.ndim + at) for at in range(right.ndim)]
    free = [each for each in (*own, *its) if each not in shared.values()]
    return f.einsum((left, right), (own, its), [*batch, *free])


def _added_at(
    sign: int, x: Any, indices: Any, updates: Any, *, dimension_numbers: Any, mode: Any
) -> Tensor:
    """Its transpose takes, for each update, the number of the element that gets it."""
    add = partial(lax.scatter_add, dimension_numbers=dimension_numbers, mode=mode)
    with jax.enable_x64(True):
        back = jax.vjp(
            partial(add, np.zeros(x.shape), f.known_index(indices)), np.zeros(updates.shape)
        )[1]
        numbers = np.asarray(back(graph.numbered([lift(x)])[0].astype(float))[0]).astype(np.int64)
    kept = f.rearranged(lambda each: each[numbers > 0], updates)
    added = graph.scatter(kept, numbers[numbers > 0] - 1, x.shape)
    return lift(x) + (added if sign > 0 else -added)


# Windows


def _padded(numbers: Array, padding: Any, dilation: Any) -> Array:
    config = [(low, high, step - 1) for (low, high), step in zip(padding, dilation, strict=True)]
    return np.asarray(lax.pad(numbers.astype(np.int32), np.int32(0), config))


def _convolution(
    x: Any,
    weight: Any,
    *,
    window_strides: Any,
    padding: Any,
    lhs_dilation: Any,
    rhs_dilation: Any,
    dimension_numbers: Any,
    feature_group_count: int,
    batch_group_count: int,
) -> Tensor:
    if (rank := x.ndim - 2) > 2 or batch_group_count > 1:
        raise Untraceable("three axes of space, or groups of the batch")
    x, weight = map(graph.permute, map(lift, (x, weight)), dimension_numbers)
    if {*lhs_dilation} - {1} or any(low != high or low < 0 for low, high in padding):
        spaced = partial(_padded, padding=[(0, 0)] * 2 + [*padding], dilation=(1, 1, *lhs_dilation))
        x, padding = f.rearranged(spaced, x), [(0, 0)] * rank
    ones = (1,) * (2 - rank)
    result = built_in(
        "conv2d",
        *(reshape(each, (*each.shape[:2], *ones, *each.shape[2:])) for each in (x, weight)),
        stride=(*ones, *window_strides),
        padding=(0,) * (2 - rank) + tuple(int(low) for low, _ in padding),
        dilation=(*ones, *rhs_dilation),
        groups=feature_group_count,
    )
    result = reshape(result, (*result.shape[:2], *result.shape[4 - rank :]))
    return graph.permute(result, np.argsort(dimension_numbers.out_spec).tolist())


def _pooled(
    reduce: f.Function,
    x: Any,
    *,
    window_dimensions: Any,
    window_strides: Any,
    padding: Any,
    base_dilation: Any,
    window_dilation: Any,
) -> Tensor:
    """Windows that hold as many elements are reduced together, so no value stands for padding."""
    numbers = _padded(graph.numbered([x := lift(x)])[0], padding, base_dilation)
    spans = [(n - 1) * step + 1 for n, step in zip(window_dimensions, window_dilation, strict=True)]
    steps = tuple(slice(None, None, each) for each in (*window_strides, *window_dilation))
    windows = np.lib.stride_tricks.sliding_window_view(numbers, spans)[steps]
    rows = windows.reshape(-1, math.prod(window_dimensions))
    counts, parts = np.count_nonzero(rows, 1), []
    for count in np.unique(counts):
        cells = (own := rows[counts == count])[own > 0].reshape(len(own), count)
        if not count and reduce is not f.total:
            raise Untraceable("a window that holds only padding")
        parts.append(reduce(graph.moved([x], cells), 1))
    places = np.argsort(np.argsort(counts, kind="stable"))
    return graph.moved(parts, places.reshape(windows.shape[: x.ndim]) + 1)


# Choices


def _top(recording: Recording, x: Tensor, *, k: int, axis: int = -1) -> Any:
    return recording.ranked(x, axis % x.ndim, k)


def _place(largest: bool, recording: Recording, x: Tensor, *, axes: Any) -> Array:
    return recording.ranked(x, axes[0], 1, largest)[1].squeeze(axes[0])


def _sort(recording: Recording, key: Any, *others: Any, dimension: int, num_keys: int) -> Any:
    if num_keys > 1:
        raise Untraceable("several keys")
    if isinstance(key, Tensor):
        order = recording.ranked(key, dimension, key.shape[dimension], largest=False)[1]
    else:
        order = np.argsort(key, dimension, kind="stable")
    taken = partial(np.take_along_axis, indices=order, axis=dimension)
    return [f.rearranged(taken, each) for each in (key, *others)]


def _logaddexp(x: Any, y: Any) -> Tensor:
    return f.softplus(x, threshold=None) if graph.is_number(y, 0) else f.logaddexp(x, y)


# jax's own functions with a custom derivative, whose bodies branch to stay finite.
FUNCTIONS: dict[str, f.Function] = {"relu": f.relu, "logaddexp": _logaddexp}

_RENAMED = {
    "add_any": "add",
    "max": "maximum",
    "min": "minimum",
    "logistic": "sigmoid",
    "rem": "fmod",
    "is_finite": "isfinite",
    "not": "logical_not",
    "and": "logical_and",
    "or": "logical_or",
    "xor": "logical_xor",
}
_SAME = ("copy", "name", "sharding_constraint", "reshard", "layout_constraint")

RULES: dict[str, Callable[..., Any]] = {
    **f.ELEMENTWISE,
    **{name: f.ELEMENTWISE[ours] for name, ours in _RENAMED.items()},
    **dict.fromkeys(_SAME, lambda x: x),
    **dict.fromkeys(("optimization_barrier", "device_put"), lambda *operands: operands),
    "add": lambda x, y: _small(x) + _small(y),
    "sub": lambda x, y: _small(x) - _small(y),
    "eq": partial(_equality, "eq"),
    "ne": partial(_equality, "ne"),
    "abs": _absolute,
    "round": _round,
    "integer_pow": lambda x, *, y: x**y,
    "clamp": lambda low, x, high: f.clamp(x, low, high),
    "select_n": _select,
    "stop_gradient": f.stop_gradient,
    "convert_element_type": _converted,
    "reduce_precision": _reduce_precision,
    "iota": _iota,
    "empty": lambda: lift(math.nan),
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "squeeze": _squeeze,
    "transpose": lambda x, *, permutation: graph.permute(lift(x), list(map(int, permutation))),
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
    "split": _split,
    "unstack": _unstack,
    "scatter-add": partial(_added_at, 1),
    "scatter-sub": partial(_added_at, -1),
    "reduce_sum": _reduction(f.total),
    "reduce_prod": _reduction(f.product),
    **dict.fromkeys(("reduce_max", "reduce_or"), _reduction(f.greatest)),
    **dict.fromkeys(("reduce_min", "reduce_and"), _reduction(f.least)),
    "cumsum": _running(f.cumsum),
    "cumprod": _running(partial(f.scan, f.ELEMENTWISE["mul"])),
    "cummax": _running(partial(f.scan, f.maximum)),
    "cummin": _running(partial(f.scan, f.minimum)),
    "cumlogsumexp": _running(partial(f.scan, f.logaddexp)),
    "dot_general": _dot,
    "conv_general_dilated": _convolution,
    "reduce_window_sum": partial(_pooled, f.total),
    "reduce_window_max": partial(_pooled, f.greatest),
    "reduce_window_min": partial(_pooled, f.least),
    "top_k": _top,
    "sort": _sort,
    "argmax": partial(_place, True),
    "argmin": partial(_place, False),
}
