"""Correct ops, each in another form than the spec's first. Unless given, the VJP is autograd's."""

import math

import torch
from torch.nn import functional

LOG2_E = math.log2(math.e)


def _wide(*tensors):
    return [each.to(torch.promote_types(each.dtype, torch.float32)) for each in tensors]


def sigmoid_by_tanh(x):
    return 0.5 * (1 + torch.tanh(0.5 * x))


def silu_as_a_product(x):
    return x * x.sigmoid()


def softplus_by_logaddexp(x):
    return torch.logaddexp(x, torch.zeros_like(x))


def gelu_as_written(x, approximate="none"):
    (y,) = _wide(x)
    if approximate == "tanh":
        odd = torch.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * torch.pow(y, 3.0)))
    else:
        odd = torch.erf(y / math.sqrt(2))
    return (0.5 * y * (1 + odd)).to(x.dtype)


def _in_range(x, dim):
    """Widened, if its dtype cannot hold the sum of a row of ones."""
    return _wide(x)[0] if x.ndim and x.shape[dim] > torch.finfo(x.dtype).max else x


def softmax_through_the_shift(x, dim=-1):
    y = _in_range(x, dim)
    e = (y - y.amax(dim, keepdim=True)).exp()
    return (e / e.sum(dim, keepdim=True)).to(x.dtype)


def softmax_by_logsumexp(x, dim=-1):
    y = _in_range(x, dim)
    return (y - y.logsumexp(dim, keepdim=True)).exp().to(x.dtype)


def log_softmax_by_logsumexp(x, dim=-1):
    y = _in_range(x, dim)
    return (y - y.logsumexp(dim, keepdim=True)).to(x.dtype)


def online_logsumexp_in_base_two(x):
    top, total = _wide(x[..., 0].detach() * 1, torch.zeros_like(x[..., 0]))
    top = top.clamp(min=torch.finfo(top.dtype).min)  # or a first block of −∞ would give ∞ − ∞
    for block in _wide(x)[0].split(2, -1):
        new = torch.maximum(top, block.detach().amax(-1))
        terms = torch.exp2((block - new[..., None]) * LOG2_E)
        top, total = new, total * torch.exp2((top - new) * LOG2_E) + terms.sum(-1)
    return (top + total.log()).to(x.dtype)


def logsumexp_scaled_before_the_shift(x, dim=-1):
    y = _wide(x)[0] * LOG2_E
    top = y.detach().amax(dim, keepdim=True)
    return ((top.squeeze(dim) + (y - top).exp2().sum(dim).log2()) * math.log(2)).to(x.dtype)


def two_pass_layer_norm(x, weight, bias, eps=1e-5):
    y, weight, bias = _wide(x, weight, bias)
    centred = y - y.mean(-1, keepdim=True)
    deviation = torch.sqrt(centred.square().mean(-1, keepdim=True) + eps)
    return (weight * centred / deviation + bias).to(x.dtype)


def welford_layer_norm(x, eps=1e-5):
    (y,) = _wide(x)
    mean = squares = torch.zeros_like(y[..., :1])
    for count, value in enumerate(y.detach().split(1, -1), 1):
        gap = value - mean
        mean = mean + gap / count
        squares = squares + gap * (value - mean)
    return _Standardize.apply(y, mean, (squares / y.shape[-1] + eps).rsqrt()).to(x.dtype)


class _Standardize(torch.autograd.Function):
    @staticmethod
    def forward(context, x, mean, r):
        context.save_for_backward(y := (x - mean) * r, r)
        return y

    @staticmethod
    def backward(context, u):
        y, r = context.saved_tensors
        return r * (u - u.mean(-1, keepdim=True) - y * (u * y).mean(-1, keepdim=True)), None, None


def rms_norm_rounded_before_its_weight(x, weight, eps):
    """The gradient goes round the rounding, where cotangent·weight could overflow float16."""
    y, weight = _wide(x, weight)
    y = y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + eps)
    return (weight * (y + (y.to(x.dtype) - y).detach())).to(x.dtype)


def batch_norm_as_scale_and_shift(x, weight, bias, eps=1e-5):
    y, weight, bias = _wide(x, weight, bias)
    variance, mean = torch.var_mean(y, (0, *range(2, x.ndim)), correction=0, keepdim=True)
    scale = weight.view(mean.shape) * torch.rsqrt(variance + eps)
    return (y * scale + (bias.view(mean.shape) - mean * scale)).to(x.dtype)


