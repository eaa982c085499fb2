"""Rates as functions of the step and the epoch. They keep no state, so a resumed run needs none."""

import math
import sys
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, fields
from fractions import Fraction
from itertools import accumulate
from types import SimpleNamespace
from typing import Any, ClassVar

import gmpy2

from truestep.core.attributes import one_of
from truestep.core.errors import UsageError
from truestep.core.formats import MAX_FRACTION_BITS, get_format
from truestep.impl.optim.arguments import read_count, read_exact, read_positive, read_real
from truestep.impl.optim.rule import precisely

__all__ = [
    "Chain",
    "Constant",
    "ConstantLR",
    "CosineAnnealing",
    "CosineAnnealingLR",
    "CosineAnnealingWarmRestarts",
    "CosineAnnealingWarmup",
    "CosineWithWarmup",
    "ExponentialDecay",
    "InverseSqrt",
    "LinearLR",
    "LinearWarmup",
    "LinearWithWarmup",
    "MultiStepLR",
    "OneCycle",
    "OneCycleLR",
    "PolynomialDecay",
    "PolynomialLR",
    "PolynomialWithWarmup",
    "Schedule",
    "Sequence",
    "StepDecay",
    "WarmupCosineDecay",
    "WarmupStableDecay",
]

Real = float | Fraction

_WIDEST = get_format(f"e15m{MAX_FRACTION_BITS}")
_MPFR = SimpleNamespace(sin=gmpy2.sin, pi=gmpy2.const_pi(2 * MAX_FRACTION_BITS))


_COUNTS_FROM_0 = (
    *("warmup_steps", "stable_steps", "decay_steps", "total_iters"),
    *("transition_steps", "transition_begin"),
)
_COUNTS_FROM_1 = ("step_size", "t_max", "total_steps", "t_0", "t_mult", "timescale")
_ABOVE_0 = ("gamma", "max_lr", "power", "div_factor", "final_div_factor")


def _read(name: str, value: Any) -> Any:
    if name in (*_COUNTS_FROM_0, *_COUNTS_FROM_1):
        return read_count(value, name, least=int(name in _COUNTS_FROM_1))
    if name.endswith("_type"):
        return one_of("linear", "cosine", "1-sqrt")(name, value)
    if name in ("milestones", "parts") and not isinstance(value, list | tuple):
        raise UsageError(f"{name} must be a list, not {value!r}")
    if name == "milestones":
        return tuple(read_count(each, "a milestone") for each in value)
    if name == "parts":
        if not value or not all(isinstance(each, Schedule) for each in value):
            raise UsageError(f"parts must hold one or more schedules, not {value!r}")
        return tuple(value)
    number = (read_positive if name in _ABOVE_0 else read_real)(value, name)
    if name == "pct_start" and number > 1:
        raise UsageError(f"pct_start must be at most 1, not {value!r}")
    return read_exact(value, name)


@dataclass(frozen=True)
class Schedule(ABC):
    """The base of the schedules. An option is read by its name."""

    _LENGTH: ClassVar[str] = ""  # the option that says how long it lasts in a `Sequence`

    def __post_init__(self) -> None:
        for each in fields(self):
            if (value := getattr(self, each.name)) is not None or each.default is not None:
                object.__setattr__(self, each.name, _read(each.name, value))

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


def _wave(lr: Real, half_turns: Fraction) -> Fraction:
    """(1 + cos πx)/2, from squared sines, which do not cancel at either end."""
    left = abs(half_turns % 2 - 1)
    high, low = (Fraction(_like(lr, _sine, x)) ** 2 for x in (left, 1 - left))
    return high / (high + low)


def _cosine(lr: Real, min_lr: Real, done: int, length: int) -> Real:
    return _between(min_lr, lr, _wave(lr, Fraction(done, length)))


def _raised(lr: Real, share: Fraction, power: Real) -> Fraction:
    return share if power == 1 else Fraction(_like(lr, lambda x, _: x**power, share))


def _done(step: int, length: int) -> Fraction:
    """The share of a phase that lies before `step`. An empty phase is over at once."""
    return Fraction(step, length) if step < length else Fraction(1)


