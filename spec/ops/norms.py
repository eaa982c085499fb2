"""Layer, RMS, batch and group normalisation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from truestep.core import families
from truestep.core.op_table import OPS
from truestep.core.shapes import Shape
from truestep.spec.arithmetic.expression import Expression
from truestep.spec.arithmetic.forms import (
    any_of,
    extra_roundings,
    in_accumulator_range,
    no_reassociation,
    undecided_unless,
)
from truestep.spec.arithmetic.primitives import maximum, rsqrt, sqrt
from truestep.spec.arithmetic.tensors import count_of, dot, mean, reshape, squared_deviations, total
from truestep.spec.ops.op import Gradients, Optional
from truestep.spec.ops.own import define_op

# The roundings that x and the mean may each meet before they cancel. In x·a + (bias − mean·a), the
# mean meets a product and an addition. The VJP has the same form, with one more product.
_FOLDED, _FOLDED_IN_VJP = 2, 3


@define_op(OPS["layer_norm"])
def layer_norm(
    x: Expression,
    weight: Optional,
    bias: Optional,
    *,
    normalized_shape: Shape | None,
    eps: Expression,
) -> Expression:
    rows = _row_shape(x, normalized_shape, weight, bias)
    return _affine(_standardized(x, rows, eps), weight, bias)


@define_op(OPS["rms_norm"])
def rms_norm(
    x: Expression, weight: Optional, *, normalized_shape: Shape | None, eps: Expression
) -> Expression:
    rows = _row_shape(x, normalized_shape, weight)
    return _affine(x / sqrt(mean(x**2, rows) + eps), weight, None)


@define_op(OPS["batch_norm"])
def batch_norm(x: Expression, *others: Optional, training: bool, eps: Expression) -> Expression:
    """In training it takes the statistics of the batch, and else the running ones."""
    channels, (running_mean, running_var, weight, bias) = _per_channel(x, others)
    if training or running_mean is None or running_var is None:
        return _affine(_standardized(x, channels, eps), weight, bias)
    return _affine((x - running_mean) / sqrt(running_var + eps), weight, bias)


@define_op(OPS["group_norm"])
def group_norm(x: Expression, *affine: Optional, num_groups: int, eps: Expression) -> Expression:
    """Each sample's group of adjacent channels has statistics of its own."""
    grouped, groups, (weight, bias) = _in_groups(x, affine, num_groups)
    return reshape(_affine(_standardized(grouped, groups, eps), weight, bias), x.shape)


def _standardized(x: Expression, shape: Shape, eps: Expression) -> Expression:
    deviations = x - mean(x, shape)
    return deviations / sqrt(mean(deviations**2, shape) + eps)


def _affine(x: Expression, weight: Optional, bias: Optional) -> Expression:
    scaled = x if weight is None else x * weight
    return scaled if bias is None else scaled + bias


def _row_shape(x: Expression, normalized_shape: Shape | None, *affine: Optional) -> Shape:
    shapes = [None if each is None else each.shape for each in (x, *affine)]
    rank = len(families.normalized_shape(shapes, {"normalized_shape": normalized_shape}))
    return (*x.shape[:-rank], *[1] * rank)


def _per_channel(x: Expression, vectors: Sequence[Optional]) -> tuple[Shape, list[Optional]]:
    shape = (x.shape[1], *[1] * (len(x.shape) - 2))
    return shape, [None if each is None else reshape(each, shape) for each in vectors]


def _in_groups(
    x: Expression, vectors: Sequence[Optional], count: int
) -> tuple[Expression, Shape, list[Optional]]:
    """Along the axes (sample, group, channel, position), with the shape of the statistics."""
    channels = count, x.shape[1] // count
    grouped = reshape(x, (x.shape[0], *channels, math.prod(x.shape[2:])))
    laid = [None if each is None else reshape(each, (*channels, 1)) for each in vectors]
    return grouped, (x.shape[0], count, 1, 1), laid


# Admitted forms and VJPs


