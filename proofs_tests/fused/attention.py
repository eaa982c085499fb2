"""Flash attention. It is causal, and the last query is aligned with the last key."""

import math

import torch
import torch.nn.functional as F

from fused.kernel import subject
from fused.tiles import tiles

_TILE = 64


def _flash(m, q, k, v, scale, slopes=None, sinks=None, window=math.inf, cap=None):
    (heads, queries), (key_heads, keys) = q.shape[1:3], k.shape[1:3]
    head = torch.arange(heads)
    owner = m.pick("heads-grouped-by-remainder", head // (heads // key_heads), head % key_heads)
    shape, k, v = k.shape, k[:, owner], v[:, owner]
    offset = m.pick("mask-aligned-top-left", keys - queries, 0)
    distances = torch.arange(queries)[:, None] + offset - torch.arange(keys)

    def scores(i, window, slopes, first=0):
        """For each tile of keys that `i` sees: its slice, its scores and their slope in q·k."""
        for j in tiles(keys, _TILE):
            distance = distances[i, j]
            seen = (distance >= first) & (distance < window)
            if seen.any():
                s, slope = m.dot(q[:, :, i], k[:, :, j].mT) * scale, scale
                if cap:
                    t = (s / cap).tanh()
                    s, slope = cap * t, scale * (1 - m.pick("cap-slope-not-squared", t * t, t))
                if slopes is not None:
                    s = s - slopes[:, None, None] * distance
                yield j, s.masked_fill(~seen, -torch.inf), slope

    out, lse = torch.empty_like(q), torch.empty(*q.shape[:3], 1)
    for i in tiles(queries, _TILE):
        # A finite start keeps a row that sees nothing of its first tile from making NaN.
        top, total, acc = torch.full_like(lse[:, :, i], -1e30), 0, 0
        if sinks is not None:
            top, total = sinks[:, None, None] * m.pick("sink-scaled", 1, scale), 1
        wide = window + m.pick("window-one-too-wide", 0, 1)
        for j, s, _ in scores(i, wide, slopes, m.pick("sees-next-key", 0, -1)):
            old, top = top, torch.maximum(top, s.amax(-1, keepdim=True))
            p, shrink = (s - top).exp(), (old - top).exp()
            total = total * shrink + p.sum(-1, keepdim=True)
            shrink = m.pick("last-tile-not-rescaled", shrink, shrink if j.stop < keys else 1)
            acc = acc * shrink + m.dot(p, v[:, :, j])
        out[:, :, i], lse[:, :, i] = acc / total, top + total.log()

    def backward(dout):
        dq, dk, dv = (torch.zeros_like(x) for x in (q, k, v))
        delta = (dout * m.round(out)).sum(-1, keepdim=True)
        saved = m.pick("logsumexp-saved-in-bfloat16", lse, lse.bfloat16().float())
        reach, biases = m.pick("window-forgotten", window, math.inf), slopes
        if m.on("slopes-of-key-heads"):
            biases = slopes[owner]
        for i in tiles(queries, _TILE):
            for j, s, slope in scores(i, reach, biases):
                p = (s - saved[:, :, i]).exp()
                ds = p * (m.dot(dout[:, :, i], v[:, :, j].mT) - delta[:, :, i]) * slope
                dq[:, :, i] = m.narrow("narrow-dq", dq[:, :, i] + m.dot(ds, k[:, :, j]))
                dv[:, :, j] += m.dot(p.mT, dout[:, :, i])
                if not (m.on("dk-skips-partial-query-tile") and i.stop - i.start < _TILE):
                    dk[:, :, j] += m.dot(ds.mT, q[:, :, i])
        adds = m.pick(
            "dv-from-one-head-of-group", 1, head[:, None, None] % (heads // key_heads) == 0
        )
        dk, dv = (torch.zeros(shape).index_add_(1, owner, x) for x in (dk, dv * adds))
        if sinks is None:
            return dq, dk, dv
        terms = -(sinks[:, None, None] - saved).exp() * delta
        return dq, dk, dv, m.pick("dsinks-from-first-sample", terms, terms[:1]).sum((0, 2, 3))

    return out, backward


def _qkv(normal, batch, heads, key_heads, queries, keys, width):
    q = normal(batch, heads, queries, width)
    return q, normal(batch, key_heads, keys, width), normal(batch, key_heads, keys, width)


def plain_causal_attention(q, k, v):
    scores = torch.einsum("bhqd,bhkd->bhqk", q, k) / math.sqrt(q.shape[-1])
    future = torch.triu(torch.ones(scores.shape[-2:], dtype=torch.bool), diagonal=1)
    weights = torch.softmax(scores.masked_fill(future, float("-inf")).float(), dim=-1)
    return torch.einsum("bhqk,bhkd->bhqd", weights.to(v.dtype), v)


@subject(
    plain_causal_attention,
    lambda normal, batch=2, heads=4, tokens=203, width=64: _qkv(
        normal, batch, heads, heads, tokens, tokens, width
    ),
    forward="sees-next-key last-tile-not-rescaled",
    backward="dk-skips-partial-query-tile logsumexp-saved-in-bfloat16",
)
def causal_attention(m, q, k, v):
    return _flash(m, q, k, v, q.shape[-1] ** -0.5)


def plain_alibi_attention(q, k, v, slopes):
    queries, keys = q.size(2), k.size(2)
    distance = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)[None, :]
    bias = torch.where(distance >= 0, -slopes.view(-1, 1, 1).float() * distance, -math.inf)
    out = F.scaled_dot_product_attention(q.float(), k.float(), v.float(), bias, enable_gqa=True)
    return out.to(q.dtype)


@subject(
    plain_alibi_attention,
    lambda normal, batch=1, heads=12, key_heads=4, queries=139, keys=277, width=64: (
        *_qkv(normal, batch, heads, key_heads, queries, keys, width),
        2 ** (-8 * torch.arange(1, heads + 1) / heads),
    ),
    forward="mask-aligned-top-left heads-grouped-by-remainder",
    backward="slopes-of-key-heads dv-from-one-head-of-group",
)
def alibi_attention(m, q, k, v, slopes):
    return _flash(m, q, k, v, q.shape[-1] ** -0.5, slopes=slopes)


def plain_sink_attention(q, k, v, sinks, window=128):
    batch, heads, tokens, width = q.shape
    k, v = (x.repeat_interleave(heads // x.shape[1], dim=1) for x in (k, v))
    hidden = q.new_full((tokens, tokens), -float("inf"))
    scores = q @ k.transpose(-2, -1)
    scores *= width**-0.5
    scores += hidden.triu(1) + hidden.tril(-window)
    scores = torch.cat([scores, sinks.reshape(1, -1, 1, 1).expand(batch, -1, tokens, 1)], dim=-1)
    return F.softmax(scores, dim=-1)[..., :-1] @ v


@subject(
    plain_sink_attention,
    lambda normal, batch=2, heads=4, key_heads=2, tokens=211, width=64: (
        *_qkv(normal, batch, heads, key_heads, tokens, tokens, width),
        normal(heads),
    ),
    forward="window-one-too-wide sink-scaled",
    backward="window-forgotten dsinks-from-first-sample",
    window=128,
)
def sink_attention(m, q, k, v, sinks, window):
    return _flash(m, q, k, v, q.shape[-1] ** -0.5, sinks=sinks, window=window)


def plain_capped_attention(q, k, v, scale, cap=50.0):
    outputs, group = [], q.shape[1] // k.shape[1]
    mask = torch.ones(q.shape[2], k.shape[2]).tril()
    for h in range(q.shape[1]):
        scores = torch.bmm(q[:, h].float(), k[:, h // group].float().transpose(1, 2)) * scale
        scores = (torch.tanh(scores / cap) * cap).masked_fill(mask == 0, -1e9)
        weights = torch.exp(scores - scores.amax(-1, keepdim=True))
        outputs.append(weights / weights.sum(-1, keepdim=True) @ v[:, h // group].float())
    return torch.stack(outputs, dim=1).to(q.dtype)


@subject(
    plain_capped_attention,
    lambda normal, batch=1, heads=4, key_heads=2, tokens=331, width=80: _qkv(
        normal, batch, heads, key_heads, tokens, tokens, width
    ),
    forward="cap-ignored default-scale",
    backward="cap-slope-not-squared narrow-dq",
    scale=0.125,
    cap=20.0,
)
def capped_attention(m, q, k, v, scale, cap):
    scale = m.pick("default-scale", scale, q.shape[-1] ** -0.5)
    return _flash(m, q, k, v, scale, cap=m.pick("cap-ignored", cap, None))
