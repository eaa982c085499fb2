"""Softmax and its logarithms along the last axis, from a running maximum and sum."""

import math

import torch

from tiled.kernels.machine import join, row_sums


def online(m, x):
    """Each row's maximum and sum of exponentials, and the maximum so far at each tile."""
    tiles = m.load(x, 1, m.columns, m.pick("padding-is-zero", -math.inf, 0.0), "reads-past-row")
    top = torch.full((len(x), 1), m.pick("maximum-starts-at-zero", -math.inf, 0.0))
    total, tops = torch.zeros_like(top), []
    for j, tile in m.each("j", m.pick("partial-tile-dropped", tiles, tiles[:-1])):
        new_top = top.maximum(tile.amax(1, keepdim=True))
        new_top = m.pick("maximum-of-first-tile", new_top, top if j else new_top)
        new_top = new_top.clamp(min=torch.finfo().min)  # a whole tile may be masked
        terms = (tile - new_top).exp()
        terms = m.pick("edge-hides-last-lane", terms, terms[:, :-1])
        part = terms.sum(1, keepdim=True)
        part = m.pick("sum-loses-a-warp", part, terms[:, :-32].sum(1, keepdim=True))
        alpha = m.pick("rescale-in-base-2", (top - new_top).exp(), (top - new_top).exp2())
        alpha = m.pick("sum-not-rescaled", alpha, 1)
        total = total * alpha + m.pick("rescale-after-adding", part, part * alpha if j else part)
        total, top = m.narrow("narrow-sum", total), new_top
        tops.append(top)
    return top, m.pick("sum-of-previous-row", total, total.roll(1, 0)), tops


def forward(m, x, dim=-1, log=False):
    top, total, tops = online(m, x)
    tiles = []
    for j, tile in m.each("j", m.load(x, 1, m.columns)):
        tile = tile - (tops[j] if m.on("output-from-running-maximum") else top)
        tile = tile - total.log() if log else tile.exp() / total
        tiles.append(m.pick("tile-not-stored", tile, 0 * tile))
    return join(tiles, 1, x.shape[1])


def backward(m, dy, x, dim=-1):
    y = m.round(forward(m.correct(), x))
    dot = row_sums(m, y * dy, "dot")
    dot = m.pick("dot-missing", m.pick("dot-of-previous-row", dot, dot.roll(1, 0)), 0)
    if m.on("dot-of-own-tile"):
        tiles = m.load(y * dy, 1, m.columns)
        dot = join((t.sum(1, keepdim=True).expand(t.shape) for t in tiles), 1, x.shape[1])
    return [y * (dy - dot)]


def log_backward(m, dy, x, dim=-1):
    y = m.round(forward(m.correct(), x, log=True))
    return [dy - y.exp() * row_sums(m, dy, "cotangent-sum")]


def logsumexp(m, x, dim=-1):
    top, total, _ = online(m, x)
    return (m.pick("maximum-not-added-back", top, 0) + total.log())[:, 0]


def logsumexp_backward(m, dy, x, dim=-1):
    return [dy[:, None] * (x - logsumexp(m, x)[:, None]).exp()]
