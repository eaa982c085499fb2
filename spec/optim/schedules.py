"""The learning rate at a step and an epoch, both counted from 0. It is never negative.

Each definition gives the rate outright. torch works some out from the rate of the step before, and
such a form stands apart, as the schedule's `onward`. `sequences.py` joins schedules.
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
from truestep.spec.arithmetic.expression import Expression, Operand, apply, lift
from truestep.spec.arithmetic.forms import any_of, between, no_reassociation
from truestep.spec.arithmetic.primitives import PI, by_sign, maximum
from truestep.spec.arithmetic.tensors import broadcast_to

# Where a phase starts and where it ends, in steps.
Phases = Sequence[tuple[Any, Any]]


def constant(lr: Expression) -> Expression:
    return lr


def linear_warmup(lr: Expression, step: int, warmup_steps: int) -> Expression:
    if not warmup_steps:
        return lr
    ramp = lr * min(step, warmup_steps) / warmup_steps
    if step >= warmup_steps:
        return any_of(lr, ramp)
    # optax comes down from `lr` by the share that is left.
    return any_of(ramp, maximum(lr - lr * _rest(step, warmup_steps), 0)) if step else ramp


def step_decay(lr: Expression, epoch: int, step_size: int, gamma: Expression) -> Expression:
    return exponential_decay(lr, epoch // step_size, gamma)


def exponential_decay(lr: Expression, epoch: int, gamma: Expression) -> Expression:
    return lr * gamma**epoch if epoch else lr


def cosine_annealing(lr: Expression, epoch: int, min_lr: Expression, t_max: int) -> Expression:
    """It starts again from `lr` every `t_max` epochs."""
    return _cosine(lr, min_lr, epoch % t_max, t_max)


def cosine_annealing_warmup(
    lr: Expression, step: int, epoch: int, warmup_steps: int, min_lr: Expression, t_max: int
) -> Expression:
    """The warm-up does not shift the cosine."""
    if step < warmup_steps:
        return linear_warmup(lr, step, warmup_steps)
    return cosine_annealing(lr, epoch, min_lr, t_max)


def cosine_after_warmup(
    lr: Expression, step: int, warmup_steps: int, min_lr: Expression, t_max: int
) -> Expression:
    """transformers' cosine starts as the warm-up ends, is lowest at step `t_max`, then climbs."""
    if step < warmup_steps:
        return linear_warmup(lr, step, warmup_steps)
    return _cosine(lr, min_lr, step - warmup_steps, max(t_max - warmup_steps, 1))


def one_cycle(
    lr: Expression, step: int, max_lr: Expression, pct_start: Expression, total_steps: int
) -> Expression:
    """Straight up to `max_lr`, straight down to a hundredth of `lr`, and there it stays."""
    taken, peak = lift(min(step, total_steps)), pct_start * total_steps
    if pct_start == 1:  # there is no descent
        rise = _blend(lr, max_lr, taken / peak)
        if step == total_steps:  # both the peak and the floor belong to this step
            return between(lr / 100, rise)
        return rise if step < total_steps else lr / 100
    past = taken / total_steps - pct_start
    descent = any_of(past / (1 - pct_start), (taken - peak) / (total_steps - peak))
    fall = _blend(max_lr, lr / 100, descent)
    if pct_start == 0:
        return fall
    rise = _blend(lr, max_lr, taken / peak)
    return by_sign(any_of(past, taken - peak), negative=rise, zero=fall, positive=fall)


# torch's.


def constant_lr(lr: Expression, step: int, factor: Expression, total_iters: int) -> Expression:
    return lr * _blend(factor, lift(1), lift(int(step >= total_iters)))


def linear_lr(
    lr: Expression, step: int, start_factor: Expression, total_iters: int, end_factor: Expression
) -> Expression:
    done = _share(step, total_iters)
    line = _blend(start_factor, end_factor, done)
    return any_of(lr * line, _blend(lr * start_factor, lr * end_factor, done))


def polynomial_lr(lr: Expression, step: int, total_iters: int, power: Expression) -> Expression:
    return _blend(lift(0), lr, _raised(_rest(step, total_iters), power))


def multi_step_lr(
    lr: Expression, step: int, milestones: Sequence[int], gamma: Expression
) -> Expression:
    return exponential_decay(lr, len([each for each in milestones if each <= step]), gamma)


def cosine_annealing_lr(lr: Expression, step: int, t_max: int, min_lr: Expression) -> Expression:
    """It is lowest at step `t_max`, and then climbs."""
    return _above(min_lr, lr, _wave(step, t_max))


def cosine_annealing_warm_restarts(
    lr: Expression, step: int, t_0: int, t_mult: int, min_lr: Expression
) -> Expression:
    """Cycle n has t_0·t_multⁿ steps, so it starts at the sum of a geometric series."""
    if t_mult == 1:
        return cosine_annealing_lr(lr, step % t_0, t_0, min_lr)
    cycle = 0
    while _cycle_start(cycle + 1, t_0, t_mult) <= step:
        cycle += 1
    done = step - _cycle_start(cycle, t_0, t_mult)
    return cosine_annealing_lr(lr, done, t_0 * t_mult**cycle, min_lr)


