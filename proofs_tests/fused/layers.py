"""Routing to experts, embeddings and chains of matrix products."""

import math

import torch
import torch.nn.functional as F
from tiled.kernels.machine import row_sums

from fused.kernel import subject
from fused.tiles import matmul, silu_slope, tail


def _add_rows(m, rows, index, count, name):
    """Float32 atomic adds, in waves that each write to a row at most once."""
    total, waiting = torch.zeros(count, rows.shape[1]), torch.arange(len(index))
    if not (m.on(f"narrow-{name}") or m.on(f"{name}-not-atomic")):
        return total.index_add_(0, index, rows)
    while len(waiting):
        first = torch.full((count,), len(index))
        first.scatter_reduce_(0, index[waiting], waiting, "amin")
        wave, leader = first[first < len(index)], first[index[waiting]]
        total[index[wave]] = m.narrow(f"narrow-{name}", total[index[wave]] + rows[wave])
        # Without atomics, of the updates to a row from one block only one survives.
        block = m.pick(f"{name}-not-atomic", 1, m.rows)
        waiting = waiting[waiting // block != leader // block]
    return total


def plain_router(logits, k=2):
    weights, experts = torch.topk(F.softmax(logits, dim=-1, dtype=torch.float32), k, dim=-1)
    weights = weights / weights.sum(dim=-1, keepdim=True)
    return weights.to(logits.dtype), experts


@subject(
    plain_router,
    lambda normal, tokens=1709, experts=60: (normal(tokens, experts),),
    forward="last-expert-masked not-renormalised",
    backward="only-diagonal-of-jacobian projection-omits-last-choice",
    resembles="softmax",
    k=4,
)
def top_k_router(m, logits, k):
    """Of equal logits, it takes the first."""
    left, choices = logits.clone(), []
    if m.on("last-expert-masked"):
        left[:, -1] = -torch.inf
    for _ in range(k):
        choices.append(left.argmax(1, keepdim=True))
        left.scatter_(1, choices[-1], -torch.inf)
    experts = torch.cat(choices, 1)
    e = (logits - logits.gather(1, choices[0])).exp()
    chosen = e.gather(1, experts)
    weights = chosen / m.pick("not-renormalised", chosen, e).sum(1, keepdim=True)

    def backward(dy):
        terms = dy * weights
        projection = m.pick("projection-omits-last-choice", terms, terms[:, :-1]).sum(1, True)
        dx = terms - weights * m.pick("only-diagonal-of-jacobian", projection, terms)
        return torch.zeros_like(logits).scatter_(1, experts, dx)

    return (weights, experts), backward


def plain_combine(outputs, weights, slots):
    tokens, k = weights.shape
    combined = torch.zeros(tokens, outputs.shape[1], dtype=outputs.dtype)
    combined.index_add_(0, slots // k, outputs * weights.flatten()[slots, None])
    return combined


def _dispatched(normal, tokens=149, k=4, width=515, experts=16):
    """Row i of the outputs is for choice `slots[i]`, and the rows are in order of their experts."""
    outputs, weights = normal(tokens * k, width), normal(tokens, k).softmax(1)
    chosen = torch.rand(tokens, experts).argsort(1)[:, :k]
    return outputs, weights, chosen.flatten().argsort(stable=True)


@subject(
    plain_combine,
    _dispatched,
    forward="last-row-dropped sum-not-atomic",
    backward="dweights-drops-partial-tile dweights-left-in-expert-order",
)
def combine_experts(m, outputs, weights, slots):
    token, scale = slots // weights.shape[1], weights.flatten()[slots, None]
    rows = outputs * scale
    if m.on("last-row-dropped"):
        rows[-1] = 0

    def backward(dy):
        dots = row_sums(m, dy[token] * outputs, "dweights")
        dots = m.pick("dweights-left-in-expert-order", dots[slots.argsort()], dots)
        return dy[token] * scale, dots.view(weights.shape)

    return _add_rows(m, rows, token, len(weights), "sum"), backward


def plain_embedding(table, ids, padding_idx=None):
    return F.embedding(ids, table, padding_idx) * math.sqrt(table.shape[1])


def _text(normal, words=503, width=200, batch=3, tokens=347):
    """Word frequencies follow Zipf's law."""
    table, frequencies = normal(words, width), 1 / torch.arange(1, words + 1)
    return table, torch.multinomial(frequencies.expand(batch, -1), tokens, replacement=True)


@subject(
    plain_embedding,
    _text,
    forward="scale-in-bfloat16",
    backward="padding-row-gets-gradient dtable-not-atomic narrow-dtable",
    padding_idx=1,
)
def scaled_embedding(m, table, ids, padding_idx):
    scale = torch.tensor(table.shape[1] ** 0.5)

    def backward(dy):
        dtable = _add_rows(m, dy.flatten(0, -2) * scale, ids.flatten(), len(table), "dtable")
        if padding_idx is not None and not m.on("padding-row-gets-gradient"):
            dtable[padding_idx] = 0
        return dtable

    return table[ids] * m.cast("scale-in-bfloat16", scale, torch.bfloat16), backward


def plain_lora(x, a, b, frozen, alpha=16):
    y = x @ frozen.t()
    y += (x @ a.t()) @ b.t() * (alpha / a.shape[0])
    return y


@subject(
    plain_lora,
    lambda normal, rows=269, width=391, outputs=323, rank=16: (
        normal(rows, width),
        normal(rank, width) / width**0.5,
        normal(outputs, rank) / 50,
        normal(outputs, width).detach() / width**0.5,
    ),
    forward="scale-over-root-of-rank down-drops-partial-tile",
    backward="dx-omits-adapter da-not-scaled",
    alpha=32,
)
def lora_linear(m, x, a, b, frozen, alpha):
    scale, low = alpha / len(a), matmul(m, x, a.T, "down")
    used = m.pick("scale-over-root-of-rank", scale, alpha / len(a) ** 0.5)

    def backward(dy):
        dlow = matmul(m, dy, b)
        dx = matmul(m, dy, frozen) + m.pick("dx-omits-adapter", scale, 0) * matmul(m, dlow, a)
        da = m.pick("da-not-scaled", scale, 1) * matmul(m, dlow.T, x)
        return dx, da, scale * matmul(m, dy.T, low)

    return matmul(m, x, frozen.T) + used * matmul(m, low, b.T), backward


def plain_gated_mlp(x, w_gate, w_up, w_down):
    return F.linear(F.silu(F.linear(x, w_gate)) * F.linear(x, w_up), w_down)


@subject(
    plain_gated_mlp,
    lambda normal, rows=197, width=192, hidden=523: (
        normal(rows, width),
        normal(hidden, width) / width**0.5,
        normal(hidden, width) / width**0.5,
        normal(width, hidden) / hidden**0.5,
    ),
    forward="narrow-down last-rows-skip-activation",
    backward="dx-overwritten-by-gate-path dw-up-drops-partial-tile",
)
def gated_mlp(m, x, w_gate, w_up, w_down):
    gate, up = matmul(m, x, w_gate.T), matmul(m, x, w_up.T)
    act = gate * gate.sigmoid()
    act = m.pick("last-rows-skip-activation", act, gate.where(tail(x, m.rows, -2), act))

    def backward(dy):
        g, u, dh = m.round(gate), m.round(up), matmul(m, dy, w_down)
        dgate, dup = dh * u * silu_slope(g), dh * g * g.sigmoid()
        dx = m.pick("dx-overwritten-by-gate-path", matmul(m, dup, w_up), 0)
        return (
            dx + matmul(m, dgate, w_gate),
            matmul(m, dgate.T, x),
            matmul(m, dup.T, x, "dw-up"),
            matmul(m, dy.T, g * g.sigmoid() * u),
        )

    return matmul(m, act * up, w_down.T, "down"), backward
