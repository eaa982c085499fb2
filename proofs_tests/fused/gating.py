"""Activations and gated linear units."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from fused.kernel import subject
from fused.tiles import silu_slope, tail, token_sums


def plain_swiglu(gate, up):
    return F.silu(gate) * up


@subject(
    plain_swiglu,
    lambda normal, rows=131, width=1376: (normal(rows, width), normal(rows, width)),
    forward="last-column-masked sigmoid-in-bfloat16",
    backward="slope-is-sigmoid up-gradient-reads-overwritten-gate",
    resembles="silu",
)
def swiglu(m, gate, up):
    y = gate * m.cast("sigmoid-in-bfloat16", gate.sigmoid(), torch.bfloat16) * up
    if m.on("last-column-masked"):
        y[..., -1] = 0

    def backward(dy):
        dgate = dy * up * m.pick("slope-is-sigmoid", silu_slope(gate), gate.sigmoid())
        x = m.pick("up-gradient-reads-overwritten-gate", gate, m.round(dgate))
        return dgate, dy * x * x.sigmoid()

    return y, backward


def plain_packed_swiglu(x):
    gate, up = x.float().chunk(2, dim=-1)
    return (gate * torch.sigmoid(gate) * up).to(x.dtype)


@subject(
    plain_packed_swiglu,
    lambda normal, batch=2, tokens=67, width=701: (normal(batch, tokens, 2 * width),),
    forward="halves-swapped up-offset-aligned-down",
    backward="last-row-keeps-its-input slope-has-wrong-sign",
    resembles="silu",
)
def packed_swiglu(m, x):
    width = x.shape[-1] // 2
    gate, up = x[..., :width], x[..., width:]
    start = m.pick("up-offset-aligned-down", width, width // 8 * 8)
    a, b = m.pick("halves-swapped", (gate, x[..., start : start + width]), (up, gate))

    def backward(dy):
        s = gate.sigmoid()
        slope = s + gate * s * m.pick("slope-has-wrong-sign", 1 - s, s - 1)
        dx = torch.cat([dy * up * slope, dy * gate * s], -1)
        if m.on("last-row-keeps-its-input"):
            dx.view(-1, 2 * width)[-1] = x.flatten(0, -2)[-1]
        return dx

    return a / (1 + (-a).exp()) * b, backward


class GeGlu(nn.Module):
    def __init__(self):
        super().__init__()
        self.act = nn.GELU()

    def forward(self, gate, up):
        return self.act(gate) * up


@subject(
    GeGlu(),
    lambda normal, rows=97, width=1531: (normal(rows, width), normal(rows, width)),
    forward="tanh-form-for-erf sigmoid-form-for-erf",
    backward="density-constant-is-0.4 density-exponent-not-halved",
    resembles="gelu",
)
def geglu(m, gate, up):
    cdf = 0.5 * (1 + (gate * math.sqrt(0.5)).erf())
    act = m.pick("tanh-form-for-erf", gate * cdf, F.gelu(gate, approximate="tanh"))
    act = m.pick("sigmoid-form-for-erf", act, gate * (1.702 * gate).sigmoid())

    def backward(dy):
        density = (-m.pick("density-exponent-not-halved", 0.5, 1) * gate * gate).exp()
        density *= m.pick("density-constant-is-0.4", (2 * math.pi) ** -0.5, 0.4)
        return dy * up * (cdf + gate * density), dy * gate * cdf

    return act * up, backward


def plain_clamped_glu(x, alpha=1.702, limit=7.0):
    gate = x[..., ::2].clamp(max=limit)
    up = x[..., 1::2].clamp(min=-limit, max=limit)
    return (up + 1) * (gate * torch.sigmoid(alpha * gate))


@subject(
    plain_clamped_glu,
    lambda normal, rows=113, width=720: (3 * normal(rows, 2 * width),),
    forward="up-not-clamped-below one-added-before-clamp",
    backward="gradient-passes-gate-clamp slope-omits-alpha",
    resembles="silu",
    alpha=1.702,
    limit=7.0,
)
def clamped_glu(m, x, alpha, limit):
    gate, up = x.unflatten(-1, (-1, 2)).unbind(-1)
    a, b = gate.clamp(max=limit), up.clamp(-limit, limit) + 1
    s = (alpha * a).sigmoid()
    factor = m.pick("up-not-clamped-below", b, up.clamp(max=limit) + 1)
    factor = m.pick("one-added-before-clamp", factor, (up + 1).clamp(-limit, limit))

    def backward(dy):
        slope = s + m.pick("slope-omits-alpha", alpha, 1) * a * s * (1 - s)
        dgate = dy * b * slope * m.pick("gradient-passes-gate-clamp", gate <= limit, 1)
        return torch.stack([dgate, dy * a * s * (up.abs() <= limit)], -1).flatten(-2)

    return a * s * factor, backward


def plain_bias_gelu(x, bias):
    x = x + bias
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * x**3)))


@subject(
    plain_bias_gelu,
    lambda normal, rows=521, width=515: (normal(rows, width), normal(width) / 4),
    forward="cubic-constant-mistyped last-tile-has-no-bias",
    backward="cubic-not-tripled narrow-dbias",
    resembles="gelu",
)
def bias_gelu(m, x, bias):
    z, root = x + bias, math.sqrt(2 / math.pi)
    u = m.pick("last-tile-has-no-bias", z, x.where(tail(x, m.columns), z))
    inner = root * u * (1 + m.pick("cubic-constant-mistyped", 0.044715, 0.04715) * u * u)

    def backward(dy):
        t = (root * z * (1 + 0.044715 * z * z)).tanh()
        slope = root * (1 + m.pick("cubic-not-tripled", 3, 1) * 0.044715 * z * z)
        dx = dy * 0.5 * (1 + t + z * (1 - t * t) * slope)
        return dx, token_sums(m, dx, "dbias")

    return 0.5 * u * (1 + inner.tanh()), backward


def plain_squared_relu(x):
    return torch.relu(x).square()


@subject(
    plain_squared_relu,
    lambda normal, rows=101, width=2051: (normal(rows, width),),
    forward="scalar-tail-skips-relu",
    backward="factor-two-missing saved-input-in-float8",
    resembles="gelu",
)
def squared_relu(m, x):
    r = x.clamp(min=0)
    u = m.pick("scalar-tail-skips-relu", r, x.where(tail(x.flatten(), 8).view(x.shape), r))

    def backward(dy):
        saved = m.cast("saved-input-in-float8", r, torch.float8_e4m3fn)
        return m.pick("factor-two-missing", 2, 1) * saved * dy

    return u * u, backward