def _cycle_start(cycle: int, t_0: int, t_mult: int) -> int:
    return sum(t_0 * t_mult**each for each in range(cycle))


def one_cycle_lr(
    lr: Expression,
    step: int,
    total_steps: int,
    pct_start: Expression,
    div_factor: Expression,
    final_div_factor: Expression,
) -> Expression:
    """`lr` is the peak. Each cosine is flat there, so it is no matter which one a tie takes."""
    initial, last = no_reassociation(lr / div_factor), total_steps - 1
    floor, peak = initial / final_div_factor, pct_start * total_steps - 1
    if step + 1 < pct_start.attribute * total_steps:
        return _above(lr, initial, _wave(lift(step), peak))
    ended = _above(floor, lr, lift(0))
    if pct_start == 1:
        return between(ended, lr) if step == last else ended
    fall = _above(floor, lr, _wave(step - peak, last - peak))
    if step > last:  # torch's cosine goes on for one step, which no run of `total_steps` takes
        return between(ended, fall) if step == total_steps else ended
    return between(fall, initial) if step == 0 and pct_start.attribute * total_steps == 1 else fall


# transformers'.


def linear_with_warmup(
    lr: Expression, step: int, warmup_steps: int, total_steps: int
) -> Expression:
    return polynomial_with_warmup(lr, step, warmup_steps, total_steps, lift(0), lift(1))


def polynomial_with_warmup(
    lr: Expression,
    step: int,
    warmup_steps: int,
    total_steps: int,
    min_lr: Expression,
    power: Expression,
) -> Expression:
    if step < warmup_steps:
        return linear_warmup(lr, step, warmup_steps)
    done, length = step - warmup_steps, total_steps - warmup_steps
    return _decay(min_lr, lr, _raised(_rest(done, length), power), done, length)


def cosine_with_warmup(
    lr: Expression,
    step: int,
    warmup_steps: int,
    total_steps: int,
    num_cycles: Expression,
    min_lr: Expression | None,
    min_lr_ratio: Expression | None,
) -> Expression:
    """The cosine goes on past `total_steps`."""
    if step < warmup_steps:
        return linear_warmup(lr, step, warmup_steps)
    height = _cycles(step - warmup_steps, max(total_steps - warmup_steps, 1), num_cycles)
    return _above(lr * min_lr_ratio if min_lr_ratio else min_lr or lift(0), lr, height)


def inverse_sqrt(lr: Expression, step: int, warmup_steps: int, timescale: int | None) -> Expression:
    if step < warmup_steps:
        return linear_warmup(lr, step, warmup_steps)
    scale = timescale or warmup_steps or 10_000
    first, now = lift(scale), lift(scale + step - warmup_steps)
    ratio = any_of(now / first, 1 + lift(step - warmup_steps) / first)
    return any_of(lr / _root(ratio), lr * _root(first) / _root(now))


def warmup_stable_decay(
    lr: Expression,
    step: int,
    warmup_steps: int,
    decay_steps: int,
    stable_steps: int | None,
    total_steps: int | None,
    warmup_type: str,
    decay_type: str,
    min_lr_ratio: Expression,
    num_cycles: Expression,
) -> Expression:
    """The warm-up starts from the floor, and mirrors a decay of its type."""
    floor = lr * min_lr_ratio
    if step < warmup_steps:
        rise = {
            "linear": lambda: _share(step, warmup_steps),
            "cosine": lambda: 1 - _wave(step, warmup_steps),
            "1-sqrt": lambda: 1 - _root(_rest(step, warmup_steps)),
        }
        return _above(floor, lr, rise[warmup_type]())
    done = step - _stable_end(warmup_steps, decay_steps, stable_steps, total_steps)
    if not 0 <= done < decay_steps:
        height = lift(int(done < 0))
    elif decay_type == "cosine":
        height = _cycles(done, decay_steps, num_cycles)
    elif decay_type == "linear":
        height = _rest(done, decay_steps)
    else:
        height = 1 - _root(_share(done, decay_steps))
    return _decay(floor, lr, height, done, decay_steps)


def _stable_end(warmup: int, decay: int, stable: int | None, total: int | None) -> int:
    return (total or 0) - decay if stable is None else warmup + stable


# optax's.


def warmup_cosine_decay(
    lr: Expression,
    step: int,
    warmup_steps: int,
    total_steps: int,
    init_lr: Expression,
    min_lr: Expression,
    power: Expression,
) -> Expression:
    if step < warmup_steps:
        return _above(init_lr, lr, _share(step, warmup_steps))
    done, length = step - warmup_steps, total_steps - warmup_steps
    height = _wave(done, length) if done < length else _wave(1, 1)
    return _decay(min_lr, lr, _raised(height, power), done, length)


def polynomial_decay(
    lr: Expression,
    step: int,
    transition_steps: int,
    min_lr: Expression,
    power: Expression,
    transition_begin: int,
) -> Expression:
    """With no steps it stays at `lr`, as optax documents."""
    done = max(step - transition_begin, 0)
    left = _rest(done, transition_steps) if transition_steps else lift(1)
    return _above(min_lr, lr, _raised(left, power))


