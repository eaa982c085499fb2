"""Recurrences and convolutions along a sequence, in chunks."""

import torch
import torch.nn.functional as F

from fused.kernel import subject
from fused.tiles import silu_slope, tail, tiles, token_sums

_CHUNK = 64


def _scan(m, decay, x, state, name):
    """hₜ = decayₜ·hₜ₋₁ + xₜ along axis 1: a parallel scan in a chunk, and a carry between them."""
    chunks = []
    for t in tiles(x.shape[1], _CHUNK):
        a, b, step = decay[:, t].clone(), x[:, t].clone(), 1
        while step < b.shape[1]:
            b[:, step:] += a[:, step:] * b[:, :-step]
            a[:, step:] = a[:, step:] * a[:, :-step]
            step *= 2
        chunks.append(b + a * state[:, None])
        state = m.pick(f"{name}-holds-one-chunk", chunks[-1], b)[:, -1]
        state = m.narrow(f"narrow-{name}", state * m.pick(f"{name}-lost", 1, 0))
    return torch.cat(chunks, 1)


def _scan_backward(m, decay, h, first, dh, dlast):
    """The gradients of `_scan`'s x and of the logarithm of its decay."""
    following = torch.cat([decay[:, 1:], torch.ones_like(decay[:, :1])], 1)
    following = m.pick("decay-not-shifted", following, decay)
    dx = _scan(m, following.flip(1), dh.flip(1), dlast, "reverse-carry").flip(1)
    return dx, dx * decay * torch.cat([first[:, None], h[:, :-1]], 1)


def plain_gated_recurrence(x, log_decay, state):
    out, h = torch.zeros_like(x), state.float()
    for t in range(x.shape[1]):
        h = log_decay[:, t].float().exp() * h + x[:, t].float()
        out[:, t] = h
    return out, h.to(x.dtype)


@subject(
    plain_gated_recurrence,
    lambda normal, batch=2, tokens=201, width=259: (
        normal(batch, tokens, width),
        F.logsigmoid(3 + normal(batch, tokens, width)),
        normal(batch, width),
    ),
    forward="carry-holds-one-chunk initial-state-ignored",
    backward="decay-not-shifted final-state-cotangent-dropped",
)
def gated_recurrence(m, x, log_decay, state):
    decay = log_decay.exp()
    h = _scan(m, decay, x, state * m.pick("initial-state-ignored", 1, 0), "carry")

    def backward(dh, dlast):
        dlast = dlast * m.pick("final-state-cotangent-dropped", 1, 0)
        dx, dlog_decay = _scan_backward(m, decay, m.round(h), state, dh, dlast)
        return dx, dlog_decay, dx[:, 0] * decay[:, 0]

    return (h, h[:, -1]), backward


def plain_selective_scan(u, delta, a, b, c, skip):
    dtype = u.dtype
    u, delta, a, b, c = u.float(), F.softplus(delta.float()), a.float(), b.float(), c.float()
    h, ys = u.new_zeros(u.shape[0], *a.shape), []
    for u_t, dt, b_t, c_t in zip(*(x.unbind(1) for x in (u, delta, b, c)), strict=True):
        h = torch.exp(dt[..., None] * a) * h + torch.einsum("bd,bn->bdn", dt * u_t, b_t)
        ys.append(torch.einsum("bdn,bn->bd", h, c_t))
    return (torch.stack(ys, dim=1) + u * skip).to(dtype)


@subject(
    plain_selective_scan,
    lambda normal, batch=2, tokens=137, width=193, states=8: (
        normal(batch, tokens, width),
        normal(batch, tokens, width) - 3,
        -(normal(width, states) / 2).exp(),
        normal(batch, tokens, states),
        normal(batch, tokens, states),
        normal(width),
    ),
    forward="carry-lost decay-in-bfloat16",
    backward="reverse-carry-lost ddelta-omits-decay-term",
)
def selective_scan(m, u, delta, a, b, c, skip):
    dt = torch.where(delta > 20, delta, delta.exp().log1p())[..., None]
    decay, b, c = (dt * a).exp(), b[:, :, None], c[:, :, None]
    if m.on("decay-in-bfloat16"):
        decay = decay.bfloat16().float()
    zero, drive = torch.zeros(len(u), *a.shape), dt * u[..., None]
    h = _scan(m, decay, drive * b, zero, "carry")

    def backward(dy):
        dx, dlog_decay = _scan_backward(m, decay, h, zero, dy[..., None] * c, zero)
        ddrive = (dx * b).sum(-1)
        ddt = ddrive * u + m.pick("ddelta-omits-decay-term", (dlog_decay * a).sum(-1), 0)
        return (
            ddrive * dt[..., 0] + dy * skip,
            ddt * delta.sigmoid(),
            (dlog_decay * dt).sum(1).sum(0),
            (dx * drive).sum(2),
            (dy[..., None] * h).sum(2),
            token_sums(m, dy * u, "dskip"),
        )

    return (h * c).sum(-1) + u * skip, backward


