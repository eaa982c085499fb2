"""The equations of L-BFGS (Nocedal 1980) and of its strong Wolfe search.

All parameters form one vector, and a scalar is a vector of one element. L-BFGS branches on
values, so each of its tests is stated as two sides, and the caller takes the branch.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Generic, TypeVar

from truestep.core.options import Option, Options, RuleOptions, declare
from truestep.spec.arithmetic.expression import Expression, Operand
from truestep.spec.arithmetic.forms import no_reassociation
from truestep.spec.arithmetic.primitives import maximum, sqrt
from truestep.spec.arithmetic.tensors import broadcast_to, dot, greatest, total

NAMES = ("lbfgs", "lbfgs@torch")
SCALAR = (1,)
LEAST_CURVATURE = Fraction(1, 10**10)
SUFFICIENT_DECREASE = Fraction(1, 10**4)
FLATTENING = Fraction(9, 10)
LEAST_BRACKET = Fraction(1, 10**9)
FURTHER_TRIALS = 25

Value = TypeVar("Value")


def _conflict(options: Options) -> str | None:
    counts = ("max_iter", "max_eval", "history_size")
    return next((f"{name} must be at least 1" for name in counts if options[name] == 0), None)


LBFGS = RuleOptions(
    "lbfgs",
    declare(
        lr=1.0,
        max_iter=Option("count", 20),
        max_eval=Option("count", None, choices=(None,)),  # None is ⌊5·max_iter/4⌋
        tolerance_grad=1e-7,
        tolerance_change=1e-9,
        history_size=Option("count", 100),
        line_search_fn=Option("choice", None, choices=(None, "strong_wolfe")),
    ),
    _conflict,
)


@dataclass(frozen=True)
class Pair(Generic[Value]):
    """One entry of the history: a step s, the change y of the gradient over it, and 1/(y·s)."""

    step: Value
    change: Value
    inverse_curvature: Value


@dataclass(frozen=True)
class Comparison:
    """left ≤ right, or left < right."""

    left: Expression
    right: Expression
    is_strict: bool = False


def _at_most(left: Operand, right: Operand, is_strict: bool = False) -> Comparison:
    return Comparison(broadcast_to(left, SCALAR), broadcast_to(right, SCALAR), is_strict)


def inner(left: Expression, right: Expression) -> Expression:
    return dot(left, right, SCALAR)


def largest(vector: Expression) -> Expression:
    return greatest(abs(vector), SCALAR)


def new_pair(
    step: Expression, grad: Expression, previous_grad: Expression
) -> tuple[Pair[Expression], Expression, Comparison]:
    """The pair, the scale H = y·s/(y·y) that comes with it, and the test for storing both."""
    return curved(step, grad - previous_grad)


def curved(step: Expression, change: Expression) -> tuple[Pair[Expression], Expression, Comparison]:
    """As `new_pair`, from the change of the gradient."""
    curvature = inner(change, step)
    is_curved = _at_most(LEAST_CURVATURE, curvature, is_strict=True)
    return Pair(step, change, 1 / curvature), curvature / inner(change, change), is_curved


def remembered(history: Sequence[Value], new: Value, size: int) -> tuple[Value, ...]:
    """The history runs from oldest to newest, and the oldest makes room."""
    return (*history, new)[-size:]


def direction(
    grad: Expression, history: Sequence[Pair[Expression]], scale: Expression
) -> Expression:
    """−B·g by the two-loop recursion, where B is H·I after a BFGS update for each pair."""
    result, weights = -grad, []
    for pair in reversed(history):
        weights.append(no_reassociation(pair.inverse_curvature * inner(pair.step, result)))
        result = no_reassociation(result - weights[-1] * pair.change)
    result = no_reassociation(scale * result) if history else result
    for pair in history:
        correction = weights.pop() - pair.inverse_curvature * inner(pair.change, result)
        result = no_reassociation(result + correction * pair.step)
    return result


def initial_length(grad: Expression, lr: Operand, is_first_ever: bool) -> Expression:
    """η·min(1, 1/‖g‖₁) in the first iteration ever, and η from then on."""
    if not is_first_ever:
        return broadcast_to(lr, SCALAR)
    return lr / maximum(1, total(abs(grad), SCALAR))


def moved(point: Expression, length: Expression, direction: Expression) -> Expression:
    return point + length * direction


def is_small(vector: Expression, tolerance: Operand) -> Comparison:
    """The stopping test on the gradient, and the one on the step."""
    return _at_most(largest(vector), tolerance)


def is_level(slope: Expression, tolerance: Operand) -> Comparison:
    """The direction does not lead down: g·d > −tolerance."""
    return _at_most(-slope, tolerance, is_strict=True)


def is_settled(loss: Expression, previous_loss: Expression, tolerance: Operand) -> Comparison:
    return _at_most(abs(loss - previous_loss), tolerance, is_strict=True)


def decreases_enough(
    loss: Expression, length: Expression, first_loss: Expression, first_slope: Expression
) -> Comparison:
    """Armijo's condition: φ(τ) ≤ φ(0) + c₁τφ′(0)."""
    return _at_most(loss, first_loss + SUFFICIENT_DECREASE * length * first_slope)


def flattens_enough(slope: Expression, first_slope: Expression) -> Comparison:
    """The strong curvature condition: |φ′(τ)| ≤ −c₂φ′(0)."""
    return _at_most(abs(slope), -FLATTENING * first_slope)


def is_narrow(one: Expression, other: Expression, direction: Expression) -> Comparison:
    """A bracket between these two lengths is not worth another trial."""
    return _at_most(abs(one - other) * largest(direction), LEAST_BRACKET, is_strict=True)


def furthest(length: Expression) -> Expression:
    """The most that the next trial's length can be while a search looks for a bracket."""
    return 10 * length


def cubic_minimiser(near: Sequence[Expression], far: Sequence[Expression]) -> Expression:
    """Of the cubic through two (τ, φ, φ′), the lesser τ first. Undefined if it has no minimum."""
    (near_length, near_loss, near_slope), (far_length, far_loss, far_slope) = near, far
    width = far_length - near_length
    bend = near_slope + far_slope - 3 * (far_loss - near_loss) / width
    root = sqrt(bend * bend - near_slope * far_slope)
    return far_length - width * ((far_slope + root - bend) / (far_slope - near_slope + 2 * root))


def evaluation_budget(options: Options) -> int:
    """No iteration but a call's first begins once this many evaluations are made."""
    return int(options["max_eval"] or 5 * options["max_iter"] // 4)


def trial_budget(name: str, options: Options, evaluations: int) -> int:
    """The most trials of a search that begins after so many evaluations in its call."""
    if name == "lbfgs@torch":
        return 1 + evaluation_budget(options) - evaluations
    return 1 + FURTHER_TRIALS
