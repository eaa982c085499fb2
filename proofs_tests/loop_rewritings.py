"""Correct schedules, clipping, accumulation and loss scaling, written in different ways."""

import math

import numpy as np


def wide(array):
    return array.astype(np.float64 if array.dtype == np.float64 else np.float32)


def constant(lr):
    return lr


def warmup_clamped(lr, step, warmup_steps):
    return lr / warmup_steps * min(step, warmup_steps) if warmup_steps else lr


def step_decay_by_floor(lr, epoch, step_size, gamma):
    return lr * math.pow(gamma, math.floor(epoch / step_size))


def decay_by_squaring(lr, epoch, gamma):
    factor = 1.0
    while epoch:
        factor, gamma, epoch = factor * (gamma if epoch % 2 else 1), gamma * gamma, epoch // 2
    return lr * factor


def cosine(lr, epoch, min_lr, t_max):
    return min_lr + (lr - min_lr) * (1 + math.cos(math.pi * (epoch % t_max) / t_max)) / 2


def cosine_as_a_factor(lr, epoch, min_lr, t_max):
    floor = min_lr / lr
    return lr * ((1 - floor) * 0.5 * (1 + np.cos(np.pi * (epoch % t_max / t_max))) + floor)


def cosine_squared(lr, epoch, min_lr, t_max):
    return min_lr + (lr - min_lr) * math.cos(math.pi / (2 * t_max) * (epoch % t_max)) ** 2


def cosine_about_the_middle(lr, epoch, min_lr, t_max):
    return (lr + min_lr) / 2 + (lr - min_lr) / 2 * math.cos(epoch % t_max * (math.pi / t_max))


class WarmCosine:
    def __init__(self, warmup_steps, min_lr, t_max):
        self.warmup_steps, self.rest = warmup_steps, (min_lr, t_max)

    def rate(self, lr, step, epoch):
        if step < self.warmup_steps:
            return step / self.warmup_steps * lr
        return cosine(lr, epoch, *self.rest)


def one_cycle(lr, step, max_lr, pct_start, total_steps):
    u = min(step / total_steps, 1.0)
    if u < pct_start:
        return lr + (max_lr - lr) * u / pct_start
    q = (u - pct_start) / (1 - pct_start) if u < 1 else 1
    return max_lr * (1 - q) + 0.01 * lr * q


def one_cycle_interpolated(lr, step, max_lr, pct_start, total_steps):
    return np.interp(step, [0, pct_start * total_steps, total_steps], [lr, max_lr, lr / 100])


def clip_in_place(grads, max_norm):
    norm = math.sqrt(sum(float(np.sum(np.square(wide(g)))) for g in grads))
    if norm > max_norm:
        for g in grads:
            g[...] = wide(g) * (max_norm / norm)
    return norm


def clip_without_a_branch(grads, max_norm):
    norm = np.linalg.norm([np.linalg.norm(wide(g).ravel()) for g in grads])
    return [(wide(g) / max(norm, max_norm) * max_norm).astype(g.dtype) for g in grads]


def clip_by_a_scaled_norm(grads, max_norm):
    flat = np.concatenate([wide(g).ravel() for g in grads])
    most = np.abs(flat).max(initial=0)
    norm = most * np.sqrt(np.sum(np.square(flat / most))) if most else most
    factor = max_norm * min(1 / norm, 1 / max_norm)
    return [(wide(g) * factor).astype(g.dtype) for g in grads], norm


def weighted_sum(batches, counts):
    tensors = zip(*batches, strict=True)
    sums = [sum(n * wide(g) for g, n in zip(each, counts, strict=True)) for each in tensors]
    return [each / sum(counts) for each in sums]


def weights_first(batches, counts):
    weights = [each / sum(counts) for each in counts]
    return [
        sum(w * wide(g) for g, w in zip(each, weights, strict=True)).astype(each[0].dtype)
        for each in zip(*batches, strict=True)
    ]


class RunningMean:
    def __init__(self):
        self.means, self.seen = None, 0

    def add(self, grads, count):
        self.seen += count
        means = self.means or [0.0] * len(grads)
        pairs = zip(means, grads, strict=True)
        self.means = [m + count / self.seen * (wide(g) - m) for m, g in pairs]

    def take(self):
        means, self.means, self.seen = self.means, None, 0
        return means


class Scaler:
    def __init__(
        self, init_scale=65536.0, growth_factor=2.0, backoff_factor=0.5, growth_interval=2000
    ):
        self.scale, self.streak = init_scale, 0
        self.growth, self.backoff, self.interval = growth_factor, backoff_factor, growth_interval

    def step(self, optimizer, scaled_grads):
        if not self.are_finite(scaled_grads):
            self.skip(optimizer, scaled_grads)
            return False
        optimizer.step([self.unscaled(each) for each in scaled_grads])
        self.streak += 1
        if self.streak == self.interval:
            self.scale, self.streak = self.scale * self.growth, 0
        return True

    def are_finite(self, grads):
        return all(np.isfinite(each).all() for each in grads)

    def unscaled(self, grad):
        return np.asarray(wide(grad) * (1 / self.scale)).astype(grad.dtype)

    def skip(self, optimizer, grads):
        self.scale, self.streak = self.scale * self.backoff, 0


REWRITINGS = [
    (constant, "constant"),
    (warmup_clamped, "linear_warmup"),
    (step_decay_by_floor, "step_decay"),
    (decay_by_squaring, "exponential_decay"),
    (cosine, "cosine_annealing"),
    (cosine_as_a_factor, "cosine_annealing"),
    (cosine_squared, "cosine_annealing"),
    (cosine_about_the_middle, "cosine_annealing"),
    (WarmCosine, "cosine_annealing_warmup"),
    (one_cycle, "one_cycle"),
    (one_cycle_interpolated, "one_cycle"),
    (clip_in_place, "clip_grad_norm"),
    (clip_without_a_branch, "clip_grad_norm"),
    (clip_by_a_scaled_norm, "clip_grad_norm"),
    (weighted_sum, "accumulation"),
    (weights_first, "accumulation"),
    (RunningMean, "accumulation"),
    (Scaler, "loss_scaling"),
]
