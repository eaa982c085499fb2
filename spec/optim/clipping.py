"""Clipping by the global norm (Pascanu, Mikolov and Bengio, 2013): g·min(1, max_norm/‖g‖₂)."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from truestep.core.errors import UsageError, unknown
from truestep.core.options import rational
from truestep.spec.arithmetic.expression import Expression, lift
from truestep.spec.arithmetic.forms import any_of, extra_roundings, in_accumulator_range
from truestep.spec.arithmetic.primitives import by_sign, maximum, sqrt
from truestep.spec.arithmetic.tensors import dot, positions_of, reshape, take, total

# What each dialect adds to the norm before it divides by it.
DIALECTS = {"torch": Fraction(1, 10**6)}


def clip(
    grads: Sequence[Expression], max_norm: Fraction, dialect: str = ""
) -> tuple[list[Expression], Expression]:
    """The clipped gradients, and their norm before clipping."""
    norm, limit = _global_norm(grads), lift(max_norm)
    size = norm + DIALECTS[dialect] if dialect else norm
    divisor, excess = maximum(size, limit), size - limit

    def clipped(grad: Expression) -> Expression:
        scaled = grad * limit / divisor  # code with no branch rounds what it does not clip
        return any_of(by_sign(excess, negative=grad, zero=grad, positive=scaled), scaled)

    return [in_accumulator_range(clipped(each)) for each in grads], in_accumulator_range(norm)


def _global_norm(grads: Sequence[Expression]) -> Expression:
    """Over all elements at once, or as the norm of each tensor's norm."""
    return any_of(_norm(_joined(grads)), _norm(_joined([_norm(_joined([x])) for x in grads])))


def _norm(vector: Expression) -> Expression:
    """The terms may be scaled by the greatest, for three more roundings in the accumulator."""
    squares = any_of(dot(vector, vector, (1,)), total(vector * vector, (1,)))
    return extra_roundings(sqrt(reshape(squares, ())), 0, 3)


def _joined(parts: Sequence[Expression]) -> Expression:
    return take(parts, np.concatenate([each.ravel() for each in positions_of(*parts)]))


def read_max_norm(value: Any) -> Fraction:
    if (number := rational(value, "max_norm")) <= 0:
        raise UsageError(f"max_norm must be above 0, not {value!r}")
    return number


def read_dialect(name: str | None) -> str:
    if name is not None and not (isinstance(name, str) and name in DIALECTS):
        raise unknown("dialect of clip_grad_norm", name, DIALECTS)
    return name or ""
