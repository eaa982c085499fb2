"""One whole call of L-BFGS with its line search, evaluated exactly or rounded to a format."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from gmpy2 import mpq

from truestep.core.errors import UsageError, WorkLimitError, unknown
from truestep.core.options import Options
from truestep.core.shapes import Shape
from truestep.spec.arithmetic.arrays import Objects, objects
from truestep.spec.arithmetic.enclosure import Enclosure
from truestep.spec.arithmetic.evaluation import Arithmetic
from truestep.spec.arithmetic.exact import Exact, bits_of, is_special
from truestep.spec.arithmetic.expression import Expression, variable
from truestep.spec.arithmetic.rounded import Rounded
from truestep.spec.backend import MAX_BITS, MAX_RUN_WORK, surcharge
from truestep.spec.optim import lbfgs
from truestep.spec.optim.lbfgs import Comparison, Pair
from truestep.spec.optim.rule import COUNT, checked_state


class Machine:
    """Vectors and scalars are flat object arrays. One machine serves one call."""

    def __init__(self, arithmetic: object) -> None:
        if not isinstance(arithmetic, Exact | Rounded):
            raise UsageError(
                "L-BFGS branches on values, so its arithmetic must be Exact() or one such as "
                f"Rounded('float32'), not {arithmetic!r}"
            )
        self._arithmetic = arithmetic
        self._inputs: dict[str, Objects] = {}
        self._work = 0.0

    def numbers(self, values: Any) -> Objects:
        return self._arithmetic.numbers(values).reshape(-1)

    def variable(self, values: Objects) -> Expression:
        """An input of the next `evaluate`."""
        self._charge(values)
        name = str(len(self._inputs))
        self._inputs[name] = values
        return variable(name, values.shape)

    def evaluate(self, *outputs: Expression) -> list[Objects]:
        inputs, self._inputs = self._inputs, {}
        return self._arithmetic.evaluate(outputs, inputs)

    def value(self, equation: Callable[..., Expression], *values: Objects) -> Objects:
        return self.evaluate(equation(*map(self.variable, values)))[0]

    def holds(self, test: Callable[..., Comparison], *values: Objects, **options: Any) -> bool:
        sides = test(*map(self.variable, values), **options)
        return compare(sides, *self.evaluate(sides.left, sides.right))

    def _charge(self, values: Objects) -> None:
        for each in values:
            bits = bits_of(each)
            if bits > MAX_BITS or (isinstance(each, Enclosure) and each.is_defined):
                raise WorkLimitError(
                    f"this exact L-BFGS call passes the limit of {MAX_BITS:,} bits in a rational; "
                    "take fewer iterations, or use Rounded('binary128')"
                )
            self._work += 1 + surcharge(bits)
        if self._work > MAX_RUN_WORK:
            raise WorkLimitError(
                f"this L-BFGS call passes the spec's limit of {MAX_RUN_WORK:,} terms; "
                "take fewer iterations in a call, or use truestep.impl.optim.LBFGS"
            )


def compare(test: Comparison, left: Objects, right: Objects) -> bool:
    return bool(left[0] < right[0] if test.is_strict else left[0] <= right[0])


def _is_finite(*arrays: Objects) -> bool:
    return all(
        x.is_defined if isinstance(x, Enclosure) else not is_special(x)
        for array in arrays
        for x in array
    )


_COUNTS = ("n_iter", "func_evals")
_VECTORS = ("d", "prev_flat_grad")
_SCALARS = ("t", "H_diag", "prev_loss")
HISTORY = ("old_stps", "old_dirs", "ro")
# What else the state of the last call, of torch or of `truestep.impl` may hold.
_UNUSED = ("stop_reason", "al", "prev_flat_params")


def _read_state(machine: Machine, state: Mapping[str, Any] | None, size: int) -> dict[str, Any]:
    """A new dict, in which each vector and scalar is an array of the machine's numbers."""
    names = (*_VECTORS, *_SCALARS, *HISTORY)
    state = checked_state(state, "lbfgs", (*_COUNTS, *names, *_UNUSED))
    read = {name: COUNT.read(name, state.get(name, 0)) for name in _COUNTS}
    if not read["n_iter"]:
        return {**read, **dict.fromkeys(HISTORY, ()), "H_diag": machine.numbers(1)}

    def numbers(name: str, values: Any) -> Objects:
        result = machine.numbers(values)
        if result.size != (wanted := 1 if name in (*_SCALARS, "ro") else size):
            raise UsageError(f"the state's {name} has {result.size} element(s), not {wanted}")
        return result

    for name in names:
        if state.get(name) is None:
            raise UsageError(
                f"the state has taken {read['n_iter']} iteration(s) but has no {name!r}"
            )
        if name not in HISTORY:
            read[name] = numbers(name, state[name])
        elif isinstance(state[name], list | tuple) and len(state[name]) == len(state["old_stps"]):
            read[name] = [numbers(name, each) for each in state[name]]
        else:
            raise UsageError("the state's old_stps, old_dirs and ro must be lists of one length")
    return read


