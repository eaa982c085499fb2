"""Normalisations, fused with what comes before or after them."""

import torch
import torch.nn.functional as F

from fused.kernel import subject
from fused.tiles import matmul, row_means, silu_slope, token_sums


def _standardise(m, x, eps):
    width = x.shape[-1]
    mean = row_means(m, x, "mean")
    variance = row_means(m, (x - mean).square(), "variance")
    if m.on("padding-enters-variance"):
        variance += -width % m.columns * mean.square() / width
    rstd = (variance * m.pick("variance-unbiased", 1, width / max(width - 1, 1)) + eps).rsqrt()
    return (x - mean) * rstd, rstd


def _rms_gradient(m, h, unit, rstd):
    return rstd * (h - unit * row_means(m, h * unit, "projection"))


def _standard_gradient(m, h, unit, rstd):
    shift = m.pick("mean-term-missing", row_means(m, h, "shift"), 0)
    return _rms_gradient(m, h, unit, rstd) - rstd * shift


def plain_add_rms_norm(x, residual, weight, eps=1e-6):
    hidden = x.to(torch.float32) + residual.to(torch.float32)
    residual = hidden.to(x.dtype)
    hidden = hidden * torch.rsqrt(hidden.pow(2).mean(-1, keepdim=True) + eps)
    return weight * hidden.to(x.dtype), residual


@subject(
    plain_add_rms_norm,
    lambda normal, rows=139, width=1000: (
        normal(rows, width),
        normal(rows, width),
        1 + normal(width) / 4,
    ),
    forward="squares-over-padding narrow-squares",
    backward="residual-cotangent-dropped dweight-drops-partial-block",
    eps=1e-5,
)
def add_rms_norm(m, x, residual, weight, eps):
    total = x + residual
    rstd = (row_means(m, total * total, "squares") + eps).rsqrt()

    def backward(dy, dtotal):
        unit = m.round(total) * rstd
        dx = _rms_gradient(m, dy * weight, unit, rstd)
        dx += m.pick("residual-cotangent-dropped", dtotal, 0)
        return dx, dx, token_sums(m, dy * unit, "dweight")

    return (total * rstd * weight, total), backward


def plain_layer_norm_linear(x, gamma, beta, weight, bias, eps=1e-5):
    return F.linear(F.layer_norm(x, x.shape[-1:], gamma, beta, eps), weight, bias)


@subject(
    plain_layer_norm_linear,
    lambda normal, rows=263, width=389, outputs=197: (
        normal(rows, width),
        1 + normal(width) / 4,
        normal(width) / 4,
        normal(outputs, width) / width**0.5,
        normal(outputs) / 4,
    ),
    forward="variance-unbiased padding-enters-variance",
    backward="mean-term-missing recomputation-omits-beta",
    eps=1e-5,
)
def layer_norm_linear(m, x, gamma, beta, weight, bias, eps):
    unit, rstd = _standardise(m, x, eps)

    def backward(dy):
        dh = m.round(matmul(m, dy, weight))
        hidden = unit * gamma + m.pick("recomputation-omits-beta", beta, 0)
        return (
            _standard_gradient(m, dh * gamma, unit, rstd),
            token_sums(m, dh * unit, "dgamma"),
            token_sums(m, dh, "dbeta"),
            matmul(m, dy.T, hidden),
            token_sums(m, dy, "dbias"),
        )

    return matmul(m, unit * gamma + beta, weight.T) + bias, backward


def plain_qk_norm(q, k, q_weight, k_weight, eps=1e-6):
    def norm(x, weight):
        y = x.float() / torch.sqrt((x.float() ** 2).sum(-1, keepdim=True) / x.size(-1) + eps)
        return (y * (1.0 + weight.float())).type_as(x)

    return norm(q, q_weight), norm(k, k_weight)


@subject(
    plain_qk_norm,
    lambda normal, tokens=157, heads=6, key_heads=2, width=128: (
        normal(tokens, heads, width),
        normal(tokens, key_heads, width),
        normal(width) / 10,
        normal(width) / 10,
    ),
    forward="keys-use-query-weight eps-outside-root",
    backward="weight-offset-missing dweight-from-first-head",
    eps=1e-6,
)
def qk_norm(m, q, k, q_weight, k_weight, eps):
    def norm(x, weight):
        squares = row_means(m, x * x, "squares")
        rstd = m.pick("eps-outside-root", (squares + eps).rsqrt(), 1 / (squares.sqrt() + eps))
        unit = x * rstd

        def backward(dy):
            h, terms = dy * (m.pick("weight-offset-missing", 1, 0) + weight), dy * unit
            terms = m.pick("dweight-from-first-head", terms.sum(1), terms[:, 0])
            return _rms_gradient(m, h, unit, rstd), token_sums(m, terms, "dweight")

        return unit, backward

    (unit_q, back_q), (unit_k, back_k) = norm(q, q_weight), norm(k, k_weight)

    def backward(dq, dk):
        (dq, dq_weight), (dk, dk_weight) = back_q(dq), back_k(dk)
        return dq, dk, dq_weight, dk_weight

    for_keys = m.pick("keys-use-query-weight", k_weight, q_weight)
    return (unit_q * (1 + q_weight), unit_k * (1 + for_keys)), backward


def plain_group_norm_silu(x, weight, bias, groups, eps=1e-5):
    return F.silu(F.group_norm(x, groups, weight, bias, eps), inplace=True)


@subject(
    plain_group_norm_silu,
    lambda normal, batch=3, channels=96, length=437: (
        normal(batch, channels, length),
        1 + normal(channels) / 4,
        normal(channels) / 4,
    ),
    forward="variance-drops-partial-tile bias-indexed-within-group",
    backward="slope-taken-before-affine dbias-from-last-sample",
    groups=8,
    eps=1e-5,
)
def group_norm_silu(m, x, weight, bias, groups, eps):
    grouped, rstd = _standardise(m, x.reshape(len(x), groups, -1), eps)
    unit, weight = grouped.view(x.shape), weight[:, None]
    used = m.pick("bias-indexed-within-group", bias, bias[: len(bias) // groups].repeat(groups))

    def backward(dy):
        z = m.pick("slope-taken-before-affine", unit * weight + bias[:, None], unit)
        dz = dy * silu_slope(z)
        dx = _standard_gradient(m, (dz * weight).reshape(grouped.shape), grouped, rstd)
        dbias = m.pick("dbias-from-last-sample", dz, dz[-1:]).sum(2).sum(0)
        return dx.view(x.shape), (dz * unit).sum(2).sum(0), dbias

    z = unit * weight + used[:, None]
    return z * z.sigmoid(), backward
