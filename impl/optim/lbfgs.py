"""L-BFGS as libtorch has it, with a strong Wolfe search that steps back from what is not finite."""

import math
from collections.abc import Callable, Mapping
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple, Never

import numpy as np

from truestep.core.errors import UsageError
from truestep.core.options import Option, Options
from truestep.core.shapes import Shape
from truestep.impl.devices import device_of
from truestep.impl.numbers import QUAD, Array
from truestep.impl.optim.arguments import Params, field
from truestep.impl.optim.lbfgs_history import (
    History,
    Number,
    Point,
    Space,
    all_finite,
    dot,
    read_history,
    save_history,
    times,
)
from truestep.impl.optim.optimizer import Evaluate, Optimizer, passed_on
from truestep.impl.optim.rule import options_of
from truestep.impl.optim.slots import Slot

_BUDGET = 25  # trials after the first


class _Trial(NamedTuple):
    """The point at x + t·d, and the slope of the loss along d there."""

    t: Number
    slope: Number
    point: Point

    @property
    def loss(self) -> Number:
        return self.point.loss


def _cubic_minimiser(one: _Trial, other: _Trial, least: Number, most: Number) -> Number:
    """Of the cubic through two trials, within limits. Where it has none, halfway between those."""
    left, right = (one, other) if one.t <= other.t else (other, one)
    width = right.t - left.t
    d1 = left.slope + right.slope - 3 * (right.loss - left.loss) / width
    d2 = np.sqrt(d1 * d1 - left.slope * right.slope)
    t = right.t - width * ((right.slope + d2 - d1) / (right.slope - left.slope + 2 * d2))
    return (least + most) / 2 if np.isnan(t) else min(max(t, least), most)


class _Search:
    """One search from `start`, where t = 0. `probe(t)` evaluates a trial.

    It gives up on a bracket that is narrower than `resolution`.
    """

    def __init__(
        self,
        probe: Callable[[Number], _Trial],
        start: _Trial,
        resolution: Number,
        number: Callable[[Fraction], Number],
    ) -> None:
        self._probe = probe
        self._start = start
        self._resolution = resolution
        self._decrease, self._curvature = number(Fraction(1, 10**4)), number(Fraction(9, 10))
        self._spent = 0

    def run(self, t: Number) -> _Trial:
        """A finite trial that is no higher than the start. It may be the start."""
        before, trial = self._start, self._probe(t)
        while self._spent < _BUDGET:
            if not self._decreases(trial) or (self._spent > 1 and trial.loss >= before.loss):
                return self._zoom([before, trial])
            if self._is_flat(trial):
                return trial
            if trial.slope >= 0:
                return self._zoom([before, trial])
            least = trial.t + (trial.t - before.t) / 100
            before, trial = trial, self._next(_cubic_minimiser(before, trial, least, 10 * trial.t))
        return self._zoom([self._start if trial.point.finite else before, trial])

    def _zoom(self, ends: list[_Trial]) -> _Trial:
        low, crowded = _lower(ends), False
        while self._spent < _BUDGET:
            t, crowded = _inside(ends, crowded)
            trial, high = self._next(t), 1 - low
            if not self._decreases(trial) or trial.loss >= ends[low].loss:
                ends[high] = trial
                low = _lower(ends)
            elif self._is_flat(trial):
                return trial
            else:
                if trial.slope * (ends[high].t - ends[low].t) >= 0:
                    ends[high] = ends[low]
                ends[low] = trial
            if abs(ends[1].t - ends[0].t) < self._resolution:
                break
        return ends[low]

    def _next(self, t: Number) -> _Trial:
        self._spent += 1
        return self._probe(t)

    def _decreases(self, trial: _Trial) -> bool:
        return bool(trial.loss <= self._start.loss + self._decrease * trial.t * self._start.slope)

    def _is_flat(self, trial: _Trial) -> bool:
        return bool(abs(trial.slope) <= -self._curvature * self._start.slope)


def _lower(ends: list[_Trial]) -> int:
    return 0 if ends[0].loss <= ends[1].loss else 1


