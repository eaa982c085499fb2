"""A user's schedule, as the commands in the docs name it."""

import math


def cosine(epoch, *, lr, eta_min, t_max):
    return eta_min + (lr - eta_min) * (1 + math.cos(math.pi * (epoch % t_max) / t_max)) / 2
