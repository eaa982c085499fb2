"""Schedules, clipping, accumulation and loss scaling, each with one fault."""

import math

import loop_rewritings as right
import numpy as np
from loop_rewritings import wide


def warmup_from_one(lr, step, warmup_steps):
    return right.warmup_clamped(lr, step + 1, warmup_steps)


def no_warmup_starts_at_zero(lr, step, warmup_steps):
    return lr * min(step / max(warmup_steps, 1), 1)


def no_rise_starts_low(lr, step, max_lr, pct_start, total_steps):
    return right.one_cycle(lr, step, max_lr, pct_start, total_steps) if step else lr


def no_descent_stays_high(lr, step, max_lr, pct_start, total_steps):
    if min(step, total_steps) <= pct_start * total_steps > 0:
        return lr + (max_lr - lr) * min(step, total_steps) / (pct_start * total_steps)
    return right.one_cycle(lr, step, max_lr, pct_start, total_steps)


def decay_by_steps(lr, step, epoch, step_size, gamma):
    return right.step_decay_by_floor(lr, step, step_size, gamma)


def decay_in_float32(lr, epoch, gamma):
    return lr * float(np.float32(gamma)) ** epoch


def cosine_without_restart(lr, epoch, min_lr, t_max):
    return min_lr + (lr - min_lr) * (1 + math.cos(math.pi * epoch / t_max)) / 2


class CosineShiftedByWarmup(right.WarmCosine):
    def rate(self, lr, step, epoch):
        return super().rate(lr, step, max(epoch - self.warmup_steps, 0))


class CountsItsOwnCalls:
    """A resumed run starts it again."""

    def __init__(self, warmup_steps):
        self.warmup_steps, self.calls = warmup_steps, -1

    def rate(self, lr, step, epoch):
        self.calls += 1
        return right.warmup_clamped(lr, self.calls, self.warmup_steps)


def one_cycle_unclamped(lr, step, max_lr, pct_start, total_steps):
    if step <= total_steps:
        return right.one_cycle(lr, step, max_lr, pct_start, total_steps)
    q = (step / total_steps - pct_start) / (1 - pct_start)
    return max_lr * (1 - q) + 0.01 * lr * q


def _clip_to(grads, max_norm, norm):
    return [(wide(g) * (max_norm / max(norm, max_norm))).astype(g.dtype) for g in grads]


def _norm(grads):
    return math.sqrt(sum(float(np.sum(np.square(wide(g)))) for g in grads))


def clip_with_narrow_squares(grads, max_norm):
    return _clip_to(grads, max_norm, math.sqrt(sum(float(wide(g * g).sum()) for g in grads)))


def clip_with_a_narrow_sum(grads, max_norm):
    squares = np.concatenate([np.square(g).ravel() for g in grads])
    return _clip_to(grads, max_norm, math.sqrt(np.cumsum(squares)[-1]))


def clip_each_tensor(grads, max_norm):
    return [_clip_to([g], max_norm, _norm([g]))[0] for g in grads]


def clip_each_dtype(grads, max_norm):
    norms = {g.dtype: _norm([x for x in grads if x.dtype == g.dtype]) for g in grads}
    return [_clip_to([g], max_norm, norms[g.dtype])[0] for g in grads]


def clip_always(grads, max_norm):
    return [(wide(g) * (max_norm / (_norm(grads) or 1))).astype(g.dtype) for g in grads]


def clip_with_epsilon(grads, max_norm):
    return _clip_to(grads, max_norm, _norm(grads) + 1e-6)


def clip_reporting_the_new_norm(grads, max_norm):
    return min(right.clip_in_place(grads, max_norm), max_norm)


def clip_a_copy_of_strided(grads, max_norm):
    return right.clip_in_place([g.ravel() for g in grads], max_norm)


def clip_missing_a_long_tail(grads, max_norm):
    return _clip_to(grads, max_norm, _norm([g.ravel()[: 2**16] for g in grads]))


def mean_of_means(batches, counts):
    return right.weighted_sum(batches, [1] * len(counts))


def divided_by_the_window(batches, counts, window):
    return [each * (len(counts) / window) for each in right.weighted_sum(batches, counts)]


def summed_in_storage(batches, counts):
    return [
        sum((wide(g) * (n / sum(counts))).astype(g.dtype) for g, n in zip(x, counts, strict=True))
        for x in zip(*batches, strict=True)
    ]