def _hidden(scores):
    return ~torch.ones(scores.shape[-2:], dtype=torch.bool).tril()


def attention_as_written(q, k, v, is_causal=False):
    dtype, (q, k, v) = q.dtype, _wide(q, k, v)
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    if is_causal:
        scores = scores.masked_fill(_hidden(scores), -math.inf)
    return (scores.softmax(-1).to(dtype).to(v.dtype) @ v).to(dtype)


class TiledAttention(torch.autograd.Function):
    """It keeps no row of weights: the backward works them out again from the logsumexp."""

    @staticmethod
    def forward(context, query, key, value):
        q, k, v = _wide(query, key, value)
        scores = (q * q.shape[-1] ** -0.5) @ k.mT
        top, total, output = scores[..., :1], 0, 0
        for block, values in zip(scores.split(2, -1), v.split(2, -2), strict=True):
            new = torch.maximum(top, block.amax(-1, keepdim=True))
            weights, rescale = (block - new).exp(), (top - new).exp()
            top, total = new, total * rescale + weights.sum(-1, keepdim=True)
            output = output * rescale + weights.to(value.dtype).to(v.dtype) @ values
        output = (output / total).to(query.dtype)
        context.save_for_backward(query, key, value, output, top + total.log())
        return output

    @staticmethod
    def backward(context, cotangent):
        q, k, v, output, logsumexp, u = _wide(*context.saved_tensors, cotangent)
        scale = q.shape[-1] ** -0.5
        weights = ((q * scale) @ k.mT - logsumexp).exp()
        by_scores = weights * (u @ v.mT - (u * output).sum(-1, keepdim=True)) * scale
        gradients = by_scores @ k, by_scores.mT @ q, weights.mT @ u
        return tuple(each.to(cotangent.dtype) for each in gradients)


def cross_entropy_from_the_logits(logits, labels, label_smoothing=0.0):
    (x,) = _wide(logits)
    picked, logsumexp = x.gather(1, labels[:, None])[:, 0], x.logsumexp(1)
    losses = (1 - label_smoothing) * (logsumexp - picked)
    if label_smoothing:  # 0·∞ is NaN
        losses = losses + label_smoothing * (logsumexp - x.mean(1))
    return losses.mean().to(logits.dtype)


def loss_by_log_sigmoids(x, target):
    y, t = _wide(x, target)
    losses = -t * functional.logsigmoid(y) - (1 - t) * functional.logsigmoid(-y)
    return losses.mean().to(x.dtype)


def convolution_by_unfolding(x, weight, stride=1, padding=0):
    y, w = _wide(x, weight)
    shape = functional.conv2d(y, w, None, stride, padding).shape
    if isinstance(padding, str) or not y.numel():
        raise NotImplementedError
    patches = functional.unfold(y, w.shape[2:], padding=padding, stride=stride)
    return (w.flatten(1) @ patches).reshape(shape).to(x.dtype)


def linear_with_the_bias_added_after(x, weight, bias):
    return x @ weight.T + bias


# (target, op, further arguments of `check`)
REWRITINGS = [
    (sigmoid_by_tanh, "sigmoid", {}),
    (silu_as_a_product, "silu", {}),
    (softplus_by_logaddexp, "softplus", {}),
    (gelu_as_written, "gelu", {}),
    (softmax_through_the_shift, "softmax", {}),
    (softmax_by_logsumexp, "softmax", {}),
    (log_softmax_by_logsumexp, "log_softmax", {}),
    (online_logsumexp_in_base_two, "logsumexp", {"options": {"dim": -1}}),
    (logsumexp_scaled_before_the_shift, "logsumexp", {}),
    (two_pass_layer_norm, "layer_norm", {}),
    (welford_layer_norm, "layer_norm", {}),
    (rms_norm_rounded_before_its_weight, "rms_norm", {}),
    (batch_norm_as_scale_and_shift, "batch_norm", {}),
    (attention_as_written, "attention", {}),
    (TiledAttention, "attention", {}),
    (cross_entropy_from_the_logits, "cross_entropy", {"rank": 2}),
    (loss_by_log_sigmoids, "bce_with_logits", {}),
    (convolution_by_unfolding, "conv2d", {}),
    (linear_with_the_bias_added_after, "linear", {}),
]
