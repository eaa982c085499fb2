"""A split-K matrix product. Each split takes every few tiles of the sum, and adds atomically."""

import torch

from tiled.kernels.machine import column_sums, join


def _tile(m, left, right, bias, stale):
    steps = len(left) - m.on("partial-k-tile-dropped")
    steps -= steps % m.splits * m.on("uneven-split-dropped")
    total = torch.zeros(m.rows, m.rows)
    total, acc = m.pick("output-not-zeroed", total, stale), 0
    for split, first in m.each("split", range(min(m.splits, steps))):
        acc = m.pick("accumulator-not-reset", torch.zeros_like(total), acc)
        for _, k in m.each("k", range(first, steps, m.splits)):
            part = m.dot(left[k], m.pick("operand-of-previous-stage", right[k], right[k - 1]))
            acc = m.narrow("narrow-accumulator", acc + m.pick("k-tile-twice", part, 2 * part))
        part = m.narrow("narrow-split-parts", m.pick("split-lost", acc, 0 * acc))
        part = m.cast("split-parts-in-bfloat16", part, torch.bfloat16)
        total = m.narrow("narrow-atomic-adds", m.pick("split-overwrites", total, 0) + part)
        if split == 0 or m.on("bias-in-every-split"):
            total = total + m.pick("bias-missing", bias, 0)
    return m.pick("tile-transposed", m.pick("tile-not-stored", total, 0 * total), total.T)


def product(m, a, b, bias=None):
    """The tiles of the result are square, of `m.rows`, and take `m.columns` terms in a step."""
    if m.on("k-edge-hides-last-term"):
        a, b = a[:, :-1], b[:-1]
    if m.on("right-strides-swapped"):
        b = b.T.reshape(b.shape)
    a = m.cast("left-operand-in-bfloat16", a, torch.bfloat16)
    left, right = (
        [
            m.load(x, 1 - dim, m.rows)
            for x in m.load(whole, dim, m.columns, unmasked="k-reads-past-end")
        ]
        for whole, dim in ((a, 1), (b, 0))
    )
    biases = m.load(torch.zeros(b.shape[1]) if bias is None else bias, 0, m.rows)
    bands, tile = [], torch.zeros(m.rows, m.rows)
    for _, band in m.each("i", zip(*left, strict=True)):
        tiles = []
        for j, column in m.each("j", zip(*right, strict=True)):
            tile = _tile(m, band, column, biases[m.pick("bias-lacks-tile-offset", j, 0)], tile)
            tiles.append(tile)
        if m.on("tiles-swapped"):
            tiles[:2] = tiles[1::-1]
        bands.append(join(tiles, 1, b.shape[1]))
    return join(bands, 0, len(a))


def backward(m, dy, a, b):
    factors = m.each("gradient", [(dy, b.T), (a.T, dy)])
    return [product(m, *pair) for _, pair in factors]


def linear(m, x, weight, bias):
    return product(m, x, weight.T, bias)


def linear_backward(m, dy, x, weight, bias):
    factors = m.each("gradient", [(dy, weight), (dy.T, x)])
    return [*(product(m, *pair) for _, pair in factors), column_sums(m, dy, "dbias")]