# The parts that they share, with the forms in which each may be evaluated.


def _share(done: int, length: int) -> Expression:
    """How much of a phase is done. An empty one is over at once."""
    return lift(min(done, length)) / length if length > 0 else lift(1)


def _rest(done: int, length: int) -> Expression:
    left = lift(max(length - done, 0)) / max(length, 1)
    return any_of(left, 1 - _share(done, length))


def _raised(base: Expression, power: Expression) -> Expression:
    exponent: Fraction = power.attribute
    return base if exponent == 1 else maximum(base, 0) ** exponent


def _root(value: Expression) -> Expression:
    return any_of(apply("sqrt", value), value ** Fraction(1, 2))


def _cycles(done: int, length: int, num_cycles: Expression) -> Expression:
    is_half = num_cycles == Fraction(1, 2)  # and so doubling it rounds nothing
    return _wave(done if is_half else 2 * num_cycles * done, length)


def _wave(done: Operand, length: Operand) -> Expression:
    """(1 + cos(π·done/length))/2, which falls from 1 to 0 as `done` reaches `length`."""
    half = _cos_pi(done, 2 * length)
    return any_of((1 + _cos_pi(done, length)) / 2, half * half)


def _cosine(lr: Expression, min_lr: Expression, done: int, length: int) -> Expression:
    return _blend(min_lr, lr, _wave(done, length))


def _decay(
    floor: Expression, lr: Expression, height: Expression, done: int, length: int
) -> Expression:
    """Both ends of a decay with no steps belong to one step."""
    rate = _above(floor, lr, height)
    return between(rate, _above(floor, lr, lift(1))) if done == length == 0 else rate


def _above(floor: Expression, lr: Expression, height: Expression) -> Expression:
    """floor + (lr − floor)·height, also as `lr` times a factor, which is what LambdaLR takes."""
    rate = _blend(floor, lr, height)
    if lr.primitive == "constant" and not lr:
        return rate
    factor = any_of(rate / lr, _blend(no_reassociation(floor / lr), lift(1), height))
    return any_of(rate, lr * factor)


def _blend(start: Expression, end: Expression, weight: Expression) -> Expression:
    rest = 1 - weight
    forms = start * rest + end * weight, start + (end - start) * weight, end + (start - end) * rest
    return maximum(any_of(*forms), 0)


# By Niven's theorem, the only rational cosines from 0 to π. An enclosure would hide them.
_RATIONAL_COSINES = {Fraction(k, 6): Fraction(3 - k, 2) for k in (2, 3, 4)}
_RATIONAL_COSINES |= {Fraction(0): Fraction(1), Fraction(1): Fraction(-1)}


def _cos_pi(numerator: Operand, denominator: Operand) -> Expression:
    value = apply("cos", PI * numerator / denominator)
    if not (isinstance(numerator, int) and isinstance(denominator, int)):
        return value
    known = _RATIONAL_COSINES.get(1 - abs(Fraction(numerator, denominator) % 2 - 1))
    return value if known is None else any_of(known, value)


# The rate of a step, from that of the step before. None where it cannot be had so.


def _onward_constant(last: Expression, step: int, factor: Expression, total_iters: int) -> Any:
    if step != total_iters:
        return last
    return last / factor if factor else None


def _onward_linear(
    last: Expression, step: int, start_factor: Expression, total_iters: int, end_factor: Expression
) -> Any:
    if step > total_iters:
        return last
    if not start_factor and (step == 1 or not end_factor):
        return None
    rise = end_factor - start_factor
    now, before = (total_iters * start_factor + each * rise for each in (step, step - 1))
    return last * any_of(1 + rise / before, now / before)


def _onward_polynomial(last: Expression, step: int, total_iters: int, power: Expression) -> Any:
    if step > total_iters:
        return last
    return last * _raised(_rest(step, total_iters) / _rest(step - 1, total_iters), power)


def _onward_cosine(
    last: Expression, lr: Expression | None, step: int, t_max: int, min_lr: Expression
) -> Any:
    if (step - 1) % (2 * t_max) == t_max:  # from the bottom, no ratio leads up
        return None if lr is None else last + (lr - min_lr) * (1 - _wave(1, t_max))
    return min_lr + (last - min_lr) * _wave(step, t_max) / _wave(step - 1, t_max)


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
    end = _stable_end(warmup_steps, decay_steps, stable_steps, total_steps)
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
        _define(constant_lr, onward=_onward_constant),
        _define(linear_lr, onward=_onward_linear, defaults={"end_factor": 1}),
        _define(polynomial_lr, onward=_onward_polynomial, defaults={"power": 1}),
        _define(
            multi_step_lr,
            lambda milestones: sorted(milestones),
            lambda last, step, milestones, gamma: exponential_decay(
                last, milestones.count(step), gamma
            ),
        ),
        _define(cosine_annealing_lr, onward=_onward_cosine, defaults={"min_lr": 0}),
        _define(
            cosine_annealing_warm_restarts,
            lambda t_0, t_mult: [_cycle_start(cycle, t_0, t_mult) for cycle in (1, 2, 3)],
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