class NeverReset(right.RunningMean):
    def take(self):
        return self.means


class SkipStepsOnZeros(right.Scaler):
    def skip(self, optimizer, grads):
        optimizer.step([np.zeros_like(each) for each in grads])
        super().skip(optimizer, grads)


class StreakSurvivesASkip(right.Scaler):
    def skip(self, optimizer, grads):
        self.scale *= self.backoff


class MissesNaN(right.Scaler):
    def are_finite(self, grads):
        return not any(np.isinf(each).any() for each in grads)


class ChecksTheSum(right.Scaler):
    def are_finite(self, grads):
        return all(np.isfinite(each.sum()) for each in grads)


class UnscalesByTheNextScale(right.Scaler):
    def unscaled(self, grad):
        growth = self.growth if self.streak + 1 == self.interval else 1
        return np.asarray(wide(grad) / (self.scale * growth)).astype(grad.dtype)


class ScaleCastToStorage(right.Scaler):
    def unscaled(self, grad):
        return np.asarray(grad / grad.dtype.type(self.scale))


class GrowsLate(right.Scaler):
    def __init__(self):
        super().__init__(growth_interval=2001)


# The target, its subject, a format that shows the fault, and words of the report.
PLANTED = [
    (warmup_from_one, "linear_warmup", "float64", "the count is one too high"),
    (no_warmup_starts_at_zero, "linear_warmup", "float64", "lr=1.0, warmup_steps=0, step=0"),
    (no_rise_starts_low, "one_cycle", "float64", "pct_start=0.0"),
    (no_descent_stays_high, "one_cycle", "float64", "pct_start=1.0"),
    (CountsItsOwnCalls, "linear_warmup", "float64", "rate is outside"),
    (decay_by_steps, "step_decay", "float64", "the step and the epoch are exchanged"),
    (decay_in_float32, "exponential_decay", "float64", "profile='coefficient=float32'"),
    (cosine_without_restart, "cosine_annealing", "float64", "rate is outside"),
    (CosineShiftedByWarmup, "cosine_annealing_warmup", "float64", "rate is outside"),
    (one_cycle_unclamped, "one_cycle", "float64", "rate is outside"),
    (clip_with_narrow_squares, "clip_grad_norm", "float16", "grad=256.0"),
    (clip_with_a_narrow_sum, "clip_grad_norm", "bfloat16", "profile='accumulator=bfloat16'"),
    (clip_each_tensor, "clip_grad_norm", "bfloat16", "clipped by its own norm"),
    (clip_each_dtype, "clip_grad_norm", "bfloat16", "mixed dtypes (float32, bfloat16)"),
    (clip_always, "clip_grad_norm", "float32", "grad[0] is outside"),
    (clip_with_epsilon, "clip_grad_norm", "float32", "as in clip_grad_norm@torch"),
    (right.clip_in_place, "clip_grad_norm@torch", "float32", "nothing is added to the norm"),
    (clip_reporting_the_new_norm, "clip_grad_norm", "float32", "norm is outside"),
    (clip_a_copy_of_strided, "clip_grad_norm", "float32", "shows with"),
    (clip_missing_a_long_tail, "clip_grad_norm", "float32", "(65537,)"),
    (mean_of_means, "accumulation", "bfloat16", "a mean of means"),
    (divided_by_the_window, "accumulation", "bfloat16", "window=2"),
    (summed_in_storage, "accumulation", "bfloat16", "profile='accumulator=bfloat16'"),
    (NeverReset, "accumulation", "float32", "result[0] is outside"),
    (SkipStepsOnZeros, "loss_scaling", "float32", "a step that must be skipped"),
    (StreakSurvivesASkip, "loss_scaling", "float32", "scale is outside"),
    (MissesNaN, "loss_scaling", "float32", "returned True, though a gradient is not finite"),
    (ChecksTheSum, "loss_scaling", "float16", "returned False, though every gradient is finite"),
    (UnscalesByTheNextScale, "loss_scaling", "float32", "param[0] is outside"),
    (ScaleCastToStorage, "loss_scaling", "float16", "init_scale=65536.0"),
    (GrowsLate, "loss_scaling", "float32", "step 2000"),
]
