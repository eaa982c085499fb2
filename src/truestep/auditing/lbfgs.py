"""Audits a call of torch's L-BFGS, from the closure's evaluations and the state that it shows.

Each pair that the call stored is judged, and so are the direction and the move of its last
iteration. A bound grows through every pair of the history, so all of it is judged by the noise.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from truestep.adapters.references.recording import deep_recursion
from truestep.auditing.views import Unjudged
from truestep.bounds.noise.statistics import Origin
from truestep.bounds.verdict import Tally
from truestep.core.options import Options
from truestep.core.profiles import Assumptions
from truestep.judge.arrays import Array, floats, same_values, to_numpy
from truestep.judge.failure import Failure
from truestep.judge.noise import Question, judge_noise, noise_failure
from truestep.spec.arithmetic.expression import Expression, variable
from truestep.spec.arithmetic.forms import extra_roundings, saved
from truestep.spec.optim import lbfgs

NOTE = (
    "of each call of L-BFGS, the stored pairs and the last iteration were judged; "
    "truestep.check judges the line search and the stopping tests"
)
_SAMPLED = 256  # elements by which a pair is traced to its two evaluations
_NOT_FINITE = Unjudged("a loss, a gradient or its state is not finite", "lower the learning rate")

Formula = Callable[..., Expression]


class Evaluation(NamedTuple):
    point: Array
    loss: float
    grad: Array


def flat(tensors: Sequence[Any]) -> Array:
    return np.concatenate([to_numpy(each, "a tensor").reshape(-1) for each in tensors])


def _number(value: Any) -> Array:
    return np.array([float(value)])


class LbfgsCall:
    """Make it before the call. `state` is the optimizer's own, which the call changes."""

    def __init__(
        self, params: Sequence[Any], state: Mapping[str, Any], assumed: Assumptions
    ) -> None:
        self.assumed, self.tally = assumed, Tally()
        self._params, self._state, self._evaluations = params, state, list[Evaluation]()
        self._start, self._iterations = flat(params), state.get("n_iter", 0)
        self._old_pairs = list(state.get("old_dirs", ()))
        self._last_grad, self._last_move = None, list[Array]()
        if self._iterations:
            self._last_grad = flat([state["prev_flat_grad"]])
            self._last_move = [_number(state["t"]), flat([state["d"]])]

    def note(self, loss: Any) -> None:
        """Call it after each evaluation."""
        grads = [x.new_zeros(x.shape) if x.grad is None else x.grad for x in self._params]
        dense = flat([each.to_dense() for each in grads])
        value = float(loss.item() if hasattr(loss, "item") else loss)
        self._evaluations.append(Evaluation(flat(self._params), value, dense))

    def judge(self, options: Options) -> None:
        """Raises Failure or Unjudged."""
        state, end = self._state, flat(self._params)
        if not all(np.isfinite(x).all() for each in self._evaluations for x in each):
            raise _NOT_FINITE
        if state["n_iter"] == self._iterations:
            if not same_values(self._start, end):
                raise Failure("value", "the parameters moved in a call that made no iteration")
            return
        pairs = [
            (flat([step]), flat([change]), _number(inverse))
            for step, change, inverse in zip(
                state["old_stps"], state["old_dirs"], state["ro"], strict=True
            )
        ]
        if len(pairs) > options["history_size"]:
            raise Failure("form", f"it holds {len(pairs)} pairs, which is past its history_size")
        for pair, change in zip(pairs, state["old_dirs"], strict=True):
            if not any(change is each for each in self._old_pairs):
                self._judge_pair(*pair)
        grad, scale = flat([state["prev_flat_grad"]]), _number(state["H_diag"])
        direction, length = flat([state["d"]]), _number(state["t"])
        if pairs:
            self._hold("H_diag", scale, _scale, *pairs[-1][:2])
        self._hold("d", direction, _direction, grad, scale, *itertools.chain(*pairs))
        if not options["line_search_fn"]:
            first = _first_length if state["n_iter"] == 1 else _later_length
            self._hold("t", length, first, grad, _number(options["lr"]))
        self._judge_move(grad, length, direction, end, options)

    def _judge_pair(self, step: Array, change: Array, inverse: Array) -> None:
        """It is of two evaluations, or of the last call's move and this call's first gradient."""
        some = np.linspace(0, step.size - 1, _SAMPLED).astype(int)

        def misfit(grad: Array, before: Array, moved: Array) -> tuple[float, float]:
            wanted = floats(grad[some]) - floats(before[some]) - floats(change[some])
            return abs(wanted).max(), abs(moved - floats(step[some])).max()

        def readings() -> Iterator[tuple[tuple[float, float], Evaluation | None, Evaluation]]:
            for old, new in itertools.combinations(self._evaluations, 2):
                moved = floats(new.point[some]) - floats(old.point[some])
                yield misfit(new.grad, old.grad, moved), old, new
            if self._last_grad is not None:
                length, direction = self._last_move
                first, moved = self._evaluations[0], floats(length) * floats(direction[some])
                yield misfit(first.grad, self._last_grad, moved), None, first

        if not (every := list(readings())):
            raise Failure("form", "it stored a pair from a single evaluation")
        _, old, new = min(every, key=lambda each: each[0])
        self._hold("old_dirs", change, _change, new.grad, old.grad if old else self._last_grad)
        if old:
            self._hold("old_stps", new.point, _stored_step, step, origin=old.point)
        else:
            self._hold("old_stps", step, _step, *self._last_move)
        self._hold("ro", inverse, _inverse, step, change)

    def _judge_move(
        self, grad: Array, length: Array, direction: Array, end: Array, options: Options
    ) -> None:
        """Several evaluations may have the gradient that the last iteration began with."""
        starts = [each for each in self._evaluations if same_values(each.grad, grad)]
        if not starts:
            raise Failure("value", "prev_flat_grad is the gradient of no evaluation")
        step = floats(length) * floats(direction)
        start = min(starts, key=lambda x: abs(floats(end) - floats(x.point) - step).max())
        terms = floats(grad) * floats(direction)
        doubt = abs(terms).sum() * (terms.size * float(self.assumed.accumulator.roundoff))
        doubt += abs(terms).sum() * 2 * float(self.assumed.compute.roundoff)
        is_level = terms.sum() + doubt >= -options["tolerance_change"]
        if is_level and any(same_values(each.point, end) for each in starts):
            return
        self._hold("param", end, _step, length, direction, origin=start.point)
        losses = [each.loss for each in self._evaluations if same_values(each.point, end)]
        if options["line_search_fn"] and not any(each <= start.loss for each in losses):
            raise Failure("search", "the search took no trial that is as low as its start")

    def _hold(
        self, name: str, got: Array, formula: Formula, *given: Any, origin: Array | None = None
    ) -> None:
        """With an `origin`, `got` is that plus the formula's value."""
        inputs = {str(at): each for at, each in enumerate(given)}
        traced = _traced(formula, *(each.shape for each in given))
        added = None if origin is None else Origin(origin, float(self.assumed.compute.roundoff))
        got = got.astype(self.assumed.storage.dtype)
        question = Question({name: traced}, inputs, {name: got}, self.assumed, origin=added)
        if not question.suits_noise:
            raise Unjudged(
                "only the noise can judge L-BFGS", "leave noise=false out of the profile"
            )
        with deep_recursion():
            outcome = judge_noise(question)
        if outcome.failure:
            raise noise_failure(outcome.failure, got.shape)
        self.tally.add(Tally(outcome.evidence, noise_ratio=outcome.ratio))


@lru_cache(maxsize=16)
def _traced(formula: Formula, *shapes: tuple[int, ...]) -> Expression:
    return formula(*(variable(str(at), each) for at, each in enumerate(shapes)))


def _direction(grad: Expression, scale: Expression, *parts: Expression) -> Expression:
    history = list(map(lbfgs.Pair, parts[::3], parts[1::3], parts[2::3]))
    return lbfgs.direction(grad, history, scale)


def _change(grad: Expression, before: Expression) -> Expression:
    return grad - before


def _inverse(step: Expression, change: Expression) -> Expression:
    return lbfgs.curved(step, change)[0].inverse_curvature


def _scale(step: Expression, change: Expression) -> Expression:
    return lbfgs.curved(step, change)[1]


def _step(length: Expression, direction: Expression) -> Expression:
    return length * direction


def _stored_step(step: Expression) -> Expression:
    """The point moved by τd, of which s is another rounding."""
    return extra_roundings(saved(step), 3)


def _first_length(grad: Expression, lr: Expression) -> Expression:
    return lbfgs.initial_length(grad, lr, True)


def _later_length(grad: Expression, lr: Expression) -> Expression:
    return lbfgs.initial_length(grad, lr, False)