@dataclass(frozen=True)
class Constant(Schedule):
    """η."""

    def _rate(self, lr: Real, step: int, epoch: int) -> Real:
        return lr


@dataclass(frozen=True)
class LinearWarmup(Schedule):
    """η·min(1, step/warmup_steps), which is 0 at step 0 unless there is no warm-up."""

    warmup_steps: int
    _LENGTH = "warmup_steps"

    def _rate(self, lr: Real, step: int, epoch: int) -> Real:
        return _between(0, lr, _done(step, self.warmup_steps))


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
    _LENGTH = "t_max"

    def _rate(self, lr: Real, step: int, epoch: int) -> Real:
        return _cosine(lr, self.min_lr, epoch % self.t_max, self.t_max)


@dataclass(frozen=True)
class _AfterWarmup(Schedule):
    """η·step/warmup_steps, and then `_after`."""

    warmup_steps: int

    def _rate(self, lr: Real, step: int, epoch: int) -> Real:
        if step < self.warmup_steps:
            return _between(0, lr, Fraction(step, self.warmup_steps))
        return self._after(lr, step - self.warmup_steps, epoch)

    @abstractmethod
    def _after(self, lr: Real, since: int, epoch: int) -> Real: ...


@dataclass(frozen=True)
class CosineAnnealingWarmup(_AfterWarmup):
    """`LinearWarmup` for its steps, then `CosineAnnealing`, whose epochs are not shifted."""

    min_lr: float
    t_max: int
    _LENGTH = "t_max"

    def _after(self, lr: Real, since: int, epoch: int) -> Real:
        return _cosine(lr, self.min_lr, epoch % self.t_max, self.t_max)


@dataclass(frozen=True)
class OneCycle(Schedule):
    """A line from η to `max_lr` for `pct_start` of the steps, then one to η/100, where it stays."""

    max_lr: float
    pct_start: float
    total_steps: int
    _LENGTH = "total_steps"

    def _rate(self, lr: Real, step: int, epoch: int) -> Real:
        done = Fraction(min(step, self.total_steps), self.total_steps)
        peak = Fraction(self.pct_start)
        if done < peak:
            return _between(lr, self.max_lr, done / peak)
        return _between(self.max_lr, lr / 100, (done - peak) / (1 - peak) if done < 1 else done)


@dataclass(frozen=True)
class ConstantLR(Schedule):
    """η·factor for `total_iters` steps, then η."""

    factor: float
    total_iters: int
    _LENGTH = "total_iters"

    def _rate(self, lr: Real, step: int, epoch: int) -> Real:
        return Fraction(lr) * Fraction(self.factor) if step < self.total_iters else lr


@dataclass(frozen=True)
class LinearLR(Schedule):
    """A line from η·start_factor to η·end_factor, where it stays."""

    start_factor: float
    total_iters: int
    end_factor: float = 1
    _LENGTH = "total_iters"

    def _rate(self, lr: Real, step: int, epoch: int) -> Real:
        done = _done(step, self.total_iters)
        return Fraction(lr) * _between(self.start_factor, self.end_factor, done)


@dataclass(frozen=True)
class PolynomialLR(Schedule):
    """η·(1 − step/total_iters)^power, then 0."""

    total_iters: int
    power: float = 1
    _LENGTH = "total_iters"

    def _rate(self, lr: Real, step: int, epoch: int) -> Real:
        return Fraction(lr) * _raised(lr, 1 - _done(step, self.total_iters), self.power)


@dataclass(frozen=True)
class MultiStepLR(Schedule):
    """η times γ for each milestone that has been reached."""

    milestones: tuple[int, ...]
    gamma: float

    def _rate(self, lr: Real, step: int, epoch: int) -> Real:
        return _decayed(lr, self.gamma, sum(each <= step for each in self.milestones))


@dataclass(frozen=True)
class CosineAnnealingLR(Schedule):
    """A cosine that reaches `min_lr` at step `t_max`, and then rises again."""

    t_max: int
    min_lr: float = 0
    _LENGTH = "t_max"

    def _rate(self, lr: Real, step: int, epoch: int) -> Real:
        return _cosine(lr, self.min_lr, step, self.t_max)


