"""The schedules by name, with their options, phases and dialects.

`rates.py` has their equations, and `sequences.py` joins them.
"""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from itertools import pairwise
from typing import Any

from truestep.core.attributes import one_of
from truestep.core.errors import UsageError, unknown
from truestep.core.options import Option, Options
from truestep.spec.arithmetic.expression import Expression, lift
from truestep.spec.arithmetic.forms import any_of
from truestep.spec.arithmetic.primitives import maximum
from truestep.spec.arithmetic.tensors import broadcast_to
from truestep.spec.optim.rates import (
    constant,
    constant_lr,
    cosine_after_warmup,
    cosine_annealing,
    cosine_annealing_lr,
    cosine_annealing_warm_restarts,
    cosine_annealing_warmup,
    cosine_with_warmup,
    cycle_start,
    exponential_decay,
    inverse_sqrt,
    linear_lr,
    linear_warmup,
    linear_with_warmup,
    multi_step_lr,
    one_cycle,
    one_cycle_lr,
    onward_constant,
    onward_cosine,
    onward_linear,
    onward_polynomial,
    polynomial_decay,
    polynomial_lr,
    polynomial_with_warmup,
    stable_end,
    step_decay,
    warmup_cosine_decay,
    warmup_stable_decay,
)

# Where a phase starts and where it ends, in steps.
Phases = Sequence[tuple[Any, Any]]

# The options.

COUNTS = (
    *("step", "epoch", "warmup_steps", "step_size", "t_max", "total_steps", "total_iters", "t_0"),
    *("t_mult", "timescale", "stable_steps", "decay_steps", "transition_steps", "transition_begin"),
)
# Those that are rates themselves, and so do not scale with `lr`.
RATES = ("min_lr", "init_lr", "max_lr")
_ABOVE_ZERO = (
    *("step_size", "t_max", "total_steps", "t_0", "t_mult", "timescale"),
    *("gamma", "max_lr", "power", "div_factor", "final_div_factor"),
)
SHAPES = ("linear", "cosine", "1-sqrt")


def plain_name(option: str) -> str:
    """Without the number that tells it from another part's in a sequence."""
    return re.sub(r"_([2-9]|\d\d+)$", "", option)


def read_argument(name: str, value: Any) -> Any:
    """One argument of a schedule in exact form, if it is valid."""
    kind = plain_name(name)
    if kind == "milestones":
        steps = value if isinstance(value, list | tuple) else (value,)
        return tuple(Option("count", None).read("a milestone", each) for each in steps)
    if kind in ("warmup_type", "decay_type"):
        return one_of(*SHAPES)(name, value)
    number = Option("count" if kind in COUNTS else "real", None).read(name, value)
    if not number and kind in _ABOVE_ZERO:
        raise UsageError(f"{name} must be above 0")
    if kind == "pct_start" and number > 1:
        raise UsageError(f"{name} must be at most 1, not {value!r}")
    return number


@dataclass(frozen=True, eq=False)
class Schedule:
    """`rate` and `onward` read `lr`, the counters and the options, with reals as expressions."""

    name: str
    rate: Callable[[Options], Expression]
    follows: tuple[str, ...]
    options: tuple[str, ...]
    phases: Callable[[Options], Phases]
    defaults: Options = field(default_factory=dict)  # one of None may be left out
    onward: Callable[[Options], Expression | None] = lambda arguments: None  # it reads `last` too
    length: str | None = None  # the option that says how long it lasts in a sequence
    conflict: Callable[[Options], str | None] = lambda options: None
    alternatives: tuple[tuple[str, str], ...] = ()  # pairs of options that say one thing
    may_end: bool = False  # an implementation may refuse to go past its last phase
    parts: "tuple[tuple[Schedule, Mapping[str, str]], ...]" = ()  # with our names for their options

    def read(self, name: str, value: Any) -> Any:
        is_left_out = value is None and self.defaults.get(name, 0) is None
        return None if is_left_out else read_argument(name, value)

    def resolve(self, given: Options) -> dict[str, Any]:
        """Every option in exact form, if they fit together."""
        for name in (each for each in given if each not in self.options):
            raise unknown(f"{self.name} option", name, self.options)
        options = {name: self.read(name, x) for name, x in {**self.defaults, **given}.items()}
        if missing := [name for name in self.options if name not in options]:
            raise UsageError(f"{self.name} needs {', '.join(missing)}")
        for pair in self.alternatives:
            if None not in map(options.get, pair):
                raise UsageError(f"{self.name} takes {' or '.join(pair)}, not both")
        if problem := self.conflict(options):
            raise UsageError(problem)
        return options

    def trace(self, arguments: Options, last: float | None = None) -> Expression:
        """`arguments` hold `lr`, the counters and the options.

        With `last`, the rate that the step before had, it may also be worked out from that.
        """
        own = {x: read_argument(x, arguments[x]) for x in ("lr", "step", "epoch") if x in arguments}
        exact = own | self.resolve({name: x for name, x in arguments.items() if name not in own})
        if missing := [name for name in ("lr", *self.follows) if name not in own]:
            raise UsageError(f"{self.name} needs {', '.join(missing)}")
        lifted = {name: lift(x) if isinstance(x, Fraction) else x for name, x in exact.items()}
        rate = self.rate(lifted)
        if last is not None and (onward := self.onward({**lifted, "last": lift(last)})) is not None:
            rate = any_of(rate, maximum(onward, 0))
        return broadcast_to(rate, ())  # a result, which may be stored as a tensor is