def _written(state: Mapping[str, Any]) -> dict[str, Any]:
    """With each scalar as one number."""
    scalars = {name: state[name][0] for name in _SCALARS if name in state}
    lists = {name: list(state[name]) for name in HISTORY}
    return {**state, **scalars, **lists, "ro": [each[0] for each in state["ro"]]}


@dataclass(frozen=True)
class _Trial:
    """An evaluation at x + τd, with φ(τ) and φ′(τ)."""

    length: Objects
    point: Objects
    loss: Objects
    grad: Objects
    slope: Objects

    @property
    def is_finite(self) -> bool:
        return _is_finite(self.point, self.loss, self.grad, self.slope)

    @property
    def height(self) -> Any:
        """The loss, for ranking trials. One that is not finite is the worst."""
        return self.loss[0] if self.is_finite else float("inf")


@dataclass
class _Search:
    """`attempt(τ)` evaluates a trial; `start` is the one at τ = 0."""

    machine: Machine
    attempt: Callable[[Objects], _Trial]
    start: _Trial
    direction: Objects
    trials_left: int
    tests_width_first: bool  # as Python torch does; libtorch tests it after each trial

    def run(self, length: Objects) -> _Trial:
        """The accepted trial, which is `start` if none is better."""
        previous, trial, count = self.start, self._try(length), 1
        while self.trials_left:
            if not self._decreases(trial) or (count > 2 and trial.height >= previous.height):
                return self._zoom(previous, trial)
            if self._flattens(trial):
                return trial
            if trial.slope[0] >= 0:
                return self._zoom(previous, trial)
            least = self.machine.value(
                lambda a, b: b + (b - a) / 100, previous.length, trial.length
            )
            most = self.machine.value(lbfgs.furthest, trial.length)
            previous, trial = trial, self._try(self._cubic(previous, trial, least, most))
            count += 1
        return min(self.start, trial, key=lambda each: each.height)

    def _zoom(self, *bracket: _Trial) -> _Trial:
        ends, was_near_an_end, may_end = list(bracket), False, self.tests_width_first
        low = int(ends[1].height < ends[0].height)
        while self.trials_left and not (may_end and self._is_narrow(*ends)):
            length, was_near_an_end = self._inside(ends, was_near_an_end)
            trial, may_end = self._try(length), True
            if not self._decreases(trial) or trial.height >= ends[low].height:
                ends[1 - low] = trial
                low = int(ends[1].height < ends[0].height)
                continue
            if self._flattens(trial):
                return trial
            is_high_ahead = ends[1 - low].length[0] > ends[low].length[0]
            if (trial.slope[0] > 0) == is_high_ahead:
                ends[1 - low] = ends[low]
            ends[low] = trial
        return ends[low]

    def _inside(self, ends: list[_Trial], was_near_an_end: bool) -> tuple[Objects, bool]:
        """The next length. It may fall in an outer tenth of the bracket, but not twice running."""
        near, far = sorted(ends, key=lambda each: each.length[0])
        length = self._cubic(near, far, near.length, far.length)
        least = self.machine.value(lambda a, b: a + (b - a) / 10, near.length, far.length)
        most = self.machine.value(lambda a, b: b - (b - a) / 10, near.length, far.length)
        if least[0] <= length[0] <= most[0]:
            return length, False
        if was_near_an_end or not near.length[0] < length[0] < far.length[0]:
            return (least if length[0] < least[0] else most), False
        return length, True

    def _cubic(self, near: _Trial, far: _Trial, least: Objects, most: Objects) -> Objects:
        """The cubic's minimiser, held from `least` to `most`; their midpoint if there is none."""
        if near.is_finite and far.is_finite:
            variable = self.machine.variable
            known = ([*map(variable, (x.length, x.loss, x.slope))] for x in (near, far))
            (length,) = self.machine.evaluate(lbfgs.cubic_minimiser(*known))
            if isinstance(length[0], Enclosure) and abs(length[0].low) < float("inf"):
                length[0] = mpq(length[0].low)  # the closure is handed rationals
            if not isinstance(length[0], Enclosure) and length[0] == length[0]:
                return least if length[0] < least[0] else most if length[0] > most[0] else length
        return self.machine.value(lambda a, b: (a + b) / 2, least, most)

    def _try(self, length: Objects) -> _Trial:
        self.trials_left -= 1
        return self.attempt(length)

    def _decreases(self, trial: _Trial) -> bool:
        values = (trial.loss, trial.length, self.start.loss, self.start.slope)
        return trial.is_finite and self.machine.holds(lbfgs.decreases_enough, *values)

    def _flattens(self, trial: _Trial) -> bool:
        return self.machine.holds(lbfgs.flattens_enough, trial.slope, self.start.slope)

    def _is_narrow(self, one: _Trial, other: _Trial) -> bool:
        return self.machine.holds(lbfgs.is_narrow, one.length, other.length, self.direction)