@dataclass(frozen=True)
class CosineAnnealingWarmRestarts(Schedule):
    """Half cosines towards `min_lr`. The first has `t_0` steps, and each `t_mult` times more."""

    t_0: int
    t_mult: int = 1
    min_lr: float = 0

    def _rate(self, lr: Real, step: int, epoch: int) -> Real:
        length = self.t_0
        while self.t_mult > 1 and step >= length:
            step, length = step - length, length * self.t_mult
        return _cosine(lr, self.min_lr, step % length, length)


@dataclass(frozen=True)
class OneCycleLR(Schedule):
    """Half a cosine from η/div_factor up to η, and one down to `final_div_factor` times less."""

    total_steps: int
    pct_start: float = 0.3
    div_factor: float = 25
    final_div_factor: float = 1e4
    _LENGTH = "total_steps"

    def _rate(self, lr: Real, step: int, epoch: int) -> Real:
        first, last = Fraction(lr) / Fraction(self.div_factor), self.total_steps - 1
        peak = Fraction(self.pct_start) * self.total_steps - 1
        if step < peak:
            return _between(lr, first, _wave(lr, step / peak))
        done = (step - peak) / (last - peak) if step < last else Fraction(1)
        return _between(first / Fraction(self.final_div_factor), lr, _wave(lr, done))


@dataclass(frozen=True)
class LinearWithWarmup(_AfterWarmup):
    """The warm-up, then a line to 0 at `total_steps`."""

    total_steps: int
    _LENGTH = "total_steps"

    def _after(self, lr: Real, since: int, epoch: int) -> Real:
        return _between(lr, 0, _done(since, self.total_steps - self.warmup_steps))


@dataclass(frozen=True)
class PolynomialWithWarmup(_AfterWarmup):
    """The warm-up, then a power of the share that is left, down to `min_lr` at `total_steps`."""

    total_steps: int
    min_lr: float = 0
    power: float = 1
    _LENGTH = "total_steps"

    def _after(self, lr: Real, since: int, epoch: int) -> Real:
        left = 1 - _done(since, self.total_steps - self.warmup_steps)
        return _between(self.min_lr, lr, _raised(lr, left, self.power))


@dataclass(frozen=True)
class CosineWithWarmup(_AfterWarmup):
    """The warm-up, then `num_cycles` of a cosine by `total_steps`, which goes on from there."""

    total_steps: int
    num_cycles: float = 0.5
    min_lr: float | None = None
    min_lr_ratio: float | None = None
    _LENGTH = "total_steps"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_lr is not None and self.min_lr_ratio is not None:
            raise UsageError("give min_lr or min_lr_ratio, not both")

    def _after(self, lr: Real, since: int, epoch: int) -> Real:
        floor = self.min_lr or Fraction(lr) * Fraction(self.min_lr_ratio or 0)
        done = Fraction(since, max(self.total_steps - self.warmup_steps, 1))
        return _between(floor, lr, _wave(lr, 2 * Fraction(self.num_cycles) * done))


@dataclass(frozen=True)
class InverseSqrt(_AfterWarmup):
    """The warm-up, then η/√(1 + steps since/timescale)."""

    timescale: int | None = None

    def _after(self, lr: Real, since: int, epoch: int) -> Real:
        scale = self.timescale or self.warmup_steps or 10_000
        return Fraction(lr) * _raised(lr, Fraction(scale, scale + since), 0.5)


