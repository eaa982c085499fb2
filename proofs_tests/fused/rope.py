"""Rotary position embeddings."""

import math

import torch
from torch import nn

from fused.kernel import subject


def _rotate_half(x):
    half = x.shape[-1] // 2
    return torch.cat((-x[..., half:], x[..., :half]), dim=-1)


def plain_rope(q, k, cos, sin):
    return q * cos + _rotate_half(q) * sin, k * cos + _rotate_half(k) * sin


def _with_tables(normal, batch=2, heads=6, key_heads=3, tokens=149, width=64):
    angles = torch.outer(torch.arange(tokens), 1e4 ** -(torch.arange(0, width, 2) / width))
    q, k = (normal(batch, n, tokens, width) for n in (heads, key_heads))
    return q, k, angles.cos().repeat(1, 2), angles.sin().repeat(1, 2)


@subject(
    plain_rope,
    _with_tables,
    forward="last-key-head-not-rotated second-half-reads-updated-first",
    backward="sine-not-negated table-row-off-by-one",
)
def rope_tables(m, q, k, cos, sin):
    def rotate(x, cos, sin):
        (a, b), (c1, c2), (s1, s2) = (t.chunk(2, -1) for t in (x, cos, sin))
        first = a * c1 - b * s1
        a = m.pick("second-half-reads-updated-first", a, first)
        return torch.cat([first, b * c2 + a * s2], -1)

    new_k = rotate(k, cos, sin)
    if m.on("last-key-head-not-rotated"):
        new_k[:, -1] = k[:, -1]

    def backward(*cotangents):
        c, s = (t.roll(m.pick("table-row-off-by-one", 0, 1), 0) for t in (cos, sin))
        (c1, c2), (s1, s2) = c.chunk(2, -1), m.pick("sine-not-negated", s, -s).chunk(2, -1)
        halves = (dy.chunk(2, -1) for dy in cotangents)
        return tuple(torch.cat([a * c1 + b * s2, b * c2 - a * s1], -1) for a, b in halves)

    return (rotate(q, cos, sin), new_k), backward


def plain_interleaved_rope(x, positions, base=10000.0):
    width = x.shape[-1]
    inv_freq = 1.0 / base ** (torch.arange(0, width, 2).float() / width)
    angles = positions[:, None, None].float() * inv_freq
    even, odd = x[..., 0::2].float(), x[..., 1::2].float()
    out = torch.empty_like(x)
    out[..., 0::2] = even * angles.cos() - odd * angles.sin()
    out[..., 1::2] = odd * angles.cos() + even * angles.sin()
    return out


def _packed(normal, tokens=211, heads=7, width=96):
    """A sequence that goes on from position 1,000, and then a new one."""
    first = tokens // 2
    positions = torch.cat([1000 + torch.arange(first), torch.arange(tokens - first)])
    return normal(tokens, heads, width), positions


def _turn_pairs(x, angles):
    (a, b), c, s = x.unflatten(-1, (-1, 2)).unbind(-1), angles.cos(), angles.sin()
    return torch.stack([a * c - b * s, b * c + a * s], -1).flatten(-2)


@subject(
    plain_interleaved_rope,
    _packed,
    forward="narrow-angles exponent-over-padded-width",
    backward="row-index-for-position default-base",
    base=5e5,
)
def rope_interleaved(m, x, positions, base):
    width = x.shape[-1]

    def angles(positions, base, over):
        frequencies = (torch.arange(0, width, 2) * (-math.log2(base) / over)).exp2()
        return positions[:, None, None] * frequencies

    def backward(dy):
        at = m.pick("row-index-for-position", positions, torch.arange(len(x)))
        return _turn_pairs(dy, -angles(at, m.pick("default-base", base, 1e4), width))

    over = m.pick("exponent-over-padded-width", width, 1 << (width - 1).bit_length())
    return _turn_pairs(x, m.narrow("narrow-angles", angles(positions, base, over))), backward


class PartialRotary(nn.Module):
    """Turns the first `ROTATED` features as complex numbers."""

    ROTATED = 32

    def __init__(self):
        super().__init__()
        exponents = torch.arange(0, self.ROTATED, 2).float() / self.ROTATED
        self.register_buffer("inv_freq", 1.0 / 10000.0**exponents, persistent=False)

    def forward(self, x, offset=0):
        angles = torch.outer(torch.arange(x.shape[1]).float() + offset, self.inv_freq)
        turns = torch.polar(torch.ones_like(angles), angles)[:, None]
        pairs = x[..., : self.ROTATED].float().reshape(*x.shape[:-1], -1, 2)
        turned = torch.view_as_real(torch.view_as_complex(pairs) * turns).flatten(3)
        return torch.cat([turned.type_as(x), x[..., self.ROTATED :]], dim=-1)


@subject(
    PartialRotary(),
    lambda normal, batch=2, tokens=173, heads=5, width=80: (normal(batch, tokens, heads, width),),
    forward="positions-in-bfloat16 frequencies-in-float16",
    backward="unrotated-features-not-copied offset-forgotten",
    offset=100,
)
def rope_partial(m, x, offset):
    n = PartialRotary.ROTATED
    frequencies = 1e4 ** (torch.arange(0, n, 2) / -n)
    index = torch.arange(x.shape[1]).float()[:, None, None]
    positions, used = index + offset, frequencies
    if m.on("positions-in-bfloat16"):
        positions = positions.bfloat16().float()
    if m.on("frequencies-in-float16"):
        used = used.half().float()

    def backward(dy):
        angles = (index + m.pick("offset-forgotten", offset, 0)) * frequencies
        rest = dy[..., n:] * m.pick("unrotated-features-not-copied", 1, 0)
        return torch.cat([_turn_pairs(dy[..., :n], -angles), rest], -1)

    return torch.cat([_turn_pairs(x[..., :n], positions * used), x[..., n:]], -1), backward
