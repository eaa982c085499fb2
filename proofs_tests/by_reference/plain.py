"""Each built-in op as a user would write it in torch, and an example of its inputs."""

import math

import torch
from torch.nn import functional


def _halves(gate, up, gate_half):
    if up is not None:
        return gate, up
    return gate.tensor_split(2, -1)[:: 1 if gate_half == "first" else -1]


def swiglu(gate, up=None, gate_half="first"):
    gate, up = _halves(gate, up, gate_half)
    return functional.silu(gate) * up


def geglu(gate, up=None, approximate="none", gate_half="first"):
    gate, up = _halves(gate, up, gate_half)
    return functional.gelu(gate, approximate=approximate) * up


def softmax(x, dim=-1):
    weights = (x - x.amax(dim, keepdim=True)).exp()
    return weights / weights.sum(dim, keepdim=True)


def _last(x, weight, normalized_shape):
    shape = normalized_shape or (x.shape[-1:] if weight is None else weight.shape)
    return tuple(range(-len(shape), 0))


def _affine(y, weight, bias):
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def layer_norm(x, weight=None, bias=None, normalized_shape=None, eps=1e-5):
    axes = _last(x, bias if weight is None else weight, normalized_shape)
    centred = x - x.mean(axes, keepdim=True)
    return _affine(centred * (centred.pow(2).mean(axes, keepdim=True) + eps).rsqrt(), weight, bias)


def rms_norm(x, weight=None, normalized_shape=None, *, eps):
    squares = x.pow(2).mean(_last(x, weight, normalized_shape), keepdim=True)
    return _affine(x * (squares + eps).rsqrt(), weight, None)


def batch_norm(x, mean=None, var=None, weight=None, bias=None, training=False, eps=1e-5):
    statistics = (None, None) if training else (mean, var)
    return functional.batch_norm(x, *statistics, weight, bias, training, eps=eps)


def rope(x, cos, sin, interleaved=False, repeated=False):
    if not (repeated or cos.shape[-1] == x.shape[-1]):
        twice = (lambda t: t.repeat_interleave(2, -1)) if interleaved else lambda t: t.tile(2)
        cos, sin = twice(cos), twice(sin)
    x, rest = x.tensor_split([cos.shape[-1]], -1)
    if interleaved:
        partners = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    else:
        first, second = x.chunk(2, -1)
        partners = torch.cat([-second, first], -1)
    return torch.cat([x * cos + partners * sin, rest], -1)


def scaled_dot_product_attention(
    q,
    k,
    v,
    mask=None,
    kept=None,
    dropout_p=0.0,
    is_causal=False,
    scale=None,
    enable_gqa=False,
    alignment="top_left",
    window=None,
    softcap=None,
):
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    queries, keys = scores.shape[-2:]
    behind = torch.arange(queries)[:, None] - torch.arange(keys)
    behind = behind + (keys - queries) * (alignment != "top_left")
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    if is_causal:
        scores = scores.masked_fill(behind < 0, -math.inf)
    if window is not None:
        scores = scores.masked_fill(behind.abs() >= window, -math.inf)
    weights = scores.softmax(-1)
    return (weights if kept is None else dropout(weights, kept, dropout_p)) @ v


def dropout(x, mask, p=0.5):
    return x * mask / (1 - p) if p < 1 else x * 0


def linear_cross_entropy(x, weight, target, bias=None, z_loss=0.0, softcap=None, **options):
    logits = functional.linear(x, weight, bias).reshape(-1, len(weight))
    logits = softcap * (logits / softcap).tanh() if softcap else logits
    reduction, labels = options.pop("reduction", "mean"), target.flatten()
    losses = functional.cross_entropy(logits, labels, reduction="none", **options)
    counts = labels != options.get("ignore_index", -100)
    losses = losses + z_loss * logits.logsumexp(1).square() * counts if z_loss else losses
    if reduction == "none":
        return losses.view(target.shape)
    return losses.sum() / counts.sum() if reduction == "mean" else losses.sum()


def _reduction(function):
    def reduced(x, dim=None, **options):
        return function(x, tuple(range(x.ndim)) if dim is None else dim, **options)

    return reduced


def _slice(x, dim=0, start=None, end=None, step=1):
    return x[(slice(None),) * (dim % x.ndim) + (slice(start, end, step),)]


_ROWS, _IMAGES, _HEADS = (6, 10), (2, 3, 7, 9), [(2, 3, 5, 8), (2, 3, 7, 8), (2, 3, 7, 6)]
_UNARY = [
    "negate",
    "exp",
    "log",
    "sqrt",
    "abs",
    "relu",
    "tanh",
    "sigmoid",
    "softplus",
    "gelu",
    "silu",
]
_BINARY = ["add", "subtract", "multiply", "divide", "maximum"]

# The reference, and the shapes of an example.
OPS = {
    **{x: (getattr(functional, x, None) or getattr(torch, x, torch.neg), [_ROWS]) for x in _UNARY},
    **{x: (getattr(torch, x), [_ROWS, (10,)]) for x in _BINARY},
    "mse_loss": (functional.mse_loss, [_ROWS] * 2),
    **{x: (_reduction(getattr(torch, x)), [_ROWS]) for x in ("sum", "mean", "var", "logsumexp")},
    "max": (_reduction(torch.amax), [_ROWS]),
    "power": (torch.pow, [_ROWS] * 2),
    "where": (torch.where, [_ROWS] * 3),
    "dropout": (dropout, [_ROWS] * 2),
    "swiglu": (swiglu, [_ROWS] * 2),
    "geglu": (geglu, [_ROWS] * 2),
    "softmax": (softmax, [_ROWS]),
    "log_softmax": (lambda x, dim=-1: x - x.logsumexp(dim, keepdim=True), [_ROWS]),
    "reshape": (lambda x, shape: x.reshape(shape), [_ROWS]),
    "transpose": (torch.transpose, [_ROWS]),
    "slice": (_slice, [_ROWS]),
    "concatenate": (lambda *x, dim=0: torch.cat(x, dim), [_ROWS] * 2),
    "gather": (lambda x, index, dim: x.gather(dim, index), [_ROWS] * 2),
    "embedding": (functional.embedding, [(9,), _ROWS]),
    "matmul": (torch.matmul, [_ROWS, (10, 7)]),
    "linear": (functional.linear, [_ROWS, (7, 10), (7,)]),
    "conv2d": (functional.conv2d, [_IMAGES, (5, 3, 4, 4), (5,)]),
    "max_pool2d": (functional.max_pool2d, [_IMAGES]),
    "avg_pool2d": (functional.avg_pool2d, [_IMAGES]),
    "layer_norm": (layer_norm, [_ROWS, (10,), (10,)]),
    "rms_norm": (rms_norm, [_ROWS, (10,)]),
    "batch_norm": (batch_norm, [_ROWS, *[(10,)] * 4]),
    "group_norm": (
        lambda x, weight=None, bias=None, *, num_groups, eps=1e-5: functional.group_norm(
            x, num_groups, weight, bias, eps
        ),
        [(3, 12, 5), (12,), (12,)],
    ),
    "rope": (rope, [(3, 5, 12), (5, 4), (5, 4)]),
    "scaled_dot_product_attention": (scaled_dot_product_attention, _HEADS),
    "cross_entropy": (functional.cross_entropy, [_ROWS, (6,)]),
    "linear_cross_entropy": (linear_cross_entropy, [(6, 5), (10, 5), (6,), (10,)]),
    "kl_div": (functional.kl_div, [_ROWS] * 2),
    "binary_cross_entropy_with_logits": (functional.binary_cross_entropy_with_logits, [_ROWS] * 2),
}
