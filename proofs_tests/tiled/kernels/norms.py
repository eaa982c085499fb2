"""layer_norm, which merges its tiles by Welford's update, and rms_norm, which has no bias."""

import torch

from tiled.kernels.machine import column_sums, join, row_sums


def _welford(m, x):
    """The mean, and the sum of squared deviations from it."""
    width, tiles = x.shape[1], m.load(x, 1, m.columns)
    mean, squares, count = torch.zeros(len(x), 1), 0, 0
    for j, tile in m.each("j", m.pick("partial-tile-dropped", tiles, tiles[:-1])):
        size = m.pick("padding-counted", min(m.columns, width - j * m.columns), m.columns)
        tile_mean = tile.sum(1, keepdim=True) / size
        deviations = (tile - tile_mean)[:, : m.pick("padding-in-variance", size, None)]
        gap, merged = tile_mean - mean, count + size
        share = m.pick("merge-weighs-tiles-equally", size / merged, 1 / (j + 1))
        share = m.pick("merge-count-one-too-many", share, size / (merged + 1))
        mean = m.narrow("narrow-running-mean", mean + gap * share)
        cross = m.pick("merge-uses-new-count", count, merged) * size / merged
        squares = squares + deviations.square().sum(1, keepdim=True)
        squares = squares + gap * gap * m.pick("merge-lacks-cross-term", cross, 0)
        squares, count = m.narrow("narrow-running-squares", squares), merged
    if m.on("variance-from-raw-moments"):
        squares = x.square().sum(1, keepdim=True) - width * mean * mean
    return mean, squares


def _statistics(m, x, is_centered, eps):
    if is_centered or m.on("mean-subtracted"):
        mean, squares = _welford(m, x)
    else:
        terms = m.pick("squares-in-float16", x * x, (x * x).half().float())
        mean, squares = 0, row_sums(m, terms, "squares")
    width = x.shape[1]
    width += m.on("divides-by-padded-width") * (-width % m.columns) - m.on("unbiased-variance")
    eps = m.pick("eps-missing", m.pick("eps-hard-coded", eps, 1e-6), 0)
    variance = squares / width
    rstd = (variance + m.pick("eps-before-division", eps, eps / width)).rsqrt()
    return mean, m.pick("eps-outside-root", rstd, 1 / (variance.sqrt() + eps))


def forward(m, x, weight, bias=None, *, eps):
    mean, rstd = _statistics(m, x, bias is not None, eps)
    rstd = m.pick("rstd-of-previous-row", rstd, rstd.roll(1, 0))
    weights, tiles = m.load(weight, 0, m.columns), []
    biases = m.load(0 * weight if bias is None else bias, 0, m.columns)
    for j, tile in m.each("j", m.load(x, 1, m.columns)):
        normal = (tile - m.pick("mean-not-subtracted", mean, 0)) * rstd
        tile = normal * weights[m.pick("weight-lacks-tile-offset", j, 0)]
        tile = tile + m.pick("bias-missing", biases[j], 0)
        tiles.append(m.pick("tile-not-stored", tile, 0 * tile))
    return join(tiles, 1, x.shape[1])


def backward(m, dy, x, weight, bias=None, *, eps):
    mean, rstd = _statistics(m, x, bias is not None, eps)
    rstd = m.cast("rstd-saved-in-bfloat16", rstd, torch.bfloat16)
    rstd = m.pick("rstd-of-previous-row", rstd, rstd.roll(1, 0))
    normal, weighted = (x - m.narrow("narrow-saved-mean", mean)) * rstd, dy * weight
    width = x.shape[1] + m.on("projection-over-padded-width") * (-x.shape[1] % m.columns)
    terms = normal * m.pick("projection-lacks-weight", weighted, dy)
    along = m.pick("projection-missing", row_sums(m, terms, "projection") / width, 0)
    dx = weighted - normal * along
    dweight = column_sums(m, dy * m.pick("dweight-from-raw-input", normal, x), "dweight")
    if bias is None:
        return dx * rstd, dweight
    dx = dx - m.pick("mean-term-missing", row_sums(m, weighted, "mean-term") / width, 0)
    return dx * rstd, dweight, column_sums(m, dy, "dbias")
