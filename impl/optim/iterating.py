"""The iterations of one L-BFGS step."""

from collections.abc import Callable
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from truestep.core.options import Options
from truestep.impl.devices import device_of
from truestep.impl.numbers import QUAD, Array
from truestep.impl.optim.history import History
from truestep.impl.optim.line_search import Search, Trial
from truestep.impl.optim.vectors import Number, Point, Space, all_finite, dot, times

_LEAST_CURVATURE = Fraction(1, 10**10)  # of y·s
_LEAST_WIDTH = Fraction(1, 10**9)  # of the search's bracket, as a move of the parameters
# Those two suit a double. binary128 resolves lengths that are this much shorter.
_FINER = Fraction(1, 2**60)


class Run:
    """`x` and `history` always belong together, whenever the closure may raise.

    `evaluate` gives the loss and the gradient of each parameter, at the parameters as they stand.
    """

    def __init__(
        self,
        space: Space,
        options: Options,
        history: History,
        evaluate: Callable[[], tuple[Any, list[Array | None]]],
    ) -> None:
        self.x, self.history = space.read(), history
        self.first_loss: Any = None
        self._space = space
        self._options = options
        self._evaluate = evaluate
        self._evaluations = 0
        self._earlier = history.func_evals
        self._lr = space.number(options["lr"])
        self._tolerance_grad = space.number(options["tolerance_grad"])
        self._tolerance_change = space.number(options["tolerance_change"])
        self._max_eval = options["max_eval"] or 5 * options["max_iter"] // 4
        length = _FINER if space.dtype == QUAD else 1
        self._least_curvature = space.number(_LEAST_CURVATURE * length**2)
        self._least_width = space.number(_LEAST_WIDTH * length)

    def iterate(self) -> str:
        """Returns why it stopped. The caller then puts `x` into the parameters."""
        point = self._point(self.x)
        if not point.finite or not all_finite(self.x):
            self._take_back()
            return "not_finite"
        self._commit(self.x, self.history._replace(prev_flat_params=None))
        if self._space.largest(point.grad) <= self._tolerance_grad:
            return "tolerance_grad"
        for left in reversed(range(self._options["max_iter"])):
            outcome = self._iteration(point, last=not left)
            if isinstance(outcome, str):
                return outcome
            point = outcome
        return "max_iter"

    def _iteration(self, point: Point, last: bool) -> Point | str:
        """The next point, or why there is no need of one."""
        history = self._aim(point)
        d, t, slope = history.d, history.t, dot(point.grad, history.d)
        if not np.isfinite(slope):
            return "not_finite"
        if slope > -self._tolerance_change:
            self._commit(point.x, history)
            return "no_descent"
        if self._options["line_search_fn"]:
            resolution = self._least_width / self._space.largest(d)
            start, probe = Trial(0 * t, slope, point), partial(self._probe, point.x, d)
            t, _, reached = Search(probe, start, resolution, self._space.number).run(t)
        elif last and all_finite(x := self._along(point.x, d, t)):
            self._commit(x, history._replace(prev_flat_params=point.x))
            return "max_iter"
        else:
            reached = self._probe(point.x, d, t).point
        if not reached.finite or reached is point:
            self._commit(point.x, history._replace(t=0 * t))
            return "line_search" if reached.finite else "not_finite"
        self._commit(reached.x, history._replace(t=t))
        return self._reason_to_stop(point, reached, last) or reached

    def _aim(self, point: Point) -> History:
        """The history with this iteration's direction, and the first length to try."""
        history, t = self.history, self._lr
        if history.n_iter:
            size = self._options["history_size"]
            history = history.learning_from(point.grad, self._least_curvature, size)
        else:
            history = history._replace(H_diag=self._space.number(1.0))
            t = t * min(1, 1 / self._space.total(point.grad))
        return history._replace(
            n_iter=history.n_iter + 1,
            d=history.direction(point.grad),
            t=t,
            prev_flat_grad=point.grad,
            prev_loss=point.loss,
        )

    def _reason_to_stop(self, before: Point, after: Point, last: bool) -> str | None:
        largest, tolerance = self._space.largest, self._tolerance_change
        if largest(after.grad) <= self._tolerance_grad:
            return "tolerance_grad"
        move = self.history.t * largest(self.history.d)
        if move <= tolerance or abs(after.loss - before.loss) < tolerance:
            return "tolerance_change"
        return "max_eval" if self._evaluations >= self._max_eval and not last else None

    def _take_back(self) -> None:
        """Undoes the last step's final move, if it was not evaluated and led just here."""
        x, history = self.x, self.history
        before = history.prev_flat_params
        if before is not None and np.array_equal(self._along(before, history.d, history.t), x):
            x, history = before, history._replace(t=0 * history.t, prev_flat_params=None)
        self._commit(x, history)

    def _commit(self, x: Array, history: History) -> None:
        self.x, self.history = x, history._replace(func_evals=self._earlier + self._evaluations)

    def _along(self, x: Array, d: Array, t: Number) -> Array:
        return self._space.stored(x + times(t, d))

    def _probe(self, origin: Array, d: Array, t: Number) -> Trial:
        x = self._along(origin, d, t)
        if all_finite(x):
            self._space.write(x)
            if (point := self._point(x)).finite:
                return Trial(t, dot(point.grad, d), point)
        return Trial(t, self._space.number(np.nan), Point(x, self._space.number(np.inf), x))

    def _point(self, x: Array) -> Point:
        """The closure's values, when the parameters hold `x`."""
        given, grads = self._evaluate()
        loss, grad = self._space.read_number(given, "the loss"), self._space.join(grads)
        if not self._evaluations:
            self.first_loss = given.copy() if device_of(given) else given
        self._evaluations += 1
        finite = np.isfinite(loss) and all_finite(grad)
        return Point(x, loss if finite else self._space.number(np.inf), grad)