def _by_name(function: Callable[..., Any]) -> Callable[[Options], Any]:
    names = tuple(inspect.signature(function).parameters)
    return lambda arguments: function(*(arguments[name] for name in names))


def _define(
    rate: Callable[..., Expression],
    ends: Callable[..., Sequence[Any]] | None = None,
    onward: Callable[..., Expression | None] = lambda: None,
    **fields: Any,
) -> Schedule:
    """`ends` gives the step at which each phase ends. Without it, each count is one of its own."""
    _, *names = inspect.signature(rate).parameters
    follows = tuple(each for each in names if each in ("step", "epoch"))
    options = tuple(names[len(follows) :])
    ends_of = ends and _by_name(ends)

    def phases(given: Options) -> Phases:
        if ends_of:
            return list(pairwise([0, *ends_of(given)]))
        return [(0, given[name]) for name in options if name in COUNTS]

    lengths = (each for each in ("total_steps", "total_iters", "t_max") if each in options)
    fields = {"length": next(lengths, None), "onward": _by_name(onward), **fields}
    return Schedule(rate.__name__, _by_name(rate), follows, options, phases, **fields)


def _warmup_and_decay(warmup_steps: int, total_steps: int) -> Sequence[int]:
    return warmup_steps, total_steps


def _three_phases(
    warmup_steps: int, decay_steps: int, stable_steps: int | None, total_steps: int | None
) -> Sequence[int]:
    end = stable_end(warmup_steps, decay_steps, stable_steps, total_steps)
    return warmup_steps, end, end + decay_steps


def _transition(transition_begin: int, transition_steps: int) -> Sequence[int]:
    end = transition_begin + transition_steps
    return (transition_begin, end) if transition_begin else (end,)


def _stable_conflict(options: Options) -> str | None:
    if options["stable_steps"] is None is options["total_steps"]:
        return "warmup_stable_decay needs stable_steps or total_steps"
    warmed, stable, _ = _by_name(_three_phases)(options)
    return "total_steps must be at least warmup_steps + decay_steps" if stable < warmed else None


SCHEDULES = {
    each.name: each
    for each in (
        _define(constant, onward=lambda last: last),
        _define(linear_warmup, length="warmup_steps"),
        _define(
            step_decay,
            onward=lambda last, epoch, step_size, gamma: (
                last if epoch % step_size else last * gamma
            ),
        ),
        _define(exponential_decay, onward=lambda last, gamma: last * gamma),
        _define(cosine_annealing),
        _define(cosine_annealing_warmup),
        _define(one_cycle, lambda pct_start, total_steps: (pct_start * total_steps, total_steps)),
        _define(constant_lr, onward=onward_constant),
        _define(linear_lr, onward=onward_linear, defaults={"end_factor": 1}),
        _define(polynomial_lr, onward=onward_polynomial, defaults={"power": 1}),
        _define(
            multi_step_lr,
            lambda milestones: sorted(milestones),
            lambda last, step, milestones, gamma: exponential_decay(
                last, milestones.count(step), gamma
            ),
        ),
        _define(cosine_annealing_lr, onward=onward_cosine, defaults={"min_lr": 0}),
        _define(
            cosine_annealing_warm_restarts,
            lambda t_0, t_mult: [cycle_start(cycle, t_0, t_mult) for cycle in (1, 2, 3)],
            defaults={"t_mult": 1, "min_lr": 0},
        ),
        _define(
            one_cycle_lr,
            lambda pct_start, total_steps: (pct_start * total_steps - 1, total_steps - 1),
            defaults={"pct_start": "0.3", "div_factor": 25, "final_div_factor": 10_000},
            may_end=True,
        ),
        _define(linear_with_warmup, _warmup_and_decay),
        _define(polynomial_with_warmup, _warmup_and_decay, defaults={"min_lr": 0, "power": 1}),
        _define(
            cosine_with_warmup,
            _warmup_and_decay,
            defaults={"num_cycles": 0.5, "min_lr": None, "min_lr_ratio": None},
            alternatives=(("min_lr", "min_lr_ratio"),),
        ),
        _define(
            inverse_sqrt,
            lambda warmup_steps, timescale: (warmup_steps, warmup_steps + (timescale or 4)),
            defaults={"timescale": None},
        ),
        _define(
            warmup_stable_decay,
            _three_phases,
            defaults={"stable_steps": None, "total_steps": None, "min_lr_ratio": 0}
            | {"warmup_type": "linear", "decay_type": "cosine", "num_cycles": 0.5},
            alternatives=(("stable_steps", "total_steps"),),
            conflict=_stable_conflict,
        ),
        _define(
            warmup_cosine_decay, _warmup_and_decay, defaults={"init_lr": 0, "min_lr": 0, "power": 1}
        ),
        _define(
            polynomial_decay,
            _transition,
            defaults={"min_lr": 0, "power": 1, "transition_begin": 0},
        ),
    )
}
# Each has the options of its plain schedule.
DIALECTS = {
    "cosine_annealing_warmup@transformers": replace(
        _define(cosine_after_warmup), name="cosine_annealing_warmup"
    )
}
