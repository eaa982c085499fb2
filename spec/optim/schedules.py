"""The learning rate at a step and an epoch, both counted from 0. It is never negative."""

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from truestep.core.errors import UsageError, unknown
from truestep.core.options import Option, Options
from truestep.spec.arithmetic.expression import Expression, apply, lift
from truestep.spec.arithmetic.forms import any_of
from truestep.spec.arithmetic.primitives import PI, by_sign, maximum
from truestep.spec.arithmetic.tensors import broadcast_to


def constant(lr: Expression) -> Expression:
    return lr


def linear_warmup(lr: Expression, step: int, warmup_steps: int) -> Expression:
    if not warmup_steps:
        return lr
    ramp = lr * min(step, warmup_steps) / warmup_steps
    return ramp if step < warmup_steps else any_of(lr, ramp)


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
        return _blend(lr, max_lr, taken / peak) if step < total_steps else lr / 100
    past = taken / total_steps - pct_start
    descent = any_of(past / (1 - pct_start), (taken - peak) / (total_steps - peak))
    fall = _blend(max_lr, lr / 100, descent)
    if pct_start == 0:
        return fall
    rise = _blend(lr, max_lr, taken / peak)
    return by_sign(any_of(past, taken - peak), negative=rise, zero=fall, positive=fall)


def _cosine(lr: Expression, min_lr: Expression, done: int, length: int) -> Expression:
    half = _cos_pi(done, 2 * length)
    return _blend(min_lr, lr, any_of((1 + _cos_pi(done, length)) / 2, half * half))


def _blend(start: Expression, end: Expression, weight: Expression) -> Expression:
    rest = 1 - weight
    forms = start * rest + end * weight, start + (end - start) * weight, end + (start - end) * rest
    return maximum(any_of(*forms), 0)


# By Niven's theorem, the only rational cosines between 0 and π. An enclosure would hide them.
_RATIONAL_COSINES = {Fraction(k, 6): Fraction(3 - k, 2) for k in (2, 3, 4)}


def _cos_pi(numerator: int, denominator: int) -> Expression:
    value = apply("cos", PI * numerator / denominator)
    known = _RATIONAL_COSINES.get(Fraction(numerator, denominator))
    return value if known is None else any_of(known, value)


_COUNTS = ("step", "epoch", "warmup_steps", "step_size", "t_max", "total_steps")
_MAY_BE_ZERO = ("lr", "step", "epoch", "min_lr", "warmup_steps", "pct_start")


def read_argument(name: str, value: Any) -> Any:
    """One argument of a schedule in exact form, if it is valid."""
    number = Option("count" if name in _COUNTS else "real", None).read(name, value)
    if not number and name not in _MAY_BE_ZERO:
        raise UsageError(f"{name} must be above 0")
    if name == "pct_start" and number > 1:
        raise UsageError(f"pct_start must be at most 1, not {value!r}")
    return number


@dataclass(frozen=True)
class Schedule:
    """`rate` takes `lr`, then the counters that it `follows`, then its options."""

    rate: Callable[..., Expression]
    follows: tuple[str, ...] = ()
    options: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.rate.__name__

    def trace(self, arguments: Options) -> Expression:
        """`arguments` hold `lr`, the counters and every option."""
        for name in arguments:
            if name not in ("lr", "step", "epoch", *self.options):
                raise unknown(f"{self.name} option", name, self.options)
        exact = {name: read_argument(name, value) for name, value in arguments.items()}
        needed = ("lr", *self.follows, *self.options)
        if missing := [name for name in needed if name not in exact]:
            raise UsageError(f"{self.name} needs {', '.join(missing)}")
        rate = self.rate(*(exact[x] if x in _COUNTS else lift(exact[x]) for x in needed))
        return broadcast_to(rate, ())  # a result, which may be stored as a tensor is


SCHEDULES = {
    each.name: each
    for each in (
        Schedule(constant),
        Schedule(linear_warmup, ("step",), ("warmup_steps",)),
        Schedule(step_decay, ("epoch",), ("step_size", "gamma")),
        Schedule(exponential_decay, ("epoch",), ("gamma",)),
        Schedule(cosine_annealing, ("epoch",), ("min_lr", "t_max")),
        Schedule(cosine_annealing_warmup, ("step", "epoch"), ("warmup_steps", "min_lr", "t_max")),
        Schedule(one_cycle, ("step",), ("max_lr", "pct_start", "total_steps")),
    )
}
# Each has the options of its plain schedule.
DIALECTS = {
    "cosine_annealing_warmup@transformers": Schedule(
        cosine_after_warmup, ("step",), SCHEDULES["cosine_annealing_warmup"].options
    )
}


def get_schedule(name: str) -> Schedule:
    known = SCHEDULES | DIALECTS
    if not isinstance(name, str) or name not in known:
        raise unknown("schedule", name, known)
    return known[name]
