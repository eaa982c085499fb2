"""Loops over tiles that several kernels share. `name` prefixes the switches of their faults."""

import torch
from tiled.kernels.machine import column_sums, row_sums


def tiles(length, size):
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


def tail(x, size, dim=-1):
    """A mask of the partial last tile along `dim`, which counts from the end."""
    length = x.shape[dim]
    return (torch.arange(length) >= length - length % size).view(-1, *[1] * (-1 - dim))


def row_means(m, x, name):
    width = x.shape[-1]
    return row_sums(m, x, name) / m.pick(f"{name}-over-padding", width, width + -width % m.columns)


def token_sums(m, x, name):
    return column_sums(m, x.flatten(0, -2), name)


def matmul(m, a, b, name=""):
    total = torch.zeros(a.shape[0], b.shape[1])
    for k in tiles(len(b), 64):
        if not (m.on(f"{name}-drops-partial-tile") and k.stop - k.start < 64):
            total = m.narrow(f"narrow-{name}", total + m.dot(a[:, k], b[k]))
    return total


def logsumexp(m, x, name):
    top, total = torch.full((len(x), 1), -torch.inf), 0
    for tile in m.load(x, -1, 512, m.pick(f"{name}-pads-with-zero", -torch.inf, 0.0)):
        old, top = top, torch.maximum(top, tile.amax(-1, keepdim=True))
        total = total * m.pick(f"{name}-not-rescaled", (old - top).exp(), 1)
        total = total + (tile - top).exp().sum(-1, keepdim=True)
    return top + total.log()


def silu_slope(x):
    s = x.sigmoid()
    return s * (1 + x * (1 - s))
