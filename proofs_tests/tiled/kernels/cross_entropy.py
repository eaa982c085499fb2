"""Cross-entropy in chunks of rows and tiles of the vocabulary, which keeps only the logsumexp."""

import torch

from tiled.kernels.machine import join, row_sums
from tiled.kernels.softmax import logsumexp

_IGNORED = -100


def _hits(m, target, j):
    """Where in tile `j` each row's target is."""
    lane = torch.arange(m.columns)
    hits = m.pick("target-lacks-tile-offset", j * m.columns, 0) + lane == target[:, None]
    return m.pick("target-missed-at-tile-start", hits, hits & (lane > 0))


def _weights(m, target, reduction):
    """What each row's loss counts for."""
    chunks, weights = (target != _IGNORED).float().split(m.rows), []
    count = m.pick("mean-counts-ignored-rows", sum(map(torch.sum, chunks)), len(target))
    for _, kept in m.each("i", chunks):
        divisor = m.pick("mean-of-chunk-means", count, kept.sum() * len(chunks))
        kept = m.pick("ignored-rows-kept", m.pick("chunk-dropped", kept, 0 * kept), 1 + 0 * kept)
        weights.append(kept / divisor if reduction == "mean" else kept)
    return torch.cat(weights)


def _classes(m, x):
    return x.shape[1] + m.on("smoothing-over-padded-width") * (-x.shape[1] % m.columns)


def forward(m, x, target, reduction="mean", label_smoothing=0.0):
    log, chosen = m.narrow("narrow-logsumexp", logsumexp(m, x)), 0
    for j, tile in m.each("j", m.load(x, 1, m.columns)):
        chosen = m.pick("target-logit-overwritten", chosen, 0) + tile.where(
            _hits(m, target, j) > 0, 0
        ).sum(1)
    losses = log - chosen
    if label_smoothing:
        uniform = log - row_sums(m, x, "logit-sum")[:, 0] / _classes(m, x)
        losses = (1 - label_smoothing) * losses + label_smoothing * uniform
    losses = losses * _weights(m, target, reduction)
    if reduction == "none":
        return losses
    total = torch.zeros(())
    for loss in losses:
        total = m.narrow("narrow-loss-sum", total + loss)
    return total


def backward(m, dy, x, target, reduction="mean", label_smoothing=0.0):
    log = m.narrow("narrow-logsumexp", logsumexp(m, x))[:, None]
    log = m.pick("logsumexp-of-previous-row", log, log.roll(1, 0))
    dy = m.pick("cotangent-of-first-row", m.pick("cotangent-ignored", dy, 1), dy.flatten()[0])
    weights, tiles = _weights(m, target, reduction), []
    floor = m.pick("smoothing-floor-missing", label_smoothing / _classes(m, x), 0)
    peak = m.pick("target-not-smoothed", 1 - label_smoothing, 1)
    for j, tile in m.each("j", m.load(x, 1, m.columns)):
        p = m.pick("logsumexp-of-own-tile", tile - log, tile.log_softmax(1)).exp()
        p = m.cast("probabilities-in-float16", p, torch.half)
        rows = m.pick("ignored-rows-kept-in-tile", weights, weights.max().expand(len(x))) * dy
        gradient = (p - floor - peak * _hits(m, target, j)) * rows[:, None]
        # The gradient overwrites the logits, which therefore stay wherever a store is missed.
        tiles.append(m.pick("tile-keeps-logits", gradient, tile))
    return [join(tiles, 1, x.shape[1])]
