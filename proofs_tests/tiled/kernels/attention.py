"""Flash attention: an online softmax in base 2, and a backward from the output and logsumexp."""

import math

import torch

from tiled.kernels.machine import join

LOG2E = 1 / math.log(2)


def _scale(m, width, scale):
    width = m.pick("scale-from-padded-width", width, 1 << (width - 1).bit_length())
    return m.pick("scale-argument-ignored", scale, None) or width**-0.5


def _is_skipped(m, i, j, is_causal):
    """A causal kernel never visits a tile that lies wholly above the diagonal."""
    last_query = m.pick("diagonal-tile-skipped", (i + 1) * m.rows - 1, max(i * m.rows - 1, 0))
    return is_causal and j * m.columns > last_query


def _scores(m, q, k, i, j, lengths, is_causal, scale):
    scale = m.pick("scale-twice", scale, scale * scale)
    log2e = m.pick("log2e-missing", m.pick("log2e-of-three-digits", LOG2E, 1.44), 1)
    scores = m.dot(q, k.mT) * (scale * log2e)
    query = i * m.rows + torch.arange(m.rows)[:, None]
    key = m.pick("mask-lacks-tile-offset", j * m.columns, 0) + torch.arange(m.columns)
    end = lengths[1] + m.on("edge-admits-one-more-key") - m.on("edge-hides-last-key")
    seen = (key < end) | m.on("padded-keys-unmasked") | m.on("keys-read-past-end")
    if is_causal and not m.on("causal-mask-missing"):
        query = query + m.pick("causal-aligned-to-end", 0, lengths[1] - lengths[0])
        query = m.pick("causal-sees-next-key", query, query + 1)
        seen = seen & (key <= m.pick("causal-hides-own-key", query, query - 1))
    return scores.where(seen, m.pick("mask-multiplies-scores", -math.inf, 0.0))


def _forward(m, q, k, v, is_causal, scale):
    lengths, scale = (q.shape[-2], k.shape[-2]), _scale(m, q.shape[-1], scale)
    v = m.pick("values-of-next-head", v, v.roll(-1, -3))
    keys, values = (m.load(x, -2, m.columns, unmasked="keys-read-past-end") for x in (k, v))
    outputs, logs, acc = [], [], 0
    for i, qi in m.each("i", m.load(q, -2, m.rows)):
        top = torch.full((*qi.shape[:-1], 1), torch.finfo().min)
        total, old_alpha = torch.zeros_like(top), 1
        acc = m.pick("accumulator-not-reset", torch.zeros_like(qi), acc)
        for j, kj in m.each("j", m.pick("partial-key-tile-dropped", keys, keys[:-1])):
            if _is_skipped(m, i, j, is_causal):
                break
            scores = _scores(m, qi, kj, i, j, lengths, is_causal, scale)
            new_top = top.maximum(scores.amax(-1, keepdim=True))
            alpha = m.pick("rescale-in-base-e", (top - new_top).exp2(), (top - new_top).exp())
            p = (scores - m.pick("weights-from-old-maximum", new_top, top if j else new_top)).exp2()
            total = total * m.pick("sum-not-rescaled", alpha, 1) + p.sum(-1, keepdim=True)
            total = m.narrow("narrow-sum", total)
            p = m.cast("weights-in-bfloat16", p, torch.bfloat16)
            p = m.cast("weights-in-float8", p, torch.float8_e4m3fn)
            part = m.dot(p, m.pick("values-of-previous-tile", values[j], values[j - 1]))
            factor = m.pick(
                "accumulator-not-rescaled", m.pick("stale-rescale", alpha, old_alpha), 1
            )
            factor = m.pick("small-rescale-skipped", factor, alpha.where(alpha < 0.95, 1))
            if not j and m.on("accumulator-not-reset"):
                factor = 1
            acc = acc * factor + m.pick("rescale-after-adding", part, part * alpha if j else part)
            acc, top, old_alpha = m.narrow("narrow-accumulator", acc), new_top, alpha
        output = acc / total.where(total > 0, 1)
        outputs.append(m.pick("output-not-stored", m.pick("not-normalized", output, acc), 0 * acc))
        logs.append(top + total.log2())
    return join(outputs, -2, lengths[0]), join(logs, -2, lengths[0])


def forward(m, q, k, v, is_causal=False, scale=None):
    return _forward(m, q, k, v, is_causal, scale)[0]


def backward(m, do, q, k, v, is_causal=False, scale=None):
    """One program for each tile of keys. They add to dq atomically, in a float32 buffer."""
    output, log = _forward(m.correct(), q, k, v, is_causal, scale)
    lengths, scale = (q.shape[-2], k.shape[-2]), _scale(m, q.shape[-1], scale)
    log = m.narrow("narrow-logsumexp", m.pick("logsumexp-in-base-e", log, log / LOG2E))
    log = m.pick("logsumexp-of-first-head", log, log[..., :1, :, :].expand(log.shape))
    log = m.pick("logsumexp-of-next-row", log, log.roll(-1, -2))
    terms = m.round(output) * do
    terms = m.pick("delta-over-half-the-width", terms, terms[..., : q.shape[-1] // 2])
    delta = m.cast("delta-in-bfloat16", terms.sum(-1, keepdim=True), torch.bfloat16)
    queries, dos, logs, deltas = (
        m.load(x, -2, m.rows, unmasked="queries-read-past-end") for x in (q, do, log, delta)
    )
    values = m.load(v, -2, m.columns)
    dq, dks, dvs, dk = [torch.zeros_like(qi) for qi in queries], [], [], 0
    for j, kj in m.each("j", m.load(k, -2, m.columns)):
        dk, dv = m.pick("dk-not-reset", torch.zeros_like(kj), dk), torch.zeros_like(kj)
        for i, qi in m.each("i", m.pick("partial-query-tile-dropped", queries, queries[:-1])):
            if _is_skipped(m, i, j, is_causal):
                continue
            p = (_scores(m, qi, kj, i, j, lengths, is_causal, scale) - logs[i]).exp2()
            p = m.cast("weights-in-bfloat16", p, torch.bfloat16)
            doi = m.pick("dv-from-previous-cotangent-tile", dos[i], dos[i - 1])
            dv = m.narrow("narrow-dv", dv + m.dot(p.mT, doi))
            shift = m.pick("delta-of-previous-tile", deltas[i], deltas[i - 1])
            ds = p * (m.dot(dos[i], values[j].mT) - m.pick("delta-missing", shift, 0))
            ds = m.cast("ds-in-float8", ds, torch.float8_e5m2)
            dk = m.narrow("narrow-dk", dk + m.dot(m.pick("ds-not-transposed", ds.mT, ds), qi))
            part = m.dot(ds, kj)
            part = m.pick("dq-loses-an-update", m.pick("dq-added-twice", part, 2 * part), 0 * part)
            dq[i] = m.narrow("narrow-dq", m.pick("dq-overwritten", dq[i], 0) + part)
        dks.append(dk * m.pick("dk-lacks-scale", m.pick("dk-scaled-twice", scale, scale**2), 1))
        dvs.append(m.pick("dv-not-stored", dv * m.pick("dv-scaled", 1, scale), 0 * dv))
    scale = m.pick("dq-lacks-scale", m.pick("dq-keeps-log2e", scale, scale * LOG2E), 1)
    return join(dq, -2, lengths[0]) * scale, join(dks, -2, lengths[1]), join(dvs, -2, lengths[1])