Closure = Callable[[Objects], tuple[Any, Any]]


def lbfgs_step(
    closure: Closure,
    param: Any,
    state: Mapping[str, Any] | None = None,
    *,
    rule: str = "lbfgs",
    arithmetic: Arithmetic | None = None,
    **options: Any,
) -> tuple[Objects, dict[str, Any], Any]:
    """The new parameter, the new state, and the first loss.

    `closure(param)` gives the loss and the gradient. `state` is None at first, and then the last
    call's. It has torch's names, and "stop_reason". `rule` is "lbfgs" or "lbfgs@torch".
    """
    if rule not in lbfgs.NAMES:
        raise unknown("rule", rule, lbfgs.NAMES)
    if not callable(closure):
        raise UsageError(f"the closure must be a function, not {type(closure).__name__}")
    machine, param = Machine(Exact() if arithmetic is None else arithmetic), objects(param)
    read = _read_state(machine, state, param.size)
    call = _Call(machine, closure, param.shape, rule, lbfgs.LBFGS.resolve(options), read)
    first = call.evaluate(machine.numbers(param))
    last, reason = call.run(first)
    return last.reshape(param.shape), {**_written(read), "stop_reason": reason}, first.loss[0]


class _Call:
    def __init__(
        self,
        machine: Machine,
        closure: Closure,
        shape: Shape,
        rule: str,
        options: Options,
        state: dict[str, Any],
    ) -> None:
        self._machine, self._closure, self._shape = machine, closure, shape
        self._rule, self._options, self._state = rule, options, state
        self._evaluations = 0
        self._zero = machine.numbers(0)

    def run(self, here: _Trial) -> tuple[Objects, str]:
        """The last point, and why it is the last."""
        options = self._options
        if not here.is_finite:
            return here.point, "not_finite"
        if self._machine.holds(lbfgs.is_small, here.grad, tolerance=options["tolerance_grad"]):
            return here.point, "tolerance_grad"
        iteration, reason = 0, None
        while reason is None:
            iteration += 1
            start = self._aim(here)
            if not start.is_finite:
                return here.point, "not_finite"
            if self._machine.holds(
                lbfgs.is_level, start.slope, tolerance=options["tolerance_change"]
            ):
                return here.point, "no_descent"
            if options["line_search_fn"]:
                here = self._search(start)
                if here is start:
                    return here.point, "line_search"
            elif iteration == options["max_iter"]:
                point = self._moved(start, self._state["t"])
                return (point, "max_iter") if _is_finite(point) else (start.point, "not_finite")
            elif not (here := self._attempt(start, self._state["t"])).is_finite:
                return start.point, "not_finite"
            reason = self._reason_to_stop(here, iteration)
        return here.point, reason

    def evaluate(self, point: Objects) -> _Trial:
        result = self._closure(point.reshape(self._shape).copy())
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise UsageError("the closure must return (loss, gradient)")
        loss, grad = map(objects, result)
        if loss.size != 1 or grad.shape != self._shape:
            raise UsageError(
                f"the closure must return one loss and a gradient of shape {self._shape}, "
                f"not shapes {loss.shape} and {grad.shape}"
            )
        self._evaluations += 1
        self._state["func_evals"] += 1
        loss, grad = map(self._machine.numbers, (loss, grad))
        return _Trial(self._zero, point, loss, grad, self._zero)

    def _aim(self, here: _Trial) -> _Trial:
        """Sets the direction and the first length. `here` becomes the start of a line."""
        machine, state, is_first = self._machine, self._state, not self._state["n_iter"]
        if not is_first:
            self._remember(here.grad)
        grad = machine.variable(here.grad)
        history = [Pair(*map(machine.variable, each)) for each in self._history()]
        direction = lbfgs.direction(grad, history, machine.variable(state["H_diag"]))
        length = lbfgs.initial_length(grad, self._options["lr"], is_first)
        state["d"], state["t"], slope = machine.evaluate(
            direction, length, lbfgs.inner(grad, direction)
        )
        state.update(n_iter=state["n_iter"] + 1, prev_flat_grad=here.grad, prev_loss=here.loss)
        return replace(here, length=self._zero, slope=slope)

    def _history(self) -> list[tuple[Objects, ...]]:
        return list(zip(*(self._state[name] for name in HISTORY), strict=True))

    def _remember(self, grad: Objects) -> None:
        machine, state = self._machine, self._state
        step = self._step()
        pair, scale, test = lbfgs.new_pair(
            *map(machine.variable, (step, grad, state["prev_flat_grad"]))
        )
        *entry, scale_value, left, right = machine.evaluate(
            pair.step, pair.change, pair.inverse_curvature, scale, test.left, test.right
        )
        if _is_finite(right) and compare(test, left, right):
            state["H_diag"] = scale_value
            for name, new in zip(HISTORY, entry, strict=True):
                state[name] = lbfgs.remembered(state[name], new, self._options["history_size"])

    def _step(self) -> Objects:
        return self._machine.value(operator.mul, self._state["t"], self._state["d"])

    def _moved(self, start: _Trial, length: Objects) -> Objects:
        return self._machine.value(lbfgs.moved, start.point, length, self._state["d"])

    def _attempt(self, start: _Trial, length: Objects) -> _Trial:
        trial = self.evaluate(self._moved(start, length))
        if not self._options["line_search_fn"]:
            return trial
        slope = self._machine.value(lbfgs.inner, trial.grad, self._state["d"])
        return replace(trial, length=length, slope=slope)

    def _search(self, start: _Trial) -> _Trial:
        trials = lbfgs.trial_budget(self._rule, self._options, self._evaluations)
        attempt, is_torch = partial(self._attempt, start), self._rule == "lbfgs@torch"
        search = _Search(self._machine, attempt, start, self._state["d"], trials, is_torch)
        accepted = search.run(self._state["t"])
        self._state["t"] = accepted.length
        return accepted

    def _reason_to_stop(self, here: _Trial, iteration: int) -> str | None:
        """A tolerance is named before a budget."""
        holds, change = self._machine.holds, self._options["tolerance_change"]
        if holds(lbfgs.is_small, here.grad, tolerance=self._options["tolerance_grad"]):
            return "tolerance_grad"
        if holds(lbfgs.is_small, self._step(), tolerance=change):
            return "tolerance_change"
        if holds(lbfgs.is_settled, here.loss, self._state["prev_loss"], tolerance=change):
            return "tolerance_change"
        if iteration == self._options["max_iter"]:
            return "max_iter"
        return "max_eval" if self._evaluations >= lbfgs.evaluation_budget(self._options) else None
