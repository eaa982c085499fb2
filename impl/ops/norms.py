"""Norms. Variances take two passes, and float32 takes its statistics in float64."""

from collections.abc import Callable

import numpy as np

from truestep.core.families import normalized_shape as trailing_shape
from truestep.impl.numbers import Array
from truestep.impl.ops.arrays import Axes, average, constant, widened
from truestep.impl.ops.calling import Real, Sizes, op, vjp
from truestep.impl.ops.kernels import Linearized

__all__ = [
    "batch_norm", "batch_norm_vjp", "group_norm", "group_norm_vjp", "layer_norm", "layer_norm_vjp",
    "rms_norm", "rms_norm_vjp",
]  # fmt: skip

# A normalized input, and the function from its cotangent to the input's.
Normalized = tuple[Array, Callable[[Array], Array]]


def _normalized(input: Array, axes: Axes, eps: Real, centered: bool) -> Normalized:
    def deviation(values: Array) -> Array:
        return values - average(values, axes) if centered else values

    x = deviation(widened(input))
    spread = np.sqrt(average(x * x, axes) + constant(eps, x))
    unit = x / spread
    return unit, lambda u: (deviation(u) - unit * average(u * unit, axes)) / spread


def _affine(normalized: Normalized, weight: Array | None, bias: Array | None) -> Linearized:
    """With pullbacks for the input, the weight and the bias."""
    unit, pullback = normalized

    def weighted(values: Array) -> Array:
        return values if weight is None else values * weight

    return Linearized(
        weighted(unit) if bias is None else weighted(unit) + bias,
        lambda u: pullback(weighted(widened(u))),
        lambda u: u * unit,
        widened,
    )


def _trailing_axes(given: Sizes | None, *inputs: Array | None) -> Axes:
    shapes = [None if each is None else each.shape for each in inputs]
    return tuple(range(-len(trailing_shape(shapes, {"normalized_shape": given})), 0))


@op
def layer_norm(
    input: Array,
    normalized_shape: Sizes | None = None,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: Real = 1e-5,
) -> Linearized:
    """(input − mean)/√(variance + eps)·weight + bias, over the trailing axes."""
    axes = _trailing_axes(normalized_shape, input, weight, bias)
    return _affine(_normalized(input, axes, eps, centered=True), weight, bias)


@op
def rms_norm(
    input: Array, normalized_shape: Sizes | None = None, weight: Array | None = None, *, eps: Real
) -> Linearized:
    """input/√(mean(input²) + eps)·weight, over the trailing axes."""
    axes = _trailing_axes(normalized_shape, input, weight)
    result = _affine(_normalized(input, axes, eps, centered=False), weight, None)
    return Linearized(result.value, *result.pullbacks[:2])


@op
def batch_norm(
    input: Array,
    running_mean: Array | None = None,
    running_var: Array | None = None,
    weight: Array | None = None,
    bias: Array | None = None,
    training: bool = False,
    *,
    eps: Real = 1e-5,
) -> Linearized:
    """As `layer_norm`, for each channel of (N, C, …). The running statistics are only read."""
    last = np.moveaxis(input, 1, -1)  # so that what belongs to a channel broadcasts
    if training or running_mean is None or running_var is None:
        normalized = _normalized(last, tuple(range(last.ndim - 1)), eps, centered=True)
    else:
        x = widened(last)
        spread = np.sqrt(widened(running_var) + constant(eps, x))
        normalized = (x - running_mean) / spread, lambda u: u / spread
    result = _affine(normalized, weight, bias)
    by_input, *by_affine = result.pullbacks
    assert by_input is not None
    return Linearized(
        np.moveaxis(result.value, -1, 1),
        lambda u: np.moveaxis(by_input(u), -1, 1),
        None,
        None,
        *by_affine,
        prepare=lambda u: np.moveaxis(u, 1, -1),
    )


@op
def group_norm(
    input: Array,
    num_groups: int,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: Real = 1e-5,
) -> Linearized:
    """As `layer_norm`, for each sample's groups of adjacent channels in (N, C, …)."""
    groups = len(input), num_groups, -1
    unit, pullback = _normalized(input.reshape(groups), (2,), eps, centered=True)

    def last(values: Array) -> Array:
        return np.moveaxis(values.reshape(input.shape), 1, -1)

    def by_input(u: Array) -> Array:
        return pullback(np.moveaxis(u, -1, 1).reshape(groups)).reshape(input.shape)

    result = _affine((last(unit), by_input), weight, bias)
    return Linearized(np.moveaxis(result.value, -1, 1), *result.pullbacks, prepare=last)


layer_norm_vjp = vjp(layer_norm)
rms_norm_vjp = vjp(rms_norm)
batch_norm_vjp = vjp(batch_norm)
group_norm_vjp = vjp(group_norm)