@dataclass(frozen=True)
class _Norm:
    """(x − mean)·r·weight + bias, with r = 1/√(variance + ε). All of them broadcast to `x`."""

    x: Expression
    mean: Optional
    r: Expression
    weight: Optional
    bias: Optional
    is_fixed: bool = False  # the statistics do not depend on x

    def output(self) -> Expression:
        """Also as x·a + (bias − mean·a), where the bias meets one more addition."""
        result = self._weighted(self._deviations(_FOLDED) * self.r)
        if self.bias is not None:
            result = result + (self.bias if self.mean is None else extra_roundings(self.bias, 1))
        if self.mean is not None:
            apart = self._weighted(self._size() * self.r)
            result = undecided_unless(
                result, apart + (apart if self.bias is None else apart + self.bias)
            )
        return in_accumulator_range(result)

    def gradients(self, u: Expression) -> tuple[Expression, Optional, Optional]:
        """Of x, the weight and the bias. Kernels take Σg·(x − mean) as Σg·x − mean·Σg."""
        d = self._deviations(_FOLDED_IN_VJP, count_of(self.x, self.r.shape))
        by_weight = None if self.weight is None else self._by_weight(u, d, self.weight.shape)
        by_bias = None if self.bias is None else total(u, self.bias.shape)
        if self.is_fixed:
            by_x = self._weighted(u * self.r)
        else:
            by_x = self._by_x(self._weighted(u), d)
            if self.weight is not None and self.weight.shape == self.r.shape:
                by_x = any_of(by_x, self._by_x(u, d) * self.weight)
        return in_accumulator_range(by_x), by_weight, by_bias

    def _by_weight(self, u: Expression, d: Expression, shape: Shape) -> Expression:
        result = total(u * d * self.r, shape)
        if shape == self.r.shape:
            result = any_of(result, total(u * d, shape) * self.r)
        if self.mean is not None:
            result = undecided_unless(
                result, total(2 * u * self._size() * maximum(self.r, 1), shape)
            )
        return in_accumulator_range(result)

    def _by_x(self, g: Expression, d: Expression) -> Expression:
        """r·(g − mean(g) − x̂·mean(g·x̂)), with x̂ = d·r. Without a mean, mean(g) drops out."""
        r, shape, n = self.r, self.r.shape, count_of(self.x, self.r.shape)
        moment = total(g * d, shape)
        along_x = any_of(d * r * r * total(g * d * r, shape) / n, d * moment * r * r * r / n)
        scaled = g * r - along_x
        if self.mean is None:
            return scaled
        # Automatic differentiation centres the whole gradient, not g alone.
        forms = scaled - total(g, shape) * r / n, scaled - total(scaled, shape) / n
        size = 2 * self._size()
        return undecided_unless(any_of(*forms), total(g * size, shape), size * moment * r * r * r)

    def _deviations(self, roundings: int, additions: int = 0) -> Expression:
        if self.mean is None:
            return self.x
        return no_reassociation(
            extra_roundings(self.x, roundings, additions)
            - extra_roundings(self.mean, roundings, additions)
        )

    def _size(self) -> Expression:
        """Where x and the mean are scaled apart, a product of this size must not overflow."""
        assert self.mean is not None
        return maximum(abs(self.x), abs(self.mean))

    def _weighted(self, value: Expression) -> Expression:
        return value if self.weight is None else value * self.weight


def _standardizing(
    x: Expression, shape: Shape, eps: Expression, weight: Optional, bias: Optional
) -> _Norm:
    centre = mean(x, shape)
    squares = squared_deviations(x, no_reassociation(x - centre), shape)
    return _Norm(x, centre, rsqrt(squares / count_of(x, shape) + eps), weight, bias)


def _layer(
    x: Expression, weight: Optional, bias: Optional, normalized_shape: Shape | None, eps: Expression
) -> _Norm:
    return _standardizing(x, _row_shape(x, normalized_shape, weight, bias), eps, weight, bias)


@layer_norm.define_forms
def _layer_norm_forms(
    x: Expression, weight: Optional, bias: Optional, **attributes: Any
) -> Expression:
    return _layer(x, weight, bias, **attributes).output()


@layer_norm.define_vjp
def _layer_norm_vjp(
    cotangent: Expression, x: Expression, weight: Optional, bias: Optional, **attributes: Any
) -> Gradients:
    return _layer(x, weight, bias, **attributes).gradients(cotangent)


def _rms(x: Expression, weight: Optional, normalized_shape: Shape | None, eps: Expression) -> _Norm:
    shape = _row_shape(x, normalized_shape, weight)
    return _Norm(x, None, rsqrt(dot(x, x, shape) / count_of(x, shape) + eps), weight, None)


@rms_norm.define_forms
def _rms_norm_forms(x: Expression, weight: Optional, **attributes: Any) -> Expression:
    return _rms(x, weight, **attributes).output()


@rms_norm.define_vjp
def _rms_norm_vjp(
    cotangent: Expression, x: Expression, weight: Optional, **attributes: Any
) -> Gradients:
    return _rms(x, weight, **attributes).gradients(cotangent)[:2]


def _batch(x: Expression, *per_channel: Optional, training: bool, eps: Expression) -> _Norm:
    shape, (centre, variance, weight, bias) = _per_channel(x, per_channel)
    if training or variance is None:
        return _standardizing(x, shape, eps, weight, bias)
    return _Norm(x, centre, rsqrt(variance + eps), weight, bias, is_fixed=True)


@batch_norm.define_forms
def _batch_norm_forms(x: Expression, *per_channel: Optional, **attributes: Any) -> Expression:
    return _batch(x, *per_channel, **attributes).output()


@batch_norm.define_vjp
def _batch_norm_vjp(
    cotangent: Expression, x: Expression, *per_channel: Optional, **attributes: Any
) -> Gradients:
    by_x, *affine = _batch(x, *per_channel, **attributes).gradients(cotangent)
    return (
        by_x,
        None,
        None,
        *(None if each is None else reshape(each, x.shape[1:2]) for each in affine),
    )


def _group(x: Expression, *affine: Optional, num_groups: int, eps: Expression) -> _Norm:
    grouped, groups, (weight, bias) = _in_groups(x, affine, num_groups)
    return _standardizing(grouped, groups, eps, weight, bias)


@group_norm.define_forms
def _group_norm_forms(x: Expression, *affine: Optional, **attributes: Any) -> Expression:
    return reshape(_group(x, *affine, **attributes).output(), x.shape)


@group_norm.define_vjp
def _group_norm_vjp(
    cotangent: Expression, x: Expression, *affine: Optional, **attributes: Any
) -> Gradients:
    norm = _group(x, *affine, **attributes)
    by_x, *others = norm.gradients(reshape(cotangent, norm.x.shape))
    return reshape(by_x, x.shape), *(y if y is None else reshape(y, x.shape[1:2]) for y in others)
