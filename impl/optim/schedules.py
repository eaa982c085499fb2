"""Rates as functions of the step and the epoch. They keep no state, so a resumed run needs none."""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, fields
from fractions import Fraction
from types import SimpleNamespace
from typing import Any

import gmpy2

from truestep.core.errors import UsageError
from truestep.core.formats import MAX_FRACTION_BITS, get_format
from truestep.impl.optim.arguments import read_count, read_exact, read_positive, read_real
from truestep.impl.optim.rule import precisely

__all__ = [
    "Constant",
    "CosineAnnealing",
    "CosineAnnealingWarmup",
    "ExponentialDecay",
    "LinearWarmup",
    "OneCycle",
    "Schedule",
    "StepDecay",
]

Real = float | Fraction

_WIDEST = get_format(f"e15m{MAX_FRACTION_BITS}")
_MPFR = SimpleNamespace(sin=gmpy2.sin, pi=gmpy2.const_pi(2 * MAX_FRACTION_BITS))


@dataclass(frozen=True)
class Schedule(ABC):
    """The base of the schedules. Only `min_lr` and the length of a phase may be 0."""

    def __post_init__(self) -> None:
        for each in fields(self):
            name, value = each.name, getattr(self, each.name)
            may_be_zero = name in ("min_lr", "warmup_steps", "pct_start")
            if each.type is int:
                value = read_count(value, name, least=0 if may_be_zero else 1)
            else:
                (read_real if may_be_zero else read_positive)(value, name)
                value = read_exact(value, name)
            object.__setattr__(self, name, value)

    def rate(self, lr: float | Fraction, step: int, epoch: int) -> Any:
        """The rate for a step, given the base rate. Steps and epochs count from 0.

        It is a float. For a Fraction it is a Fraction, with more correct bits than any format has.
        """
        base, counts = read_real(lr, "lr"), (read_count(step, "step"), read_count(epoch, "epoch"))
        if isinstance(lr, Fraction):
            return Fraction(self._rate(lr, *counts))
        return float(self._rate(base, *counts))

    @abstractmethod
    def _rate(self, lr: Real, step: int, epoch: int) -> Real: ...


def _like(lr: Real, function: Callable[[Any, Any], Any], value: Real) -> Real:
    """`function` of `value` and a library: in doubles, or in long numbers if `lr` is a Fraction."""
    if isinstance(lr, float):
        return float(function(float(value), math))
    result: Real = precisely(_WIDEST, lambda long: function(long["x"], _MPFR), {"x": value})
    return result


def _decayed(lr: Real, gamma: Real, times: int) -> Real:
    try:
        rate = lr and lr * _like(lr, lambda x, _: x**times, gamma)
    except OverflowError:
        rate = math.inf
    if rate > sys.float_info.max:
        raise UsageError(f"the rate overflows after {times} multiplications by gamma={gamma}")
    return rate


def _between(start: Real, end: Real, share: Fraction) -> Fraction:
    """Exact, so that once rounded it never leaves the range between its ends."""
    return Fraction(start) * (1 - share) + Fraction(end) * share


def _sine(quarter_turns: Any, library: Any) -> Any:
    return library.sin(library.pi / 2 * quarter_turns)


def _cosine(lr: Real, min_lr: float, t_max: int, epoch: int) -> Real:
    # (1 ∓ cos θ)/2 as squared sines, which do not cancel at either end.
    done = epoch % t_max
    gone, left = (Fraction(_like(lr, _sine, Fraction(x, t_max))) ** 2 for x in (done, t_max - done))
    return _between(lr, min_lr, gone / (gone + left))


@dataclass(frozen=True)
class Constant(Schedule):
    """η."""

    def _rate(self, lr: Real, step: int, epoch: int) -> Real:
        return lr


@dataclass(frozen=True)
class LinearWarmup(Schedule):
    """η·min(1, step/warmup_steps), which is 0 at step 0 unless there is no warm-up."""

    warmup_steps: int

    def _rate(self, lr: Real, step: int, epoch: int) -> Real:
        if step < self.warmup_steps:
            return _between(0, lr, Fraction(step, self.warmup_steps))
        return lr


@dataclass(frozen=True)
class StepDecay(Schedule):
    """η·γ^⌊epoch/step_size⌋."""

    step_size: int
    gamma: float

    def _rate(self, lr: Real, step: int, epoch: int) -> Real:
        return _decayed(lr, self.gamma, epoch // self.step_size)


@dataclass(frozen=True)
class ExponentialDecay(Schedule):
    """η·γ^epoch."""

    gamma: float

    def _rate(self, lr: Real, step: int, epoch: int) -> Real:
        return _decayed(lr, self.gamma, epoch)


@dataclass(frozen=True)
class CosineAnnealing(Schedule):
    """Half a cosine from η towards `min_lr`, which restarts every `t_max` epochs."""

    min_lr: float
    t_max: int

    def _rate(self, lr: Real, step: int, epoch: int) -> Real:
        return _cosine(lr, self.min_lr, self.t_max, epoch)


@dataclass(frozen=True)
class CosineAnnealingWarmup(Schedule):
    """`LinearWarmup` for its steps, then `CosineAnnealing`, whose epochs are not shifted."""

    warmup_steps: int
    min_lr: float
    t_max: int

    def _rate(self, lr: Real, step: int, epoch: int) -> Real:
        if step < self.warmup_steps:
            return _between(0, lr, Fraction(step, self.warmup_steps))
        return _cosine(lr, self.min_lr, self.t_max, epoch)


@dataclass(frozen=True)
class OneCycle(Schedule):
    """A line from η to `max_lr` for `pct_start` of the steps, then one to η/100, where it stays."""

    max_lr: float
    pct_start: float
    total_steps: int

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.pct_start > 1:
            raise UsageError(f"pct_start must be at most 1, not {self.pct_start!r}")

    def _rate(self, lr: Real, step: int, epoch: int) -> Real:
        done = Fraction(min(step, self.total_steps), self.total_steps)
        peak = Fraction(self.pct_start)
        if done < peak:
            return _between(lr, self.max_lr, done / peak)
        return _between(self.max_lr, lr / 100, (done - peak) / (1 - peak) if done < 1 else done)
