"""What is done to gradients before a step: accumulation, clipping and dynamic loss scaling."""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from truestep.core.errors import unknown
from truestep.core.options import Option, Options, RuleOptions, declare
from truestep.spec.arithmetic.expression import Expression, lift
from truestep.spec.arithmetic.forms import any_of, extra_roundings, in_accumulator_range
from truestep.spec.arithmetic.primitives import by_sign, maximum, sqrt
from truestep.spec.arithmetic.tensors import dot, mean, positions_of, reshape, take, total


def accumulated(grads: Sequence[Expression], counts: Sequence[int]) -> Expression:
    """Σnᵢgᵢ/Σnᵢ for one tensor, where `grads[i]` is the mean gradient of `counts[i]` examples.

    It may be worked out as any mean over those examples, or with the weights nᵢ/Σn found first.
    """
    examples, shape = sum(counts), (1, *grads[0].shape)
    sums = [grad * count for grad, count in zip(grads, counts, strict=True)]
    shares = [each / examples for each in sums]
    forms = mean(_stacked(sums), shape, examples), total(_stacked(shares), shape)
    return in_accumulator_range(reshape(any_of(*forms), grads[0].shape))


def _stacked(parts: Sequence[Expression]) -> Expression:
    return take(parts, np.stack(positions_of(*parts)))


# What each dialect adds to the norm before it divides by it.
CLIPPING_DIALECTS = {"torch": Fraction(1, 10**6)}


def clip(
    grads: Sequence[Expression], max_norm: Fraction, dialect: str = ""
) -> tuple[list[Expression], Expression]:
    """g·min(1, max_norm/‖g‖₂) (Pascanu, Mikolov and Bengio, 2013), and the norm before it."""
    norm, limit = _global_norm(grads), lift(max_norm)
    size = norm + CLIPPING_DIALECTS[dialect] if dialect else norm
    divisor, excess = maximum(size, limit), size - limit

    def clipped(grad: Expression) -> Expression:
        scaled = grad * limit / divisor  # code with no branch rounds what it does not clip
        return any_of(by_sign(excess, negative=grad, zero=grad, positive=scaled), scaled)

    return [in_accumulator_range(clipped(each)) for each in grads], in_accumulator_range(norm)


def _global_norm(grads: Sequence[Expression]) -> Expression:
    """Over all elements at once, or as the norm of each tensor's norm."""
    return any_of(_norm(_joined(grads)), _norm(_joined([_norm(_joined([x])) for x in grads])))


def _norm(vector: Expression) -> Expression:
    """It may be worked out as s·‖x/s‖, for s the greatest |x|, with three more roundings.

    They are those of 1/s, of x·(1/s) and of the product with s, in the accumulator. A relative
    error in every term changes the norm by no more than itself, so each of them counts once.
    """
    squares = any_of(dot(vector, vector, (1,)), total(vector * vector, (1,)))
    return extra_roundings(sqrt(reshape(squares, ())), 0, 3)


def _joined(parts: Sequence[Expression]) -> Expression:
    return take(parts, np.concatenate([each.ravel() for each in positions_of(*parts)]))


def read_clipping_dialect(name: str | None) -> str:
    if name is not None and not (isinstance(name, str) and name in CLIPPING_DIALECTS):
        raise unknown("dialect of clip_grad_norm", name, CLIPPING_DIALECTS)
    return name or ""


def unscaled(scaled_grad: Expression, scale: Expression) -> Expression:
    """What the optimizer is given. The scale need not fit the gradient's format."""
    return in_accumulator_range(scaled_grad / scale)


def next_scale(
    scale: Expression, streak: int, is_finite: bool, options: Options
) -> tuple[Expression, int]:
    """The scale after a step, and the streak: the steps taken since the scale last changed.

    This is dynamic loss scaling (Micikevicius and others, 2018). A step with a gradient that is not
    finite is skipped: it changes the scale and nothing else.
    """
    if not is_finite:
        return scale * options["backoff_factor"], 0
    if streak + 1 >= options["growth_interval"]:
        return scale * options["growth_factor"], 0
    return scale, streak + 1


def _conflict(options: Options) -> str | None:
    rules = {
        "init_scale must be above 0": options["init_scale"] > 0,
        "growth_factor must be above 1": options["growth_factor"] > 1,
        "backoff_factor must be above 0 and below 1": 0 < options["backoff_factor"] < 1,
        "growth_interval must be at least 1": options["growth_interval"] >= 1,
    }
    return next((text for text, holds in rules.items() if not holds), None)


SCALING_OPTIONS = RuleOptions(
    "loss_scaling",
    declare(
        init_scale=65536.0,
        growth_factor=2.0,
        backoff_factor=0.5,
        growth_interval=Option("count", 2000),
    ),
    _conflict,
)