def _inside(ends: list[_Trial], crowded: bool) -> tuple[Number, bool]:
    """The next t, and whether it crowds an end of the bracket, which two in a row may not."""
    least, most = sorted(end.t for end in ends)
    t, margin = _cubic_minimiser(ends[0], ends[1], least, most), (most - least) / 10
    if min(most - t, t - least) >= margin:
        return t, False
    if not crowded and least < t < most:
        return t, True
    return most - margin if most - t < t - least else least + margin, False


_LEAST_CURVATURE = Fraction(1, 10**10)  # of y·s
_LEAST_WIDTH = Fraction(1, 10**9)  # of the search's bracket, as a move of the parameters
# Those two suit a double. binary128 resolves lengths that are this much shorter.
_FINER = Fraction(1, 2**60)


class _Run:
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
            start, probe = _Trial(0 * t, slope, point), partial(self._probe, point.x, d)
            t, _, reached = _Search(probe, start, resolution, self._space.number).run(t)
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

    def _probe(self, origin: Array, d: Array, t: Number) -> _Trial:
        x = self._along(origin, d, t)
        if all_finite(x):
            self._space.write(x)
            if (point := self._point(x)).finite:
                return _Trial(t, dot(point.grad, d), point)
        return _Trial(t, self._space.number(np.nan), Point(x, self._space.number(np.inf), x))

    def _point(self, x: Array) -> Point:
        """The closure's values, when the parameters hold `x`."""
        given, grads = self._evaluate()
        loss, grad = self._space.read_number(given, "the loss"), self._space.join(grads)
        if not self._evaluations:
            self.first_loss = given.copy() if device_of(given) else given
        self._evaluations += 1
        finite = np.isfinite(loss) and all_finite(grad)
        return Point(x, loss if finite else self._space.number(np.inf), grad)


def _conflict(options: Options) -> str | None:
    zeros = [name for name in ("max_iter", "max_eval", "history_size") if options[name] == 0]
    return f"{zeros[0]} must be at least 1" if zeros else None


class LBFGS(Optimizer):
    """Up to `max_iter` quasi-Newton iterations in each `step(closure)`, on one group of parameters.

    It accepts no trial point whose loss or gradient is not finite. `stop_reason` says why the last
    step ended: "tolerance_grad", "tolerance_change", "no_descent", "line_search", "not_finite",
    "max_iter" or "max_eval". It is None until a step has ended without an exception.
    """

    rule = "lbfgs"
    _keeps_options_exact = True

    def __init__(
        self,
        params: Params,
        lr: float = 1.0,
        *,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
        format: object = None,
        **unknown: Never,
    ) -> None:
        super().__init__(**passed_on(locals()))
        if len(self._groups) > 1:
            raise UsageError("lbfgs treats its parameters as one vector, so it takes one group")
        self._space = Space(self._slots)
        self._history = History()
        self.stop_reason: str | None = None

    _declared = options_of(
        rule,
        __init__,
        _conflict,
        max_iter=Option("count", None),
        max_eval=Option("count", None, choices=(None,)),
        history_size=Option("count", None),
        line_search_fn=Option("choice", None, choices=(None, "strong_wolfe")),
    )

    @classmethod
    def state_size(cls, options: Options, shape: Shape) -> int:
        """The point, the direction and two gradients, and a pair for each entry of the history."""
        return (4 + 2 * int(options["history_size"])) * math.prod(shape)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"state": save_history(self._history)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        (options,) = self._saved_options(state_dict)
        self._history = read_history(field(state_dict, "state", "the state dict"), self._space)
        self._groups[0].options, self.stop_reason = options, None

    def _step_through(self, evaluate: Evaluate) -> Any:
        users_settings: Any = np.geterr()

        def checked() -> tuple[Any, list[Array | None]]:
            with np.errstate(**users_settings):
                loss, grads = evaluate()
            pairs = zip(self._slots, self._one_for_each(grads), strict=True)
            check = partial(Slot.checked_gradient, any_format=self._format is not None)
            return loss, [x if x is None else check(slot, x) for slot, x in pairs]

        for slot in self._slots:
            slot.check_param()
        with np.errstate(all="ignore"), self._device.current():
            run = _Run(self._space, self._groups[0].options, self._history, checked)
            self.stop_reason = None
            try:
                self.stop_reason = run.iterate()
            finally:
                self._history = run.history
                self._space.write(run.x)
        return run.first_loss
