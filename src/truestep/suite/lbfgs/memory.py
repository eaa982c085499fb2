"""What a conforming optimizer can hold between iterations, and the line that it then takes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from truestep.bounds.verdict import Expected, Floats
from truestep.core.options import Options
from truestep.spec.arithmetic.expression import Expression, lift
from truestep.spec.arithmetic.tensors import broadcast_to
from truestep.spec.optim import lbfgs
from truestep.spec.optim.lbfgs import SCALAR, Pair
from truestep.suite.lbfgs.estimates import Estimator, Outcome, is_sure, outcome_of
from truestep.suite.lbfgs.record import HISTORY_NAMES, Evaluation, State


@dataclass(frozen=True)
class Memory:
    # Each entry is s, y and 1/(y·s), as in `HISTORY_NAMES`.
    history: tuple[tuple[Expected, ...], ...] = ()
    scale: Expected | None = None  # H, once a pair has set it
    grad: Floats | None = None  # where the last iteration began, if there was one
    step: Expected | None = None  # how far it moved, if it did

    @property
    def is_sure(self) -> bool:
        newest = (*self.history[-1], self.scale) if self.history else ()
        return all(is_sure(each.allowed) for each in newest if each)


@dataclass(frozen=True)
class Line:
    """One iteration's start, its direction, its first length and the point that they give."""

    start: Evaluation
    direction: Expected
    length: Expected
    point: Expected
    is_level: Outcome


def memories(estimator: Estimator, old: Memory, grad: Floats, size: int) -> Iterator[Memory]:
    """With the new pair stored, or skipped, or each in turn if rounding can decide it."""
    skipped = replace(old, grad=grad, step=None)
    if old.step is None or old.grad is None:  # with no move, the gradient has not changed
        yield skipped
        return
    pair, scale, test = lbfgs.new_pair(*estimator.variables(old.step, grad, old.grad))
    change, inverse, new_scale, left, right = estimator.expect(
        pair.change, pair.inverse_curvature, scale, test.left, test.right
    )
    is_curved = outcome_of(test, left.allowed, right.allowed)
    if is_curved.may_hold:
        history = lbfgs.remembered(old.history, (old.step, change, inverse), size)
        yield replace(skipped, history=history, scale=new_scale)
    if is_curved.may_fail:
        yield skipped


def line_from(
    estimator: Estimator, start: Evaluation, memory: Memory, options: Options, is_first_ever: bool
) -> Line | None:
    """None where the bounds say nothing of the direction, or the move can overflow."""
    if not memory.is_sure:
        return None
    grad = estimator.variable(start.grad)
    direction = direction_in(estimator, grad, memory)
    length = lbfgs.initial_length(grad, options["lr"], is_first_ever)
    point = lbfgs.moved(estimator.variable(start.point), length, direction)
    test = lbfgs.is_level(lbfgs.inner(grad, direction), options["tolerance_change"])
    d, t, x, left, right = estimator.expect(direction, length, point, test.left, test.right)
    if not (is_sure(x.allowed) and np.any(estimator.sharp(d.allowed))):
        return None
    return Line(start, d, t, x, outcome_of(test, left.allowed, right.allowed))


def direction_in(estimator: Estimator, grad: Expression, memory: Memory) -> Expression:
    history = [Pair(*estimator.variables(*each)) for each in memory.history]
    scale = estimator.variable(memory.scale) if memory.scale else lift(1)
    return lbfgs.direction(grad, history, scale)


def scale_in(estimator: Estimator, memory: Memory) -> Expected:
    return memory.scale or estimator.expect(broadcast_to(1, SCALAR))[0]


def as_shown(estimator: Estimator, memory: Memory, state: State) -> Memory:
    """With the target's own history, so that its earlier rounding is not held against it."""
    entries = zip(*(map(estimator.stored, state[name]) for name in HISTORY_NAMES), strict=True)
    scale = estimator.stored(state["H_diag"][0]) if memory.history else None
    return replace(memory, history=tuple(entries), scale=scale)