@dataclass(frozen=True)
class WarmupStableDecay(Schedule):
    """Up from η·min_lr_ratio to η, level for a while, and down again."""

    warmup_steps: int
    decay_steps: int
    stable_steps: int | None = None
    total_steps: int | None = None
    warmup_type: str = "linear"
    decay_type: str = "cosine"
    min_lr_ratio: float = 0
    num_cycles: float = 0.5
    _LENGTH = "total_steps"

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.stable_steps is None) == (self.total_steps is None):
            raise UsageError("give one of stable_steps and total_steps")
        if self._decay_start() < self.warmup_steps:
            raise UsageError("total_steps must be at least warmup_steps + decay_steps")

    def _decay_start(self) -> int:
        if self.total_steps is not None:
            return self.total_steps - self.decay_steps
        return self.warmup_steps + (self.stable_steps or 0)

    def _rate(self, lr: Real, step: int, epoch: int) -> Real:
        since = step - self._decay_start()
        if step < self.warmup_steps:
            height = self._height(lr, self.warmup_type, 1 - Fraction(step, self.warmup_steps), 0.5)
        elif 0 <= since < self.decay_steps:
            done = Fraction(since, self.decay_steps)
            height = self._height(lr, self.decay_type, done, self.num_cycles)
        else:
            height = Fraction(since < 0)
        return Fraction(lr) * _between(self.min_lr_ratio, 1, height)

    @staticmethod
    def _height(lr: Real, shape: str, done: Fraction, cycles: Real) -> Fraction:
        if shape == "cosine":
            return _wave(lr, 2 * Fraction(cycles) * done)
        # 1 − √y as (1 − y)/(1 + √y), which does not cancel.
        return 1 - done if shape == "linear" else (1 - done) / (1 + _raised(lr, done, 0.5))


@dataclass(frozen=True)
class WarmupCosineDecay(Schedule):
    """A line from `init_lr` to η, then half a cosine to `min_lr`, where it stays."""

    warmup_steps: int
    total_steps: int
    init_lr: float = 0
    min_lr: float = 0
    power: float = 1
    _LENGTH = "total_steps"

    def _rate(self, lr: Real, step: int, epoch: int) -> Real:
        if step < self.warmup_steps:
            return _between(self.init_lr, lr, Fraction(step, self.warmup_steps))
        done = _done(step - self.warmup_steps, self.total_steps - self.warmup_steps)
        return _between(self.min_lr, lr, _raised(lr, _wave(lr, done), self.power))


@dataclass(frozen=True)
class PolynomialDecay(Schedule):
    """η until `transition_begin`, then a power of the share that is left, down to `min_lr`."""

    transition_steps: int
    min_lr: float = 0
    power: float = 1
    transition_begin: int = 0

    def _rate(self, lr: Real, step: int, epoch: int) -> Real:
        if step <= self.transition_begin or not self.transition_steps:
            return lr
        left = 1 - _done(step - self.transition_begin, self.transition_steps)
        return _between(self.min_lr, lr, _raised(lr, left, self.power))


@dataclass(frozen=True)
class Sequence(Schedule):
    """Each part from its milestone on, counting its steps from there. An epoch is a step.

    With no milestones, each part lasts for its own length.
    """

    parts: tuple[Schedule, ...]
    milestones: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        starts = self._starts()
        if len(starts) != len(self.parts) or starts != sorted(starts):
            raise UsageError(f"milestones must be {len(self.parts) - 1} step(s), in rising order")

    def _starts(self) -> list[int]:
        if self.milestones is not None:
            return [0, *self.milestones]
        lengths = [getattr(each, each._LENGTH, None) for each in self.parts[:-1]]
        if None in lengths:
            endless = type(self.parts[lengths.index(None)]).__name__
            raise UsageError(f"{endless} has no length of its own, so give milestones")
        return [0, *accumulate(each or 0 for each in lengths)]

    def _rate(self, lr: Real, step: int, epoch: int) -> Real:
        starts = self._starts()
        at = bisect_right(starts, step) - 1
        return self.parts[at]._rate(lr, step - starts[at], step - starts[at])


@dataclass(frozen=True)
class Chain(Schedule):
    """η times the factor of each part. An epoch is a step."""

    parts: tuple[Schedule, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        pending = list(self.parts)
        for part in pending:
            pending += getattr(part, "parts", ())
            for name in (x for x in ("min_lr", "init_lr", "max_lr") if getattr(part, x, 0)):
                raise UsageError(f"a chain multiplies factors, so no part may have a {name}")

    def _rate(self, lr: Real, step: int, epoch: int) -> Real:
        for part in self.parts:
            lr = part.rate(lr, step, step)
        return lr