def plain_retention(q, k, v):
    heads, tokens, width = q.shape[1:]
    gamma = 1 - 2.0 ** (-5.0 - torch.arange(heads))
    n = torch.arange(tokens)
    decay = torch.tril(gamma[:, None, None] ** (n[:, None] - n).clamp(min=0))
    scores = torch.einsum("bhqd,bhkd,hqk->bhqk", q.float() * width**-0.5, k.float(), decay)
    return (scores @ v.float()).to(q.dtype)


def _retain(m, q, k, v, name):
    log_gamma = (-(2.0 ** (-5.0 - torch.arange(q.shape[1])))).log1p()[:, None, None]
    state, chunks = torch.zeros(*q.shape[:2], k.shape[-1], v.shape[-1]), []
    for t in tiles(q.shape[2], _CHUNK):
        q_t, k_t, v_t, size = q[:, :, t], k[:, :, t], v[:, :, t], t.stop - t.start
        n = torch.arange(size)[:, None]
        inner = (log_gamma * (n - n.T)).exp().tril(m.pick(f"{name}-omits-diagonal", 0, -1))
        age = n + m.pick(f"{name}-decay-off-by-one", 1, 0)
        carried = m.dot(q_t, state) * (log_gamma * age).exp()
        chunks.append(m.dot(m.dot(q_t, k_t.mT) * inner, v_t) + carried)
        state = state * m.pick(f"{name}-state-not-decayed", (log_gamma * size).exp(), 1)
        state = state + m.dot((k_t * (log_gamma * (size - 1 - n)).exp()).mT, v_t)
    return torch.cat(chunks, 2) * q.shape[-1] ** -0.5


@subject(
    plain_retention,
    lambda normal, batch=2, heads=4, tokens=229, width=64: tuple(
        normal(batch, heads, tokens, width) for _ in "qkv"
    ),
    forward="output-decay-off-by-one output-state-not-decayed",
    backward="dk-omits-diagonal dv-decay-off-by-one",
)
def chunked_retention(m, q, k, v):
    def reverse(*tensors, name):
        return _retain(m, *(x.flip(2) for x in tensors), name).flip(2)

    def backward(dy):
        dq = _retain(m, dy, v, k, "dq")
        return dq, reverse(v, dy, q, name="dk"), reverse(k, q, dy, name="dv")

    return _retain(m, q, k, v, "output"), backward


def plain_gate_cumsum(x, normalizer=16):
    return (F.logsigmoid(x.float()) / normalizer).cumsum(1).to(x.dtype)


def _cumsum(m, x, name):
    carry, chunks = 0, []
    for t in tiles(x.shape[1], _CHUNK):
        # A float32 scan, since torch's own cumsum adds in float64 on a CPU.
        chunk = _scan(m, torch.ones_like(x[:, t]), x[:, t], torch.zeros_like(x[:, 0]), "") + carry
        last = m.pick(f"{name}-misses-last-element", chunk[:, -1:], (chunk - x[:, t])[:, -1:])
        carry = m.narrow(f"narrow-{name}", last)
        chunks.append(chunk)
    return torch.cat(chunks, 1)


@subject(
    plain_gate_cumsum,
    lambda normal, batch=2, tokens=2053, width=33: (normal(batch, tokens, width),),
    forward="narrow-carry carry-misses-last-element",
    backward="sum-is-exclusive sum-not-reversed",
    normalizer=16,
)
def gate_cumsum(m, x, normalizer):
    def backward(dy):
        total = _cumsum(m, m.pick("sum-not-reversed", dy.flip(1), dy), "reverse-carry")
        total = m.pick("sum-not-reversed", total.flip(1), total) - m.pick("sum-is-exclusive", 0, dy)
        return total * (-x).sigmoid() / normalizer

    gates = (x.clamp(max=0) - (-x.abs()).exp().log1p()) / normalizer
    return _cumsum(m, gates, "carry"), backward


def plain_causal_conv(x, weight, bias):
    channels, taps = weight.shape
    y = F.conv1d(x, weight.unsqueeze(1), bias, padding=taps - 1, groups=channels)
    return F.silu(y[..., : x.shape[-1]])


@subject(
    plain_causal_conv,
    lambda normal, batch=2, channels=191, tokens=389, taps=4: (
        normal(batch, channels, tokens),
        normal(channels, taps) / 2,
        normal(channels) / 4,
    ),
    forward="reads-previous-row taps-reversed",
    backward="halo-lost dweight-drops-partial-tile",
)
def causal_conv(m, x, weight, bias):
    tokens, lags = x.shape[-1], range(weight.shape[1])
    w = m.pick("taps-reversed", weight.flip(1), weight).T[..., None]
    past = [m.pick("reads-previous-row", F.pad(x, (n, 0))[..., :tokens], x.roll(n)) for n in lags]
    z = sum((w[n] * past[n] for n in lags), bias[:, None])

    def backward(dy):
        dz, lane = dy * silu_slope(z), torch.arange(tokens) % m.columns
        dx = sum(
            w[n] * F.pad(dz, (0, n))[..., n:] * m.pick("halo-lost", 1, lane + n < m.columns)
            for n in lags
        )
        counted = m.pick("dweight-drops-partial-tile", dz, dz * ~tail(x, m.columns))
        dweight = torch.stack([(counted * p).sum(2).sum(0) for p in reversed(past)], 1)
        return dx, dweight, dz.sum(2).sum(0)

    return z * z.sigmoid(), backward
