"""Ops that reduce axes."""

from typing import Any

from truestep.core.shapes import Shape, reduced_axes
from truestep.spec.arithmetic.expression import Expression
from truestep.spec.arithmetic.primitives import broadcast_to, reshape, total


def sum(a: Expression, *, dim: Any, keepdim: bool) -> Expression:
    kept = total(a, _kept_shape(a, dim))
    axes = reduced_axes(len(a.shape), dim)
    rest = tuple(size for axis, size in enumerate(a.shape) if axis not in axes)
    return kept if keepdim else reshape(kept, rest)


def sum_vjp(cotangent: Expression, a: Expression, *, dim: Any, keepdim: bool) -> tuple[Expression]:
    return (broadcast_to(reshape(cotangent, _kept_shape(a, dim)), a.shape),)


def _kept_shape(a: Expression, dim: Any) -> Shape:
    axes = reduced_axes(len(a.shape), dim)
    return tuple(1 if axis in axes else size for axis, size in enumerate(a.shape))
