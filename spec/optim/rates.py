"""The learning rate at a step and an epoch, both counted from 0. It is never negative.

Each definition gives the rate outright. torch works some out from the rate of the step before, and
such a form stands apart, as the schedule's `onward`. `schedules.py` declares their options.
"""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from truestep.spec.arithmetic.expression import Expression, Operand, apply, lift
from truestep.spec.arithmetic.forms import any_of, between, no_reassociation
from truestep.spec.arithmetic.primitives import PI, by_sign, maximum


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
    while cycle_start(cycle + 1, t_0, t_mult) <= step:
        cycle += 1
    done = step - cycle_start(cycle, t_0, t_mult)
    return cosine_annealing_lr(lr, done, t_0 * t_mult**cycle, min_lr)


def cycle_start(cycle: int, t_0: int, t_mult: int) -> int:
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
    done = step - stable_end(warmup_steps, decay_steps, stable_steps, total_steps)
    if not 0 <= done < decay_steps:
        height = lift(int(done < 0))
    elif decay_type == "cosine":
        height = _cycles(done, decay_steps, num_cycles)
    elif decay_type == "linear":
        height = _rest(done, decay_steps)
    else:
        height = 1 - _root(_share(done, decay_steps))
    return _decay(floor, lr, height, done, decay_steps)


def stable_end(warmup: int, decay: int, stable: int | None, total: int | None) -> int:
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


def onward_constant(last: Expression, step: int, factor: Expression, total_iters: int) -> Any:
    if step != total_iters:
        return last
    return last / factor if factor else None


def onward_linear(
    last: Expression, step: int, start_factor: Expression, total_iters: int, end_factor: Expression
) -> Any:
    if step > total_iters:
        return last
    if not start_factor and (step == 1 or not end_factor):
        return None
    rise = end_factor - start_factor
    now, before = (total_iters * start_factor + each * rise for each in (step, step - 1))
    return last * any_of(1 + rise / before, now / before)


def onward_polynomial(last: Expression, step: int, total_iters: int, power: Expression) -> Any:
    if step > total_iters:
        return last
    return last * _raised(_rest(step, total_iters) / _rest(step - 1, total_iters), power)


def onward_cosine(
    last: Expression, lr: Expression | None, step: int, t_max: int, min_lr: Expression
) -> Any:
    if (step - 1) % (2 * t_max) == t_max:  # from the bottom, no ratio leads up
        return None if lr is None else last + (lr - min_lr) * (1 - _wave(1, t_max))
    return min_lr + (last - min_lr) * _wave(step, t_max) / _wave(step - 1, t_max)
